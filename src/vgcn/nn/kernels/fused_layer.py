"""A whole layer of inference in one pass: neighbour sums, a matrix product, bias, ReLU and skip.

The sums of a few nodes are multiplied while they are in the L1 cache, and the product's tile stays
in registers until it is finished. Rows are float32, and padded to a multiple of `LANE_COUNT`.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy import uintp
from torch import Tensor

from vgcn._jit import as_static_int, inline, kernel
from vgcn._simd import (
    add_to_row,
    broadcast_scalar,
    load_row,
    maximum,
    store_row,
)
from vgcn.nn.directions import DIRECTION_COUNT
from vgcn.nn.kernels import memory
from vgcn.nn.kernels.parallel import Parallel

# A tile of 6 x 16 values takes 12 of the 16 vector registers of AVX2.
TILE_ROW_COUNT = 6
LANE_COUNT = 16
LANES = as_static_int(LANE_COUNT)


class WeightedEdges(NamedTuple):
    """The edges to node i are ``offsets[i]:offsets[i + 1]``. Each has a weight in 4 directions."""

    offsets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray


NO_EDGES = WeightedEdges(
    np.empty(0, np.uint32), np.empty(0, np.int32), np.empty((0, 4), np.float32)
)
NO_SKIP = np.empty((0, LANE_COUNT), np.float32)


def pad_columns(x: np.ndarray) -> np.ndarray:
    """Return a copy of the matrix ``x`` with zero columns up to a multiple of `LANE_COUNT`."""
    padded = memory.allocate_array(len(x), x.shape[1] + -x.shape[1] % LANE_COUNT)
    padded[:, x.shape[1] :] = 0
    padded[:, : x.shape[1]] = x
    return padded


class FusedLayer(NamedTuple):
    """``maximum(inputs @ weight.T + bias, floor) + skip``, with its weight packed for the kernel.

    With one block, a node's inputs are its row of ``x``. With `DIRECTION_COUNT` blocks, they are
    followed by the weighted sum of its neighbours in each direction.
    """

    block_count: int
    input_width: int  # Of one block, without padding.
    panels: np.ndarray  # The weight's transpose, in strips of `LANE_COUNT` columns.
    bias: np.ndarray
    floor: np.float32

    @classmethod
    def from_weight(
        cls, weight: Tensor, bias: Tensor | None = None, *, has_relu: bool = False
    ) -> Self:
        """Pack a ``weight`` of shape (outputs, inputs) or (outputs, blocks, inputs)."""
        matrix = weight.flatten(1).numpy(force=True).T
        strips = pad_columns(matrix).reshape(len(matrix), -1, LANE_COUNT).swapaxes(0, 1)
        panels = memory.allocate_array(len(strips) * len(matrix), LANE_COUNT)  # It is aligned.
        panels.reshape(strips.shape)[:] = strips
        shifts = np.zeros(len(weight)) if bias is None else bias.numpy(force=True)
        return cls(
            block_count=len(matrix) // weight.shape[-1],
            input_width=weight.shape[-1],
            panels=panels,
            bias=pad_columns(shifts[None]).reshape(-1, LANE_COUNT),
            floor=np.float32(0 if has_relu else -np.inf),
        )

    def apply(
        self, x: np.ndarray, edges: WeightedEdges = NO_EDGES, skip: np.ndarray = NO_SKIP
    ) -> np.ndarray:
        """Return the padded output for a padded ``x``."""
        out = memory.allocate_array(len(x), self.bias.size)
        if (
            x.shape[1] != self.input_width + -self.input_width % LANE_COUNT
            or (skip is not NO_SKIP and skip.shape != out.shape)
            or (self.block_count > 1 and len(edges.offsets) != len(x) + 1)
        ):
            raise ValueError(f"x of shape {x.shape} does not match the layer, edges or skip.")
        _apply_layer.run_over_rows(len(x), *self, *edges, x, skip, out)
        return out


def pool_rows(x: np.ndarray, parents: np.ndarray, parent_count: int) -> np.ndarray:
    """Return the maximum of the padded rows of ``x`` that have each parent."""
    out = memory.allocate_array(parent_count, x.shape[1])
    out.fill(-np.inf)
    _pool_rows(x, parents, out)
    return out


@kernel
def _pool_rows(x: np.ndarray, parents: np.ndarray, out: np.ndarray) -> None:
    count, vectors, maxima = (
        x.shape[1] // LANE_COUNT,
        x.reshape(-1, LANE_COUNT),
        out.reshape(-1, LANE_COUNT),
    )
    for node in range(len(x)):
        for vector in range(count):
            row, index = (
                load_row(vectors, node * count + vector, LANES),
                parents[node] * count + vector,
            )
            store_row(maxima, index, maximum(row, load_row(maxima, index, LANES)))


@kernel
def add_parent_rows(x: np.ndarray, parents: np.ndarray, parent_rows: np.ndarray) -> None:
    """Add to each padded row of ``x``, in place, that of its parent."""
    count, vectors, terms = (
        x.shape[1] // LANE_COUNT,
        x.reshape(-1, LANE_COUNT),
        parent_rows.reshape(-1, LANE_COUNT),
    )
    for node in range(len(x)):
        for vector in range(count):
            add_to_row(
                vectors,
                node * count + vector,
                load_row(terms, parents[node] * count + vector, LANES),
                LANES,
            )


@inline
def _gather_inputs(
    node: int,
    edges: tuple,
    x: np.ndarray,
    vector_count: int,
    block_count: int,
    inputs: np.ndarray,
    first: int,
) -> None:
    """Write the blocks of ``node`` to ``inputs``, from the vector ``first``."""
    offsets, sources, weights = edges
    for vector in range(vector_count):
        store_row(inputs, first + vector, load_row(x, node * vector_count + vector, LANES))
        if block_count == DIRECTION_COUNT:
            left = right = above = below = broadcast_scalar(LANES, 0)
            for e in range(offsets[uintp(node)], offsets[uintp(node + 1)]):
                neighbour = load_row(x, sources[e] * vector_count + vector, LANES)
                left += weights[uintp(4 * e)] * neighbour
                right += weights[uintp(4 * e + 1)] * neighbour
                above += weights[uintp(4 * e + 2)] * neighbour
                below += weights[uintp(4 * e + 3)] * neighbour
            store_row(inputs, first + vector + vector_count, left)
            store_row(inputs, first + vector + 2 * vector_count, right)
            store_row(inputs, first + vector + 3 * vector_count, above)
            store_row(inputs, first + vector + 4 * vector_count, below)


@Parallel
def _apply_layer(
    chunk: int,
    start: int,
    stop: int,
    block_count: int,
    input_width: int,
    panels: np.ndarray,
    bias: np.ndarray,
    floor: np.float32,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    x: np.ndarray,
    skip: np.ndarray,
    out: np.ndarray,
) -> None:
    vector_count, panel_count = x.shape[1] // LANE_COUNT, len(bias)
    x_vectors, skip_vectors = x.reshape(-1, LANE_COUNT), skip.reshape(-1, LANE_COUNT)
    out_vectors, edges = out.reshape(-1, LANE_COUNT), (offsets, sources, weights.reshape(-1))
    input_count = block_count * vector_count
    inputs = np.zeros((TILE_ROW_COUNT * input_count, LANE_COUNT), np.float32)
    values = inputs.reshape(TILE_ROW_COUNT, -1)
    for first in range(start, stop, TILE_ROW_COUNT):
        row_count = min(TILE_ROW_COUNT, stop - first)
        for i in range(row_count):
            _gather_inputs(
                first + i, edges, x_vectors, vector_count, block_count, inputs, i * input_count
            )
        for panel in range(panel_count):
            row0 = row1 = row2 = row3 = row4 = row5 = load_row(bias, panel, LANES)
            for block in range(block_count):
                for k in range(input_width):
                    column = uintp(block * x.shape[1] + k)
                    weight = load_row(
                        panels, (panel * block_count + block) * input_width + k, LANES
                    )
                    row0 += values[0, column] * weight
                    row1 += values[1, column] * weight
                    row2 += values[2, column] * weight
                    row3 += values[3, column] * weight
                    row4 += values[4, column] * weight
                    row5 += values[5, column] * weight
            tile = row0, row1, row2, row3, row4, row5
            for i in range(TILE_ROW_COUNT):
                if i < row_count:
                    index, result = (first + i) * panel_count + panel, maximum(tile[i], floor)
                    if len(skip):
                        result += load_row(skip_vectors, index, LANES)
                    store_row(out_vectors, index, result)
