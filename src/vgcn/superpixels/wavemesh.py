"""WaveMesh (Vasudevan et al., 2023): a quadtree that splits where Haar wavelet details are large.

The image is treated as zero-padded to a square whose side is a power of two.
"""

import numpy as np

from vgcn._jit import kernel
from vgcn.io.quantization import get_uint16_gain
from vgcn.superpixels.connectivity import label_components
from vgcn.superpixels.downsample import get_downsampled_shape
from vgcn.superpixels.request import SegmentationRequest

MAX_THRESHOLD_ITERATIONS = 10
THRESHOLD_TOLERANCE = 1e-3  # Relative change at convergence.
# A cell is slightly stronger than its children, so a leaf limit removes the finest splits first.
PARENT_STRENGTH_FACTOR = 1 + 1e-12


def segment_wavemesh(request: SegmentationRequest) -> np.ndarray:
    """Segment one image, raising the threshold to keep at most `request.region_count` cells."""
    (image,) = request.apply_mask(request.pixels)
    levels = range((max(request.shape) - 1).bit_length() + 1)  # From the pixels to one cell.
    level_shapes = np.array([get_downsampled_shape(request.shape, level) for level in levels])
    level_offsets = np.append(0, level_shapes.prod(axis=1).cumsum())
    strengths = np.zeros(level_offsets[-1])
    for channel in np.moveaxis(image, 2, 0):
        _update_strengths(
            np.ascontiguousarray(channel * float(get_uint16_gain(image))),
            level_shapes,
            level_offsets,
            strengths,
        )
    labels = _split_quadtree(strengths, level_shapes, level_offsets, request.region_count)
    return label_components(np.where(request.valid_mask, labels, np.int32(-1)))[0][None]


@kernel
def _update_strengths(
    image: np.ndarray, level_shapes: np.ndarray, level_offsets: np.ndarray, strengths: np.ndarray
) -> None:
    """Raise each cell's strength to its largest detail coefficient / the channel's threshold."""
    details, padded_area = np.zeros((len(strengths), 3)), 4.0 ** (len(level_shapes) - 1)
    variance = (image**2).sum() / padded_area - (image.sum() / padded_area) ** 2
    for level in range(1, len(level_shapes)):
        height, width = level_shapes[level]
        padded, approximation = np.zeros((2 * height, 2 * width)), np.empty((height, width))
        for y in range(image.shape[0]):
            for x in range(image.shape[1]):
                padded[y, x] = image[y, x]
        for y in range(height):
            for x in range(width):
                a, b = padded[2 * y, 2 * x], padded[2 * y, 2 * x + 1]
                c, d = padded[2 * y + 1, 2 * x], padded[2 * y + 1, 2 * x + 1]
                cell_details, approximation[y, x] = (
                    details[level_offsets[level] + y * width + x],
                    (a + b + c + d) / 2,
                )
                cell_details[0], cell_details[1], cell_details[2] = (
                    abs(a - b + c - d) / 2,
                    abs(a + b - c - d) / 2,
                    abs(a - b - c + d) / 2,
                )
        image = approximation

    threshold = np.sqrt(2 * max(variance, 0) * np.log(padded_area))
    for _ in range(MAX_THRESHOLD_ITERATIONS):  # Estimate the noise from the discarded details.
        discarded_energy = 0.0
        for detail in details[level_offsets[1] :].ravel():
            discarded_energy += detail * detail * (detail < threshold)
        previous_threshold, threshold = (
            threshold,
            np.sqrt(2 * discarded_energy / padded_area * np.log(padded_area)),
        )
        if abs(threshold - previous_threshold) <= THRESHOLD_TOLERANCE * previous_threshold:
            break
    for i in range(level_offsets[1], len(strengths)):
        max_detail = max(details[i, 0], details[i, 1], details[i, 2])
        strengths[i] = max(strengths[i], max_detail / max(threshold, 1e-9))


@kernel
def _split_quadtree(
    strengths: np.ndarray, level_shapes: np.ndarray, level_offsets: np.ndarray, max_leaves: int
) -> np.ndarray:
    """Label each pixel with the index of its leaf among the cells of all levels."""
    parents, added_leaves = np.empty(len(strengths), np.int64), np.full(len(strengths), -1)
    for level in range(len(level_shapes) - 1):
        for i in range(level_offsets[level], level_offsets[level + 1]):
            y, x = divmod(i - level_offsets[level], level_shapes[level, 1])
            parents[i] = parent = (
                level_offsets[level + 1] + y // 2 * level_shapes[level + 1, 1] + x // 2
            )
            strengths[parent] = max(strengths[parent], PARENT_STRENGTH_FACTOR * strengths[i])
            added_leaves[parent] += 1
    split_cells, leaf_count, cutoff = np.flatnonzero(strengths >= 1), 1, 0.0
    if 1 + added_leaves[split_cells].sum() > max_leaves:
        for i in split_cells[np.argsort(-strengths[split_cells])]:
            leaf_count, cutoff = leaf_count + added_leaves[i], strengths[i]
            if leaf_count > max_leaves:
                break
    leaf_indices = np.arange(len(strengths), dtype=np.int32)
    for i in range(len(strengths) - 2, -1, -1):
        if strengths[parents[i]] < 1 or strengths[parents[i]] <= cutoff:
            leaf_indices[i] = leaf_indices[parents[i]]
    return leaf_indices[: level_offsets[1]].reshape(level_shapes[0, 0], level_shapes[0, 1])
