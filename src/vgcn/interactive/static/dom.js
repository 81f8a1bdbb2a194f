// Access to the page's elements. All text is set through `textContent`, and never as HTML.

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @param {ParentNode} parent
 * @returns {T}
 */
export function getElement(selector, type, parent = document) {
  const element = parent.querySelector(selector);
  if (!(element instanceof type)) throw new TypeError(`${selector} is not a ${type.name}.`);
  return element;
}

export const getInput = (/** @type {string} */ selector) => getElement(selector, HTMLInputElement);
export const getButton = (/** @type {string} */ selector) =>
  getElement(selector, HTMLButtonElement);

/**
 * Set the text of an element, and hide the element if `text` is empty.
 * @param {string} selector
 * @param {string} text
 */
export function setText(selector, text) {
  const element = getElement(selector, HTMLElement);
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

/** @param {unknown} error */
export function showError(error) {
  setText("#request-error", error instanceof Error ? error.message : String(error));
}

/**
 * @param {number} count
 * @param {string} noun
 */
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
