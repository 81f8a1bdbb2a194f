"""Batches of graphs, and the sparse representations of their edges that the layers use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from vgcn._jit import kernel
from vgcn.graphs.arrays import compute_row_indices
from vgcn.graphs.graphset import GraphSet
from vgcn.nn.kernels.memory import copy_to_device
from vgcn.nn.kernels.sparse import SparseAggregation, build_csr
from vgcn.nn.neighbours import NeighbourLists
from vgcn.nn.padded import PaddedBatch, PaddedLevel
from vgcn.storage import mapped

if TYPE_CHECKING:
    from torch_geometric.data import Data


@dataclass
class Topology:
    """The node range of each graph in a batch, and the directed edges with one self-loop per node.

    Node indices are global to the batch, and no edge connects two graphs. The kernels rely on both
    invariants, so construct instances with `collate` or `from_pyg`, which validate them.
    """

    node_offsets: np.ndarray  # int64. Graph g has the nodes node_offsets[g]:node_offsets[g + 1].
    sources: np.ndarray  # int32
    targets: np.ndarray  # int32
    # These match `PaddedLevel`. None means that no row is padding.
    node_mask = edge_mask = graph_mask = None
    is_symmetric = False  # It is not known to be, since PyG's edges may be directed.

    @property
    def node_counts(self) -> np.ndarray:
        return np.diff(self.node_offsets)

    @property
    def node_count(self) -> int:
        return int(self.node_offsets[-1])

    @classmethod
    def from_pyg(
        cls, edge_index: Tensor, node_count: int, batch: Tensor | None = None, graph_count: int = 0
    ) -> Topology:
        """Validate PyG's ``edge_index`` and ``batch``, and give each node exactly one self-loop."""
        edges = edge_index.cpu().numpy()
        if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu":
            raise ValueError(f"edge_index must be 2xE integers, not {edges.dtype} {edges.shape}.")
        if edges.size and not 0 <= edges.min() <= edges.max() < node_count:
            raise ValueError(
                f"edge_index must contain node indices from 0 to {node_count - 1}, "
                f"but ranges from {edges.min()} to {edges.max()}."
            )
        graph_ids = np.zeros(node_count, np.int64) if batch is None else batch.cpu().numpy()
        if graph_ids.shape != (node_count,) or (np.diff(graph_ids, prepend=0) < 0).any():
            raise ValueError(
                f"batch must contain {node_count} non-negative graph indices in ascending order."
            )
        if (graph_ids[edges[0]] != graph_ids[edges[1]]).any():
            raise ValueError("edge_index connects nodes that batch assigns to different graphs.")
        offsets = graph_ids.searchsorted(
            np.arange(max(graph_count, graph_ids.max(initial=0) + 1) + 1)
        )
        loops = np.arange(node_count)
        sources, targets = np.hstack([[loops, loops], edges[:, edges[0] != edges[1]]])
        return cls(offsets, sources.astype(np.int32), targets.astype(np.int32))

    def compute_edge_offsets(self) -> np.ndarray:
        """Return each graph's first edge. Edges must be grouped by graph, as `collate` does."""
        return self.targets.searchsorted(self.node_offsets.astype(self.targets.dtype))

    @cached_property
    def csr_by_target(self) -> tuple[np.ndarray, ...]:
        """The edges sorted by target: (node offsets, edge offsets per node, sources, targets)."""
        return self.node_offsets, *build_csr(
            self.targets, self.sources, self.targets, self.node_count
        )

    @cached_property
    def neighbour_lists(self) -> NeighbourLists[np.ndarray]:
        _, edge_offsets, sources, targets = self.csr_by_target
        edge_offsets = edge_offsets.view(np.int32)
        return NeighbourLists(edge_offsets[:-1], np.diff(edge_offsets), sources - targets)

    def get_edge_tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self._upload_array(self.sources, device), self._upload_array(self.targets, device)

    def get_neighbour_tensors(self, device: torch.device) -> NeighbourLists[Tensor]:
        return NeighbourLists(*(self._upload_array(a, device) for a in self.neighbour_lists))

    def _upload_array(self, array: np.ndarray, device: torch.device) -> Tensor:
        """Return one of this object's arrays on ``device``. The copy is cached for all layers."""
        if (key := (id(array), device)) not in self._device_copies:
            self._device_copies[key] = copy_to_device(array, device)
        return self._device_copies[key]

    @cached_property
    def _device_copies(self) -> dict[tuple[int, torch.device], Tensor]:
        return {}

    @cached_property
    def normalised_adjacency(self) -> SparseAggregation:
        """Kipf and Welling's adjacency, with the weights ``1 / sqrt(degree_i * degree_j)``."""
        return self._normalise_adjacency(self.sources, self.targets)

    @cached_property
    def normalised_adjacency_without_loops(self) -> SparseAggregation:
        mask = self.sources != self.targets
        return self._normalise_adjacency(self.sources[mask], self.targets[mask])

    def _normalise_adjacency(self, sources: np.ndarray, targets: np.ndarray) -> SparseAggregation:
        degrees = np.bincount(targets, minlength=self.node_count).astype(np.float32)
        scales = np.power(degrees, -0.5, out=degrees, where=degrees > 0)
        weights = scales.take(sources) * scales.take(targets)
        return SparseAggregation(targets, sources, weights, (self.node_count, self.node_count))

    @cached_property
    def graph_means(self) -> SparseAggregation:
        """The matrix that averages the node rows of each graph."""
        graph_ids, nodes, weights = _compute_mean_weights(self.node_offsets)
        return SparseAggregation(
            graph_ids, nodes, weights, (len(self.node_offsets) - 1, self.node_count)
        )

    @cached_property
    def graph_broadcast(self) -> SparseAggregation:
        """The matrix that copies each graph's row to all of its nodes."""
        means = self.graph_means
        ones = np.ones(self.node_count, np.float32)
        return SparseAggregation(means.sources, means.targets, ones, means.shape[::-1])


