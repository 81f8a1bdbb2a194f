"""Match the values of an image to the value range of its graph set or model."""

import numpy as np

from vgcn.io.errors import PixelError
from vgcn.io.quantization import UINT16_MAX, Scaling
from vgcn.io.stats import PixelStats, Quantiles
from vgcn.io.value_ranges import (
    MAX_OVERSHOOT,
    STANDARD_WHITE_LEVELS,
    has_8_bit_levels,
    has_standard_range,
)
from vgcn.settings.inputs import InputContract, PixelFormat, ValueRange
from vgcn.settings.option_format import select_wording

UINT16_WHITE_LEVELS = (255, 1023, 4095, 16383, UINT16_MAX)  # Cameras with 8 to 16 bits.
DEFAULT_PEAKS = (0.0, 0.5, 1.0)  # Used if `PixelFormat.peak_quantiles` is None.
CLIP_TOLERANCE = 1e-4  # Values that exceed the segmentation range by a smaller fraction clip.
# How far the feature range can extend beyond the segmentation range, in widths of the latter. At
# the upper limit, that range still has 8 bits. For integers, it extends while they stay exact.
MAX_EXTENSION_BELOW = 4
MAX_EXTENSION_ABOVE = 256
MAX_RANGE_EXCESS = 0.5  # An image that exceeds the training range by this fraction has another.
MAX_DIMMING_FACTOR = 4  # An image this much dimmer than every training image may have another too.
# How far the median of measurement data can lie outside the stretch range, in widths of it.
MAX_MEDIAN_DISTANCE = 8  # If the model has a stretch and was trained on the dtype family.
MAX_MEDIAN_DISTANCE_STRICT = 1.5  # Otherwise.
UINT8_SCALING = Scaling((0.0, 255.0))


def choose_scaling(
    stats: PixelStats, contract: InputContract, value_range: ValueRange | None
) -> Scaling:
    """Return the `Scaling` of a batch. ``value_range`` is the user's black and white, if any.

    The range is inferred per image. If the images disagree, `PixelError` is raised, and the caller
    must process them one at a time.
    """
    pixel_format = contract.pixel_format
    assert pixel_format is not None
    if (
        stats.extents is None
        and not value_range
        and pixel_format.value_ranges == (("uint8", 0, 255),)
    ):
        return UINT8_SCALING
    black, white = value_range = value_range or _infer_batch_range(
        stats, pixel_format, is_fixed=bool(contract.value_range)
    )
    stretch = None
    if pixel_format.stretch_ranges:
        stretch = black + (white - black) * np.array(pixel_format.stretch_ranges).T[:, None]
    if contract.value_range or stats.extents is None:
        return Scaling(value_range, None if stretch is None else np.ascontiguousarray(stretch))
    tolerance = CLIP_TOLERANCE * (white - black)
    if stretch is None and stats.low >= black - tolerance and stats.high <= white + tolerance:
        return Scaling(value_range)
    low, high = bounds = np.array(value_range).reshape(2, 1, 1) if stretch is None else stretch
    minima, maxima = stats.extents
    if bounds.shape[2] == 1:
        minima, maxima = minima.min(axis=1, keepdims=True), maxima.max(axis=1, keepdims=True)
    width = high - low
    floor = low - MAX_EXTENSION_BELOW * width
    ceiling = np.maximum(
        high + MAX_EXTENSION_ABOVE * width,
        low if stats.dtype_family == "float" else low + UINT16_MAX,
    )
    minima = np.where(minima < low - CLIP_TOLERANCE * width, np.maximum(minima, floor), low)
    maxima = np.where(maxima > high + CLIP_TOLERANCE * width, np.minimum(maxima, ceiling), high)
    return Scaling(
        value_range,
        segmentation_range=np.ascontiguousarray(bounds),
        feature_range=(
            np.stack([minima, maxima]) if (minima != low).any() or (maxima != high).any() else None
        ),
    )


def _infer_batch_range(
    stats: PixelStats, pixel_format: PixelFormat, *, is_fixed: bool
) -> ValueRange:
    """Return the value range that all images of a batch share."""
    family = stats.dtype_family
    default_range = training_range = pixel_format.get_value_range(family)
    if training_range and not pixel_format.peak_quantiles:
        return training_range  # The images defined the format, or there is no model to match.
    is_convertible = has_standard_range(pixel_format) and not is_fixed
    infer_range = _infer_standard_range if is_convertible else _validate_measurement_range
    if stats.extents is None:
        return (
            (0.0, 255.0) if is_convertible else infer_range(stats, 0, pixel_format, training_range)
        )
    minima, maxima = stats.extents[0].min(axis=1), stats.extents[1].max(axis=1)
    # Images whose extremes clearly fit `default_range` need no sampling.
    fits = np.zeros(len(minima), bool)
    if training_range:
        black, white = training_range
        peaks = pixel_format.peak_quantiles or DEFAULT_PEAKS
        min_peak = peaks[0] * (white - black) if black == 0 else 0
        margin = 0 if pixel_format.stretch_ranges else MAX_RANGE_EXCESS * (white - black)
        fits = (
            (minima >= black - margin)
            & (maxima <= white + margin)
            & (maxima >= min_peak / MAX_DIMMING_FACTOR)
            & ((maxima > 1 + MAX_OVERSHOOT) | (white < 255 or family != "float"))
        )
    elif is_convertible and family == "float":
        default_range = 0.0, 1.0
        fits = (minima >= -MAX_RANGE_EXCESS) & (maxima <= 1 + MAX_OVERSHOOT)
        if fits.all():
            return default_range
    ranges = {
        infer_range(stats, index, pixel_format, training_range)
        for index in np.flatnonzero(~fits).tolist()
    }
    if default_range and fits.any():
        ranges.add(default_range)
    if len(ranges) > 1:
        raise PixelError("contains images with different value ranges.")
    return ranges.pop()


