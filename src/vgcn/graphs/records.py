"""Per-image metadata that a graph set stores in place of the pixels."""

import numpy as np
from xxhash import xxh3_64_intdigest

from vgcn._jit import kernel
from vgcn.io.quantization import as_read_only

THUMBNAIL_SIDE = 16  # In pixels.
MIN_CONTRAST = 1 / 255  # Fraction of the value range. A thumbnail with less contrast is all zeros.
RECORD_DTYPE = np.dtype(
    [
        ("identity", "<u8"),  # A hash of the pixels that does not depend on the file format.
        ("pixel_size", "<f8"),  # In microns, or 0 if unknown.
        ("peak", "<f4"),  # The maximum pixel value, on the scale of the features.
        # Greyscale and contrast-stretched, for near-duplicate detection.
        ("thumbnail", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),
    ]
)
NO_RECORDS = np.empty(0, RECORD_DTYPE)


def make_records(
    pixels: np.ndarray, valid: np.ndarray | None, pixel_sizes: list[float], peaks: np.ndarray | None
) -> np.ndarray:
    """Return the records of NxHxWxC uint8 or uint16 ``pixels``, computing ``peaks`` if None."""
    image_count, height, width, _ = pixels.shape
    max_value = 256**pixels.itemsize - 1
    pixels = as_read_only(pixels if valid is None else pixels * valid[..., None])
    records = np.zeros(image_count, RECORD_DTYPE)
    records["pixel_size"] = pixel_sizes
    flattened = pixels.reshape(image_count, -1)
    records["peak"] = flattened.max(axis=1) / max_value if peaks is None else peaks
    records["identity"] = [
        xxh3_64_intdigest(row.data, width) for row in _convert_8_bit_rows(flattened)
    ]
    thumbnails = np.zeros((image_count, THUMBNAIL_SIDE**2), np.uint8)
    _compute_thumbnails(
        pixels.reshape(image_count, height, -1), width, MIN_CONTRAST * max_value, thumbnails
    )
    records["thumbnail"] = thumbnails.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE).transpose(0, 2, 1)
    return records


def _convert_8_bit_rows(rows: np.ndarray) -> np.ndarray | list[np.ndarray]:
    """Convert each uint16 row that is a uint8 row times 257 to uint8, so that both hash equally."""
    if rows.itemsize == 1:
        return rows
    high_bytes = (rows >> 8).astype(np.uint8)
    is_8_bit = (high_bytes == rows.astype(np.uint8)).all(axis=1)
    return [high_bytes[i] if is_8_bit[i] else row for i, row in enumerate(rows)]


@kernel
def _compute_thumbnails(
    images: np.ndarray, width: int, min_contrast: float, thumbnails: np.ndarray
) -> None:
    """Fill column-major ``thumbnails`` with exact area means of ``images``, N x H x (W * C)."""
    image_count, height, length = images.shape
    channels = length // width
    band, means = (
        np.empty(length, np.float32),
        np.empty(THUMBNAIL_SIDE * THUMBNAIL_SIDE, np.float32),
    )
    bands = np.empty((length, THUMBNAIL_SIDE), np.float32)
    for i in range(image_count):
        for cell in range(THUMBNAIL_SIDE):
            top, bottom = cell * height, (cell + 1) * height  # In sixteenths of a row.
            for x in range(length):
                band[x] = 0
            for y in range(top // THUMBNAIL_SIDE, (bottom + THUMBNAIL_SIDE - 1) // THUMBNAIL_SIDE):
                weight = np.float32(
                    (min(bottom, (y + 1) * THUMBNAIL_SIDE) - max(top, y * THUMBNAIL_SIDE)) / height
                )
                row = images[i, y]
                for x in range(length):
                    band[x] += weight * np.float32(row[x])
            for x in range(length):
                bands[x, cell] = band[x]
        for cell in range(THUMBNAIL_SIDE):
            left, right = cell * width, (cell + 1) * width
            column = means[cell * THUMBNAIL_SIDE : (cell + 1) * THUMBNAIL_SIDE]
            for y in range(THUMBNAIL_SIDE):
                column[y] = 0
            for x in range(left // THUMBNAIL_SIDE, (right + THUMBNAIL_SIDE - 1) // THUMBNAIL_SIDE):
                weight = np.float32(
                    (min(right, (x + 1) * THUMBNAIL_SIDE) - max(left, x * THUMBNAIL_SIDE)) / length
                )
                for index in range(x * channels, (x + 1) * channels):
                    for y in range(THUMBNAIL_SIDE):
                        column[y] += weight * bands[index, y]
        low = high = means[0]
        for k in range(THUMBNAIL_SIDE * THUMBNAIL_SIDE):
            low, high = min(low, means[k]), max(high, means[k])
        if high - low >= min_contrast:
            gain = np.float32(255 / (high - low))
            for k in range(THUMBNAIL_SIDE * THUMBNAIL_SIDE):
                thumbnails[i, k] = np.uint8((means[k] - low) * gain + np.float32(0.5))