@dataclass
class GraphBatch:
    """The input of a network: node features on its device, and geometry on the host.

    Create one with `collate`.

    Attributes:
        x: Node features, of shape (nodes, features).
        pos: float32 (x, y) positions, of shape (nodes, 2), or None.
        extents: float32 width and height of each image, of shape (graphs, 2), or None.
        topology: The node range of each graph, and the edges.
        dtype: The dtype of the network's hidden features.
        edge_attr: A function that returns the attributes of the edges other than self-loops, or
            None if there are no attributes.
        embeddings: A backbone's embedding of each image, on the device of ``x``, or None.

    Examples:
        >>> import numpy as np, vgcn
        >>> from vgcn.nn import collate
        >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
        >>> collate(graphs, np.arange(2)).pos.shape
        (8, 2)
    """

    x: Tensor
    pos: np.ndarray | None
    extents: np.ndarray | None
    topology: Topology
    dtype: torch.dtype = torch.float32
    edge_attr: Callable[[], np.ndarray] | None = None
    embeddings: Tensor | None = None

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> GraphBatch:
        """Return a batch with the same geometry and with ``x`` on ``device``.

        Args:
            device: The device of the network.
            dtype: The dtype of the hidden features, or None to keep it. ``x`` is not cast.

        Returns:
            A new batch.

        Examples:
            >>> import numpy as np, torch, vgcn
            >>> from vgcn.nn import collate
            >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
            >>> collate(graphs, np.arange(2)).to("cpu", torch.bfloat16).dtype
            torch.bfloat16
        """
        return GraphBatch(
            copy_to_device(self.x, device),
            self.pos,
            self.extents,
            self.topology,
            dtype or self.dtype,
            self.edge_attr,
            None if self.embeddings is None else copy_to_device(self.embeddings, device),
        )

    @property
    def graph_count(self) -> int:
        return len(self.topology.node_offsets) - 1

    def slice_graphs(self, start: int, stop: int) -> GraphBatch:
        # Edges must be grouped by graph, as `collate` does.
        topology, read_edge_attr = self.topology, self.edge_attr
        node_offsets = topology.node_offsets[start : stop + 1]
        first_node, node_stop = int(node_offsets[0]), int(node_offsets[-1])
        edges = slice(*topology.compute_edge_offsets()[[start, stop]])
        attr_rows = slice(edges.start - first_node, edges.stop - node_stop)  # Without self-loops.
        return replace(
            self,
            x=self.x[first_node:node_stop],
            pos=None if self.pos is None else self.pos[first_node:node_stop],
            extents=None if self.extents is None else self.extents[start:stop],
            topology=Topology(
                node_offsets - first_node,
                topology.sources[edges] - first_node,
                topology.targets[edges] - first_node,
            ),
            edge_attr=(lambda: read_edge_attr()[attr_rows]) if read_edge_attr else None,
            embeddings=None if self.embeddings is None else self.embeddings[start:stop],
        )

    def read_boundary_lengths(self) -> np.ndarray:
        # One float32 for each edge of `Topology.csr_by_target`, 0 for a self-loop.
        if self.edge_attr is None:
            raise ValueError("This network needs edge_attr, with the boundary length in column 0.")
        sources, targets = self.topology.sources, self.topology.targets
        lengths = np.zeros(len(sources), np.float32)
        lengths[sources != targets] = self.edge_attr()[:, 0]
        return build_csr(targets, sources, lengths, len(self.x))[2]


type AnyBatch = GraphBatch | PaddedBatch
type AnyTopology = Topology | PaddedLevel


def as_batch(data: GraphBatch | Data) -> GraphBatch:
    """Convert a PyG ``Data`` or ``Batch`` to a `GraphBatch`. Return a `GraphBatch` unchanged."""
    if isinstance(data, GraphBatch):
        return data
    pos = None if data.pos is None else data.pos.detach().float().cpu().numpy()
    topology = Topology.from_pyg(
        data.edge_index, len(data.x), data.batch, getattr(data, "num_graphs", 0)
    )

    def read_edge_attr() -> np.ndarray:
        sources, targets = data.edge_index
        return data.edge_attr[sources != targets].float().numpy(force=True)

    return GraphBatch(
        data.x,
        pos,
        None,
        topology,
        data.x.dtype,
        None if data.edge_attr is None else read_edge_attr,
        getattr(data, "embedding", None),
    )


