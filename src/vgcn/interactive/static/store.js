// The outbox of edits. An edit stays in localStorage until the server confirms that it is on disk.
// The server applies each edit once, so any tab may send it again, also after a restart.

import { coalesceCalls, postJson, RequestError } from "./api.js";
import { showError } from "./dom.js";

/**
 * @typedef {{name: string, colour: string}} ClassInfo
 * @typedef {{version: number, classes: ClassInfo[], canUndo: boolean, canRedo: boolean}} EditState
 * @typedef {object} DrawEdit
 * @property {"draw"} type
 * @property {string} tool
 * @property {string} imageId
 * @property {number[][]} points
 * @property {number} width
 * @property {string} className
 * @typedef {DrawEdit
 *   | {type: "putClass", name: string, colour: string, oldName: string}
 *   | {type: "removeClass", name: string}
 *   | {type: "undo" | "redo"}} Edit
 */

const INVALID_EDIT_STATUSES = [400, 413];

/**
 * @param {ClassInfo[]} classes
 * @param {Edit} edit
 */
function applyClassEdit(classes, edit) {
  if (edit.type !== "putClass") return classes;
  const { name, colour, oldName } = edit;
  const index = classes.findIndex((item) => item.name === oldName || item.name === name);
  return classes.toSpliced(index < 0 ? classes.length : index, 1, { name, colour });
}

/** Dispatches "change" when a property may have changed, and "saved" for each confirmed edit. */
export class Store extends EventTarget {
  /** @type {RequestError | null} Why the outbox cannot be sent. */
  error = null;
  /** @type {Edit[]} */
  pendingEdits = [];
  /** @type {Map<string, string>} The edits that did not fit in localStorage. */
  #overflow = new Map();
  #keyPrefix;
  #lastTimestamp = 0;

  /**
   * @param {string} projectId
   * @param {EditState} state
   */
  constructor(projectId, state) {
    super();
    this.#keyPrefix = `vgcn:${projectId}:`;
    this.state = state;
    this.#update();
    addEventListener("beforeunload", (event) => {
      if (this.pendingEdits.length) event.preventDefault();
    });
  }

  /** The server's classes, with the outbox applied. */
  get classes() {
    return this.pendingEdits.reduce(applyClassEdit, this.state.classes);
  }

  /** @param {EditState} state */
  setState(state) {
    if (state.version >= this.state.version) this.state = state;
    this.#update();
  }

  /** @param {Edit} edit */
  enqueue(edit) {
    this.#lastTimestamp = Math.max(this.#lastTimestamp + 1, Date.now());
    const id = crypto.randomUUID();
    const key = `${this.#keyPrefix}${this.#lastTimestamp}:${id}`;
    const text = JSON.stringify({ ...edit, id });
    try {
      localStorage.setItem(key, text);
    } catch {
      this.#overflow.set(key, text);
    }
    this.flush();
    this.#update();
  }

  /** Send the outbox in order. The lock keeps that order across tabs. */
  flush = coalesceCalls(() =>
    navigator.locks.request(this.#keyPrefix, async () => {
      try {
        for (const [key, edit] of this.#readOutbox()) await this.#sendEdit(key, edit);
        this.error = null;
      } catch (error) {
        this.error = error instanceof RequestError ? error : new RequestError(String(error), 0);
      }
      this.#update();
    }),
  );

  /**
   * @param {string} key
   * @param {Edit} edit
   */
  async #sendEdit(key, edit) {
    try {
      const { editState, imageId } = await postJson("edits", edit);
      if (editState.version >= this.state.version) this.state = editState;
      this.dispatchEvent(new CustomEvent("saved", { detail: { edit, imageId } }));
    } catch (error) {
      if (!(error instanceof RequestError && INVALID_EDIT_STATUSES.includes(error.status)))
        throw error;
      showError(error);
    }
    localStorage.removeItem(key);
    this.#overflow.delete(key);
  }

  /** @returns {[string, Edit][]} */
  #readOutbox() {
    return [...Object.entries(localStorage), ...this.#overflow]
      .filter(([key]) => key.startsWith(this.#keyPrefix))
      .sort(([a], [b]) => (a < b ? -1 : 1))
      .map(([key, text]) => [key, JSON.parse(text)]);
  }

  #update() {
    this.pendingEdits = this.#readOutbox().map(([, edit]) => edit);
    this.dispatchEvent(new Event("change"));
  }
}
