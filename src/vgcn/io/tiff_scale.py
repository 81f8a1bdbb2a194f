"""Read the pixel size from TIFF metadata."""

import math
import re
from typing import TYPE_CHECKING

from vgcn.settings.units import get_microns_per_unit

if TYPE_CHECKING:
    from tifffile import TiffFile

# Keyed by the ResolutionUnit tag: inch, centimetre, millimetre, micrometre.
MICRONS_PER_RESOLUTION_UNIT = {2: 25_400, 3: 1e4, 4: 1e3, 5: 1}
MAX_TAG_PIXEL_SIZE = 20.0  # Microns. A coarser resolution tag describes a screen or a printer.


def read_pixel_sides(tiff: TiffFile) -> tuple[float | None, float | None]:
    """Return the width and height of a full-resolution pixel in microns, each None if unknown."""
    width, height = (_parse_pixel_side(tiff, axis) or math.nan for axis in "XY")
    return width if 0 < width < math.inf else None, height if 0 < height < math.inf else None


def _parse_pixel_side(tiff: TiffFile, axis: str) -> float | None:
    page = tiff.pages.first
    if aperio_match := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description):
        return float(aperio_match[1].replace(",", "."))
    if page.is_ome:
        from xml.etree import ElementTree

        element = ElementTree.fromstring(tiff.ome_metadata or "").find(".//{*}Pixels")
        if element is not None and (size := element.get(f"PhysicalSize{axis}")):
            unit_name = element.get(f"PhysicalSize{axis}Unit", "µm")
            return float(size) * (get_microns_per_unit(unit_name) or 0)
    pixel_count, length = page.tags.valueof(f"{axis}Resolution", (0, 0))
    if not pixel_count:
        return None
    if page.is_imagej and (unit := (tiff.imagej_metadata or {}).get("unit")):
        # ImageJ also stores a printer's dots per inch as a calibration.
        microns_per_unit = None if unit == "inch" else get_microns_per_unit(str(unit))
        return microns_per_unit and microns_per_unit * length / pixel_count
    microns = MICRONS_PER_RESOLUTION_UNIT.get(page.resolutionunit, 0) * length / pixel_count
    return microns if microns < MAX_TAG_PIXEL_SIZE else None
