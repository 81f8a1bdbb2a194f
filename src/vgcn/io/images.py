"""Convert files, arrays, Pillow images and tensors to an `ImageSource` or an HxWxC array."""

import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, BinaryIO, TypeIs

import numpy as np
from PIL import Image

from vgcn.io.decoders import open_file
from vgcn.io.files import ImageFile
from vgcn.io.photos import from_pillow
from vgcn.io.pixels import UINT8, as_native_array
from vgcn.io.source import ArraySource, ImageInfo, ImageSource
from vgcn.storage.files import is_path

if TYPE_CHECKING:
    import torch

type FileLike = str | os.PathLike[str] | bytes | bytearray | BinaryIO
type ImageLike = np.ndarray | Image.Image | torch.Tensor | FileLike | ImageSource

MAX_INFERRED_CHANNELS = 16  # A longer axis is probably spatial, unless it is the shortest.
_CHANNELS_LAST_PERMUTATIONS = (1, 2, 0), (0, 2, 1), (0, 1, 2)  # Indexed by channel_axis.


def read_image(path: str | os.PathLike[str] | bytes | BinaryIO) -> np.ndarray:
    """Read an image file as a contiguous HxWxC array.

    The EXIF orientation is applied, transparency is composited, and palettes and CMYK are
    converted to RGB. Only the first frame of an animation is read. Values and band order are
    those stored in the file.

    Args:
        path: The path of the file, its bytes, or a file object opened in binary mode.

    Returns:
        The pixels in the dtype of the file, or as uint8 if it has fewer than 8 bits per sample.

    Raises:
        ValueError: If the file is missing, unsupported, too large or damaged.

    Examples:
        >>> import vgcn
        >>> from PIL import Image
        >>> Image.new("RGB", (6, 4), "red").save("red.png")
        >>> vgcn.read_image("red.png").shape
        (4, 6, 3)
    """
    return as_native_array(open_source(path).read().pixels)


def open_source(
    image: object,
    channel_axis: int | None = None,
    threads: int = 1,
    min_bands: int = 0,
    is_legacy: bool = False,
) -> ImageSource:
    """Open a file, or any other input that `as_image` accepts, at full resolution."""
    if type(image) is not np.ndarray and not _is_tensor(image) and _is_file(image):
        if is_path(image):
            return open_file(ImageFile(os.fspath(image), None, threads, min_bands, is_legacy))
        return open_file(ImageFile("The image", _read_bytes(image), threads, min_bands, is_legacy))
    pixels, valid = as_image(image, channel_axis), None
    if type(pixels) is not np.ndarray:  # A masked array.
        invalid = np.asarray(np.ma.getmaskarray(pixels).any(axis=2))
        pixels, valid = np.ma.getdata(pixels), ~invalid if invalid.any() else None
    return ArraySource(_make_array_info(pixels.shape), pixels, valid)


@lru_cache(maxsize=8)
def _make_array_info(shape: tuple[int, int, int]) -> ImageInfo:
    return ImageInfo("The image", shape[:2], is_file=False)


def _is_file(image: object) -> TypeIs[FileLike]:
    return is_path(image) or isinstance(image, bytes | bytearray) or hasattr(image, "read")


def _read_bytes(file: bytes | bytearray | BinaryIO) -> bytes:
    """Read ``file`` from its current position, and restore the position if it is seekable."""
    if isinstance(file, bytes | bytearray):
        return bytes(file)
    position = file.tell() if hasattr(file, "seekable") and file.seekable() else None
    if not isinstance(data := file.read(), bytes):
        raise ValueError(
            'A file object must return bytes. Open it with mode "rb", or pass its path.'
        )
    if position is not None:
        file.seek(position)
    return data


def as_image(image: object, channel_axis: int | None = None) -> np.ndarray:
    """Return ``image`` as an HxWxC array: a view where possible, and masked if the input is.

    Arrays are HxW or HxWxC and tensors are HxW or CxHxW, unless ``channel_axis`` is set. Files and
    Pillow images follow the rules of `read_image`. Booleans become 0 and 255.
    """
    if type(image) is not np.ndarray:
        if _is_tensor(image):
            array = _from_tensor(image)
            if channel_axis is None and array.ndim == 3:
                _check_layout(array.shape[::-1], array.shape, "CxHxW")
            return as_image(array, 0 if channel_axis is None else channel_axis)
        if isinstance(image, Image.Image):
            return as_image(from_pillow(image), -1)
        if _is_file(image):
            return as_native_array(open_source(image).read().pixels)
        image = _as_array(image)
    pixels = image if image.dtype is UINT8 else _as_numeric(image)
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    elif pixels.ndim != 3:
        raise ValueError(
            f"An image must have 2 or 3 axes (HxW or HxWxC), but its shape is {pixels.shape}."
        )
    elif channel_axis is not None:
        if channel_axis not in range(-3, 3):
            raise ValueError(f"channel_axis={channel_axis} is not one of the image's 3 axes.")
        pixels = pixels.transpose(_CHANNELS_LAST_PERMUTATIONS[channel_axis])
    elif pixels.shape[2] > 4:
        _check_layout(pixels.shape, pixels.shape, "HxWxC")
    if pixels.size == 0:
        raise ValueError(f"The image is empty: as HxWxC, its shape is {pixels.shape}.")
    return pixels


