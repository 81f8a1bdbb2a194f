"""Node features from the sums over each region, and edge features from node features."""

import numpy as np
from numpy import uintp

from vgcn._jit import StaticInt, as_channel_count, as_static_int, inline, kernel
from vgcn.features.blocks import SHAPE, TEXTURE, FeatureLayout
from vgcn.features.sums import CHANNEL_SUM_COUNT, MOMENT_COUNT, SQUARE
from vgcn.io.quantization import UINT16_MAX

SHAPE_WIDTH = len(SHAPE.columns)
TEXTURE_WIDTH = len(TEXTURE.columns)  # Columns per channel.


def compute_node_features(
    sums: np.ndarray, shape: tuple[int, ...], layout: FeatureLayout, left: int, mean_area: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 arrays `x` and `pos` from the result of `compute_pixel_sums`.

    Args:
        shape: The height and width of the whole image.
        left: The image column at which the summed pixels start.
        mean_area: The unit of the shape features. With 0, it is each graph's mean region area.
    """
    node_count = sums.shape[0] * sums.shape[1]
    x, pos = (
        np.empty((node_count, len(layout.names)), np.float32),
        np.empty((node_count, 2), np.float32),
    )
    _compute_node_features(
        sums,
        as_channel_count(layout.channels),
        as_static_int(layout.has_texture),
        *shape,
        left,
        float(mean_area),
        x,
        pos,
    )
    return x, pos


@kernel
def _compute_node_features(
    sums: np.ndarray,
    static_channels: StaticInt,
    rich: StaticInt,
    height: int,
    width: int,
    left: int,
    fixed_mean_area: float,
    x: np.ndarray,
    pos: np.ndarray,
) -> None:
    (image_count, region_count, _), channels = sums.shape, len(static_channels)
    for image in range(image_count):
        mean_area = fixed_mean_area or sums[image, :, 0].sum() / region_count
        for region in range(region_count):
            node, region_sums = uintp(image * region_count + region), sums[image, region]
            area = region_sums[0]
            mean_x, mean_y = region_sums[1] / area + left, region_sums[2] / area
            pos[node, 0], pos[node, 1] = mean_x + 0.5, mean_y + 0.5
            x[node, channels], x[node, channels + 1] = (
                (mean_x + 0.5) / width,
                (mean_y + 0.5) / height,
            )
            for c in range(channels):
                x[node, c] = region_sums[MOMENT_COUNT + c] / (area * UINT16_MAX)
            if len(rich):
                _compute_shape_and_texture(
                    region_sums, channels, mean_area, x[node, channels + 2 :]
                )


@inline
def _compute_shape_and_texture(
    region_sums: np.ndarray, channels: int, mean_area: float, out: np.ndarray
) -> None:
    """Write one region's `SHAPE` and `TEXTURE` columns to `out`."""
    inverse_area = 1 / region_sums[0]
    mean_x, mean_y = region_sums[1] * inverse_area, region_sums[2] * inverse_area
    out[0] = np.sqrt(region_sums[0] / mean_area)
    # A pixel is a unit square, which adds a variance of 1/12.
    out[1] = np.sqrt((region_sums[3] * inverse_area - mean_x * mean_x + 1 / 12) / mean_area)
    out[2] = np.sqrt((region_sums[4] * inverse_area - mean_y * mean_y + 1 / 12) / mean_area)
    out[3] = (region_sums[5] * inverse_area - mean_x * mean_y) / mean_area
    step = (len(region_sums) - MOMENT_COUNT) // CHANNEL_SUM_COUNT  # From one kind to the next.
    for c in range(channels):
        sum_offset, column = MOMENT_COUNT + c, SHAPE_WIDTH + c * TEXTURE_WIDTH
        for i in range(TEXTURE_WIDTH):
            out[column + i] = region_sums[uintp(sum_offset + (1 + i) * step)] * (
                inverse_area / (2 * UINT16_MAX)
            )
        mean, mean_square = (
            region_sums[sum_offset] * inverse_area,
            region_sums[sum_offset + SQUARE * step] * inverse_area,
        )
        out[column + 2] = np.sqrt(max(mean_square - mean * mean, 0)) / UINT16_MAX
        for i in range(column + 2, column + TEXTURE_WIDTH):
            out[i] = np.sqrt(out[i])


@kernel
def compute_pair_features(
    x: np.ndarray, channels: int, pairs: np.ndarray, lengths: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return each pair's boundary length and Euclidean mean colour distance, in float32.

    The graphs have equally many nodes, and their pairs start at `offsets`.
    """
    attributes = np.empty((len(pairs), 2), np.float32)
    for image in range(len(offsets) - 1):
        first_node = image * len(x) // (len(offsets) - 1)
        for e in range(uintp(offsets[image]), uintp(offsets[image + 1])):
            a, b = uintp(first_node + pairs[e, 0]), uintp(first_node + pairs[e, 1])
            squared_distance = np.float32(0)
            for c in range(channels):
                squared_distance += (x[a, c] - x[b, c]) ** 2
            attributes[e, 0], attributes[e, 1] = lengths[e], np.sqrt(squared_distance)
    return attributes
