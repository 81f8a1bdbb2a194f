// The export dialog. The job runs on the server, so it survives a reload.

import { postJson } from "./api.js";
import { getButton, getElement, setText, showError } from "./dom.js";

/**
 * @import { Viewer } from "./viewer.js"
 * @typedef {object} ExportStatus
 * @property {"running" | "done" | "cancelled" | "failed"} state
 * @property {number | null} progress A fraction, or null if it is unknown.
 * @property {string} message
 */

/** @param {ExportStatus} status */
export function showExportStatus({ state, progress, message }) {
  const bar = getElement("#export-progress", HTMLProgressElement);
  const isRunning = state === "running";
  bar.hidden = getButton("#cancel-export").hidden = !isRunning;
  if (progress === null) bar.removeAttribute("value");
  else bar.value = progress;
  getButton("#start-export").disabled = isRunning;
  getElement("#export-download", HTMLElement).hidden = state !== "done";
  setText("#export-message", message);
}

/** @param {Viewer} viewer */
export function initializeExportDialog(viewer) {
  getButton("#open-export").onclick = () =>
    getElement("#export-dialog", HTMLDialogElement).showModal();
  getButton("#start-export").onclick = () => {
    const format = getElement("#export-format", HTMLSelectElement).value;
    postJson(`images/${viewer.image?.id}/export`, { format }).then(showExportStatus, showError);
  };
  getButton("#cancel-export").onclick = () =>
    postJson("export/cancel", {}).then(showExportStatus, showError);
}
