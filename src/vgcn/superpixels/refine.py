"""Refining the regions of a downsampled image to full-resolution boundaries.

After each upsampling by 2, a boundary block moves to a neighbouring region if that lowers its cost,
unless its current region would become disconnected or empty. The cost is half of SNIC's key, minus
a reward for short boundaries. Region means stay fixed at those of the downsampled image. Even rows
are processed before odd rows, so a row depends only on a few rows around it: refining any band
alone gives exactly the same labels as refining the whole image.

CIELAB is replaced by its linearisation at mid grey. Up to a term that is equal for all regions, the
cost is then a linear function of a block's position and colour.
"""

import numpy as np
from numpy import uintp

from vgcn._jit import StaticInt, as_channel_count, as_static_int, inline, kernel
from vgcn._scan import SCAN_WIDTH, compare_labels, pop_lowest_bit
from vgcn._threads import map_bands
from vgcn.io.quantization import UINT16_MAX, as_read_only, get_uint16_gain
from vgcn.superpixels.colour import compute_tangent_metric
from vgcn.superpixels.downsample import get_downsampled_shape

DEPENDENCY_ROWS = 2  # At each level, a row depends on this many rows above and below it.
COARSE_ITERATION_COUNT = 3  # Rounds of moving boundaries and updating means on the coarse image.
# A band has the larger of these two sizes, which still fits in the CPU cache.
BAND_ROWS = 128
BAND_PIXELS = 2**16
CONSTANT, X, Y, COLOUR = range(4)  # The columns of the sums and of the cost coefficients.
NO_PINNED_SEEDS = NO_SUMS = np.empty((0, 0), np.int64)


