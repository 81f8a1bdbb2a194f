"""Intrinsics for scanning large images: vectorised label comparison, bit iteration and prefetch."""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from vgcn._jit import IntrinsicDefinition, inline

SCAN_WIDTH = 32  # Labels per vector comparison.


@intrinsic
def _compare_vectors(
    _: Context, labels: types.Array, first: types.Integer, second: types.Integer
) -> IntrinsicDefinition:
    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        data = context.make_array(labels)(context, builder, values[0]).data
        pointer_type = ir.VectorType(ir.IntType(32), SCAN_WIDTH).as_pointer()
        a, b = (
            builder.load(builder.bitcast(builder.gep(data, [index]), pointer_type), align=4)
            for index in values[1:]
        )
        bits = builder.bitcast(builder.icmp_signed("!=", a, b), ir.IntType(SCAN_WIDTH))
        return builder.zext(bits, ir.IntType(64))

    is_supported = (labels.dtype, labels.ndim, labels.layout) == (types.int32, 1, "C")
    return (types.int64(labels, types.int64, types.int64), generate_code) if is_supported else None


@inline
def compare_labels(labels: np.ndarray, first: int, second: int, count: int) -> int:
    """Return a bit mask whose bit k is `labels[first + k] != labels[second + k]`.

    Only the lowest `min(count, SCAN_WIDTH)` bits can be set.
    """
    count = min(count, SCAN_WIDTH)
    if max(first, second) + SCAN_WIDTH <= len(labels):
        return _compare_vectors(labels, first, second) & ((1 << count) - 1)
    bits = 0
    for k in range(count):
        bits |= (labels[first + k] != labels[second + k]) << k
    return bits


@intrinsic
def count_trailing_zeros(_: Context, bits: types.Integer) -> IntrinsicDefinition:
    """Return the index of the lowest set bit. The result is undefined if `bits` is 0."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        return builder.cttz(values[0], cgutils.true_bit)

    return bits(bits), generate_code


@inline
def pop_lowest_bit(bits: int) -> tuple[int, int]:
    """Return the index of the lowest set bit, and `bits` with that bit cleared."""
    return count_trailing_zeros(bits), bits & (bits - 1)


@intrinsic
def prefetch_element(_: Context, array: types.Array, index: types.Integer) -> IntrinsicDefinition:
    """Prefetch `array[index]` of a flat array into the CPU cache. `index` may be out of bounds."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t)
        hints = [ir.IntType(32)(hint) for hint in (0, 3, 1)]  # Read, maximum locality, data cache.
        prototype = ir.FunctionType(ir.VoidType(), [value.type for value in (address, *hints)])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(function, [address, *hints])

    return types.none(array, types.int64), generate_code
