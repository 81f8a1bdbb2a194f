// The brush, the polygon, the eraser and panning, for a mouse, a pen or a finger.

import { getElement, getInput } from "./dom.js";
import { SketchLayer } from "./sketches.js";
import * as ol from "./vendor/openlayers.js";

/**
 * @import { ClassList } from "./classes.js"
 * @import { DrawEdit, Store } from "./store.js"
 * @import { Viewer } from "./viewer.js"
 * @typedef {import("ol/MapBrowserEvent.js").default} MapEvent
 */

const PEN_ERASER_BUTTON = 5;
const TOUCH_EVENT_TYPES = /** @type {const} */ ([
  "pointerdown",
  "pointermove",
  "pointerup",
  "pointercancel",
]);
const MIN_POINT_DISTANCE = 2; // CSS pixels.
const MAX_POINT_COUNT = 5000; // A longer stroke is split, to stay within the server's limit.

const getButtonIndex = (/** @type {MapEvent} */ event) =>
  /** @type {PointerEvent} */ (event.originalEvent).button;
const toImagePoint = (/** @type {number[]} */ [x, y]) =>
  [x, -y].map((value) => Math.round(100 * value) / 100);

export class Tools {
  #isSpaceHeld = false;
  /** @type {DrawEdit | null} The brush or eraser stroke in progress. */
  #stroke = null;
  #isPenStroke = false;
  #preview;
  #cursor = getElement("#brush-cursor", HTMLElement);
  polygon = new ol.Draw({
    type: "Polygon",
    condition: (event) => this.#tool === "polygon" && getButtonIndex(event) === 0,
  });
  #viewer;
  #store;
  #classList;

  /**
   * @param {Viewer} viewer
   * @param {Store} store
   * @param {ClassList} classList
   */
  constructor(viewer, store, classList) {
    this.#viewer = viewer;
    this.#store = store;
    this.#classList = classList;
    this.#preview = new SketchLayer(viewer, store, 4);
    const { map } = viewer;
    map.addInteraction(new ol.DragPan({ condition: (event) => this.#shouldPan(event) }));
    map.addInteraction(this.polygon);
    const brush = new ol.PointerInteraction({
      handleDownEvent: (event) => this.#startStroke(event),
      handleDragEvent: (event) => this.#extendStroke(event),
      handleUpEvent: () => this.#finishStroke(),
      stopDown: () => false,
    });
    map.addInteraction(brush);
    for (const type of TOUCH_EVENT_TYPES) {
      addEventListener(type, (event) => this.#filterTouch(event), { capture: true });
    }
    map.on("change:view", () => this.polygon.abortDrawing());
    this.polygon.on("drawend", ({ feature }) => {
      const [ring] = /** @type {ol.Polygon} */ (feature.getGeometry()).getCoordinates();
      this.#submitEdit(this.#makeEdit("polygon", ring));
    });

    const viewport = getElement("#viewer", HTMLElement);
    viewport.addEventListener("contextmenu", (event) => event.preventDefault());
    viewport.addEventListener("pointerdown", () => {
      if (document.activeElement instanceof HTMLElement) document.activeElement.blur();
    });
    viewport.addEventListener("pointermove", ({ clientX, clientY }) => {
      this.#cursor.style.inset = `${clientY}px auto auto ${clientX}px`;
      this.update();
    });
    viewport.addEventListener("pointerleave", () => this.update());
    getElement("#tools", HTMLElement).addEventListener("change", () => this.update());
    this.update();
  }

  get #tool() {
    return this.#isSpaceHeld ? "pan" : getInput("[name=tool]:checked").value;
  }

  /** @param {boolean} isHeld */
  setSpaceHeld(isHeld) {
    this.#isSpaceHeld = isHeld;
    this.update();
  }

  /** Apply the toolbar's tool and brush size. */
  update() {
    const element = getElement("#viewer", HTMLElement);
    element.dataset.tool = this.#tool;
    this.polygon.setActive(getInput("[value=polygon]").checked);
    this.#cursor.hidden = !["brush", "eraser"].includes(this.#tool) || !element.matches(":hover");
    this.#cursor.style.width = this.#cursor.style.height = `${getInput("#brush-size").value}px`;
  }

  /**
   * Ignore a palm during a pen stroke. A second finger cancels a stroke, and pinches instead.
   * @param {PointerEvent} event
   */
  #filterTouch(event) {
    if (!this.#stroke || event.pointerType !== "touch") return;
    if (this.#isPenStroke) {
      event.stopPropagation();
    } else if (event.type === "pointerdown") {
      this.#stroke = null;
      this.#drawPreview();
    }
  }

  /** @param {MapEvent} event */
  #shouldPan(event) {
    const isPinching = (event.activePointers?.length ?? 0) > 1;
    return this.#tool === "pan" || isPinching || [1, 2].includes(getButtonIndex(event));
  }

  /**
   * @param {string} tool
   * @param {number[][]} coordinates
   * @returns {DrawEdit}
   */
  #makeEdit(tool, coordinates) {
    return {
      type: "draw",
      tool,
      imageId: this.#viewer.image?.id ?? "",
      points: coordinates.map(toImagePoint),
      width: getInput("#brush-size").valueAsNumber * this.#viewer.resolution,
      className: (this.#classList.selected ?? this.#classList.addClass()).name,
    };
  }

  /** @param {MapEvent} event */
  #startStroke(event) {
    const tool = getButtonIndex(event) === PEN_ERASER_BUTTON ? "eraser" : this.#tool;
    if (!this.#viewer.image || this.#shouldPan(event) || tool === "polygon") return false;
    this.#stroke = this.#makeEdit(tool, [event.coordinate]);
    this.#isPenStroke = /** @type {PointerEvent} */ (event.originalEvent).pointerType === "pen";
    this.#drawPreview();
    return true;
  }

  /** @param {MapEvent} event */
  #extendStroke(event) {
    if (this.#stroke) {
      const { points } = this.#stroke;
      const [x, y] = toImagePoint(event.coordinate);
      const [lastX, lastY] = points[points.length - 1];
      if (Math.hypot(x - lastX, y - lastY) < MIN_POINT_DISTANCE * this.#viewer.resolution) return;
      if (points.push([x, y]) === MAX_POINT_COUNT) {
        this.#submitEdit(this.#stroke);
        this.#stroke.points = [[x, y]];
      }
    }
    this.#drawPreview();
  }

  #finishStroke() {
    if (this.#stroke) this.#submitEdit(this.#stroke);
    this.#stroke = null;
    this.#drawPreview();
    return false;
  }

  /** @param {DrawEdit} edit */
  #submitEdit(edit) {
    const { width, height } = this.#viewer.image ?? { width: 0, height: 0 };
    const margin = edit.width / 2;
    const points = [edit.points[0], ...edit.points];
    const shape = edit.tool === "polygon" ? new ol.Polygon([points]) : new ol.LineString(points);
    if (shape.intersectsExtent([-margin, -margin, width + margin, height + margin]))
      this.#store.enqueue(edit);
  }

  #drawPreview() {
    this.#preview.showEdits(this.#stroke ? [this.#stroke] : []);
  }
}
