"""The geometry of a batch at each pooling level: edge directions and node clusters.

It is independent of the weights, so it is computed once per batch and shared by the layers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import uintp

from vgcn._jit import as_static_int, inline, kernel
from vgcn._simd import broadcast_scalar, load_row, maximum, select_if_greater, store_row
from vgcn.nn.batch import GraphBatch, Topology
from vgcn.nn.directions import ABOVE, DIRECTION_COUNT, LEFT, MIN_DIRECTION_WEIGHT, SELF
from vgcn.nn.kernels.fused_layer import WeightedEdges
from vgcn.nn.kernels.sparse import SparseAggregation
from vgcn.nn.padded import PaddedLevel

MAX_CELLS_PER_NODE = 16
EDGE_LANES = as_static_int(DIRECTION_COUNT - 1)
ONE_HOT = np.eye(DIRECTION_COUNT, dtype=np.float32)[:, LEFT:].copy()  # A row per direction.


def cluster_grid_cells(level: GraphLevel) -> tuple[np.ndarray, np.ndarray]:
    """Cluster the nodes in each cell of a grid, about four, as `vgcn.nn.clustering` describes."""
    return _assign_cells(level.topology.node_offsets, level.pos, level.extents)


@dataclass
class GraphLevel:
    """The edges and node positions of a batch at one level of the pooling pyramid."""

    topology: Topology
    pos: np.ndarray  # float32, (x, y) per node.
    extents: np.ndarray  # float32, each image's width and height.
    cluster_nodes: Callable[[GraphLevel], tuple[np.ndarray, np.ndarray]] = cluster_grid_cells

    @classmethod
    def from_batch(cls, batch: GraphBatch) -> GraphLevel:
        pos, node_offsets = batch.pos, batch.topology.node_offsets
        if pos is None or pos.shape != (node_offsets[-1], 2) or not np.isfinite(pos).all():
            raise ValueError(
                f"This network needs pos: finite values of shape ({node_offsets[-1]}, 2)."
            )
        if (np.diff(node_offsets) == 0).any():
            raise ValueError("This network needs at least one node in each graph.")
        extents = batch.extents
        if extents is None:  # Assume equal margins on opposite sides of the nodes.
            min_pos = np.minimum.reduceat(pos, node_offsets[:-1])
            if (min_pos < 0).any():  # For example, after PyG's `Center` transform.
                pos = pos - np.minimum(min_pos, 0).repeat(np.diff(node_offsets), axis=0)
                min_pos = min_pos.clip(0)
            extents = np.maximum.reduceat(pos, node_offsets[:-1]) + min_pos
        return cls(batch.topology, np.ascontiguousarray(pos), np.maximum(extents, 1e-6, order="C"))

    @property
    def displacements(self) -> np.ndarray:
        """The position of each edge's source relative to its target, of shape (edges, 2)."""
        return self.pos[self.topology.sources] - self.pos[self.topology.targets]

    @cached_property
    def directions(self) -> SparseAggregation:
        """The matrix that gives each node its own row and its neighbour mean in each direction."""
        return self._build_direction_matrix(self.topology.csr_by_target[2], len(self.pos))

    @cached_property
    def edge_directions(self) -> SparseAggregation:
        """`directions` for one input row per edge, in the order of `Topology.csr_by_target`."""
        edge_count = len(self.topology.sources)
        return self._build_direction_matrix(np.arange(edge_count, dtype=np.int32), edge_count)

    @cached_property
    def weighted_edges(self) -> WeightedEdges:
        """`directions` in the form that a `FusedLayer` reads."""
        _, edge_offsets, neighbours, _ = self.topology.csr_by_target
        weights = np.empty((len(neighbours), DIRECTION_COUNT - 1), np.float32)
        _compute_edge_weights(edge_offsets, neighbours, self.pos, weights)
        return WeightedEdges(edge_offsets, neighbours, weights)

    def _build_direction_matrix(self, columns: np.ndarray, column_count: int) -> SparseAggregation:
        _, edge_offsets, neighbours, _ = self.topology.csr_by_target
        targets, sources, weights, directions = _compute_direction_weights(
            edge_offsets, neighbours, columns, self.pos
        )
        return SparseAggregation(
            targets, sources, weights, (len(self.pos), column_count), directions, DIRECTION_COUNT
        )

    @cached_property
    def pooled(self) -> tuple[GraphLevel, SparseAggregation]:
        """The next coarser level, and the matrix that assigns this level's nodes to its nodes.

        Two clusters of ``cluster_nodes`` are adjacent if any of their members are.
        """
        parents, parent_offsets = self.cluster_nodes(self)
        _, edge_offsets, sources, _ = self.topology.csr_by_target
        nodes, ones = np.arange(len(parents), dtype=np.int32), np.ones(len(parents), np.float32)
        members = SparseAggregation(parents, nodes, ones, (int(parent_offsets[-1]), len(nodes)))
        pos, *edges = _merge_clusters(*members.csr[:2], parents, edge_offsets, sources, self.pos)
        topology = Topology(parent_offsets, *edges)
        return GraphLevel(topology, pos, self.extents, self.cluster_nodes), members

    @cached_property
    def unpooling(self) -> SparseAggregation:
        """The matrix that copies each `pooled` node's row to its members."""
        members = self.pooled[1]
        return SparseAggregation(
            members.sources, members.targets, members.weights, members.shape[::-1]
        )