class CoarseRegions:
    """The regions of a downsampled image, from which any full-resolution rows can be refined.

    `shape` is that of the full image; `image` and `labels` have been halved `halvings` times.
    `smoothness` is subtracted from a block's cost for each of its neighbours in the region.
    `pinned_seeds` holds, for each region, the flat index of a pixel that must stay in it.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        halvings: int,
        image: np.ndarray,
        labels: np.ndarray,
        region_count: int,
        compactness: float,
        smoothness: float,
        pinned_seeds: np.ndarray | None = None,
    ) -> None:
        self.shape, self.halvings, self.image = shape[:2], halvings, image
        self.region_count, self._smoothness = region_count, smoothness
        self.margin = (
            2 * DEPENDENCY_ROWS << halvings
        )  # The full-resolution rows of context on each side.
        self._labels = np.full((len(labels) + 2, labels.shape[1] + 2), -1, np.int32)
        self._labels[1:-1, 1:-1] = labels
        self._pinned_seeds = (
            NO_PINNED_SEEDS if pinned_seeds is None else np.stack(divmod(pinned_seeds, shape[1]), 1)
        )
        metric = compute_tangent_metric(image.shape[2]) / (compactness * UINT16_MAX) ** 2
        pixels, static_channels = as_read_only(image.reshape(-1)), as_channel_count(image.shape[2])
        sums = _sum_blocks(pixels, static_channels, self._labels, region_count)
        self._coefficients = _compute_cost_coefficients(sums, static_channels, halvings, metric)
        for _ in range(COARSE_ITERATION_COUNT if halvings else 0):
            _reassign_boundary_blocks(
                self._labels,
                0,
                halvings,
                as_static_int(False),
                pixels,
                static_channels,
                get_uint16_gain(image),
                0,
                *labels.shape,
                self._coefficients,
                smoothness,
                self._pinned_seeds,
                sums,
            )
            self._coefficients = _compute_cost_coefficients(sums, static_channels, halvings, metric)

    def refine_rows(
        self, pixels: np.ndarray, first_row: int, rows: range, threads: int
    ) -> np.ndarray:
        """Return the full-resolution int32 labels of `rows`.

        `pixels` starts at image row `first_row`, and must cover `rows` and `margin` on each side.
        """
        out = np.empty((len(rows), self.shape[1]), np.int32)

        def write_band(band: range) -> None:
            out[band.start - rows.start : band.stop - rows.start] = self._refine_band(
                pixels, first_row, band
            )

        max_rows = max(BAND_ROWS, BAND_PIXELS // self.shape[1], 4 * self.margin)
        map_bands(write_band, rows, self.shape[1], threads, max_rows)
        return out

    def _refine_band(self, pixels: np.ndarray, first_row: int, band: range) -> np.ndarray:
        levels = []  # The rows that `band` depends on at each resolution, from fine to coarse.
        start, stop = band.start, band.stop
        for halvings in range(self.halvings):
            height, width = get_downsampled_shape(self.shape, halvings)
            start, stop = max(start - DEPENDENCY_ROWS, 0), min(stop + DEPENDENCY_ROWS, height)
            levels.append((halvings, start, stop, width))
            start, stop = start // 2, (stop + 1) // 2
        flat_pixels = as_read_only(pixels.reshape(-1))
        labels, top = self._labels, 0
        for halvings, start, stop, width in reversed(levels):
            upsampled = np.empty((stop - start + 2, width + 2), np.int32)  # With a border of -1.
            _upsample_labels(labels, top, upsampled, start)
            _reassign_boundary_blocks(
                upsampled,
                start,
                halvings,
                as_static_int(halvings > 0),
                flat_pixels,
                as_channel_count(pixels.shape[2]),
                get_uint16_gain(pixels),
                first_row,
                *self.shape,
                self._coefficients,
                self._smoothness,
                self._pinned_seeds,
                NO_SUMS,
            )
            labels, top = upsampled, start
        return labels[1 + band.start - top : 1 + band.stop - top, 1:-1]


@inline
def _to_opponent_colour(value: float, green: float, c: int, channels: int) -> float:
    """Subtract `green` from red and blue, so that grey RGB gives the same result as one channel."""
    return value - green if channels == 3 and c != 1 else value


@inline
def _accumulate_block(
    sums: np.ndarray,
    region: int,
    sign: int,
    x: int,
    y: int,
    pixels: np.ndarray,
    p: int,
    static_channels: StaticInt,
) -> None:
    """Add (`sign` 1) or remove (`sign` -1) the block at `pixels[p]` in the sums of `region`."""
    sums[uintp(region), CONSTANT] += sign
    sums[uintp(region), X] += sign * x
    sums[uintp(region), Y] += sign * y
    for c in range(len(static_channels)):
        sums[uintp(region), COLOUR + c] += sign * np.int64(pixels[uintp(p + c)])


@kernel
def _sum_blocks(
    pixels: np.ndarray, static_channels: StaticInt, padded_labels: np.ndarray, region_count: int
) -> np.ndarray:
    sums = np.zeros((region_count, COLOUR + len(static_channels)), np.int64)
    width = padded_labels.shape[1] - 2
    for y in range(len(padded_labels) - 2):
        for x in range(width):
            region = np.int64(padded_labels[y + 1, x + 1])
            if region >= 0:
                _accumulate_block(
                    sums,
                    region,
                    np.int64(1),
                    x,
                    y,
                    pixels,
                    (y * width + x) * len(static_channels),
                    static_channels,
                )
    return sums


@kernel
def _compute_cost_coefficients(
    sums: np.ndarray, static_channels: StaticInt, halvings: int, metric: np.ndarray
) -> np.ndarray:
    """Return the coefficients of each region's linear cost, which is half of SNIC's key."""
    channels, block_count = len(static_channels), 0
    for region in range(len(sums)):
        block_count += sums[region, CONSTANT]
    space_weight = len(sums) / (block_count * 4.0**halvings)
    coefficients, mean = np.zeros(sums.shape), np.empty(COLOUR + channels)
    for region in range(len(sums)):
        region_coefficients, count = coefficients[region], sums[region, CONSTANT]
        green = np.float64(sums[region, COLOUR + min(1, channels - 1)])
        inverse_count = 1 / max(count, 1)
        for i in range(X, COLOUR):
            mean[i] = (sums[region, i] + count / 2) * ((1 << halvings) * inverse_count)
        for c in range(channels):
            mean[COLOUR + c] = (
                _to_opponent_colour(np.float64(sums[region, COLOUR + c]), green, c, channels)
                * inverse_count
            )
        region_coefficients[X], region_coefficients[Y] = (
            -space_weight * mean[X],
            -space_weight * mean[Y],
        )
        for c in range(channels):
            for other in range(channels):
                region_coefficients[COLOUR + c] -= metric[c, other] * mean[COLOUR + other]
        for i in range(X, COLOUR + channels):
            region_coefficients[CONSTANT] -= region_coefficients[i] * mean[i] / 2
    return coefficients


@kernel
def _upsample_labels(coarse: np.ndarray, coarse_top: int, fine: np.ndarray, top: int) -> None:
    """Upsample `coarse` by 2 into `fine`. Both have a border of -1; each `top` is a first row."""
    width = fine.shape[1] - 2
    fine[0].fill(-1)
    fine[-1].fill(-1)
    for row in range(1, len(fine) - 1):
        source, target = coarse[(top + row - 1) // 2 - coarse_top + 1, 1:], fine[row, 1:]
        for x in range((width + 1) // 2):
            label = source[x]
            target[2 * x], target[2 * x + 1] = label, label
        fine[row, 0] = fine[row, width + 1] = -1


@inline
def _is_simple_point(labels: np.ndarray, p: int, pitch: int) -> bool:
    """Return whether p's region stays connected without p: Yokoi's connectivity number is 1."""
    current = labels[uintp(p)]
    west, east = labels[uintp(p - 1)] == current, labels[uintp(p + 1)] == current
    north, south = labels[uintp(p - pitch)] == current, labels[uintp(p + pitch)] == current
    corner_count = (
        np.int64(west & north & (labels[uintp(p - pitch - 1)] == current))
        + (north & east & (labels[uintp(p - pitch + 1)] == current))
        + (east & south & (labels[uintp(p + pitch + 1)] == current))
        + (south & west & (labels[uintp(p + pitch - 1)] == current))
    )
    return np.int64(west) + east + north + south - corner_count == 1


@inline
def _is_pinned(pinned_seeds: np.ndarray, region: int, halvings: int, x: int, y: int) -> bool:
    return (pinned_seeds[region, 0] >> halvings == y) & (pinned_seeds[region, 1] >> halvings == x)


@inline
def _get_sample_positions(block: int, halvings: int, size: int) -> tuple[int, int]:
    """Return the coordinates of the pixels at 1/4 and 3/4 of `block` along one axis."""
    first = (4 * block + 1) << halvings >> 2
    return min(first, size - 1), min(first + (1 << halvings >> 1), size - 1)


@inline
def _sum_samples(pixels: np.ndarray, offsets: tuple, c: int, use_four_samples: StaticInt) -> float:
    value = np.int64(pixels[uintp(offsets[0] + c)])
    if len(use_four_samples):
        for k in range(1, 4):
            value += pixels[uintp(offsets[k] + c)]
    return np.float64(value)


@inline
def _choose_candidate(labels: np.ndarray, p: int, pitch: int) -> tuple[int, int]:
    """Return an adjacent region, and its count among p's 4 neighbours minus that of p's region."""
    current, west, north = labels[uintp(p)], labels[uintp(p - 1)], labels[uintp(p - pitch)]
    east, south = labels[uintp(p + 1)], labels[uintp(p + pitch)]
    candidate = south if south >= 0 else current
    candidate = north if (north != current) & (north >= 0) else candidate
    candidate = east if (east != current) & (east >= 0) else candidate
    candidate = west if (west != current) & (west >= 0) else candidate
    return candidate, (
        np.int64(west == candidate)
        + (east == candidate)
        + (north == candidate)
        + (south == candidate)
        - (west == current)
        - (east == current)
        - (north == current)
        - (south == current)
    )


@inline
def _subtract_coefficients(
    flat_coefficients: np.ndarray, current: int, candidate: int, term: int
) -> float:
    return flat_coefficients[uintp(current + term)] - flat_coefficients[uintp(candidate + term)]


@kernel
def _reassign_boundary_blocks(
    padded_labels: np.ndarray,
    top: int,
    halvings: int,
    use_four_samples: StaticInt,
    pixels: np.ndarray,
    static_channels: StaticInt,
    gain: int,
    first_row: int,
    height: int,
    width: int,
    coefficients: np.ndarray,
    smoothness: float,
    pinned_seeds: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Move each boundary block, in place, to an adjacent region if that has a lower cost.

    With `use_four_samples`, a block's colour is the mean of 4 full-resolution `pixels`. Otherwise
    `pixels` has one pixel per block, and `sums`, unless empty, is updated for each move.
    """
    channels, pitch = len(static_channels), padded_labels.shape[1]
    block_size = np.float64(1 << halvings)
    labels, flat_coefficients = padded_labels.reshape(-1), coefficients.reshape(-1)
    sample_halvings = halvings if len(use_four_samples) else 0
    stride, scale = COLOUR + channels, gain / 4 if len(use_four_samples) else np.float64(gain)
    for parity in range(2):
        for y in range(top + ((top + parity) & 1), top + len(padded_labels) - 2, 2):
            upper, lower = _get_sample_positions(y, sample_halvings, height)
            upper, lower = (
                (upper - first_row) * width * channels,
                (lower - first_row) * width * channels,
            )
            row_offset, centre_y = (y - top + 1) * pitch + 1, (y + 0.5) * block_size
            for start in range(0, pitch - 2, SCAN_WIDTH):
                p, count = row_offset + start, pitch - 2 - start
                bits = compare_labels(labels, p, p - 1, count) | compare_labels(
                    labels, p, p + 1, count
                )
                bits |= compare_labels(labels, p, p - pitch, count)
                bits |= compare_labels(labels, p, p + pitch, count)
                while bits:
                    bit, bits = pop_lowest_bit(bits)
                    x, p = start + bit, row_offset + start + bit
                    current = labels[uintp(p)]
                    candidate, extra_neighbours = _choose_candidate(labels, p, pitch)
                    current_offset, candidate_offset = (
                        max(current, 0) * stride,
                        max(candidate, 0) * stride,
                    )
                    left, right = (
                        _get_sample_positions(x, sample_halvings, width)
                        if len(use_four_samples)
                        else (x, x)
                    )
                    left, right = left * channels, right * channels
                    offsets = upper + left, upper + right, lower + left, lower + right

                    green = _sum_samples(pixels, offsets, min(1, channels - 1), use_four_samples)
                    colour_improvement = 0.0
                    for c in range(channels):
                        value = _to_opponent_colour(
                            _sum_samples(pixels, offsets, c, use_four_samples), green, c, channels
                        )
                        colour_improvement += _subtract_coefficients(
                            flat_coefficients, current_offset, candidate_offset, COLOUR + c
                        ) * (value * scale)
                    improvement = (
                        _subtract_coefficients(
                            flat_coefficients, current_offset, candidate_offset, CONSTANT
                        )
                        + smoothness * extra_neighbours
                    )
                    improvement += _subtract_coefficients(
                        flat_coefficients, current_offset, candidate_offset, X
                    ) * ((x + 0.5) * block_size)
                    improvement += (
                        _subtract_coefficients(
                            flat_coefficients, current_offset, candidate_offset, Y
                        )
                        * centre_y
                    )
                    if (improvement + colour_improvement > 0) & (current >= 0):
                        if len(pinned_seeds) and _is_pinned(
                            pinned_seeds, uintp(current), halvings, x, y
                        ):
                            continue
                        new_region = np.int64(
                            candidate if _is_simple_point(labels, p, pitch) else current
                        )
                        labels[uintp(p)] = new_region
                        if not len(use_four_samples) and len(sums):
                            _accumulate_block(
                                sums,
                                np.int64(current),
                                np.int64(-1),
                                x,
                                y,
                                pixels,
                                offsets[0],
                                static_channels,
                            )
                            _accumulate_block(
                                sums,
                                new_region,
                                np.int64(1),
                                x,
                                y,
                                pixels,
                                offsets[0],
                                static_channels,
                            )
