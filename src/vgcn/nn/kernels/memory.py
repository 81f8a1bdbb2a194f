"""A memory pool for the kernels' tensors, and NumPy views of tensors.

The C allocator returns blocks of a few megabytes to the system as soon as they are freed, so every
training step would page-fault its activations in again. That costs more than the arithmetic. The
pool reuses a freed block, still in the CPU cache, for the next tensor of the same size class.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from vgcn._jit import StaticInt

# Allocations outside this range bypass the pool.
MIN_POOLED_BYTES = 2**16
MAX_POOLED_BYTES = 2**27
MAX_RETAINED_BYTES = 2**19  # Small blocks survive trimming, which speeds up single-graph calls.
ALIGNMENT_BYTES = 64
_free_lists: defaultdict[int, list[memoryview]] = defaultdict(list)
_leases: dict[int, weakref.ref] = {}


def can_use_kernels(x: Tensor) -> bool:
    """Return whether the fused kernels support ``x``. `torch.compile` cannot trace them."""
    is_supported = x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)
    return is_supported and not torch.compiler.is_compiling()


def promote_to_float32(x: Tensor) -> Tensor:
    """Return ``x`` in float32 or wider, because PyTorch's scatter-add rounds after every term.

    A sum of ones saturates at 256 in bfloat16. Promote before gathering rows too, since the
    gradient of a gather is a scatter-add.
    """
    return x.to(torch.promote_types(x.dtype, torch.float32))


def copy_to_device(values: np.ndarray | Tensor, device: torch.device | str) -> Tensor:
    """Copy ``values`` to ``device``. A CUDA copy is asynchronous, which requires pinned memory."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if tensor.is_cpu and torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")


def allocate_tensor(
    row_count: int, width: int, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, np.ndarray]:
    """Return an uninitialised pooled tensor and its `as_array` view."""
    array = allocate_array(row_count, width, np.int16 if dtype is torch.bfloat16 else np.float32)
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor, array


def allocate_array(row_count: int, width: int, dtype: type = np.float32) -> np.ndarray:
    """Return an uninitialised array whose block returns to the pool when its last view is freed."""
    byte_count = row_count * width * np.dtype(dtype).itemsize
    if not MIN_POOLED_BYTES <= byte_count <= MAX_POOLED_BYTES:
        return np.empty((row_count, width), dtype)
    free_list = _free_lists[byte_count.bit_length()]
    try:
        block = free_list.pop()
    except IndexError:
        memory = np.empty((1 << byte_count.bit_length()) + ALIGNMENT_BYTES, np.uint8)
        block = memory[-memory.ctypes.data % ALIGNMENT_BYTES :].data
    # An array over an external buffer is the base of all its views, so they keep `lease` alive.
    lease: np.ndarray = np.frombuffer(block, dtype, row_count * width)
    key = id(lease)

    def release_block(_: object) -> None:
        del _leases[key]
        free_list.append(block)

    _leases[key] = weakref.ref(lease, release_block)
    return lease.reshape(row_count, width)


@contextmanager
def trim_pool_on_exit() -> Iterator[None]:
    """Release the pool's free blocks above the size class of `MAX_RETAINED_BYTES` on exit."""
    try:
        yield
    finally:
        for size_class in range(MAX_RETAINED_BYTES.bit_length(), MAX_POOLED_BYTES.bit_length()):
            _free_lists.pop(size_class + 1, None)


def as_array(x: Tensor) -> np.ndarray:
    """Return ``x`` as the contiguous array that `vgcn._simd` reads, with bfloat16 viewed as int16.

    Gradients must be disabled, as they are inside an autograd function.
    """
    return (x.view(torch.int16) if x.dtype is torch.bfloat16 else x).contiguous().numpy()


def as_vectors(x: Tensor, vector_width: StaticInt) -> np.ndarray:
    """Return `as_array` of ``x``, reshaped to one SIMD vector of ``vector_width`` lanes per row."""
    return as_array(x).reshape(-1, len(vector_width))
