"""Resample an `ImageSource` lazily to another size."""

import math

import numpy as np
from PIL import Image

from vgcn._threads import map_in_order
from vgcn.io.errors import translate_read_errors
from vgcn.io.source import ImageSource, Window, mask_non_finite

SOURCE_ROWS_PER_BLOCK = 256
MAX_SINGLE_BLOCK_PIXELS = 2**22  # An output up to this size is computed in one block.
# An input with this pixel count is first reduced by an integer factor: several times faster.
PREREDUCTION_PIXEL_RANGE = range(2**19, 2**26)
BICUBIC_SUPPORT = 2  # The filter radius, in pixels of the coarser image.


def resample_source(source: ImageSource, shape: tuple[int, int], threads: int) -> ImageSource:
    """Return ``source`` resampled to the height and width in ``shape``."""
    if source.shape[:2] == shape:
        return source
    with translate_read_errors(source.info.name):
        return ResampledSource(source, *shape, threads)


def compute_nearest_indices(
    rows: range, columns: range, source_shape: tuple[int, ...], target_shape: tuple[int, ...]
) -> list[np.ndarray]:
    """Map the centres of ``rows`` and ``columns`` in ``target_shape`` to ``source_shape``."""
    return [
        (2 * np.arange(span.start, span.stop) + 1) * source_shape[axis] // (2 * target_shape[axis])
        for axis, span in enumerate((rows, columns))
    ]


class ResampledSource(ImageSource):
    """An image resampled with an antialiased bicubic filter. Invalid pixels have zero weight."""

    def __init__(self, source: ImageSource, height: int, width: int, threads: int = 1) -> None:
        self._source, self._threads = source, threads
        block_rows = (
            max(8, round(SOURCE_ROWS_PER_BLOCK / max(source.shape[0] / height, 1)))
            if source.is_large or height * width > MAX_SINGLE_BLOCK_PIXELS
            else height
        )
        super().__init__(source.info, (height, width, source.shape[2]), source.dtype, block_rows)

    def _compute_source_span(self, indices: range, axis: int) -> tuple[slice, float, float]:
        """Return the source slice to read, and the start and stop of ``indices`` within it."""
        length = self._source.shape[axis]
        step = length / self.shape[axis]
        start, stop = indices.start * step, indices.stop * step
        margin = BICUBIC_SUPPORT * max(step, 1)
        offset = max(math.floor(start - margin), 0)
        return slice(offset, math.ceil(stop + margin)), start - offset, min(stop, length) - offset

    def _read(self, rows: range, columns: range) -> Window:
        source_rows, top, bottom = self._compute_source_span(rows, 0)
        source_columns, left, right = self._compute_source_span(columns, 1)
        pixels, valid = self._source.read_window(source_rows, source_columns)
        size = len(columns), len(rows)
        prereduce = self._source.area in PREREDUCTION_PIXEL_RANGE and size == self.shape[1::-1]

        def resize_array(array: np.ndarray) -> np.ndarray:
            resized = Image.fromarray(np.ascontiguousarray(array)).resize(
                size,
                Image.Resampling.BICUBIC,
                box=(left, top, right, bottom),
                reducing_gap=1.0 if prereduce else None,
            )
            return np.asarray(resized)

        is_rgb = valid is None and self.dtype == np.uint8 and self.shape[2] == 3
        if is_rgb and (self._threads == 1 or self._source.area <= MAX_SINGLE_BLOCK_PIXELS):
            return Window(resize_array(pixels))
        output = np.zeros((len(rows), len(columns), self.shape[2]), self.dtype)
        weights = None if valid is None else resize_array(valid.astype(np.float32))

        def resize_channel(channel: int) -> None:
            band = pixels[..., channel]
            if valid is None and self.dtype == np.uint8:
                output[..., channel] = resize_array(band)
            elif len(valid_values := band if valid is None else band[valid]):
                values = resize_array(
                    (band if valid is None else np.where(valid, band, 0)).astype(np.float32)
                )
                values = values if weights is None else values / np.maximum(weights, 0.5)
                values = values.clip(valid_values.min(), valid_values.max())  # Remove overshoot.
                output[..., channel] = values if self.dtype.kind == "f" else values.round()

        list(map_in_order(resize_channel, range(self.shape[2]), self._threads))
        return mask_non_finite(output, None if weights is None else weights > 0.5)
