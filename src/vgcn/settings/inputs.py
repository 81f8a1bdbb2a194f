"""The requirements that a graph set or a model places on its input images."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vgcn.settings.checks import check_integer, check_number, check_value_range, parse_band_numbers
from vgcn.settings.declaration import (
    READING_TOPIC,
    declare_setting,
    get_setting_fields,
    validate_settings,
)
from vgcn.settings.option_format import format_flag
from vgcn.settings.units import parse_length

ValueRange = tuple[float, float]
# The keys of `InputContract` in files. Each is also the public name of its field.
INPUT_KEYS = (
    "bands",
    "value_range",
    "nodata",
    "mask",
    "level",
    "mpp",
    "working_size",
    "pixel_format",
)
TISSUE = "tissue"
NO_NODATA = "none"  # The value of `nodata` that keeps an undeclared border.
ALGORITHM_VERSION = 7  # Increment when the same image and settings produce a different graph.
# The key under which each field of `PixelFormat` is stored, in the order of the fields.
PIXEL_FORMAT_KEYS = (
    "channels",
    "ranges",
    "stretch",
    "tile",
    "areas",
    "pixel_size",
    "peaks",
    "needs_mask",
    "band_names",
)


class PixelFormat(NamedTuple):
    """Properties shared by the images of a set. Training adds ``tile_shape`` to ``needs_mask``."""

    channels: int
    # Rows of (dtype family, value that maps to 0, value that maps to 1).
    value_ranges: tuple[tuple[str, float, float], ...] = ()
    # For measurement data, the subrange of [0, 1] used for segmentation: shared, or per channel.
    stretch_ranges: tuple[ValueRange, ...] | None = None
    tile_shape: tuple[int, int] | None = None  # (height, width) of a typical training image.
    area_range: tuple[int, int] | None = None  # Minimum and maximum image area, in pixels.
    pixel_size: float | None = None  # In microns, if it is equal for all training images.
    # The 0, 0.05 and 0.95 quantiles of the per-image maximum value, scaled to [0, 1].
    peak_quantiles: tuple[float, float, float] | None = None
    needs_mask: bool = False  # Whether training used a user mask, which the model does not store.
    band_names: tuple[str, ...] | None = None  # Those of the first image, if it declares them.

    def get_value_range(self, dtype_family: str) -> ValueRange | None:
        for family, low, high in self.value_ranges:
            if family == dtype_family:
                return low, high
        return None

    def to_json(self) -> dict[str, Any]:
        return dict(zip(PIXEL_FORMAT_KEYS, self, strict=True))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> PixelFormat:
        if largest := stored.pop("largest", None):  # Formats 1 and 2 store only the largest shape.
            stored |= {"areas": [0, largest[0] * largest[1]], "tile": stored.get("tile") or largest}
        field_names = dict(zip(PIXEL_FORMAT_KEYS, cls._fields, strict=True))
        pixel_format = cls(
            **{field_names[key]: convert_lists_to_tuples(value) for key, value in stored.items()}
        )
        pixel_format._check_fields()
        return pixel_format

    def _check_fields(self) -> None:
        """Raise `ValueError` for an invalid field. Messages name the stored key."""
        check_integer("channels", self.channels, 1)
        for bounds in [*(row[1:] for row in self.value_ranges), *(self.stretch_ranges or ())]:
            check_value_range("each entry of ranges and stretch", bounds)
        if self.stretch_ranges and len(self.stretch_ranges) not in (1, self.channels):
            raise ValueError(
                f"stretch has {len(self.stretch_ranges)} ranges for {self.channels} channels"
            )
        if (
            self.band_names is not None
            and list(map(type, self.band_names)) != [str] * self.channels
        ):
            raise ValueError(f"band_names must be {self.channels} strings")
        for side in self.tile_shape or ():
            check_integer("each entry of tile", side, 1)
        for area in self.area_range or ():
            check_integer("each entry of areas", area, 0)
        if self.pixel_size is not None:
            parse_length("pixel_size", self.pixel_size)
        for key, values, count in (
            ("tile", self.tile_shape, 2),
            ("areas", self.area_range, 2),
            ("peaks", self.peak_quantiles, 3),
        ):
            if values is not None and (len(values) != count or any(map(math.isnan, values))):
                raise ValueError(f"{key} must be {count} numbers, not {values}")


def convert_lists_to_tuples(value: object) -> Any:
    return tuple(map(convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _check_mask(name: str, value: object) -> str | None:
    """Return `TISSUE` or None. A user mask is specific to its images, so settings omit it."""
    if isinstance(value, str) and value != TISSUE and not Path(value).is_file():
        raise ValueError(f"{name} must be {TISSUE} or a file, but there is no file {value}.")
    return TISSUE if get_user_mask(value) is None else None


def parse_nodata(name: str, value: float | str) -> float | str:
    """Return ``value`` as a finite number, `NO_NODATA` or "nan", which unlike NaN equals itself."""
    if value == NO_NODATA:
        return NO_NODATA
    try:
        number = float(value)
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a number or {NO_NODATA}, not {value!r}.") from None
    return number if math.isfinite(number) else "nan"


@dataclass(frozen=True, kw_only=True)
class InputContract:
    """Preprocessing settings, which `vgcn.io.preprocessing` applies to each input of a model."""

    bands: tuple[int, ...] | None = declare_setting(
        None,
        READING_TOPIC,
        (parse_band_numbers,),
        "The bands to use, numbered from 1, such as 4,3,2.",
    )
    value_range: ValueRange | None = declare_setting(
        None, READING_TOPIC, (check_value_range,), "The pixel values of black and white."
    )
    nodata: float | str | None = declare_setting(
        None,
        READING_TOPIC,
        (parse_nodata,),
        "The stored value of pixels without data, for files that do not declare it. By default, "
        "the constant border of a scene is detected; none keeps it.",
    )
    mask: str | None = declare_setting(
        None,
        READING_TOPIC,
        (_check_mask,),
        "tissue excludes the background of a stained slide. Or a file with the region of interest: "
        "a mask image, or polygons as GeoJSON, shapefile or GeoPackage.",
    )
    level: int | None = declare_setting(
        None,
        READING_TOPIC,
        (check_integer, 0),
        "The pyramid level to read; 0 is full resolution.",
    )
    mpp: float | None = declare_setting(
        None,
        READING_TOPIC,
        (parse_length,),
        "Instead of a level: the pixel size, such as 0.5um or 10m. The default unit is microns. "
        "A file with a different pixel size is resampled.",
    )
    working_size: float | None = declare_setting(
        None,
        READING_TOPIC,
        (check_number, 0, 1e9),
        "Resize each image to the area of a square with this side, preserving the aspect ratio. "
        "With 0, a model resizes only images that are outside its range of training sizes.",
    )
    pixel_format: PixelFormat | None = None  # Set when graphs are built.
    algorithm_version: int = ALGORITHM_VERSION

    def __post_init__(self) -> None:
        self.__dict__.update(validate_settings(self, get_setting_fields(self)))
        if self.level is not None and self.mpp is not None:
            raise ValueError(
                f"Give either {format_flag('level')} or {format_flag('mpp')}, not both."
            )

    @property
    def has_explicit_scale(self) -> bool:
        return self.level is not None or self.mpp is not None or self.working_size is not None

    @property
    def uses_legacy_readers(self) -> bool:
        """Whether scales, band names, borders, extra pages and most sidecars are ignored."""
        return self.algorithm_version < 7

    @property
    def pixel_size(self) -> float | None:
        """The pixel size to which images are resampled, in microns."""
        return self.mpp or (self.pixel_format.pixel_size if self.pixel_format else None)


class ReadOptions(NamedTuple):
    """Per-call options for reading images. A model does not store them."""

    bands: tuple[int, ...] | None = None
    value_range: ValueRange | None = None
    level: int | None = None  # Read without resampling, regardless of the pixel sizes.
    mpp: float | None = None  # The pixel size of the image or of the model, whichever is unknown.
    mask: Any = None  # An array, a path or a Shapely geometry.
    for_map: bool = False
    nodata: float | str | None = None
    band_names: tuple[str, ...] | None = None  # The band order, until there is a `PixelFormat`.

    @classmethod
    def from_keywords(cls, **options: Any) -> ReadOptions:
        """Create read options, validated like the `InputContract` fields of the same names."""
        names = [name for name in cls._fields if name in InputContract.__dataclass_fields__]
        if unknown_names := options.keys() - names:
            raise ValueError(
                f"There is no option {min(unknown_names)!r} here. The options are "
                f"{', '.join(names)}."
            )
        # Validate each option alone: unlike in a contract, `level` and `mpp` can be combined.
        values = {name: getattr(InputContract(**{name: options[name]}), name) for name in options}
        return cls(**values)._replace(mask=get_user_mask(options.get("mask")))


def get_user_mask[T](mask: T) -> T | None:
    """Return ``mask``, or None if it is `TISSUE`, which vgcn computes from the image."""
    return None if isinstance(mask, str) and mask == TISSUE else mask


DEFAULT_READ_OPTIONS = ReadOptions()
