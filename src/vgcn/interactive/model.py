"""The kernel classifier of one state of the strokes, and its probabilities for any tile."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vgcn.features.blocks import FeatureLayout
from vgcn.graphs.crops import is_inside
from vgcn.interactive.kernel_cache import KernelCache, KernelExpansion, hash_rows
from vgcn.interactive.labels import TileLabels
from vgcn.interactive.strokes import StrokeClass
from vgcn.interactive.tiles import NodeTable, Tile, TileKey, compute_context_margins
from vgcn.nn.kernels.sparse import SparseAggregation
from vgcn.nn.models.multi_hop import LOGIT_SCALE, SCORE_HOPS, MultiHopKernelClassifier
from vgcn.tiling import Box
from vgcn.training.kernel_ridge import (
    assign_folds,
    compute_projection,
    compute_row_weights,
    compute_subspace_kernels,
    count_propagated_features,
    list_subspaces,
    make_base_basis,
    score_folds,
    solve_head,
)

MAX_LANDMARKS = 512
MAX_TRAINING_ROWS = 2048
MAX_SCORED_ROWS = 512
MAX_SELECTION_ROWS = 128
MAX_METRIC_TILES = 8  # The labelled tiles whose samples determine the whitening.
PENALTY = 0.2
BALANCE = 0.3
CONTEXT_RIDGE = 0.5
BACKBONE_DISTANCE_FACTOR = 0.6
SUBSPACE_WEIGHTS = (1.0, 1.0, 1.0, 2.0)  # Colours, base features, context and backbone.
MIN_ERROR_RATIO = 0.85  # The backbone is dropped if that multiplies the held-out error by less.
# A model that is being corrected keeps its scores on this many unlabelled regions, with a weight.
ANCHOR_COUNT = 192
ANCHOR_WEIGHT = 0.03


class Metric(NamedTuple):
    mean: Tensor
    projection: Tensor
    subspace_widths: list[int]


class TrainingRows(NamedTuple):
    """Labelled regions in the order of their priority, so that any prefix is a fair sample."""

    nodes: NodeTable
    y: np.ndarray
    stroke_ids: np.ndarray
    coverage: np.ndarray


@dataclass
class _TileScores:
    logits: np.ndarray  # Before propagation.
    is_scored: np.ndarray
    probabilities: np.ndarray | None = None


class StrokeModel:
    """Fits a `MultiHopKernelClassifier` to ``labels``, or to their residuals from a prior.

    Attributes:
        network: None if no region is labelled.
    """

    @torch.no_grad()
    def __init__(
        self,
        tile_labels: dict[TileKey, TileLabels],
        classes: list[StrokeClass],
        layout: FeatureLayout,
        contrast: float,
        uses_backbone: bool,
        kernel_cache: KernelCache,
    ) -> None:
        self.uses_backbone, self._layout, self._kernel_cache = uses_backbone, layout, kernel_cache
        self._class_indices = {item: index for index, item in enumerate(classes)}
        self._scores: WeakKeyDictionary[Tile, _TileScores] = WeakKeyDictionary()
        self.network: MultiHopKernelClassifier | None = None
        if not (keys := [key for key, item in tile_labels.items() if len(item.ranks)]):
            return
        self.rows = rows = self._select_rows([tile_labels[key] for key in keys])
        # In the order of their hashes, a new tile rarely changes the metric and voids the cache.
        samples = tuple(tile_labels[k].sample for k in sorted(keys, key=hash)[:MAX_METRIC_TILES])
        self.sample = NodeTable.concatenate([tile.nodes for tile in samples], uses_backbone)
        metric = _fit_metric(samples, layout, uses_backbone)
        nodes, one_hot = rows.nodes, np.eye(len(classes))[rows.y]
        self._targets = targets = torch.from_numpy(one_hot) - self._get_prior(nodes) / LOGIT_SCALE
        weights = compute_row_weights(one_hot, BALANCE) * torch.from_numpy(rows.coverage)
        self._weights = weights = weights / weights.mean()
        landmarks = torch.arange(min(len(one_hot), MAX_LANDMARKS))
        if nodes.prior.shape[1]:
            indices = self._select_anchors(metric)
            nodes = NodeTable.concatenate([nodes, self.sample.take_rows(indices)], uses_backbone)
            targets = functional.pad(targets, (0, 0, 0, len(indices)))
            weights = functional.pad(weights, (0, len(indices)), value=ANCHOR_WEIGHT)
            landmarks = torch.cat([landmarks, torch.arange(len(one_hot), len(targets))])
        self.architecture: dict = {
            "channel_count": layout.channels,
            "propagated_count": count_propagated_features(layout),
            "subspace_widths": metric.subspace_widths,
            "landmark_count": len(landmarks),
        }
        self.feature_count = layout.base_feature_count + uses_backbone * nodes.backbone.shape[1]
        with torch.random.fork_rng(devices=[]):
            network = MultiHopKernelClassifier(
                self.feature_count, len(classes), **self.architecture
            )
        network.contrast.fill_(contrast)
        network.mean.copy_(metric.mean)
        network.projection.copy_(metric.projection)
        descriptors = self.join_descriptors(nodes)
        self._points = network.project_descriptors(descriptors)
        network.subspace_weights.copy_(self._select_subspace_weights(metric))
        solve_head(network, self._points, targets, weights, landmarks, PENALTY)
        self.network = network.eval()
        self._expansion = KernelExpansion(
            metric.projection,
            hash_rows(descriptors[landmarks].numpy()),
            network.landmarks.numpy(),
            np.cumsum([0, *metric.subspace_widths]),
            network.subspace_weights.numpy(),
            LOGIT_SCALE * network.get_parameter("head.weight").detach().numpy().T,
        )

    def join_descriptors(self, nodes: NodeTable) -> Tensor:
        return nodes.join_descriptors(self._layout.base_feature_count, self.uses_backbone)

    def _get_prior(self, nodes: NodeTable) -> Tensor:
        return functional.pad(nodes.prior, (0, len(self._class_indices) - nodes.prior.shape[1]))

    def _get_stroke_classes(self, labels: TileLabels) -> np.ndarray:
        return np.array([self._class_indices[s.stroke_class] for s in labels.strokes])  # type: ignore[index]

    def _select_rows(self, labels: list[TileLabels]) -> TrainingRows:
        """Take a row of each stroke in turn, and more of a class that has few strokes."""
        parts = []
        stroke_numbers: dict[str, int] = {}
        for item in labels:
            _, indices, coverage = (column[item.training_rows] for column in item.coverage)
            numbers = [stroke_numbers.setdefault(s.id, len(stroke_numbers)) for s in item.strokes]
            y = self._get_stroke_classes(item)[indices]
            parts.append((y, np.take(numbers, indices), coverage, item.ranks))
        y, stroke_ids, coverage, ranks = map(np.concatenate, zip(*parts, strict=True))
        nodes = NodeTable.concatenate([item.nodes for item in labels], self.uses_backbone)
        # A row's key does not depend on the other rows, so an edit replaces few landmarks.
        keys = ranks + hash_rows(nodes.pos.numpy()) / 2.0**64
        order = np.argsort(keys * np.sqrt(np.bincount(y, ranks == 0))[y])[:MAX_TRAINING_ROWS]
        return TrainingRows(nodes.take_rows(order), y[order], stroke_ids[order], coverage[order])

    def _select_anchors(self, metric: Metric) -> np.ndarray:
        """Return the half of some rows of the sample that is least like any labelled region."""
        indices = np.random.default_rng(0).permutation(len(self.sample.pos))[: 2 * ANCHOR_COUNT]
        candidates, labelled = (
            self.join_descriptors(nodes) @ metric.projection
            for nodes in (self.sample.take_rows(indices), self.rows.nodes)
        )
        order = torch.cdist(candidates, labelled).amin(1).argsort().numpy()
        return indices[order[len(order) // 2 :]]

    def _select_subspace_weights(self, metric: Metric) -> Tensor:
        """Return fixed weights, with 0 for a backbone that clearly harms held-out strokes.

        Corrections are a biased sample, so weights that are fitted to them give worse maps.
        """
        weights = torch.tensor(SUBSPACE_WEIGHTS[: len(metric.subspace_widths)])
        if not self.uses_backbone:
            return weights / weights.sum()
        candidates = torch.stack([weights, functional.pad(weights[:-1], (0, 1))])
        candidates /= candidates.sum(1, keepdim=True)
        count = min(len(self.rows.y), MAX_SELECTION_ROWS)
        # Without positions, a class's only stroke is not cut in two, which would favour context.
        folds = assign_folds(
            self.rows.stroke_ids[:count], self.rows.y[:count], np.zeros((count, 2))
        )
        kernels = compute_subspace_kernels(self._points[:count].split(metric.subspace_widths, 1))
        targets, row_weights = self._targets[:count], self._weights[:count]
        kernels = torch.tensordot(candidates, kernels, 1)
        errors = score_folds(kernels, targets, PENALTY / row_weights, folds) - targets
        with_backbone, without = errors.square().sum(2) @ (row_weights * torch.tensor(folds >= 0))
        return candidates[int(without < MIN_ERROR_RATIO * with_backbone)]

    @cached_property
    @torch.no_grad()
    def held_out_score(self) -> float | None:
        """The mean IoU over the labelled regions, each predicted without the fold of its stroke."""
        if not self.network:
            return None
        nodes, y, stroke_ids, coverage = self.rows
        count = min(len(y), MAX_SCORED_ROWS)
        y, coverage = y[:count], coverage[:count]
        folds = assign_folds(stroke_ids[:count], y, nodes.pos[:count].numpy())
        if len(np.unique(y[is_scored := folds >= 0])) < 2:
            return None
        kernel = self.network.compute_kernel(self._points[:count])[:, :count]
        scores = score_folds(kernel, self._targets[:count], PENALTY / self._weights[:count], folds)
        predicted = (LOGIT_SCALE * scores + self._get_prior(nodes)[:count]).argmax(1).numpy()
        correct, actual, assigned = (
            np.bincount(values, coverage * is_scored * mask, len(self._class_indices))
            for values, mask in ((y, predicted == y), (y, True), (predicted, True))
        )
        return float(np.mean(correct[actual > 0] / (actual + assigned - correct)[actual > 0]))

    @torch.no_grad()
    def predict_tile(
        self, tile: Tile, box: Box, labels: TileLabels | None, regions: np.ndarray
    ) -> np.ndarray:
        """Return probabilities for the nodes of ``tile`` that hold for those in ``box``.

        Only the nodes that matter are compared with the landmarks. For a sample, those are
        ``regions``. Nodes that ``labels`` covers are clamped while the scores propagate.
        """
        nodes = tile.nodes
        if not (scores := self._scores.get(tile)):
            logits = np.zeros((len(nodes.pos), len(self._class_indices)), np.float32)
            scores = self._scores[tile] = _TileScores(logits, np.zeros(len(logits), bool))
        if tile.propagation:
            context = box.expand(compute_context_margins(tile.region_side)[1])
            rows = np.flatnonzero(is_inside(nodes.pos.numpy(), context) & ~scores.is_scored)
        else:
            rows = np.unique(regions[(regions >= 0) & ~scores.is_scored[regions]])
        if len(rows) and self.network:
            scores.logits[rows] = self._compute_logits(self.network, tile, rows)
            scores.is_scored[rows], scores.probabilities = True, None
        if scores.probabilities is None:
            scores.probabilities = self._compute_probabilities(tile, scores.logits, labels)
        return scores.probabilities

    def _compute_logits(
        self, network: MultiHopKernelClassifier, tile: Tile, rows: np.ndarray
    ) -> np.ndarray:
        def project_rows(indices: np.ndarray) -> Tensor:
            return network.project_descriptors(self.join_descriptors(tile.nodes.take_rows(indices)))

        if tile.propagation:  # Samples would evict the tiles of the view.
            logits = self._kernel_cache.compute_logits(tile, rows, self._expansion, project_rows)
            if logits is not None:
                return logits
        descriptors = self.join_descriptors(tile.nodes.take_rows(rows))
        return network.classify_descriptors(descriptors).numpy()

    def _compute_probabilities(
        self, tile: Tile, logits: np.ndarray, labels: TileLabels | None
    ) -> np.ndarray:
        if tile.propagation:
            logits = propagate_logits(tile.propagation, logits, *self._get_clamping(tile, labels))
        if tile.nodes.prior.shape[1]:
            logits = logits + self._get_prior(tile.nodes).numpy()
        # PyTorch's softmax is several times as slow along a short last axis.
        return torch.from_numpy(logits).T.softmax(0).T.contiguous().numpy()

    def _get_clamping(
        self, tile: Tile, labels: TileLabels | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the labelled nodes, how strongly each is clamped, and to which logits."""
        nodes, classes, coverage = np.empty((3, 0), np.int64)
        if labels:
            nodes, stroke_indices, coverage = labels.coverage
            classes = self._get_stroke_classes(labels)[stroke_indices]
        nodes, rows = np.unique(nodes, return_inverse=True)
        sums = np.zeros((len(nodes), len(self._class_indices)), np.float32)
        np.add.at(sums, (rows, classes), coverage)
        totals, prior = sums.sum(axis=1, keepdims=True), tile.nodes.prior.numpy()[nodes]
        targets = LOGIT_SCALE * sums / totals
        targets[:, : prior.shape[1]] -= prior
        return nodes, np.minimum(totals, 1), targets


