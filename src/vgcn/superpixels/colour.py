"""Conversion to the colour space in which regions grow.

Three channels are treated as sRGB and converted to CIELAB (D65). Otherwise each channel becomes its
lightness divided by sqrt(channels), so that black and white are 100 apart in every image.
"""

from functools import cache

import numpy as np

from vgcn._jit import inline, kernel
from vgcn.io.quantization import UINT16_MAX, get_uint16_gain

CURVE_STEP_COUNT = 4096
CHUNK_SIZE = 256  # Values per pass. Separate passes let LLVM vectorise the arithmetic.
CHROMA_SCALE = 3  # Refinement scales a and b, since shading varies an object's lightness.
# The weights of linear red and blue in X, Y and Z, normalised by the white point. The three weights
# of each coordinate sum to 1, which gives the weight of green.
X_RED, Y_RED, Z_RED = 0.433953, 0.212671, 0.017758
X_BLUE, Y_BLUE, Z_BLUE = 0.189828, 0.072169, 0.872766


def _build_lookup_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the tables from uint16 sRGB to linear values, and of CIELAB's cube-root curve."""
    encoded = np.arange(UINT16_MAX + 1) / UINT16_MAX
    linear = np.where(encoded > 0.04045, ((encoded + 0.055) / 1.055) ** 2.4, encoded / 12.92)
    t = np.arange(CURVE_STEP_COUNT + 2) / CURVE_STEP_COUNT
    curve = np.where(t > (6 / 29) ** 3, np.cbrt(t), t * (29 / 6) ** 2 / 3 + 4 / 29)
    values = curve.astype(np.float32)
    # Each uint64 entry packs two float32: the curve's value, and its slope per step.
    entries = np.column_stack([values[:-1], np.diff(values)]).view(np.uint64).ravel()
    return (linear * CURVE_STEP_COUNT).astype(np.float32), entries


LINEAR_TABLE, CURVE_TABLE = _build_lookup_tables()


def to_perceptual_colours(pixels: np.ndarray) -> np.ndarray:
    """Convert `pixels`, with channels on the last axis, to float32 colours of the same shape."""
    colours = np.empty(pixels.shape, np.float32)
    gain = get_uint16_gain(pixels)
    if pixels.shape[-1] == 3:
        _convert_to_lab(pixels.ravel(), gain, LINEAR_TABLE, CURVE_TABLE, colours.ravel())
    else:
        _convert_to_lightness(
            pixels.ravel(), gain, LINEAR_TABLE, CURVE_TABLE, pixels.shape[-1], colours.ravel()
        )
    return colours


@cache
def compute_tangent_metric(channels: int) -> np.ndarray:
    """Return the quadratic form of squared colour distance near mid grey, for values in [0, 1].

    For three channels, it applies to the vector (red - green, green, blue - green).
    """
    if channels != 3:
        return np.eye(channels) * (100**2 / channels)
    x, y, z = np.array([[X_RED, 1, X_BLUE], [Y_RED, 1, Y_BLUE], [Z_RED, 1, Z_BLUE]])
    tangent = 100 * np.array(
        [y, CHROMA_SCALE * 500 / 116 * (x - y), CHROMA_SCALE * 200 / 116 * (y - z)]
    )
    return tangent.T @ tangent


@inline
def _apply_lab_curve(curve: np.ndarray, values: np.ndarray, count: int, scratch: tuple) -> None:
    """Apply CIELAB's cube-root curve to `values[:count]` in place, interpolating in `curve`."""
    indices, entries, value_slope_pairs = scratch
    for i in range(count):
        indices[i] = np.int32(values[i])
    for i in range(count):
        entries[i] = curve[np.uint32(indices[i])]
    for i in range(count):
        values[i] = value_slope_pairs[2 * i] + value_slope_pairs[2 * i + 1] * (
            values[i] - np.float32(indices[i])
        )


@inline
def _allocate_scratch() -> tuple:
    entries = np.empty(CHUNK_SIZE, np.uint64)
    return np.empty(CHUNK_SIZE, np.int32), entries, entries.view(np.float32)


@inline
def _compute_lightness(compressed: np.float32) -> np.float32:
    return np.float32(116) * compressed - np.float32(16)


@kernel
def _convert_to_lab(
    pixels: np.ndarray, gain: int, linear: np.ndarray, curve: np.ndarray, lab: np.ndarray
) -> None:
    scratch, planes = _allocate_scratch(), np.empty((3, CHUNK_SIZE), np.float32)
    x, y, z = planes[0], planes[1], planes[2]
    for start in range(0, len(pixels), 3 * CHUNK_SIZE):
        chunk, out, count = pixels[start:], lab[start:], min(CHUNK_SIZE, (len(pixels) - start) // 3)
        for p in range(count):
            x[p] = linear[np.uintp(chunk[3 * p] * gain)]
            y[p] = linear[np.uintp(chunk[3 * p + 1] * gain)]
            z[p] = linear[np.uintp(chunk[3 * p + 2] * gain)]
        for p in range(count):
            # Compute the normalised X, Y and Z as green plus differences. A grey pixel then has
            # exactly a = b = 0, and the same lightness as in a one-channel image.
            red, green, blue = x[p] - y[p], y[p], z[p] - y[p]
            x[p] = green + np.float32(X_RED) * red + np.float32(X_BLUE) * blue
            y[p] = green + np.float32(Y_RED) * red + np.float32(Y_BLUE) * blue
            z[p] = green + np.float32(Z_RED) * red + np.float32(Z_BLUE) * blue
        for plane in range(3):
            _apply_lab_curve(curve, planes[plane], count, scratch)
        for p in range(count):
            out[3 * p] = _compute_lightness(y[p])
            out[3 * p + 1] = np.float32(500) * (x[p] - y[p])
            out[3 * p + 2] = np.float32(200) * (y[p] - z[p])


@kernel
def _convert_to_lightness(
    pixels: np.ndarray,
    gain: int,
    linear: np.ndarray,
    curve: np.ndarray,
    channels: int,
    lightnesses: np.ndarray,
) -> None:
    scratch, weight = _allocate_scratch(), np.float32(1 / np.sqrt(channels))
    for start in range(0, len(pixels), CHUNK_SIZE):
        values, out, count = (
            pixels[start:],
            lightnesses[start:],
            min(CHUNK_SIZE, len(pixels) - start),
        )
        for i in range(count):
            out[i] = linear[np.uintp(values[i] * gain)]
        _apply_lab_curve(curve, out, count, scratch)
        for i in range(count):
            out[i] = weight * _compute_lightness(out[i])
