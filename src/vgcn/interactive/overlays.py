"""Render a `MapRaster` as a transparent palette PNG: a fill, outlines or the uncertainty."""

from collections.abc import Sequence
from io import BytesIO
from typing import Literal

import numpy as np
from PIL import Image

from vgcn.interactive.results import MapRaster
from vgcn.interactive.strokes import Colour

type OverlayStyle = Literal["fill", "outlines", "uncertainty"]

OUTLINE_WIDTH = 2  # Pixels, on each side of a boundary.
# RGB from certain to uncertain. Certain pixels are dimmed, so that the others stand out.
UNCERTAINTY_RAMP = (0, 0, 16), (120, 28, 109), (237, 105, 37), (252, 255, 80)


def render_overlay(
    raster: MapRaster, colours: Sequence[Colour], style: OverlayStyle, zoom: int = 1
) -> bytes:
    """Return a PNG with ``zoom`` x ``zoom`` pixels for each pixel of ``raster``."""
    if style == "uncertainty":
        indices = np.maximum(raster.uncertainty, 1) * (raster.classes >= 0)
        stops = np.linspace(1, 255, len(UNCERTAINTY_RAMP))
        ramps = [
            np.interp(range(1, 256), stops, values) for values in np.transpose(UNCERTAINTY_RAMP)
        ]
        palette = np.transpose(ramps).astype(np.uint8).tobytes()
    else:
        indices = np.maximum(raster.classes + 1, 0).astype(np.uint8)
        palette = bytes(value for colour in colours for value in colour)
    if zoom > 1:
        indices = indices.repeat(zoom, axis=1).repeat(zoom, axis=0)
    if style == "outlines":
        indices = indices * _find_boundaries(indices)
    image = Image.fromarray(indices)
    image.putpalette(bytes(3) + palette)
    image.save(file := BytesIO(), "PNG", compress_level=1, transparency=0)
    return file.getvalue()


def _find_boundaries(indices: np.ndarray) -> np.ndarray:
    """Return the mask of pixels that differ from one `OUTLINE_WIDTH` rows or columns away."""
    mask = np.zeros(indices.shape, bool)
    head, tail = slice(-OUTLINE_WIDTH), slice(OUTLINE_WIDTH, None)
    for before, after in (head, tail), ((..., head), (..., tail)):
        differs = indices[before] != indices[after]
        mask[before] |= differs
        mask[after] |= differs
    return mask
