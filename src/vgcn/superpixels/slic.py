"""SLIC and SLICO (Achanta et al., TPAMI 2012), and Manifold SLIC (Liu et al., CVPR 2016)."""

import numpy as np

from vgcn.superpixels.colour import to_perceptual_colours
from vgcn.superpixels.kmeans import ADAPTIVE, PLAIN, SURFACE, cluster_pixels
from vgcn.superpixels.request import SegmentationRequest


def _compute_scaled_colours(request: SegmentationRequest) -> np.ndarray:
    """Return NxCxHxW perceptual colours divided by `request.compactness`."""
    colours = request.apply_mask(to_perceptual_colours(request.pixels)) / np.float32(
        request.compactness
    )
    return np.ascontiguousarray(np.moveaxis(colours, 3, 1))


def segment_slic(request: SegmentationRequest, update_rule: int = PLAIN) -> np.ndarray:
    """Run k-means on `|colour|**2 / compactness**2 + |position|**2 / spacing**2`."""
    return cluster_pixels(
        request, _compute_scaled_colours(request), request.spacing**-2, update_rule
    )


def segment_slico(request: SegmentationRequest) -> np.ndarray:
    """Run SLIC, raising each region's compactness to its largest colour distance so far."""
    return segment_slic(request, ADAPTIVE)


def segment_manifold_slic(request: SegmentationRequest) -> np.ndarray:
    """Return regions of equal area on the surface (x, y, colour), so smaller in detailed areas.

    The paper equalises areas by splitting and merging cells. Here the seeds are initialised with
    equal areas instead, which keeps the region count exact.
    """
    colours = _compute_scaled_colours(request)
    dx, dy = (
        np.diff(colours, axis=axis, append=colours.take([-1], axis)) * np.float64(request.spacing)
        for axis in (3, 2)
    )
    uu, vv, uv = ((a * b).sum(axis=1) for a, b in [(dx, dx), (dy, dy), (dx, dy)])
    areas = np.sqrt(1 + uu + vv + np.maximum(uu * vv - uv**2, 0))
    seeds = (
        _make_equal_area_seeds(areas, request.region_count, request.spacing)
        if request.can_move_seeds
        else None
    )
    return cluster_pixels(request, colours, request.spacing**-2, SURFACE, areas, seeds)


def _make_equal_area_seeds(areas: np.ndarray, count: int, spacing: float) -> np.ndarray:
    """Return each image's seeds: the midpoints of `count` equal-area parts of a serpentine path."""
    image_count, height, width = areas.shape
    bands = np.array_split(
        np.arange(height * width).reshape(height, width), max(round(height / spacing), 1)
    )
    path = np.concatenate([band.T[:: -1 if i % 2 else 1].ravel() for i, band in enumerate(bands)])
    ranks, cumulative_areas = (
        np.arange(count),
        areas.reshape(image_count, -1)[:, path].cumsum(axis=1),
    )
    path_indices = np.array(
        [
            cumulative.searchsorted((ranks + 0.5) * cumulative[-1] / count)
            for cumulative in cumulative_areas
        ]
    )
    distinct_indices = (
        np.maximum.accumulate(path_indices - ranks, axis=1).clip(max=len(path) - count) + ranks
    )
    return path[distinct_indices]
