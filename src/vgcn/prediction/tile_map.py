"""A classifier of tiles across a large image: overlapping windows, averaged over regions."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy import sparse

from vgcn._threads import map_in_order
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.graphs.arrays import GraphArrays, concatenate_graph_arrays
from vgcn.graphs.builder import GraphBuilder, ImageBatch
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.pooling import build_index_map
from vgcn.graphs.set_builder import MAX_BATCH_VALUES, ProgressCallback
from vgcn.io.quantization import UINT16_MAX, Scaling
from vgcn.io.scaling import choose_scaling
from vgcn.io.source import FULL_SLICE, MAX_IN_MEMORY_PIXELS, ImageSource, Window
from vgcn.io.stats import PixelStats
from vgcn.prediction.classmap import ClassMap
from vgcn.prediction.ood_detection import Assessment
from vgcn.prediction.trained_model import TrainedModel
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.inputs import ValueRange
from vgcn.superpixels.downsample import get_downsampled_shape
from vgcn.superpixels.tissue import NoTissueError
from vgcn.tiling import Span, TileGrid

MAX_OVERVIEW_PIXELS = 2**25  # A larger image has its regions grown on a downsampled copy.
MIN_REGION_SIDE = 6  # By default, in pixels of that overview.
COMPACTNESS = 40  # A window cannot tell where in it a class lies, so regions should be round.
WINDOW_BATCH_VALUES = 2**24
ROW_CHUNK_SIZE = 256


def map_tiles(
    trained: TrainedModel,
    extractor: FeatureExtractor | None,
    assess: Callable[[GraphSet], Assessment],
    source: ImageSource,
    region_settings: GraphSettings,
    value_range: ValueRange | None,
    threads: int,
    progress: ProgressCallback,
) -> ClassMap:
    """Classify windows that overlap by half, and give each region their area-weighted mean.

    ``extractor`` is the model's own, on the device of prediction. ``region_settings`` has the
    mask, and the size of the map's regions in pixels of ``source``.
    """
    settings = trained.input_settings
    if settings.has_custom_features or not settings.pixel_format:
        raise ValueError("This model was trained on custom features, so it takes only graphs.")
    if not (tile_shape := settings.pixel_format.tile_shape):
        raise ValueError("This model did not save the size of its tiles. Train it again to map.")
    window_shape = np.minimum(tile_shape, source.shape[:2]).tolist()
    if np.prod(window_shape) > MAX_IN_MEMORY_PIXELS:
        raise ValueError("This model was trained on whole slides, so predict without a map.")
    starts = (
        [*range(0, length - size, max(size // 2, 1)), length - size]
        for length, size in zip(source.shape, window_shape, strict=False)
    )
    grid = TileGrid.from_starts(starts, window_shape)
    source = source if source.is_large else source.load_into_memory()
    builder = GraphBuilder(settings, threads)
    window_builder = GraphBuilder(settings, extractor=extractor)
    worker_count = extractor.count_workers(threads) if extractor else threads
    scaling = choose_scaling(PixelStats.from_source(source), settings, value_range)

    halvings = 0
    while np.prod(get_downsampled_shape(source.shape, halvings)) > MAX_OVERVIEW_PIXELS:
        halvings += 1
    overview, valid = builder.compute_overview(source, scaling, halvings)
    default_side = max(np.sqrt(np.prod(tile_shape)) / 2, MIN_REGION_SIDE << halvings)
    region_settings = region_settings.changed(
        region_size=max((region_settings.region_size or default_side) / 2**halvings, 1),
        compactness=COMPACTNESS,
        pixel_format=settings.pixel_format,
    )
    pixel_size = source.pixel_size or settings.pixel_size
    batch = ImageBatch(overview[None], valid, pixel_size and pixel_size * 2**halvings)
    labeller = GraphBuilder(region_settings, threads, labels_only=True)
    (labels,) = labeller.build_graphs(batch, Scaling((0, UINT16_MAX))).labels
    overlaps = _compute_overlaps(labels, grid, halvings)

    needed = np.flatnonzero(overlaps.sum(axis=0))
    weighted_probabilities = np.zeros((len(needed), len(trained.classes)))
    outlier_votes = np.zeros(len(needed))  # Negative votes are against.
    batch_size = max(
        threads, WINDOW_BATCH_VALUES // (int(np.prod(window_shape)) * builder.channels)
    )
    for start in range(0, len(needed), batch_size):
        windows = _read_windows(source, grid, needed[start : start + batch_size])
        graphs, valid_fractions = _build_graphs(
            windows, window_builder, scaling, pixel_size, worker_count
        )
        if graphs:  # A window that is partly invalid counts for less.
            rows = start + np.flatnonzero(valid_fractions)
            weights = valid_fractions[valid_fractions > 0] ** 2
            probabilities, is_outlier = assess(graphs)
            weighted_probabilities[rows] = probabilities * weights[:, None]
            outlier_votes[rows] = weights * (0 if is_outlier is None else 2 * is_outlier - 1)
        progress(start + len(windows), len(needed))
    overlaps = overlaps[:, needed]
    sums = overlaps @ weighted_probabilities
    if not (is_mapped := sums.any(axis=1)).any():
        raise NoTissueError
    full_shape = source.info.full_shape
    return ClassMap(
        classes=trained.classes,
        probabilities=sums[is_mapped] / sums[is_mapped].sum(axis=1, keepdims=True),
        labels=build_index_map(is_mapped)[labels],
        image=overview,
        steps=tuple((np.divide(full_shape, source.shape[:2]) * 2**halvings).tolist()),
        shape=full_shape,
        place=source.info.place,
        unfamiliar=(overlaps @ outlier_votes)[is_mapped] > 0 if trained.detects_outliers else None,
        pixel_size=pixel_size and pixel_size * source.shape[1] / full_shape[1],
        pixel_aspect=source.info.pixel_aspect,
    )


def _build_graphs(
    windows: list[Window],
    builder: GraphBuilder,
    scaling: Scaling,
    pixel_size: float | None,
    threads: int,
) -> tuple[GraphSet | None, np.ndarray]:
    """Return the windows' graphs, and each window's valid fraction, which is 0 without a graph."""
    settings = builder.settings
    max_group_size = max(1, MAX_BATCH_VALUES // windows[0].pixels.size)
    groups: list[list[Window]] = []
    for window in windows:
        last = (
            groups[-1]
            if groups and settings.has_fixed_region_count and window.valid is None
            else []
        )
        if 0 < len(last) < max_group_size and last[0].valid is None:
            last.append(window)
        else:
            groups.append([window])

    def build_group(group: list[Window]) -> GraphArrays | None:
        batch = ImageBatch(
            np.stack([window.pixels for window in group]), group[0].valid, pixel_size
        )
        with suppress(NoTissueError):
            if batch.valid is None or batch.valid.any():
                return builder.build_graphs(batch, scaling).arrays
        return None

    parts = list(map_in_order(build_group, groups, threads))
    fractions = [
        0.0 if part is None else 1.0 if window.valid is None else window.valid.mean()
        for group, part in zip(groups, parts, strict=True)
        for window in group
    ]
    arrays = concatenate_graph_arrays(filter(None, parts), len(windows))
    return arrays and GraphSet(arrays, settings), np.array(fractions)


def _split_axis(spans: list[Span], halvings: int) -> tuple[np.ndarray, sparse.csr_array]:
    """Cut an axis into segments at the ends of the windows.

    Return the segment of each overview pixel's centre, and a segments x windows indicator matrix.
    """
    cuts, step = np.unique(spans), 1 << halvings
    centres = np.minimum(np.arange(0, cuts[-1], step) + step // 2, cuts[-1] - 1)
    first, stop = cuts.searchsorted(spans).T
    segments = np.concatenate(list(map(np.arange, first, stop, strict=True)))
    windows = np.arange(len(spans)).repeat(stop - first)
    indicator = sparse.csr_array((np.ones(len(segments), np.float32), (segments, windows)))
    return cuts.searchsorted(centres, "right") - 1, indicator


def _compute_overlaps(labels: np.ndarray, grid: TileGrid, halvings: int) -> sparse.csr_array:
    """Return regions x windows: the number of overview pixels that they share."""
    (rows, row_windows), (columns, column_windows) = (
        _split_axis(spans, halvings) for spans in grid
    )
    width, column_count = labels.shape[1], column_windows.shape[0]
    shape = int(labels.max()) + 1, row_windows.shape[0] * column_count
    starts_segment, parts = np.diff(columns, prepend=-1) != 0, []
    for top in range(0, len(labels), ROW_CHUNK_SIZE):
        strip = labels[top : top + ROW_CHUNK_SIZE]
        starts = np.flatnonzero(starts_segment | (np.diff(strip, prepend=-1) != 0))
        lengths, regions = np.diff(starts, append=strip.size), strip.take(starts)
        cells = rows[top + starts // width] * column_count + columns[starts % width]
        is_mapped = regions >= 0
        entries = lengths[is_mapped], (regions[is_mapped], cells[is_mapped])
        part = sparse.csr_array(entries, shape).tocoo()
        parts.append([part.data, *part.coords])
    counts, *coordinates = np.hstack(parts)
    areas = sparse.csr_array((counts.astype(np.float64), tuple(coordinates)), shape)
    return areas @ sparse.kron(row_windows, column_windows, format="csr")


def _read_windows(source: ImageSource, grid: TileGrid, indices: np.ndarray) -> list[Window]:
    """Read the windows at some rising row-major ``indices`` of ``grid``."""
    rows, columns = divmod(indices, len(grid.column_spans))
    windows = []
    for row in np.unique(rows):
        strip = source.read_window(slice(*grid.row_spans[row]))
        for column in columns[rows == row]:
            pixels, valid = strip.crop(FULL_SLICE, slice(*grid.column_spans[column]))
            windows.append(
                Window(pixels.copy(), None if valid is None or valid.all() else valid.copy())
            )
    return windows
