"""TIFF files with several planes: stacks of slices, and masks with a channel per class."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vgcn.io.errors import check_image_size, translate_read_errors
from vgcn.io.pixels import as_native_array

_SLICE_AXES = "TZIQ"  # Time, depth, and tifffile's two names for an axis without metadata.
MAX_UNNAMED_CHANNELS = 4  # An unnamed axis of up to this length holds channels, not slices.


class PlaneCounts(NamedTuple):
    time_points: int = 1
    depth: int = 1  # Includes an unnamed axis.
    is_named: bool = False  # Whether the file's metadata declares the slices as such.
    has_channels: bool = False  # Whether it has several planes that are not RGB or alpha.

    @property
    def slice_count(self) -> int:
        return self.time_points * self.depth

    @property
    def is_stack(self) -> bool:
        return self.slice_count > (1 if self.is_named else MAX_UNNAMED_CHANNELS)


def count_planes(file: object) -> PlaneCounts:
    """Read the axes of a TIFF file from its header. Any other ``file`` has one plane."""
    import tifffile

    if not isinstance(file, Path) or file.suffix.lower() not in (".tif", ".tiff"):
        return PlaneCounts()
    with translate_read_errors(str(file)), file.open("rb") as stream:
        if stream.read(2) not in (b"II", b"MM"):
            return PlaneCounts()
        stream.seek(0)
        with tifffile.TiffFile(stream, _multifile=False) as tiff:
            series, page = tiff.series[0], tiff.pages.first
            sizes = dict(zip(series.axes, series.shape, strict=True))
            has_alpha = any(page.extrasamples)  # 0 is an unspecified sample.
    is_grey = page.photometric in (0, 1, 3)  # White is zero, black is zero, or a palette.
    return PlaneCounts(
        sizes.get("T", 1),
        math.prod(
            size for axis, size in zip(series.axes, series.shape, strict=True) if axis in "ZIQ"
        ),
        is_named=not sizes.keys().isdisjoint("TZ"),
        has_channels=series.ndim > 2 and not has_alpha and is_grey,
    )


def read_slices(file: Path) -> np.ndarray:
    """Return the slices of a stack as NxHxWxC, in order of time and then of depth."""
    import tifffile

    with translate_read_errors(str(file)), tifffile.TiffFile(file, _multifile=False) as tiff:
        series = tiff.series[0]
        axes = series.axes
        height, width = (series.shape[axes.index(axis)] for axis in "YX")
        check_image_size(height, width, series.size // (height * width))
        order = sorted(range(len(axes)), key=lambda i: f"{_SLICE_AXES}YX{axes[i]}".index(axes[i]))
        slice_count = math.prod(series.shape[i] for i in order if axes[i] in _SLICE_AXES)
        pixels = series.asarray().transpose(order).reshape(slice_count, height, width, -1)
    return as_native_array(pixels)
