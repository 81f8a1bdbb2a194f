"""`ImageSource`, the common interface to arrays, files, slides and video frames."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vgcn.io.errors import (
    MAX_VALUES,
    UnsupportedImageError,
    check_image_size,
    translate_read_errors,
)
from vgcn.io.georeference import Place

MAX_IN_MEMORY_PIXELS = 2**27  # A larger image is only read in windows.
MAX_SOURCE_PIXELS = 2**36
MAX_STRIP_VALUES = 3 * 2**25  # rows * width * channels
MAX_STRIP_OVERLAP = 512  # Rows. Decoded blocks this close to the end of a strip stay cached.
MIN_BLOCK_ROWS = 256
FULL_SLICE = slice(None)


class ImageInfo(NamedTuple):
    """The metadata of an image, independent of the resolution at which it is read.

    Attributes:
        name: The path of the file, or a display name for in-memory data.
        full_shape: The height and width at full resolution.
        pixel_size: The square root of a full-resolution pixel's area in microns, or None if it
            is unknown.
        place: The georeference, or None.
        is_slide: Whether it is a slide or a georeferenced scene, as opposed to a photo.
        is_file: Whether it was decoded from a file.
        is_rgb: Whether its bands, if there are three, are red, green and blue.
        colours: The 0-based indices of the red, green and blue bands, if the file declares them.
        band_names: A distinct name for each band, if the file declares them.
        calibrations: The scale and offset of each band, if the file declares them and they have
            not been applied yet.
        pixel_aspect: The height of a pixel divided by its width, for an image without ``place``.

    Examples:
        >>> from vgcn import ImageInfo
        >>> info = ImageInfo("slide.svs", (2000, 3000), pixel_size=0.5, is_slide=True)
        >>> info.full_shape[1] * info.pixel_size  # The width in microns.
        1500.0
    """

    name: str
    full_shape: tuple[int, int]
    pixel_size: float | None = None
    place: Place | None = None
    is_slide: bool = False
    is_file: bool = True
    is_rgb: bool = True
    colours: tuple[int, ...] | None = None
    band_names: tuple[str, ...] | None = None
    calibrations: tuple[tuple[float, float], ...] | None = None
    pixel_aspect: float = 1.0

    def with_pixel_sides(self, width: float | None, height: float | None) -> ImageInfo:
        """Return the metadata with a pixel's sides in microns. Without ``height``, it is square."""
        if not (width and height) or width == height:
            return self._replace(pixel_size=width)
        return self._replace(pixel_size=(width * height) ** 0.5, pixel_aspect=height / width)

    def with_bands(self, bands: tuple[int, ...], is_rgb: bool) -> ImageInfo:
        """Return the metadata after selecting 1-based ``bands``. Exactly three are read as RGB."""
        indices = [bands.index(colour + 1) for colour in self.colours or () if colour + 1 in bands]
        colours = tuple(indices) if len(indices) == 3 < len(bands) else None
        names, calibrations = self.band_names, self.calibrations
        return self._replace(
            is_rgb=self.is_rgb and is_rgb,
            colours=colours,
            band_names=names and tuple(names[band - 1] for band in bands),
            calibrations=calibrations and tuple(calibrations[band - 1] for band in bands),
        )


class Window(NamedTuple):
    pixels: np.ndarray  # HxWxC, in the dtype of the image.
    valid: np.ndarray | None = None  # HxW bool, or None if all pixels are valid.

    def crop(self, rows: slice, columns: slice = FULL_SLICE) -> Window:
        valid = None if self.valid is None else self.valid[rows, columns]
        return Window(self.pixels[rows, columns], valid)


def mask_non_finite(pixels: np.ndarray, valid: np.ndarray | None) -> Window:
    """Return a `Window` in which NaN and infinite pixels are invalid."""
    if pixels.dtype.kind == "f" and not (is_finite := np.isfinite(pixels)).all():
        valid = is_finite.all(axis=2) & (True if valid is None else valid)
    return Window(pixels, None if valid is None or valid.all() else valid)


