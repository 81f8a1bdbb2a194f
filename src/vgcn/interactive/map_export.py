"""The whole map of an image as a `ClassMap`, with the classes of drawn pixels."""

import math
from collections.abc import Iterator

import numpy as np

from vgcn.annotations.annotation import Legend
from vgcn.exports.suffixes import FIGURE_SUFFIXES, MAP_SUFFIXES
from vgcn.graphs.set_builder import ProgressCallback
from vgcn.interactive.engine import Engine, Snapshot, rasterize_classes
from vgcn.interactive.strokes import StrokeClass
from vgcn.interactive.tiles import TileKey
from vgcn.io.source import ImageInfo
from vgcn.prediction.classmap import ClassMap
from vgcn.prediction.trained_model import TrainedModel
from vgcn.storage.files import PathLike, validate_suffix
from vgcn.storage.run_length_encoding import RunLengthArray

MAX_PREVIEW_PIXELS = 2**23


def make_legend(classes: list[StrokeClass], prior: TrainedModel | None = None) -> Legend:
    """Return the legend of ``classes``, with the raster values of ``prior`` if it has them all."""
    names, colours = tuple(item.name for item in classes), tuple(item.colour for item in classes)
    if prior and prior.legend and names == tuple(map(str, prior.legend.classes)):
        return prior.legend._replace(colours=colours)
    return Legend(names, colours=colours)


def make_class_map(
    info: ImageInfo,
    classes: list[StrokeClass],
    labels: np.ndarray | RunLengthArray,
    probabilities: np.ndarray,
    steps: tuple[float, ...],
    prior: TrainedModel | None = None,
) -> ClassMap:
    legend = make_legend(classes, prior)
    return ClassMap(
        classes=np.array(legend.classes),
        probabilities=probabilities,
        labels=labels,
        image=np.zeros((1, 1, 3), np.uint8),
        steps=steps,
        shape=info.full_shape,
        place=info.place,
        pixel_size=info.pixel_size,
        pixel_aspect=info.pixel_aspect,
        legend=legend,
        merged=True,
    )


def export_map(
    engine: Engine, path: PathLike, image_index: int, progress: ProgressCallback | None
) -> None:
    suffix = validate_suffix(path, MAP_SUFFIXES)
    if not engine.has_map(snapshot := engine.take_snapshot(wait=True, progress=progress)):
        raise ValueError("There is no map to export, because no stroke lies on a valid pixel.")
    grid, classes = engine.source.get_grid(image_index), snapshot.drawing[1]
    tile_count = len(grid.row_spans) * len(grid.column_spans)
    parts = [np.eye(len(classes), dtype=np.float32)]  # The first regions are the drawn pixels.

    def generate_strips() -> Iterator[np.ndarray]:
        for row in grid.iter_rows():
            strip = np.empty(row.bounds.shape, np.int32)
            for box in row.iter_tiles():
                key, offset = TileKey(image_index, box), sum(map(len, parts))
                strip[box.to_slices(row.bounds)], rows = _map_tile(engine, snapshot, key, offset)
                parts.append(rows.reshape(-1, len(classes)))
                if progress:
                    progress(len(parts) - 1, tile_count)
            yield strip

    image = engine.source.open_image(image_index)
    labels = image.stack_label_strips(generate_strips(), grid.bounds)
    steps = tuple(engine.compute_steps(image_index).tolist())
    class_map = make_class_map(
        engine.infos[image_index], classes, labels, np.vstack(parts), steps, engine.source.prior
    )
    if suffix in FIGURE_SUFFIXES:
        halvings = math.ceil(math.log(grid.bounds.area / MAX_PREVIEW_PIXELS, 4))
        class_map.image = image.read_overview(max(halvings, 0)).pixels
    class_map.save(path)


def _map_tile(
    engine: Engine, snapshot: Snapshot, key: TileKey, offset: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a tile's regions, numbered from ``offset``, and their probabilities."""
    tile, box = engine.store.compute_tile(key, snapshot.has_backbone), key.box
    rows, columns = (np.arange(span.start, span.stop) for span in box.ranges)
    regions, probabilities = engine.sample_tile(snapshot, key, tile, rows, columns)
    regions = np.where(regions < 0, -1, regions + np.int32(offset))
    steps = engine.compute_steps(key.image_index)
    if stroke_raster := rasterize_classes(
        snapshot, key.image_index, box.shape, steps, steps * box[:2]
    ):
        pixels, classes = stroke_raster
        regions[pixels] = np.where(regions[pixels] < 0, -1, classes)
    return regions, probabilities
