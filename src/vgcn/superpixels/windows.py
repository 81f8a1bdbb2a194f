"""Growing many regions on a large image window by window, so that the data stays in the CPU cache.

A window finalises the regions that end at least a margin before its far edge, and the next window
regrows the others. Finalised pixels are masked out, which changes nothing: the queue entries of
other regions for them were rejected. Only the pixels beyond the far edge are unknown, and their
influence decays within the margin.

No region that touches the far edge is finalised, so every unassigned pixel keeps a path of
unassigned pixels to a pending seed. The last window therefore assigns all remaining pixels.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from vgcn._jit import kernel

MAX_UNWINDOWED_PIXELS = 2**18  # Up to this size, a single queue is equally fast.
MIN_STEP_PIXELS = 224  # The step is the distance between the far edges of two windows.
STEP_SPACINGS = 16  # In units of the seed spacing, like the margin.
MARGIN_SPACINGS = 2

# Maps (HxWxC pixels, HxW mask of unassigned pixels, 2xK seeds as rows y and x) to the HxW index of
# each pixel's seed, or -1 where no seed can reach.
Grower = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def make_windowed_grower(grow: Grower, spacing: float) -> Grower:
    """Wrap `grow` to run on bands, each split into windows. The seeds must be evenly spaced."""
    return partial(_grow_along_axis, partial(_grow_along_axis, grow, spacing, 1), spacing, 0)


def _grow_along_axis(
    grow: Grower,
    spacing: float,
    axis: int,
    pixels: np.ndarray,
    unassigned: np.ndarray,
    seeds: np.ndarray,
) -> np.ndarray:
    length, step = unassigned.shape[axis], max(MIN_STEP_PIXELS, round(STEP_SPACINGS * spacing))
    labels, unassigned = np.full(unassigned.shape, -1, np.int32), unassigned.copy()
    is_pending = np.ones(seeds.shape[1], bool)
    start = stop = 0
    while stop < length:
        stop += max(step, stop - start)  # At least half of each window is new, to bound rework.
        stop = length if length - stop < step / 2 else stop
        window = (slice(None),) * axis + (slice(start, stop),)
        seed_indices = np.flatnonzero(is_pending & (seeds[axis] < stop))
        if len(seed_indices):
            window_seeds = seeds[:, seed_indices]
            window_seeds[axis] -= start
            window_labels = grow(pixels[window], unassigned[window], window_seeds)
            limit = np.inf if stop == length else stop - start - MARGIN_SPACINGS * spacing
            _finalize_regions(
                window_labels,
                axis,
                limit,
                seed_indices,
                is_pending,
                labels[window],
                unassigned[window],
            )
        has_unassigned = unassigned[window].any(axis=1 - axis)
        start = start + int(has_unassigned.argmax()) if has_unassigned.any() else stop
    return labels


@kernel
def _finalize_regions(
    window_labels: np.ndarray,
    axis: int,
    limit: float,
    seed_indices: np.ndarray,
    is_pending: np.ndarray,
    labels: np.ndarray,
    unassigned: np.ndarray,
) -> None:
    """Copy to `labels` the regions of `window_labels` that end before `limit` along `axis`."""
    table_size = len(seed_indices) + 1  # The last element is for label -1.
    max_coordinates, final_labels = np.zeros(table_size, np.int64), np.full(table_size, -1)
    for y in range(window_labels.shape[0]):
        for x in range(window_labels.shape[1]):
            max_coordinates[window_labels[y, x]] = max(
                max_coordinates[window_labels[y, x]], x if axis else y
            )
    for region, seed in enumerate(seed_indices):
        if max_coordinates[region] < limit:
            final_labels[region], is_pending[seed] = seed, False
    for y in range(window_labels.shape[0]):
        for x in range(window_labels.shape[1]):
            label = final_labels[window_labels[y, x]]
            if label >= 0:
                labels[y, x], unassigned[y, x] = label, False
