"""Choose the resolution at which an image is read for a graph set or a model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from vgcn.io.errors import PixelError
from vgcn.io.images import ImageLike, open_source
from vgcn.io.source import ImageSource
from vgcn.settings.inputs import InputContract, ReadOptions
from vgcn.settings.option_format import format_flag, format_option, select_wording
from vgcn.settings.units import format_length

SCALE_TOLERANCE = 0.02  # Relative. Resampling by less would only blur the image.
WORKING_SIZE_TOLERANCE = 0.1  # Relative, per side. An image this close is not resized.
MPP_TOLERANCE = 0.1  # Relative, between the `mpp` option and a recorded pixel size.
MAX_AREA_RATIO = 9  # To the largest training image. Accuracy drops fast beyond 3 times the side.
MIN_AREA_RATIO = 1 / 64  # To the smallest training image.
MAX_TILE_PIXELS = 2**20  # Larger training images are entire slides or scenes, not tiles.
SIZE_SAMPLE_COUNT = 9  # Images from across a set.


class ImageSizes(NamedTuple):
    side: float  # Of a square with as many pixels as the median image.
    pixel_size: float | None  # The median, if all the images state one.
    is_slide: bool


def sample_image_sizes(images: Sequence[ImageLike] | np.ndarray) -> ImageSizes:
    """Return the typical size of ``images`` at full resolution, from a few of them."""
    infos = []
    for index in np.unique(np.linspace(0, len(images) - 1, SIZE_SAMPLE_COUNT).astype(int)):
        with suppress(ValueError):  # An invalid file is reported when it is read.
            infos.append(open_source(images[index], -1).info)
    area = (sorted(math.prod(info.full_shape) for info in infos) or [1])[len(infos) // 2]
    pixel_sizes = sorted(info.pixel_size or 0 for info in infos) or [0]
    is_slide = any(info.is_slide for info in infos) and area > MAX_TILE_PIXELS
    return ImageSizes(
        math.sqrt(area), pixel_sizes[len(infos) // 2] if pixel_sizes[0] else None, is_slide
    )


def choose_size(
    source: ImageSource, contract: InputContract, read_options: ReadOptions
) -> tuple[ImageSource, tuple[int, int]]:
    """Return the pyramid level of ``source`` to read, and the height and width to resample to."""
    if read_options.level is not None:
        full_width = source.shape[1]
        source = source.open_level(read_options.level)
        if not source.info.pixel_size:  # The level is taken to have the scale of the model.
            level_size = contract.pixel_size and contract.pixel_size * source.shape[1] / full_width
            source.info = source.info._replace(pixel_size=read_options.mpp or level_size)
        scale, tolerance = 1.0, 0.0
    elif pixel_sizes := _resolve_pixel_sizes(source, contract, read_options):
        source.info = source.info._replace(pixel_size=pixel_sizes[0])
        scale, tolerance = pixel_sizes[0] / pixel_sizes[1], SCALE_TOLERANCE
    else:
        if contract.level and source.info.is_file:
            source = source.open_level(contract.level)
        keep_size = source.info.is_slide and _is_too_large_to_resize(source.area, contract)
        scale = 1.0 if keep_size else compute_resize_factor(source.area, contract)
        tolerance = WORKING_SIZE_TOLERANCE
        if not source.info.pixel_size and scale == 1 and (mpp := read_options.mpp or contract.mpp):
            source.info = source.info._replace(pixel_size=mpp)
    height, width = source.shape[:2]
    if scale != 1:
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
        source = source.open_coarsest_level(width * (1 - tolerance))
        if (
            abs(source.shape[1] / width - 1) <= tolerance
            and abs(source.shape[0] / height - 1) <= tolerance
        ):
            height, width = source.shape[:2]
    if not read_options.for_map:
        _check_area(source, height, width, contract)
    return source, (height, width)


def compute_resize_factor(area: int, contract: InputContract) -> float:
    """Return the scale factor for ``area`` pixels when the pixel sizes cannot be compared."""
    pixel_format = contract.pixel_format
    min_area = max_area = target_area = (contract.working_size or 0) ** 2
    if not target_area:  # The training images were not resized, so any of their sizes is valid.
        if not (pixel_format and pixel_format.area_range and pixel_format.tile_shape):
            return 1.0
        min_area, max_area = pixel_format.area_range
        target_area = math.prod(pixel_format.tile_shape)
    is_in_range = (
        min_area * (1 - WORKING_SIZE_TOLERANCE) ** 2
        <= area
        <= max_area * (1 + WORKING_SIZE_TOLERANCE) ** 2
    )
    return 1.0 if is_in_range else math.sqrt(target_area / area)


def _is_too_large_to_resize(area: int, contract: InputContract) -> bool:
    """Return whether a slide or scene of ``area`` pixels is too large to treat as one tile."""
    pixel_format = contract.pixel_format
    if not (pixel_format and pixel_format.tile_shape):
        return area > MAX_TILE_PIXELS
    tile_area = math.prod(pixel_format.tile_shape)
    max_area = pixel_format.area_range[1] if pixel_format.area_range else tile_area
    return tile_area > MAX_TILE_PIXELS or area > MAX_AREA_RATIO * max_area


def _check_area(source: ImageSource, height: int, width: int, contract: InputContract) -> None:
    """Raise `PixelError` if ``height * width`` is far outside the areas of the training tiles."""
    pixel_format = contract.pixel_format
    if not (pixel_format and pixel_format.tile_shape):
        return
    tile_height, tile_width = pixel_format.tile_shape
    area, area_range = height * width, pixel_format.area_range
    is_too_large = (area_range or source.info.is_slide) and _is_too_large_to_resize(area, contract)
    is_too_small = area_range and area < MIN_AREA_RATIO * area_range[0]
    if tile_height * tile_width <= MAX_TILE_PIXELS and (is_too_large or is_too_small):
        pixel_size = contract.pixel_size if source.pixel_size else None
        resolution = f" at {format_length(pixel_size)} per pixel" if pixel_size else ""
        map_call = select_wording("vgcn predict --map", "model.map(image)")
        advice = (
            f"Use sliding-window inference: {map_call}" if is_too_large else "Check its pixel size"
        )
        raise PixelError(
            f"is {width}x{height}{resolution}, but a typical training image was "
            f"{tile_width}x{tile_height}. {advice}."
        )


def _resolve_pixel_sizes(
    source: ImageSource, contract: InputContract, read_options: ReadOptions
) -> tuple[float, float] | None:
    """Return the pixel sizes of the image and the model in microns, or None if one is unknown.

    ``read_options.mpp`` supplies whichever is missing. Neither is ever estimated.
    """
    image_size, model_size, mpp = source.pixel_size, contract.pixel_size, read_options.mpp
    # A segmenter has no tile shape. It reads any image as it is, and needs `mpp` only for areas.
    is_segmenter = contract.pixel_format and not contract.pixel_format.tile_shape
    if image_size and model_size:
        if mpp and min(abs(mpp / image_size - 1), abs(mpp / model_size - 1)) > MPP_TOLERANCE:
            raise PixelError(
                f"states {format_length(image_size)} per pixel and the model "
                f"{format_length(model_size)}, so {format_flag('mpp')} {format_length(mpp)} "
                f"is neither's pixel size. Omit it, or set {format_flag('level')}."
            )
        return image_size, model_size
    if mpp and (image_size or model_size):
        return image_size or mpp, model_size or mpp
    if not read_options.for_map and (not mpp or is_segmenter):
        return None
    level_advice = f"{format_option('level', 0)} if the image has the scale of the training images"
    if image_size:
        raise PixelError(
            f"has {format_length(image_size)} per pixel, but the model's scale is unknown. Set "
            f"the pixel size of the training images with {format_option('mpp')}, or {level_advice}."
        )
    if model_size:
        raise PixelError(
            f"states no scale, and the model's is {format_length(model_size)} per pixel. Set the "
            f"pixel size of the image with {format_option('mpp')}, or {level_advice}."
        )
    raise PixelError(
        f"states no scale, nor does the model, so {format_flag('mpp')} cannot relate them. "
        f"Set {level_advice}."
    )
