"""The interface between a task and the training loop, and the prefetching of batches."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from operator import call
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from vgcn._threads import map_on_shared_pool
from vgcn.augmentation.random_transforms import Augmentation
from vgcn.graphs.graphset import GraphSet
from vgcn.nn.batch import GraphBatch, collate
from vgcn.nn.hardware import Hardware
from vgcn.settings.training import Recipe

MAX_PREFETCH_THREADS = 16  # More would contend for the GIL, and buffer more batches.
BATCHES_PER_THREAD = 2
MIN_BURST_SIZE = 8
IGNORED_LABEL = -100  # The label of a padding graph. It is `cross_entropy`'s ``ignore_index``.
CPU = torch.device("cpu")


class Sampler(Protocol):
    """The batches and the loss of a task. An epoch depends only on the seed and its index."""

    recipe: Recipe
    seed: int
    step_count: int  # Per epoch.
    norm_step_count: int  # The batches from which batch norm takes its final statistics.
    validation_indices: np.ndarray

    def iter_batches(
        self, epoch: int, limit: int | None = None
    ) -> Iterator[tuple[GraphBatch, np.ndarray]]:
        """Yield augmented batches with their targets."""

    def compute_loss(
        self, logits: Tensor, targets: Tensor, training: bool
    ) -> tuple[Tensor, Tensor, Tensor | int]:
        """Return the mean loss, the weight of the correct answers, and that of all answers."""

    def predict_validation(
        self, network: nn.Module, hardware: Hardware, indices: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the targets of the graphs at ``indices``."""


class BatchSelection(NamedTuple):
    """A training batch before its graphs are gathered and augmented, on the host or on a device."""

    graphs: GraphSet
    indices: np.ndarray
    targets: np.ndarray  # An integer label per graph, or a row of floats per node.
    augmentation: Augmentation


class PrefetchingSampler(Sampler):
    """A `Sampler` whose batches are built on threads, and can be padded for a GPU.

    `compute_loss` must not synchronise, and must ignore padding: the label `IGNORED_LABEL`, or a
    row of zeros.
    """

    graphs: GraphSet
    threads: int
    device: torch.device
    reuses_graphs = False  # Whether batches select from `graphs` itself.

    def iter_builders(
        self, epoch: int, limit: int | None = None
    ) -> Iterator[Callable[[], BatchSelection]]:
        """Yield a thread-safe function for each batch, with its random parameters already drawn."""
        raise NotImplementedError

    def iter_batches(
        self, epoch: int, limit: int | None = None
    ) -> Iterator[tuple[GraphBatch, np.ndarray]]:
        prefetch = prefetch_in_bursts if self.device == CPU else prefetch_results
        return map(self.collate_batch, prefetch(self.iter_builders(epoch, limit), self.threads))

    def collate_batch(self, selection: BatchSelection) -> tuple[GraphBatch, np.ndarray]:
        batch = collate(selection.graphs, selection.indices, self.get_resident_features(selection))
        selection.augmentation.transform_batch(batch, selection.graphs.layout)
        return batch, selection.targets

    def get_resident_features(self, selection: BatchSelection) -> Tensor | None:
        """Return the device's copy of the node features of ``selection.graphs``, if it has one."""
        return None

    def release_device_memory(self) -> None:
        """Stop keeping features on the device."""


def prefetch_results[T](tasks: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """Yield the results of ``tasks`` in order, computing later ones while the caller works."""
    threads = min(threads, MAX_PREFETCH_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(call, tasks, buffersize=BATCHES_PER_THREAD * threads)


def prefetch_in_bursts[T](tasks: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """Yield the results of ``tasks`` in order, computing several at once while the caller waits.

    A background thread would preempt one of PyTorch's, and stall the others at their barrier.
    """
    threads = min(threads, MAX_PREFETCH_THREADS)
    for burst in batched(tasks, max(BATCHES_PER_THREAD * threads, MIN_BURST_SIZE), strict=False):
        yield from map_on_shared_pool(call, burst, threads)
