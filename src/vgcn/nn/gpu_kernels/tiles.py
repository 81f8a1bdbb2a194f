"""Launching a kernel, and its access to tiles of contiguous row-major matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch_kernel(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    x: Tensor,
    *arguments: object,
    **options: object,
) -> None:
    """Run ``kernel(x, *arguments)`` on the device of ``x``. Triton uses the current device."""
    with torch.cuda.device(x.device if x.is_cuda else -1):
        kernel[grid](x, *arguments, **options)


@triton.jit
def get_block_indices(axis: tl.constexpr, block_size: tl.constexpr) -> tl.tensor:
    """Return this program's indices along a grid ``axis``, as int64 so that offsets fit."""
    return tl.program_id(axis).to(tl.int64) * block_size + tl.arange(0, block_size)


@triton.jit
def load_tile(
    matrix: tl.tensor,
    width: int,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    column_mask: tl.tensor,
) -> tl.tensor:
    """Return ``matrix[rows][:, columns]`` in float32, with 0 where a mask is false."""
    mask = row_mask[:, None] & column_mask[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    width: int,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    column_mask: tl.tensor,
    values: tl.tensor,
) -> None:
    mask = row_mask[:, None] & column_mask[None, :]
    tl.store(matrix + rows[:, None] * width + columns[None, :], values, mask)
