"""The networks that `fit_plan` trains to fine-tune a backbone: it, and what reads its features."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from vgcn._threads import map_in_order
from vgcn.augmentation.symmetry import transform_image
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.nn.batch import GraphBatch
from vgcn.nn.kernels.sparse import SparseAggregation
from vgcn.nn.tunable_backbone import RelativeUpdate, TunableBackbone
from vgcn.settings.plan import CLASSIFICATION, Plan
from vgcn.settings.training import Recipe
from vgcn.training.backbone_windows import INDEX_COLUMN_COUNT, BackboneWindow
from vgcn.training.request import TrainingRequest


def make_fine_tuning_recipe(plan: Plan) -> Recipe:
    """Return the recipe of a `JointNetwork`, which validates nothing and never stops early."""
    assert plan.fine_tuning is not None
    recipe = plan.recipe
    if plan.task == CLASSIFICATION:  # A probe does not read the graphs, so they need no changes.
        recipe = Recipe(learning_rate=recipe.learning_rate, label_smoothing=0.1, balance=True)
    return replace(
        recipe, batch_size=plan.fine_tuning.batch_size, decay=True, patience=None, halve_after=None
    )


class JointNetwork(nn.Module):
    """A `TunableBackbone`, and an affine map of its features that starts from ``matrix``."""

    def __init__(
        self, extractor: FeatureExtractor, matrix: np.ndarray, plan: Plan, request: TrainingRequest
    ) -> None:
        super().__init__()
        tuning = plan.fine_tuning
        assert tuning is not None
        self.symmetries, self.threads = tuning.symmetries, request.threads
        rate_factor = tuning.relative_rate / plan.recipe.learning_rate
        self.backbone = TunableBackbone(
            extractor, tuning.layer_fraction, rate_factor, request.hardware, request.threads
        )
        self.matrix = RelativeUpdate(matrix, rate_factor)

    def export_extractor(self) -> FeatureExtractor:
        return self.backbone.export_extractor()

    def apply_matrix(self, rows: Tensor) -> Tensor:
        matrix = self.matrix()
        return torch.addmm(matrix[-1], rows, matrix[:-1])

    def run_backbone(self, readers: list[Callable[[], np.ndarray]]) -> list[Tensor]:
        """Return each window's token and patches. A flipped window's are in the original order."""
        draws = torch.randint(len(self.symmetries), (len(readers),)).tolist()
        symmetries = [self.symmetries[draw] for draw in draws]
        windows = list(map_in_order(lambda read: read(), readers, self.threads))
        results = self.backbone(list(map(transform_image, windows, symmetries, strict=True)))
        stride = self.backbone.extractor.backbone.stride
        for index in np.flatnonzero(symmetries).tolist():
            grid_shape = np.floor_divide(windows[index].shape[:2], stride)
            sources = transform_image(
                np.arange(grid_shape.prod()).reshape(grid_shape), symmetries[index]
            )
            order = np.append(0, 1 + sources.ravel().argsort())
            results[index] = results[index][torch.from_numpy(order)]
        return results


class JointClassifier(JointNetwork):
    """The backbone and its linear probe, for the graphs of `select_indexed_graphs`."""

    def __init__(
        self,
        extractor: FeatureExtractor,
        probe_matrix: np.ndarray,
        read_image: Callable[[int], np.ndarray],
        plan: Plan,
        request: TrainingRequest,
    ) -> None:
        super().__init__(extractor, probe_matrix, plan, request)
        self.read_image = read_image

    def forward(self, batch: GraphBatch) -> Tensor:
        assert batch.embeddings is not None
        indices = batch.embeddings[:, 0].long().tolist()
        rows = torch.stack(self.run_backbone([partial(self.read_image, i) for i in indices]))
        return self.apply_matrix(torch.cat([rows[:, 0], rows[:, 1:].mean(1)], 1))


class JointSegmenter(JointNetwork):
    """The backbone, its projection and a graph network, for the graphs of `build_window_graphs`."""

    def __init__(
        self,
        extractor: FeatureExtractor,
        encoder: nn.Module,
        windows: list[BackboneWindow],
        plan: Plan,
        request: TrainingRequest,
    ) -> None:
        assert extractor.projection is not None
        super().__init__(extractor, extractor.projection, plan, request)
        self.encoder, self.windows = encoder, windows

    def forward(self, batch: GraphBatch) -> Tensor:
        return self.encoder(replace(batch, x=self.compute_features(batch.x)))

    def compute_features(self, x: Tensor) -> Tensor:
        """Replace the index columns of ``x`` with each region's mean projected patch."""
        base_features, indices = x.tensor_split([-INDEX_COLUMN_COUNT], 1)
        window_indices, node_indices = indices.long().numpy(force=True).T
        distinct_indices, positions = np.unique(window_indices, return_inverse=True)
        windows = [self.windows[index] for index in distinct_indices]
        results = self.run_backbone([window.read_pixels for window in windows])
        patches = self.apply_matrix(torch.cat([rows[1:] for rows in results]))

        first_rows = np.cumsum([0, *(window.pooling.shape[0] for window in windows)])
        matrix = sparse.block_diag([window.pooling for window in windows], "csr")
        matrix = matrix[first_rows[positions] + node_indices].tocoo()
        targets, sources = (array.astype(np.int32) for array in matrix.coords)
        pooling = SparseAggregation(targets, sources, matrix.data, matrix.shape)
        return torch.cat([base_features, pooling.apply(patches)], 1)

    def export_extractor(self) -> FeatureExtractor:
        return replace(super().export_extractor(), projection=self.matrix().numpy(force=True))
