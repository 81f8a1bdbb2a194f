// Previews of unsaved edits. They are SVG, because a change to a vector layer would make OpenLayers
// redraw the whole view, which competes with the server for the processor.

import * as ol from "./vendor/openlayers.js";

/**
 * @import { DrawEdit, Store } from "./store.js"
 * @import { Viewer } from "./viewer.js"
 */

const ERASER_COLOUR = "#ffffffb0";

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 */
function createSvgElement(tag, attributes = {}) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

export class SketchLayer {
  #group = createSvgElement("g");
  #store;

  /**
   * @param {Viewer} viewer
   * @param {Store} store
   * @param {number} zIndex
   */
  constructor(viewer, store, zIndex) {
    this.#store = store;
    const container = Object.assign(document.createElement("div"), { className: "sketches" });
    container.appendChild(createSvgElement("svg")).append(this.#group);
    const render = () => {
      const [x, y] = viewer.map.getPixelFromCoordinate([0, 0]) ?? [0, 0];
      this.#group.setAttribute("transform", `translate(${x} ${y}) scale(${1 / viewer.resolution})`);
      return container;
    };
    viewer.map.addLayer(new ol.Layer({ render, zIndex }));
  }

  /** @param {DrawEdit[]} edits */
  showEdits(edits) {
    this.#group.replaceChildren(...edits.map((edit) => this.#createPath(edit)));
  }

  /** @param {DrawEdit} edit */
  #createPath({ tool, points, width, className }) {
    const classColour = this.#store.classes.find(({ name }) => name === className)?.colour;
    const colour = tool === "eraser" ? ERASER_COLOUR : (classColour ?? "none");
    const d = `M${points[0]}L${points.join(" ")}`; // A dot is a line of zero length.
    return createSvgElement(
      "path",
      tool === "polygon" ? { d, fill: colour } : { d, stroke: colour, "stroke-width": `${width}` },
    );
  }
}