def _as_array(image: object) -> np.ndarray:
    return image if isinstance(image, np.ma.MaskedArray) else np.asarray(image)


def _check_layout(shape: tuple[int, ...], input_shape: tuple[int, ...], layout: str) -> None:
    """Raise `ValueError` if ``shape``, read as channels-last, probably has another layout."""
    height, width, channels = shape
    is_channels_first = height in (1, 3, 4) and width == channels >= 8
    if is_channels_first or (channels > MAX_INFERRED_CHANNELS and channels >= min(height, width)):
        raise ValueError(
            f"The shape {input_shape} would be read as {layout}, with {channels} channels. Set "
            "channel_axis to the axis of the channels. For a volume, pass its slices as a list."
        )


def as_images(
    images: np.ndarray | torch.Tensor | Iterable[ImageLike], channel_axis: int | None = None
) -> np.ndarray | list[ImageLike]:
    """Return a batch as an NxHxWxC array, or another collection as a list of files and arrays.

    A batch is an NxHxW or NxHxWxC array or an NxHxW or NxCxHxW tensor, and ``channel_axis`` is one
    of its four axes. In other collections it is an axis of each image. Paths are not read.
    """
    if _is_tensor(images):
        batch = _from_tensor(images)
        return _as_batch(batch, 1 if channel_axis is None and batch.ndim == 4 else channel_axis)
    if isinstance(images, np.ndarray) and not (images.ndim == 1 and images.dtype.kind in "OUT"):
        batch = _as_batch(_as_array(images), channel_axis)
        return list(batch) if isinstance(batch, np.ma.MaskedArray) else batch
    if _is_file(images) or not isinstance(images, Iterable):
        raise ValueError(
            f"Expected a collection of images, but got a single {type(images).__name__}. "
            "Pass a list of images or paths, even for one image."
        )
    if not (items := [_as_list_item(image, channel_axis) for image in images]):
        raise ValueError("There are no images: the collection is empty.")
    return items


def _as_list_item(image: object, channel_axis: int | None) -> ImageLike:
    if _is_file(image):
        return image if is_path(image) else _read_bytes(image)
    return as_image(image, channel_axis)


def _as_batch(batch: np.ndarray, channel_axis: int | None) -> np.ndarray:
    if batch.size == 0:
        raise ValueError(f"The batch of images is empty: its shape is {batch.shape}.")
    if batch.ndim not in (3, 4):
        raise ValueError(
            f"A batch must have 3 or 4 axes (NxHxW or NxHxWxC), but its shape is {batch.shape}. "
            "Pass one image as [image], and reshape flattened images."
        )
    if channel_axis is not None:
        if batch.ndim == 3 or channel_axis not in (1, 2, 3, -1, -2, -3):
            raise ValueError(
                f"channel_axis={channel_axis} is invalid for a batch of shape {batch.shape}. "
                "The batch must have 4 axes, and axis 0 must index the images."
            )
        batch = np.moveaxis(batch, channel_axis, -1)
    elif batch.ndim == 3:
        if batch.shape[2] == 3 and min(batch.shape[:2]) >= 16:
            raise ValueError(
                f"Shape {batch.shape} looks like one colour image, not a batch. Pass it as "
                "[image], or add a last axis if these are greyscale images 3 pixels wide."
            )
        batch = batch[..., None]
    else:
        _check_layout(batch.shape[1:], batch.shape, "NxHxWxC")
    return _as_numeric(batch)


def _as_numeric(pixels: np.ndarray) -> np.ndarray:
    """Return ``pixels`` as integers or floats in native byte order."""
    if pixels.dtype.kind in "uif":
        return pixels if pixels.dtype.isnative else pixels.astype(pixels.dtype.newbyteorder("="))
    if pixels.dtype.kind == "b":
        return pixels * np.uint8(255)
    raise ValueError(f"Pixels must be integers or floats, but their dtype is {pixels.dtype}.")


def _is_tensor(value: object) -> TypeIs[torch.Tensor]:
    # A tensor can exist only if the caller has imported torch, so there is no need to import it.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_tensor(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()  # NumPy has no bfloat16.
    return tensor.numpy(force=True)
