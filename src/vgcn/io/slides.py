"""Read whole-slide images in vendor formats with OpenSlide."""

from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import openslide

from vgcn._threads import map_in_order
from vgcn.io.errors import UnsupportedImageError
from vgcn.io.files import ImageFile
from vgcn.io.source import ImageInfo, ImageSource, Window, mask_non_finite

TILE_SIDE = 1024  # Pixels. Each thread reads one tile at a time.


def detect_vendor(file: ImageFile) -> str | None:
    return openslide.OpenSlide.detect_format(file.name) if file.data is None else None


def open_slide(file: ImageFile) -> ImageSource:
    """Open a slide, cropped to the bounds of the scanned area as in QuPath."""
    if file.data is not None:
        raise UnsupportedImageError("a slide of this format must be a file on disk. Pass its path.")
    try:
        slide = openslide.OpenSlide(file.name)
    except openslide.OpenSlideError as error:
        raise UnsupportedImageError(
            f"OpenSlide cannot open it ({error}). Check that the slide and its companion files "
            "are complete, or export it as OME-TIFF."
        ) from error
    full_bounds = {"x": 0, "y": 0, "width": slide.dimensions[0], "height": slide.dimensions[1]}
    left, top, width, height = (
        int(slide.properties.get(f"openslide.bounds-{key}", default))
        for key, default in full_bounds.items()
    )
    pixel_width = pixel_height = None
    with suppress(KeyError, ValueError):
        pixel_width = float(slide.properties[openslide.PROPERTY_NAME_MPP_X]) or None
        pixel_height = float(slide.properties[openslide.PROPERTY_NAME_MPP_Y])
    info = ImageInfo(file.name, (height, width), is_slide=True).with_pixel_sides(
        pixel_width, None if file.is_legacy else pixel_height
    )
    open_level = partial(SlideSource, info, slide, (left, top), file.threads)
    source = open_level(0)
    source.levels = [
        (width / downsample, partial(open_level, level))
        for level, downsample in enumerate(slide.level_downsamples)
    ]
    return source


class SlideSource(ImageSource):
    """One pyramid level of a slide. Unscanned pixels are invalid."""

    def __init__(
        self,
        info: ImageInfo,
        slide: openslide.OpenSlide,
        origin: tuple[int, int],
        threads: int,
        level: int,
    ) -> None:
        self._slide, self._origin, self._threads, self._level = slide, origin, threads, level
        self._downsample = slide.level_downsamples[level]
        height, width = (max(1, round(side / self._downsample)) for side in info.full_shape)
        super().__init__(info, (height, width, 3), np.dtype(np.uint8), TILE_SIDE // 2)

    def _read(self, rows: range, columns: range) -> Window:
        rgba = np.empty((len(rows), len(columns), 4), np.uint8)

        def read_tile(corner: tuple[int, int]) -> None:
            tile = rgba[corner[0] : corner[0] + TILE_SIDE, corner[1] : corner[1] + TILE_SIDE]
            left = self._origin[0] + round(columns[corner[1]] * self._downsample)
            top = self._origin[1] + round(rows[corner[0]] * self._downsample)
            tile[...] = np.asarray(
                self._slide.read_region((left, top), self._level, tile.shape[1::-1])
            )

        corners = list(product(range(0, len(rows), TILE_SIDE), range(0, len(columns), TILE_SIDE)))
        list(map_in_order(read_tile, corners, self._threads))
        pixels, valid = np.ascontiguousarray(rgba[..., :3]), rgba[..., 3] != 0
        pixels[~valid] = 255
        return mask_non_finite(pixels, valid)