type AnyLevel = GraphLevel | PaddedLevel


@inline
def _project_edge(pos: np.ndarray, i: int, j: int) -> tuple[int, float, int, float]:
    """Return the horizontal and the vertical direction from i to j, each with its cosine**2."""
    dx, dy = pos[j, 0] - pos[i, 0], pos[j, 1] - pos[i, 1]
    inverse_square_length = np.float32(1) / (dx * dx + dy * dy + np.float32(1e-12))
    return (
        LEFT + (dx > 0),
        dx * dx * inverse_square_length,
        ABOVE + (dy > 0),
        dy * dy * inverse_square_length,
    )


@kernel
def _compute_direction_weights(
    edge_offsets: np.ndarray, neighbours: np.ndarray, columns: np.ndarray, pos: np.ndarray
) -> tuple:
    """Return the COO entries of `GraphLevel.directions`, reading ``columns[e]`` for edge e."""
    capacity = 2 * len(neighbours) + 1
    targets, sources = np.empty(capacity, np.int32), np.empty(capacity, np.int32)
    weights, directions = np.empty(capacity, np.float32), np.empty(capacity, np.int32)
    totals = np.empty(DIRECTION_COUNT, np.float32)
    entry_count = uintp(0)
    for i in range(uintp(len(pos))):
        self_entry = entry_count
        directions[entry_count], weights[entry_count] = SELF, 1
        entry_count += uintp(1)
        totals.fill(0)
        for e in range(edge_offsets[i], edge_offsets[i + uintp(1)]):
            j, column = uintp(neighbours[e]), columns[e]
            if j == i:
                sources[self_entry] = column
            x_direction, x_weight, y_direction, y_weight = _project_edge(pos, i, j)
            # Branchless: always write the entry, and advance only if its weight is large enough.
            # A self-loop has zero weight in both directions.
            sources[entry_count], directions[entry_count], weights[entry_count] = (
                column,
                x_direction,
                x_weight,
            )
            totals[uintp(x_direction)] += x_weight * (x_weight > MIN_DIRECTION_WEIGHT)
            entry_count += uintp(x_weight > MIN_DIRECTION_WEIGHT)
            sources[entry_count], directions[entry_count], weights[entry_count] = (
                column,
                y_direction,
                y_weight,
            )
            totals[uintp(y_direction)] += y_weight * (y_weight > MIN_DIRECTION_WEIGHT)
            entry_count += uintp(y_weight > MIN_DIRECTION_WEIGHT)
        # A direction with total weight below 1, as at the image border, is not normalised.
        for entry in range(self_entry, entry_count):
            targets[entry] = i
            weights[entry] /= max(totals[uintp(directions[entry])], np.float32(1))
    return (
        targets[:entry_count],
        sources[:entry_count],
        weights[:entry_count],
        directions[:entry_count],
    )


