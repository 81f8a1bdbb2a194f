"""Batches that consist only of tensors with fixed shapes, for compilation and CUDA graphs.

The rows after the real nodes and edges are padding. They form one extra graph, the last, whose
edges are all self-loops. No message reaches a real node from it, so only batch norm and the loss
need the masks. `PaddedLevel` has the attributes of `Topology` and `GraphLevel` that layers read,
and derives them with tensor operators, without synchronising with the host.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vgcn.nn.directions import DIRECTION_COUNT, compute_direction_entries
from vgcn.nn.kernels.sparse import TensorAggregation
from vgcn.nn.neighbours import NeighbourLists

MIN_PADDING_ROWS = 32  # Padding edges are spread over these, to avoid contention in atomic adds.


def fill_padding_indices(indices: Tensor, mask: Tensor, node_count: int) -> Tensor:
    """Return the node ``indices``, with a padding node wherever ``mask`` is false."""
    spread = torch.arange(mask.shape[0], device=mask.device) % MIN_PADDING_ROWS
    return torch.where(mask, indices, node_count - 1 - spread)


class RowSelection(NamedTuple):
    """Consecutive ranges of a pack's rows, followed by padding."""

    pack_rows: Tensor  # 0 for padding.
    range_indices: Tensor  # Padding belongs to the last range.
    mask: Tensor

    @classmethod
    def from_ranges(cls, stops: Tensor, shifts: Tensor, row_count: int) -> RowSelection:
        """Select ranges that end at ``stops`` in the batch, and ``shifts`` later in the pack.

        ``stops`` must not be a view: PyTorch 2.11's compiled `searchsorted` ignores its offset.
        """
        rows = torch.arange(row_count, device=stops.device)
        range_indices = torch.searchsorted(stops[:-1], rows, right=True)
        mask = rows < stops[-1]
        return cls((rows + shifts.index_select(0, range_indices)) * mask, range_indices, mask)


@dataclass
class PaddedLevel:
    """The geometry of a padded batch at one level of its pooling pyramid. Indices are int64.

    The edge list is derived on first use, since Triton kernels read only `neighbours`.
    """

    pos: Tensor  # (nodes, 2). Only the differences within a graph are meaningful.
    graph_indices: Tensor  # (nodes,)
    node_mask: Tensor  # (nodes,), True for a real node.
    node_counts: Tensor  # (graphs,), 0 for a padding graph.
    neighbours: NeighbourLists[Tensor]  # A padding node's degree is 0.
    edge_count: int  # With padding.
    pack_boundary_lengths: Tensor | None = None  # In the order of `neighbours.deltas`.
    parents: Tensor | None = None  # (nodes,), indices into `coarser`.
    coarser: PaddedLevel | None = None
    is_symmetric = True  # A `GraphSet` stores undirected edges.

    @property
    def topology(self) -> PaddedLevel:
        return self

    @property
    def node_count(self) -> int:
        return self.pos.shape[0]

    @property
    def graph_mask(self) -> Tensor:
        return self.node_counts > 0

    @property
    def node_offsets(self) -> Tensor:
        return torch.nn.functional.pad(self.node_counts, (1, 0)).cumsum(0)

    @cached_property
    def _edges(self) -> RowSelection:
        first_edges, degrees, _ = self.neighbours
        stops = degrees.cumsum(0)
        return RowSelection.from_ranges(stops, first_edges + degrees - stops, self.edge_count)

    @property
    def edge_mask(self) -> Tensor:
        return self._edges.mask

    @cached_property
    def targets(self) -> Tensor:
        return fill_padding_indices(self._edges.range_indices, self.edge_mask, self.node_count)

    @cached_property
    def sources(self) -> Tensor:
        deltas = self.neighbours.deltas.index_select(0, self._edges.pack_rows)
        return self.targets + deltas * self.edge_mask

    @property
    def boundary_lengths(self) -> Tensor:
        assert self.pack_boundary_lengths is not None
        return self.pack_boundary_lengths.index_select(0, self._edges.pack_rows)

    @cached_property
    def displacements(self) -> Tensor:
        """The position of each edge's source relative to its target, of shape (edges, 2)."""
        return self.pos.index_select(0, self.sources) - self.pos.index_select(0, self.targets)

    def get_edge_tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.sources, self.targets

    def get_neighbour_tensors(self, device: torch.device) -> NeighbourLists[Tensor]:
        return self.neighbours

    @cached_property
    def normalised_adjacency(self) -> TensorAggregation:
        return self._normalise_adjacency(self.edge_mask)

    @cached_property
    def normalised_adjacency_without_loops(self) -> TensorAggregation:
        return self._normalise_adjacency(self.sources != self.targets)

    def _normalise_adjacency(self, mask: Tensor) -> TensorAggregation:
        weights = mask.float()
        degrees = weights.new_zeros(self.node_count).index_add_(0, self.targets, weights)
        scales = degrees.clamp(min=1).rsqrt()
        weights = weights * scales[self.sources] * scales[self.targets]
        return TensorAggregation(self.targets, self.sources, weights, (self.node_count,) * 2)

    @cached_property
    def graph_means(self) -> TensorAggregation:
        weights = self.node_mask / self.node_counts.clamp(min=1)[self.graph_indices]
        shape = self.node_counts.shape[0], self.node_count
        return TensorAggregation(self.graph_indices, None, weights, shape)

    @cached_property
    def directions(self) -> TensorAggregation:
        return self._build_direction_matrix(self.sources, self.node_count)

    @property
    def edge_directions(self) -> TensorAggregation:
        edge_count = self.sources.shape[0]
        edge_indices = torch.arange(edge_count, device=self.sources.device)
        return self._build_direction_matrix(edge_indices, edge_count)

    def _build_direction_matrix(self, columns: Tensor, column_count: int) -> TensorAggregation:
        rows, weights = compute_direction_entries(
            self.displacements, self.targets, self.sources == self.targets, self.node_count
        )
        shape = self.node_count, column_count
        return TensorAggregation(
            rows, columns.repeat_interleave(2), weights, shape, DIRECTION_COUNT
        )

    @property
    def pooled(self) -> tuple[PaddedLevel, TensorAggregation]:
        assert self.coarser is not None
        assert self.parents is not None
        shape = self.coarser.node_count, self.node_count
        return self.coarser, TensorAggregation(self.parents, None, None, shape)

    @property
    def unpooling(self) -> TensorAggregation:
        members = self.pooled[1]
        nodes = torch.arange(self.node_count, device=self.pos.device)
        return TensorAggregation(nodes, members.rows, None, members.shape[::-1])


@dataclass
class PaddedBatch:
    """The counterpart of `GraphBatch`. A network's output for it includes the padding rows."""

    x: Tensor
    topology: PaddedLevel
    dtype: torch.dtype
