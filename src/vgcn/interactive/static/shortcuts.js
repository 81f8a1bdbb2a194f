// Keyboard shortcuts. Most of them click the control that has the same function.

import { getElement, getInput } from "./dom.js";

/**
 * @import { ClassList } from "./classes.js"
 * @import { Tools } from "./tools.js"
 * @import { Viewer } from "./viewer.js"
 */

const SELECTOR_BY_KEY = new Map([
  ["b", "[value=brush]"],
  ["p", "[value=polygon]"],
  ["e", "[value=eraser]"],
  ["m", "[value=pan]"],
  ["f", "[value=fill]"],
  ["o", "[value=outlines]"],
  ["u", "[value=uncertainty]"],
  ["h", "#show-map"],
  ["n", "#suggest"],
  ["ctrl+z", "#undo"],
  ["ctrl+shift+z", "#redo"],
  ["ctrl+y", "#redo"],
]);

/**
 * @param {Viewer} viewer
 * @param {Tools} tools
 * @param {ClassList} classList
 */
export function bindShortcuts(viewer, tools, classList) {
  addEventListener("keydown", (event) => {
    const target = /** @type {Element} */ (event.target);
    if (target.closest("[type=text], select, dialog")) return;
    const hasCommandKey = (event.ctrlKey || event.metaKey) && !event.altKey; // AltGr sets both.
    const key =
      (hasCommandKey ? `ctrl+${event.shiftKey ? "shift+" : ""}` : "") + event.key.toLowerCase();
    const selector = SELECTOR_BY_KEY.get(key);
    if (selector) getElement(selector, HTMLElement).click();
    else if (/^[1-9]$/.test(key)) classList.selectClass(Number(key) - 1);
    else if (key === "0") viewer.map.getView().setResolution(1);
    else if (key === "[") getInput("#brush-size").stepDown(2);
    else if (key === "]") getInput("#brush-size").stepUp(2);
    else if (key === "enter" && target === document.body) tools.polygon.finishDrawing();
    else if (key === "escape") tools.polygon.abortDrawing();
    else if (key === "backspace") tools.polygon.removeLastPoint();
    else if (key === " ") tools.setSpaceHeld(true);
    else return;
    event.preventDefault();
    tools.update();
  });
  addEventListener("keyup", ({ key }) => key === " " && tools.setSpaceHeld(false));
  addEventListener("blur", () => tools.setSpaceHeld(false));
}
