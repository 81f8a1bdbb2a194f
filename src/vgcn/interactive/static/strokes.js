// The layer of annotations: the server's polygons, and sketches of the edits that those lack.

import { coalesceCalls, getJson } from "./api.js";
import { SketchLayer } from "./sketches.js";
import * as ol from "./vendor/openlayers.js";

/**
 * @import { DrawEdit, Store } from "./store.js"
 * @import { Viewer } from "./viewer.js"
 */

const CASING = new ol.Stroke({ color: "#000b", width: 1.25 });

export class StrokeLayer {
  /** @type {Set<string>} The classes that are drawn in this image. */
  drawnClassNames = new Set();
  #saved = new ol.VectorSource();
  #sketches;
  /** @type {DrawEdit[]} The confirmed edits that the polygons may not include yet. */
  #confirmedEdits = [];
  #loadedKey = "";
  #sketchedKey = "";
  #viewer;
  #store;

  /**
   * @param {Viewer} viewer
   * @param {Store} store
   */
  constructor(viewer, store) {
    this.#viewer = viewer;
    this.#store = store;
    viewer.map.addLayer(
      new ol.VectorLayer({ source: this.#saved, zIndex: 2, className: "strokes" }),
    );
    this.#sketches = new SketchLayer(viewer, store, 3);
    viewer.map.on("change:view", () => {
      this.#saved.clear(true);
      this.#loadedKey = "";
      this.#drawSketches();
    });
    store.addEventListener("change", () => this.#drawSketches());
    store.addEventListener("saved", (event) => {
      const { edit } = /** @type {CustomEvent} */ (event).detail;
      if (edit.type === "draw") this.#confirmedEdits.push(edit);
    });
  }

  /** Fetch the polygons if the image or the project has changed. */
  refresh = coalesceCalls(async () => {
    const imageId = this.#viewer.image?.id;
    const key = `${imageId}:${this.#store.state.version}`;
    if (!imageId || key === this.#loadedKey) return;
    const includedCount = this.#confirmedEdits.length;
    const collection = await getJson(`images/${imageId}/strokes`).catch(() => null);
    if (!collection || imageId !== this.#viewer.image?.id) return;
    const features = new ol.GeoJSON().readFeatures(collection);
    for (const feature of features) {
      feature.getGeometry()?.scale(1, -1, [0, 0]);
      const fill = new ol.Fill({ color: [...feature.get("classification").color, 0.85] });
      feature.setStyle(new ol.Style({ fill, stroke: CASING }));
    }
    this.drawnClassNames = new Set(features.map((feature) => feature.get("classification").name));
    this.#saved.clear(true);
    this.#saved.addFeatures(features);
    this.#loadedKey = key;
    this.#confirmedEdits.splice(0, includedCount);
    this.#drawSketches();
  });

  #drawSketches() {
    const edits = [...this.#confirmedEdits, ...this.#store.pendingEdits]
      .filter((edit) => edit.type === "draw")
      .filter(({ imageId }) => imageId === this.#viewer.image?.id);
    if (this.#sketchedKey === JSON.stringify(edits)) return;
    this.#sketchedKey = JSON.stringify(edits);
    this.#sketches.showEdits(edits);
  }
}
