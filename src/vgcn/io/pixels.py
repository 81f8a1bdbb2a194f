"""Pixel operations that the decoders share: alpha compositing, CMYK and orientation."""

import numpy as np

from vgcn.io.errors import UnsupportedImageError

UINT8 = np.dtype(np.uint8)
NEAR_WHITE_THRESHOLD = 0.8  # Fraction of full scale.


def get_full_scale(dtype: np.dtype) -> int:
    """Return the value of full brightness and full opacity in ``dtype``."""
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def composite_on_white(
    colour: np.ndarray, alpha: np.ndarray, *, premultiplied: bool = False
) -> np.ndarray:
    """Composite HxWxC ``colour`` with HxWx1 ``alpha`` on a white background."""
    full_scale = get_full_scale(colour.dtype)
    if alpha.min() == full_scale:
        return colour
    if colour.dtype.kind == "i" or alpha.min() < 0 or alpha.max() > full_scale:
        raise UnsupportedImageError(
            "a band is marked as alpha, which must be unsigned integers or floats in 0..1. "
            "If that band is data, save it as an unspecified extra sample."
        )
    if premultiplied:
        return np.minimum(colour, alpha) + (full_scale - alpha)
    return colour + _multiply_normalized(full_scale - colour, full_scale - alpha)


def flatten_alpha(
    colour: np.ndarray, alpha: np.ndarray, *, premultiplied: bool = False
) -> np.ndarray:
    """Composite an entire image on white, or on black if all its content is near white."""
    on_white = composite_on_white(colour, alpha, premultiplied=premultiplied)
    if (
        on_white is colour
        or alpha.min() > 0
        or not alpha.any()
        or on_white.min() < NEAR_WHITE_THRESHOLD * get_full_scale(on_white.dtype)
    ):
        return on_white
    return colour if premultiplied else _multiply_normalized(colour, alpha)


def convert_cmyk_to_rgb(cmyk: np.ndarray) -> np.ndarray:
    """Convert HxWx4 CMYK to RGB, without a colour profile."""
    inverted = get_full_scale(cmyk.dtype) - cmyk
    return _multiply_normalized(inverted[..., :3], inverted[..., 3:])


def apply_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """Apply an EXIF or TIFF ``orientation``. Values other than 2 to 8 have no effect."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def _multiply_normalized(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``a * b / full_scale``, rounded to the nearest value for integer dtypes."""
    if a.dtype.kind == "f":
        return a * b
    full_scale = get_full_scale(a.dtype)
    product = a.astype(np.min_scalar_type(full_scale * full_scale))
    product *= b
    product += full_scale // 2
    product //= full_scale
    return product.astype(a.dtype)


def as_native_array(pixels: np.ndarray) -> np.ndarray:
    """Return ``pixels`` as a writeable C-contiguous array in native byte order."""
    return np.require(pixels, pixels.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE"])
