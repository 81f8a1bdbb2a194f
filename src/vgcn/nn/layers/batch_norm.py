"""Batch normalisation that ignores padding rows."""

import torch
from torch import Tensor, nn


class BatchNorm(nn.BatchNorm1d):
    """``BatchNorm1d`` with the statistics of the rows in an optional boolean ``mask``.

    A single row has no variance, so it is normalised by the running statistics, also in training.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels)

    def forward(self, x: Tensor, *, mask: Tensor | None = None) -> Tensor:
        if not self.training or len(x) == 1:
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        if mask is None:
            return super().forward(x)
        count, weights = mask.sum(), mask[:, None].to(self.weight.dtype)
        has_variance = count > 1  # A tensor, since a branch would synchronise the device.
        mean = torch.where(has_variance, (x * weights).sum(0) / count, self.running_mean)
        centred = (x - mean) * weights
        variance = torch.where(has_variance, (centred * centred).sum(0) / count, self.running_var)
        with torch.no_grad():
            batch_count = self.num_batches_tracked.add_(has_variance)
            momentum = 1 / batch_count.clamp(min=1) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(variance * (count / (count - 1).clamp(min=1)), momentum)
        scales = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias, centred, scales).to(x.dtype)
