"""Integer sums over each region, from which features are computed. They are exact in any order.

Each pixel column has its own accumulators, so that a row is added with vector instructions. A
column's accumulators are flushed to a region's sums at the row where the column's label changes.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numpy import uintp

from vgcn._jit import (
    IntrinsicDefinition,
    StaticInt,
    as_channel_count,
    as_static_int,
    inline,
    kernel,
)
from vgcn._scan import SCAN_WIDTH, compare_labels, pop_lowest_bit
from vgcn.io.quantization import get_uint16_gain

MOMENT_COUNT = 6  # The spatial moments: sums of 1, x, y, x**2, y**2 and x * y.
# The sums for each channel: the value; its central differences in x and y; its square; its absolute
# differences in x, y and both diagonals; and its absolute Laplacian.
VALUE, SLOPE_X, SLOPE_Y, SQUARE, ROUGH_X, ROUGH_Y, ROUGH_XY, ROUGH_YX, CURVE = range(9)
CHANNEL_SUM_COUNT = 9
SQUARE_HIGH_BITS = CHANNEL_SUM_COUNT  # Squares are split into halves to fit the accumulators.
# More rows could overflow an accumulator.
MAX_INT16_ROWS = 32
MAX_INT32_ROWS = 4096
# The accumulators of 8-bit pixels are int16, of which a vector holds twice as many.
INT16_TEMPLATE, INT32_TEMPLATE = np.empty(0, np.int16), np.empty(0, np.int32)
MAX_LANE_COUNT = 4  # The channels that are flushed as one vector.


def compute_pixel_sums(
    pixels: np.ndarray,
    labels: np.ndarray,
    region_count: int,
    rich: bool,
    rows: range,
    first_row: int,
) -> np.ndarray:
    """Return int64 sums of 16-bit values over `rows`, shaped (images, `region_count`, sums).

    A region has its moments, and then each kind of sum for all channels. Those are padded with
    undefined values to a multiple of `MAX_LANE_COUNT`, if there are over two.

    Row 0 of the NxHxWxC `pixels` is row `first_row` of the full image. A masked neighbour takes the
    value of the centre pixel, and a neighbour outside the array takes that of the nearest pixel.
    """
    image_count, height, _, channels = pixels.shape
    lane_count, kind_count = (
        channels if channels <= 2 else MAX_LANE_COUNT,
        CHANNEL_SUM_COUNT if rich else 1,
    )
    width = MOMENT_COUNT + (channels + -channels % lane_count) * kind_count
    sums = np.zeros((image_count, region_count, width), np.int64)
    has_masked_pixels = rich and int(labels[:, max(rows.start - 1, 0) : rows.stop + 1].min()) < 0
    _accumulate_sums(
        pixels.reshape(image_count, height, -1),
        as_channel_count(channels),
        as_static_int(lane_count),
        INT16_TEMPLATE if rich and pixels.itemsize == 1 else INT32_TEMPLATE,
        as_static_int(rich),
        get_uint16_gain(pixels),
        as_static_int(has_masked_pixels),
        labels,
        rows.start,
        rows.stop,
        first_row,
        sums,
    )
    return sums


@inline
def _pad_row(
    pixels: np.ndarray, labels: np.ndarray, channels: int, masked: StaticInt, padded_row: np.ndarray
) -> None:
    """Copy a row to `padded_row`, repeating its end pixels and writing -1 for masked pixels."""
    inner = padded_row[channels:]
    for i in range(len(pixels)):
        inner[i] = pixels[i]
    for x in range(len(labels) * len(masked)):
        if labels[x] < 0:
            inner[x * channels : (x + 1) * channels] = -1
    for c in range(channels):
        padded_row[c], inner[len(pixels) + c] = inner[c], inner[len(pixels) - channels + c]


@inline
def _count_half_bits(accumulators: np.ndarray) -> int:
    """Return half the bits of int16 or int32. Unlike `itemsize`, the compiler knows this."""
    return 8 if accumulators.dtype.type(2**15) < 0 else 16


@inline
def _compute_abs(difference: int, row: np.ndarray) -> int:
    return max(row.dtype.type(difference), row.dtype.type(-difference))


@inline
def _subtract_centre(row: np.ndarray, index: int, centre: int, masked: StaticInt) -> int:
    """Return `row[index] - centre`, or 0 if that neighbour is masked."""
    return row.dtype.type(0 if len(masked) and row[index] < 0 else row[index] - centre)


@inline
def _accumulate_texture(
    padded_rows: np.ndarray, y: int, channels: int, masked: StaticInt, column_sums: np.ndarray
) -> None:
    """Add row `y` to `column_sums`, in two loops: LLVM does not vectorise one with more outputs.

    Each term is cast back from int64, to which Numba promotes, so that a vector has more lanes.
    """
    above, current, below = padded_rows[(y - 1) % 3], padded_rows[y % 3], padded_rows[(y + 1) % 3]
    count, narrow = uintp(column_sums.shape[1] - SCAN_WIDTH), column_sums.dtype.type
    centre_offset, right_offset = uintp(channels), uintp(2 * channels)
    half_bits = _count_half_bits(column_sums)
    for i in range(count):
        centre = current[i + centre_offset]
        west = _subtract_centre(current, i, centre, masked)
        east = _subtract_centre(current, i + right_offset, centre, masked)
        north = _subtract_centre(above, i + centre_offset, centre, masked)
        south = _subtract_centre(below, i + centre_offset, centre, masked)
        column_sums[ROUGH_X, i] += narrow(_compute_abs(east, current) + _compute_abs(west, current))
        column_sums[ROUGH_Y, i] += narrow(
            _compute_abs(south, current) + _compute_abs(north, current)
        )
        column_sums[CURVE, i] += _compute_abs(east + west + south + north, current)
        column_sums[SLOPE_X, i] += narrow(east - west)
        column_sums[SLOPE_Y, i] += narrow(south - north)
    for i in range(count):
        centre = current[i + centre_offset]
        north_west = _subtract_centre(above, i, centre, masked)
        south_east = _subtract_centre(below, i + right_offset, centre, masked)
        south_west = _subtract_centre(below, i, centre, masked)
        north_east = _subtract_centre(above, i + right_offset, centre, masked)
        square = narrow(centre * centre)
        column_sums[ROUGH_XY, i] += narrow(
            _compute_abs(north_west, current) + _compute_abs(south_east, current)
        )
        column_sums[ROUGH_YX, i] += narrow(
            _compute_abs(south_west, current) + _compute_abs(north_east, current)
        )
        column_sums[VALUE, i] += centre
        column_sums[SQUARE, i] += narrow(square & (1 << half_bits) - 1)
        column_sums[SQUARE_HIGH_BITS, i] += narrow(square >> half_bits & (1 << half_bits) - 1)


@inline
def _sum_squares_below(n: int) -> int:
    return (n - 1) * n * (2 * n - 1) // 6


@inline
def _add_moments(
    flat_sums: np.ndarray, offset: int, x: int, top: int, bottom: int, rich: StaticInt
) -> None:
    """Add the spatial moments of rows `top` to `bottom - 1` of column `x`."""
    count = bottom - top
    sum_y = (top + bottom - 1) * count >> 1
    flat_sums[uintp(offset)] += count
    flat_sums[uintp(offset + 1)] += count * x
    flat_sums[uintp(offset + 2)] += sum_y
    if len(rich):
        flat_sums[uintp(offset + 3)] += count * x * x
        flat_sums[uintp(offset + 4)] += top * (2 * sum_y - count * top) + _sum_squares_below(count)
        flat_sums[uintp(offset + 5)] += sum_y * x


@intrinsic
def _add_lanes(
    _: Context,
    sums: types.Array,
    index: types.Integer,
    terms: types.Array,
    term_index: types.Integer,
    factor: types.Integer,
    lanes: types.BaseTuple,
) -> IntrinsicDefinition:
    """Add `factor` times a vector of `terms` to one of the int64 `sums`. The indices are flat."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> None:
        def get_address(array_type: types.Array, array: ir.Value, first: ir.Value) -> ir.Value:
            fields = context.make_array(array_type)(context, builder, array)
            if context.enable_boundscheck:
                cgutils.do_boundscheck(
                    context, builder, builder.add(first, first.type(len(lanes) - 1)), fields.nitems
                )
            vector = ir.VectorType(context.get_data_type(array_type.dtype), len(lanes))
            return builder.bitcast(builder.gep(fields.data, [first]), vector.as_pointer())

        target = get_address(sums, *values[:2])
        total = builder.load(target, align=8)
        addends = builder.sext(builder.load(get_address(terms, *values[2:4]), align=2), total.type)
        factors = ir.Constant(ir.VectorType(values[4].type, len(lanes)), ir.Undefined)
        for lane in range(len(lanes)):
            factors = builder.insert_element(factors, values[4], ir.IntType(32)(lane))
        products = builder.mul(addends, builder.sext(factors, total.type))
        builder.store(builder.add(total, products), target, align=8)

    return types.none(sums, types.intp, terms, types.intp, types.int32, lanes), generate_code


