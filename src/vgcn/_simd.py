"""A Numba type that holds one row of a feature matrix in vector registers.

Numba vectorises a loop over channels, but it keeps the accumulators in memory, and the loop's
set-up costs more than processing a row of 64 values. Here the row's width is part of the type, so
`total += w * row` compiles to a few fused multiply-adds.

LLVM splits a vector across registers only if its length is a power of two; it scalarises other
lengths inside loops. A row is therefore a struct of such vectors: 146 lanes are 128 + 16 + 2.

Rows are float32. An int16 matrix holds the bits of bfloat16, converted on load and on store.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, datamodel
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

from vgcn._jit import IntrinsicDefinition, StaticInt, as_static_int, inline

FASTMATH_FLAGS = ("contract", "nsz")
F32, I32, I16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)


@cache
def choose_vector_width(width: int, sizes: tuple[int, ...] = (48, 32, 16)) -> StaticInt:
    """Return the first of `sizes` that divides `width`, or else `width`.

    A kernel that processes rows in chunks of this width is compiled once for all layers.
    """
    return as_static_int(next((size for size in sizes if width % size == 0), width))


class RowType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        sizes = (1 << bit for bit in reversed(range(lanes.bit_length())) if lanes >> bit & 1)
        self.vector_types = [ir.VectorType(F32, size) for size in sizes]
        super().__init__(f"Row({lanes})")


@register_model(RowType)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: datamodel.DataModelManager, row: RowType) -> None:
        super().__init__(manager, row, ir.LiteralStructType(row.vector_types))


def _make_vector_type(element: ir.Type, like: ir.Value) -> ir.VectorType:
    return ir.VectorType(element, like.type.count)


def _make_constant(element: ir.Type, value: float, like: ir.Value) -> ir.Constant:
    return ir.Constant(_make_vector_type(element, like), [value] * like.type.count)


def _unpack_vectors(
    context: BaseContext,
    builder: ir.IRBuilder,
    value_type: types.Type,
    value: ir.Value,
    row: RowType,
) -> list[ir.Value]:
    """Return the vectors of `value`. A scalar is broadcast to every lane of `row`."""
    if isinstance(value_type, RowType):
        return cgutils.unpack_tuple(builder, value)
    scalar = context.cast(builder, value, value_type, types.float32)
    return [
        builder.shuffle_vector(
            builder.insert_element(empty, scalar, I32(0)), empty, _make_constant(I32, 0, empty)
        )
        for empty in (ir.Constant(vector_type, ir.Undefined) for vector_type in row.vector_types)
    ]


def _compute_addresses(
    context: BaseContext,
    builder: ir.IRBuilder,
    argument_types: Sequence[types.Type],
    values: list[ir.Value],
    row: RowType,
) -> list[ir.Value]:
    """Return a pointer to each vector of row `values[1]` of the matrix `values[0]`."""
    matrix = context.make_array(argument_types[0])(context, builder, values[0])
    index = context.cast(builder, values[1], argument_types[1], types.intp)
    if context.enable_boundscheck:
        height, width = cgutils.unpack_tuple(builder, matrix.shape)
        cgutils.do_boundscheck(context, builder, index, height)
        cgutils.do_boundscheck(context, builder, index.type(row.lanes - 1), width)
        cgutils.do_boundscheck(context, builder, width, index.type(row.lanes + 1))
    pointer = builder.gep(matrix.data, [builder.mul(index, index.type(row.lanes))])
    element = context.get_data_type(argument_types[0].dtype)
    addresses = []
    for size in (vector_type.count for vector_type in row.vector_types):
        addresses.append(builder.bitcast(pointer, ir.VectorType(element, size).as_pointer()))
        pointer = builder.gep(pointer, [index.type(size)])
    return addresses


def _decode_bfloat16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    extended = builder.zext(bits, _make_vector_type(I32, bits))
    shifted = builder.shl(extended, _make_constant(I32, 16, bits))
    return builder.bitcast(shifted, _make_vector_type(F32, bits))


def _encode_bfloat16(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Round a float32 `vector` to the nearest bfloat16, with ties to even."""
    bits = builder.bitcast(vector, _make_vector_type(I32, vector))
    shift = _make_constant(I32, 16, vector)
    parity = builder.and_(builder.lshr(bits, shift), _make_constant(I32, 1, vector))
    bits = builder.add(builder.add(bits, parity), _make_constant(I32, 0x7FFF, vector))
    return builder.trunc(builder.lshr(bits, shift), _make_vector_type(I16, vector))


def _is_matrix(array: types.Array) -> bool:
    return array.ndim == 2 and array.layout == "C" and array.dtype in (types.float32, types.int16)


@intrinsic
def load_row(
    _: Context, matrix: types.Array, index: types.Integer, width: types.BaseTuple
) -> IntrinsicDefinition:
    """Return row `index` of a C-contiguous `matrix` that has `len(width)` columns."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        addresses = _compute_addresses(
            context, builder, signature.args, values, signature.return_type
        )
        vectors = [builder.load(address, align=2) for address in addresses]
        if matrix.dtype == types.int16:
            vectors = [_decode_bfloat16(builder, vector) for vector in vectors]
        return cgutils.make_anonymous_struct(builder, vectors)

    signature = RowType(len(width))(matrix, index, width)
    return (signature, generate_code) if _is_matrix(matrix) else None


@intrinsic
def store_row(
    _: Context, matrix: types.Array, index: types.Integer, row: RowType
) -> IntrinsicDefinition:
    """Write `row` to row `index` of a C-contiguous `matrix` of the same width."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> None:
        addresses = _compute_addresses(context, builder, signature.args, values, row)
        for vector, address in zip(
            cgutils.unpack_tuple(builder, values[2]), addresses, strict=True
        ):
            encoded = _encode_bfloat16(builder, vector) if matrix.dtype == types.int16 else vector
            builder.store(encoded, address, align=2)

    return (types.none(matrix, index, row), generate_code) if _is_matrix(matrix) else None


