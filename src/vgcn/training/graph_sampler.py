"""Shuffled and augmented batches of whole graphs, and the loss of classification."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import batched, compress

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from vgcn.augmentation.distort import Distortion
from vgcn.augmentation.random_transforms import Augmentation
from vgcn.datasets.samples import TRAIN, VAL
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.set_builder import ImageSequence, SetBuilder
from vgcn.nn.hardware import Hardware, get_free_bytes
from vgcn.nn.inference import infer_graphs
from vgcn.settings.plan import Plan
from vgcn.storage import mapped
from vgcn.training.data import select_images
from vgcn.training.distributed import get_rank_and_world_size
from vgcn.training.sampler import CPU, IGNORED_LABEL, BatchSelection, PrefetchingSampler

RESEGMENT_CHUNK_NODES = 2**17  # The batches of this many regions share one table of noise.
NORM_GRAPH_COUNT = 1024  # The graphs from which batch norm takes its final statistics.
MAX_RESIDENT_FRACTION = 0.5  # Of a GPU's free memory, for the node features.


class GraphSampler(PrefetchingSampler):
    """The `Sampler` of graphs with one label each. Each process gets its part of every batch.

    Args:
        images: What ``graphs`` were built from. None only if the recipe does not resegment.
    """

    reuses_graphs = True

    def __init__(
        self,
        graphs: GraphSet,
        plan: Plan,
        seed: int,
        images: ImageSequence | None = None,
        threads: int = 1,
        device: torch.device = CPU,
    ) -> None:
        self.graphs, self.plan, self.recipe, self.seed = graphs, plan, plan.recipe, seed
        self.images, self.threads, self.device = images, threads, device
        self.y = graphs.class_indices()[1]
        self.train_indices, self.validation_indices = (
            np.flatnonzero(graphs.in_split(split)) for split in (TRAIN, VAL)
        )
        self._resegment_settings = graphs.settings.changed(backbone=None)
        self._quotas = self._compute_quotas()
        batch_size = self.recipe.batch_size
        self.step_count = math.ceil(sum(count for _, count in self._quotas) / batch_size)
        self.norm_step_count = min(
            math.ceil(NORM_GRAPH_COUNT / batch_size), math.ceil(self.step_count / 2)
        )

    def _compute_quotas(self) -> list[tuple[np.ndarray, int]]:
        """Return each class's training graphs, and how many an epoch draws.

        With ``balance``, a class below the mean size is raised to the geometric mean of the two.
        """
        y = self.y[self.train_indices]
        counts = np.bincount(y)
        members = np.split(self.train_indices[np.argsort(y, kind="stable")], counts.cumsum()[:-1])
        if self.recipe.balance:
            counts = np.maximum(counts, np.sqrt(counts * counts.mean()).astype(np.int64))
        if (weights := self.graphs.weights) is not None:
            counts = np.ceil(counts * [weights[indices].mean() for indices in members]).astype(
                np.int64
            )
        return list(zip(members, counts.tolist(), strict=True))

    @cached_property
    def resident_features(self) -> Tensor | None:
        """All node features on the device, unless that is the CPU or lacks the memory."""
        x, device = self.graphs.arrays.x, self.device
        if device == CPU or x.nbytes > MAX_RESIDENT_FRACTION * get_free_bytes(device):
            return None
        features, stop = torch.empty(x.shape, device=device), 0
        for chunk in mapped.iter_chunks(x):
            features[stop : (stop := stop + len(chunk))] = torch.tensor(chunk).to(device)
        return features

    def get_resident_features(self, selection: BatchSelection) -> Tensor | None:
        return self.resident_features if selection.graphs is self.graphs else None

    def release_device_memory(self) -> None:
        self.resident_features = None

    def list_batch_indices(self, epoch: int) -> list[np.ndarray]:
        """Return batches of nearly equal size, since a last one of two would upset batch norm."""
        rng, indices = np.random.default_rng([self.seed, epoch]), self.train_indices
        if self.recipe.balance or self.graphs.weights is not None:
            indices = np.concatenate(
                [self._draw_members(rng.permutation(m), n) for m, n in self._quotas]
            )
        return np.array_split(rng.permutation(indices), self.step_count)

    def _draw_members(self, members: np.ndarray, count: int) -> np.ndarray:
        """Return ``count`` of ``members``, each as nearly as often as its weight asks."""
        if self.graphs.weights is None:
            return np.resize(members, count)
        cumulative = self.graphs.weights[members].cumsum()
        return members[cumulative.searchsorted((np.arange(count) + 0.5) * cumulative[-1] / count)]

    def iter_builders(
        self, epoch: int, limit: int | None = None
    ) -> Iterator[Callable[[], BatchSelection]]:
        graphs, recipe, rng = self.graphs, self.recipe, np.random.default_rng([self.seed, epoch, 1])
        batches = self.list_batch_indices(epoch)[:limit]
        (rank, world_size) = get_rank_and_world_size()
        if world_size > 1:
            rng = rng.spawn(world_size)[rank]
            batches = [np.resize(b, max(len(b), 2 * world_size))[rank::world_size] for b in batches]
        chunk_size = max(1, RESEGMENT_CHUNK_NODES // int(graphs.arrays.sizes[batches[0], 0].sum()))
        for chunk in batched(batches, chunk_size, strict=False):
            flags = rng.random(len(chunk)) < recipe.resegment
            image_count, distortion = sum(map(len, compress(chunk, flags))), None
            for indices, is_resegmented in zip(chunk, flags, strict=True):
                if is_resegmented and distortion is None:
                    distortion = Distortion.sample_parameters(image_count, recipe, rng)
                augmentation = Augmentation.sample_parameters(
                    len(indices),
                    graphs.settings,
                    recipe,
                    self.plan.symmetries,
                    rng,
                    max_shift=0 if is_resegmented else recipe.shift,
                )
                if is_resegmented and distortion:
                    batch_distortion, distortion = distortion.split_images(len(indices))
                    yield partial(self._resegment_batch, indices, batch_distortion, augmentation)
                else:
                    yield partial(BatchSelection, graphs, indices, self.y[indices], augmentation)

    def compute_loss(
        self, logits: Tensor, targets: Tensor, training: bool
    ) -> tuple[Tensor, Tensor, Tensor | int]:
        loss = cross_entropy(
            logits, targets, label_smoothing=self.recipe.label_smoothing * training
        )
        return loss, (logits.argmax(1) == targets).sum(), (targets != IGNORED_LABEL).sum()

    def predict_validation(
        self, network: nn.Module, hardware: Hardware, indices: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        return infer_graphs(network, self.graphs, hardware, indices), torch.from_numpy(
            self.y[indices]
        )

    def _resegment_batch(
        self, indices: np.ndarray, distortion: Distortion, augmentation: Augmentation
    ) -> BatchSelection:
        """Distort the images at ``indices``, and build their graphs again."""
        assert self.images is not None
        images = select_images(self.images, indices)
        if isinstance(self.images, np.ndarray):
            mapped.release_pages(self.images)
        builder = SetBuilder(
            images, self._resegment_settings, keeps_records=False, pixel_transform=distortion
        )
        if (arrays := builder.build_arrays(1)) is None or builder.errors:
            raise ValueError(f"An image changed during training. {min(builder.errors.values())}")
        graphs = GraphSet(arrays, self._resegment_settings)
        return BatchSelection(graphs, np.arange(len(indices)), self.y[indices], augmentation)
