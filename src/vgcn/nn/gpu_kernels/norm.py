"""Masked batch normalisation, ReLU and skip connection, with two kernels per pass.

The first writes each program's partial sums, which every program of the second adds up again. That
needs no atomic operations and no third launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vgcn.nn.gpu_kernels.tiles import (
    get_block_indices,
    launch_kernel,
    load_tile,
    store_tile,
)
from vgcn.nn.kernels.function import Context, Function

BLOCK_ROWS, BLOCK_CHANNELS = tl.constexpr(128), tl.constexpr(16)
MAX_PART_COUNT = tl.constexpr(64)
CUMULATIVE_MOMENTUM = tl.constexpr(-1.0)
# The rows of `state`. The row weight is 1 / rows, or 0 if the running statistics are used.
MEAN, INVERSE_STD, ROW_WEIGHT, STATE_ROW_COUNT = map(tl.constexpr, range(4))
SUM_COUNT = tl.constexpr(3)  # For each part and channel.


class NormReLUFunction(Function):
    """``relu(norm(x, mask=mask)) + skip``. ``weight`` and ``bias`` are those of ``norm``."""

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        skip: Tensor | None,
        mask: Tensor | None,
        norm: torch.nn.BatchNorm1d,
    ) -> Tensor:
        x, sums, grid = x.contiguous(), None, _compute_grid(x, has_sums=norm.training)
        if norm.training:
            sums = weight.new_empty(grid[0], SUM_COUNT.value, x.shape[1])
            launch_kernel(_sum_deviations, grid, x, mask, sums, *x.shape)
        out, state = torch.empty_like(x), weight.new_empty(STATE_ROW_COUNT.value, x.shape[1])
        inputs = x, mask, weight, bias, state
        launch_kernel(
            _forward,
            grid,
            *inputs,
            sums,
            None if skip is None else skip.contiguous(),
            out,
            norm.running_mean,
            norm.running_var,
            norm.num_batches_tracked,
            CUMULATIVE_MOMENTUM.value if norm.momentum is None else float(norm.momentum),
            norm.eps,
            *x.shape,
        )
        if norm.training and norm.momentum is None:
            assert norm.num_batches_tracked is not None
            norm.num_batches_tracked.add_(state[ROW_WEIGHT.value, 0] > 0)
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, _, weight, _, _ = saved = ctx.saved_tensors
        grid = _compute_grid(x, has_sums=True)
        inputs = *saved, weight.new_empty(grid[0], SUM_COUNT.value, x.shape[1]), grad.contiguous()
        grads = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
        launch_kernel(_sum_gradients, grid, *inputs, *x.shape)
        launch_kernel(_backward, grid, *inputs, *grads, *x.shape)
        return *grads, grad if ctx.needs_input_grad[3] else None, None, None


def _compute_grid(x: Tensor, *, has_sums: bool) -> tuple[int, int]:
    part_count = triton.cdiv(len(x), BLOCK_ROWS.value)
    return (
        min(part_count, MAX_PART_COUNT.value) if has_sums else part_count,
        triton.cdiv(x.shape[1], BLOCK_CHANNELS.value),
    )


@triton.jit
def _select_rows(
    block: int, mask: tl.tensor, row_count: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the rows of ``block``, whether each exists, and whether it is also in ``mask``."""
    rows = tl.cast(block, tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_row = rows < row_count
    is_real = is_row
    if mask is not None:
        is_real = tl.load(mask + rows, is_row, 0) != 0
    return rows, is_row, is_real


@triton.jit
def _store_part(
    sums: tl.tensor, index: int, terms: tl.tensor, columns: tl.tensor, channels: int
) -> None:
    offsets = (tl.program_id(0) * SUM_COUNT + index) * channels + columns
    tl.store(sums + offsets, tl.sum(terms, 0), columns < channels)


@triton.jit
def _add_parts(sums: tl.tensor, index: int, columns: tl.tensor, channels: int) -> tl.tensor:
    parts = tl.arange(0, MAX_PART_COUNT)
    rows, is_part = parts * SUM_COUNT + index, parts < tl.num_programs(0)
    return tl.sum(load_tile(sums, channels, rows, is_part, columns, columns < channels), 0)


@triton.jit(do_not_specialize=["row_count"])
def _sum_deviations(
    x: tl.tensor, mask: tl.tensor, sums: tl.tensor, row_count: int, channels: int
) -> None:
    """Sum 1, the deviation from row 0, and its square. The shift avoids cancellation."""
    columns = get_block_indices(1, BLOCK_CHANNELS)
    first_row = tl.load(x + columns, columns < channels, 0.0).to(tl.float32)
    counts = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    deviation_sums, square_sums = tl.zeros_like(counts), tl.zeros_like(counts)
    for block in range(tl.program_id(0), tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0)):
        rows, is_row, is_real = _select_rows(block, mask, row_count)
        values = load_tile(x, channels, rows, is_row, columns, columns < channels)
        deviations = tl.where(is_real[:, None], values - first_row[None, :], 0.0)
        counts += is_real[:, None].to(tl.float32)
        deviation_sums += deviations
        square_sums += deviations * deviations
    _store_part(sums, 0, counts, columns, channels)
    _store_part(sums, 1, deviation_sums, columns, channels)
    _store_part(sums, 2, square_sums, columns, channels)


