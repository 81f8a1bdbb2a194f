"""Infer the value range of a set of images, and whether it needs a contrast stretch."""

from collections import defaultdict
from functools import cache

import numpy as np

from vgcn.io.quantization import UINT16_MAX
from vgcn.io.source import ImageInfo
from vgcn.io.stats import MIN_SAMPLE_PIXELS, ROUNDING_TOLERANCE_8_BIT, PixelStats, Quantiles
from vgcn.settings.inputs import PixelFormat, ValueRange

STANDARD_WHITE_LEVELS = (1, 255, 4095, UINT16_MAX)
MAX_OVERSHOOT = 0.2  # Resizing and sharpening can exceed a white level by this fraction.
MAX_QUANTILE_OVERSHOOT = 0.05  # The limit for the 5th and 95th percentiles, between close ranges.
MIN_UNSTRETCHED_FRACTION = 1 / 3  # Values that span less of their range are stretched.
MAX_TAIL_LENGTH = 0.75  # How far a stretch extends beyond the central 90%, in widths of that.
STRETCH_HEADROOM = 0.15  # Fraction added at the top, so that sparse bright signals are distinct.

# The PxC sample of one dtype family, its quantiles, its black level and the width of its range.
type FamilySample = tuple[np.ndarray, Quantiles, float, float]


def choose_pixel_format(
    channels: int, images: list[tuple[PixelStats, ImageInfo]], value_range: ValueRange | None
) -> PixelFormat:
    """Choose the band order, and one value range per dtype family to keep relative brightness."""
    names = images[0][1].band_names if images else None
    if not names or len(names) != channels:
        return _choose_value_ranges(channels, images, value_range)
    images = [(_reorder_bands(stats, info, names), info) for stats, info in images]
    return _choose_value_ranges(channels, images, value_range)._replace(band_names=names)


def _reorder_bands(stats: PixelStats, info: ImageInfo, names: tuple[str, ...]) -> PixelStats:
    """Return ``stats`` with its sample in the order of ``names``, if it has those bands."""
    if not info.band_names or sorted(info.band_names) != sorted(names):
        return stats
    order = list(map(info.band_names.index, names))
    return stats._replace(sample=lambda index: stats.sample(index)[:, order])


def _choose_value_ranges(
    channels: int, images: list[tuple[PixelStats, ImageInfo]], value_range: ValueRange | None
) -> PixelFormat:
    if len(images) == 1 and not value_range:
        stats, info = images[0]
        if stats.is_8_bit and not (info.place and stats.extents is not None):
            return _make_8_bit_format(channels, stats.dtype_family)
    stats_by_family = defaultdict(list)
    for stats, _ in images:
        stats_by_family[stats.dtype_family].append(stats)
    ranges, family_samples = [], []
    for family, family_stats in sorted(stats_by_family.items()):
        if value_range or family == "uint8":
            ranges.append((family, *(value_range or (0.0, 255.0))))
            continue
        sample = _concatenate_samples([stats.sample(0) for stats in family_stats])
        black, white = _infer_value_range(family, quantiles := Quantiles.from_sample(sample))
        ranges.append((family, black, white))
        family_samples.append((sample, quantiles, black, white - black))
    if len(family_samples) != len(ranges) or not family_samples:
        return PixelFormat(channels, tuple(ranges))
    stretch_ranges = _choose_stretch_ranges(
        family_samples,
        link_channels=channels == 1 or (channels == 3 and all(info.is_rgb for _, info in images)),
        is_georeferenced=any(info.place for _, info in images),
    )
    return PixelFormat(channels, tuple(ranges), stretch_ranges)


@cache
def _make_8_bit_format(channels: int, family: str) -> PixelFormat:
    """Return the format of an 8-bit image, which is never stretched whatever its contrast."""
    return PixelFormat(channels, ((family, 0.0, 255.0 if family == "uint8" else 1.0),))


def has_standard_range(pixel_format: PixelFormat) -> bool:
    """Return whether the values fill a standard range, so that other bit depths are convertible."""
    return not pixel_format.stretch_ranges and all(
        black == 0 and white in STANDARD_WHITE_LEVELS
        for _, black, white in pixel_format.value_ranges
    )


def has_8_bit_levels(values: np.ndarray) -> bool:
    """Return whether all ``values`` are multiples of 1/255."""
    levels = values * 255.0
    return bool(abs(levels - levels.round()).max() < ROUNDING_TOLERANCE_8_BIT)


