"""Label maps for a stack of images, grown from seeds or supplied by the user."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from vgcn.io.errors import PixelError
from vgcn.io.masks import as_plane
from vgcn.io.quantization import as_read_only
from vgcn.io.source import Window
from vgcn.settings.graphs import UNSEEDED_METHODS, GraphSettings, resolve_settings
from vgcn.superpixels.coarse import (
    MIN_BLOCK_COUNT,
    choose_halvings,
    choose_smoothness,
    downsample_mask,
    downsample_seeds,
)
from vgcn.superpixels.connectivity import fill_unlabelled_pixels, label_components
from vgcn.superpixels.downsample import downsample_image, get_downsampled_shape
from vgcn.superpixels.methods import METHODS
from vgcn.superpixels.refine import CoarseRegions
from vgcn.superpixels.request import SegmentationRequest
from vgcn.superpixels.seeds import validate_custom_seeds
from vgcn.superpixels.tissue import DEFAULT_PIXEL_SIZE_MICRONS, find_tissue

MAX_PIXELS = 2**29  # SNIC's queue indexes 4 entries per pixel with 32 bits.
MAX_SPARSE_MASK_FRACTION = 0.02  # Up to this fraction of invalid pixels is removed after growing.


def grow_regions(
    pixels: np.ndarray,
    settings: GraphSettings,
    mask: np.ndarray | None = None,
    seeds: ArrayLike | None = None,
    threads: int = 1,
) -> tuple[np.ndarray, int]:
    """Return the NxHxW labels of NxHxWxC `pixels`, and the region count (at most one per pixel).

    N must be 1 unless `settings.has_fixed_region_count`.
    """
    shape = pixels.shape[1:3]
    if (
        mask is not None
        and seeds is None
        and (result := _try_masking_after_growth(pixels, settings, mask, threads))
    ):
        return result

    area = count_pixels(shape, mask)
    pinned_seeds = coarse_seeds = fragments = None
    coarse_mask = mask
    if seeds is not None:
        pinned_seeds = validate_custom_seeds(seeds, shape[0], shape[1], mask)
        settings = resolve_settings(settings, len(pinned_seeds), {})
    region_count, halvings = settings.count_regions(area), count_halvings(settings, area)
    if pinned_seeds is not None:
        halvings, coarse_seeds = downsample_seeds(
            pinned_seeds, shape, halvings if mask is None else 0
        )
    elif mask is not None and halvings:
        halvings, coarse_mask, fragments = downsample_mask(mask, region_count, halvings)
    if not halvings:
        return _run_method(pixels, settings, region_count, mask, coarse_seeds)

    # Each fragment of the mask is a region of its own, numbered after the grown regions.
    grown_count = region_count - (0 if fragments is None else int(fragments.max()))
    coarse_images = as_read_only(
        np.stack([downsample_image(image, halvings, threads) for image in pixels])
    )
    coarse_labels, _ = _run_method(coarse_images, settings, grown_count, coarse_mask, coarse_seeds)
    label_maps = [
        CoarseRegions(
            shape,
            halvings,
            coarse_image,
            labels,
            grown_count,
            settings.compactness,
            choose_smoothness(area, region_count, settings.algorithm_version),
            pinned_seeds,
        ).refine_rows(image, 0, range(shape[0]), threads)
        for image, coarse_image, labels in zip(pixels, coarse_images, coarse_labels, strict=True)
    ]
    if fragments is not None:
        for labels in label_maps:
            np.add(fragments, grown_count - 1, out=labels, where=fragments > 0)
            fill_unlabelled_pixels(labels, mask)
    return label_maps[0][None] if len(label_maps) == 1 else np.stack(label_maps), region_count


def _try_masking_after_growth(
    pixels: np.ndarray, settings: GraphSettings, mask: np.ndarray, threads: int
) -> tuple[np.ndarray, int] | None:
    """Grow regions without `mask` and then apply it, so that a few invalid pixels move no seed.

    Return None if over `MAX_SPARSE_MASK_FRACTION` is invalid, or a region is split or emptied.
    """
    if (
        settings.algorithm_version < 4
        or mask.size - np.count_nonzero(mask) > MAX_SPARSE_MASK_FRACTION * mask.size
    ):
        return None
    invalid = np.flatnonzero(~mask)
    filled = pixels.reshape(len(pixels), mask.size, -1).copy()
    # Fill each invalid pixel from the last valid pixel before it, or else from the first valid one.
    run_starts = np.maximum.accumulate(np.where(np.diff(invalid, prepend=-2) > 1, invalid, 0))
    filled[:, invalid] = filled[:, np.where(run_starts > 0, run_starts - 1, mask.argmax())]
    labels, region_count = grow_regions(
        as_read_only(filled.reshape(pixels.shape)), settings, threads=threads
    )
    labels[:, ~mask] = -1
    component_labels = (image.take(label_components(image)[1]) for image in labels)
    is_intact = all(len(ids) == len(np.unique(ids)) == region_count for ids in component_labels)
    return (labels, region_count) if is_intact else None


def count_halvings(settings: GraphSettings, area: int) -> int:
    """Return how often an image of `area` pixels is halved before its regions grow."""
    if area < 4 * MIN_BLOCK_COUNT or not settings.coarse:
        return 0
    if (settings.method, settings.metric) != ("snic", "euclidean"):
        return 0
    return choose_halvings(area, settings.count_regions(area), settings.algorithm_version)


def grow_coarse_regions(
    shape: tuple[int, ...],
    read_overview: Callable[[int], Window],
    settings: GraphSettings,
    pixel_size: float | None = None,
) -> CoarseRegions:
    """Grow regions on `read_overview(halvings)`, a downsampled copy of an image of `shape`."""
    area = shape[0] * shape[1]
    halvings = count_halvings(settings, area)
    _check_pixel_count(get_downsampled_shape(shape, halvings))
    image, mask = read_overview(halvings)
    version = settings.algorithm_version
    if settings.mask:
        microns = (pixel_size or settings.pixel_size or DEFAULT_PIXEL_SIZE_MICRONS) * 2**halvings
        mask = find_tissue(image, mask, settings.count_regions(area), microns, version)
    if mask is not None:
        area = max(1, round(area * mask.mean()))
        if (excess := halvings - count_halvings(settings, area)) > 0:
            halvings -= excess  # The masked area is smaller, so it needs a finer overview.
            _check_pixel_count(get_downsampled_shape(shape, halvings))
            image, valid = read_overview(halvings)
            mask = mask[np.ix_(*(np.arange(side) >> excess for side in image.shape[:2]))]
            mask = mask if valid is None else mask & valid
    region_count = min(settings.count_regions(area), count_pixels(image.shape, mask))
    labels, region_count = _run_method(image[None], settings, region_count, mask)
    smoothness = choose_smoothness(area, region_count, version)
    return CoarseRegions(
        shape, halvings, image, labels[0], region_count, settings.compactness, smoothness
    )


def _run_method(
    pixels: np.ndarray,
    settings: GraphSettings,
    region_count: int,
    mask: np.ndarray | None,
    seeds: np.ndarray | None = None,
) -> tuple[np.ndarray, int]:
    """Run `settings.method` on `pixels`, and return the labels and the actual region count."""
    _check_pixel_count(pixels.shape[1:3])
    request = SegmentationRequest(
        pixels,
        region_count,
        settings.compactness,
        settings.metric,
        mask,
        seeds,
        allow_windows=settings.algorithm_version >= 3,
    )
    labels = METHODS[settings.method](request)
    is_unseeded = settings.method in UNSEEDED_METHODS
    return labels, int(labels.max()) + 1 if is_unseeded else len(request.seeds)


def _check_pixel_count(shape: tuple[int, ...]) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise PixelError(
            f"would have its regions grown on {shape[0] * shape[1]:,} pixels, over the limit of "
            f"{MAX_PIXELS:,}. Use fewer regions or a coarser scale."
        )


def count_pixels(shape: tuple[int, ...], mask: np.ndarray | None) -> int:
    return shape[0] * shape[1] if mask is None else int(np.count_nonzero(mask))


def as_label_map(labels: ArrayLike, shape: tuple[int, ...], mask: np.ndarray | None) -> np.ndarray:
    """Renumber `labels` from 0 in ascending order, as int32 with -1 where negative or masked."""
    plane = as_plane("labels", labels, shape)
    if plane.dtype.kind == "f" and (plane != np.floor(plane)).any():
        raise ValueError("labels must be whole numbers, one per region, but has fractional values.")
    valid = plane >= 0 if mask is None else (plane >= 0) & mask
    values = plane[valid]
    if not len(values):
        raise ValueError("labels has no region: every pixel is negative or masked.")
    renumbered = np.full(plane.shape, -1, np.int32)
    renumbered[valid] = np.searchsorted(np.unique(values), values)
    return renumbered
