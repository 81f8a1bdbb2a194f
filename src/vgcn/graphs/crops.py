"""Rectangular subgraphs, so that a network can work on a graph of any size."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from vgcn._jit import kernel
from vgcn.features.blocks import SHAPE
from vgcn.graphs.arrays import NO_LABELS, GraphArrays
from vgcn.graphs.graphset import GraphSet
from vgcn.storage import mapped
from vgcn.tiling import Box, TileGrid

NETWORK_TILE_SIDE = 256  # In regions, including the halo.
HALO = 16  # In regions: the context that a network gets around the nodes that it classifies.
EDGE_SAMPLE_SIZE = 64
EDGE_LENGTH_PER_SIDE = 1.1  # The mean length of an edge, over the side of a region.


class Crop(NamedTuple):
    """The nodes of a set whose centroids lie in a box of one graph, and the edges between them."""

    node_rows: np.ndarray  # Indices into the set's node arrays.
    pair_rows: np.ndarray  # Indices into the set's pair arrays.
    pairs: np.ndarray  # Numbered within the crop.
    box: Box

    @classmethod
    def from_graph(cls, graphs: GraphSet, index: int, box: Box) -> Self:
        (first_node, node_stop), (first_pair, pair_stop) = graphs.offsets[:2, index : index + 2]
        node_rows, pair_rows, pairs = _select_subgraph(
            graphs.arrays.pos[first_node:node_stop], graphs.arrays.pairs[first_pair:pair_stop], *box
        )
        return cls(node_rows + first_node, pair_rows + first_pair, pairs, box)


def gather_crops(graphs: GraphSet, crops: Sequence[Crop]) -> GraphSet:
    """Copy ``crops`` into a new set. Each ``pos`` becomes relative to the corner of its box."""
    node_rows, pair_rows, pairs = (np.concatenate([crop[i] for crop in crops]) for i in range(3))
    sizes = np.array([(len(c.node_rows), len(c.pairs), *c.box.shape) for c in crops], np.int64)
    corners = np.array([(crop.box.left, crop.box.top) for crop in crops], np.float32)
    source, fractions = graphs.arrays, graphs.arrays.class_fractions
    arrays = GraphArrays(
        x=source.x.take(node_rows, axis=0),
        pos=source.pos.take(node_rows, axis=0) - corners.repeat(sizes[:, 0], axis=0),
        pairs=pairs,
        pair_attr=source.pair_attr.take(pair_rows, axis=0),
        labels=NO_LABELS,
        sizes=sizes,
        class_fractions=fractions.take(node_rows, axis=0) if len(fractions) else fractions,
    )
    mapped.release_pages(*source)
    return GraphSet(arrays, graphs.settings)


def compute_label_areas(graphs: GraphSet) -> np.ndarray:
    """Return nodes x classes: each class's area in a node, over the area of a typical region.

    Without shape features, all regions count as equally large.
    """
    fractions, layout = graphs.arrays.class_fractions, graphs.layout
    if SHAPE not in layout.blocks:
        return fractions
    return fractions * graphs.arrays.x[:, layout.get_columns(SHAPE).start, None] ** 2


def get_graph_box(graphs: GraphSet, index: int) -> Box:
    return Box.from_shape(graphs.arrays.sizes[index, 2:].tolist())


def estimate_region_side(graphs: GraphSet, index: int) -> float:
    """Return the side of a typical region of one graph in pixels, from a sample of its edges."""
    pairs = graphs.arrays.pairs[slice(*graphs.offsets[1, index : index + 2])]
    if not len(pairs):
        return max(get_graph_box(graphs, index).shape)
    ends = graphs.arrays.pos[
        graphs.offsets[0, index] + pairs[:: len(pairs) // EDGE_SAMPLE_SIZE + 1]
    ]
    return float(np.hypot(*(ends[:, 0] - ends[:, 1]).T).mean() / EDGE_LENGTH_PER_SIDE)


def make_network_grid(image_shape: Sequence[int], region_side: float) -> tuple[TileGrid, int]:
    """Return the disjoint tiles that a node classifier takes one at a time, and their halo.

    The halo is in pixels. A node's logits come from the one tile that contains its centroid.
    """
    halo, max_side = math.ceil(HALO * region_side), math.ceil(NETWORK_TILE_SIDE * region_side)
    counts = (
        1 if length <= max_side else math.ceil(length / (max_side - 2 * halo))
        for length in image_shape[:2]
    )
    return TileGrid.from_counts(image_shape, counts), halo


def is_inside(pos: np.ndarray, box: Box) -> np.ndarray:
    """Return whether each row of (x, y) in ``pos`` lies in ``box``."""
    x, y = pos.T
    return (x >= box.left) & (x < box.right) & (y >= box.top) & (y < box.bottom)


@kernel
def _select_subgraph(
    pos: np.ndarray, pairs: np.ndarray, top: int, left: int, bottom: int, right: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of the nodes in a box and of their pairs, and those pairs renumbered."""
    new_indices, node_rows = np.empty(len(pos), np.int32), np.empty(len(pos), np.int64)
    node_count = 0
    for node in range(len(pos)):
        is_selected = left <= pos[node, 0] < right and top <= pos[node, 1] < bottom
        new_indices[node] = node_count if is_selected else -1
        node_rows[node_count] = node
        node_count += is_selected
    # Pages that are never written cost no memory, so the outputs can have their largest size.
    pair_rows, new_pairs = np.empty(len(pairs), np.int64), np.empty((len(pairs), 2), np.int32)
    pair_count = 0
    for row in range(len(pairs)):
        first, second = new_indices[pairs[row, 0]], new_indices[pairs[row, 1]]
        pair_rows[pair_count] = row
        new_pairs[pair_count, 0] = first
        new_pairs[pair_count, 1] = second
        pair_count += min(first, second) >= 0
    return node_rows[:node_count], pair_rows[:pair_count], new_pairs[:pair_count]
