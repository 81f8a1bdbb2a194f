"""When a layer uses its Triton kernel in place of PyTorch's operators."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from vgcn.nn.batch import AnyTopology

# `choose_hardware` adds each device on which the kernels compile and reproduce the CPU's results.
enabled_devices: set[torch.device] = set()


def can_use_gpu_kernels(x: Tensor, topology: AnyTopology | None = None) -> bool:
    """Return whether the kernels support the rows ``x``, and the edges of ``topology``.

    A backward pass reads each node's incoming edges as its outgoing ones, so it needs a symmetric
    ``topology``. `torch.compile` fuses the operators itself.
    """
    return (
        not torch.compiler.is_compiling()
        and x.device in enabled_devices
        and x.dtype in (torch.float32, torch.bfloat16)
        and x.numel() > 0
        and (topology is None or topology.is_symmetric or not torch.is_grad_enabled())
    )
