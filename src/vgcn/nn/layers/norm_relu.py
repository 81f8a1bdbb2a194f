"""Batch normalisation followed by ReLU."""

import numpy as np
import torch
from torch import Tensor

from vgcn.nn.gpu_kernels.dispatch import can_use_gpu_kernels
from vgcn.nn.kernels.memory import can_use_kernels, promote_to_float32
from vgcn.nn.kernels.norm import FusedNormReLU, fold_batch_norm
from vgcn.nn.layers.batch_norm import BatchNorm


class NormReLU(BatchNorm):
    """Fused ``relu(batch_norm(x)) + skip`` for ``x`` and an optional ``skip`` of (rows, channels).

    The state dict is compatible with ``BatchNorm1d``'s. A single row has no variance, so it is
    normalised by the running statistics, also in training. An optional boolean ``mask`` selects the
    rows that count in the statistics.

    Args:
        channels: The number of features per row.

    Examples:
        >>> import torch
        >>> from vgcn.nn import NormReLU
        >>> NormReLU(1)(torch.tensor([[1.0], [3.0]])).round().tolist()
        [[0.0], [1.0]]
    """

    def fold_parameters(self) -> np.ndarray | None:
        # Another kernel can apply these scales and shifts, but only in float32 no-grad inference.
        if (
            self.training
            or torch.is_grad_enabled()
            or (weight := self.weight).dtype is not torch.float32
        ):
            return None
        state = self.running_mean, self.running_var, weight, self.bias
        return fold_batch_norm(*[tensor.numpy() for tensor in state], self.eps)

    def forward(
        self, x: Tensor, skip: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        if x.shape[1:] != (self.num_features,) or (skip is not None and skip.shape != x.shape):
            raise ValueError(
                f"x and skip must have the same shape (rows, {self.num_features}), "
                f"not {tuple(x.shape)} and {None if skip is None else tuple(skip.shape)}."
            )
        if can_use_gpu_kernels(x) and self.weight.dtype == torch.float32:
            from vgcn.nn.gpu_kernels.norm import NormReLUFunction

            skip = None if skip is None else skip.to(x.dtype)
            return NormReLUFunction.apply(x, self.weight, self.bias, skip, mask, self)
        if mask is not None or not can_use_kernels(x) or self.weight.dtype != torch.float32:
            inputs = promote_to_float32(x) if self.weight.dtype == torch.float32 else x
            out = super().forward(inputs, mask=mask).relu()
            return (out if skip is None else out + skip).to(x.dtype)

        use_batch_stats, momentum = self.training and x.shape[0] > 1, self.momentum
        if use_batch_stats:
            self.num_batches_tracked.add_(1)
            if momentum is None:  # A cumulative average, as in PyTorch.
                momentum = 1 / int(self.num_batches_tracked)
        return FusedNormReLU.apply(
            x,
            self.weight,
            self.bias,
            None if skip is None else skip.to(x.dtype),
            self.running_mean.numpy(),
            self.running_var.numpy(),
            momentum if use_batch_stats else None,
            self.eps,
        )
