"""Keeps a model in step with the strokes of a project, and renders its map tile by tile."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import shapely

from vgcn.graphs.set_builder import ProgressCallback
from vgcn.interactive.kernel_cache import KernelCache
from vgcn.interactive.labels import TileLabels, label_tile
from vgcn.interactive.model import ANCHOR_COUNT, MAX_LANDMARKS, StrokeModel
from vgcn.interactive.rendering import paint_regions, sample_regions
from vgcn.interactive.results import NO_CLASS, PENDING, EditorStatus, MapRaster
from vgcn.interactive.stroke_raster import rasterize_strokes
from vgcn.interactive.strokes import Stroke, StrokeClass, StrokeLayer
from vgcn.interactive.tile_source import TileSource
from vgcn.interactive.tile_store import Priority, TileStore
from vgcn.interactive.tiles import Tile, TileKey
from vgcn.io.source import ImageInfo
from vgcn.nn.thread_limit import iter_with_thread_limit
from vgcn.tiling import Box, TileGrid

# A zoomed-out view uses the tiles' samples if its regions are smaller than this, in its pixels,
# unless the image has so few tiles that all stay in the cache.
MIN_VISIBLE_REGION_SIDE = 3
MAX_UNSAMPLED_TILES = 25
MAX_SUMMARIZED_TILES = 4  # In a larger project, areas and suggestions come from the samples.

type Drawing = tuple[list[StrokeLayer], list[StrokeClass]]  # A layer per image, and the classes.


@dataclass(eq=False)
class Snapshot:
    """One state of the strokes and of the labels that have been computed from them."""

    version: int
    drawing: Drawing
    labels: dict[TileKey, TileLabels]
    is_complete: bool  # Whether ``labels`` has every tile with a stroke.
    has_backbone: bool  # Whether all ``labels`` have backbone features.
    models: dict[bool, StrokeModel] = field(default_factory=dict)  # By ``uses_backbone``.


class Engine:
    """Renders the images ``infos`` from ``source``, for the drawing that ``get_drawing`` gives."""

    def __init__(
        self, source: TileSource, infos: list[ImageInfo], get_drawing: Callable[[], Drawing]
    ) -> None:
        self.source, self.infos, self._get_drawing = source, infos, get_drawing
        self._state_lock, self._model_lock = threading.RLock(), threading.Lock()
        self._layers: dict[int, StrokeLayer] = {}
        self._tile_strokes: dict[TileKey, list[Stroke]] = {}
        self._labels: dict[TileKey, TileLabels] = {}
        self._snapshot = Snapshot(0, ([], []), {}, True, False)
        self._kernel_cache = KernelCache(MAX_LANDMARKS + ANCHOR_COUNT * bool(source.prior))
        self.store = TileStore(source, len(infos), self._label_tile)
        self.store.start_workers()

    def compute_steps(self, image_index: int) -> np.ndarray:
        """Return the height and width of a preprocessed pixel, in full-resolution pixels."""
        shape = self.source.get_grid(image_index).bounds.shape
        return np.divide(self.infos[image_index].full_shape, shape)

    def compute_region_side(self, image_index: int) -> float:
        """Return the side of a typical region, in full-resolution pixels."""
        area = self.source.get_grid(image_index).bounds.area
        return (
            self.source.settings.compute_region_side(area) * self.compute_steps(image_index).max()
        )

    def take_snapshot(self, wait: bool, progress: ProgressCallback | None = None) -> Snapshot:
        """Return the current state. The version increases if it differs from the last one.

        With ``wait``, label every tile now, but adopt backbone features only along with an edit,
        so that consecutive calls use the same model.
        """
        while True:
            with self._state_lock:
                drawing = self._get_drawing()
                self._assign_strokes(drawing[0])
                missing = self._update_labels()
                if not wait or not missing:
                    return self._update_snapshot(drawing, not missing, adopts_backbone=not wait)
            for index, key in enumerate(missing):
                self._label_tile(key, self.store.compute_tile(key, False))
                if progress:
                    progress(index + 1, len(missing))

    def _assign_strokes(self, layers: list[StrokeLayer]) -> None:
        """Update the strokes of each tile, in the images whose layer has changed."""
        for index, layer in enumerate(layers):
            if self._layers.get(index) is layer or not (layer.strokes or index in self._layers):
                continue
            boxes = list(self.source.get_grid(index).iter_tiles())
            top, left, bottom, right = (np.array(boxes) * np.tile(self.compute_steps(index), 2)).T
            pairs = layer.tree.query(shapely.box(left, top, right, bottom), "intersects")
            strokes = {k: v for k, v in self._tile_strokes.items() if k.image_index != index}
            for box_index, stroke_index in sorted(pairs.T.tolist()):
                key = TileKey(index, boxes[box_index])
                strokes.setdefault(key, []).append(layer.strokes[stroke_index])
            self._layers[index], self._tile_strokes = layer, dict(sorted(strokes.items()))
            self._labels = {k: v for k, v in self._labels.items() if k in strokes}

    def _update_labels(self) -> list[TileKey]:
        """Label the changed tiles that are cached. Queue the others, and return them."""
        missing = []
        for key, strokes in self._tile_strokes.items():
            if key not in self._labels or self._labels[key].strokes != strokes:
                if tile := self.store.get_tile(key):
                    self._label_tile(key, tile)
                else:
                    missing.append(key)
        self.store.request_tiles(missing, False, Priority.LABELLED)
        plain = [key for key, labels in self._labels.items() if not labels.sample.has_backbone]
        # The model needs these before any visible tile can use its backbone features.
        self.store.request_tiles(plain, True, Priority.VISIBLE)
        return missing

    def _label_tile(self, key: TileKey, tile: Tile, sample: Tile | None = None) -> None:
        with self._state_lock:
            strokes, previous = self._tile_strokes.get(key), self._labels.get(key)
            if not strokes:
                return
            is_upgrade = not previous or tile.has_backbone > previous.sample.has_backbone
            if is_upgrade or (previous and previous.strokes != strokes):
                if previous and previous.sample.has_backbone == tile.has_backbone:
                    sample = previous.sample  # It keys the metric's cache.
                sample = sample or tile.make_sample(key.box)
                steps = self.compute_steps(key.image_index)
                self._labels[key] = label_tile(tile, sample, strokes, steps)

    def _update_snapshot(
        self, drawing: Drawing, is_complete: bool, adopts_backbone: bool
    ) -> Snapshot:
        labels = {
            key: self._labels[key]
            for key, strokes in self._tile_strokes.items()
            if key in self._labels and self._labels[key].strokes == strokes
        }
        has_backbone = bool(self.source.extractor) and all(
            item.sample.has_backbone for item in labels.values()
        )
        last = self._snapshot
        if (drawing, labels.keys()) != (last.drawing, last.labels.keys()) or (
            adopts_backbone and has_backbone != last.has_backbone
        ):
            self._snapshot = Snapshot(last.version + 1, drawing, labels, is_complete, has_backbone)
        return self._snapshot

    def get_model(self, snapshot: Snapshot, uses_backbone: bool) -> StrokeModel:
        with self._model_lock:
            if uses_backbone not in snapshot.models:
                snapshot.models[uses_backbone] = StrokeModel(
                    snapshot.labels,
                    snapshot.drawing[1],
                    self.source.layout,
                    self.source.contrast,
                    uses_backbone,
                    self._kernel_cache,
                )
            return snapshot.models[uses_backbone]

    def get_status(self) -> EditorStatus:
        pending_count, built_count = self.store.count_pending_tiles(), self.store.built_count
        snapshot = self.take_snapshot(wait=False)
        return EditorStatus(
            snapshot.version,
            snapshot.version + built_count,
            max(pending_count, self.store.count_pending_tiles()),
            count_drawn_classes(snapshot),
            snapshot.has_backbone,
            self.store.error,
        )

    def has_map(self, snapshot: Snapshot) -> bool:
        return bool(self.source.prior) or any(len(item.ranks) for item in snapshot.labels.values())

    def sample_tile(
        self, snapshot: Snapshot, key: TileKey, tile: Tile, rows: np.ndarray, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `sample_regions` by the best model for which ``tile`` has the features."""
        model = self.get_model(snapshot, snapshot.has_backbone and tile.has_backbone)
        labels = snapshot.labels.get(key)

        def predict(box: Box, regions: np.ndarray) -> np.ndarray:
            with self._model_lock:
                return model.predict_tile(tile, box, labels, regions)

        return sample_regions(tile, rows, columns, predict)

    def render_window(
        self, snapshot: Snapshot, image_index: int, box: Box, step: int, wait: bool, is_view: bool
    ) -> MapRaster:
        """Render the full-resolution ``box``. Only a view changes the order of background work."""
        steps, grid = self.compute_steps(image_index), self.source.get_grid(image_index)
        centres = (
            np.minimum(np.arange(span.start, span.stop, step) + step / 2, span.stop - 0.5)
            for span in box.ranges
        )
        rows, columns = (
            (axis / size).astype(int) for axis, size in zip(centres, steps, strict=True)
        )
        if is_view:
            self.store.set_view(image_index, rows.mean(), columns.mean())
        tile_count = len(grid.row_spans) * len(grid.column_spans)
        if is_view:
            is_coarse = self.compute_region_side(image_index) < MIN_VISIBLE_REGION_SIDE * step
            is_sample = is_coarse and tile_count > MAX_UNSAMPLED_TILES
        else:
            is_sample = tile_count * len(self.infos) > MAX_SUMMARIZED_TILES
        classes = np.full((len(rows), len(columns)), NO_CLASS, np.int16)
        uncertainty, is_complete = np.zeros(classes.shape, np.uint8), snapshot.is_complete
        has_map = self.has_map(snapshot)
        fetch_tile = partial(self._fetch_tile, snapshot, is_sample, wait, is_view)
        for tile_box, index in iter_with_thread_limit(_iter_tile_slices(grid, rows, columns)):
            tile = fetch_tile(key := TileKey(image_index, tile_box))
            is_complete &= bool(tile and tile.has_backbone >= snapshot.has_backbone)
            if tile and has_map:
                regions, probabilities = self.sample_tile(
                    snapshot, key, tile, rows[index[0]], columns[index[1]]
                )
                paint_regions(regions, probabilities, index, classes, uncertainty)
            elif has_map or not snapshot.is_complete:
                classes[index] = PENDING
        stroke_raster = rasterize_classes(
            snapshot, image_index, classes.shape, np.full(2, step), np.array(box[:2])
        )
        if stroke_raster and has_map:
            pixels, drawn_classes = stroke_raster
            classes[pixels] = np.where(classes[pixels] == NO_CLASS, NO_CLASS, drawn_classes)
            uncertainty[pixels] = 0
        return MapRaster(classes, uncertainty, is_complete, snapshot.version)

    def _fetch_tile(
        self, snapshot: Snapshot, is_sample: bool, wait: bool, is_view: bool, key: TileKey
    ) -> Tile | None:
        tile = self.store.get_tile(key, is_sample=is_sample)
        adds_backbone = snapshot.has_backbone
        if wait and not (tile and tile.has_backbone >= adds_backbone):
            tile = self.store.compute_tile(key, adds_backbone)
            tile = tile.make_sample(key.box) if is_sample else tile
        priority = Priority.VISIBLE if is_view and not is_sample else Priority.OVERVIEW
        if not tile:
            self.store.request_tiles([key], False, priority, is_needed=not is_sample)
        elif is_view and not tile.has_backbone and (adds_backbone or not is_sample):
            priority = max(priority, Priority.LABELLED)
            self.store.request_tiles([key], True, priority, is_needed=not is_sample)
        return tile


