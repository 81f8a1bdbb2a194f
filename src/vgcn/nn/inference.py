"""Batched inference over a set of graphs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vgcn._threads import map_in_order
from vgcn.graphs.graphset import GraphSet
from vgcn.nn.batch import GraphBatch, collate
from vgcn.nn.hardware import Hardware, get_free_bytes
from vgcn.nn.thread_limit import iter_with_thread_limit

NODES_PER_THREAD = 2**13  # Small enough to fit the cache, large enough to amortise Python overhead.
MAX_BATCH_NODES = 2**18  # For devices whose free memory is unknown.
MAX_GPU_BATCH_BYTES = 2**31  # A larger batch is no faster, and overlaps less with host work.
GPU_THREAD_COUNT = 4  # Batches in flight, so that the GPU works while the host builds geometry.
FREE_GPU_MEMORY_FRACTION = 0.5
BYTES_PER_EDGE_CHANNEL = 16  # On a GPU, a layer allocates about four float32 rows per edge.
ASSUMED_HIDDEN_CHANNELS = 128


def split_into_batches(
    graphs: GraphSet, indices: np.ndarray, hardware: Hardware
) -> list[np.ndarray]:
    """Split ``indices`` into batches that fit the CPU's cache or the GPU's free memory."""
    if len(indices) == 1:
        return [indices]
    sizes, device = graphs.arrays.sizes, hardware.device
    if device.type == "cuda":
        edge_counts = sizes[indices, 0] + 2 * sizes[indices, 1].astype(np.int64)
        costs = edge_counts * (
            BYTES_PER_EDGE_CHANNEL * (graphs.num_features + ASSUMED_HIDDEN_CHANNELS)
        )
        available_bytes = FREE_GPU_MEMORY_FRACTION * get_free_bytes(device) / GPU_THREAD_COUNT
        return _split_by_cost(indices, costs, int(min(available_bytes, MAX_GPU_BATCH_BYTES)))
    max_nodes = (
        min(NODES_PER_THREAD * torch.get_num_threads(), MAX_BATCH_NODES)
        if device.type == "cpu"
        else MAX_BATCH_NODES
    )
    cumulative_nodes = sizes[indices, 0].cumsum()
    if cumulative_nodes[-1] <= max_nodes:
        return [indices]
    return np.split(indices, np.flatnonzero(np.diff((cumulative_nodes - 1) // max_nodes)) + 1)


def _split_by_cost(indices: np.ndarray, costs: np.ndarray, max_cost: int) -> list[np.ndarray]:
    """Split ``indices`` greedily. Only a single-graph batch can exceed ``max_cost``."""
    cumulative_costs = np.append(0, costs.cumsum())
    batches, start = [], 0
    while start < len(indices):
        stop = max(
            int(cumulative_costs.searchsorted(cumulative_costs[start] + max_cost, "right")) - 1,
            start + 1,
        )
        batches.append(indices[start:stop])
        start = stop
    return batches


@torch.inference_mode()
def infer_graphs(
    function: Callable[[GraphBatch], Tensor],
    graphs: GraphSet,
    hardware: Hardware,
    indices: np.ndarray | None = None,
) -> Tensor:
    """Return the rows of ``function`` for the graphs at ``indices``, or for all, on the CPU."""
    batches = split_into_batches(
        graphs, np.arange(len(graphs)) if indices is None else indices, hardware
    )
    run_batch = partial(_run_batch, function, graphs, hardware)
    if hardware.device.type == "cuda":
        threads = min(torch.get_num_threads(), GPU_THREAD_COUNT)
        return torch.cat(list(map_in_order(run_batch, batches, threads))).cpu()
    return torch.cat(list(map(run_batch, iter_with_thread_limit(batches)))).cpu()


def _run_batch(
    function: Callable[[GraphBatch], Tensor],
    graphs: GraphSet,
    hardware: Hardware,
    indices: np.ndarray,
) -> Tensor:
    """Apply ``function`` to one batch, halving it recursively if the GPU runs out of memory."""
    try:
        with torch.inference_mode():  # The mode is thread-local.
            return function(collate(graphs, indices).to(*hardware))
    except torch.OutOfMemoryError:  # The network is wider than `ASSUMED_HIDDEN_CHANNELS`.
        if len(indices) == 1:
            raise
    # Retry outside the except block, whose traceback keeps the failed attempt's tensors alive.
    return torch.cat(
        [_run_batch(function, graphs, hardware, half) for half in np.array_split(indices, 2)]
    )
