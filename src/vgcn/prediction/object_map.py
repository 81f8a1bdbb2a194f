"""An instance model's objects in any window of an image, joined across the borders of tiles.

Each tile is partitioned together with its halo. Two tiles therefore both judge the pixel pairs
that cross their common border, and the parts on either side are one object unless most of those
judgements are against it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from vgcn.backbones.extractor import FeatureExtractor
from vgcn.graphs.crops import make_network_grid
from vgcn.graphs.object_image import ObjectImage, make_patch_grid
from vgcn.graphs.pooling import LabelMap
from vgcn.graphs.set_builder import ProgressCallback
from vgcn.graphs.windows import TiledImage
from vgcn.instances.components import Instances
from vgcn.instances.merging import group_ids, remap_labels, renumber_labels
from vgcn.instances.upsampling import iter_upsampled_strips
from vgcn.io.errors import PixelError
from vgcn.io.stats import NO_VALID_PIXELS_MESSAGE
from vgcn.nn.hardware import Hardware
from vgcn.nn.thread_limit import iter_with_thread_limit
from vgcn.prediction.object_tile import find_tile_objects
from vgcn.prediction.ood_detection import RegionOODDetector
from vgcn.prediction.region_map import WindowPrediction
from vgcn.prediction.trained_model import TrainedModel
from vgcn.tiling import Box

FIRST_OBJECT_ID = 2  # IDs 0 and 1 are the background, in and out of distribution.
AREA, CONFIDENCE, OUTLIER_AREA, FIRST_CLASS = range(4)  # The columns of an object's sums.


@dataclass
class _TileMerger:
    """Gives the objects of tiles provisional IDs, in row-major order of the tiles."""

    trained: TrainedModel
    image: ObjectImage
    extractor: FeatureExtractor | None
    hardware: Hardware
    threads: int
    detector: RegionOODDetector | None
    has_valid_pixels: bool = False
    id_count: int = FIRST_OBJECT_ID
    sums: list[np.ndarray] = field(default_factory=list)  # A row per ID, over its tile's pixels.
    pairs: list[np.ndarray] = field(default_factory=list)  # IDs that are one object.
    seams: dict[Box, np.ndarray] = field(default_factory=dict)  # Those that only one tile has seen.

    def add_tile(self, tile: Box, halo: int) -> np.ndarray:
        """Return the ID of each pixel of ``tile``, or -1 if it is invalid."""
        bounds = Box.from_shape(self.image.source.shape)
        context = tile.expand(halo).intersect(bounds)
        window, core = self.image.read_window(context), tile.to_slices(context)
        if window.valid is not None and not window.valid[core].any():
            return np.full(tile.shape, -1, np.int32)
        self.has_valid_pixels = True
        patches = None
        if self.extractor:
            patches = make_patch_grid(window.pixels, self.extractor, self.threads)
        objects = find_tile_objects(self.trained, window, patches, self.hardware, self.threads)
        graph, is_object = objects.graph, objects.object_regions[core] >= 0
        is_outlier = np.zeros(len(graph.x), bool)
        if self.detector:
            side = self.trained.plan.settings.region_size or 1
            is_outlier = self.detector.detect_regions(graph.x, graph.pos, side)

        nodes = objects.object_regions[core][is_object]
        areas = np.bincount(nodes, minlength=len(graph.x))
        confidence = np.bincount(nodes, objects.pixel_probabilities[core][is_object], len(graph.x))
        used, members = np.unique(objects.node_objects[areas > 0], return_inverse=True)
        columns = areas, confidence, areas * is_outlier, *(areas * objects.node_probabilities.T)
        self.sums.append(_sum_groups(members, np.column_stack(columns)[areas > 0]))
        # An object that lies only in the halo gets no ID. It is background to this tile.
        object_ids = np.zeros(len(graph.x), np.int32)
        object_ids[used] = np.arange(self.id_count, self.id_count + len(used))
        self.id_count += len(used)
        ids = np.where(
            objects.object_regions >= 0,
            object_ids[objects.node_objects].take(objects.object_regions),
            np.append(is_outlier, -1).astype(np.int32).take(objects.regions),
        )
        for axis, edge in enumerate(tile):  # Top, left, bottom, right.
            if edge != bounds[axis]:
                limits = list(tile)
                limits[axis % 2 :: 2] = edge - 1, edge + 1
                seam = ids[Box(*limits).to_slices(context)]
                self._add_seam(Box(*limits), seam.T if axis % 2 else seam)
        return ids[core]

    def _add_seam(self, box: Box, after: np.ndarray) -> None:
        """Record one tile's 2xN IDs along a border. After the second tile, join objects."""
        if (before := self.seams.pop(box, None)) is None:
            self.seams[box] = after.copy()
            return
        is_pair = np.minimum(before[0], after[1]) >= FIRST_OBJECT_ID
        votes = (before[0] == before[1]).astype(int) + (after[0] == after[1]) - 1
        pairs, members = np.unique(
            np.column_stack([before[0], after[1]])[is_pair], axis=0, return_inverse=True
        )
        self.pairs.append(pairs[np.bincount(members, votes[is_pair]) >= 0])


