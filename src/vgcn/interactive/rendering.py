"""Rasters of classes and uncertainty, from the probabilities of a tile's regions."""

from collections.abc import Callable

import numpy as np
from numpy import uintp

from vgcn._jit import kernel
from vgcn.interactive.results import NO_CLASS
from vgcn.interactive.tiles import Tile, compute_context_margins
from vgcn.prediction.region_map import choose_smoothing
from vgcn.prediction.smoothing import smooth_classes
from vgcn.tiling import Box

MIN_SMOOTHED_FRACTION = 0.2  # A raster with fewer of a box's pixels cannot show the smoothing.

type PredictTile = Callable[[Box, np.ndarray], np.ndarray]  # See `StrokeModel.predict_tile`.


def sample_regions(
    tile: Tile, rows: np.ndarray, columns: np.ndarray, predict: PredictTile
) -> tuple[np.ndarray, np.ndarray]:
    """Return the regions at the ascending ``rows`` x ``columns``, and their probabilities."""
    box = Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
    if not len(tile.nodes.pos):
        return np.full((len(rows), len(columns)), -1, np.int16), np.empty((0, 1), np.float32)
    if not tile.propagation or len(rows) * len(columns) < MIN_SMOOTHED_FRACTION * box.area:
        y, x = (
            (indices - start) * count // length
            for indices, start, count, length in zip(
                (rows, columns), tile.box[:2], tile.labels.shape, tile.box.shape, strict=True
            )
        )
        regions = tile.labels.take(y, axis=0).take(x, axis=1)
        return regions, predict(box, regions)
    context = box.expand(compute_context_margins(tile.region_side)[0]).intersect(tile.box)
    labels = tile.labels[context.to_slices(tile.box)].astype(np.int32)
    probabilities = predict(box, labels)
    smoothed, is_used = smooth_classes(
        labels, probabilities, *choose_smoothing(tile.region_side), 1
    )
    regions = np.asarray(smoothed)[box.to_slices(context)]
    if regions.shape != (len(rows), len(columns)):
        regions = regions.take(rows - box.top, axis=0).take(columns - box.left, axis=1)
    return regions, probabilities.compress(is_used, axis=0)


def paint_regions(
    regions: np.ndarray,
    probabilities: np.ndarray,
    index: tuple[slice, slice],
    classes: np.ndarray,
    uncertainty: np.ndarray,
) -> None:
    """Write each region's class and uncertainty to the part ``index`` of those two rasters."""
    assert classes[index].shape == uncertainty[index].shape == regions.shape
    regions, top, left = np.ascontiguousarray(regions, np.int32), index[0].start, index[1].start
    _paint_regions(regions, probabilities, top, left, classes, uncertainty)


@kernel
def _paint_regions(
    regions: np.ndarray,
    probabilities: np.ndarray,
    top: int,
    left: int,
    classes: np.ndarray,
    uncertainty: np.ndarray,
) -> None:
    # Entry 0 of both tables is for the region -1.
    class_table = np.full(len(probabilities) + 1, NO_CLASS, np.int16)
    uncertainty_table = np.zeros(len(class_table), np.uint8)
    for region in range(len(probabilities)):
        best, second, best_class = np.float32(0), np.float32(0), 0
        for class_index in range(probabilities.shape[1]):
            value = probabilities[region, class_index]
            best_class = class_index if value > best else best_class
            best, second = max(best, value), max(second, min(best, value))
        class_table[region + 1] = best_class
        uncertainty_table[region + 1] = int(255 * (1 - best + second) + 0.5)
    for y in range(len(regions)):
        class_row, uncertainty_row = classes[top + y, left:], uncertainty[top + y, left:]
        for x in range(regions.shape[1]):
            entry = uintp(regions[y, x] + 1)
            class_row[x], uncertainty_row[x] = class_table[entry], uncertainty_table[entry]
