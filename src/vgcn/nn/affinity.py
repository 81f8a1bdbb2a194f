"""Edge-preserving smoothing: average each node with its neighbours, by colour similarity."""

import numpy as np
from torch import Tensor

from vgcn.graphs.graphset import GraphSet
from vgcn.nn.batch import GraphBatch
from vgcn.nn.kernels.memory import can_use_kernels, copy_to_device
from vgcn.nn.kernels.sparse import SparseAggregation, TensorAggregation

SELF_LOOP_WEIGHT = 0.3
MIN_EDGE_WEIGHT = 1e-3
CONTRAST_FACTOR = 2 / 3  # contrast = CONTRAST_FACTOR * median colour distance
EDGE_SAMPLE_SIZE = 20_000


def estimate_contrast(graphs: GraphSet) -> float:
    """Return the colour distance at which an edge has weight 1/e, from a sample of edges."""
    distances = graphs.arrays.pair_attr[:: len(graphs.arrays.pairs) // EDGE_SAMPLE_SIZE + 1, 1]
    return CONTRAST_FACTOR * float(np.median(distances[distances > 0])) if distances.any() else 1.0


def build_affinity_matrix(
    batch: GraphBatch, channels: int, contrast: float, mask: np.ndarray | None = None
) -> SparseAggregation:
    """Return the row-normalised matrix of the edge weights ``exp(-colour_distance / contrast)``.

    The first ``channels`` features are the colours. ``mask`` selects the nodes that get a row.
    """
    rows, sources, targets, row_count = _select_edges(batch, mask)
    colours = np.ascontiguousarray(batch.x[:, :channels].numpy(force=True))
    deltas = colours.take(sources, axis=0) - colours.take(targets, axis=0)
    weights = np.exp(np.sqrt(np.einsum("ij,ij->i", deltas, deltas)) / -contrast) + MIN_EDGE_WEIGHT
    weights[sources == targets] = SELF_LOOP_WEIGHT
    weights /= np.bincount(rows, weights, row_count).take(rows)
    return SparseAggregation(rows, sources, weights, (row_count, len(batch.x)))


def build_device_affinity(
    batch: GraphBatch, channels: int, contrast: Tensor, mask: np.ndarray | None = None
) -> SparseAggregation | TensorAggregation:
    """Return `build_affinity_matrix` on the device of ``batch.x``, without synchronising it."""
    if can_use_kernels(batch.x):
        return build_affinity_matrix(batch, channels, contrast.item(), mask)
    *indices, row_count = _select_edges(batch, mask)
    rows, sources, targets = (copy_to_device(array, batch.x.device) for array in indices)
    colours = batch.x[:, :channels].detach()
    distances = (colours.index_select(0, sources) - colours.index_select(0, targets)).norm(dim=1)
    weights = (distances / -contrast).exp() + MIN_EDGE_WEIGHT
    weights = weights.masked_fill(sources == targets, SELF_LOOP_WEIGHT)
    weights = weights / weights.new_zeros(row_count).index_add_(0, rows, weights)[rows]
    return TensorAggregation(rows, sources, weights, (row_count, len(batch.x)))


def _select_edges(
    batch: GraphBatch, mask: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return the rows, sources and targets of the edges into ``mask``, and the row count."""
    sources, targets = batch.topology.sources, batch.topology.targets
    if mask is None:
        return targets, sources, targets, len(batch.x)
    edge_indices = np.flatnonzero(mask.take(targets))
    sources, targets = sources.take(edge_indices), targets.take(edge_indices)
    ranks = mask.cumsum(dtype=np.int32)
    return ranks.take(targets) - 1, sources, targets, int(ranks[-1])
