"""Choosing how often to halve an image before regions grow, and downsampling seeds and masks.

A block is the square of `2**halvings` pixels a side that becomes one downsampled pixel.
"""

import numpy as np

from vgcn.io.quantization import UINT16_MAX
from vgcn.superpixels.downsample import MAX_HALVINGS, downsample_image, get_downsampled_shape

MIN_LARGE_REGION_PIXELS = 128
MIN_BLOCKS_PER_LARGE_REGION = 16  # With fewer blocks, boundaries fit the image less accurately.
# By algorithm version: the pixels per small region that allow one halving and two halvings. Small
# regions need fewer blocks, because refinement has to move their boundaries less far.
MIN_SMALL_REGION_PIXELS = {5: (16, 64), 6: (16, 35)}
MIN_BLOCK_COUNT = 2**12  # Growing regions on fewer blocks saves little time.
MIN_BLOCK_COUNT_FOR_SMALL_REGIONS = {5: MIN_BLOCK_COUNT, 6: 3000}  # 3000 halves 224x224 twice.
DEFAULT_MAX_HALVINGS = 4  # More save little, unless over `MAX_BLOCK_COUNT` blocks would remain.
MAX_BLOCK_COUNT = 2**22
MIN_FULL_BLOCK_FRACTION = 0.75  # The fraction of a mask that must lie in fully covered blocks.


def choose_halvings(area: int, region_count: int, version: int) -> int:
    """Return how often to halve an image of `area` pixels under algorithm `version`."""
    if area < MIN_LARGE_REGION_PIXELS * region_count:
        version = min(version, max(MIN_SMALL_REGION_PIXELS))  # Later versions keep the last rule.
        return sum(
            area >= min_pixels * region_count
            and area >= MIN_BLOCK_COUNT_FOR_SMALL_REGIONS[version] * 4**halvings
            for halvings, min_pixels in enumerate(MIN_SMALL_REGION_PIXELS.get(version, ()), 1)
        )
    min_blocks = max(region_count * MIN_BLOCKS_PER_LARGE_REGION, MIN_BLOCK_COUNT)
    max_useful = max(DEFAULT_MAX_HALVINGS, _compute_floor_log4(4 * area / MAX_BLOCK_COUNT))
    return min(_compute_floor_log4(area / min_blocks), max_useful, MAX_HALVINGS)


def _compute_floor_log4(ratio: float) -> int:
    return (max(int(ratio), 1).bit_length() - 1) // 2


def choose_smoothness(area: int, region_count: int, version: int) -> float:
    """Return refinement's weight for short boundaries, lower for small regions to keep detail."""
    return 0.01 if version >= 6 and area < MIN_LARGE_REGION_PIXELS * region_count else 0.1


def downsample_seeds(
    seeds: np.ndarray, shape: tuple[int, ...], halvings: int
) -> tuple[int, np.ndarray]:
    """Lower `halvings` until no two `seeds` are in one block. Return it and the block indices."""
    y, x = divmod(seeds, shape[1])
    while True:
        blocks = (y >> halvings) * get_downsampled_shape(shape, halvings)[1] + (x >> halvings)
        if not halvings or len(np.unique(blocks)) == len(blocks):
            return halvings, blocks
        halvings -= 1


def downsample_mask(
    mask: np.ndarray, region_count: int, max_halvings: int
) -> tuple[int, np.ndarray, np.ndarray | None]:
    """Find the most halvings, up to `max_halvings`, at which full blocks can represent `mask`.

    Return the halvings, the mask of the fully covered blocks, and a label map that numbers from 1
    the fragments: the components of `mask` without a full block. It is None for 0 halvings.
    """
    from scipy import ndimage

    components, component_count = ndimage.label(mask)
    min_area = MIN_FULL_BLOCK_FRACTION * np.count_nonzero(mask)
    mask_image = (mask * np.uint8(255))[..., None]
    for halvings in range(max_halvings, 0, -1):
        blocks = downsample_image(mask_image, halvings)[..., 0] == UINT16_MAX
        if np.count_nonzero(blocks) * 4**halvings < min_area:
            continue
        is_fragment = np.ones(component_count + 1, np.int32)
        is_fragment[0] = is_fragment[components[:: 1 << halvings, :: 1 << halvings][blocks]] = 0
        if ndimage.label(blocks)[1] <= region_count - is_fragment.sum() <= np.count_nonzero(blocks):
            return (
                halvings,
                blocks,
                (is_fragment.cumsum(dtype=np.int32) * is_fragment).take(components),
            )
    return 0, mask, None
