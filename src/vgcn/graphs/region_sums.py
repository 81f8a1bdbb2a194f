"""Per-region sums and adjacency, computed for each band of rows and then merged."""

from functools import partial
from typing import NamedTuple

import numpy as np

from vgcn._threads import MIN_PIXELS_PER_THREAD, map_bands
from vgcn.features.blocks import get_feature_layout
from vgcn.features.sums import compute_pixel_sums
from vgcn.geometry.adjacency import encode_pairs, find_adjacent_pairs
from vgcn.graphs.pooling import build_index_map
from vgcn.settings.graphs import GraphSettings


class RegionSums(NamedTuple):
    """The output of `compute_pixel_sums`, followed by the three of `find_adjacent_pairs`."""

    sums: np.ndarray
    pairs: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray


def sum_regions(
    pixels: np.ndarray,
    labels: np.ndarray,
    region_count: int,
    settings: GraphSettings,
    threads: int = 1,
    rows: range | None = None,
    row_offset: int = 0,
) -> RegionSums:
    """Sum over a batch, or over ``rows`` of one image. The arrays start at row ``row_offset``."""
    rows = rows or range(labels.shape[1])
    if threads == 1 or len(labels) > 1 or labels.size < 2 * MIN_PIXELS_PER_THREAD:
        return _sum_band(pixels, labels, region_count, settings, row_offset, rows)
    sum_band = partial(_sum_band, pixels, labels, region_count, settings, row_offset)
    return merge_sums(map_bands(sum_band, rows, labels.shape[2], threads))


def _sum_band(
    pixels: np.ndarray,
    labels: np.ndarray,
    region_count: int,
    settings: GraphSettings,
    row_offset: int,
    band: range,
) -> RegionSums:
    rows = range(band.start - row_offset, band.stop - row_offset) if row_offset else band
    has_texture = get_feature_layout(settings.features, pixels.shape[3]).has_texture
    return RegionSums(
        compute_pixel_sums(pixels, labels, region_count, has_texture, rows, row_offset),
        *find_adjacent_pairs(labels, region_count, corners=settings.edges == "voronoi", rows=rows),
    )


def merge_sums(parts: list[RegionSums]) -> RegionSums:
    """Merge the bands of one image, ordered from the top. Pairs keep their scan order."""
    if len(parts) == 1:
        return parts[0]
    pairs = np.concatenate([part.pairs for part in parts])
    _, first_rows, inverse = np.unique(encode_pairs(pairs), return_index=True, return_inverse=True)
    lengths = np.bincount(inverse, np.concatenate([part.lengths for part in parts]))
    order = first_rows.argsort()
    return RegionSums(
        sums=sum((part.sums for part in parts[1:]), parts[0].sums),
        pairs=pairs[first_rows[order]],
        lengths=lengths[order].astype(np.int32),
        offsets=np.array([0, len(order)]),
    )


def drop_empty_regions(region_sums: RegionSums) -> tuple[RegionSums, np.ndarray | None]:
    """Drop one image's regions without pixels. Also return the index map, or None if unchanged."""
    if (has_pixels := region_sums.sums[0, :, 0] > 0).all():
        return region_sums, None
    index_map = build_index_map(has_pixels)
    return region_sums._replace(
        sums=region_sums.sums.compress(has_pixels, axis=1), pairs=index_map[region_sums.pairs]
    ), index_map
