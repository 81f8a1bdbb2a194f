"""Render any image as a pyramid of JPEG tiles, with a choice of bands and contrast."""

import math
import time
from collections import OrderedDict
from functools import cached_property
from io import BytesIO
from itertools import product
from threading import Lock

import numpy as np
from PIL import Image

from vgcn.io.resample import resample_source
from vgcn.io.source import ArraySource, ImageSource, Window

TILE_SIDE = 512  # Pixels.
MAX_DIRECT_DOWNSAMPLING = 4  # A coarser tile is merged from the four tiles below it, and cached.
MAX_CACHE_BYTES = 2**27
TILE_TIMEOUT_SECONDS = 0.1
SAMPLE_GRID_SIDE = 4  # The contrast is estimated from this many windows along each axis.
SAMPLE_WINDOW_SIDE = 128  # Pixels.
DEFAULT_CLIP_PERCENT = 1.0
INVALID_COLOUR = (32, 35, 42)
JPEG_QUALITY = 92


class TilePendingError(Exception):
    """A tile needs more time. The finished work is cached, so the next call continues it."""


class DisplayPyramid:
    """The tiles of one image. Level ``n`` is downsampled by ``2**n``, and the last is one tile."""

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        self.level_count = 1 + max(0, math.ceil(math.log2(max(source.shape[:2]) / TILE_SIDE)))
        self._file_levels: dict[int, ImageSource] = {}
        self._merged_tiles: OrderedDict[tuple[int, int, int], Window] = OrderedDict()
        self._lock = Lock()  # Sources decode lazily, which is not thread-safe.

    def describe_image(self) -> dict[str, object]:
        """Return the size, the scale and the default display settings, for the page."""
        source, info = self._source, self._source.info
        height, width, band_count = source.shape
        default_bands = info.colours or (range(3) if band_count >= 3 else (0, band_count - 1, 0))
        is_photo = source.dtype == np.uint8 and band_count == 3 and info.is_rgb
        coarsest_width = min((level[0] for level in source.levels), default=width)
        has_fast_overview = not source.is_large or 8 * coarsest_width <= width
        return {
            "width": width,
            "height": height,
            "pixelSize": (info.place and info.place.pixel_width(height, width)) or info.pixel_size,
            "tileSide": TILE_SIDE,
            "levelCount": self.level_count,
            "hasFastOverview": has_fast_overview,
            "bandCount": band_count,
            "bands": list(default_bands),
            "clipPercent": 0 if is_photo else DEFAULT_CLIP_PERCENT,
        }

    def render_tile(
        self, level: int, row: int, column: int, bands: list[int], clip_percent: float
    ) -> bytes:
        """Return a JPEG of `TILE_SIDE` pixels a side, or raise `TilePendingError`.

        ``bands`` are the 0-based indices to show as red, green and blue. ``clip_percent`` of each
        band's values saturate at each end. At 0, 8-bit values are unchanged.
        """
        if level >= self.level_count or not all(self._get_tile_ranges(level, row, column)):
            raise ValueError(f"The image has no tile at level={level}, row={row}, column={column}.")
        if not all(0 <= band < self._source.shape[2] for band in bands):
            raise ValueError(f"bands={bands} must be below {self._source.shape[2]}.")
        pixels, valid = self._read_tile(level, row, column, time.monotonic() + TILE_TIMEOUT_SECONDS)
        rgb = pixels.take(bands, axis=2)
        if clip_percent or rgb.dtype != np.uint8:
            low, high = np.percentile(self._sample[:, bands], (clip_percent, 100 - clip_percent), 0)
            scale = 255 / np.where(high > low, high - low, 1)
            rgb = np.nan_to_num((rgb - low) * scale).clip(0, 255).round().astype(np.uint8)
        if valid is not None:
            rgb[~valid] = INVALID_COLOUR
        padding = (0, TILE_SIDE - rgb.shape[0]), (0, TILE_SIDE - rgb.shape[1]), (0, 0)
        tile = Image.fromarray(np.pad(rgb, padding, mode="edge"))
        tile.save(file := BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling=0)
        return file.getvalue()

    @cached_property
    def _sample(self) -> np.ndarray:
        """The valid pixels of a grid of windows, as an N x bands array."""
        samples = []
        with self._lock:
            source = self._open_file_level(self.level_count - 1)
            starts = (
                np.linspace(0, max(length - SAMPLE_WINDOW_SIDE, 0), SAMPLE_GRID_SIDE, dtype=int)
                for length in source.shape[:2]
            )
            for top, left in product(*starts):
                pixels, valid = source.read_window(
                    slice(top, top + SAMPLE_WINDOW_SIDE), slice(left, left + SAMPLE_WINDOW_SIDE)
                )
                samples.append(
                    pixels.reshape(-1, source.shape[2]) if valid is None else pixels[valid]
                )
        sample = np.concatenate(samples).astype(np.float64)
        return sample if len(sample) else np.zeros((1, source.shape[2]))

    def _get_level_shape(self, level: int) -> tuple[int, int]:
        height, width = self._source.shape[:2]
        return math.ceil(height / 2**level), math.ceil(width / 2**level)

    def _get_tile_ranges(self, level: int, row: int, column: int) -> list[range]:
        return [
            range(length)[index * TILE_SIDE : (index + 1) * TILE_SIDE]
            for length, index in zip(self._get_level_shape(level), (row, column), strict=True)
        ]

    def _open_file_level(self, level: int) -> ImageSource:
        """Open the coarsest level of the file that has the resolution of ``level``."""
        if level not in self._file_levels:
            # The 1% tolerance covers files that round the sizes of their levels down.
            min_width = 0.99 * self._source.shape[1] / 2**level
            self._file_levels[level] = self._source.open_coarsest_level(min_width)
        return self._file_levels[level]

    def _read_tile(self, level: int, row: int, column: int, deadline: float) -> Window:
        key, shape = (level, row, column), self._get_level_shape(level)
        rows, columns = self._get_tile_ranges(*key)
        with self._lock:
            if key in self._merged_tiles:
                self._merged_tiles.move_to_end(key)
                return self._merged_tiles[key]
            source = self._open_file_level(level)
            if source.shape[1] <= MAX_DIRECT_DOWNSAMPLING * shape[1]:
                return resample_source(source, shape, 1).read_ranges(rows, columns)
        tile = self._merge_child_tiles(level, row, column, deadline)
        with self._lock:
            self._merged_tiles[key] = tile
            max_count = MAX_CACHE_BYTES // (TILE_SIDE**2 * tile.pixels[0, 0].nbytes)
            while len(self._merged_tiles) > max(max_count, 4 * self.level_count):
                self._merged_tiles.popitem(last=False)
        if time.monotonic() > deadline:
            raise TilePendingError
        return tile

    def _merge_child_tiles(self, level: int, row: int, column: int, deadline: float) -> Window:
        height, width = self._get_level_shape(level - 1)
        height = min(2 * TILE_SIDE, height - 2 * TILE_SIDE * row)
        width = min(2 * TILE_SIDE, width - 2 * TILE_SIDE * column)
        corners = list(product(range(0, height, TILE_SIDE), range(0, width, TILE_SIDE)))
        children = [
            self._read_tile(level - 1, 2 * row + bool(top), 2 * column + bool(left), deadline)
            for top, left in corners
        ]
        pixels = np.empty((height, width, self._source.shape[2]), self._source.dtype)
        valid = np.ones((height, width), bool)
        for (top, left), child in zip(corners, children, strict=True):
            area = np.s_[top : top + TILE_SIDE, left : left + TILE_SIDE]
            pixels[area], valid[area] = child.pixels, True if child.valid is None else child.valid
        merged = ArraySource(self._source.info, pixels, None if valid.all() else valid)
        return resample_source(merged, (math.ceil(height / 2), math.ceil(width / 2)), 1).read()