def _concatenate_samples(samples: list[np.ndarray]) -> np.ndarray:
    """Concatenate PxC ``samples``, broadcasting greyscale to the largest channel count."""
    if len(samples) == 1:
        return samples[0]
    channels = max(sample.shape[1] for sample in samples)
    return np.concatenate([np.broadcast_to(sample, (len(sample), channels)) for sample in samples])


def _infer_value_range(family: str, quantiles: Quantiles) -> ValueRange:
    """Return the smallest standard range that contains the values, or else their own range."""
    low, high = min(quantiles.low), max(quantiles.high)
    if low >= -MAX_OVERSHOOT * high and min(quantiles.p5) >= -MAX_QUANTILE_OVERSHOOT * high:
        for white in STANDARD_WHITE_LEVELS if family == "float" else STANDARD_WHITE_LEVELS[1:]:
            if (family, white) == ("uint16", 255) and high < 128:
                continue  # The values do not fill 8 bits, so a dark 12-bit image is more likely.
            if high <= white * (1 + MAX_OVERSHOOT) and (
                white == 1 or max(quantiles.p95) <= white * (1 + MAX_QUANTILE_OVERSHOOT)
            ):
                return 0.0, float(white)
    lows, highs = zip(*_trim_tails(quantiles), strict=True)
    low, high = float(min(lows)), float(max(highs))
    return (low, high) if low < high else (min(low, 0.0), max(high, 0.0))


def _trim_tails(quantiles: Quantiles) -> list[ValueRange]:
    """Return each channel's range without long tails, such as clouds or undeclared no-data."""
    ranges = []
    for low, p5, _, p95, high in zip(*quantiles, strict=True):
        tail_length = MAX_TAIL_LENGTH * (p95 - p5) or high - low
        ranges.append((max(low, p5 - tail_length), min(high, p95 + tail_length)))
    return ranges


def _choose_stretch_ranges(
    family_samples: list[FamilySample], *, link_channels: bool, is_georeferenced: bool
) -> tuple[ValueRange, ...] | None:
    """Return the subranges of 0..1 to stretch to full scale, or None if the contrast suffices.

    There is one range if ``link_channels`` is set, and otherwise one per channel.
    """
    sample, quantiles, black, width = family_samples[0]
    if len(family_samples) > 1:
        sample = _concatenate_samples(
            [(values - offset) / scale for values, _, offset, scale in family_samples]
        )
        quantiles, black, width = Quantiles.from_sample(sample), 0, 1
    quantiles = _exclude_fill_value(sample, quantiles)
    ranges = _trim_tails(quantiles)
    spreads = [high - low for low, high in zip(quantiles.low, quantiles.high, strict=True)]
    if link_channels:
        ranges = [(min(low for low, _ in ranges), max(high for _, high in ranges))]
        spreads = [max(quantiles.high) - min(quantiles.low)]
    if not any(0 < spread < MIN_UNSTRETCHED_FRACTION * width for spread in spreads):
        return None
    if not is_georeferenced and all(
        has_8_bit_levels((values - offset) / scale) for values, _, offset, scale in family_samples
    ):
        return None  # A low-contrast 8-bit image must give the same graph as its uint8 version.
    median_width = np.median([high - low for low, high in ranges if high > low])
    return tuple(
        _round_range(
            (low - black) / width, (1 + STRETCH_HEADROOM) * (high - low or median_width) / width
        )
        for low, high in ranges
    )


def _exclude_fill_value(sample: np.ndarray, quantiles: Quantiles) -> Quantiles:
    """Recompute ``quantiles`` without a constant far below the data, such as a scene's border."""
    if (
        quantiles.low != quantiles.p5
        or quantiles.low == quantiles.median
        or len(sample) < MIN_SAMPLE_PIXELS
    ):
        return quantiles
    remainder = Quantiles.from_sample(sample[(sample > quantiles.low).any(axis=1)])
    has_fill_value = all(
        p5 - fill_value > 2 * (p95 - p5) > 0
        for fill_value, p5, p95 in zip(quantiles.low, remainder.p5, remainder.p95, strict=True)
    )
    return remainder if has_fill_value else quantiles


def _round_range(low: float, width: float) -> ValueRange:
    """Round a range outwards to at most ``width / 16``, so that one pixel rarely changes it."""
    step = 2.0 ** (np.floor(np.log2(width)) - 4)
    return float(np.floor(low / step) * step), float(np.ceil((low + width) / step) * step)