def count_drawn_classes(snapshot: Snapshot) -> int:
    return len({stroke.stroke_class for layer in snapshot.drawing[0] for stroke in layer.strokes})


def rasterize_classes(
    snapshot: Snapshot,
    image_index: int,
    shape: tuple[int, ...],
    steps: np.ndarray,
    origin: np.ndarray,
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray] | None:
    """Return the rows and columns of a raster's drawn pixels, and their class indices."""
    (layers, classes), bounds = snapshot.drawing, Box.from_shape(shape)
    end = np.multiply(shape, steps) + origin
    if not (strokes := layers[image_index].select_strokes((*origin[::-1], *end[::-1]))):
        return None
    rows, columns, indices = rasterize_strokes(strokes, bounds, steps, origin)
    table = np.array([classes.index(s.stroke_class) for s in strokes], np.int16)  # type: ignore[arg-type]
    return (rows, columns), table.take(indices)


def _iter_tile_slices(
    grid: TileGrid, rows: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[Box, tuple[slice, slice]]]:
    """Yield each tile that contains some of ``rows`` x ``columns``, and the slices of those."""
    for box in grid.select_tiles(
        Box(rows[0], columns[0], rows[-1] + 1, columns[-1] + 1)
    ).iter_tiles():
        y, x = slice(*rows.searchsorted(box[::2])), slice(*columns.searchsorted(box[1::2]))
        if y.start < y.stop and x.start < x.stop:
            yield box, (y, x)