@triton.jit(do_not_specialize=["row_count"])
def _forward(
    x: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    sums: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batch_count: tl.tensor,
    momentum: float,
    eps: float,
    row_count: int,
    channels: int,
) -> None:
    """Fill ``out`` and ``state``. With ``sums`` of several rows, update the running statistics."""
    columns = get_block_indices(1, BLOCK_CHANNELS)
    is_column = columns < channels
    is_writer = columns < tl.where(tl.program_id(0) == 0, channels, 0)
    mean = tl.load(running_mean + columns, is_column, 0.0)
    variance = tl.load(running_var + columns, is_column, 1.0)
    row_weight = tl.zeros_like(mean)
    if sums is not None:
        count = _add_parts(sums, 0, columns, channels)
        has_variance = count > 1
        row_weight = tl.where(has_variance, 1 / tl.maximum(count, 1.0), 0.0)
        shift = _add_parts(sums, 1, columns, channels) * row_weight
        batch_mean = tl.load(x + columns, is_column, 0.0).to(tl.float32) + shift
        mean_square = _add_parts(sums, 2, columns, channels) * row_weight
        batch_variance = tl.maximum(mean_square - shift * shift, 0.0)
        # All column blocks read `batch_count` for a cumulative average, so the caller adds to that.
        is_cumulative, new_count = momentum == CUMULATIVE_MOMENTUM, tl.load(batch_count) + 1
        rate = tl.where(is_cumulative, 1 / new_count.to(tl.float32), momentum)
        is_updated = is_writer & has_variance
        unbiased_variance = batch_variance / (1 - row_weight)
        tl.store(running_mean + columns, mean + rate * (batch_mean - mean), is_updated)
        tl.store(
            running_var + columns, variance + rate * (unbiased_variance - variance), is_updated
        )
        is_counter = is_updated & (columns < tl.where(is_cumulative, 0, 1))
        tl.store(batch_count + columns, new_count, is_counter)
        mean = tl.where(has_variance, batch_mean, mean)
        variance = tl.where(has_variance, batch_variance, variance)
    inverse_std = 1 / tl.sqrt(variance + eps)
    tl.store(state + MEAN * channels + columns, mean, is_writer)
    tl.store(state + INVERSE_STD * channels + columns, inverse_std, is_writer)
    tl.store(state + ROW_WEIGHT * channels + columns, row_weight, is_writer)

    weights, biases = tl.load(weight + columns, is_column), tl.load(bias + columns, is_column)
    for block in range(tl.program_id(0), tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0)):
        rows, is_row, is_real = _select_rows(block, mask, row_count)
        values = load_tile(x, channels, rows, is_row, columns, is_column)
        normalised = (values - mean[None, :]) * inverse_std[None, :]
        results = normalised * weights[None, :] + biases[None, :]
        results = tl.where(is_real[:, None] & ~(results < 0), results, 0.0)  # It keeps NaN.
        if skip is not None:
            results += load_tile(skip, channels, rows, is_row, columns, is_column)
        store_tile(out, channels, rows, is_row, columns, is_column, results)


@triton.jit
def _load_gradients(
    x: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    grad: tl.tensor,
    block: int,
    columns: tl.tensor,
    row_count: int,
    channels: int,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the normalised rows of ``block``, and the gradients before the ReLU."""
    is_column = columns < channels
    rows, is_row, is_real = _select_rows(block, mask, row_count)
    mean = tl.load(state + MEAN * channels + columns, is_column, 0.0)
    inverse_std = tl.load(state + INVERSE_STD * channels + columns, is_column, 0.0)
    values = load_tile(x, channels, rows, is_row, columns, is_column)
    normalised = tl.where(is_real[:, None], (values - mean[None, :]) * inverse_std[None, :], 0.0)
    weights, biases = tl.load(weight + columns, is_column), tl.load(bias + columns, is_column)
    is_active = is_real[:, None] & (normalised * weights[None, :] + biases[None, :] > 0)
    grads = load_tile(grad, channels, rows, is_row, columns, is_column)
    return normalised, tl.where(is_active, grads, 0.0)


@triton.jit(do_not_specialize=["row_count"])
def _sum_gradients(
    x: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    row_count: int,
    channels: int,
) -> None:
    columns = get_block_indices(1, BLOCK_CHANNELS)
    bias_terms = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    weight_terms = tl.zeros_like(bias_terms)
    for block in range(tl.program_id(0), tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0)):
        normalised, grads = _load_gradients(
            x, mask, weight, bias, state, grad, block, columns, row_count, channels
        )
        bias_terms += grads
        weight_terms += grads * normalised
    _store_part(sums, 0, bias_terms, columns, channels)
    _store_part(sums, 1, weight_terms, columns, channels)


@triton.jit(do_not_specialize=["row_count"])
def _backward(
    x: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    row_count: int,
    channels: int,
) -> None:
    columns = get_block_indices(1, BLOCK_CHANNELS)
    is_column = columns < channels
    bias_sums = _add_parts(sums, 0, columns, channels)
    weight_sums = _add_parts(sums, 1, columns, channels)
    if tl.program_id(0) == 0:
        tl.store(grad_bias + columns, bias_sums, is_column)
        tl.store(grad_weight + columns, weight_sums, is_column)
    row_weight = tl.load(state + ROW_WEIGHT * channels + columns, is_column)
    scales = tl.load(weight + columns, is_column)
    scales *= tl.load(state + INVERSE_STD * channels + columns, is_column)
    for block in range(tl.program_id(0), tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0)):
        rows, is_row, is_real = _select_rows(block, mask, row_count)
        normalised, grads = _load_gradients(
            x, mask, weight, bias, state, grad, block, columns, row_count, channels
        )
        grads -= (bias_sums[None, :] + normalised * weight_sums[None, :]) * row_weight[None, :]
        results = tl.where(is_real[:, None], grads * scales[None, :], 0.0)
        store_tile(grad_x, channels, rows, is_row, columns, is_column, results)
