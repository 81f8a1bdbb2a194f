"""The partition of a region graph into objects, by average linkage in near-linear time."""

import numpy as np

from vgcn._jit import kernel
from vgcn.instances.merging import group_ids

THRESHOLD_COUNT = 4  # Merging starts at the most certain edges, and descends in this many steps.


def partition_graph(
    node_count: int,
    pairs: np.ndarray,
    affinities: np.ndarray,
    weights: np.ndarray,
    threshold: float,
) -> np.ndarray:
    """Return each node's cluster, such that no two have a mean affinity above ``threshold``.

    In each of Borůvka's rounds, every cluster joins the neighbour with which it has the highest
    weighted mean affinity, if that is high enough. So one wrong edge does not join two objects.

    Args:
        pairs: Ex2 node indices.
        affinities: For each pair, the probability that its nodes are in one object.
        weights: For each pair, a positive weight, such as the length of the shared boundary.
    """
    clusters, count = np.arange(node_count, dtype=np.int32), node_count
    pairs = np.array(pairs, np.int32)
    if pairs.size and not 0 <= pairs.min() <= pairs.max() < node_count:
        raise ValueError(f"pairs must be node indices below {node_count}.")
    sums = np.column_stack([affinities * weights, weights]).astype(np.float64)
    for minimum in np.linspace(1, threshold, THRESHOLD_COUNT + 1)[1:].tolist():
        while len(joins := _select_best_pairs(count, pairs, sums, minimum)):
            groups, count = group_ids(count, joins)
            clusters = groups.take(clusters)
            pairs, sums = _contract_pairs(count, groups.take(pairs), sums)
    return clusters


def absorb_fragments(
    clusters: np.ndarray,
    is_fragment: np.ndarray,
    pairs: np.ndarray,
    affinities: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return ``clusters`` with each fragment joined to its neighbour of highest mean affinity.

    ``is_fragment`` has an entry per cluster. The other arguments are those of `partition_graph`.
    """
    count, sums = len(is_fragment), np.column_stack([affinities * weights, weights]).astype(float)
    joins = _select_best_pairs(count, *_contract_pairs(count, clusters.take(pairs), sums), -1.0)
    return group_ids(count, joins[is_fragment[joins[:, 0]]])[0].take(clusters)


@kernel
def _select_best_pairs(
    count: int, pairs: np.ndarray, sums: np.ndarray, minimum: float
) -> np.ndarray:
    """Return each cluster with its best neighbour, if their mean affinity exceeds ``minimum``."""
    best, neighbours = np.full(count, minimum), np.full(count, -1)
    for row in range(len(pairs)):
        mean = sums[row, 0] / sums[row, 1]
        for end in range(2):
            if mean > best[pairs[row, end]]:
                best[pairs[row, end]], neighbours[pairs[row, end]] = mean, pairs[row, 1 - end]
    joins, join_count = np.empty((count, 2), np.int64), 0
    for cluster in range(count):
        joins[join_count, 0], joins[join_count, 1] = cluster, neighbours[cluster]
        join_count += neighbours[cluster] >= 0
    return joins[:join_count]


@kernel
def _contract_pairs(count: int, pairs: np.ndarray, sums: np.ndarray) -> tuple:
    """Drop the self-loops of ``pairs``, and add up the ``sums`` of parallel pairs."""
    heads, links = np.full(count, -1), np.empty(len(pairs), np.int64)
    for row in range(len(pairs)):  # A linked list of rows for each lower node.
        if pairs[row, 0] != pairs[row, 1]:
            lower = min(pairs[row, 0], pairs[row, 1])
            links[row], heads[lower] = heads[lower], row
    new_pairs, new_sums = np.empty_like(pairs), np.zeros_like(sums)
    new_rows, row_count = np.full(count, -1), 0
    for lower in range(count):
        row, first_new_row = heads[lower], row_count
        while row >= 0:
            upper = max(pairs[row, 0], pairs[row, 1])
            if new_rows[upper] < first_new_row:
                new_pairs[row_count, 0], new_pairs[row_count, 1] = lower, upper
                new_rows[upper] = row_count
                row_count += 1
            new_sums[new_rows[upper], 0] += sums[row, 0]
            new_sums[new_rows[upper], 1] += sums[row, 1]
            row = links[row]
    return new_pairs[:row_count], new_sums[:row_count]
