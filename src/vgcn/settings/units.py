"""Parsing and formatting of physical lengths and areas. The internal unit is the micron."""

import math
import re
import unicodedata

from vgcn.settings.checks import check_number

MICRONS_PER_UNIT = {"nm": 1e-3, "µm": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6, "km": 1e9}
SQUARE_MICRONS_PER_UNIT = {"mm2": 1e6, "ha": 1e16}
_NUMBER_PATTERN = r"\d*\.?\d+(?:[eE][-+]?\d+)?"
_MICRONS_PER_INPUT_UNIT = (
    MICRONS_PER_UNIT
    | {"pm": 1e-6, "å": 1e-4, "in": 25_400.0, "ft": 304_800.0}
    | dict.fromkeys(("um", "μm", "micron", "microns", "\\u00b5m"), 1.0)
)


def get_microns_per_unit(unit: str) -> float | None:
    """Return the length of ``unit`` in microns, or None if the unit is unknown."""
    return _MICRONS_PER_INPUT_UNIT.get(unicodedata.normalize("NFKC", unit).strip().lower())


def parse_length(name: str, value: object) -> float:
    """Return ``value``, such as ``0.5um`` or ``10m``, in microns, which is the default unit."""
    if isinstance(value, str):
        match = re.fullmatch(rf"\s*({_NUMBER_PATTERN})\s*(\D*)", value)
        if not match or not (microns_per_unit := get_microns_per_unit(match[2] or "µm")):
            raise ValueError(f"{name} must be a length such as 0.5um or 10m, not {value!r}.")
        value = float(match[1]) * microns_per_unit
    return check_number(name, value, 1e-6, 1e12)


def parse_area(name: str, value: object) -> tuple[float, bool]:
    """Return an area, and whether it is in square microns because ``value`` has a unit.

    ``value`` is a number of pixels, or text such as ``20``, ``20px``, ``20um2`` or ``1ha``.
    """
    if not isinstance(value, str):
        return check_number(name, value, 0, math.inf), False
    text = unicodedata.normalize("NFKC", value).strip().lower()
    if match := re.fullmatch(rf"({_NUMBER_PATTERN})\s*(?:px|(ha)|([^\d^]+)\^?2)?", text):
        number, hectares, length_unit = float(match[1]), match[2], match[3]
        if not length_unit:
            return number * SQUARE_MICRONS_PER_UNIT.get(hectares, 1), bool(hectares)
        if microns_per_unit := get_microns_per_unit(length_unit):
            return number * microns_per_unit**2, True
    raise ValueError(f"{name} must be an area such as 20 (pixels), 20um2 or 5m2, not {value!r}.")


def choose_area_unit(pixel_size: float | None, has_crs: bool) -> str | None:
    """Return "ha" for terrain, "mm2" for microscopy, and None without a ``pixel_size``."""
    if not pixel_size:
        return None
    return "ha" if has_crs or pixel_size >= MICRONS_PER_UNIT["cm"] else "mm2"


def format_length(microns: float) -> str:
    unit = "km" if microns >= 1e9 else "m" if microns >= 1e4 else "mm" if microns >= 1e3 else "µm"
    return f"{microns / MICRONS_PER_UNIT[unit]:.4g} {unit}"


def format_area(area: float, unit: str) -> str:
    """Format an ``area`` that is measured in ``unit``, a key of `SQUARE_MICRONS_PER_UNIT`."""
    digits = f"{area:,.0f}" if area >= 1000 else f"{area:.4g}"
    return f"{digits} {unit.replace('2', '²')}"
