"""Batches of crops around labelled nodes, and the loss of segmentation."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from vgcn.augmentation.random_transforms import Augmentation
from vgcn.datasets.samples import TRAIN, VAL
from vgcn.graphs.crops import (
    Crop,
    compute_label_areas,
    estimate_region_side,
    gather_crops,
    get_graph_box,
)
from vgcn.graphs.graphset import GraphSet
from vgcn.nn.defaults import CROP_SIDE, count_crop_steps
from vgcn.nn.hardware import Hardware
from vgcn.nn.node_inference import infer_nodes
from vgcn.settings.plan import Plan
from vgcn.tiling import Box
from vgcn.training.distributed import get_rank_and_world_size
from vgcn.training.sampler import CPU, BatchSelection, PrefetchingSampler

CLASS_WEIGHT_EXPONENT = 0.3  # class_weight = class_frequency ** -CLASS_WEIGHT_EXPONENT
IOU_LOSS_WEIGHT = 3.0  # Relative to the cross-entropy.
MAX_VALIDATION_NODES = 100_000


def compute_class_weights(areas: np.ndarray, balance: bool = True) -> np.ndarray:
    """Return a float32 weight for each column of the nodes x classes ``areas``."""
    frequencies = areas.sum(axis=0, dtype=np.float64) / areas.sum()
    return (np.maximum(frequencies, 1e-4) ** (-CLASS_WEIGHT_EXPONENT * balance)).astype(np.float32)


def compute_segmentation_loss(logits: Tensor, areas: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted cross-entropy plus a multiple of one minus the mean soft IoU."""
    # With a row per class, each sum runs along contiguous memory.
    log_probabilities, areas = logits.T.contiguous().log_softmax(0), areas.T.contiguous()
    probabilities, totals = log_probabilities.exp(), areas.sum(1)
    entropy = -(weights @ (areas * log_probabilities).sum(1)) / (weights @ totals).clamp(min=1e-6)
    intersection, is_present = (probabilities * areas).sum(1), totals > 0
    iou = intersection / (totals + probabilities @ areas.sum(0) - intersection + 1e-6)
    return entropy + IOU_LOSS_WEIGHT * (
        1 - (iou * is_present).sum() / is_present.sum().clamp(min=1)
    )


class CropSampler(PrefetchingSampler):
    """The `Sampler` of node-labelled graphs. The recipe's ``batch_size`` counts crops."""

    norm_step_count = 16

    def __init__(
        self, graphs: GraphSet, plan: Plan, seed: int, threads: int = 1, device: torch.device = CPU
    ) -> None:
        self.threads, self.device = threads, device
        self.graphs = graphs
        self.recipe = plan.recipe
        self.symmetries = plan.symmetries
        self.seed = seed
        node_counts, self._areas = graphs.arrays.sizes[:, 0], compute_label_areas(graphs)
        areas = self._areas * graphs.in_split(TRAIN).repeat(node_counts)[:, None]
        self.step_count = count_crop_steps(int(areas.any(axis=1).sum()), self.recipe.batch_size)
        class_weights = compute_class_weights(areas, self.recipe.balance)
        self._class_weights = torch.tensor(class_weights, device=device)
        self._cumulative_weights = (areas @ class_weights).cumsum(dtype=np.float64)
        indices = np.flatnonzero(graphs.in_split(VAL))
        self.validation_indices = indices[:: node_counts[indices].sum() // MAX_VALIDATION_NODES + 1]

    def iter_builders(
        self, epoch: int, limit: int | None = None
    ) -> Iterator[Callable[[], BatchSelection]]:
        rank, world_size = get_rank_and_world_size()
        rng, weights = np.random.default_rng([self.seed, epoch, rank]), self._cumulative_weights
        for _ in range(limit or self.step_count):
            draws = rng.random(math.ceil(self.recipe.batch_size / world_size)) * weights[-1]
            nodes = weights.searchsorted(draws, "right")
            variates = rng.uniform((-0.2, 0.2, 0.2), (0.2, 0.8, 0.8), (len(nodes), 3))
            augmentation = Augmentation.sample_parameters(
                len(nodes), self.graphs.settings, self.recipe, self.symmetries, rng
            )
            yield partial(self._build_batch, nodes, variates, augmentation)

    def _build_batch(
        self, nodes: np.ndarray, variates: np.ndarray, augmentation: Augmentation
    ) -> BatchSelection:
        crops = [
            self._cut_crop(node, row[0], row[1:]) for node, row in zip(nodes, variates, strict=True)
        ]
        graphs = gather_crops(self.graphs, crops)
        indices = np.arange(len(crops))
        return BatchSelection(graphs, indices, compute_label_areas(graphs), augmentation)

    def _cut_crop(self, node: int, log_stretch: float, fractions: np.ndarray) -> Crop:
        """Return a crop that has ``node`` at ``fractions`` of its height and width."""
        graphs = self.graphs
        index = int(graphs.offsets[0].searchsorted(node, "right")) - 1
        bounds = np.array(get_graph_box(graphs, index).shape)
        side = CROP_SIDE * estimate_region_side(graphs, index)
        shape = np.minimum(bounds, np.ceil(side * np.exp(log_stretch * np.array([-1, 1]))))
        corner = graphs.arrays.pos[node, ::-1] - shape * fractions
        corner = corner.round().clip(0, bounds - shape)
        return Crop.from_graph(graphs, index, Box(*map(int, corner), *map(int, corner + shape)))

    def compute_loss(
        self, logits: Tensor, targets: Tensor, training: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        correct = targets.gather(1, logits.argmax(1, keepdim=True)).sum()
        weights = self._class_weights.to(logits.device)  # Validation logits are on the CPU.
        return compute_segmentation_loss(logits, targets, weights), correct, targets.sum()

    def predict_validation(
        self, network: nn.Module, hardware: Hardware, indices: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        offsets, class_count = self.graphs.offsets[0], self._areas.shape[1]
        logits = [infer_nodes(network, self.graphs, i, class_count, hardware) for i in indices]
        areas = [self._areas[offsets[i] : offsets[i + 1]] for i in indices]
        return torch.cat(logits), torch.from_numpy(np.concatenate(areas))
