"""TurboPixels (Levinshtein et al., TPAMI 2009): expanding fronts that slow down at edges.

The paper evolves a level set. Here the same speed function drives fast marching, so a front never
retreats. Fronts carry labels, which prevents merging without the paper's skeleton. Their speed is
always positive, so no unassigned pixels remain for the paper's thinning step.
"""

import heapq

import numpy as np

from vgcn._jit import inline, kernel
from vgcn.io.quantization import UINT16_MAX, get_uint16_gain
from vgcn.superpixels.request import SegmentationRequest

SMOOTHING_STEPS = 10
SMOOTHING_RATE = 0.1
CURVATURE_WEIGHT = 0.3
CURVATURE_START_TIME = 9.5  # Speed equals affinity until then: the paper's first 19 steps.
MIN_SPEED = 1e-3
STRAIGHT_FRONT_PIXELS = (
    10  # The region's pixels in a 5x5 window centred just ahead of a straight front.
)
CURVATURE_PER_PIXEL = 0.1  # The approximate curvature for each pixel fewer than that.


def segment_turbopixels(request: SegmentationRequest) -> np.ndarray:
    from scipy import ndimage

    pixels, spacing = request.apply_mask(request.pixels), request.spacing
    intensities = (
        pixels.sum(axis=3, dtype=np.int64)
        * get_uint16_gain(pixels)
        / (UINT16_MAX * pixels.shape[3])
    )
    gradients = 255 * _compute_smoothed_gradients(intensities.astype(np.float32))
    # The paper's Gaussian has a peak of 1, and is applied to every second pixel.
    sigma = max(1, int(spacing / 2.5))
    blurred = ndimage.gaussian_filter(gradients, 2 * sigma, axes=(1, 2))
    affinity = np.exp(-12.7 * gradients / (10 + np.sqrt(2 * np.pi, dtype="f4") * sigma * blurred))

    labels = np.full(affinity.shape, -1, np.int32)
    for image, image_labels in zip(affinity, labels, strict=True):
        _run_fast_marching(
            image,
            request.valid_mask,
            request.seeds,
            int(spacing / 4) if request.can_move_seeds else 0,
            image_labels,
        )
    return labels


@inline
def _compute_derivatives(image: np.ndarray, y: int, x: int) -> tuple:
    """Return the finite differences (dx, dy, dxx, dyy, dxy) at (`y`, `x`)."""
    up, down = max(y - 1, 0), min(y + 1, image.shape[0] - 1)
    left, right = max(x - 1, 0), min(x + 1, image.shape[1] - 1)
    return (
        (image[y, right] - image[y, left]) / 2,
        (image[down, x] - image[up, x]) / 2,
        image[y, right] + image[y, left] - 2 * image[y, x],
        image[down, x] + image[up, x] - 2 * image[y, x],
        (image[down, right] + image[up, left] - image[down, left] - image[up, right]) / 4,
    )


@kernel
def _compute_smoothed_gradients(stack: np.ndarray) -> np.ndarray:
    """Return the gradient magnitude after curvature flow, which smooths only along edges."""
    out = np.empty_like(stack)
    for i in range(len(stack)):
        image, smoothed = stack[i].copy(), np.empty_like(stack[i])
        for step in range(SMOOTHING_STEPS + 1):
            for y in range(image.shape[0]):
                for x in range(image.shape[1]):
                    dx, dy, dxx, dyy, dxy = _compute_derivatives(image, y, x)
                    if step == SMOOTHING_STEPS:
                        out[i, y, x] = np.sqrt(dx * dx + dy * dy)
                    flow = (dxx * dy * dy - 2 * dx * dy * dxy + dyy * dx * dx) / (
                        dx * dx + dy * dy + 1e-12
                    )
                    smoothed[y, x] = image[y, x] + SMOOTHING_RATE * flow
            image, smoothed = smoothed, image
    return out


@inline
def _compute_front_speed(
    affinity: np.ndarray, labels: np.ndarray, region: int, y: int, x: int
) -> float:
    region_pixels = outward_x = outward_y = 0
    for v in range(max(y - 2, 0), min(y + 3, labels.shape[0])):
        for u in range(max(x - 2, 0), min(x + 3, labels.shape[1])):
            is_in_region = labels[v, u] == region
            region_pixels, outward_x, outward_y = (
                region_pixels + is_in_region,
                outward_x + is_in_region * (x - u),
                outward_y + is_in_region * (y - v),
            )
    dx, dy, _, _, _ = _compute_derivatives(affinity, y, x)
    outward_gradient = (dx * outward_x + dy * outward_y) / (np.hypot(outward_x, outward_y) + 1e-9)
    curvature = min(max(CURVATURE_PER_PIXEL * (STRAIGHT_FRONT_PIXELS - region_pixels), -1.0), 1.0)
    return min(
        affinity[y, x] * (1 - CURVATURE_WEIGHT * curvature) - max(outward_gradient, 0.0), 1.0
    )


@inline
def _find_min_arrival_time(
    arrival_times: np.ndarray, labels: np.ndarray, region: int, positions: tuple
) -> float:
    time = np.inf
    for y, x in positions:
        if 0 <= y < labels.shape[0] and 0 <= x < labels.shape[1] and labels[y, x] == region:
            time = min(time, arrival_times[y, x])
    return time


@kernel
def _run_fast_marching(
    affinity: np.ndarray,
    mask: np.ndarray,
    seeds: np.ndarray,
    seed_search_radius: int,
    labels: np.ndarray,
) -> None:
    height, width = labels.shape
    arrival_times, front = np.full((height, width), np.inf), [(0.0, 0, 0) for _ in range(0)]
    for seed in seeds:
        arrival_times[seed // width, seed % width] = 0
    for region in range(len(seeds)):  # Move each seed to a nearby pixel of maximum affinity.
        y, x = top, left = divmod(seeds[region], width)
        for v in range(max(top - seed_search_radius, 0), min(top + seed_search_radius + 1, height)):
            for u in range(
                max(left - seed_search_radius, 0), min(left + seed_search_radius + 1, width)
            ):
                if affinity[v, u] > affinity[y, x] and arrival_times[v, u]:
                    y, x = v, u
        arrival_times[top, left], arrival_times[y, x] = np.inf, 0
        heapq.heappush(front, (0.0, y * width + x, region))

    while front:
        current_time, p, region = heapq.heappop(front)
        y, x = divmod(p, width)
        if labels[y, x] >= 0:
            continue
        labels[y, x] = region
        for v, u in ((y, x - 1), (y, x + 1), (y - 1, x), (y + 1, x)):
            if not (0 <= v < height and 0 <= u < width and mask[v, u]) or labels[v, u] >= 0:
                continue
            speed = (
                affinity[v, u]
                if current_time < CURVATURE_START_TIME
                else _compute_front_speed(affinity, labels, region, v, u)
            )
            time_step = 1 / max(speed, MIN_SPEED)
            time_x = _find_min_arrival_time(arrival_times, labels, region, ((v, u - 1), (v, u + 1)))
            time_y = _find_min_arrival_time(arrival_times, labels, region, ((v - 1, u), (v + 1, u)))
            # The upwind solution of |grad time| = 1 / speed.
            time = min(time_x, time_y) + time_step
            if abs(time_x - time_y) < time_step:
                time = (
                    time_x + time_y + np.sqrt(2 * time_step * time_step - (time_x - time_y) ** 2)
                ) / 2
            if time < arrival_times[v, u]:
                arrival_times[v, u] = time
                heapq.heappush(front, (time, v * width + u, region))
