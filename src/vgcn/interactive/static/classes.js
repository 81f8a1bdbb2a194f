// The list of classes, with their names, colours and areas.

import { formatCount, getButton, getElement, showError } from "./dom.js";

/** @import { ClassInfo, Store } from "./store.js" */

export class ClassList {
  #list = getElement("#classes", HTMLElement);
  #selectedIndex = 0;
  #renderedClasses = "";
  /** @type {Map<string, string>} */
  #areas = new Map();
  /** @type {Map<string, number>} */
  #objectCounts = new Map();
  #store;
  #palette;
  #onSelect;

  /**
   * @param {Store} store
   * @param {string[]} palette The colours for new classes.
   * @param {() => void} onSelect
   */
  constructor(store, palette, onSelect) {
    this.#store = store;
    this.#palette = palette;
    this.#onSelect = onSelect;
    store.addEventListener("change", () => this.#render());
    getButton("#add-class").onclick = () => {
      this.addClass();
      getElement("li:last-child [type=text]", HTMLInputElement, this.#list).select();
    };
  }

  get hasAreas() {
    return this.#areas.size > 1;
  }

  /** @returns {ClassInfo | undefined} */
  get selected() {
    return this.#store.classes[this.#selectedIndex];
  }

  /** Add, select and return a class with an unused name and, if there is one, an unused colour. */
  addClass() {
    const { classes } = this.#store;
    let number = classes.length + 1;
    while (classes.some(({ name }) => name === `Class ${number}`)) number++;
    const name = `Class ${number}`;
    const colour =
      this.#palette.find((candidate) => classes.every((item) => item.colour !== candidate)) ??
      this.#palette[number % this.#palette.length];
    this.#store.enqueue({ type: "putClass", name, colour, oldName: name });
    this.selectClass(classes.length);
    return { name, colour };
  }

  /** @param {number} index */
  selectClass(index) {
    if (index >= this.#store.classes.length) return;
    this.#selectedIndex = index;
    this.#render();
    this.#onSelect();
  }

  /** @param {[string, string][]} areas The name and the formatted area of each class. */
  showAreas(areas) {
    this.#areas = new Map(areas);
    this.#render();
  }

  /** @param {[string, number][]} counts The name of each class, and its number of objects. */
  showObjectCounts(counts) {
    this.#objectCounts = new Map(counts);
    this.#render();
  }

  #render() {
    const { classes } = this.#store;
    // Rebuilding the rows would discard a name that is being typed.
    if (this.#renderedClasses !== JSON.stringify(classes)) {
      this.#renderedClasses = JSON.stringify(classes);
      this.#list.replaceChildren(...classes.map((item, index) => this.#makeRow(item, index)));
    }
    this.#selectedIndex = Math.max(Math.min(this.#selectedIndex, classes.length - 1), 0);
    for (const [index, row] of [...this.#list.children].entries()) {
      row.ariaCurrent = String(index === this.#selectedIndex);
      const area = this.#areas.get(classes[index].name);
      const count = this.#objectCounts.get(classes[index].name);
      const text = [area, count && formatCount(count, "object")].filter(Boolean).join("\n");
      const output = getElement("output", HTMLElement, row);
      if (output.textContent !== text) output.textContent = text;
    }
  }

  /**
   * @param {ClassInfo} item
   * @param {number} index
   */
  #makeRow(item, index) {
    const template = getElement("#class-row", HTMLTemplateElement);
    const row = getElement("li", HTMLElement, document.importNode(template.content, true));
    const nameInput = getElement("[type=text]", HTMLInputElement, row);
    const colourInput = getElement("[type=color]", HTMLInputElement, row);
    getElement("kbd", HTMLElement, row).textContent = index < 9 ? `${index + 1}` : "";
    nameInput.value = item.name;
    colourInput.value = item.colour;
    row.onclick = () => this.selectClass(index);
    nameInput.onkeydown = ({ key }) => {
      if (key === "Escape") nameInput.value = item.name;
      if (key === "Enter" || key === "Escape") nameInput.blur();
    };
    row.onchange = () => {
      const name = nameInput.value.trim().normalize() || item.name;
      nameInput.value = item.name;
      if (name !== item.name && this.#store.classes.some((other) => other.name === name)) {
        showError(`A class is already named "${name}".`);
        return;
      }
      this.#store.enqueue({
        type: "putClass",
        name,
        colour: colourInput.value,
        oldName: item.name,
      });
    };
    getElement("button", HTMLElement, row).onclick = (event) => {
      event.stopPropagation();
      this.#store.enqueue({ type: "removeClass", name: item.name });
    };
    return row;
  }
}
