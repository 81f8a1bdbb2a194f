"""Sparse matrices, and their products with feature matrices."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from vgcn._jit import StaticInt, kernel
from vgcn._simd import broadcast_scalar, choose_vector_width, load_row, store_row
from vgcn.nn.kernels import memory
from vgcn.nn.kernels.dense import multiply_matrices, multiply_transposed
from vgcn.nn.kernels.function import Context, Function
from vgcn.nn.kernels.parallel import Parallel

# In lanes, by preference. Each vector rereads the row's entries, but a wider one spills registers.
VECTOR_WIDTHS = 48, 64, 32
MAX_UNPADDED_WIDTH = 256  # A wider row is too slow to compile as one vector, so it is padded.


class CSRMatrix(NamedTuple):
    """Compressed sparse rows. Row i has the entries ``row_offsets[i]:row_offsets[i + 1]``."""

    row_offsets: np.ndarray
    columns: np.ndarray
    weights: np.ndarray

    def multiply_dense(self, x: Tensor, block_count: int = 1) -> Tensor:
        """Return ``self @ x``, with every ``block_count`` consecutive rows concatenated."""
        row_count, width = (len(self.row_offsets) - 1) // block_count, x.shape[1]
        if width > MAX_UNPADDED_WIDTH and all(width % size for size in VECTOR_WIDTHS):
            padded = torch.nn.functional.pad(x, (0, -width % VECTOR_WIDTHS[0]))
            product = self.multiply_dense(padded, block_count).view(row_count, block_count, -1)
            return product[..., :width].flatten(1).contiguous()
        out, sums = memory.allocate_tensor(row_count, block_count * width, x.dtype)
        vector_width = choose_vector_width(width, VECTOR_WIDTHS)
        matrices = memory.as_vectors(x, vector_width), sums.reshape(-1, len(vector_width))
        _multiply_csr.run_over_rows(
            len(self.row_offsets) - 1, width // len(vector_width), vector_width, *self, *matrices
        )
        return out


class TensorAggregation(NamedTuple):
    """A `SparseAggregation` as tensors on one device, applied with PyTorch's operators."""

    rows: Tensor  # target * block_count + block index
    sources: Tensor | None  # None if entry e reads row e.
    weights: Tensor | None  # None if all are 1.
    shape: tuple[int, int]
    block_count: int = 1

    def to_device(self, device: torch.device) -> TensorAggregation:
        return self

    def apply(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """Return the result of `SparseAggregation.apply`."""
        terms = memory.promote_to_float32(x)
        if self.sources is not None:
            terms = terms.index_select(0, self.sources)
        if self.weights is not None:
            terms = terms * self.weights[:, None]
        sums = terms.new_zeros(self.shape[0] * self.block_count, x.shape[1])
        sums = sums.index_add_(0, self.rows, terms).to(x.dtype)
        sums = sums.view(self.shape[0], self.block_count * x.shape[1])
        out = sums if weight is None else sums @ weight.to(x.dtype).T
        return out if bias is None else out + bias.to(x.dtype)


@dataclass
class SparseAggregation:
    """A constant sparse matrix that computes ``block_count`` weighted sums for each target.

    ``shape`` is (targets, sources). Entry e adds ``weights[e] * x[sources[e]]`` to sum
    ``block_indices[e]`` of ``targets[e]``.
    """

    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    shape: tuple[int, int]
    block_indices: np.ndarray | None = None
    block_count: int = 1
    _device_copy: TensorAggregation | None = field(default=None, init=False, repr=False)

    def to_device(self, device: torch.device) -> TensorAggregation:
        """Return the entries on ``device``. The copy is cached, so all layers reuse it."""
        if self._device_copy is None or self._device_copy.rows.device != device:
            rows, sources, weights = (
                memory.copy_to_device(array, device)
                for array in (self._get_row_indices(self.targets), self.sources, self.weights)
            )
            self._device_copy = TensorAggregation(
                rows, sources, weights, self.shape, self.block_count
            )
        return self._device_copy

    @cached_property
    def csr(self) -> CSRMatrix:
        return self._build_csr(self.targets, self.sources, self.shape[0])

    @cached_property
    def transposed_csr(self) -> CSRMatrix:
        """The matrix with each block transposed, for the backward pass."""
        return self._build_csr(self.sources, self.targets, self.shape[1])

    def _build_csr(self, rows: np.ndarray, columns: np.ndarray, node_count: int) -> CSRMatrix:
        return CSRMatrix(
            *build_csr(
                self._get_row_indices(rows), columns, self.weights, node_count * self.block_count
            )
        )

    def _get_row_indices(self, nodes: np.ndarray) -> np.ndarray:
        return (
            nodes
            if self.block_indices is None
            else nodes * np.int32(self.block_count) + self.block_indices
        )

    def apply(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """Return ``sums @ weight.T + bias``, where ``sums`` concatenates each target's sums of x.

        ``weight`` is required if ``block_count`` is above 1.
        """
        if x.ndim != 2 or len(x) != self.shape[1]:
            raise ValueError(
                f"x must have shape ({self.shape[1]}, channels), not {tuple(x.shape)}."
            )
        if memory.can_use_kernels(x):
            return _SparseLinear.apply(x, weight, bias, self)
        return self.to_device(x.device).apply(x, weight, bias)


class _SparseLinear(Function):
    """``sum_k A_k x W_k`` over the sparse blocks A_k.

    Both gradients follow from ``A_k^T grad``, so the wide matrix of sums is not saved. A first
    layer, whose input needs no gradient, saves it instead and skips the transposition.
    """

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        aggregation: SparseAggregation,
    ) -> Tensor:
        ctx.kernel_args = (aggregation,)
        sums = aggregation.csr.multiply_dense(x, aggregation.block_count)
        ctx.save_for_backward(x if ctx.needs_input_grad[0] else sums, weight)
        out = sums if weight is None else multiply_matrices(sums, weight.T)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (aggregation,) = ctx.kernel_args
        block_count = aggregation.block_count
        grad_bias = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        if not ctx.needs_input_grad[0]:
            return None, None if weight is None else multiply_transposed(grad, x), grad_bias, None
        sums = aggregation.transposed_csr.multiply_dense(grad, block_count)
        if weight is None:
            return sums, None, grad_bias, None
        out_channels, in_channels = len(weight), x.shape[1]
        stacked_weight = (
            weight.view(out_channels, block_count, in_channels)
            .transpose(0, 1)
            .reshape(-1, in_channels)
        )
        grad_weight = (
            multiply_transposed(sums, x)
            .view(block_count, out_channels, in_channels)
            .transpose(0, 1)
        )
        return (
            multiply_matrices(sums, stacked_weight),
            grad_weight.reshape(weight.shape),
            grad_bias,
            None,
        )


@kernel
def build_csr(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, row_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Stably sort COO entries by row, and return the row offsets, the columns and the values."""
    row_offsets = np.zeros(row_count + 2, np.uint32)
    for row in rows:
        row_offsets[uintp(row + 2)] += 1
    for row in range(row_count):
        row_offsets[row + 2] += row_offsets[row + 1]
    sorted_columns, sorted_values = np.empty_like(columns), np.empty_like(values)
    for e in range(len(rows)):
        position = row_offsets[uintp(rows[e] + 1)]
        row_offsets[uintp(rows[e] + 1)] = position + 1
        sorted_columns[position], sorted_values[position] = columns[e], values[e]
    return row_offsets[:-1], sorted_columns, sorted_values


@Parallel
def _multiply_csr(
    chunk: int,
    start: int,
    stop: int,
    vectors_per_row: int,
    width: StaticInt,
    row_offsets: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(start, stop):
        for vector in range(vectors_per_row):
            result = broadcast_scalar(width, 0)
            for e in range(row_offsets[row], row_offsets[row + 1]):
                result += weights[e] * load_row(x, columns[e] * vectors_per_row + vector, width)
            store_row(out, row * vectors_per_row + vector, result)
