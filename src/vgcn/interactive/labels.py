"""The regions of a tile that strokes cover."""

from typing import NamedTuple

import numpy as np

from vgcn.interactive.stroke_raster import rasterize_strokes
from vgcn.interactive.strokes import Stroke
from vgcn.interactive.tiles import NodeTable, Tile

MAX_STROKE_ROWS = 128  # The training rows of one stroke in one tile.
FULL_COVERAGE = 0.7  # A region counts fully once a stroke covers this fraction of a typical one.


class Coverage(NamedTuple):
    """A row for each pair of a region and a stroke that share pixels."""

    nodes: np.ndarray
    stroke_indices: np.ndarray
    weights: np.ndarray  # From 0 to 1, by the shared area.


class TileLabels(NamedTuple):
    """What the strokes of one tile teach. It is small, and outlives the tile in the cache."""

    strokes: list[Stroke]
    coverage: Coverage
    training_rows: np.ndarray  # Of ``coverage``.
    ranks: np.ndarray  # Each training row's index in a random order of its stroke's rows.
    nodes: NodeTable  # Of the training rows.
    sample: Tile


def label_tile(tile: Tile, sample: Tile, strokes: list[Stroke], steps: np.ndarray) -> TileLabels:
    """Intersect ``strokes`` with the regions of ``tile``, whose pixels have the size ``steps``."""
    y, x, indices = rasterize_strokes(strokes, sample.box, steps, np.zeros(2))
    regions = tile.labels[y - tile.box.top, x - tile.box.left]
    is_drawn = regions >= 0
    pairs = indices[is_drawn] * np.int64(node_count := len(tile.nodes.pos)) + regions[is_drawn]
    pairs, areas = np.unique(pairs, return_counts=True)
    stroke_indices, nodes = np.divmod(pairs, max(node_count, 1))
    weights = np.minimum(areas / (FULL_COVERAGE * tile.region_side**2), 1).astype(np.float32)
    # A region's key does not depend on the other strokes, so an edit leaves their rows alone.
    keys = np.random.default_rng(0).exponential(size=node_count)[nodes] / weights**2
    order = np.lexsort((keys, stroke_indices))
    ranks = np.arange(len(order)) - stroke_indices.searchsorted(stroke_indices)
    rows, ranks = order[ranks < MAX_STROKE_ROWS], ranks[ranks < MAX_STROKE_ROWS]
    return TileLabels(
        strokes,
        Coverage(nodes, stroke_indices, weights),
        rows,
        ranks,
        tile.nodes.take_rows(nodes[rows]),
        sample,
    )
