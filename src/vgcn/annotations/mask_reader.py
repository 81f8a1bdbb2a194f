"""Read a mask as one integer code per pixel: its value, palette index or packed RGB colour."""

from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from vgcn.io.decoders import RASTER_SUFFIXES
from vgcn.io.errors import check_image_size, translate_read_errors
from vgcn.io.files import ImageFile
from vgcn.io.images import open_source
from vgcn.io.pixels import apply_orientation
from vgcn.io.source import ArraySource, BandSubsetSource, ImageInfo, ImageSource, Window

if TYPE_CHECKING:
    from rasterio import DatasetReader

NO_DATA = -1  # The code of no-data, transparent and negative pixels.
MAX_STRIP_PIXELS = 2**22  # A mask is processed in strips of at most this size.
MAX_CHANNELS = 1000
_PNG_COLOUR_TYPE_OFFSET = 25  # In bytes from the start of the file.
_PNG_INDEXED_COLOUR_TYPE = 3


class MaskChannel(NamedTuple):
    """One channel of a file that has a channel per class."""

    path: Path
    channel: int


type Mask = Path | ImageSource | MaskChannel


class MaskReader:
    """A thread-safe reader of the codes of a mask.

    Attributes:
        palette: The colour of each code as 0xRRGGBB, or None if the file has no palette.
        is_colour: Whether the codes are themselves colours as 0xRRGGBB.
    """

    def __init__(
        self, source: ImageSource, palette: np.ndarray | None = None, lock: Lock | None = None
    ) -> None:
        self.info, self.shape, self.palette = source.info, source.shape[:2], palette
        self.is_colour = source.shape[2] > 2
        self._source, self._lock = source, lock or Lock()
        if source.shape[2] > 4 or (self.is_colour and source.dtype != np.uint8):
            raise ValueError(
                f"The mask {self.info.name} has {source.shape[2]} bands of {source.dtype}. "
                "Save it with one band of class numbers, or with 8-bit colours."
            )

    def read_codes(self, rows: slice, columns: slice = slice(None)) -> np.ndarray:
        with self._lock:
            pixels, valid = self._source.read_window(rows, columns)
        if pixels.shape[2] in (2, 4):  # The last band is alpha.
            valid = (pixels[..., -1] > 0) & (True if valid is None else valid)
        codes = _pack_rgb(pixels) if self.is_colour else pixels[..., 0]
        if codes.dtype.kind == "f":
            codes = codes if valid is None else np.where(valid, codes, 0)
            if ((codes != np.floor(codes)) | (abs(codes) > 2**53)).any():
                raise ValueError(
                    f"The mask {self.info.name} has fractions or huge values. Use one "
                    "small integer per class."
                )
        if codes.dtype.kind != "u" and codes.min() < 0:
            valid = (codes >= 0) & (True if valid is None else valid)
        return codes if valid is None else np.where(valid, codes, np.int32(NO_DATA))


def _pack_rgb(colours: np.ndarray) -> np.ndarray:
    codes = colours[..., 0].astype(np.int32)
    for band in (1, 2):
        codes <<= 8
        codes |= colours[..., band]
    return codes


def encode_runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the code and length of each run of equal pixels. Runs are far fewer than pixels."""
    flat = codes.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return flat[starts].astype(np.int64), np.diff(starts, append=len(flat))


def open_mask(mask: Mask) -> MaskReader:
    if isinstance(mask, ImageSource):
        return MaskReader(mask)
    path = mask.path if isinstance(mask, MaskChannel) else mask
    with translate_read_errors(str(path)):
        status = path.stat()
    cache_key = path.absolute(), status.st_mtime_ns, status.st_size
    if isinstance(mask, MaskChannel):
        source, lock = _open_channels(path, *cache_key)
        return MaskReader(BandSubsetSource(source, (mask.channel + 1,)), lock=lock)
    return _open_mask_file(path, *cache_key)


@lru_cache(maxsize=2)  # The channels of one file are read in turn.
def _open_channels(path: Path, *cache_key: object) -> tuple[ImageSource, Lock]:
    return open_source(path, min_bands=MAX_CHANNELS), Lock()


@lru_cache(maxsize=4)  # Consecutive windows usually come from the same mask.
def _open_mask_file(path: Path, *cache_key: object) -> MaskReader:
    with translate_read_errors(str(path)):
        reader = _open_indexed_mask(path)
    return reader or MaskReader(open_source(path, min_bands=4))


def _open_indexed_mask(path: Path) -> MaskReader | None:
    """Open the palette indices of a PNG or TIFF file, which `open_source` would convert to RGB.

    Return None if ``path`` has no palette.
    """
    with path.open("rb") as file:
        header = file.read(32)
    if (
        header.startswith(b"\x89PNG")
        and header[_PNG_COLOUR_TYPE_OFFSET] == _PNG_INDEXED_COLOUR_TYPE
    ):
        from PIL.PngImagePlugin import PngImageFile

        with PngImageFile(path) as image:
            return _read_indexed_png(image, str(path))
    if header[:2] in (b"II", b"MM") and path.suffix.lower() in RASTER_SUFFIXES.split():
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            if "ColorMap" in tiff.pages.first.tags:
                source = _IndexedTiffSource(open_source(path).info)
                return MaskReader(source, source.palette)
    return None


def _read_indexed_png(image: Image.Image, name: str) -> MaskReader:
    check_image_size(image.height, image.width)
    indices = apply_orientation(np.asarray(image), image.getexif().get(ExifTags.Base.Orientation))
    image.apply_transparency()
    entries = np.array(image.getpalette("RGBA"), np.uint8).reshape(-1, 4)
    colours = np.full((256, 4), (0, 0, 0, 255), np.uint8)
    colours[: len(entries)] = entries
    valid = None if colours[:, 3].all() else colours[:, 3].take(indices) > 0
    return MaskReader(
        ArraySource(ImageInfo(name, indices.shape), indices[..., None], valid), _pack_rgb(colours)
    )


class _IndexedTiffSource(ImageSource):
    def __init__(self, info: ImageInfo) -> None:
        self.info = info
        with self._open_dataset() as dataset:
            self.palette = _pack_rgb(np.array(list(dataset.colormap(1).values()), np.uint8))
            super().__init__(info, (*dataset.shape, 1), np.dtype(dataset.dtypes[0]), dataset.height)

    def _open_dataset(self) -> DatasetReader:
        from vgcn.io.scenes import open_dataset

        return open_dataset(ImageFile(self.info.name), "GTiff", 0)

    def _read(self, rows: range, columns: range) -> Window:
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        with self._open_dataset() as dataset:
            values = dataset.read(1, window=window, masked=True)
        return Window(values.data[..., None], ~values.mask if values.mask.any() else None)
