"""Decode photo and graphics formats, which do not support windowed reads."""

import logging
import math
import os
from collections.abc import Callable
from importlib import import_module
from threading import Lock
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from vgcn.io.errors import UnsupportedImageError, check_image_size, translate_read_errors
from vgcn.io.files import ImageFile
from vgcn.io.pixels import UINT8, apply_orientation, as_native_array, flatten_alpha, get_full_scale
from vgcn.io.source import FULL_SLICE, ArraySource, ImageInfo, ImageSource, Window, mask_non_finite

# Without a handler, these libraries print warnings for valid files, such as any interlaced PNG.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_size_limit_lock = Lock()  # Guards changes to Pillow's global MAX_IMAGE_PIXELS.
if hasattr(os, "register_at_fork"):  # A child process must not inherit the lock while it is held.
    os.register_at_fork(
        before=_size_limit_lock.acquire,
        after_in_parent=_size_limit_lock.release,
        after_in_child=_size_limit_lock.release,
    )
_PNG_BIT_DEPTH_OFFSET = 24  # Bytes from the start of the file.
# Pillow modes that map to an array without colour conversion.
_ARRAY_MODES = {"L", "LA", "La", "RGB", "RGBA", "RGBa", "I", "I;16", "I;16B", "I;16L", "I;16N", "F"}


def from_pillow(image: Image.Image, min_bands: int = 0) -> np.ndarray:
    """Return HxWxC greyscale or RGB pixels, with the orientation applied and alpha composited."""
    orientation = _read_orientation(image)
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode not in _ARRAY_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.atleast_3d(np.asarray(image))
    if "transparency" in image.info and image.mode[-1] not in "Aa":
        opaque = (pixels != image.info["transparency"]).any(axis=2, keepdims=True)
        pixels = np.dstack([pixels, opaque * pixels.dtype.type(get_full_scale(pixels.dtype))])
    return apply_orientation(
        _remove_alpha(pixels, min_bands, premultiplied=image.mode[-1] == "a"), orientation
    )


def _remove_alpha(pixels: np.ndarray, min_bands: int, *, premultiplied: bool = False) -> np.ndarray:
    if pixels.shape[2] not in (2, 4) or pixels.shape[2] <= min_bands:
        return pixels
    return flatten_alpha(pixels[..., :-1], pixels[..., -1:], premultiplied=premultiplied)


def _read_orientation(image: Image.Image) -> int | None:
    # Load first: a PNG can store EXIF after its pixels, and Pillow orients a TIFF while loading.
    image.load()
    return image.getexif().get(ExifTags.Base.Orientation)


def _open_header(plugin: Callable[[BinaryIO], Image.Image], stream: BinaryIO) -> Image.Image:
    # `Image.open` would apply Pillow's size limit, which is lower and can only be set globally.
    image = plugin(stream)
    check_image_size(image.height, image.width)
    return image


def _open_jpeg_without_size_limit(stream: BinaryIO) -> Image.Image:
    """Read the header with Pillow's size limit off. Since 13.1, the JPEG plugin applies it too."""
    with _size_limit_lock:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return JpegImageFile(stream)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _import_plugin(name: str) -> Callable[[BinaryIO], Image.Image]:
    return getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")


def _make_source(file: ImageFile, pixels: np.ndarray) -> ImageSource:
    return ArraySource(
        ImageInfo(file.name, pixels.shape[:2]), *mask_non_finite(as_native_array(pixels), None)
    )


def open_with_pillow(file: ImageFile, plugin_name: str) -> ImageSource:
    """Decode the first frame of ``file`` with the Pillow plugin ``plugin_name``."""
    try:
        with file.open() as stream:
            image = _open_header(_import_plugin(plugin_name), stream)
            return _make_source(file, from_pillow(image, file.min_bands))
    except Image.DecompressionBombError as error:
        raise UnsupportedImageError(
            "it is too large for a file of its format. Save it as PNG or TIFF, or downsample it."
        ) from error


def open_png(file: ImageFile) -> ImageSource:
    with file.open() as stream:
        image = _open_header(_import_plugin("Png"), stream)
        stream.seek(_PNG_BIT_DEPTH_OFFSET)
        bit_depth = stream.read(1)[0]
        # Pillow truncates 16-bit colour to 8 bits, and ignores the colour key of low-depth grey.
        is_16_bit_colour = bit_depth == 16 and image.mode != "I;16"
        has_low_depth_key = bit_depth < 8 and image.mode == "L" and "transparency" in image.info
        if not (is_16_bit_colour or has_low_depth_key):
            return _make_source(file, from_pillow(image, file.min_bands))

        import imagecodecs

        orientation = _read_orientation(image)
        stream.seek(0)
        pixels = _remove_alpha(imagecodecs.png_decode(stream.read()), file.min_bands)
        return _make_source(file, apply_orientation(pixels, orientation))


def open_heic(file: ImageFile) -> ImageSource:
    """Decode a HEIC file. libheif applies the orientation."""
    import pi_heif

    with file.open() as stream:
        image = pi_heif.open_heif(stream, convert_hdr_to_8bit=False)
    check_image_size(*image.size[::-1])
    pixels = np.atleast_3d(np.asarray(image))[:, : image.size[0]]
    return _make_source(
        file, _remove_alpha(pixels, file.min_bands, premultiplied=image.premultiplied_alpha)
    )


class JpegSource(ImageSource):
    """A JPEG that is decoded on first read, at 1/2, 1/4 or 1/8 scale if that is sufficient."""

    is_large = False

    def __init__(self, file: ImageFile) -> None:
        with file.open() as stream:
            self._file = file._replace(data=stream.read())
        self._image = _open_header(_open_jpeg_without_size_limit, self._file.open())
        self.orientation = self._image.getexif().get(ExifTags.Base.Orientation)
        self._is_transposed = self.orientation in (5, 6, 7, 8)
        self.info, self.dtype = ImageInfo(file.name, (self.shape[0], self.shape[1])), UINT8
        self._decoded: Window | None = None

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        height, width = self._image.size if self._is_transposed else self._image.size[::-1]
        return height, width, 1 if self._image.mode == "L" else 3

    def open_coarsest_level(self, min_width: float) -> ImageSource:
        if 2 * min_width > self.shape[1]:
            return self
        reduced = JpegSource(self._file)
        reduced.info = self.info
        scale = min_width / self.shape[1]
        width, height = (max(1, math.floor(side * scale)) for side in self._image.size)
        reduced._image.draft(None, (width, height))
        return reduced

    def read(self) -> Window:
        if self._decoded is None:
            with translate_read_errors(self.info.name):
                self._decoded = Window(as_native_array(from_pillow(self._image)))
        return self._decoded

    def read_window(self, rows: slice = FULL_SLICE, columns: slice = FULL_SLICE) -> Window:
        return self.read().crop(rows, columns)
