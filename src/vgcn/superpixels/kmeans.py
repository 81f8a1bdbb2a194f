"""Local k-means for SLIC and its variants: each centre competes only within a search window."""

import numpy as np
from numpy import float32, uintp

from vgcn._jit import StaticInt, as_channel_count, kernel
from vgcn.superpixels.connectivity import enforce_connectivity, label_components
from vgcn.superpixels.request import SegmentationRequest

ITERATION_COUNT = 10
PIXEL_COUNT, WEIGHT, X, Y, FEATURES = range(5)  # The columns of the sums and of the centres.
# The update rules. PLAIN takes unweighted means. ADAPTIVE also normalises colour distance for each
# centre. WEIGHTED weights the features. SURFACE weights the features and the positions, and shrinks
# the search window where weights are high.
PLAIN, ADAPTIVE, WEIGHTED, SURFACE = range(4)


def cluster_pixels(
    request: SegmentationRequest,
    features: np.ndarray,
    space_weight: float,
    update_rule: int = PLAIN,
    weights: np.ndarray | None = None,
    seeds: np.ndarray | None = None,
) -> np.ndarray:
    """Cluster NxDxHxW `features` into connected regions, and return their NxHxW labels.

    The distance to a centre is `|feature difference|**2 + space_weight * |position difference|**2`.
    """
    image_count, channels, height, width = features.shape
    seeds = np.tile(request.seeds, (image_count, 1)) if seeds is None else seeds
    weights = np.empty((image_count, 0, 0), float32) if weights is None else weights
    spacing, mask = request.spacing, request.valid_mask
    labels = np.full((image_count, height, width), -1, np.int32)
    _run_kmeans(
        np.ascontiguousarray(features, float32),
        as_channel_count(channels),
        np.ascontiguousarray(weights, float32),
        mask,
        seeds,
        # The search window is elongated if the image is narrower than `spacing`.
        max(spacing, spacing**2 / width),
        max(spacing, spacing**2 / height),
        float32(space_weight),
        update_rule,
        labels,
    )
    enforce_connectivity(labels, seeds, label_components(mask.astype(np.int32) - 1)[0])
    return labels


@kernel
def _run_kmeans(
    stack: np.ndarray,
    static_channels: StaticInt,
    weights: np.ndarray,
    mask: np.ndarray,
    seeds: np.ndarray,
    radius_y: float,
    radius_x: float,
    space_weight: float32,
    update_rule: int,
    labels: np.ndarray,
) -> None:
    (height, width), region_count = mask.shape, seeds.shape[1]
    min_distances = np.empty((height, width), float32)
    for image in range(len(stack)):
        features, image_labels = stack[image], labels[image]
        centres = np.empty((region_count, FEATURES + len(static_channels)), float32)
        for k in range(region_count):
            y, x = divmod(seeds[image, k], width)
            centres[k, X], centres[k, Y] = x, y
            for c in range(len(static_channels)):
                centres[k, FEATURES + c] = features[c, y, x]
        max_colour_distances, window_scales = (
            np.ones(region_count, float32),
            np.full(region_count, 1.5 if update_rule == SURFACE else 1.0),
        )

        for iteration in range(ITERATION_COUNT):
            if iteration:
                _update_centres(
                    features,
                    static_channels,
                    weights[image],
                    image_labels,
                    update_rule,
                    centres,
                    max_colour_distances,
                    window_scales,
                )
            for y in range(height):
                for x in range(width):
                    min_distances[y, x] = np.inf if mask[y, x] else -np.inf
            for k in range(region_count):
                radii = window_scales[k] * radius_y, window_scales[k] * radius_x
                factors = float32(1) / max_colour_distances[k], space_weight
                _assign_pixels(
                    features,
                    static_channels,
                    centres[k],
                    np.int32(k),
                    radii,
                    factors,
                    min_distances,
                    image_labels,
                )


@kernel
def _assign_pixels(
    features: np.ndarray,
    static_channels: StaticInt,
    centre: np.ndarray,
    region: np.int32,
    radii: tuple,
    factors: tuple,
    min_distances: np.ndarray,
    labels: np.ndarray,
) -> None:
    """Assign to `region` the pixels within `radii` (y, x) for which `centre` is the nearest yet."""
    centre_x, centre_y, (height, width) = centre[X], centre[Y], labels.shape
    left, right = max(int(centre_x - radii[1] + 0.5), 0), min(int(centre_x + radii[1] + 1.5), width)
    for y in range(
        max(int(centre_y - radii[0] + 0.5), 0), min(int(centre_y + radii[0] + 1.5), height)
    ):
        dy_squared = (float32(y) - centre_y) * (float32(y) - centre_y)
        for x in range(uintp(left), uintp(right)):
            dx, colour_distance = float32(np.int32(x)) - centre_x, float32(0)
            for c in range(len(static_channels)):
                difference = features[c, uintp(y), x] - centre[FEATURES + c]
                colour_distance += difference * difference
            distance, min_distance = (
                colour_distance * factors[0] + (dx * dx + dy_squared) * factors[1],
                min_distances[uintp(y), x],
            )
            current_region = labels[uintp(y), x]
            min_distances[uintp(y), x], labels[uintp(y), x] = (
                min(distance, min_distance),
                region if distance < min_distance else current_region,
            )


@kernel
def _update_centres(
    features: np.ndarray,
    static_channels: StaticInt,
    weights: np.ndarray,
    labels: np.ndarray,
    update_rule: int,
    centres: np.ndarray,
    max_colour_distances: np.ndarray,
    window_scales: np.ndarray,
) -> None:
    sums = np.zeros(centres.shape)
    for y in range(uintp(labels.shape[0])):
        for x in range(uintp(labels.shape[1])):
            if labels[y, x] < 0:
                continue
            k, weight = (
                uintp(labels[y, x]),
                weights[y, x] if update_rule >= WEIGHTED else float32(1),
            )
            position_weight = weight if update_rule == SURFACE else float32(1)
            sums[k, PIXEL_COUNT] += 1
            sums[k, WEIGHT] += weight
            sums[k, X] += position_weight * x
            sums[k, Y] += position_weight * y
            for c in range(len(static_channels)):
                sums[k, FEATURES + c] += weight * features[c, y, x]
            if update_rule == ADAPTIVE:
                colour_distance = float32(0)
                for c in range(len(static_channels)):
                    colour_distance += (features[c, y, x] - centres[k, FEATURES + c]) ** 2
                max_colour_distances[k] = max(max_colour_distances[k], colour_distance)
    mean_weight = sums[:, WEIGHT].sum() / sums[:, PIXEL_COUNT].sum()
    for r in range(len(centres)):
        if sums[r, PIXEL_COUNT]:
            for i in range(X, centres.shape[1]):
                is_weighted = i >= FEATURES or update_rule == SURFACE
                centres[r, i] = sums[r, i] / sums[r, WEIGHT if is_weighted else PIXEL_COUNT]
            if update_rule == SURFACE:
                window_scales[r] = min(
                    max(np.sqrt(mean_weight * sums[r, PIXEL_COUNT] / sums[r, WEIGHT]), 0.5), 2
                )
