"""The training step on padded batches, which keeps a GPU from waiting for the host.

Threads stage each batch in one pinned buffer. Fixed graphs are resident on the device, so their
buffer has only indices, labels and augmentation parameters. The main thread then issues one copy
and one replay per step.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from operator import call
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vgcn.augmentation.random_transforms import augment_padded
from vgcn.nn.batch import collate
from vgcn.nn.gpu_kernels.dispatch import enabled_devices
from vgcn.nn.hardware import Hardware, get_free_bytes
from vgcn.nn.layers.gat_conv import GATConv
from vgcn.nn.layers.geo_conv import GeoConv
from vgcn.nn.models.network import PaddableNetwork
from vgcn.nn.packing import (
    PackedGraphs,
    PaddedShape,
    ShapeBuckets,
    build_gather_table,
    gather_padded,
    get_row_range,
    pack_graphs,
    upload_packs,
)
from vgcn.nn.padded import PaddedBatch
from vgcn.nn.staging import StagedArrays, stage_arrays, view_fields
from vgcn.training import distributed
from vgcn.training.acceleration import LossFunction, StepAccelerator
from vgcn.training.sampler import (
    IGNORED_LABEL,
    BatchSelection,
    PrefetchingSampler,
    prefetch_results,
)
from vgcn.training.step import StepRunner

MAX_RESIDENT_FRACTION = 0.25  # Of the free memory. Concatenation briefly needs up to twice this.
RESIDENT_BYTES_PER_EDGE = 24  # An upper bound for all levels, with the positions and parents.
UPLOAD_CHUNK_NODES = 2**16
MAX_QUEUED_STEPS = 4  # Each holds its pinned buffer until the device has copied it.
MIN_REPLAYED_STEPS = 50
MIN_COMPILED_STEPS = 50_000
EARLY_STOPPING_FACTOR = 4  # Expected epochs of a run that stops early, over its `patience`.


class StagedBatch(NamedTuple):
    selection: BatchSelection
    arrays: StagedArrays
    shape: PaddedShape


class PaddedStepRunner(StepRunner):
    """Runs padded steps. If memory runs out, the rest of the run uses those of `StepRunner`."""

    network: PaddableNetwork
    sampler: PrefetchingSampler

    def __init__(
        self,
        network: PaddableNetwork,
        sampler: PrefetchingSampler,
        optimisers: list[torch.optim.Optimizer],
        hardware: Hardware,
    ) -> None:
        super().__init__(network, sampler, optimisers, hardware)
        self.buckets, self.is_padded = ShapeBuckets(), True
        self._is_cuda = hardware.device.type == "cuda"
        step_count = 0 if distributed.is_distributed() else count_expected_steps(sampler)
        has_kernels = hardware.device in enabled_devices and any(
            isinstance(module, (GATConv, GeoConv)) for module in network.modules()
        )
        self.accelerator = StepAccelerator(
            network,
            optimisers,
            self.sums,
            self._compute_loss,
            compiles=step_count >= MIN_COMPILED_STEPS and not has_kernels,
            captures=step_count >= MIN_REPLAYED_STEPS and self._is_cuda,
        )
        self._steps: dict[tuple, tuple[Tensor, Callable[[], None]]] = {}
        self._queued_events: deque[torch.cuda.Event] = deque()

    def run_epoch(self, epoch: int, after_step: Callable[[], None]) -> None:
        if not self.is_padded:
            return super().run_epoch(epoch, after_step)
        for staged in self._iter_staged_batches(epoch):
            if not self._try_padded(partial(self._take_padded_step, staged)):
                self.take_step(*self.sampler.collate_batch(staged.selection))
            after_step()

    def run_forward_passes(self, epoch: int, count: int) -> None:
        def run_padded_passes() -> None:
            for _, (buffer, fields, _), shape in self._iter_staged_batches(epoch, count):
                inputs = view_fields(buffer.to(self.hardware.device, non_blocking=True), fields)
                self.network(self._gather_batch(inputs, shape))

        if not self._try_padded(run_padded_passes):
            super().run_forward_passes(epoch, count)

    def _try_padded(self, function: Callable[[], None]) -> bool:
        """Call ``function`` unless padding was abandoned, and return whether it completed."""
        if not self.is_padded:
            return False
        try:
            function()
        except torch.OutOfMemoryError:
            if distributed.is_distributed():
                raise
        else:
            return True
        logging.getLogger("vgcn").warning(
            "The device %s ran out of memory. Training continues more slowly, without resident "
            "graphs or CUDA graphs.",
            self.hardware.device,
        )
        self.release_device_memory()
        return False

    def release_device_memory(self) -> None:
        super().release_device_memory()
        self.is_padded, self.resident_graphs = False, None
        self._steps.clear()
        self.accelerator.graphs.clear()

    @cached_property
    def resident_graphs(self) -> PackedGraphs[Tensor] | None:
        """The sampler's graphs and their pyramids on the device, if they are reused and fit."""
        graphs, device = self.sampler.graphs, self.hardware.device
        if not self.sampler.reuses_graphs or self.network.has_random_pooling:
            return None
        node_count, pair_count = graphs.offsets[:2, -1].tolist()
        edge_count = node_count + 2 * pair_count
        byte_count = graphs.arrays.x.nbytes + RESIDENT_BYTES_PER_EDGE * edge_count
        if edge_count >= 2**31 or byte_count > MAX_RESIDENT_FRACTION * get_free_bytes(device):
            return None
        chunk_count = min(node_count // UPLOAD_CHUNK_NODES + 1, len(graphs))
        tasks = (
            lambda indices=indices: pack_graphs(collate(graphs, indices), self.network)
            for indices in np.array_split(np.arange(len(graphs)), chunk_count)
        )
        with suppress(torch.OutOfMemoryError):
            return upload_packs(prefetch_results(tasks, self.sampler.threads), device)
        return None

    def _iter_staged_batches(self, epoch: int, limit: int | None = None) -> Iterator[StagedBatch]:
        resident_offsets = self.resident_graphs.offsets if self.resident_graphs else None
        tasks = (
            partial(self._stage_batch, builder, resident_offsets)
            for builder in self.sampler.iter_builders(epoch, limit)
        )
        if resident_offsets is not None and not self.sampler.recipe.resegment:
            return map(call, tasks)  # Staging holds the GIL, so threads would only contend for it.
        return prefetch_results(tasks, self.sampler.threads)

    def _stage_batch(
        self, builder: Callable[[], BatchSelection], resident_offsets: np.ndarray | None
    ) -> StagedBatch:
        """Build a batch and stage it. This runs on a prefetch thread."""
        graphs, indices, targets, augmentation = selection = builder()
        arrays: dict[str, np.ndarray] = {}
        if resident_offsets is not None and graphs is self.sampler.graphs:
            offsets = resident_offsets
        else:
            offsets, arrays = pack_graphs(collate(graphs, indices), self.network)
            indices = np.arange(len(indices))
        table, shape = build_gather_table(offsets, indices, self.buckets)
        transforms = augmentation.compose_transforms(graphs.layout)
        row_counts = {key: shape.row_counts[get_row_range(key)] for key in arrays}
        row_counts |= dict.fromkeys(transforms, shape.graph_count)
        row_counts["targets"] = shape.graph_count if targets.ndim == 1 else shape.row_counts[0]
        rates = np.zeros(len(self.optimisers), np.float32)
        arrays |= transforms | {"table": table, "targets": targets, "learning_rates": rates}
        # A new thread's current device is GPU 0, on which pinning would create a context.
        with torch.cuda.device(self.hardware.device if self._is_cuda else -1):
            staged = stage_arrays(arrays, row_counts, pin_memory=self._is_cuda)
        if targets.ndim == 1:
            staged.views["targets"][len(targets) :] = IGNORED_LABEL
        return StagedBatch(selection, staged, shape)

    def _take_padded_step(self, staged: StagedBatch) -> None:
        _, (host_buffer, fields, views), shape = staged
        views["learning_rates"][:] = [each.param_groups[0]["lr"] for each in self.optimisers]
        if (fields, shape) in self._steps:
            buffer, step = self._steps[fields, shape]
            buffer.copy_(host_buffer, non_blocking=True)
        else:
            buffer = host_buffer.to(self.hardware.device, non_blocking=True, copy=True)
            step = partial(self._run_step, view_fields(buffer, fields), shape)
            if all(optimiser.state for optimiser in self.optimisers):  # The first step creates it.
                step = self.accelerator.accelerate_step(step)
                self._steps[fields, shape] = buffer, step
            else:
                step = partial(step, self._compute_loss)
        step()
        if self._is_cuda:
            self._queued_events.append(torch.cuda.current_stream(buffer.device).record_event())
            if len(self._queued_events) > MAX_QUEUED_STEPS:
                self._queued_events.popleft().synchronize()

    def _run_step(
        self, inputs: dict[str, Tensor], shape: PaddedShape, compute_loss: LossFunction
    ) -> None:
        self.network.zero_grad()
        loss, sums = compute_loss(inputs, shape)
        loss.backward()
        for optimiser, rate in zip(self.optimisers, inputs["learning_rates"], strict=True):
            # A float would be a constant of the CUDA graph. The schedulers keep working on floats.
            (group,) = optimiser.param_groups
            original = {"lr": group["lr"], "capturable": False}
            group.update(
                lr=rate, capturable=self._is_cuda and torch.cuda.is_current_stream_capturing()
            )
            try:
                optimiser.step()
            finally:
                group.update(original)
        self.sums += sums

    def _compute_loss(self, inputs: dict[str, Tensor], shape: PaddedShape) -> tuple[Tensor, Tensor]:
        """Return the loss, and the batch's terms of `sums`. This is the compiled region."""
        logits = self.parallel_network(self._gather_batch(inputs, shape))
        loss, correct, total = self.sampler.compute_loss(logits, inputs["targets"], True)
        assert isinstance(total, Tensor)
        return loss, torch.stack([loss.detach() * total, correct, total])

    def _gather_batch(self, inputs: dict[str, Tensor], shape: PaddedShape) -> PaddedBatch:
        resident = None if "x.0" in inputs else self.resident_graphs
        x, levels = gather_padded(resident.arrays if resident else inputs, inputs["table"], shape)
        return PaddedBatch(augment_padded(x, levels, inputs), levels[0], self.hardware.dtype)


def count_expected_steps(sampler: PrefetchingSampler) -> int:
    """Return the length of the run. With early stopping, it is an estimate."""
    recipe = sampler.recipe
    timeout_epochs = recipe.patience or recipe.halve_after or recipe.epochs
    return sampler.step_count * min(recipe.epochs, EARLY_STOPPING_FACTOR * timeout_epochs)
