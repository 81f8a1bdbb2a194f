"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

``torch.optim.Muon`` always iterates in bfloat16, which many processors only emulate, and lets the
weights' norm drift. Here the norm is fixed: batch norm follows every such matrix, so only its
direction matters, and the learning rate is the angle by which it rotates.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.85
ITERATION_COUNT = 3
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
EPSILON = 1e-12


class Muon(torch.optim.Optimizer):
    def __init__(
        self, matrices: Iterable[Tensor], lr: float, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(matrices, {"lr": lr})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["velocity"] = torch.zeros_like(weight)
                velocity = state["velocity"].mul_(MOMENTUM).add_(weight.grad)
                update = _make_orthogonal(weight.grad.add(velocity, alpha=MOMENTUM), self.dtype)
                norm = weight.norm()
                scale, rate = norm / (update.norm() + EPSILON), group["lr"]
                if isinstance(rate, Tensor):  # Passing it as `value` would synchronise the device.
                    scale, rate = scale * rate, 1
                weight.addcmul_(update, scale, value=-rate)
                weight.mul_(norm / weight.norm())


def _make_orthogonal(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _make_orthogonal(matrix.T, dtype).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = (matrix / (matrix.norm() + EPSILON)).to(dtype)
    for _ in range(ITERATION_COUNT):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrix.dtype)
