"""Quantize values of any dtype to the uint8 or uint16 pixels that the kernels accept.

An 8-bit value v represents the 16-bit value 257 * v, and all later stages compute in 16 bits. An
image therefore gives the same graph as uint8, uint16 or float.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from vgcn._jit import kernel
from vgcn.io.pixels import UINT8
from vgcn.settings.inputs import ValueRange

UINT16_MAX = 65535
BLOCK_PIXELS = 256  # The length of the kernels' vectorized inner loops.
_DTYPE_RANGES = {UINT8: (0, 255), np.dtype(np.uint16): (0, UINT16_MAX)}


class Scaling(NamedTuple):
    """The mapping from the values of an NxHxWxC batch to quantized pixels.

    The array ranges are 2xNxC: the values that map to 0 and `UINT16_MAX`, per image and channel.
    N and C can be 1.

    Attributes:
        value_range: The values that map to 0 and 1 in the features.
        segmentation_range: The range for computing superpixels, which clips outliers. If it is
            None, both array ranges equal `value_range`.
        feature_range: The range for computing features, which includes the outliers. Features are
            then rescaled to `value_range`. If it is None, it equals `segmentation_range`.
    """

    value_range: ValueRange
    segmentation_range: np.ndarray | None = None
    feature_range: np.ndarray | None = None

    def quantize_for_segmentation(self, batch: np.ndarray) -> np.ndarray:
        if self.segmentation_range is not None:
            return _quantize_batch(batch, self.segmentation_range)
        if self.value_range == _DTYPE_RANGES.get(batch.dtype):
            return as_read_only(batch)
        return _quantize_batch(batch, _as_range_array(self.value_range))

    def quantize_for_features(self, batch: np.ndarray, quantized: np.ndarray) -> np.ndarray:
        """Quantize to `feature_range`, or reuse ``quantized`` from `quantize_for_segmentation`."""
        return (
            quantized if self.feature_range is None else _quantize_batch(batch, self.feature_range)
        )

    def compute_gains_and_offsets(
        self, image_count: int, channels: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the NxC gains and offsets that map feature pixels in 0..1 to normalized values."""
        bounds = self.segmentation_range if self.feature_range is None else self.feature_range
        assert bounds is not None
        low, high = np.broadcast_to(self.normalize_values(bounds), (2, image_count, channels))
        return high - low, low

    def compute_peaks(self, extents: np.ndarray | None) -> np.ndarray | None:
        """Return the normalized maximum of each image, from `PixelStats.extents`."""
        return None if extents is None else self.normalize_values(extents[1].max(axis=1))

    def normalize_values(self, values: np.ndarray) -> np.ndarray:
        """Map ``values`` linearly, so that `value_range` becomes 0..1."""
        return (values - self.value_range[0]) / (self.value_range[1] - self.value_range[0])


def as_read_only(pixels: np.ndarray) -> np.ndarray:
    """Return a contiguous read-only view. Numba would compile again for a writeable array."""
    return _freeze_array(np.ascontiguousarray(pixels).view())


def _freeze_array(array: Any) -> np.ndarray:
    array.setflags(False)  # Twice as fast as `write=False`, which NumPy's type stubs require.
    return array


def get_uint16_gain(pixels: np.ndarray) -> int:
    """Return the factor that scales uint8 or uint16 ``pixels`` to 16 bits."""
    return 257 if pixels.itemsize == 1 else 1


def flatten_images(batch: np.ndarray) -> np.ndarray:
    """Return one read-only row per image. float16 and long double, which Numba lacks, convert."""
    dtype = np.float64 if batch.dtype.char in "eg" else None
    return _freeze_array(np.ascontiguousarray(batch, dtype).reshape(len(batch), -1))


@lru_cache(maxsize=16)
def _as_range_array(value_range: ValueRange) -> np.ndarray:
    return np.array(value_range, np.float64).reshape(2, 1, 1)


def _quantize_batch(batch: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    pixels = np.empty(batch.shape, np.uint16)
    _quantize_rows(flatten_images(batch), bounds, pixels)
    return _freeze_array(pixels)


@kernel
def _quantize_rows(images: np.ndarray, bounds: np.ndarray, pixels: np.ndarray) -> None:
    """Fill ``pixels``. Each offset in a block has its own bounds, so that the loop vectorizes."""
    block_size = min(BLOCK_PIXELS * bounds.shape[2], images.shape[1])
    rows = pixels.reshape(images.shape)
    lows, factors = np.empty(block_size), np.empty(block_size)
    for n in range(len(images)):
        if n < bounds.shape[1]:
            for c in range(bounds.shape[2]):
                factor = UINT16_MAX / (bounds[1, n, c] - bounds[0, n, c])
                for i in range(c, block_size, bounds.shape[2]):
                    lows[i], factors[i] = bounds[0, n, c], factor
        for start in range(0, images.shape[1], block_size):
            block, out = images[n, start : start + block_size], rows[n, start : start + block_size]
            for i in range(len(block)):
                value = (np.float64(block[i]) - lows[i]) * factors[i] + 0.5
                out[i] = np.int32(min(value, UINT16_MAX)) if value > 0 else 0  # NaN becomes 0.