@inline
def add_to_row(matrix: np.ndarray, index: int, row: RowType, width: StaticInt) -> None:
    store_row(matrix, index, load_row(matrix, index, width) + row)


@intrinsic
def broadcast_scalar(
    _: Context, width: types.BaseTuple, scalar: types.Number
) -> IntrinsicDefinition:
    """Return a row of `len(width)` lanes that all equal `scalar`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        return cgutils.make_anonymous_struct(
            builder, _unpack_vectors(context, builder, scalar, values[1], signature.return_type)
        )

    return RowType(len(width))(width, scalar), generate_code


@intrinsic
def sum_lanes(_: Context, row: RowType) -> IntrinsicDefinition:
    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        total = F32(0)
        for vector in cgutils.unpack_tuple(builder, values[0]):
            function = cgutils.get_or_insert_function(
                builder.module,
                ir.FunctionType(F32, [F32, vector.type]),
                f"llvm.vector.reduce.fadd.v{vector.type.count}f32",
            )
            total = builder.call(function, [total, vector], fastmath=("reassoc", *FASTMATH_FLAGS))
        return total

    return types.float32(row), generate_code


def _make_elementwise(
    emit_operation: Callable[..., ir.Value], *operand_types: types.Type
) -> IntrinsicDefinition:
    """Define an elementwise operation on rows of one width. All but one operand may be scalars."""
    (row,) = {operand_type for operand_type in operand_types if isinstance(operand_type, RowType)}

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        operands = [
            _unpack_vectors(context, builder, value_type, value, row)
            for value_type, value in zip(signature.args, values, strict=True)
        ]
        results = [emit_operation(builder, *vectors) for vectors in zip(*operands, strict=True)]
        return cgutils.make_anonymous_struct(builder, results)

    return row(*operand_types), generate_code


def _emit_select(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, if_true: ir.Value, if_false: ir.Value
) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), if_true, if_false)


@intrinsic
def maximum(_: Context, a: types.Type, b: types.Type) -> IntrinsicDefinition:
    """Return the elementwise maximum. NaN propagates from `a` only."""
    return _make_elementwise(lambda builder, a, b: _emit_select(builder, b, a, b, a), a, b)


@intrinsic
def select_if_greater(
    _: Context, a: types.Type, b: types.Type, if_true: types.Type, if_false: types.Type
) -> IntrinsicDefinition:
    """Return `if_true` in the lanes where `a > b`, and `if_false` in the others."""
    return _make_elementwise(_emit_select, a, b, if_true, if_false)


def _emit_exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    power = builder.fmul(x, _make_constant(F32, math.log2(math.e), x))
    min_power = _make_constant(F32, -80.0, x)
    power = _emit_select(builder, min_power, power, min_power, power)
    integer_part = builder.fptosi(
        builder.fsub(power, _make_constant(F32, 0.5, x)), _make_vector_type(I32, x)
    )
    remainder = builder.fsub(power, builder.sitofp(integer_part, x.type))
    # Evaluate the Taylor series of 2**remainder, where |remainder| <= 1/2, by Horner's method.
    *terms, series = (
        _make_constant(F32, math.log(2) ** n / math.factorial(n), x) for n in range(7)
    )
    for term in reversed(terms):
        series = builder.fadd(
            builder.fmul(series, remainder, flags=FASTMATH_FLAGS), term, flags=FASTMATH_FLAGS
        )
    exponent_bits = builder.shl(
        builder.add(integer_part, _make_constant(I32, 127, x)), _make_constant(I32, 23, x)
    )
    return builder.fmul(series, builder.bitcast(exponent_bits, x.type))


@intrinsic
def exp(_: Context, row: RowType) -> IntrinsicDefinition:
    """Return e**x for x <= 0, with a relative error below 1e-5.

    Results are clamped to at least 2**-80 to avoid denormals.
    """
    return _make_elementwise(_emit_exp, row)


def _register_operators(instruction: str, *operators: Callable[..., object]) -> None:
    """Overload the binary `operators` for rows with the LLVM `instruction`."""

    @intrinsic
    def apply_instruction(_: Context, a: types.Type, b: types.Type) -> IntrinsicDefinition:
        return _make_elementwise(
            lambda builder, a, b: getattr(builder, instruction)(a, b, flags=FASTMATH_FLAGS), a, b
        )

    def choose_implementation(a: types.Type, b: types.Type) -> Callable[..., object] | None:
        return (lambda a, b: apply_instruction(a, b)) if RowType in (type(a), type(b)) else None

    for function in operators:
        overload(function, strict=False, jit_options={"forceinline": True})(choose_implementation)


_register_operators("fadd", operator.add, operator.iadd)
_register_operators("fsub", operator.sub, operator.isub)
_register_operators("fmul", operator.mul, operator.imul)
_register_operators("fdiv", operator.truediv, operator.itruediv)
