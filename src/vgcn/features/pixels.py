"""Features of single pixels relative to their regions, from which object outlines are refined."""

import numpy as np

from vgcn._jit import kernel
from vgcn.io.quantization import UINT16_MAX

POSITION_FEATURE_COUNT = 3  # A constant, and the offset in x and y.
MAX_COLOUR_FEATURE_COUNT = 4  # More channels are averaged in this many groups.
COLOUR_GAIN = 16  # Brings the contrast at a typical outline to about 1.


def count_pixel_features(channel_count: int) -> int:
    return POSITION_FEATURE_COUNT + min(channel_count, MAX_COLOUR_FEATURE_COUNT)


def compute_pixel_features(
    pixels: np.ndarray,
    indices: np.ndarray,
    nodes: np.ndarray,
    x: np.ndarray,
    pos: np.ndarray,
    region_side: float,
) -> np.ndarray:
    """Return float32 rows of 1, a pixel's offset in its region, and its contrast to the region.

    Args:
        pixels: NxHxWxC uint16.
        indices: Flat indices into the first three axes of ``pixels``.
        nodes: The row of ``x`` and ``pos`` for each index.
        x: Node features, which start with the mean of each channel.
    """
    features = np.zeros((len(indices), count_pixel_features(pixels.shape[3])), np.float32)
    _fill_features(pixels, indices, nodes, x, pos, np.float32(2 / region_side), features)
    return features


@kernel
def _fill_features(
    pixels: np.ndarray,
    indices: np.ndarray,
    nodes: np.ndarray,
    means: np.ndarray,
    pos: np.ndarray,
    offset_gain: np.float32,
    features: np.ndarray,
) -> None:
    _, height, width, channel_count = pixels.shape
    group_count = features.shape[1] - POSITION_FEATURE_COUNT
    gain = np.float32(COLOUR_GAIN * group_count / channel_count)
    groups = POSITION_FEATURE_COUNT + np.arange(channel_count) * group_count // channel_count
    for row in range(len(indices)):
        line, x = divmod(indices[row], width)
        n, y = divmod(line, height)
        node = nodes[row]
        features[row, 0] = 1
        features[row, 1] = (x + np.float32(0.5) - pos[node, 0]) * offset_gain
        features[row, 2] = (y + np.float32(0.5) - pos[node, 1]) * offset_gain
        above, below = max(y - 1, 0), min(y + 1, height - 1)
        left, right = max(x - 1, 0), min(x + 1, width - 1)
        for c in range(channel_count):  # A cross-shaped mean suppresses noise.
            total = 2 * np.float32(pixels[n, y, x, c]) + pixels[n, above, x, c]
            total += pixels[n, below, x, c] + pixels[n, y, left, c] + pixels[n, y, right, c]
            value = np.float32(total) * np.float32(1 / (6 * UINT16_MAX))
            features[row, groups[c]] += gain * (value - means[node, c])
