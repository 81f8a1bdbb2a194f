"""Seed placement. A seed is the flat index of a pixel, and all seeds are distinct."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from vgcn._jit import kernel


@lru_cache(maxsize=64)
def make_grid_seeds(height: int, width: int, count: int) -> np.ndarray:
    """Return exactly `count` seeds, in rows whose lengths differ by at most 1."""
    row_count = round(math.sqrt(count * height / width))
    row_count = min(max(row_count, math.ceil(count / width)), height, count)
    row_starts = (2 * np.arange(row_count + 1) * count + row_count) // (2 * row_count)
    row_lengths = np.diff(row_starts)
    row = np.repeat(np.arange(row_count), row_lengths)
    column = np.arange(count) - row_starts[row]
    y = (2 * row + 1) * height // (2 * row_count)
    x = (2 * column + 1) * width // (2 * row_lengths[row])
    return y * width + x


def make_mask_seeds(mask: np.ndarray, count: int) -> np.ndarray:
    """Return `count` seeds spread over `mask`, or one per connected component if that is more."""
    components, areas = _label_mask_components(mask)
    # Give each component one seed, and apportion the rest by area with the largest remainder
    # method. No component gets more seeds than it has pixels.
    extra_count = max(count - len(areas), 0)
    quotas = np.maximum(areas * (count / areas.sum()) - 1, 0)
    quotas *= extra_count / (quotas.sum() or 1)
    seed_counts = np.floor(quotas).astype(np.int64)
    remainders = np.where(seed_counts + 1 < areas, quotas - seed_counts, -1)
    seed_counts[np.argsort(-remainders, kind="stable")[: extra_count - seed_counts.sum()]] += 1
    band_height = max(1, round(math.sqrt(areas.sum() / count)))
    return _distribute_seeds(components, areas, seed_counts + 1, band_height)


def validate_custom_seeds(
    seeds: ArrayLike, height: int, width: int, mask: np.ndarray | None
) -> np.ndarray:
    """Validate the (x, y) positions in `seeds`, and return their flat pixel indices."""
    points = np.asarray(seeds)
    if (
        points.ndim != 2
        or points.shape[1] != 2
        or not len(points)
        or points.dtype.kind not in "iuf"
    ):
        raise ValueError(
            f"seeds must be rows of two numbers, (x, y), but has shape {points.shape}."
        )
    outside = np.any(~((points >= 0) & (points < (width, height))), axis=1)
    _reject_seeds(points, outside, f"is outside the image, which is {width} wide and {height} high")
    x, y = points.astype(np.int64).T
    indices = y * width + x
    repeated = np.ones(len(indices), bool)
    repeated[np.unique(indices, return_index=True)[1]] = False
    _reject_seeds(points, repeated, "is repeated: an earlier seed is in the same pixel")
    if mask is not None:
        _reject_seeds(points, ~mask[y, x], "is outside the mask")
        components, areas = _label_mask_components(mask)
        if unseeded_count := len(areas) - len(np.unique(components[y, x])):
            raise ValueError(
                f"{unseeded_count} connected component(s) of mask have no seed. Add a seed to each."
            )
    return indices


def _reject_seeds(points: np.ndarray, is_invalid: np.ndarray | np.bool, reason: str) -> None:
    if is_invalid.any():
        x, y = points[is_invalid.argmax()]
        raise ValueError(f"Seed {is_invalid.argmax()} at (x={x:g}, y={y:g}) {reason}.")


def _label_mask_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Label the 4-connected components of `mask` from 1, and return the labels and the areas."""
    from scipy import ndimage

    components, _ = ndimage.label(mask)
    return components, np.bincount(components.ravel())[1:]


@kernel
def _distribute_seeds(
    components: np.ndarray, areas: np.ndarray, seed_counts: np.ndarray, band_height: int
) -> np.ndarray:
    """Split each component into equal-area cells, and return the pixel nearest each centroid.

    The cells are consecutive parts of a serpentine path through horizontal bands.
    """
    height, width = components.shape
    first_cells = np.cumsum(seed_counts) - seed_counts
    sums = np.zeros((seed_counts.sum(), 3))
    min_distances = np.full(len(sums), np.inf)
    seeds = np.empty(len(sums), np.int64)
    for has_centroids in (False, True):
        visited_counts = np.zeros(len(areas), np.int64)
        for top in range(0, height, band_height):
            for step in range(width):
                x = width - 1 - step if top // band_height % 2 else step
                for y in range(top, min(top + band_height, height)):
                    component = components[y, x] - 1
                    if component < 0:
                        continue
                    cell = (
                        first_cells[component]
                        + visited_counts[component] * seed_counts[component] // areas[component]
                    )
                    visited_counts[component] += 1
                    if not has_centroids:
                        sums[cell, 0] += x
                        sums[cell, 1] += y
                        sums[cell, 2] += 1
                        continue
                    dx, dy = x - sums[cell, 0] / sums[cell, 2], y - sums[cell, 1] / sums[cell, 2]
                    if dx * dx + dy * dy < min_distances[cell]:
                        min_distances[cell] = dx * dx + dy * dy
                        seeds[cell] = y * width + x
    return seeds
