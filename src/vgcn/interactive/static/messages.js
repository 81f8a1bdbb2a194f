// The texts that say what to do next, and whether the strokes are saved.

import { formatCount, setText } from "./dom.js";

/**
 * @import { RequestError } from "./api.js"
 * @import { ClassInfo } from "./store.js"
 */

const MAX_HINTED_VERSION = 8; // After this many edits, the user needs no more hints.

/**
 * @param {RequestError | null} error
 * @param {number} pendingCount
 */
export function showSaveState(error, pendingCount) {
  const pending = formatCount(pendingCount, "unsaved edit");
  setText("#save-state", pendingCount ? (error ? pending : "Saving…") : "✓ Saved");
  let cause = error?.message;
  if (error?.status === 0) {
    cause += " If it has stopped, run the same vgcn annotate command again, and open its URL.";
  } else if (error?.status === 403) {
    cause = "The server was restarted. Continue at the URL that it printed.";
  }
  const consequence = pendingCount
    ? `This browser keeps ${pending}, and retries automatically.`
    : "All your strokes are saved.";
  setText("#connection-error", cause ? `${cause} ${consequence}` : "");
}

/**
 * @param {ClassInfo[]} classes
 * @param {ClassInfo | undefined} selected
 * @param {Set<string>} drawnNames The classes that are drawn in this image.
 * @param {boolean} hasMap
 * @param {number} version The number of edits since the server started.
 */
export function showHint(classes, selected, drawnNames, hasMap, version) {
  let hint = "";
  if (hasMap) {
    if (version < MAX_HINTED_VERSION)
      hint = "Where the map is wrong, choose the right class and draw over it.";
  } else if (!selected || !drawnNames.has(selected.name)) {
    hint = `Draw a stroke over an example of “${selected?.name ?? "a class"}”.`;
  } else if (drawnNames.size < 2) {
    const index = classes.findIndex(({ name }) => !drawnNames.has(name));
    hint =
      index < 0
        ? "Now add a second class."
        : `Now choose “${classes[index].name}” on the left, or press ${index + 1}.`;
  }
  setText("#hint", hint);
}
