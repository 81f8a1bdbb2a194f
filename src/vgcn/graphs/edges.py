"""The edge rules, which determine the pairs of regions that are connected."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from vgcn._jit import kernel
from vgcn.geometry.adjacency import encode_pairs
from vgcn.geometry.proximity import compute_delaunay_pairs, compute_knn_pairs
from vgcn.geometry.skew import is_within_max_skew
from vgcn.graphs.pooling import LabelMap
from vgcn.settings.graphs import GraphSettings


def build_edges(
    labels: np.ndarray | Sequence[LabelMap],
    pos: np.ndarray,
    pairs: np.ndarray,
    lengths: np.ndarray,
    offsets: np.ndarray,
    settings: GraphSettings,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply the edge rule to a batch's adjacent ``pairs``, boundary ``lengths`` and ``offsets``.

    Return the same three arrays for the edges. An edge without a shared boundary has length 0.
    """
    if settings.connects_adjacent_regions:
        return pairs, lengths, offsets
    centroids = pos.reshape(len(labels), -1, 2)
    if settings.max_skew is not None:
        mask = np.concatenate(
            [
                is_within_max_skew(
                    np.asarray(labels[i]), centroids[i], pairs[start:stop], settings.max_skew
                )
                for i, (start, stop) in enumerate(pairwise(offsets))
            ]
        )
        return pairs[mask], lengths[mask], np.append(0, mask.cumsum())[offsets]

    # Node indices are global to the batch until the return statement.
    node_offsets = np.arange(len(centroids) + 1, dtype=np.int32) * centroids.shape[1]
    edges = (
        compute_knn_pairs(pos, settings.k, len(centroids))
        if settings.edges == "knn"
        else np.concatenate(
            [compute_delaunay_pairs(points) + node_offsets[i] for i, points in enumerate(centroids)]
        )
    )
    adjacent_pairs = pairs + node_offsets[:-1].repeat(np.diff(offsets))[:, None]
    _, edge_rows, pair_rows = np.intersect1d(
        encode_pairs(edges), encode_pairs(adjacent_pairs), assume_unique=True, return_indices=True
    )
    edge_lengths = np.zeros(len(edges), np.int32)
    edge_lengths[edge_rows] = lengths[pair_rows]
    return edges % centroids.shape[1], edge_lengths, edges[:, 0].searchsorted(node_offsets)


def to_directed_edges(
    pairs: np.ndarray, attributes: np.ndarray, node_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return PyG's ``edge_index`` and ``edge_attr`` for ``pairs``, by source and then target."""
    edge_index = np.empty((2, 2 * len(pairs)), np.int64)
    edge_attr = np.empty((2 * len(pairs), attributes.shape[1]), np.float32)
    _fill_directed_edges(pairs, attributes, node_count, edge_index, edge_attr)
    return edge_index, edge_attr


@kernel
def _fill_directed_edges(
    pairs: np.ndarray,
    attributes: np.ndarray,
    node_count: int,
    edge_index: np.ndarray,
    edge_attr: np.ndarray,
) -> None:
    endpoints = pairs.ravel()  # Directed edge i runs from endpoints[i] to endpoints[i ^ 1].
    starts = np.zeros(node_count + 1, np.int64)
    for node in endpoints:
        if not 0 <= node < node_count:
            raise ValueError("pairs must have two node indices below num_nodes in each row.")
        starts[node + 1] += 1
    for node in range(node_count):
        starts[node + 1] += starts[node]
    # Two counting sorts: by target, then stably by source.
    by_target, cursors = np.empty(len(endpoints), np.int64), starts.copy()
    for i in range(len(endpoints)):
        by_target[cursors[endpoints[i ^ 1]]] = i
        cursors[endpoints[i ^ 1]] += 1
    for k in range(len(endpoints)):
        i = by_target[k]
        index = starts[endpoints[i]]
        starts[endpoints[i]] += 1
        edge_index[0, index], edge_index[1, index] = endpoints[i], endpoints[i ^ 1]
        for c in range(attributes.shape[1]):
            edge_attr[index, c] = attributes[i >> 1, c]
