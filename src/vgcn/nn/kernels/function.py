"""The base class of the kernels' autograd functions."""

import torch
from torch import Tensor


class Context:
    """The attributes that the kernels use on autograd's ``ctx``, and its no-grad replacement."""

    saved_tensors: tuple[Tensor, ...]
    kernel_args: tuple  # Non-tensor state that the forward pass saves for the backward pass.

    def __init__(self, input_count: int) -> None:
        self.needs_input_grad = (False,) * input_count

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Discard ``tensors``, since no backward pass follows."""


class Function(torch.autograd.Function):
    """Bypasses autograd in no-grad mode. On a single graph, its overhead exceeds the kernel's."""

    @classmethod
    def apply(cls, *arguments: object) -> Tensor:
        if torch.is_grad_enabled():
            return super().apply(*arguments)
        return cls.forward(Context(len(arguments)), *arguments)
