// The entry point: connects the page's parts, and polls the server's status.

import { getJson, RequestError, sleep } from "./api.js";
import { ClassList } from "./classes.js";
import { formatCount, getButton, getElement, setText, showError } from "./dom.js";
import { initializeExportDialog, showExportStatus } from "./export.js";
import { showHint, showSaveState } from "./messages.js";
import { PredictionLayer } from "./prediction.js";
import { bindShortcuts } from "./shortcuts.js";
import { StatisticsPanel } from "./statistics.js";
import { Store } from "./store.js";
import { StrokeLayer } from "./strokes.js";
import { Tools } from "./tools.js";
import { Viewer } from "./viewer.js";

/** @import { ModelStatus } from "./prediction.js" */

const POLL_INTERVAL_MS = 300;
const MAX_FIRST_RENDER_WAIT_MS = 2000;

const project = await getJson("project").catch((error) => {
  showError(error);
  throw error;
});
const store = new Store(project.id, project.editState);
const viewer = new Viewer();
const classList = new ClassList(store, project.palette, renderState);
const prediction = new PredictionLayer(viewer);
const statistics = new StatisticsPanel(viewer, prediction, classList);
const strokeLayer = new StrokeLayer(viewer, store);
const tools = new Tools(viewer, store, classList);
/** @type {ModelStatus | null} */
let model = null;
/** @type {RequestError | null} */
let pollError = null;

function renderState() {
  const { pendingEdits, state } = store;
  const hasMap = (model?.drawn_class_count ?? 0) > 1 || classList.hasAreas;
  showSaveState(pollError ?? store.error, pendingEdits.length);
  showHint(store.classes, classList.selected, strokeLayer.drawnClassNames, hasMap, state.version);
  getButton("#undo").disabled = !state.canUndo && !pendingEdits.length;
  getButton("#redo").disabled = !state.canRedo && !pendingEdits.length;
  getButton("#suggest").disabled = getButton("#open-export").disabled = !hasMap;
  let activity = model ? "" : "Loading the model. You can already draw.";
  if (model?.pending_tile_count)
    activity = `Computing ${formatCount(model.pending_tile_count, "tile")}…`;
  else if (model?.uses_backbone) activity = "Using the pretrained backbone";
  setText("#activity", activity);
}

/** @param {string} id */
async function openImage(id) {
  if (id === viewer.image?.id) return;
  await viewer.openImage(id);
  history.replaceState(null, "", `#${viewer.image?.id}`);
  for (const button of getElement("#images", HTMLElement).querySelectorAll("button")) {
    button.ariaCurrent = String(button.value === viewer.image?.id);
  }
  await strokeLayer.refresh();
  renderState();
}

async function refreshStaleParts() {
  if (model && prediction.isStale(model, store.state.version)) await prediction.refresh();
  if (model) statistics.refresh(`${model.revision}:${store.state.version}`);
  await strokeLayer.refresh();
}

async function pollStatus() {
  try {
    const status = await getJson("status");
    if (status.model?.error && status.model.error !== model?.error) showError(status.model.error);
    model = status.model;
    prediction.isEnabled = model !== null;
    pollError = null;
    store.setState(status.editState);
    if (status.export) showExportStatus(status.export);
    if (store.pendingEdits.length || store.error) store.flush();
    if (!prediction.isLoading) refreshStaleParts();
  } catch (error) {
    pollError = error instanceof RequestError ? error : new RequestError(String(error), 0);
    renderState();
  }
  const { held = [] } = await navigator.locks.query();
  getElement("#tab-notice", HTMLElement).hidden =
    held.filter(({ name }) => name === location.pathname).length < 2;
}

async function goToSuggestion() {
  const { imageId, x, y } = await getJson("suggestion");
  await openImage(imageId);
  viewer.highlightPoint(x, y);
}

document.title = `${project.name} · vgcn`;
for (const { id, name } of project.images) {
  const button = Object.assign(document.createElement("button"), {
    value: id,
    textContent: name,
    title: name,
  });
  button.onclick = () => openImage(id).catch(showError);
  getElement("#images", HTMLElement).append(button);
}
store.addEventListener("change", renderState);
store.addEventListener("saved", async (event) => {
  const { imageId } = /** @type {CustomEvent} */ (event).detail;
  if (imageId) await openImage(imageId).catch(showError);
  await prediction.refresh();
  await sleep(50); // Lets the browser paint the map before it parses the polygons.
  await strokeLayer.refresh();
  renderState();
});
getButton("#undo").onclick = () => store.enqueue({ type: "undo" });
getButton("#redo").onclick = () => store.enqueue({ type: "redo" });
getButton("#suggest").onclick = () => goToSuggestion().catch(showError);
for (const selector of ["#request-error", "#viewer"]) {
  getElement(selector, HTMLElement).onpointerdown = () => setText("#request-error", "");
}
initializeExportDialog(viewer);
bindShortcuts(viewer, tools, classList);
// Each tab holds this lock until it closes, so the number of holders is the number of tabs.
navigator.locks.request(location.pathname, { mode: "shared" }, () => new Promise(() => {}));

store.flush();
const linkedImage = project.images.find(
  (/** @type {{id: string}} */ { id }) => `#${id}` === location.hash,
);
await openImage((linkedImage ?? project.images[0]).id).catch(showError);
const firstRender = new Promise((resolve) => viewer.map.once("rendercomplete", resolve));
firstRender.then(() => document.body.classList.add("drawable"));
await Promise.race([firstRender, sleep(MAX_FIRST_RENDER_WAIT_MS)]);
while (true) {
  await pollStatus();
  await sleep(POLL_INTERVAL_MS);
}
