// The zoomable image, with its overview and scale bar. Map coordinates are (x, -y) in pixels.

import { getJson, RequestError, sendRequest, sleep } from "./api.js";
import { getElement, getInput, showError } from "./dom.js";
import * as ol from "./vendor/openlayers.js";

/**
 * @typedef {object} ImageInfo
 * @property {string} id
 * @property {number} width
 * @property {number} height
 * @property {number | null} pixelSize In microns.
 * @property {number} tileSide
 * @property {number} levelCount
 * @property {boolean} hasFastOverview
 * @property {number} bandCount
 * @property {number[]} bands
 * @property {number} clipPercent
 */

const MAX_CONCURRENT_TILES = 3; // Browsers open six connections, and edits must not wait for one.
const MIN_RESOLUTION = 1 / 32;
const FIT_PADDING = [64, 48, 40, 48];
const OVERVIEW_SIDE = 140;
const OVERVIEW_RETRY_MS = 300;
const TILE_RETRY_MS = 1000;
const MAX_SCALE_BAR_WIDTH = 150;
const MICRONS_PER_UNIT = Object.entries({ km: 1e9, m: 1e6, mm: 1e3, µm: 1, nm: 1e-3 });

export class Viewer {
  /** @type {ImageInfo | null} */
  image = null;
  #tileLayer = new ol.TileLayer({ className: "image" });
  #marker = new ol.Overlay({
    element: getElement("#marker", HTMLElement),
    positioning: "center-center",
    stopEvent: false,
  });
  map = new ol.OlMap({
    overlays: [this.#marker],
    target: "viewer",
    layers: [this.#tileLayer],
    controls: [new ol.Zoom()],
    interactions: [
      new ol.MouseWheelZoom(),
      new ol.PinchZoom(),
      new ol.KeyboardPan(),
      new ol.KeyboardZoom(),
    ],
    keyboardEventTarget: document,
    maxTilesLoading: MAX_CONCURRENT_TILES,
  });
  #overview = getElement("#overview", HTMLElement);
  #bandSelects = [...getElement("#bands", HTMLElement).querySelectorAll("select")];
  #displayController = new AbortController();
  #requestedImageId = "";

  constructor() {
    for (const control of [getInput("#contrast"), ...this.#bandSelects]) {
      control.addEventListener("change", () => this.#updateDisplay());
    }
    this.map.on("change:view", () => this.#marker.setPosition(undefined));
    getElement("#viewer", HTMLElement).addEventListener("pointerdown", () =>
      this.#marker.setPosition(undefined),
    );
    this.map.on("postrender", () => this.#updateNavigation());
    this.#overview.addEventListener("pointerdown", (event) => this.#centreOnOverview(event));
    this.#overview.addEventListener("pointermove", (event) => this.#centreOnOverview(event));
  }

  /** Image pixels per CSS pixel. */
  get resolution() {
    return this.map.getView().getResolution() ?? 1;
  }

  /** @param {string} id */
  async openImage(id) {
    this.#requestedImageId = id;
    /** @type {ImageInfo} */
    const image = { id, ...(await getJson(`images/${id}`)) };
    if (id !== this.#requestedImageId) return;
    this.image = image;
    const extent = [0, -image.height, image.width, 0];
    const view = new ol.View({
      projection: new ol.Projection({ code: id, units: "pixels", extent }),
      center: [image.width / 2, -image.height / 2],
      resolution: 1,
      minResolution: MIN_RESOLUTION,
      maxResolution: Math.max(image.width, image.height) / 200,
      extent,
      constrainOnlyCenter: true,
      enableRotation: false,
    });
    // Without a pyramid, showing all of a large image means decoding all of it.
    if (image.hasFastOverview) view.fit(extent, { size: this.map.getSize(), padding: FIT_PADDING });
    this.#tileLayer.setExtent(extent);
    this.map.setView(view);

    getInput("#contrast").value = String(image.clipPercent);
    getElement("#bands", HTMLElement).hidden = image.bandCount === 1;
    for (const [channel, select] of this.#bandSelects.entries()) {
      select.replaceChildren(
        ...Array.from({ length: image.bandCount }, (_, band) => new Option(`${band + 1}`)),
      );
      select.selectedIndex = image.bands[channel];
    }
    this.#updateDisplay();
  }

  /**
   * Move to a pixel, at full resolution or closer, and mark it until the next click.
   * @param {number} x
   * @param {number} y
   */
  highlightPoint(x, y) {
    this.#marker.setPosition([x, -y]);
    this.map
      .getView()
      .animate({ center: [x, -y], resolution: Math.min(this.resolution, 1), duration: 350 });
  }

  /** Return the visible part of the image as whole pixels: [left, top, right, bottom]. */
  getVisibleBox() {
    const [left, bottom, right, top] = this.map.getView().calculateExtent(this.map.getSize());
    return [
      Math.max(Math.floor(left), 0),
      Math.max(Math.floor(-top), 0),
      Math.min(Math.ceil(right), this.image?.width ?? 0),
      Math.min(Math.ceil(-bottom), this.image?.height ?? 0),
    ];
  }

  #updateDisplay() {
    const { image } = this;
    if (!image) return;
    this.#displayController.abort();
    this.#displayController = new AbortController();
    const { signal } = this.#displayController;
    const [red, green, blue] = this.#bandSelects.map((select) => select.selectedIndex);
    const query = `red=${red}&green=${green}&blue=${blue}&clipPercent=${getInput("#contrast").value}`;
    const getPath = (/** @type {number[]} */ ...key) =>
      `images/${image.id}/tiles/${key.join("/")}?${query}`;
    const topLevel = image.levelCount - 1;
    this.#tileLayer.setSource(
      new ol.ImageTileSource({
        loader: (z, x, y, options) =>
          loadTile(getPath(topLevel - z, y, x), AbortSignal.any([signal, options.signal]), 0),
        projection: this.map.getView().getProjection(),
        tileGrid: new ol.TileGrid({
          extent: [0, -image.height, image.width, 0],
          resolutions: Array.from({ length: image.levelCount }, (_, z) => 2 ** (topLevel - z)),
          tileSize: image.tileSide,
        }),
        transition: 0,
        wrapX: false,
      }),
    );

    const canvas = getElement("canvas", HTMLCanvasElement, this.#overview);
    const scale = OVERVIEW_SIDE / Math.max(image.width, image.height);
    canvas.width = Math.ceil(image.width * scale);
    canvas.height = Math.ceil(image.height * scale);
    const side = image.tileSide * 2 ** topLevel * scale;
    loadTile(getPath(topLevel, 0, 0), signal, OVERVIEW_RETRY_MS).then(
      (tile) => canvas.getContext("2d")?.drawImage(tile, 0, 0, side, side),
      () => {}, // `loadTile` has shown the error.
    );
  }

  #updateNavigation() {
    if (!this.image) return;
    const { width, height, pixelSize } = this.image;
    const [left, top, right, bottom] = this.getVisibleBox();
    this.#overview.hidden = right - left === width && bottom - top === height;
    const insets = [top / height, 1 - right / width, 1 - bottom / height, left / width];
    getElement("div", HTMLElement, this.#overview).style.inset = insets
      .map((inset) => `${100 * inset}%`)
      .join(" ");

    const maxLength = MAX_SCALE_BAR_WIDTH * this.resolution * (pixelSize ?? 1);
    const power = 10 ** Math.floor(Math.log10(maxLength));
    const length = power * ([5, 2].find((digit) => digit * power <= maxLength) ?? 1);
    const [unit, unitLength] = (pixelSize &&
      MICRONS_PER_UNIT.find(([, microns]) => microns <= length)) || ["px", 1];
    const bar = getElement("#scale-bar", HTMLElement);
    bar.textContent = `${(length / unitLength).toLocaleString("en")} ${unit}`;
    bar.style.width = `${(MAX_SCALE_BAR_WIDTH * length) / maxLength}px`;
  }

  /** @param {PointerEvent} event */
  #centreOnOverview({ buttons, offsetX, offsetY }) {
    if (!this.image || !buttons) return;
    const scale = Math.max(this.image.width, this.image.height) / OVERVIEW_SIDE;
    this.map.getView().setCenter([offsetX * scale, -offsetY * scale]);
  }
}

/**
 * Fetch a tile. Retry while the server is computing it (202) or is unreachable.
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {number} pendingDelay The milliseconds to wait after a 202.
 */
async function loadTile(path, signal, pendingDelay) {
  while (!signal.aborted) {
    try {
      const response = await sendRequest(path, { signal });
      if (response.status === 200) return await createImageBitmap(await response.blob());
      await sleep(pendingDelay);
    } catch (error) {
      if (error instanceof RequestError && error.status) {
        if (error.status !== 403) showError(error);
        throw error;
      }
      await sleep(TILE_RETRY_MS);
    }
  }
  throw signal.reason;
}
