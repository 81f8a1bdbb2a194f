"""Batches of warped crops around objects, which are segmented again at every step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from vgcn.augmentation.crops import (
    perturb_texture,
    sample_affine_matrix,
    sample_tone_curves,
    warp_crop,
)
from vgcn.augmentation.random_transforms import Augmentation
from vgcn.datasets.samples import TRAIN, VAL
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.object_image import build_object_graphs
from vgcn.instances.local_masks import make_disc
from vgcn.nn.defaults import INSTANCE_CROP_SIDE, INSTANCE_EPOCH_STEP_COUNT
from vgcn.nn.hardware import Hardware
from vgcn.settings.plan import Plan
from vgcn.settings.training import NO_AUGMENTATION, Recipe
from vgcn.training.crop_sampler import compute_class_weights
from vgcn.training.distributed import get_rank_and_world_size
from vgcn.training.instance_targets import (
    ObjectCrops,
    compute_instance_loss,
    compute_instance_targets,
)
from vgcn.training.object_windows import ObjectWindow
from vgcn.training.sampler import CPU, BatchSelection, PrefetchingSampler

# The probability of a window is proportional to its object count to this power.
OBJECT_COUNT_EXPONENT = 0.7
UNIFORM_CROP_FRACTION = 0.3  # These crops lie anywhere in the labels, and not at an object.
MAX_CENTRE_SHIFT = 0.4  # Of a crop's side.
MAX_VALIDATION_CROPS = 64


class InstanceSampler(PrefetchingSampler):
    """The `Sampler` of an instance network. ``graphs`` has a graph for each of ``windows``."""

    norm_step_count = 16
    step_count = INSTANCE_EPOCH_STEP_COUNT

    def __init__(
        self,
        windows: list[ObjectWindow],
        graphs: GraphSet,
        plan: Plan,
        seed: int,
        threads: int = 1,
        device: torch.device = CPU,
    ) -> None:
        self.threads, self.device, self.graphs, self.seed = threads, device, graphs, seed
        self.recipe, self.symmetries, self._windows = plan.recipe, plan.symmetries, windows
        assert plan.objects is not None
        self._channel_weights = np.array(plan.objects.channel_weights, np.float32)
        self._disc = make_disc(plan.architecture["mask_radius"])
        is_training, class_count = graphs.in_split(TRAIN), len(graphs.node_classes or ())
        counts = np.array([np.bincount(w.classes[1:], minlength=class_count) for w in windows])
        weights = compute_class_weights(counts[is_training, 1:], self.recipe.balance)
        self._class_weights = np.r_[1, weights / weights.min()].astype(np.float32)
        self._loss_weights = torch.tensor(self._class_weights, device=device)
        # A window without objects teaches the background.
        weights = np.maximum(counts @ self._class_weights, 1) ** OBJECT_COUNT_EXPONENT * is_training
        self._probabilities = weights / weights.sum()
        longest_side = max(max(window.objects.shape) for window in windows)
        side = round(INSTANCE_CROP_SIDE * (plan.settings.region_size or 0))
        self._crop_side = min(side, longest_side)
        indices = np.flatnonzero(graphs.in_split(VAL))
        self.validation_indices = indices[:: len(indices) // MAX_VALIDATION_CROPS + 1]

    def iter_builders(
        self, epoch: int, limit: int | None = None
    ) -> Iterator[Callable[[], BatchSelection]]:
        rank, world_size = get_rank_and_world_size()
        rng = np.random.default_rng([self.seed, epoch, rank])
        crop_count = math.ceil(self.recipe.batch_size / world_size)
        for _ in range(limit or self.step_count):
            indices, seed = self.sample_windows(crop_count, rng), int(rng.integers(2**63))
            yield partial(self._build_batch, indices, seed, self.recipe, self.symmetries)

    def sample_windows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(len(self._windows), count, p=self._probabilities)

    def cut_crops(
        self, indices: np.ndarray, seed: int, recipe: Recipe, symmetries: list[int]
    ) -> ObjectCrops:
        """Return an augmented crop of each of the windows at ``indices``."""
        rng, side = np.random.default_rng(seed), self._crop_side
        windows = [self._windows[index] for index in indices]
        channel_count = windows[0].pixels.shape[2]
        crops = ObjectCrops(
            np.empty((len(windows), side, side, channel_count), np.uint16),
            np.empty((len(windows), side, side), np.int32),
            [window.classes for window in windows],
            np.empty((len(windows), 2, 3)),
        )
        for n, window in enumerate(windows):
            matrix = np.ascontiguousarray(sample_affine_matrix(recipe, symmetries, rng))
            centre = self._sample_centre(window, side * np.hypot(*matrix).mean(), rng)
            corner = centre + 0.5 - matrix.sum(axis=1) * side / 2
            crops.transforms[n] = np.column_stack([matrix, corner])
            pixels, objects = crops.pixels[n], crops.objects[n]
            tones = sample_tone_curves(channel_count, recipe.colour, window.has_colour, rng)
            warp_crop(window.pixels, window.objects, matrix, centre, tones, pixels, objects)
            perturb_texture(pixels, recipe, rng)
        return crops

    def _build_batch(
        self, indices: np.ndarray, seed: int, recipe: Recipe, symmetries: list[int]
    ) -> BatchSelection:
        crops = self.cut_crops(indices, seed, recipe, symmetries)
        settings = self.graphs.settings
        graphs, regions = build_object_graphs(crops.pixels, None, settings)
        targets = compute_instance_targets(
            crops,
            graphs,
            regions,
            len(self._class_weights),
            self._disc,
            self._channel_weights,
            seed,
        )
        if settings.pretrained:
            positions = np.split(graphs.arrays.pos, graphs.offsets[0, 1:-1])
            columns = [
                self._windows[index].get_backbone_columns(
                    pos @ transform[:, :2].T + transform[:, 2]
                )
                for index, pos, transform in zip(indices, positions, crops.transforms, strict=True)
            ]
            x = np.hstack([graphs.arrays.x, np.vstack(columns)])
            graphs = GraphSet(graphs.arrays._replace(x=x), settings)
        return BatchSelection(graphs, np.arange(len(indices)), targets, Augmentation())

    def _sample_centre(
        self, window: ObjectWindow, extent: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the (x, y) centre of a crop that covers ``extent`` pixels of ``window``."""
        if rng.random() < UNIFORM_CROP_FRACTION or not len(window.centroids):
            centre = window.labelled_points[rng.integers(len(window.labelled_points))]
        else:
            weights = self._class_weights[window.classes[1:]].cumsum()
            centre = window.centroids[weights.searchsorted(rng.random() * weights[-1])]
        size = np.array(window.objects.shape[::-1])
        margin = np.minimum(extent, size) / 2
        centre = centre + extent * rng.uniform(-MAX_CENTRE_SHIFT, MAX_CENTRE_SHIFT, 2)
        # A crop that is not warped then takes whole pixels.
        half_side = self._crop_side / 2
        return (centre.clip(margin, size - margin) - half_side).round() + half_side - 0.5

    def compute_loss(
        self, logits: Tensor, targets: Tensor, training: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        return compute_instance_loss(logits, targets, self._loss_weights.to(logits.device))

    @torch.inference_mode()
    def predict_validation(
        self, network: nn.Module, hardware: Hardware, indices: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        recipe = replace(self.recipe, **NO_AUGMENTATION)  # type: ignore[arg-type]
        batch, targets = self.collate_batch(self._build_batch(indices, self.seed, recipe, [0]))
        return network(batch.to(*hardware)).cpu(), torch.from_numpy(targets)
