"""Sums over the pixels of each object, from two passes over a label map in strips.

The definitions are those of scikit-image's ``regionprops``.
"""

from typing import NamedTuple

import numpy as np

from vgcn._jit import inline, kernel
from vgcn.graphs.pooling import LabelMap
from vgcn.instances.runs import STRIP_AREA, find_runs
from vgcn.io.quantization import flatten_images
from vgcn.io.source import ImageSource
from vgcn.tiling import Box

HALO = 2  # In pixels. The perimeter at a pixel depends on the neighbours of its neighbours.
INVALID = -2  # The label of the pixels that are outside the image, masked or no-data.
UNSET = 2**31 - 1  # The initial value of a minimum.
MAX_STRIP_VALUES = 2**24  # rows * width * channels


class ObjectSums(NamedTuple):
    """Arrays with one row per object, in pixels of the label map."""

    bounds: np.ndarray  # Left, top, right and bottom. The last two are exclusive.
    moments: np.ndarray  # The sums of 1, x, y, xx, xy and yy, from the top left of `bounds`.
    boundary_steps: np.ndarray  # The horizontal, vertical and diagonal steps of the perimeter.
    convex_areas: np.ndarray
    band_sums: np.ndarray
    touches_border: np.ndarray


def sum_objects(labels: LabelMap, count: int, source: ImageSource) -> tuple[ObjectSums, np.ndarray]:
    """Return the sums of ``count`` objects, and the number of valid pixels in each row."""
    image, channel_count = Box.from_shape(labels.shape), source.shape[2]
    strips = list(image.iter_strips(min(STRIP_AREA, MAX_STRIP_VALUES // channel_count)))
    bounds = _find_bounds(labels, count, strips)
    row_offsets = np.zeros(count + 1, np.int64)
    np.cumsum(bounds[:, 3] - bounds[:, 1], out=row_offsets[1:])
    # For each row of each object: the first x, and the negated last x.
    extents = np.full((2, row_offsets[-1]), UNSET, np.int32)
    moments, boundary_steps = np.zeros((count, 6)), np.zeros((count, 3))
    band_sums, touches_border = np.zeros((count, channel_count)), np.zeros(count, bool)
    valid_counts = np.full(image.bottom, image.right)
    for strip in strips:
        padded_box = strip.expand(HALO)
        context = padded_box.intersect(image)
        rows, core = slice(context.top, context.bottom), strip.to_slices(context)
        pixels, valid = source.read_window(rows)
        padded = np.full(padded_box.shape, INVALID, np.int32)
        inner = padded[context.to_slices(padded_box)]
        inner[:] = labels[rows]
        runs = find_runs(padded[HALO:-HALO])
        runs[:, 2:] -= HALO
        if valid is not None:
            inner[~valid] = INVALID
            valid_counts[strip.top : strip.bottom] = np.count_nonzero(valid[core], axis=1)
        _accumulate_shapes(runs, strip.top, bounds, row_offsets, moments, extents)
        _accumulate_boundaries(runs, padded, boundary_steps, touches_border)
        _accumulate_bands(runs, flatten_images(pixels[core]), band_sums)
    convex_areas = _count_convex_pixels(extents, row_offsets)
    sums = ObjectSums(bounds, moments, boundary_steps, convex_areas, band_sums, touches_border)
    return sums, valid_counts


def _find_bounds(labels: LabelMap, count: int, strips: list[Box]) -> np.ndarray:
    """Return `ObjectSums.bounds`, and check that the labels are exactly those below ``count``."""
    bounds = np.zeros((count, 4), np.int32)
    bounds[:, :2] = UNSET
    for strip in strips:
        runs = find_runs(np.ascontiguousarray(labels[strip.top : strip.bottom], np.int32))
        if (max_label := runs[:, 0].max(initial=-1)) >= count:
            raise ValueError(f"labels has the index {max_label}, but there are {count} objects.")
        _accumulate_bounds(runs, strip.top, bounds)
    if not bounds[:, 2].all():
        raise ValueError(f"labels has no pixel of the object at index {bounds[:, 2].argmin()}.")
    return bounds


@kernel
def _accumulate_bounds(runs: np.ndarray, top: int, bounds: np.ndarray) -> None:
    for run in range(len(runs)):
        label, y = runs[run, 0], top + runs[run, 1]
        bounds[label, 0] = min(bounds[label, 0], runs[run, 2])
        bounds[label, 1] = min(bounds[label, 1], y)
        bounds[label, 2] = max(bounds[label, 2], runs[run, 3])
        bounds[label, 3] = y + 1


@kernel
def _accumulate_shapes(
    runs: np.ndarray,
    top: int,
    bounds: np.ndarray,
    row_offsets: np.ndarray,
    moments: np.ndarray,
    extents: np.ndarray,
) -> None:
    for run in range(len(runs)):
        label, start, stop = runs[run, 0], runs[run, 2], runs[run, 3]
        y, length = top + runs[run, 1] - bounds[label, 1], float(stop - start)
        mean_x = start - bounds[label, 0] + (length - 1) / 2
        moments[label, 0] += length
        moments[label, 1] += length * mean_x
        moments[label, 2] += length * y
        moments[label, 3] += length * mean_x * mean_x + length * (length * length - 1) / 12
        moments[label, 4] += length * mean_x * y
        moments[label, 5] += length * y * y
        row = row_offsets[label] + y
        extents[0, row], extents[1, row] = min(extents[0, row], start), 1 - stop


@inline
def _is_boundary(flat: np.ndarray, index: int, stride: int, label: int) -> int:
    """Return 1 if the pixel has ``label`` and one of its four neighbours does not, and else 0."""
    is_interior = (flat[index - 1] == label) & (flat[index + 1] == label)
    is_interior &= (flat[index - stride] == label) & (flat[index + stride] == label)
    return 1 if (flat[index] == label) & (not is_interior) else 0


@kernel
def _accumulate_boundaries(
    runs: np.ndarray, padded: np.ndarray, steps: np.ndarray, touches_border: np.ndarray
) -> None:
    """Classify each boundary pixel by its neighbours on the boundary, as Benkrid and Crookes do."""
    flat, stride = padded.reshape(-1), padded.shape[1]
    for run in range(len(runs)):
        label, origin = runs[run, 0], (runs[run, 1] + HALO) * stride + HALO
        for index in range(origin + runs[run, 2], origin + runs[run, 3]):
            if not _is_boundary(flat, index, stride, label):
                continue
            horizontal = vertical = diagonal = 0
            for sign in range(-1, 2, 2):
                next_row = index + sign * stride
                if flat[index + sign] == INVALID or flat[next_row] == INVALID:
                    touches_border[label] = True
                horizontal += _is_boundary(flat, index + sign, stride, label)
                vertical += _is_boundary(flat, next_row, stride, label)
                diagonal += _is_boundary(flat, next_row - 1, stride, label)
                diagonal += _is_boundary(flat, next_row + 1, stride, label)
            straight = horizontal + vertical
            if 2 <= straight <= 3 and diagonal <= 2:
                steps[label, 0] += horizontal / straight
                steps[label, 1] += vertical / straight
            elif straight == 1 and 1 <= diagonal <= 2:
                steps[label, 0] += horizontal / 2
                steps[label, 1] += vertical / 2
                steps[label, 2] += 0.5
            elif straight <= 1 and diagonal == straight + 2:
                steps[label, 2] += 1


@kernel
def _accumulate_bands(runs: np.ndarray, pixels: np.ndarray, sums: np.ndarray) -> None:
    """Add ``pixels``, whose rows have interleaved bands."""
    band_count = sums.shape[1]
    for run in range(len(runs)):
        for band in range(band_count):
            total = 0.0
            for x in range(runs[run, 2], runs[run, 3]):
                total += pixels[runs[run, 1], x * band_count + band]
            sums[runs[run, 0], band] += total


@inline
def _sum_first_columns(starts: np.ndarray, chain: np.ndarray) -> int:
    """Sum the first x on or right of the convex hull's left side, over the rows of an object.

    The hull is that of the midpoints of the pixels' sides. ``chain`` is scratch space for its
    vertices, as (x, y) in half pixels, which Andrew's monotone chain algorithm finds.
    """
    length = 0
    for y in range(-1, 2 * len(starts)):
        if y & 1:  # Between two rows.
            above = starts[y >> 1] if y > 0 else UNSET
            start = min(above, starts[(y + 1) >> 1] if y + 1 < 2 * len(starts) else UNSET)
        else:
            start = starts[y >> 1]
        if start == UNSET:
            continue
        x = 2 * start - 1 + (y & 1)
        while length > 1:
            x0, y0 = chain[length - 2, 0], chain[length - 2, 1]
            if (chain[length - 1, 0] - x0) * (y - y0) < (x - x0) * (chain[length - 1, 1] - y0):
                break
            length -= 1
        chain[length, 0], chain[length, 1] = x, y
        length += 1
    total = vertex = 0
    for y in range(0, 2 * len(starts), 2):
        while chain[vertex + 1, 1] < y:
            vertex += 1
        x0, y0 = chain[vertex, 0], chain[vertex, 1]
        dx, dy = chain[vertex + 1, 0] - x0, chain[vertex + 1, 1] - y0
        total -= -(x0 * dy + dx * (y - y0)) // (2 * dy)  # Ceiling division.
    return total


@kernel
def _count_convex_pixels(extents: np.ndarray, row_offsets: np.ndarray) -> np.ndarray:
    """Count the pixel centres in each object's convex hull."""
    areas, max_height = np.empty(len(row_offsets) - 1), 0
    for label in range(len(areas)):
        max_height = max(max_height, row_offsets[label + 1] - row_offsets[label])
    chain = np.empty((2 * max_height + 1, 2), np.int64)
    for label in range(len(areas)):
        first, stop = row_offsets[label], row_offsets[label + 1]
        areas[label] = stop - first
        for side in range(2):  # The right side is stored mirrored.
            areas[label] -= _sum_first_columns(extents[side, first:stop], chain)
    return areas
