"""Products of a tall feature matrix and a small weight matrix, in pooled memory.

In bfloat16, PyTorch compiles code for each new shape, which takes longer than most of these
products, and every batch has a different node count. So each product is computed in two blocks
whose row counts come from a small set: a main block, and a tail block that overlaps it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from vgcn.nn.kernels import memory
from vgcn.nn.kernels.function import Context, Function
from vgcn.nn.kernels.parallel import count_chunks

BLOCK_SIZES_PER_OCTAVE = 8
MIN_BLOCK_ROWS = 64


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return ``x @ weight.T`` in the dtype of ``x``, like `torch.nn.functional.linear`."""
    if x.shape[0] >= MIN_BLOCK_ROWS and memory.can_use_kernels(x):
        return _Linear.apply(x, weight)
    return functional.linear(x, weight if weight.dtype is x.dtype else weight.to(x.dtype))


def _choose_block_sizes(x: Tensor) -> tuple[int, int]:
    """Return the row counts of the main block and of the tail block, which is 0 if unneeded."""
    row_count = x.shape[0]
    if x.dtype is not torch.bfloat16 or row_count < MIN_BLOCK_ROWS:
        return row_count, 0
    step = max((1 << row_count.bit_length() - 1) // BLOCK_SIZES_PER_OCTAVE, MIN_BLOCK_ROWS)
    return row_count - row_count % step, step if row_count % step else 0


def multiply_matrices(x: Tensor, weight: Tensor) -> Tensor:
    """Return ``x @ weight`` in the dtype of ``x``, without autograd."""
    out, _ = memory.allocate_tensor(x.shape[0], weight.shape[1], x.dtype)
    weight = weight.to(x.dtype)
    main_rows, tail_rows = _choose_block_sizes(x)
    if not tail_rows:
        return torch.mm(x, weight, out=out)
    torch.mm(x[:main_rows], weight, out=out[:main_rows])
    torch.mm(x[-tail_rows:], weight, out=out[-tail_rows:])
    return out


def multiply_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a.T @ b`` in float32."""
    if a.shape[1] > b.shape[1]:  # MKL is up to six times faster with the narrower matrix first.
        return multiply_transposed(b, a).T
    main_rows, tail_rows = _choose_block_sizes(a)
    if not tail_rows:
        return _multiply_in_chunks(a, b)
    tail = a[-tail_rows:].clone()
    tail[: main_rows + tail_rows - len(a)] = 0  # These rows overlap the main block.
    return _multiply_in_chunks(a[:main_rows], b[:main_rows]).add_(tail.T @ b[-tail_rows:])


def _multiply_in_chunks(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a.T @ b`` with one chunk of rows per thread, faster than splitting the output."""
    chunk_count = count_chunks(len(a))
    chunk_rows = len(a) // chunk_count
    if chunk_count == 1:
        return (a.T @ b).float()
    aligned_rows = chunk_rows * chunk_count
    products = torch.bmm(
        a[:aligned_rows].reshape(chunk_count, chunk_rows, -1).mT,
        b[:aligned_rows].reshape(chunk_count, chunk_rows, -1),
    )
    result = products.sum(0, dtype=torch.float32)
    return result if aligned_rows == len(a) else result + a[aligned_rows:].T @ b[aligned_rows:]


class _Linear(Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return multiply_matrices(x, weight.T)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        return multiply_matrices(grad, weight) if ctx.needs_input_grad[
            0
        ] else None, multiply_transposed(grad, x)
