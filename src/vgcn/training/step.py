"""The training step on unpadded batches, which any network supports on any device."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from vgcn.nn.batch import GraphBatch
from vgcn.nn.hardware import Hardware
from vgcn.nn.kernels.memory import copy_to_device
from vgcn.nn.thread_limit import iter_with_thread_limit
from vgcn.training import distributed
from vgcn.training.sampler import PrefetchingSampler, Sampler


class StepRunner:
    """Runs optimiser steps. If memory runs out, it accumulates gradients over parts of a batch."""

    def __init__(
        self,
        network: nn.Module,
        sampler: Sampler,
        optimisers: list[torch.optim.Optimizer],
        hardware: Hardware,
    ) -> None:
        self.network, self.sampler = network, sampler
        self.optimisers, self.hardware = optimisers, hardware
        self.parallel_network = distributed.wrap_ddp(network)
        self.sums = torch.zeros(3, device=hardware.device)  # Loss, correct answers, all answers.
        self.part_count = 1

    def run_epoch(self, epoch: int, after_step: Callable[[], None]) -> None:
        """Take the steps of ``epoch``, and add to `sums` without synchronising."""
        for batch, targets in iter_with_thread_limit(self.sampler.iter_batches(epoch)):
            self.take_step(batch, targets)
            after_step()

    def run_forward_passes(self, epoch: int, count: int) -> None:
        """Pass the first ``count`` batches of ``epoch`` through the network."""
        for batch, targets in iter_with_thread_limit(self.sampler.iter_batches(epoch, count)):
            self._retry_in_parts(partial(self._forward_parts, batch, targets), batch)

    def take_step(self, batch: GraphBatch, targets: np.ndarray) -> None:
        self.sums += self._retry_in_parts(partial(self._compute_gradients, batch, targets), batch)
        for optimiser in self.optimisers:
            optimiser.step()

    def release_device_memory(self) -> None:
        """Free what is kept on the device for speed."""
        if isinstance(self.sampler, PrefetchingSampler):
            self.sampler.release_device_memory()

    def _forward_parts(self, batch: GraphBatch, targets: np.ndarray) -> None:
        for part, _, _ in split_batch(batch, targets, self.part_count):
            self.network(part.to(*self.hardware))

    def _compute_gradients(self, batch: GraphBatch, targets: np.ndarray) -> Tensor:
        """Set the gradients, and return the batch's terms of `sums`."""
        self.network.zero_grad()
        sums = torch.zeros_like(self.sums)
        for part, part_targets, fraction in split_batch(batch, targets, self.part_count):
            logits = self.parallel_network(part.to(*self.hardware))
            loss, correct, total = self.sampler.compute_loss(
                logits, copy_to_device(part_targets, self.hardware.device), True
            )
            (fraction * loss).backward()
            sums[:2] += torch.stack([loss.detach() * total, correct])
            sums[2:] += total
        return sums

    def _retry_in_parts[T](self, function: Callable[[], T], batch: GraphBatch) -> T:
        """Call ``function``, doubling `part_count` until it fits in the device's memory."""
        while True:
            try:
                return function()
            except torch.OutOfMemoryError:
                # The other processes of a group would wait for this one's gradients.
                if distributed.is_distributed() or self.part_count >= batch.graph_count:
                    raise
            self.part_count *= 2
            self.release_device_memory()
            logging.getLogger("vgcn").warning(
                "The device %s ran out of memory. Training continues with each batch in %d parts.",
                self.hardware.device,
                min(self.part_count, batch.graph_count),
            )


def split_batch(
    batch: GraphBatch, targets: np.ndarray, part_count: int
) -> list[tuple[GraphBatch, np.ndarray, float]]:
    """Return up to ``part_count`` parts, each with its targets and its fraction of the graphs.

    ``targets`` has a row for each graph or for each node.
    """
    if part_count == 1:
        return [(batch, targets, 1.0)]
    graph_count = batch.graph_count
    bounds = np.unique(np.linspace(0, graph_count, part_count + 1).astype(int)).tolist()
    has_graph_targets = len(targets) == graph_count
    rows = np.arange(graph_count + 1) if has_graph_targets else batch.topology.node_offsets
    return [
        (
            batch.slice_graphs(start, stop),
            targets[rows[start] : rows[stop]],
            (stop - start) / graph_count,
        )
        for start, stop in pairwise(bounds)
    ]
