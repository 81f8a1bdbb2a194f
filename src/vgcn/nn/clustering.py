"""The node clusterings that the baselines pool over.

Each function returns every node's cluster index, global to the batch, and each graph's cluster
offset: the result of `GraphLevel.cluster_nodes`.
"""

import numpy as np

from vgcn._jit import kernel
from vgcn.nn.pyramid import GraphLevel

COORDINATE_BITS = 31


def cluster_graclus(level: GraphLevel, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Match each node, in random order, to the unmatched neighbour of largest normalised cut."""
    return _match_neighbours(*level.topology.csr_by_target[:3], level.pos, seed)


def cluster_quadtree_siblings(level: GraphLevel) -> tuple[np.ndarray, np.ndarray]:
    """Cluster the sibling leaves of the quadtree that the node positions imply (WavePool)."""
    return _group_siblings(
        level.topology.node_offsets,
        level.pos.clip(0, 2.0 ** (COORDINATE_BITS - 1)).astype(np.int64),
    )


@kernel
def _match_neighbours(
    node_offsets: np.ndarray,
    edge_offsets: np.ndarray,
    neighbours: np.ndarray,
    pos: np.ndarray,
    seed: int,
) -> tuple:
    parents, parent_offsets = np.full(len(pos), -1, np.int32), np.zeros(len(node_offsets), np.int64)
    inverse_degrees = 1 / np.maximum(np.diff(edge_offsets.astype(np.int64)) - 1, 1)
    parent_count = 0
    for graph in range(len(node_offsets) - 1):
        order, rng_state = np.arange(node_offsets[graph], node_offsets[graph + 1]), seed + 1
        for remaining in range(len(order), 0, -1):
            rng_state = rng_state * 48271 % (2**31 - 1)  # Park and Miller's generator.
            i = order[rng_state % remaining]
            order[rng_state % remaining] = order[remaining - 1]
            if parents[i] >= 0:
                continue
            parents[i], partner, best_cut = parent_count, i, -1.0
            for j in neighbours[edge_offsets[i] : edge_offsets[i + 1]]:
                length = np.sqrt((pos[i, 0] - pos[j, 0]) ** 2 + (pos[i, 1] - pos[j, 1]) ** 2)
                if parents[j] < 0 and length * (inverse_degrees[i] + inverse_degrees[j]) > best_cut:
                    partner, best_cut = j, length * (inverse_degrees[i] + inverse_degrees[j])
            parents[partner] = parent_count
            parent_count += 1
        parent_offsets[graph + 1] = parent_count
    return parents, parent_offsets


@kernel
def _group_siblings(node_offsets: np.ndarray, pixels: np.ndarray) -> tuple:
    """Group sibling leaves by sorting them in Morton order, where each subtree is contiguous.

    The gap between two consecutive nodes is the height of their lowest common ancestor.
    """
    parents, parent_offsets = np.empty(len(pixels), np.int32), np.zeros(len(node_offsets), np.int64)
    morton_codes = np.zeros(len(pixels), np.int64)
    for i in range(len(pixels)):
        for bit in range(COORDINATE_BITS):
            morton_codes[i] |= (
                (pixels[i, 0] >> bit & 1) | (pixels[i, 1] >> bit & 1) << 1
            ) << 2 * bit
    parent_count = 0
    for graph in range(len(node_offsets) - 1):
        order = node_offsets[graph] + np.argsort(
            morton_codes[node_offsets[graph] : node_offsets[graph + 1]], kind="mergesort"
        )
        # One before each node, one at the end.
        gaps = np.full(len(order) + 1, COORDINATE_BITS + 1)
        for k in range(1, len(order)):
            gaps[k] = 0
            while (morton_codes[order[k - 1]] ^ morton_codes[order[k]]) >> 2 * gaps[k]:
                gaps[k] += 1
        first = 0
        while first < len(order):
            # Siblings are all leaves if their gaps are equal, and those on both sides are larger.
            stop = first + 1
            while stop < len(order) and gaps[stop] == gaps[first + 1]:
                stop += 1
            if min(gaps[first], gaps[stop]) <= gaps[first + 1]:
                stop = first + 1
            for k in range(first, stop):
                parents[order[k]] = parent_count
            first, parent_count = stop, parent_count + 1
        parent_offsets[graph + 1] = parent_count
    return parents, parent_offsets