@kernel
def _compute_edge_weights(
    edge_offsets: np.ndarray, neighbours: np.ndarray, pos: np.ndarray, weights: np.ndarray
) -> None:
    """Write the weight of each edge in the directions from `LEFT` on."""
    for i in range(uintp(len(pos))):
        totals = broadcast_scalar(EDGE_LANES, 0)
        for e in range(edge_offsets[i], edge_offsets[i + uintp(1)]):
            x_direction, x_weight, y_direction, y_weight = _project_edge(
                pos, i, uintp(neighbours[e])
            )
            row = x_weight * load_row(ONE_HOT, x_direction, EDGE_LANES)
            row += y_weight * load_row(ONE_HOT, y_direction, EDGE_LANES)
            row = select_if_greater(MIN_DIRECTION_WEIGHT, row, 0, row)
            store_row(weights, e, row)
            totals += row
        scales = 1 / maximum(totals, 1)
        for e in range(edge_offsets[i], edge_offsets[i + uintp(1)]):
            store_row(weights, e, scales * load_row(weights, e, EDGE_LANES))


@inline
def _get_cell_index(value: float, extent: float, cell_count: int) -> int:
    return int(min(max(value / extent * cell_count, 0.0), cell_count - 1.0))


@kernel
def _assign_cells(node_offsets: np.ndarray, pos: np.ndarray, extents: np.ndarray) -> tuple:
    """Return each node's index among the occupied grid cells, and each graph's cell offset."""
    parents, parent_offsets = np.empty(len(pos), np.int32), np.zeros(len(node_offsets), np.int64)
    for graph in range(len(node_offsets) - 1):
        nodes = range(node_offsets[graph], node_offsets[graph + 1])
        width, height = np.float64(extents[graph, 0]), np.float64(extents[graph, 1])
        target_count = cell_count = max(len(nodes) / 4, 1.0)
        while True:
            column_count = round(min(max(np.sqrt(cell_count * width / height), 1.0), cell_count))
            row_count = round(min(max(np.sqrt(cell_count * height / width), 1.0), cell_count))
            cell_parents, occupied_count = np.full(row_count * column_count, -1, np.int32), 0
            for i in nodes:
                row = _get_cell_index(pos[i, 1], height, row_count)
                cell = row * column_count + _get_cell_index(pos[i, 0], width, column_count)
                if cell_parents[cell] < 0:
                    cell_parents[cell] = parent_offsets[graph] + occupied_count
                    occupied_count += 1
                parents[i] = cell_parents[cell]
            # With a mask, the nodes occupy few cells, so refine the grid.
            cell_count *= target_count / occupied_count
            if 2 * occupied_count >= target_count or cell_count > MAX_CELLS_PER_NODE * len(nodes):
                break
        parent_offsets[graph + 1] = parent_offsets[graph] + occupied_count
    return parents, parent_offsets


@kernel
def _merge_clusters(
    member_offsets: np.ndarray,
    members: np.ndarray,
    parents: np.ndarray,
    edge_offsets: np.ndarray,
    neighbours: np.ndarray,
    pos: np.ndarray,
) -> tuple:
    """Return the cluster centroids, and the deduplicated sources and targets between clusters."""
    centroids = np.zeros((len(member_offsets) - 1, 2), np.float32)
    sources, targets = np.empty_like(neighbours), np.empty_like(neighbours)
    last_target = np.full(len(centroids), -1, np.int32)
    edge_count = 0
    for parent in range(len(centroids)):
        cluster = members[member_offsets[parent] : member_offsets[parent + 1]]
        for i in cluster:
            centroids[parent, 0] += pos[uintp(i), 0] / np.float32(len(cluster))
            centroids[parent, 1] += pos[uintp(i), 1] / np.float32(len(cluster))
            for e in range(edge_offsets[uintp(i)], edge_offsets[uintp(i + 1)]):
                neighbour_parent = parents[uintp(neighbours[e])]
                sources[uintp(edge_count)], targets[uintp(edge_count)] = neighbour_parent, parent
                edge_count += last_target[uintp(neighbour_parent)] != parent
                last_target[uintp(neighbour_parent)] = parent
    return centroids, sources[:edge_count], targets[:edge_count]
