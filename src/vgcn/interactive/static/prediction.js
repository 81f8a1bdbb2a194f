// The predicted map. The server renders the whole view as one image, which replaces the previous
// one only once it is decoded.

import { coalesceCalls, RequestError, sendRequest } from "./api.js";
import { getElement, getInput, showError } from "./dom.js";
import * as ol from "./vendor/openlayers.js";

/**
 * @import { Viewer } from "./viewer.js"
 * @typedef {object} ModelStatus The server's `EditorStatus`.
 * @property {number} version
 * @property {number} revision
 * @property {number} pending_tile_count
 * @property {number} drawn_class_count
 * @property {boolean} uses_backbone
 * @property {string | null} error
 */

const MAX_VIEW_PIXELS = 2 ** 22;
/** @type {Record<string, number>} */
const OPACITY_FACTORS = { fill: 1, outlines: 2.2, uncertainty: 1.6 };

export class PredictionLayer {
  /** Whether the server has loaded the model. */
  isEnabled = false;
  isLoading = false;
  /** Those of the last response, which say what the map on screen was computed from. */
  #headers = new Headers();
  #canvas = Object.assign(document.createElement("canvas"), { className: "prediction", width: 0 });
  #frame = { imageId: "", left: 0, top: 0, scale: 1, style: "fill" };
  #layer = new ol.Layer({ render: () => this.#positionCanvas(), zIndex: 1 });
  #viewer;

  /** @param {Viewer} viewer */
  constructor(viewer) {
    this.#viewer = viewer;
    viewer.map.addLayer(this.#layer);
    viewer.map.on("moveend", this.refresh);
    getInput("#opacity").addEventListener("input", () => this.#positionCanvas());
    getInput("#show-map").addEventListener("change", () => this.#positionCanvas());
    getElement("#map-styles", HTMLElement).addEventListener("change", this.refresh);
  }

  /**
   * @param {ModelStatus} model
   * @param {number} editVersion
   */
  isStale(model, editVersion) {
    return (
      this.#headers.get("Edit-Version") !== `${editVersion}` ||
      this.#headers.get("Model-Version") !== `${model.version}` ||
      ![null, `${model.revision}`].includes(this.#headers.get("Partial-Revision"))
    );
  }

  /** Return the part of the map that is in view, if any. `scale` is in image pixels. */
  getWindow() {
    const { resolution } = this.#viewer;
    const [left, top, right, bottom] = this.#viewer.getVisibleBox();
    if (right <= left || bottom <= top) return null;
    const minStep = Math.sqrt(((right - left) * (bottom - top)) / MAX_VIEW_PIXELS);
    const scale = 2 ** Math.max(Math.round(Math.log2(resolution)), Math.ceil(Math.log2(minStep)));
    const step = Math.max(scale, 1);
    const [x, y] = [left, top].map((start) => start - (start % step));
    const query = `left=${x}&top=${y}&right=${right}&bottom=${bottom}&step=${step}`;
    return { x, y, step, scale, query };
  }

  refresh = coalesceCalls(async () => {
    const { image } = this.#viewer;
    const mapWindow = this.getWindow();
    if (!this.isEnabled || !image || !mapWindow) return;
    const { x, y, step, scale } = mapWindow;
    const style = getInput("[name=map-style]:checked").value;
    // Outlines are drawn at the screen's resolution to stay thin.
    const zoom = style === "outlines" ? step / scale : 1;
    const query = `${mapWindow.query}&zoom=${zoom}&style=${style}`;
    this.isLoading = true;
    try {
      const response = await sendRequest(`images/${image.id}/map?${query}`);
      const bitmap = await createImageBitmap(await response.blob());
      Object.assign(this.#canvas, { width: bitmap.width, height: bitmap.height });
      this.#canvas.getContext("bitmaprenderer")?.transferFromImageBitmap(bitmap);
      this.#frame = { imageId: image.id, left: x, top: y, scale: step / zoom, style };
      this.#headers = response.headers;
      this.#positionCanvas();
      this.#canvas.dataset.version = response.headers.get("Edit-Version") ?? "";
      this.#canvas.dataset.complete = `${!response.headers.has("Partial-Revision")}`;
    } catch (error) {
      this.#headers = new Headers(); // The next status poll retries, or reports a lost connection.
      if (error instanceof RequestError && [400, 500, 507].includes(error.status)) showError(error);
    }
    this.isLoading = false;
  });

  #positionCanvas() {
    const { imageId, left, top, scale, style } = this.#frame;
    const [x, y] = this.#viewer.map.getPixelFromCoordinate([left, -top]) ?? [0, 0];
    const isVisible = getInput("#show-map").checked && imageId === this.#viewer.image?.id;
    Object.assign(this.#canvas.style, {
      opacity: isVisible ? getInput("#opacity").valueAsNumber * OPACITY_FACTORS[style] : 0,
      transform: `translate(${x}px, ${y}px) scale(${scale / this.#viewer.resolution})`,
    });
    return this.#canvas;
  }
}