def _sum_groups(groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.transpose([np.bincount(groups, column) for column in rows.T])


def predict_objects(
    trained: TrainedModel,
    image: TiledImage,
    box: Box,
    hardware: Hardware,
    progress: ProgressCallback | None = None,
    detector: RegionOODDetector | None = None,
) -> WindowPrediction:
    """Return the objects of ``box`` as the regions from `FIRST_OBJECT_ID` on."""
    settings, class_count = trained.plan.objects, len(trained.classes)
    assert settings is not None
    scaled = ObjectImage(image, settings)
    grid, halo = make_network_grid(scaled.source.shape, trained.plan.settings.region_size or 1)
    grid = grid.select_tiles(scaled.scale_box(box).expand(halo))
    merger = _TileMerger(trained, scaled, image.extractor, hardware, image.threads, detector)
    merger.sums.append(np.zeros((FIRST_OBJECT_ID, FIRST_CLASS + class_count - 1)))

    def generate_id_strips() -> Iterator[np.ndarray]:
        for index, row in enumerate(grid.iter_rows(), 1):
            tiles = iter_with_thread_limit(row.iter_tiles())
            yield np.hstack([merger.add_tile(tile, halo) for tile in tiles])
            if progress:
                progress(index, len(grid.row_spans))

    ids = image.stack_label_strips(generate_id_strips(), grid.bounds)
    groups, _ = group_ids(merger.id_count, np.vstack([np.empty((0, 2), int), *merger.pairs]))
    sums = _sum_groups(groups, np.vstack(merger.sums))
    is_kept = sums[:, AREA] >= settings.min_area
    is_kept &= sums[:, CONFIDENCE] >= settings.min_confidence * sums[:, AREA]
    is_kept[:FIRST_OBJECT_ID] = True
    final_ids = np.where(is_kept, is_kept.cumsum() - 1, 0)[groups]
    labels = remap_labels(ids, np.append(final_ids, -1).astype(np.int32))
    if scaled.source is not image.source:
        scales = np.divide(scaled.source.shape[:2], image.bounds.shape)
        strips = iter_upsampled_strips(labels, grid.bounds, box, scales)
        labels = image.stack_label_strips(strips, box)
    elif box != grid.bounds:
        labels = np.ascontiguousarray(labels[box.to_slices(grid.bounds)])

    if box == image.bounds and not merger.has_valid_pixels:
        raise PixelError(NO_VALID_PIXELS_MESSAGE)

    means = sums[is_kept] / np.maximum(sums[is_kept, AREA, None], 1)
    classes, confidence = means[:, FIRST_CLASS:], means[:, CONFIDENCE, None]
    # The background's share is scaled so that it never exceeds that of the object's class.
    probabilities = np.hstack(
        [(1 - confidence) * classes.max(axis=1)[:, None], confidence * classes]
    )
    probabilities[:FIRST_OBJECT_ID, 0], means[1, OUTLIER_AREA] = 1, 1
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    is_outlier = means[:, OUTLIER_AREA] > 0.5 if detector else None
    return WindowPrediction(labels, probabilities.astype(np.float32), is_outlier, [])


def extract_instances(
    regions: LabelMap, probabilities: np.ndarray, background_indices: Sequence[int]
) -> Instances:
    """Return the objects of `predict_objects` whose class is not in ``background_indices``."""
    is_object = ~np.isin(probabilities.argmax(axis=1), [0, *background_indices])
    groups = np.where(is_object, np.arange(len(is_object)), -1).astype(np.int32)
    labels, objects = renumber_labels(regions, groups, len(groups))
    probabilities = probabilities[objects.argsort()[np.count_nonzero(objects < 0) :]]
    return Instances(labels, probabilities.argmax(axis=1), probabilities.max(axis=1))
