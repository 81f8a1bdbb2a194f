"""Read TIFF, OME-TIFF and Aperio SVS files with tifffile."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from vgcn.io import source
from vgcn.io.errors import (
    UnsupportedImageError,
    check_image_size,
    reject_as_unsupported,
    translate_read_errors,
)
from vgcn.io.files import ImageFile
from vgcn.io.pixels import apply_orientation, as_native_array
from vgcn.io.source import ArraySource, ImageInfo, ImageSource, mask_non_finite
from vgcn.io.tiff_colours import convert_samples
from vgcn.io.tiff_scale import read_pixel_sides
from vgcn.io.tiff_tiles import TiledTiffSource, can_read_windows
from vgcn.storage.ome import find_multi_file_image, has_links

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage, TiffPageSeries


def can_decode_with_tifffile(page: TiffPage) -> bool:
    """Return whether tifffile decodes ``page`` to the same pixels as GDAL and OpenSlide."""
    from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF

    is_jpeg = page.compression == COMPRESSION.JPEG
    if (
        (is_jpeg and page.samplesperpixel > 1 and page.planarconfig != PLANARCONFIG.CONTIG)
        or page.photometric == PHOTOMETRIC.CIELAB
        or (page.photometric == PHOTOMETRIC.YCBCR and not is_jpeg)
    ):
        return False
    unreliable = COMPRESSION.OJPEG, COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB
    return page.compression in TIFF.DECOMPRESSORS and page.compression not in unreliable


@contextmanager
def open_tiff_file(file: ImageFile) -> Iterator[TiffFile]:
    """Open ``file`` with tifffile, which may follow only the links that have been checked."""
    from tifffile import TiffFile

    path = Path(file.name)
    with file.open() as stream, TiffFile(stream, name=path.name, _multifile=False) as tiff:
        if not tiff.pages:
            raise EOFError("it has no image file directory")
        image = None
        if tiff.pages.first.is_ome:
            with reject_as_unsupported():
                if file.data is None:
                    image = find_multi_file_image(path, tiff.pages.first.description)
                elif tiff.series[0].kind != "ome" and has_links(tiff.pages.first.description):
                    raise ValueError("it refers to other OME-TIFF files. Pass its path.")
        if not image:
            yield tiff
            return
    with TiffFile(path.absolute(), omexml=image.xml) as tiff:
        yield tiff


def open_tiff(file: ImageFile, tiff: TiffFile, level: int = 0) -> ImageSource:
    """Open one pyramid ``level`` of the first series in ``tiff``."""
    from tifffile import PHOTOMETRIC, TIFF

    _check_not_truncated(tiff)
    levels = tiff.series[0].levels
    page, base_page = levels[level].keyframe, levels[0].keyframe
    if page.compression not in TIFF.DECOMPRESSORS:
        raise UnsupportedImageError(
            "its compression is not supported. Save it with LZW or Deflate."
        )
    if page.dtype is None or page.dtype.kind not in "buif":
        raise UnsupportedImageError("its samples are not real numbers. Save their magnitude.")
    pixel_width, pixel_height = read_pixel_sides(tiff)
    info = ImageInfo(
        file.name,
        (base_page.imagelength, base_page.imagewidth),
        is_slide=page.is_tiled,
        is_rgb=page.photometric > PHOTOMETRIC.MINISBLACK,
        colours=(0, 1, 2) if page.photometric == PHOTOMETRIC.RGB else None,
    ).with_pixel_sides(pixel_width, None if file.is_legacy else pixel_height)
    series = levels[level]
    if len(levels) == 1 and not file.is_legacy:
        series = _stack_plain_pages(file, tiff, series)
    if "Z" in series.axes or "T" in series.axes:
        _warn_about_extra_planes(file.name)
    if can_read_windows(series) and (
        page.is_tiled or page.imagelength * page.imagewidth > source.MAX_IN_MEMORY_PIXELS
    ):
        image: ImageSource = TiledTiffSource(info, file, series)
    else:
        pixels = convert_samples(_read_samples(series), page, file, is_full_image=True)
        pixels = as_native_array(apply_orientation(pixels, page.tags.valueof("Orientation")))
        info = info if level else info._replace(full_shape=pixels.shape[:2])
        image = ArraySource(info, *mask_non_finite(pixels, None))
    if len(levels) > 1 and not level:
        scales = (series.keyframe.imagewidth / base_page.imagewidth for series in levels)
        image.levels = [
            (scale * image.shape[1], partial(_open_level, file, index))
            for index, scale in enumerate(scales)
        ]
    return image


def _open_level(file: ImageFile, level: int) -> ImageSource:
    with translate_read_errors(file.name), open_tiff_file(file) as tiff:
        return open_tiff(file, tiff, level)


def _stack_plain_pages(file: ImageFile, tiff: TiffFile, series: TiffPageSeries) -> TiffPageSeries:
    """Return equally sized pages as channels, unless metadata says what they are."""
    from tifffile import PHOTOMETRIC, TiffPageSeries

    first = series.keyframe
    if series.kind not in ("generic", "uniform", "shaped") or not tiff.pages.is_multipage:
        return series
    if series.kind == "shaped" and len(series) > 1 and "S" not in first.axes:
        return series  # tifffile recorded the shape of the array.
    pages = [
        page
        for page in (frame.aspage() for frame in tiff.pages)
        if page.shape == first.shape and not (page.is_reduced or page.is_mask)
    ]
    if len(pages) < 2 or set(series.axes) & set("CZT"):
        return series
    if first.photometric > PHOTOMETRIC.MINISBLACK and first.axes != "YX":
        _warn_about_extra_planes(file.name)  # Pages in colour are the frames of an animation.
        return series
    if first.axes != "YX" or len({page.hash for page in pages}) > 1:
        raise UnsupportedImageError(
            f"it has {len(pages)} pages that differ in format or have several samples, so they "
            "cannot be read as channels. Save each page as a file."
        )
    return TiffPageSeries(pages, (len(pages), *first.shape), first.dtype, "CYX")


@lru_cache(maxsize=1024)  # Training opens each image several times.
def _warn_about_extra_planes(name: str) -> None:
    logging.getLogger("vgcn").warning("Reading only the first slice or frame of %s.", name)


def _check_not_truncated(tiff: TiffFile) -> None:
    """Raise `EOFError` for a truncated file, of which tifffile would return the remaining data."""
    handle, first_page = tiff.filehandle, tiff.pages.first
    pyramid_pages = list(first_page.pages or ()) if first_page.subifds else []
    if len(pyramid_pages) < len(first_page.subifds or ()):
        raise EOFError("its last pyramid levels are missing")
    for page in (first_page, *pyramid_pages, *([tiff.pages[-1]] if first_page.is_tiled else [])):
        if np.add(page.dataoffsets, page.databytecounts).max() > handle.size:
            raise EOFError("its pixel data extends past the end of the file")
    # In a complete file, the offset to the next page is zero after the last page.
    handle.seek(cast(int, tiff.pages.next_page_offset))
    if any(handle.read(tiff.tiff.offsetsize)):
        raise EOFError("its last pages are missing")
    # The tag that maps pages to bands can be stored last, and tifffile drops it if it is truncated.
    handle.seek(first_page.offset)
    (tag_count,) = struct.unpack(tiff.tiff.tagnoformat, handle.read(tiff.tiff.tagnosize))
    if tiff.pages.is_multipage and len(first_page.tags) < tag_count:
        raise EOFError("some of its tags are missing")


def _read_samples(series: TiffPageSeries) -> np.ndarray:
    """Return the HxWxS samples at the first time point and depth, from one page or several."""
    page, axes = series.keyframe, series.axes
    if axes == "QYX":
        # The array has no axis names, so the shorter of its first and last axes holds the bands.
        axes = "CYX" if series.shape[0] <= series.shape[2] else "YXC"
    has_page_per_band = any(axis in axes and axis not in page.axes for axis in "CS")
    container: TiffPage | TiffPageSeries = series if has_page_per_band else page
    axes = axes if has_page_per_band else page.axes

    height, width = (container.shape[axes.index(axis)] for axis in "YX")
    check_image_size(height, width, container.size // (height * width))
    samples = container.asarray()[tuple(slice(None if axis in "YXCS" else 1) for axis in axes)]
    samples = np.moveaxis(samples, (axes.index("Y"), axes.index("X")), (0, 1))
    return samples.reshape(height, width, -1)
