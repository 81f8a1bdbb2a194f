"""Exceptions for unusable images, and the limits on image size."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from vgcn.storage.files import is_path

MAX_PIXELS = 500_000_000
MAX_VALUES = 4 * MAX_PIXELS  # height * width * bands


class UnsupportedImageError(ValueError):
    """The file is intact but unsupported. The message gives the cause and the fix."""


class UnreadableFileError(ValueError):
    """A file cannot be read. The message gives the file name, the cause and the fix."""


class PixelError(ValueError):
    """The pixels are unusable. The caller prefixes the message with the image name."""


def get_image_name(image: object, index: int | None = None) -> str:
    """Return the name of ``image`` for messages: its path, or else its ``index`` in the set."""
    if is_path(image):
        return os.fspath(image)
    if hasattr(image, "read_window"):
        return image.info.name  # type: ignore[attr-defined]
    return "The image" if index is None else f"Image {index}"


class add_image_name_to_errors:
    """A context manager that prefixes the message of a `PixelError` with the image name.

    It is a class because `contextmanager` would add 3% to the time to build a small image's graph.
    """

    __slots__ = ("_image",)

    def __init__(self, image: object) -> None:
        self._image = image

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if isinstance(error, PixelError):
            raise ValueError(f"{get_image_name(self._image)} {error}") from None


@contextmanager
def translate_read_errors(path: str) -> Iterator[None]:
    """Convert I/O and decoder exceptions to an `UnreadableFileError` that names ``path``."""
    try:
        yield
    except UnreadableFileError, PixelError, MemoryError, ImportError:
        raise
    except FileNotFoundError:
        raise UnreadableFileError(f"{path} does not exist. Check the path.") from None
    except UnsupportedImageError as error:
        raise UnreadableFileError(f"Cannot read {path}: {error}") from error
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise UnreadableFileError(
            f"Cannot open {path}: {error.strerror}. Give an image file with read permission."
        ) from error
    except Exception as error:  # Decoders raise almost any exception type on corrupt data.
        raise UnreadableFileError(
            f"{path} is damaged or truncated ({error}). "
            "Replace it with a complete copy or remove it."
        ) from error


@contextmanager
def reject_as_unsupported() -> Iterator[None]:
    """Convert the `ValueError` of a check in `vgcn.storage` to an `UnsupportedImageError`."""
    try:
        yield
    except ValueError as error:
        raise UnsupportedImageError(str(error)) from error


def check_image_size(height: int, width: int, band_count: int = 1) -> None:
    """Reject an oversized image from its header, before memory is allocated for it."""
    if height * width > MAX_PIXELS:
        raise UnsupportedImageError(
            f"it has {width}x{height} pixels and the limit is {MAX_PIXELS:,}. "
            "Downsample it or split it into tiles."
        )
    if height * width * band_count > MAX_VALUES:
        raise UnsupportedImageError(
            f"it has {band_count} planes of {width}x{height} pixels and the limit is "
            f"{MAX_VALUES:,} values. Save fewer planes or split it into tiles."
        )


def get_first_sentence(error: Exception) -> str:
    """Return the first sentence of another library's error message, for quoting."""
    return str(error).strip().split("\n")[0].split(". ")[0]
