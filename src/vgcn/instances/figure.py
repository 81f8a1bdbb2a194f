"""The picture of an image beside its outlined objects."""

import math
from pathlib import Path
from typing import IO

import numpy as np

from vgcn.graphs.pooling import LabelMap
from vgcn.instances.table import measure_pixel_sides
from vgcn.io.resample import resample_source
from vgcn.io.source import ImageSource, mask_non_finite
from vgcn.viz.classes import MAX_SIDE_PIXELS, save_map

STRETCH_PERCENTILES = (0.5, 99.5)


def save_figure(
    file: Path | IO[bytes],
    format: str,
    source: ImageSource,
    labels: LabelMap,
    class_indices: np.ndarray,
    colours: np.ndarray,
    captions: dict[int, str],
) -> None:
    info, pixel_width = source.info, None
    if info.pixel_size:
        sides = measure_pixel_sides(info, np.array([info.full_shape[::-1]]) / 2)
        pixel_width = sides[0, 0] * info.full_shape[1] / source.shape[1]
    save_map(
        file,
        _read_preview(source),
        labels,
        np.append(class_indices, 0),  # For the label -1, also if there are no objects.
        colours,
        captions,
        hatched=None,
        pixel_size=pixel_width,
        format=format,
        outlined=True,
    )


def _read_preview(source: ImageSource) -> np.ndarray:
    """Return up to three bands of a downsampled ``source``, as uint8."""
    step = math.ceil(max(source.shape[:2]) / MAX_SIDE_PIXELS)
    height, width = (math.ceil(length / step) for length in source.shape[:2])
    preview = resample_source(source.open_coarsest_level(width), (height, width), 1)
    pixels, valid = mask_non_finite(*preview.read())
    pixels = pixels[..., list(source.info.colours or range(min(source.shape[2], 3)))]
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float32)
    low, high = np.percentile(values if valid is None else values[valid], STRETCH_PERCENTILES)
    return np.nan_to_num(np.interp(values, (low, high), (0, 255))).astype(np.uint8)