def as_topology(edges: AnyTopology | Tensor, x: Tensor) -> AnyTopology:
    """Convert PyG's ``edge_index`` to a `Topology` if needed, and check it against ``x``."""
    topology = Topology.from_pyg(edges, len(x)) if isinstance(edges, Tensor) else edges
    if x.ndim != 2 or x.shape[0] != topology.node_count:
        raise ValueError(
            f"x must have shape ({topology.node_count}, channels), not {tuple(x.shape)}."
        )
    return topology


def collate(graphs: GraphSet, indices: np.ndarray, resident: Tensor | None = None) -> GraphBatch:
    """Copy graphs from a set into one batch.

    Args:
        graphs: The set to copy from.
        indices: Integer indices of the graphs, taken modulo ``len(graphs)``.
        resident: The node features of the whole set, already on a device. If given, the batch's
            features are gathered there.

    Returns:
        The batch, with the graphs in the order of ``indices``.

    Raises:
        ValueError: If an edge refers to a node outside its graph.

    Examples:
        >>> import numpy as np, vgcn
        >>> from vgcn.nn import collate
        >>> graphs = vgcn.images_to_graphs(np.zeros((3, 8, 8), np.uint8), n_segments=4)
        >>> collate(graphs, np.array([2, 0])).x.shape
        torch.Size([8, 3])
    """
    arrays = graphs.arrays
    graph_indices = np.asarray(indices, np.int64) % len(graphs)
    rows, extents, *edges, is_valid = _gather_graphs(
        graph_indices, arrays.sizes, graphs.offsets, arrays.pairs
    )
    if not is_valid:
        raise ValueError("graphs is corrupt: an edge has a node index outside its graph.")
    x = (
        torch.from_numpy(arrays.x.take(rows, axis=0))
        if resident is None
        else resident.index_select(0, copy_to_device(rows, resident.device))
    )
    pos = arrays.pos.take(rows, axis=0)
    mapped.release_pages(*arrays)

    def read_edge_attr() -> np.ndarray:
        return arrays.pair_attr[compute_row_indices(graphs.offsets[1], graph_indices).repeat(2)]

    embeddings = (
        torch.from_numpy(arrays.embeddings[graph_indices]).float()
        if len(arrays.embeddings)
        else None
    )
    return GraphBatch(
        x, pos, extents, Topology(*edges), edge_attr=read_edge_attr, embeddings=embeddings
    )


@kernel
def _compute_mean_weights(node_offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the COO entries of `Topology.graph_means`: graph indices, node indices, weights."""
    node_count = node_offsets[-1]
    graph_ids, nodes = np.empty(node_count, np.int32), np.empty(node_count, np.int32)
    weights = np.empty(node_count, np.float32)
    for graph in range(len(node_offsets) - 1):
        weight = np.float32(1) / np.float32(node_offsets[graph + 1] - node_offsets[graph])
        for node in range(uintp(node_offsets[graph]), uintp(node_offsets[graph + 1])):
            graph_ids[node], nodes[node], weights[node] = graph, node, weight
    return graph_ids, nodes, weights


@kernel
def _gather_graphs(
    graph_indices: np.ndarray, sizes: np.ndarray, offsets: np.ndarray, pairs: np.ndarray
) -> tuple:
    """Return the graphs' node rows, extents and `Topology` fields, and whether edges are valid."""
    node_offsets, extents = (
        np.empty(len(graph_indices) + 1, np.int64),
        np.empty((len(graph_indices), 2), np.float32),
    )
    node_offsets[0] = edge_count = 0
    for i, graph in enumerate(graph_indices):
        node_offsets[i + 1] = node_offsets[i] + sizes[graph, 0]
        edge_count += sizes[graph, 0] + 2 * sizes[graph, 1]
        extents[i, 0], extents[i, 1] = sizes[graph, 3], sizes[graph, 2]
    rows = np.empty(node_offsets[-1], np.int64)
    sources, targets = np.empty(edge_count, np.int32), np.empty(edge_count, np.int32)
    node = edge = 0
    is_valid = True
    for graph in graph_indices:
        first_node, node_count = node, sizes[graph, 0]
        for row in range(offsets[0, graph], offsets[0, graph + 1]):
            rows[uintp(node)] = row
            sources[uintp(edge)] = targets[uintp(edge)] = node
            node += 1
            edge += 1
        for pair in range(uintp(offsets[1, graph]), uintp(offsets[1, graph + 1])):
            a, b = pairs[pair, 0], pairs[pair, 1]
            is_valid &= max(np.uint32(a), np.uint32(b)) < node_count
            sources[uintp(edge)] = targets[uintp(edge + 1)] = first_node + a
            targets[uintp(edge)] = sources[uintp(edge + 1)] = first_node + b
            edge += 2
    return rows, extents, node_offsets, sources, targets, is_valid
