"""Local masks: values on a disc of pixels around each region's centroid.

The discs of adjacent regions overlap, so each pixel is predicted by several regions.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from vgcn._jit import kernel
from vgcn.io.quantization import UINT16_MAX

RELATIVE_SIGMA = 0.58  # Of the Gaussian weights of a disc's pixels, over its radius.
CONTRAST_GAIN = 8  # Brings the contrast at a typical outline to about 1.
PRIOR_WEIGHT = 1e-6  # Of a region's own probability, which decides the pixels outside all discs.


class Disc(NamedTuple):
    offsets: np.ndarray  # Kx2 int64: the (y, x) of each pixel, from the pixel of the centroid.
    weights: np.ndarray  # K float32, which sum to 1.


@cache
def make_disc(radius: float) -> Disc:
    extent = math.floor(radius)
    offsets = np.mgrid[-extent : extent + 1, -extent : extent + 1].reshape(2, -1).T
    squares = np.square(offsets).sum(axis=1)
    is_inside = squares <= radius**2
    weights = np.exp(-squares[is_inside] / (2 * (RELATIVE_SIGMA * radius) ** 2))
    return Disc(offsets[is_inside].copy(), (weights / weights.sum()).astype(np.float32))


@kernel
def compute_contrasts(
    pixels: np.ndarray, channel_weights: np.ndarray, pos: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return nodes x K: the brightness of each pixel of a disc, less the disc's mean.

    The brightness is the product of HxWxC uint16 ``pixels`` with C float32 ``channel_weights``.
    """
    height, width, channel_count = pixels.shape
    margin, gain = offsets.max(), np.float32(CONTRAST_GAIN / UINT16_MAX)
    padded = np.empty((height + 2 * margin, width + 2 * margin), np.float32)
    for y in range(len(padded)):
        row = pixels[min(max(y - margin, 0), height - 1)]
        for x in range(width):
            total = np.float32(0)
            for c in range(channel_count):
                total += channel_weights[c] * np.float32(row[x, c])
            padded[y, margin + x] = gain * total
        for x in range(margin):
            padded[y, x], padded[y, -1 - x] = padded[y, margin], padded[y, -1 - margin]
    values, stride = padded.ravel(), padded.shape[1]
    steps = (offsets[:, 0] + margin) * stride + offsets[:, 1] + margin
    contrasts = np.empty((len(pos), len(offsets)), np.float32)
    for node in range(len(pos)):
        centre, total = int(pos[node, 1]) * stride + int(pos[node, 0]), np.float32(0)
        for k in range(len(steps)):
            contrasts[node, k] = values[np.uintp(centre + steps[k])]
            total += contrasts[node, k]
        mean = total / np.float32(len(steps))
        for k in range(len(steps)):
            contrasts[node, k] -= mean
    return contrasts


@kernel
def blend_masks(
    masks: np.ndarray,
    pos: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    regions: np.ndarray,
    priors: np.ndarray,
) -> np.ndarray:
    """Return the HxW weighted mean of ``masks``, which has a row for each row of ``pos``.

    ``priors`` has a probability for each of ``regions``. The pixels of those with 0 get 0.
    """
    height, width = regions.shape
    sums = np.zeros((height, width, 2), np.float32)
    for node in range(len(pos)):
        for k in range(len(offsets)):
            y = np.uintp(int(pos[node, 1]) + offsets[k, 0])
            x = np.uintp(int(pos[node, 0]) + offsets[k, 1])
            if y < np.uintp(height) and x < np.uintp(width):
                sums[y, x, 0] += weights[k] * masks[node, k]
                sums[y, x, 1] += weights[k]
    means, prior_weight = np.zeros((height, width), np.float32), np.float32(PRIOR_WEIGHT)
    for row in range(height):
        for column in range(width):
            region = regions[row, column]
            if region >= 0 and priors[region] > 0:
                total = sums[row, column, 0] + prior_weight * priors[region]
                means[row, column] = total / (sums[row, column, 1] + prior_weight)
    return means


@kernel
def reassign_pixels(
    regions: np.ndarray,
    node_objects: np.ndarray,
    nodes: np.ndarray,
    votes: np.ndarray,
    pos: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Give each pixel of ``regions`` that is not -1 to a node of the object with the most votes.

    ``votes`` has a row for the disc of each of ``nodes``. This is Boyer and Moore's majority vote
    with weights, which is exact for two objects.
    """
    height, width = regions.shape
    margins = np.zeros((height, width), np.float32)
    for row, node in enumerate(nodes):
        for k in range(len(offsets)):
            y = np.uintp(int(pos[node, 1]) + offsets[k, 0])
            x = np.uintp(int(pos[node, 0]) + offsets[k, 1])
            if y < np.uintp(height) and x < np.uintp(width) and regions[y, x] >= 0:
                is_same = node_objects[regions[y, x]] == node_objects[node]
                margins[y, x] += votes[row, k] if is_same else -votes[row, k]
                if margins[y, x] < 0:
                    regions[y, x], margins[y, x] = node, -margins[y, x]
