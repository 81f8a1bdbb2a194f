"""Smooth the class boundaries of a map, which otherwise follow the jagged region boundaries."""

from collections.abc import Iterator

import numpy as np
from numpy import uintp  # An unsigned index skips Numba's wraparound check.

from vgcn._jit import StaticInt, as_channel_count, as_static_int, inline, kernel
from vgcn._scan import SCAN_WIDTH, compare_labels, pop_lowest_bit
from vgcn._simd import RowType, load_row, select_if_greater, store_row, sum_lanes
from vgcn._threads import map_bands
from vgcn.graphs.pooling import LabelMap, build_index_map, look_up_labels
from vgcn.storage.run_length_encoding import RunLengthArray

PIXEL_CHUNK_SIZE = 2**22
MAX_BAND_ROWS = 256  # The arrays of a band should stay in the CPU cache.
LANE_COUNT = 8  # The classes that are blurred as one vector.
LANES = as_static_int(LANE_COUNT)
MAX_SPECK_AREA = 8  # In pixels.
SPECK_MARGIN = MAX_SPECK_AREA + 2  # The rows around a band that decide its specks.


def compute_smoothing_margin(sigma: int) -> int:
    """Return how far from a pixel `smooth_classes` reads."""
    return 2 * sigma + SPECK_MARGIN


