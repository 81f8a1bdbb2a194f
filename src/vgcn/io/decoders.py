"""Select the decoder of an image file from its signature and, for a TIFF, from its tags."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from vgcn.io import photos
from vgcn.io.errors import UnsupportedImageError, translate_read_errors
from vgcn.io.files import ImageFile
from vgcn.io.listing import find_combined_images
from vgcn.io.source import ImageSource
from vgcn.io.tiff import can_decode_with_tifffile, open_tiff, open_tiff_file
from vgcn.storage.band_files import (
    SAFE_SUFFIX,
    SCENE_SUFFIX,
    STACK_SUFFIX,
    is_image_directory,
    is_virtual_scene,
    list_candidate_files,
)

if TYPE_CHECKING:
    from tifffile import TiffPage

# Suffixes that identify image files in a directory listing.
PHOTO_SUFFIXES = (
    ".png .jpg .jpeg .jpe .jfif .webp .bmp .gif .avif .heic .heif .hif .pbm .pgm .ppm .pnm"
)
RASTER_SUFFIXES = ".tif .tiff .btf .tf2 .tf8 .gtif .gtiff .geotiff .cog .qptiff .jp2 .j2k .jpf .jpx"
SLIDE_SUFFIXES = ".svs .ndpi .scn .bif .mrxs .vms .vmu .svslide .dcm .czi"
# Unsupported formats are listed too, so that they cause an error instead of being skipped.
UNSUPPORTED_SUFFIXES = (
    ".jxl .vsi .isyntax .nd2 .lif .lsm .oib .kfb .sdpc .sid .ecw .psd .dng .cr2 .nef .exr"
)
IMAGE_SUFFIXES = tuple(
    f"{PHOTO_SUFFIXES} {RASTER_SUFFIXES} {SLIDE_SUFFIXES} {UNSUPPORTED_SUFFIXES} .vrt".split()
)

# GeoTIFF's scale, tie points, matrix and keys; GDAL's metadata and no-data value; RPCs.
GDAL_TAGS = (33550, 33922, 34264, 34735, 42112, 42113, 50844)


def open_file(file: ImageFile) -> ImageSource:
    """Open ``file`` with the decoder that matches its first 32 bytes."""
    with translate_read_errors(file.name):
        try:
            with file.open() as stream:
                header = stream.read(32)
        except OSError:
            if source := _open_multi_file_image(file):
                return source
            raise
        if not header:
            raise EOFError("the file is empty")
        for signature, decoder in _DECODERS.items():
            if re.match(signature, header, re.DOTALL):
                return decoder(file)
        if Path(file.name).suffix.lower() in SLIDE_SUFFIXES.split():
            return _open_slide(file)
        if file.name.lower().endswith(".vrt"):
            return _open_scene(file, "VRT")
        raise UnsupportedImageError("its format is not supported. Convert it to PNG, JPEG or TIFF.")


def _open_multi_file_image(file: ImageFile) -> ImageSource | None:
    """Open a virtual scene, or a directory that holds one. Return None for any other path."""
    path = Path(file.name)
    if not (is_virtual_scene(path) or path.is_dir()):
        return None
    from vgcn.io.band_stacks import open_band_files, stack_sources

    if not path.is_dir():
        return open_band_files(file, open_file)
    is_product = path.suffix.lower() == SAFE_SUFFIX
    directories = sorted(path.glob("GRANULE/*/IMG_DATA")) if is_product else [path]
    images = [image for directory in directories for image in _list_images(directory)]
    if path.suffix.lower() == STACK_SUFFIX and images:
        members = [open_file(file._replace(name=str(image), min_bands=0)) for image in images]
        return stack_sources(file.name, members)
    if len(images) == 1 and images[0].suffix == SCENE_SUFFIX:
        source = open_band_files(file._replace(name=str(images[0])), open_file)
        source.info = source.info._replace(name=file.name)
        return source
    if is_image_directory(path):
        raise UnsupportedImageError(f"it contains {len(images)} scenes. Check that it is complete.")
    return None


def _list_images(directory: Path) -> list[Path]:
    """List the images and the subdirectories of ``directory``, in natural sort order."""
    paths = list_candidate_files(directory)
    files = sorted(path for path in paths if path.name.lower().endswith(IMAGE_SUFFIXES))
    scenes, parts = find_combined_images(directory, files)
    subdirectories = set(filter(Path.is_dir, paths)) - {path.parent for path in paths}
    return sorted(
        {*scenes, *files, *subdirectories} - parts,
        key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name),
    )


def _open_photo(
    file: ImageFile, decoder: Callable[[ImageFile], ImageSource], driver: str
) -> ImageSource:
    return _open_scene(file, driver) if not file.is_legacy and file.has_sidecar() else decoder(file)


def _open_scene(file: ImageFile, driver: str) -> ImageSource:
    from vgcn.io.scenes import open_scene

    return open_scene(file, driver)


def _open_slide(file: ImageFile) -> ImageSource:
    from vgcn.io.slides import open_slide

    return open_slide(file)


def _dispatch_tiff(file: ImageFile) -> ImageSource:
    """Open a TIFF with tifffile, GDAL or OpenSlide, depending on the tags of its first page."""
    with open_tiff_file(file) as tiff:
        page = tiff.pages.first
        if page.is_ome or page.is_imagej or page.is_qpi:
            return open_tiff(file, tiff)
        if any(tag in page.tags for tag in GDAL_TAGS) or file.has_sidecar():
            return _open_scene(file, "GTiff")
        if _is_vendor_slide(file, page):
            return _open_slide(file)
        if can_decode_with_tifffile(page) and not (
            tiff.pages.is_multipage and tiff.pages.get(1).aspage().is_mask
        ):
            return open_tiff(file, tiff)
        return _open_slide(file) if page.is_svs else _open_scene(file, "GTiff")


def _is_vendor_slide(file: ImageFile, page: TiffPage) -> bool:
    """Return whether a TIFF has a vendor layout that needs OpenSlide. DICOM can be TIFF too."""
    if page.is_ndpi or page.is_scn or page.is_bif or page.is_philips:
        return True
    if not page.is_tiled or page.is_svs or page.software.startswith("tifffile"):
        return False
    from vgcn.io.slides import detect_vendor

    return detect_vendor(file) not in (None, "generic-tiff")


# Each key is a regular expression for the start of the file.
_DECODERS: dict[bytes, Callable[[ImageFile], ImageSource]] = {
    rb"\xff\xd8": partial(_open_photo, decoder=photos.JpegSource, driver="JPEG"),
    rb"\x89PNG": partial(_open_photo, decoder=photos.open_png, driver="PNG"),
    rb"II[*+]\x00|MM\x00[*+]": _dispatch_tiff,
    rb"RIFF....WEBP": partial(photos.open_with_pillow, plugin_name="WebP"),
    rb"BM": partial(photos.open_with_pillow, plugin_name="Bmp"),
    rb"GIF8": partial(photos.open_with_pillow, plugin_name="Gif"),
    rb"P[1-6f]\s": partial(photos.open_with_pillow, plugin_name="Ppm"),
    rb"....ftyp(....)*?avi[fs]": partial(photos.open_with_pillow, plugin_name="Avif"),
    rb"....ftyp(hei|hev|m[is]f1)": photos.open_heic,
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": partial(_open_scene, driver="JP2OpenJPEG"),
}
