// The held-out score, the area of each class, and the number of its objects in the view.

import { coalesceCalls, getJson, sleep } from "./api.js";
import { formatCount, setText } from "./dom.js";

/**
 * @import { ClassList } from "./classes.js"
 * @import { PredictionLayer } from "./prediction.js"
 * @import { Viewer } from "./viewer.js"
 */

const MIN_INTERVAL_MS = 700;
const MAX_LOAD = 0.1; // The fraction of its time that the server spends on these.

export class StatisticsPanel {
  #version = "";
  #statisticsKey = "";
  #countsKey = "";
  #viewer;
  #prediction;
  #classList;

  /**
   * @param {Viewer} viewer
   * @param {PredictionLayer} prediction
   * @param {ClassList} classList
   */
  constructor(viewer, prediction, classList) {
    this.#viewer = viewer;
    this.#prediction = prediction;
    this.#classList = classList;
  }

  /** @param {string} version It changes whenever the map may have. */
  refresh(version) {
    this.#version = version;
    this.#fetchStaleParts();
  }

  #fetchStaleParts = coalesceCalls(async () => {
    const start = performance.now();
    const hasFetched = [await this.#fetchStatistics(), await this.#fetchCounts()].includes(true);
    if (hasFetched) await sleep(Math.max(MIN_INTERVAL_MS, (performance.now() - start) / MAX_LOAD));
  });

  async #fetchStatistics() {
    const imageId = this.#viewer.image?.id;
    const key = `${imageId}:${this.#version}`;
    if (!imageId || key === this.#statisticsKey || this.#prediction.isLoading) return false;
    const statistics = await getJson(`images/${imageId}/statistics`).catch(() => null);
    if (!statistics) return false;
    this.#statisticsKey = key;
    const { score, areas, coverage } = statistics;
    this.#classList.showAreas(areas);
    setText(
      "#coverage",
      areas.length && coverage < 1
        ? `Estimated from the ${Math.floor(100 * coverage)}% mapped so far.`
        : "",
    );
    setText("#score", score === null ? "–" : `${(100 * score).toFixed(1)}%`);
    setText(
      "#score-note",
      score === null
        ? "It appears once classes have several strokes."
        : "Each stroke is scored by a model fitted without it.",
    );
    return true;
  }

  async #fetchCounts() {
    const mapWindow = this.#prediction.getWindow();
    const path = `images/${this.#viewer.image?.id}/objects?${mapWindow?.query}`;
    const key = `${path}:${this.#version}`;
    if (key === this.#countsKey || this.#prediction.isLoading) return false;
    const objects = mapWindow ? await getJson(path).catch(() => null) : { counts: [], cutCount: 0 };
    if (!objects) return false;
    this.#countsKey = key;
    const { counts, cutCount } = objects;
    this.#classList.showObjectCounts(counts);
    const cutNote = cutCount ? ` Its edge cuts ${formatCount(cutCount, "object")}.` : "";
    setText("#object-note", counts.length ? `Objects are counted in this view.${cutNote}` : "");
    return true;
  }
}
