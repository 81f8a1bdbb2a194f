"""No-data values that a file does not declare: the user's, and the fill of a scene's border."""

import logging
from functools import lru_cache
from itertools import product

import numpy as np

from vgcn.io.source import ImageSource, Window, mask_non_finite
from vgcn.settings.inputs import NO_NODATA
from vgcn.settings.option_format import format_option

FILL_VALUES = (0, 255, 32767, 65535, -999, -9999, -32767, -32768, -99999)
MIN_FLOAT_FILL = 1e30  # A float of this magnitude is a fill value too.
FLOAT_TOLERANCE = 1e-6  # Relative. A float32 limit is usually printed with 7 or 8 digits.
CORNER_SIDE = 16  # Pixels. A border covers this much of an image edge, starting at a corner.
SAMPLE_STRIP_COUNT = 5
SAMPLE_STRIP_ROWS = 64
MAX_SAMPLE_BANDS = 8
MIN_FILL_FRACTION = 0.01
MIN_DISTINCT_VALUES = 16  # An image with fewer is a drawing or a class raster.
# The values next to saturated pixels are almost saturated, whereas a border ends abruptly. This is
# their minimum distance from the fill value, as a fraction of the median distance in the image.
MIN_EDGE_CONTRAST = 0.1


def apply_nodata(source: ImageSource, nodata: float | str | None) -> ImageSource:
    """Invalidate the pixels that equal ``nodata``, or if that is None, an undeclared border."""
    if nodata is None and source.info.place and (nodata := _detect_border(source)) is not None:
        _warn_about_border(source.info.name, nodata)
    return source if nodata is None or nodata == NO_NODATA else NoDataSource(source, float(nodata))


class NoDataSource(ImageSource):
    """An image whose pixels are invalid where they equal a value, or are not finite."""

    def __init__(self, source: ImageSource, value: float) -> None:
        self._source, self._value = source, value
        super().__init__(source.info, source.shape, source.dtype, source.shape[0])

    def _read(self, rows: range, columns: range) -> Window:
        pixels, valid = self._source.read_ranges(rows, columns)
        matches = _match_value(pixels, self._value)
        # A valid pixel can have a value in 0..255 in some of its bands.
        invalid = matches.all(axis=2) if 0 <= self._value <= 255 else matches.any(axis=2)
        return mask_non_finite(pixels, ~invalid if valid is None else valid & ~invalid)


def _match_value(pixels: np.ndarray, value: float) -> np.ndarray:
    if pixels.dtype.kind != "f":
        return pixels == (int(value) if value.is_integer() else value)
    margin = np.float64(FLOAT_TOLERANCE * abs(value))
    return (pixels >= value - margin) & (pixels <= value + margin)


def _detect_border(source: ImageSource) -> float | None:
    """Return the fill value of a constant area with a sharp edge in a corner, if there is one."""
    ends = (slice(0, CORNER_SIDE), 1), (slice(-CORNER_SIDE, None), -1)
    for (rows, row_step), (columns, column_step) in product(ends, ends):
        pixels, valid = source.read_window(rows, columns)
        pixels = pixels[::row_step, ::column_step]  # Move the image's corner to (0, 0).
        value = float(pixels[0, 0, 0])
        if (
            (value in FILL_VALUES or abs(value) >= MIN_FLOAT_FILL)
            and (valid is None or valid[::row_step, ::column_step][0, 0])
            and ((pixels[0] == value).all() or (pixels[:, 0] == value).all())
        ):
            return value if _is_fill_value(source, value) else None
    return None


def _is_fill_value(source: ImageSource, value: float) -> bool:
    """Test ``value`` on evenly spaced strips of rows."""
    strip_rows = min(SAMPLE_STRIP_ROWS, -(-source.shape[0] // SAMPLE_STRIP_COUNT) + 1)
    tops = np.linspace(0, max(source.shape[0] - strip_rows, 0), SAMPLE_STRIP_COUNT).astype(int)
    band_step = -(-source.shape[2] // MAX_SAMPLE_BANDS)
    strips = [source.read_window(slice(top, top + strip_rows)) for top in tops.tolist()]
    distances = np.stack(
        [abs(strip.pixels[..., ::band_step] - np.float64(value)).max(axis=2) for strip in strips]
    )
    is_fill, is_data = distances == 0, distances > 0
    is_adjacent = np.zeros_like(is_fill)
    for fill, adjacent in ((is_fill, is_adjacent), (is_fill.mT, is_adjacent.mT)):
        adjacent[:, 1:] |= fill[:, :-1]
        adjacent[:, :-1] |= fill[:, 1:]
    data, edge = distances[is_data], distances[is_data & is_adjacent]
    if is_fill.mean() < MIN_FILL_FRACTION or not len(data):
        return False
    if abs(value) < MIN_FLOAT_FILL and len(np.unique(data)) < MIN_DISTINCT_VALUES:
        return False
    return not len(edge) or bool(np.median(edge) >= MIN_EDGE_CONTRAST * np.median(data))


@lru_cache(maxsize=1024)  # Training opens each image several times.
def _warn_about_border(name: str, value: float) -> None:
    logging.getLogger("vgcn").warning(
        "%s has a border of %g that is not declared as no-data, so pixels of that value are "
        "excluded. To keep them, set %s.",
        name,
        value,
        format_option("nodata", NO_NODATA),
    )