def propagate_logits(
    propagation: SparseAggregation,
    logits: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
) -> np.ndarray:
    """Apply `SCORE_HOPS` steps, and move ``nodes`` towards ``targets`` before and after each."""
    logits = logits.copy()
    for hop in range(SCORE_HOPS + 1):
        if hop:
            logits = propagation.csr.multiply_dense(torch.from_numpy(logits)).numpy()
        logits[nodes] = (1 - weights) * logits.take(nodes, axis=0) + weights * targets
    return logits


@lru_cache(maxsize=4)
def _fit_metric(samples: tuple[Tile, ...], layout: FeatureLayout, uses_backbone: bool) -> Metric:
    nodes = NodeTable.concatenate([tile.nodes for tile in samples], uses_backbone)
    descriptors = nodes.join_descriptors(layout.base_feature_count, uses_backbone)
    # Features that no flip or quarter turn changes need no augmented copies of the landmarks.
    sources, signs, _ = layout.dihedral_transforms
    averaging = (signs[..., None] * np.eye(layout.base_feature_count)[sources]).mean(axis=0)
    selection = make_base_basis(layout, uses_position=False).numpy()
    columns = averaging[: len(selection), : len(selection)] @ selection
    basis = np.unique(columns[:, columns.any(axis=0)], axis=1)
    feature_count = layout.base_feature_count + nodes.backbone.shape[1]
    subspaces = list_subspaces(layout, feature_count, torch.tensor(basis).float(), CONTEXT_RIDGE)
    widths = [subspace.basis.shape[1] for subspace in subspaces]
    projection = compute_projection(descriptors, subspaces)
    if uses_backbone:
        projection[:, -widths[-1] :] *= BACKBONE_DISTANCE_FACTOR
    return Metric(descriptors.mean(0), projection, widths)
