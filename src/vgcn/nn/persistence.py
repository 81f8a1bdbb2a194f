"""Persistent homology of graphs under the lower-star filtration of node values."""

import numpy as np

from vgcn._jit import inline
from vgcn.nn.batch import Topology
from vgcn.nn.kernels.parallel import Parallel
from vgcn.nn.kernels.sparse import build_csr


def compute_persistence_pairs(
    values: np.ndarray, topology: Topology
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the persistence pairs of ``values``, of shape (nodes, filtrations), as node indices.

    An edge enters a filtration at the larger value of its endpoints. A feature that never dies ends
    at the graph's last edge, or at its last node if it has no edges.

    Returns:
        deaths: (nodes, filtrations). The node at whose value each node's component dies.
        cycles: (edges, filtrations, 2). The nodes at whose values the cycle that each undirected
            edge closes is born and dies, or -1 if the edge closes no cycle.
        sources: (edges,). The lower endpoint of each undirected edge.
    """
    is_forward = topology.sources < topology.targets
    sources, targets = topology.sources[is_forward], topology.targets[is_forward]
    edge_ids = np.tile(np.arange(len(sources), dtype=np.int32), 2)
    csr = build_csr(
        np.append(sources, targets), np.append(targets, sources), edge_ids, topology.node_count
    )
    deaths = np.empty(values.shape, np.int64)
    cycles = np.full((len(sources), values.shape[1], 2), -1, np.int64)
    _pair_simplices.run_over_graphs(
        topology.node_offsets, topology.node_offsets, *csr, values, deaths, cycles
    )
    return deaths, cycles, sources


@inline
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@Parallel
def _pair_simplices(
    chunk: int,
    start: int,
    stop: int,
    node_offsets: np.ndarray,
    edge_offsets: np.ndarray,
    neighbours: np.ndarray,
    edge_ids: np.ndarray,
    values: np.ndarray,
    deaths: np.ndarray,
    cycles: np.ndarray,
) -> None:
    """Run union-find on the node ranks, so that the older root survives a merge (elder rule)."""
    for graph in range(start, stop):
        first_node, end_node = node_offsets[graph], node_offsets[graph + 1]
        ranks, parents = (
            np.empty(end_node - first_node, np.int64),
            np.empty(end_node - first_node, np.int64),
        )
        for filtration in range(values.shape[1] * (end_node > first_node)):
            order = np.argsort(values[first_node:end_node, filtration].copy(), kind="mergesort")
            order += first_node
            last_node = order[len(order) - 1]
            for rank in range(len(order)):
                i = order[rank]
                ranks[i - first_node] = parents[rank] = rank
                last_node = i if edge_offsets[i] < edge_offsets[i + 1] else last_node
            for rank in range(len(order)):
                i = order[rank]
                deaths[i, filtration] = last_node
                for e in range(edge_offsets[i], edge_offsets[i + 1]):
                    neighbour_rank = ranks[neighbours[e] - first_node]
                    if neighbour_rank > rank:
                        continue
                    root, neighbour_root = (
                        _find_root(parents, rank),
                        _find_root(parents, neighbour_rank),
                    )
                    if root == neighbour_root:
                        cycles[edge_ids[e], filtration, 0], cycles[edge_ids[e], filtration, 1] = (
                            i,
                            last_node,
                        )
                    else:
                        (
                            parents[max(root, neighbour_root)],
                            deaths[order[max(root, neighbour_root)], filtration],
                        ) = min(root, neighbour_root), i
