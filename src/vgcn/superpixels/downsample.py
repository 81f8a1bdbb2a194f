"""Downsampling by the mean of each block of `2**halvings` x `2**halvings` pixels."""

import numpy as np
from numpy import uintp

from vgcn._jit import StaticInt, as_channel_count, kernel
from vgcn._threads import map_bands
from vgcn.io.quantization import UINT16_MAX, as_read_only, get_uint16_gain
from vgcn.io.source import Window

MAX_HALVINGS = 8  # The limit at which the sum of a block fits in 32 bits.


def get_downsampled_shape(shape: tuple[int, ...], halvings: int) -> tuple[int, int]:
    return -(-shape[0] >> halvings), -(-shape[1] >> halvings)


def downsample_image(pixels: np.ndarray, halvings: int, threads: int = 1) -> np.ndarray:
    """Return the read-only uint16 block means of HxWxC `pixels`."""
    _, width, channels = pixels.shape
    out = np.empty((*get_downsampled_shape(pixels.shape, halvings), channels), np.uint16)

    def downsample_band(band: range) -> None:
        source = pixels[band.start << halvings : band.stop << halvings]
        _average_blocks(
            as_read_only(source.reshape(-1, width * channels)),
            as_channel_count(channels),
            get_uint16_gain(pixels),
            halvings,
            out[band.start : band.stop].reshape(len(band), -1),
        )

    map_bands(downsample_band, range(len(out)), width << halvings, threads)
    return as_read_only(out)


def downsample_valid_pixels(
    pixels: np.ndarray, valid: np.ndarray | None, halvings: int, threads: int
) -> Window:
    """Return the mean of each block's valid pixels, and a mask of the blocks that have any.

    Pixels outside `valid` must be 0.
    """
    downsampled = downsample_image(pixels, halvings, threads)
    if valid is None:
        return Window(downsampled)
    coverage = downsample_image((valid * np.uint8(255))[..., None], halvings, threads)
    means = np.minimum(
        downsampled * (np.float32(UINT16_MAX) / np.maximum(coverage, 1)) + 0.5, UINT16_MAX
    )
    return Window(means.astype(np.uint16), coverage[..., 0] > 0)


@kernel
def _average_blocks(
    pixels: np.ndarray, static_channels: StaticInt, gain: int, halvings: int, out: np.ndarray
) -> None:
    channels, block_size = len(static_channels), 1 << halvings
    width = pixels.shape[1] // channels
    sums, halved_sums = np.empty(pixels.shape[1], np.uint32), np.empty(pixels.shape[1], np.uint32)
    for y in range(len(out)):
        rows = range(y << halvings, min((y + 1) << halvings, len(pixels)))
        sums.fill(0)
        for row in rows:
            row_values = pixels[row]
            for i in range(len(sums)):
                sums[i] += row_values[i]
        # Sum horizontally by repeatedly halving the row, which LLVM vectorises.
        length = width
        for _ in range(halvings):
            for x in range(length // 2):
                for c in range(channels):
                    left = uintp(2 * x * channels + c)
                    halved_sums[uintp(x * channels + c)] = sums[left] + sums[left + uintp(channels)]
            for c in range(channels * (length % 2)):
                halved_sums[length // 2 * channels + c] = sums[(length - 1) * channels + c]
            sums, halved_sums, length = halved_sums, sums, (length + 1) // 2
        full_block_values, inverse_area, means = (
            width // block_size * channels,
            1 / (block_size * len(rows)),
            out[y],
        )
        for i in range(full_block_values):
            means[i] = np.int32(np.float64(sums[i]) * gain * inverse_area + 0.5)
        for i in range(full_block_values, len(means)):
            means[i] = np.int32(
                np.float64(sums[i]) * gain * (1 / (width % block_size * len(rows))) + 0.5
            )