def _infer_standard_range(
    stats: PixelStats, index: int, pixel_format: PixelFormat, training_range: ValueRange | None
) -> ValueRange:
    """Return the standard range in which image ``index`` is as bright as the training images."""
    min_peak, low_peak, high_peak = pixel_format.peak_quantiles or DEFAULT_PEAKS
    quantiles = Quantiles.from_sample(sample := stats.sample(index))
    low, high = min(quantiles.low), max(quantiles.high)
    if low == high == 0:
        return training_range or (0.0, 255.0)
    if stats.dtype_family == "float" and low >= -MAX_RANGE_EXCESS and high <= 1 + MAX_OVERSHOOT:
        is_integral = (sample == sample.round()).all()
        return training_range if training_range and is_integral and high < 1 else (0.0, 1.0)
    ceiling = (1 + MAX_OVERSHOOT) * max(high_peak, 1)
    if (
        training_range
        and low >= -MAX_RANGE_EXCESS * (white := training_range[1])
        and high <= white * max(1 + MAX_RANGE_EXCESS, ceiling)
    ):
        assert stats.extents is not None
        is_dark = stats.extents[1, index].max() < min_peak * white / MAX_DIMMING_FACTOR
        # A dark frame is indistinguishable from a lower bit depth, unless it has 8-bit levels.
        if not is_dark or has_8_bit_levels(sample / white) or high < low_peak * 255:
            return training_range
        raise _make_mismatch_error(stats, quantiles, pixel_format)
    if stats.dtype_family == "uint16" and has_8_bit_levels(sample / UINT16_MAX):
        return 0.0, float(UINT16_MAX)
    white_levels = {"uint16": UINT16_WHITE_LEVELS, "float": STANDARD_WHITE_LEVELS}.get(
        stats.dtype_family, STANDARD_WHITE_LEVELS[1:]
    )
    max_peak = min((1 + MAX_RANGE_EXCESS) * high_peak, ceiling)
    candidates = [level for level in white_levels if high <= level * max_peak]
    if candidates and low >= -MAX_OVERSHOOT * high:
        is_dark = candidates[0] > 255 and high < min_peak * candidates[0] / MAX_DIMMING_FACTOR
        if not is_dark and not any(high >= low_peak * level for level in candidates[1:]):
            return 0.0, float(candidates[0])
    raise _make_mismatch_error(stats, quantiles, pixel_format)


def _validate_measurement_range(
    stats: PixelStats, index: int, pixel_format: PixelFormat, training_range: ValueRange | None
) -> ValueRange:
    """Return the training range if image ``index`` fits it. Measurements are never rescaled."""
    black, white = training_range or pixel_format.value_ranges[0][1:]
    quantiles = Quantiles.from_sample(stats.sample(index))
    low, high = black + (white - black) * np.array(pixel_format.stretch_ranges or [(0, 1)]).T
    distances = np.maximum(low - quantiles.median, quantiles.median - high) / (high - low)
    max_distance = (
        MAX_MEDIAN_DISTANCE
        if training_range and pixel_format.stretch_ranges
        else MAX_MEDIAN_DISTANCE_STRICT
    )
    peak = max(quantiles.high) if stats.extents is None else stats.extents[1, index].max()
    min_peak = (pixel_format.peak_quantiles or DEFAULT_PEAKS)[0] * white
    max_dimming = MAX_DIMMING_FACTOR**2 if training_range else MAX_DIMMING_FACTOR
    if (black == 0 and 0 < peak < min_peak / max_dimming) or np.median(distances) > max_distance:
        raise _make_mismatch_error(stats, quantiles, pixel_format)
    return black, white


def _make_mismatch_error(
    stats: PixelStats, quantiles: Quantiles, pixel_format: PixelFormat
) -> PixelError:
    training_ranges = " or ".join(
        f"{family} in {black:g} to {white:g}" for family, black, white in pixel_format.value_ranges
    )
    return PixelError(
        f"has {stats.dtype_family} values from {min(quantiles.low):g} to {max(quantiles.high):g}, "
        f"which do not clearly match the training images' {training_ranges}. "
        "Specify the values that correspond to those limits with "
        + select_wording("--value-range LOW HIGH.", "value_range=(low, high).")
    )
