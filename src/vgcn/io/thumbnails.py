"""Decode and resize photos to a small size, and hold the GIL for only microseconds of each.

Pillow holds it to parse a header and to copy pixels from and to NumPy, which caps the throughput
of any number of threads far below that of a GPU.
"""

import math
from collections.abc import Callable
from io import FileIO

import numpy as np

from vgcn._jit import inline, kernel
from vgcn.io.errors import MAX_PIXELS
from vgcn.io.files import ImageFile
from vgcn.io.photos import JpegSource
from vgcn.io.pixels import apply_orientation
from vgcn.io.quantization import as_read_only
from vgcn.io.resample import BICUBIC_SUPPORT

JPEG_DIVISORS = (8, 4, 2)  # Of the sides. libjpeg-turbo has no SIMD code for other scales.
APP1_MARKER = 0xE1  # The segment of EXIF and XMP metadata, either of which can hold an orientation.
START_OF_SCAN_MARKER = 0xDA
END_OF_IMAGE = b"\xff\xd9"
ROW_BLOCK_SIZE = 32  # The rows that the horizontal pass resizes in one vectorized loop.


def read_reduced_jpeg(
    path: str, min_side: float, accepts_shape: Callable[[int, int], bool]
) -> np.ndarray | None:
    """Return a JPEG's oriented RGB pixels, at the smallest scale with both sides >= ``min_side``.

    Return None unless the file is an intact 8-bit colour or greyscale JPEG, whose stored height
    and width pass ``accepts_shape``. The general reader handles the others, and reports errors.
    """
    import imagecodecs

    try:
        with FileIO(path) as file:
            data = file.readall()
        info = imagecodecs.jpeg_info(data)
        height, width = info["shape"][:2]
        if not (
            data.endswith(END_OF_IMAGE)  # libjpeg would fill a truncated image with grey.
            and (info["bitspersample"], info["lossless"]) == (8, False)
            and info["num_components"] in (1, 3)
            and height * width <= MAX_PIXELS
            and accepts_shape(height, width)
        ):
            return None
        divisor = next((d for d in JPEG_DIVISORS if min(height, width) >= d * min_side), 1)
        pixels = imagecodecs.jpeg_decode(data, outcolorspace="RGB", scale=divisor)
        if not _has_app1_segment(data):
            return pixels
        return apply_orientation(pixels, JpegSource(ImageFile(path, data)).orientation)
    except Exception:  # Decoders raise almost any exception type on corrupt data.
        return None


def _has_app1_segment(data: bytes) -> bool:
    """Return False only if the segments before the first scan are contiguous, and none is APP1."""
    offset = 2
    while data[offset] == 0xFF and (marker := data[offset + 1]) not in (APP1_MARKER, 0xFF):
        if marker == START_OF_SCAN_MARKER:
            return False
        offset += 2 + 256 * data[offset + 2] + data[offset + 3]
    return True


def resize_rgb(pixels: np.ndarray, output: np.ndarray) -> None:
    """Fill ``output`` with ``pixels``, both HxWx3 uint8, by Pillow's antialiased bicubic filter."""
    if pixels.shape[2:] != (3,) or output.shape[2:] != (3,) or not pixels.size:
        raise ValueError(f"Cannot resize the shape {pixels.shape} to {output.shape} as RGB.")
    _resize_rows(
        as_read_only(pixels).reshape(len(pixels), -1), output.reshape(len(output), -1, copy=False)
    )


@inline
def _compute_filter(input_length: int, output_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each output index's first input index, and its weights from there."""
    step = input_length / output_length
    stretch = max(step, 1.0)
    tap_count = min(math.ceil(2 * BICUBIC_SUPPORT * stretch), input_length)
    starts = np.empty(output_length, np.int64)
    weights = np.empty((output_length, tap_count), np.float32)
    for i in range(output_length):
        centre, total = (i + 0.5) * step, 0.0
        starts[i] = min(
            max(int(centre - BICUBIC_SUPPORT * stretch + 0.5), 0), input_length - tap_count
        )
        for tap in range(tap_count):
            x = min(abs(starts[i] + tap + 0.5 - centre) / stretch, 2.0)
            weight = (1.5 * x - 2.5) * x * x + 1 if x < 1 else ((2.5 - 0.5 * x) * x - 4) * x + 2
            weights[i, tap], total = weight, total + weight
        for tap in range(tap_count):
            weights[i, tap] /= total
    return starts, weights


@inline
def _sum_rows(rows: np.ndarray, start: int, weights: np.ndarray, sums: np.ndarray) -> None:
    for x in range(len(sums)):
        sums[x] = 0
    for tap in range(len(weights)):
        weight, row = weights[tap], rows[start + tap]
        for x in range(len(sums)):
            sums[x] += weight * np.float32(row[x])


@kernel
def _resize_rows(image: np.ndarray, output: np.ndarray) -> None:
    """Resize H x 3W arrays. Each block is transposed, so that both passes sum whole rows."""
    y_starts, y_weights = _compute_filter(len(image), len(output))
    x_starts, x_weights = _compute_filter(image.shape[1] // 3, output.shape[1] // 3)
    row, column = np.empty(image.shape[1], np.float32), np.empty(3 * ROW_BLOCK_SIZE, np.float32)
    block = np.zeros((image.shape[1], ROW_BLOCK_SIZE), np.float32)
    columns = block.reshape(-1, 3 * ROW_BLOCK_SIZE)
    levels = np.empty((output.shape[1], ROW_BLOCK_SIZE), np.uint8)
    level_columns = levels.reshape(-1, 3 * ROW_BLOCK_SIZE)
    for top in range(0, len(output), ROW_BLOCK_SIZE):
        row_count = min(ROW_BLOCK_SIZE, len(output) - top)
        for y in range(row_count):
            _sum_rows(image, y_starts[top + y], y_weights[top + y], row)
            for x in range(len(row)):
                block[x, y] = row[x]
        for x in range(len(level_columns)):
            _sum_rows(columns, x_starts[x], x_weights[x], column)
            for i in range(len(column)):
                level = min(max(column[i] + np.float32(0.5), np.float32(0)), np.float32(255))
                level_columns[x, i] = np.int32(level)
        for y in range(row_count):
            output_row = output[top + y]
            for x in range(len(output_row)):
                output_row[x] = levels[x, y]
