"""Argument validators. Each takes the argument's name and value, and returns a built-in type."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return str(value)


def check_thread_count(name: str, value: object) -> int:
    if not isinstance(value, Integral) or value == 0:
        raise ValueError(f"{name} must be a number of threads, or -1 for all cores, not {value!r}.")
    return int(value)


def to_bool(name: str, value: object) -> bool:
    return bool(value)


def check_value_range(name: str, value: Any) -> tuple[float, float]:
    """Return ``value`` as the finite pixel values (black, white), with black < white."""
    try:
        low, high = map(float, value)
    except TypeError, ValueError:
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise ValueError(f"{name} must be (black, white) with black < white, not {value!r}.")
    return low, high


def parse_band_numbers(name: str, value: Any) -> tuple[int, ...]:
    """Return the 1-based band numbers in ``value``, a sequence or a string such as ``4,3,2``."""
    try:
        bands = [int(band) for band in value.split(",")] if isinstance(value, str) else list(value)
    except TypeError, ValueError:
        bands = []
    if not bands:
        raise ValueError(f"{name} must list bands by number, such as 4,3,2, not {value!r}.")
    return tuple(check_integer(f"Each of {name}", band) for band in bands)
