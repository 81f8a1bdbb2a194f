"""Summaries of the current map: the area of each class, and where to draw next."""

import math

import numpy as np
from scipy import ndimage

from vgcn.interactive.engine import Engine, Snapshot, count_drawn_classes
from vgcn.interactive.map_export import make_class_map
from vgcn.interactive.results import PENDING, ClassAreas, Location, MapRaster
from vgcn.tiling import Box

MAX_EXACT_PIXELS = 2**20  # The areas of a larger image are estimated.
SAMPLE_POINT_COUNT = 2**15  # Of one image.
MAX_SEARCH_POINT_COUNT = 2**17  # Of all images together.
SEARCH_SIGMA = 2.0  # In regions: the extent of an uncertain area that is worth a stroke.


def _render_image(
    engine: Engine, snapshot: Snapshot, image_index: int, point_count: float, wait: bool
) -> tuple[MapRaster, int]:
    """Return a raster of up to about ``point_count`` pixels, and its step."""
    box = Box.from_shape(engine.infos[image_index].full_shape)
    step = math.ceil(math.sqrt(box.area / point_count))
    return engine.render_window(snapshot, image_index, box, step, wait, is_view=False), step


def compute_class_areas(engine: Engine, image_index: int, wait: bool) -> ClassAreas:
    snapshot, info = engine.take_snapshot(wait), engine.infos[image_index]
    is_exact = math.prod(info.full_shape) <= MAX_EXACT_PIXELS
    point_count = MAX_EXACT_PIXELS if is_exact else SAMPLE_POINT_COUNT
    raster, step = _render_image(engine, snapshot, image_index, point_count, wait)
    classes, coverage = snapshot.drawing[1], float(np.mean(raster.classes != PENDING))
    labels, rows = raster.classes.clip(-1).astype(np.int32), np.eye(len(classes))
    class_map = make_class_map(info, classes, labels, rows, (step, step))
    unit = class_map.area_unit or "px"
    if labels.max() < 0:
        return ClassAreas([0.0] * len(classes), [0.0] * len(classes), unit, coverage)
    fractions = np.array(list(class_map.shares().values()))
    total = sum((class_map.areas() or {}).values()) or math.prod(info.full_shape) * np.mean(
        labels >= 0
    )
    return ClassAreas(fractions.tolist(), (fractions * total / coverage).tolist(), unit, coverage)


def suggest_location(engine: Engine, wait: bool) -> Location | None:
    """Return the centre of the most uncertain area. Strokes have no uncertainty."""
    snapshot, best_value, best_location = engine.take_snapshot(wait), 0.0, None
    if not engine.source.prior and count_drawn_classes(snapshot) < 2:
        return None
    point_count = min(MAX_SEARCH_POINT_COUNT / len(engine.infos), SAMPLE_POINT_COUNT)
    for index, info in enumerate(engine.infos):
        raster, step = _render_image(engine, snapshot, index, point_count, wait)
        sigma = max(SEARCH_SIGMA * engine.compute_region_side(index) / step, 1)
        values = ndimage.gaussian_filter(
            raster.uncertainty, sigma, output=np.float32, mode="constant"
        )
        values *= raster.uncertainty > 0
        if values.max() > best_value:
            point = (np.array(np.unravel_index(values.argmax(), values.shape)) + 0.5) * step
            y, x = np.minimum(point, np.subtract(info.full_shape, 0.5)).tolist()
            best_value, best_location = values.max(), Location(index, x, y)
    return best_location
