"""Statistics of the valid pixels of a batch of images."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from vgcn._jit import kernel
from vgcn.io.errors import PixelError
from vgcn.io.pixels import UINT8
from vgcn.io.quantization import BLOCK_PIXELS, flatten_images
from vgcn.io.source import ImageSource

TARGET_SAMPLE_VALUES = 2**14  # Per image: pixels * channels.
MIN_SAMPLE_PIXELS = 2**10  # Per image.
OUTLIER_FRACTION = 0.001  # Of the pixels at each extreme. They do not affect the value range.
MIN_OUTLIER_COUNT = 8  # Pixels at each extreme of a small image, but at most 1 in 64.
ROUNDING_TOLERANCE_8_BIT = np.float32(1e-3)  # In levels, for a float that encodes an 8-bit value.
NO_VALID_PIXELS_MESSAGE = "has no valid pixels: all are no-data or masked. Exclude the image."


class PixelStats(NamedTuple):
    """Statistics of a batch of N images with C channels."""

    dtype_family: str  # The dtype name, or "float" for all floating-point dtypes.
    extents: np.ndarray | None  # 2xNxC minima and maxima. None for uint8, which needs none.
    sample: Callable[[int], np.ndarray]  # Maps an image index to PxC evenly spaced pixels.
    low: float = 0  # The minimum of the batch.
    high: float = 255  # The maximum of the batch.
    is_8_bit: bool = True  # The values are uint8, or floats equal to uint8 values / 255.

    @classmethod
    def from_batch(cls, batch: np.ndarray, valid: np.ndarray | None) -> PixelStats:
        """Compute the statistics of an NxHxWxC ``batch`` within the HxW mask ``valid``."""
        if valid is not None and not valid.any():
            raise PixelError(NO_VALID_PIXELS_MESSAGE)
        sample = partial(_sample_image, batch, valid)
        if batch.dtype == UINT8:
            return cls("uint8", None, sample)
        extents = np.empty((2, len(batch), batch.shape[3]))
        values = flatten_images(batch if valid is None else batch[:, valid])
        low, high, is_8_bit = _compute_extents(values, extents)
        if not high - low < math.inf:
            _raise_non_finite_error(batch, valid, extents)
        if batch.dtype.kind == "f":
            return cls("float", extents, sample, low, high, is_8_bit)
        return cls(batch.dtype.name, extents, sample, low, high, is_8_bit=False)

    @classmethod
    def from_source(cls, source: ImageSource) -> PixelStats:
        """Compute the statistics of ``source``, with one strip in memory at a time."""
        strip_stats, samples = [], []
        stride = _choose_sample_stride(source.area, *source.shape[1:])
        for rows in source.list_strips():
            pixels, valid = source.read_window(rows)
            if valid is None or valid.any():
                # Replace `sample`, whose reference to the strip would keep it in memory.
                strip_stats.append(
                    cls.from_batch(pixels[None], valid)._replace(sample=lambda _: sample)
                )
                start = -rows.start * source.shape[1] % stride if valid is None else 0
                samples.append(_take_strided_pixels(pixels, valid, start, stride))
                if source.dtype == UINT8:
                    break
        if not strip_stats:
            raise PixelError(NO_VALID_PIXELS_MESSAGE)
        sample: np.ndarray = np.concatenate(samples)
        if strip_stats[0].extents is None:
            return strip_stats[0]
        strip_extents = np.array([stats.extents for stats in strip_stats])
        extents = np.stack([strip_extents[:, 0].min(axis=0), strip_extents[:, 1].max(axis=0)])
        return strip_stats[0]._replace(
            extents=extents,
            low=extents.min(),
            high=extents.max(),
            is_8_bit=all(stats.is_8_bit for stats in strip_stats),
        )


class Quantiles(NamedTuple):
    """Per-channel quantiles of a pixel sample."""

    low: list[float]  # The minimum without outliers.
    p5: list[float]
    median: list[float]
    p95: list[float]
    high: list[float]  # The maximum without outliers.

    @classmethod
    def from_sample(cls, sample: np.ndarray) -> Quantiles:
        """Compute the quantiles of a PxC ``sample``.

        Outliers are included if all other pixels are equal, as with a few bright spots.
        """
        last = len(sample) - 1
        outliers = max(int(OUTLIER_FRACTION * last), min(last // 64, MIN_OUTLIER_COUNT))
        ranks = [0, outliers, last // 20, last // 2, last - last // 20, last - outliers, last]
        minimum, low, p5, median, p95, high, maximum = np.sort(sample.T, axis=1).T[ranks].tolist()
        return (
            cls(minimum, p5, median, p95, maximum)
            if low == high
            else cls(low, p5, median, p95, high)
        )


def _choose_sample_stride(pixel_count: int, width: int, channels: int) -> int:
    """Return a stride that is coprime to ``width``, so that the sample covers every column."""
    stride = pixel_count // max(TARGET_SAMPLE_VALUES // channels, MIN_SAMPLE_PIXELS) + 1
    while math.gcd(stride, width) > 1:
        stride += 1
    return stride


def _sample_image(batch: np.ndarray, valid: np.ndarray | None, index: int) -> np.ndarray:
    _, height, width, channels = batch.shape
    pixel_count = height * width if valid is None else int(np.count_nonzero(valid))
    return _take_strided_pixels(
        batch[index], valid, 0, _choose_sample_stride(pixel_count, width, channels)
    )


def _take_strided_pixels(
    pixels: np.ndarray, valid: np.ndarray | None, start: int, stride: int
) -> np.ndarray:
    height, width, channels = pixels.shape
    if valid is None and stride == 1:
        return pixels.reshape(-1, channels)
    if valid is None and pixels.flags.c_contiguous:
        return pixels.reshape(-1, channels)[start::stride].copy()
    indices = (
        np.arange(start, height * width, stride)
        if valid is None
        else np.flatnonzero(valid)[::stride]
    )
    return pixels[np.divmod(indices, width)]


@kernel
def _compute_extents(images: np.ndarray, extents: np.ndarray) -> tuple[float, float, bool]:
    """Fill 2xNxC ``extents``, and return the minimum, the maximum and `PixelStats.is_8_bit`.

    The maximum is NaN if any value is. Each offset in a block has its own accumulators, so that the
    loops vectorize.
    """
    channels, is_nan_free, is_8_bit = extents.shape[2], True, True
    block_size = min(BLOCK_PIXELS * channels, images.shape[1])
    lows, highs = np.empty(block_size, images.dtype), np.empty(block_size, images.dtype)
    minimum, maximum = np.inf, -np.inf
    for n in range(len(images)):
        for i in range(block_size):
            lows[i] = highs[i] = images[n, i]
        for start in range(0, images.shape[1], block_size):
            block = images[n, start : start + block_size]
            for i in range(len(block)):
                value = block[i]
                is_nan_free &= value == value
                lows[i] = value if value < lows[i] else lows[i]
                highs[i] = value if value > highs[i] else highs[i]
            for i in range(len(block) * is_8_bit):  # Skipped once `is_8_bit` is False.
                scaled = np.float32(block[i]) * np.float32(255)
                is_8_bit &= (
                    (abs(scaled - np.rint(scaled)) < ROUNDING_TOLERANCE_8_BIT)
                    & (scaled >= 0)
                    & (scaled < 255.5)
                )
        for c in range(channels):
            low, high = lows[c], highs[c]
            for i in range(c, block_size, channels):
                low, high = min(low, lows[i]), max(high, highs[i])
            extents[0, n, c], extents[1, n, c] = low, high
            minimum, maximum = min(minimum, extents[0, n, c]), max(maximum, extents[1, n, c])
    return minimum, maximum if is_nan_free else np.nan, is_8_bit


def _raise_non_finite_error(
    batch: np.ndarray, valid: np.ndarray | None, extents: np.ndarray
) -> NoReturn:
    non_finite = ~np.isfinite(batch).all(axis=3) & (True if valid is None else valid)
    if not non_finite.any():
        raise PixelError(
            f"has values from {extents.min():g} to {extents.max():g}, too far apart for float64. "
            "Rescale them."
        )
    index, row, column = np.unravel_index(non_finite.argmax(), non_finite.shape)
    raise PixelError(
        f"has {non_finite[index].sum()} NaN or infinite pixel(s), the first at row {row}, column "
        f"{column}. Replace them, or exclude them with a mask or a masked array."
    )


def is_greyscale(batch: np.ndarray, valid: np.ndarray | None) -> bool:
    """Return whether an NxHxWxC ``batch`` has one channel, or three that are equal where valid."""
    if batch.shape[3] != 3:
        return batch.shape[3] == 1
    row = batch.shape[1] // 2  # Testing one row first rejects most colour images quickly.
    row_pixels = batch[0, row] if valid is None else batch[0, row, valid[row]]
    return _has_equal_channels(row_pixels) and _has_equal_channels(
        batch if valid is None else batch[:, valid]
    )


def _has_equal_channels(pixels: np.ndarray) -> bool:
    return bool(
        (pixels[..., 0] == pixels[..., 1]).all() and (pixels[..., 0] == pixels[..., 2]).all()
    )


def count_channels(source: ImageSource) -> int:
    """Return the channel count of ``source``. Three equal channels count as one."""
    if source.shape[2] != 3:
        return source.shape[2]
    windows = map(source.read_window, source.list_strips())
    return 1 if all(is_greyscale(pixels[None], valid) for pixels, valid in windows) else 3