@inline
def _add_channel_sums(
    flat_sums: np.ndarray,
    offset: int,
    column_sums: np.ndarray,
    column: int,
    channels: int,
    lanes: StaticInt,
    rich: StaticInt,
    gain: int,
) -> None:
    """Add the accumulators of one pixel column, on the scale of 16-bit values."""
    padded_channels, pitch = channels + -channels % len(lanes), column_sums.shape[1]
    for c in range(0, channels, len(lanes)):
        for k in range(CHANNEL_SUM_COUNT + 1 if len(rich) else 1):
            kind, factor = k, gain * gain if k == SQUARE else gain
            if k == SQUARE_HIGH_BITS:
                kind, factor = SQUARE, gain * gain << _count_half_bits(column_sums)
            _add_lanes(
                flat_sums,
                offset + kind * padded_channels + c,
                column_sums,
                k * pitch + column + c,
                factor,
                lanes,
            )


@kernel
def _accumulate_sums(
    pixels: np.ndarray,
    static_channels: StaticInt,
    lanes: StaticInt,
    accumulator_template: np.ndarray,
    rich: StaticInt,
    gain: int,
    masked: StaticInt,
    labels: np.ndarray,
    start: int,
    stop: int,
    first_row: int,
    sums: np.ndarray,
) -> None:
    image_count, height, width = labels.shape
    channels, sums_per_channel = len(static_channels), CHANNEL_SUM_COUNT if len(rich) else 1
    stride, dtype = sums.shape[2], accumulator_template.dtype
    max_rows = MAX_INT16_ROWS if _count_half_bits(accumulator_template) == 8 else MAX_INT32_ROWS
    flat_labels, flat_sums = labels.reshape(-1), sums.reshape(-1)
    padded_width = -(-width * channels // SCAN_WIDTH) * SCAN_WIDTH  # No scalar loop tail.
    # The extra columns keep the last vector of `_add_lanes` within the array.
    column_sums = np.zeros((sums_per_channel + len(rich), padded_width + SCAN_WIDTH), dtype)
    padded_rows = np.zeros((3, (padded_width + 2 * channels) * len(rich)), dtype)
    run_starts = np.empty(width, np.int64)

    for image in range(image_count):
        run_starts.fill(start)
        for y in range(start - 2 * len(rich), stop):
            if len(rich):
                next_y = min(max(y + 1, 0), height - 1)
                _pad_row(
                    pixels[image, next_y],
                    labels[image, next_y],
                    channels,
                    masked,
                    padded_rows[(y + 1) % 3],
                )
                if y < start:
                    continue
                _accumulate_texture(padded_rows, y, channels, masked, column_sums)
            else:
                values, value_sums = pixels[image, y], column_sums[VALUE]
                for i in range(len(values)):
                    value_sums[i] += values[i]

            row_offset = (image * height + y) * width
            should_flush = y + 1 == stop or (y + 1) % max_rows == 0
            for left in range(0, width, SCAN_WIDTH):
                if should_flush:
                    bits = (1 << min(SCAN_WIDTH, width - left)) - 1
                else:
                    bits = compare_labels(
                        flat_labels, row_offset + left, row_offset + left + width, width - left
                    )
                while bits:
                    x, bits = pop_lowest_bit(bits)
                    x += left
                    label = flat_labels[uintp(row_offset + x)]
                    if label >= 0:
                        region_offset = (image * sums.shape[1] + label) * stride
                        _add_moments(
                            flat_sums,
                            region_offset,
                            x,
                            first_row + run_starts[uintp(x)],
                            first_row + y + 1,
                            rich,
                        )
                        _add_channel_sums(
                            flat_sums,
                            region_offset + MOMENT_COUNT,
                            column_sums,
                            x * channels,
                            channels,
                            lanes,
                            rich,
                            gain,
                        )
                    run_starts[uintp(x)] = y + 1
                    for k in range(sums_per_channel + len(rich)):
                        for c in range(channels):
                            column_sums[k, uintp(x * channels + c)] = 0