def compute_block_rows(tile_height: int) -> int:
    """Return the smallest multiple of ``tile_height`` that is at least `MIN_BLOCK_ROWS`."""
    return tile_height * -(-MIN_BLOCK_ROWS // tile_height)


class ImageSource:
    """An HxWxC image, with its orientation applied, that supports windowed reads.

    A subclass implements `_read`.

    Attributes:
        levels: The width of each pyramid level of the file, and a function that opens the level.
    """

    levels: Sequence[tuple[float, Callable[[], ImageSource]]] = ()

    def __init__(
        self,
        info: ImageInfo,
        shape: tuple[int, ...],
        dtype: np.dtype,
        block_rows: int = MIN_BLOCK_ROWS,
    ) -> None:
        if shape[0] * shape[1] > MAX_SOURCE_PIXELS:
            raise UnsupportedImageError(
                f"it would have {shape[1]}x{shape[0]} pixels and the limit is "
                f"{MAX_SOURCE_PIXELS:,}. Choose a coarser scale."
            )
        self.info, self.shape, self.dtype, self._block_rows = info, shape, dtype, block_rows
        self._block_cache: dict[int, Window] = {}  # Keyed by the first row of the block.

    def _read(self, rows: range, columns: range) -> Window:
        raise NotImplementedError

    def read_ranges(self, rows: range, columns: range) -> Window:
        return self.read_window(slice(rows.start, rows.stop), slice(columns.start, columns.stop))

    @property
    def area(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def is_large(self) -> bool:
        return self.area > MAX_IN_MEMORY_PIXELS or self.area * self.shape[2] > MAX_VALUES

    @property
    def pixel_size(self) -> float | None:
        """The pixel size in microns at this resolution."""
        base_size = self.info.pixel_size
        return base_size and base_size * self.info.full_shape[1] / self.shape[1]

    def read(self) -> Window:
        with translate_read_errors(self.info.name):
            check_image_size(*self.shape)
        return self.read_window()

    def read_window(self, rows: slice = FULL_SLICE, columns: slice = FULL_SLICE) -> Window:
        """Read a window. Overlapping full-width strips, read top-down, decode each row once."""
        height, width, channels = self.shape
        row_range, column_range = range(height)[rows], range(width)[columns]
        with translate_read_errors(self.info.name):
            if len(column_range) < width or height <= self._block_rows:
                return self._read(row_range, column_range)
            pixels, valid = np.empty((len(row_range), width, channels), self.dtype), None
            previous_blocks, self._block_cache = self._block_cache, {}
            top, bottom = row_range.start, row_range.stop
            for start in range(top - top % self._block_rows, bottom, self._block_rows):
                stop = min(start + self._block_rows, height)
                block = previous_blocks.pop(start, None) or self._read(
                    range(start, stop), column_range
                )
                first, last = max(start, top), min(stop, bottom)
                overlap = block.crop(slice(first - start, last - start))
                pixels[first - top : last - top] = overlap.pixels
                if overlap.valid is not None:
                    valid = np.ones(pixels.shape[:2], bool) if valid is None else valid
                    valid[first - top : last - top] = overlap.valid
                if stop > bottom - MAX_STRIP_OVERLAP:
                    self._block_cache[start] = block
            return Window(pixels, valid)

    def load_into_memory(self) -> ImageSource:
        return ArraySource(self.info, *self.read())

    def with_bands(self, bands: tuple[int, ...]) -> ImageSource:
        """Return a source with only the 1-based ``bands``."""
        return BandSubsetSource(self, bands)

    def list_strips(self) -> list[slice]:
        """Split the rows into strips that fit in memory and that any downsampling divides."""
        height, width, channels = self.shape
        step = 256 * max(1, MAX_STRIP_VALUES // (width * channels * 256))
        return [slice(top, min(top + step, height)) for top in range(0, height, step)]

    def open_level(self, level: int) -> ImageSource:
        """Open a pyramid level. Level 0 is full resolution."""
        if level >= (level_count := max(len(self.levels), 1)):
            available = "only level 0" if level_count == 1 else f"levels 0 to {level_count - 1}"
            with translate_read_errors(self.info.name):
                raise UnsupportedImageError(
                    f"it has {available}, and no level {level}. Choose an existing level."
                )
        source = self.levels[level][1]() if level else self
        source.info = self.info
        return source

    def open_coarsest_level(self, min_width: float) -> ImageSource:
        """Open the coarsest pyramid level that is at least ``min_width`` pixels wide."""
        candidates = [level for level, (width, _) in enumerate(self.levels) if width >= min_width]
        return self.open_level(max(candidates, default=0))


class ArraySource(ImageSource):
    """An image in memory."""

    is_large = False

    def __init__(self, info: ImageInfo, pixels: np.ndarray, valid: np.ndarray | None = None):
        self.info, self.shape, self.dtype = info, pixels.shape, pixels.dtype
        self._window = Window(pixels, valid)

    def load_into_memory(self) -> ImageSource:
        return self

    def read(self) -> Window:
        return self._window

    def read_window(self, rows: slice = FULL_SLICE, columns: slice = FULL_SLICE) -> Window:
        return self._window.crop(rows, columns)

    def list_strips(self) -> list[slice]:
        return [slice(0, self.shape[0])]


class BandSubsetSource(ImageSource):
    """Selected bands of another source, which still decodes all of its bands."""

    def __init__(self, source: ImageSource, bands: tuple[int, ...]) -> None:
        self._source, self._indices = source, np.subtract(bands, 1)
        info = source.info.with_bands(bands, source.shape[2] <= 4)
        super().__init__(info, (*source.shape[:2], len(bands)), source.dtype, source.shape[0])

    def _read(self, rows: range, columns: range) -> Window:
        pixels, valid = self._source.read_ranges(rows, columns)
        return Window(pixels.take(self._indices, axis=2), valid)
