"""The directions in which `GeoConv` averages, and the weight of each edge in them."""

import torch
from torch import Tensor

SELF, LEFT, RIGHT, ABOVE, BELOW = range(5)
DIRECTION_COUNT = 5
MIN_DIRECTION_WEIGHT = 0.1  # Squared cosines up to this value are dropped.


def compute_direction_entries(
    displacements: Tensor, targets: Tensor, is_loop: Tensor, node_count: int
) -> tuple[Tensor, Tensor]:
    """Return the rows and weights of the direction matrix, with two entries for each edge.

    The entries are the edge's horizontal and vertical component. A self-loop has neither, and its
    first entry is the node's own row. `GraphLevel.directions` is the CPU's kernel for this.
    """
    squares = displacements.square()
    weights = squares * (squares.sum(1, keepdim=True) + 1e-12).reciprocal()
    is_vertical = torch.arange(2, device=targets.device)
    # Offsets in the ratio 1:3 are common, so this rounds like the kernel, which compares float32
    # weights with the float64 threshold.
    weights = torch.where(
        is_loop[:, None], 1 - is_vertical, weights * (weights >= MIN_DIRECTION_WEIGHT)
    ).flatten()
    directions = LEFT + (ABOVE - LEFT) * is_vertical + (displacements > 0)
    rows = DIRECTION_COUNT * targets[:, None] + directions.masked_fill(is_loop[:, None], SELF)
    rows = rows.flatten()
    totals = weights.new_zeros(DIRECTION_COUNT * node_count).index_add_(0, rows, weights)
    return rows, weights / totals.clamp(min=1).index_select(0, rows)