def smooth_classes(
    labels: np.ndarray | RunLengthArray,
    probabilities: np.ndarray,
    sigma: int,
    max_speck_area: int,
    thread_count: int,
) -> tuple[np.ndarray | RunLengthArray, np.ndarray]:
    """Reassign each pixel to a nearby region if the blurred probabilities favour its class.

    Args:
        sigma: The standard deviation of the blur, in pixels.
        max_speck_area: Connected components of a class with up to this many pixels then join a
            neighbour. It is capped at `MAX_SPECK_AREA`.

    Returns:
        The new label map, and whether each region still has a pixel. The others are not numbered.
    """
    height, width = labels.shape
    margin, max_speck_area = 2 * sigma, min(max_speck_area, MAX_SPECK_AREA)
    region_classes = np.append(-1, probabilities.argmax(axis=1)).astype(np.int32)
    is_used = np.zeros(len(region_classes), bool)  # Its last entry is for the label -1.

    class_count = probabilities.shape[1]
    table = np.zeros((len(region_classes), class_count + -class_count % LANE_COUNT), np.float32)
    table[1:, :class_count] = probabilities
    vector_count = as_channel_count(table.shape[1] // LANE_COUNT)

    def smooth_band(rows: range) -> np.ndarray:
        start, stop = max(rows.start - SPECK_MARGIN, 0), min(rows.stop + SPECK_MARGIN, height)
        top, bottom = max(start - margin, 0), min(stop + margin, height)
        strip = np.ascontiguousarray(labels[top:bottom])
        out = strip[start - top : stop - top].copy()
        classes = np.empty_like(out)
        _reassign_pixels(
            strip, start - top, region_classes, table, vector_count, sigma, out, classes
        )
        _remove_specks(out, classes, max_speck_area)
        out = out[rows.start - start : rows.stop - start]
        _mark_regions(out, is_used)
        return out

    def iter_bands() -> Iterator[np.ndarray]:
        for top in range(0, height, step := max(PIXEL_CHUNK_SIZE // width, 4 * margin)):
            rows = range(height)[top : top + step]
            yield from map_bands(smooth_band, rows, width, thread_count, MAX_BAND_ROWS)

    if isinstance(labels, RunLengthArray):
        return renumber_regions(RunLengthArray(iter_bands()), is_used[:-1]), is_used[:-1]
    smoothed, top = np.empty((height, width), np.int32), 0
    bands, index_map = list(iter_bands()), build_index_map(is_used[:-1])
    for band in bands:
        look_up_labels(index_map, band, smoothed[top : top + len(band)])
        top += len(band)
    return smoothed, is_used[:-1]


def renumber_regions(labels: LabelMap, is_used: np.ndarray) -> LabelMap:
    """Number the regions that ``is_used`` selects from 0. A map on disk is changed in place."""
    if is_used.all():
        return labels
    index_map = build_index_map(is_used)
    return (
        labels.remap_labels(index_map)
        if isinstance(labels, RunLengthArray)
        else look_up_labels(index_map, labels)
    )


@inline
def _find_candidate_pixel(classes: np.ndarray, pixel: int, x_step: int, y_step: int) -> int:
    """Return the nearest of eight offset pixels that has another class, or else ``pixel``."""
    own_class, candidate = classes[uintp(pixel)], pixel
    for offset in (  # From the last choice to the first, which takes no branch.
        x_step + y_step,
        y_step - x_step,
        x_step - y_step,
        -x_step - y_step,
        y_step,
        -y_step,
        x_step,
        -x_step,
    ):
        other_class = classes[uintp(pixel + offset)]
        candidate = pixel + offset if (other_class != own_class) & (other_class >= 0) else candidate
    return candidate


@inline
def _pad_rows(
    labels: np.ndarray, first_row: int, margin: int, region_classes: np.ndarray, shape: tuple
) -> tuple[np.ndarray, np.ndarray]:
    """Return the regions and classes of ``shape`` pixels from (``first_row``, 0), with a margin.

    The margin repeats the pixels at the border of ``labels``.
    """
    regions = np.empty((shape[0] + 2 * margin, shape[1] + 2 * margin), np.int32)
    classes, width = np.empty_like(regions), shape[1]
    for y in range(len(regions)):
        source = labels[min(max(first_row - margin + y, 0), len(labels) - 1)]
        for x in range(margin):
            regions[y, x], regions[y, uintp(margin + width + x)] = source[0], source[-1]
        for x in range(width):
            regions[y, uintp(margin + x)] = source[x]
        for x in range(width + 2 * margin):
            classes[y, x] = region_classes[uintp(regions[y, x] + 1)]
    return regions.reshape(-1), classes.reshape(-1)


@inline
def _blur_rows(vectors: np.ndarray, rows: tuple[int, int, int, int, int]) -> RowType:
    """Apply a binomial filter, whose standard deviation is the spacing of its five taps."""
    inner = load_row(vectors, rows[1], LANES) + load_row(vectors, rows[3], LANES)
    outer = load_row(vectors, rows[0], LANES) + load_row(vectors, rows[4], LANES)
    return outer + 4 * inner + 6 * load_row(vectors, rows[2], LANES)


@kernel
def _reassign_pixels(
    labels: np.ndarray,
    first_row: int,
    region_classes: np.ndarray,
    probabilities: np.ndarray,
    vector_count: StaticInt,
    sigma: int,
    out: np.ndarray,
    new_classes: np.ndarray,
) -> None:
    """Update ``out``, a copy of ``labels`` from ``first_row``, and write its pixels' classes.

    ``region_classes`` and ``probabilities`` start with a row for the label -1. The blur is
    separable, and each of its two passes is computed only where it is needed.
    """
    margin, width, count = 2 * sigma, out.shape[1], len(vector_count)
    regions, classes = _pad_rows(labels, first_row, margin, region_classes, out.shape)
    pitch, vectors = width + 2 * margin, probabilities.reshape(-1, LANE_COUNT)
    y_step, column_step = sigma * pitch, sigma * count
    columns = np.empty((pitch * count, LANE_COUNT), np.float32)  # One row, blurred vertically.
    blurred = np.empty((count, LANE_COUNT), np.float32)
    scores = blurred.reshape(-1)
    for y in range(len(out)):
        row_start, next_column = (y + margin) * pitch, 0
        for x in range(width):
            new_classes[y, x] = classes[uintp(row_start + margin + x)]
        for start in range(0, width, SCAN_WIDTH):
            # Visit only the pixels whose class differs from that at one of the diagonal offsets.
            bits, first = 0, row_start + margin + start
            for offset in (-sigma - y_step, sigma - y_step, y_step - sigma, sigma + y_step):
                bits |= compare_labels(classes, first, first + offset, width - start)
            while bits:
                x, bits = pop_lowest_bit(bits)
                x, pixel = start + x, first + x
                old_class = classes[uintp(pixel)]
                if old_class < 0:
                    continue
                next_column = max(next_column, x)
                while next_column <= x + 2 * margin:
                    p = row_start + next_column
                    for v in range(count):
                        rows = (
                            (regions[uintp(p - 2 * y_step)] + 1) * count + v,
                            (regions[uintp(p - y_step)] + 1) * count + v,
                            (regions[uintp(p)] + 1) * count + v,
                            (regions[uintp(p + y_step)] + 1) * count + v,
                            (regions[uintp(p + 2 * y_step)] + 1) * count + v,
                        )
                        store_row(columns, next_column * count + v, _blur_rows(vectors, rows))
                    next_column += 1
                for v in range(count):
                    i = x * count + v
                    rows = (
                        i,
                        i + column_step,
                        i + 2 * column_step,
                        i + 3 * column_step,
                        i + 4 * column_step,
                    )
                    store_row(blurred, v, _blur_rows(columns, rows))
                old_score = scores[uintp(old_class)]
                higher = select_if_greater(load_row(blurred, 0, LANES), old_score, 1, 0)
                for v in range(1, count):
                    higher += select_if_greater(load_row(blurred, v, LANES), old_score, 1, 0)
                if sum_lanes(higher):
                    candidate = uintp(_find_candidate_pixel(classes, pixel, sigma, y_step))
                    if scores[uintp(classes[candidate])] > old_score:
                        out[y, x], new_classes[y, x] = regions[candidate], classes[candidate]


@kernel
def _remove_specks(labels: np.ndarray, classes: np.ndarray, max_area: int) -> None:
    """Give each 4-connected component of up to ``max_area`` pixels to a neighbouring region.

    Components are visited in the order of their first pixels. The neighbour above or to the left
    has been visited, so one pass leaves no speck.
    """
    width, regions, flat = labels.shape[1], labels.reshape(-1), classes.reshape(-1)
    members = np.empty(max_area + 4, np.int64)
    for start in range(0, len(flat), SCAN_WIDTH):
        count = len(flat) - start
        bits = (1 << min(count, SCAN_WIDTH)) - 1
        if start >= width:  # A first pixel has another class above it.
            bits = compare_labels(flat, start, start - width, count)
        while bits:
            offset, bits = pop_lowest_bit(bits)
            first = start + offset
            if flat[first] < 0 or (flat[first - 1] == flat[first] and first % width):
                continue
            if _measure_runs(classes, first, max_area) > max_area:
                continue
            area, neighbour = _fill_component(flat, width, first, members)
            if area <= max_area and neighbour >= 0:
                for pixel in members[:area]:
                    regions[pixel], flat[pixel] = regions[neighbour], flat[neighbour]


@inline
def _measure_runs(classes: np.ndarray, first: int, max_area: int) -> int:
    """Return a quick lower bound on the area of a pixel's component, or at least ``max_area`` + 1.

    It counts the horizontal runs through the vertical run from that pixel.
    """
    top, x = divmod(first, classes.shape[1])
    area, value = 0, classes[top, x]
    for y in range(top, len(classes)):
        if area > max_area or classes[y, x] != value:
            break
        for other in range(x, min(x + max_area + 1, classes.shape[1])):
            if classes[y, uintp(other)] != value:
                break
            area += 1
    return area


@inline
def _fill_component(
    classes: np.ndarray, width: int, first: int, members: np.ndarray
) -> tuple[int, int]:
    """List the component of pixel ``first`` in ``members``, until that is nearly full.

    Return the number of members, and the first adjacent pixel of another class, or -1.
    """
    members[0], area, visited, neighbour = first, 1, 0, -1
    while visited < area <= len(members) - 4:
        pixel = members[visited]
        visited += 1
        for other in (pixel - width, pixel - 1, pixel + 1, pixel + width):
            wraps = abs(other % width - pixel % width) > 1
            if wraps or not 0 <= other < len(classes) or classes[other] < 0:
                continue
            if classes[other] != classes[first]:
                neighbour = other if neighbour < 0 else neighbour
            elif other not in members[:area]:
                members[area] = other
                area += 1
    return area, neighbour


@kernel
def _mark_regions(labels: np.ndarray, is_used: np.ndarray) -> None:
    for label in labels.reshape(-1):
        is_used[label] = True
