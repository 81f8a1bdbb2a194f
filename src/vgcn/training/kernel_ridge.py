"""Fitting a `MultiHopKernelClassifier` by kernel ridge regression, in one linear solve."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from vgcn.augmentation.random_transforms import augment_batch
from vgcn.features.blocks import POSITION, FeatureLayout
from vgcn.graphs.graphset import GraphSet
from vgcn.nn.affinity import estimate_contrast
from vgcn.nn.batch import collate
from vgcn.nn.models.geo import compute_covariance, compute_whitening_matrix
from vgcn.nn.models.multi_hop import FEATURE_HOPS, MultiHopKernelClassifier
from vgcn.settings.models import SPECTRAL_MODEL
from vgcn.settings.plan import Plan


class SolverSettings(NamedTuple):
    max_landmarks: int
    max_copies: int  # Of each labelled node, including the unaugmented one.
    penalty: float
    balance: float  # A class's weight is its frequency to the power of minus this.


REGION_SETTINGS = SolverSettings(1024, 8, 0.1, 0.3)
# The pixels of one annotation are nearly copies of each other, so they need a larger penalty.
SPECTRAL_SETTINGS = SolverSettings(192, 1, 10.0, 0.8)
MAX_SAMPLED_ROWS = 1024  # For cross-validation and landmarks.
MAX_TRAINING_ROWS = 20_000  # Labelled regions times their augmented copies.
WHITENING_SAMPLE_SIZE = 20_000  # In regions.
MAX_PROPAGATED_FEATURES = 400  # Whitening takes cubic time in four times this count.
BANDWIDTH = 0.5  # The distance at which the kernel is 1/e, over the mean distance.
JITTER = 1e-8
GRAM_BLOCK_SIZE = 128  # In columns.
# Added to the correlations before whitening: of the colours, and of all base features.
COLOUR_RIDGE = 0.1
BASE_RIDGE = 1.0
SPECTRAL_RIDGE = 10.0  # This hardly more than standardises the bands.
MIN_CONTEXT_RIDGE = 0.05
FOLD_COUNT = 5
PRIOR_WEIGHT = 0.4  # The part of the subspace weights that does not depend on the folds.


class Subspace(NamedTuple):
    basis: Tensor  # Descriptor columns x width.
    ridge: float | None  # Of its whitening. None for a backbone, which is not whitened.


class OutOfFoldScores(NamedTuple):
    """Scores of N held-out nodes. N is 0 if nothing can be held out."""

    nodes: np.ndarray
    scores: np.ndarray  # Subspaces x N x classes.
    targets: np.ndarray  # N x classes.

    def fit_weights(self) -> np.ndarray:
        """Return the subspace weights, which sum to 1, by shrunk non-negative least squares."""
        weights = np.ones(len(self.scores))
        if len(self.nodes):
            weights = nnls(self.scores.reshape(len(weights), -1).T, self.targets.ravel())[0] + 1e-9
        return (1 - PRIOR_WEIGHT) * weights / weights.sum() + PRIOR_WEIGHT / len(weights)


def count_propagated_features(layout: FeatureLayout) -> int:
    """Return how many leading features are used. With many bands, texture is omitted."""
    if layout.base_feature_count <= MAX_PROPAGATED_FEATURES:
        return layout.base_feature_count
    return layout.get_columns(POSITION).stop


class KernelRidgeSolver:
    """Computes the descriptors of the labelled nodes of ``graphs``. `solve` finishes the network.

    Args:
        is_trial: Make no augmented copies, since only `score_out_of_fold` will be called.

    Attributes:
        architecture: The network's keyword arguments, which follow from the labels.
    """

    @torch.no_grad()
    def __init__(self, graphs: GraphSet, plan: Plan, seed: int, *, is_trial: bool = False) -> None:
        self._graphs, self._plan, self._rng = graphs, plan, np.random.default_rng(seed)
        fractions, layout = graphs.arrays.class_fractions, graphs.layout
        self._nodes = self._rng.permutation(np.flatnonzero(fractions.any(axis=1)))[
            :MAX_TRAINING_ROWS
        ]
        is_spectral, node_count = plan.model == SPECTRAL_MODEL, len(self._nodes)
        if is_spectral:
            subspaces = [Subspace(torch.eye(graphs.num_features, layout.channels), SPECTRAL_RIDGE)]
        else:
            basis = make_base_basis(layout, plan.uses_position)
            # With few labels, whitened averages would only identify the scribbles.
            context_width = (1 + len(FEATURE_HOPS)) * basis.shape[1]
            ridge = max((context_width / node_count) ** 2, MIN_CONTEXT_RIDGE)
            subspaces = list_subspaces(layout, graphs.num_features, basis, ridge)
        self._settings = settings = SPECTRAL_SETTINGS if is_spectral else REGION_SETTINGS
        copy_count = min(MAX_TRAINING_ROWS // node_count, settings.max_copies)
        self.architecture: dict = {
            "channel_count": layout.channels,
            "propagated_count": 0 if is_spectral else count_propagated_features(layout),
            "subspace_widths": [subspace.basis.shape[1] for subspace in subspaces],
            "landmark_count": min(node_count * copy_count, settings.max_landmarks),
        }
        self._network = network = MultiHopKernelClassifier(
            graphs.num_features, fractions.shape[1], **self.architecture
        )
        network.contrast.fill_(estimate_contrast(graphs))
        sample_size = min(len(fractions), WHITENING_SAMPLE_SIZE // copy_count)
        copy_count = 1 if is_trial else copy_count
        nodes = np.r_[self._nodes, self._rng.choice(len(fractions), sample_size, replace=False)]
        parts = self._compute_descriptors(nodes, copy_count).split([node_count, sample_size], 1)
        descriptors, sample = (part.flatten(0, 1) for part in parts)
        network.mean.copy_(sample.mean(0))
        network.projection.copy_(compute_projection(sample, subspaces))
        self._points = network.project_descriptors(descriptors)
        targets = fractions[self._nodes] / fractions[self._nodes].sum(axis=1, keepdims=True)
        self._targets = torch.from_numpy(targets).double().repeat(copy_count, 1)
        self._weights = compute_row_weights(targets, settings.balance).repeat(copy_count)

    def _compute_descriptors(self, nodes: np.ndarray, copy_count: int) -> Tensor:
        """Return copies x nodes x columns. Every copy but the first is augmented."""
        graphs, network, plan = self._graphs, self._network, self._plan
        descriptors = torch.empty(copy_count, len(nodes), len(network.mean))
        graph_indices = graphs.offsets[0].searchsorted(nodes, "right") - 1
        for index, copy in product(np.unique(graph_indices).tolist(), range(copy_count)):
            batch, is_member = collate(graphs, np.array([index])), graph_indices == index
            if copy:
                augment_batch(batch, graphs.settings, plan.recipe, plan.symmetries, self._rng)
            rows = network.compute_descriptors(batch.x, network.build_propagation(batch))
            descriptors[copy, is_member] = rows[nodes[is_member] - graphs.offsets[0, index]]
        return descriptors

    def _sample_rows(self, row_count: int) -> Tensor:
        """Return a sample of the first ``row_count`` rows, which favours rare classes."""
        keys = (
            torch.from_numpy(self._rng.exponential(size=row_count)) / self._weights[:row_count] ** 2
        )
        return keys.argsort()[:MAX_SAMPLED_ROWS]

    @torch.no_grad()
    def score_out_of_fold(self, node_folds: np.ndarray | None = None) -> OutOfFoldScores:
        """Score a sample of the labelled nodes, each by a fit to the other folds.

        Args:
            node_folds: The fold of each node of the graphs. The default is `assign_node_folds`.
        """
        rows = self._sample_rows(len(self._nodes))
        nodes = self._nodes[rows]
        folds = assign_node_folds(self._graphs, nodes) if node_folds is None else node_folds[nodes]
        subspaces = self._points[rows].split(self._network.subspace_widths, 1)
        penalties = self._settings.penalty / self._weights[rows]
        targets, is_scored = self._targets[rows], folds >= 0
        scores = score_folds(compute_subspace_kernels(subspaces), targets, penalties, folds)
        return OutOfFoldScores(
            nodes[is_scored], scores.numpy()[:, is_scored], targets.numpy()[is_scored]
        )

    @torch.no_grad()
    def solve(self) -> MultiHopKernelClassifier:
        network = self._network
        landmarks = self._sample_rows(len(self._points))[: len(network.landmarks)]
        if len(network.subspace_weights) > 1:
            network.subspace_weights.copy_(torch.from_numpy(self.score_out_of_fold().fit_weights()))
        penalty = len(self._points) / len(self._nodes) * self._settings.penalty
        solve_head(network, self._points, self._targets, self._weights, landmarks, penalty)
        return network.eval()


def make_base_basis(layout: FeatureLayout, uses_position: bool) -> Tensor:
    """Return a matrix that selects the propagated features, with or without the position."""
    basis = np.eye(count_propagated_features(layout), dtype=np.float32)
    return torch.from_numpy(
        basis if uses_position else np.delete(basis, layout.get_columns(POSITION), axis=1)
    )


def list_subspaces(
    layout: FeatureLayout, feature_count: int, base_basis: Tensor, context_ridge: float
) -> list[Subspace]:
    """Return the subspaces of colours, base features, context and, if there is one, a backbone."""
    base_count, width = layout.base_feature_count, len(base_basis)
    features, hops = torch.eye(feature_count + len(FEATURE_HOPS) * width).tensor_split(
        [feature_count], dim=1
    )
    base, *averages = (part @ base_basis for part in (features[:, :width], *hops.split(width, 1)))
    subspaces = [
        Subspace(features[:, : layout.channels], COLOUR_RIDGE),
        Subspace(base, BASE_RIDGE),
        Subspace(torch.cat([base, *averages], 1), context_ridge),
    ]
    backbone = [Subspace(features[:, base_count:], None)] if feature_count > base_count else []
    return [*subspaces, *backbone]


def compute_projection(sample: Tensor, subspaces: list[Subspace]) -> Tensor:
    """Return the network's ``projection`` for a ``sample`` of descriptors."""
    return torch.cat([basis @ _compute_scaling(sample @ basis, r) for basis, r in subspaces], 1)


def compute_row_weights(targets: np.ndarray, balance: float) -> Tensor:
    """Return weights with a mean of 1, from each class's frequency to the power of -``balance``."""
    weights = targets @ np.maximum(targets.mean(axis=0), 1e-4) ** -balance
    return torch.from_numpy(weights / weights.mean()).double()


def compute_subspace_kernels(subspaces: Sequence[Tensor]) -> Tensor:
    """Return the kernel between all pairs of N points in each of S ``subspaces``, as SxNxN."""
    return torch.stack([torch.cdist(points, points) for points in subspaces]).neg_().exp_()


def score_folds(kernel: Tensor, targets: Tensor, penalties: Tensor, folds: np.ndarray) -> Tensor:
    """Return each row's scores by a fit to the other folds. Fold -1 is never held out.

    The residuals of a fold follow from its block of the inverse, so one factorization serves all.
    ``kernel`` may have a leading batch axis, which the result then has too.
    """
    system = kernel + torch.diag(penalties.to(kernel.dtype))
    factor, status = torch.linalg.cholesky_ex(system)
    # Rounding can make the kernel of nearly equal points indefinite.
    inverse = torch.linalg.inv(system.double()) if status.any() else torch.cholesky_inverse(factor)
    coefficients = inverse @ targets.to(inverse.dtype)
    scores = targets.new_zeros(coefficients.shape)
    for fold in np.unique(folds[folds >= 0]):
        rows = torch.from_numpy(np.flatnonzero(folds == fold))
        block = inverse.index_select(-1, rows).index_select(-2, rows)
        residuals = torch.linalg.solve(block, coefficients.index_select(-2, rows))
        scores[..., rows, :] = targets[rows] - residuals
    return scores


@torch.no_grad()
def solve_head(
    network: MultiHopKernelClassifier,
    points: Tensor,
    targets: Tensor,
    weights: Tensor,
    landmarks: Tensor,
    penalty: float,
) -> None:
    """Set the network's landmarks to the rows ``landmarks`` of ``points``, and fit its head."""
    network.landmarks.copy_(points[landmarks])
    kernel = network.compute_kernel(points)
    if len(landmarks) == len(points):  # The normal equations then have the kernel as a factor.
        system = kernel[landmarks]
        system.diagonal().add_(penalty / weights[landmarks])
        right_side = targets[landmarks].float()
    else:
        scale = weights.sqrt()[:, None]
        scaled = kernel.double().mul_(scale)
        system = _compute_gram_matrix(scaled).add_(kernel[landmarks], alpha=penalty)
        system.diagonal().mul_(1 + JITTER)
        right_side = scaled.T @ (scale * targets)
    network.get_parameter("head.weight").copy_(torch.linalg.solve(system, right_side).T)


def _compute_gram_matrix(x: Tensor) -> Tensor:
    """Return ``x.T @ x`` from its upper blocks, since PyTorch has no symmetric product."""
    gram = x.new_empty(width := x.shape[1], width)
    for start in range(0, width, GRAM_BLOCK_SIZE):
        rows = slice(start, start + GRAM_BLOCK_SIZE)
        block = x[:, rows].T @ x[:, start:]
        gram[rows, start:], gram[start:, rows] = block, block.T
    return gram


def label_components(graphs: GraphSet) -> np.ndarray:
    """Return a number for each node that the connected labelled nodes of its class share."""
    arrays, fractions = graphs.arrays, graphs.arrays.class_fractions
    classes = np.where(fractions.any(axis=1), fractions.argmax(axis=1), -1)
    pairs = arrays.pairs + graphs.offsets[0, :-1].repeat(arrays.sizes[:, 1])[:, None]
    a, b = pairs[(classes[pairs[:, 0]] == classes[pairs[:, 1]]) & (classes[pairs[:, 0]] >= 0)].T
    links = coo_array((np.ones(len(a), bool), (a, b)), (len(classes),) * 2)
    return connected_components(links, directed=False)[1]


def assign_node_folds(graphs: GraphSet, nodes: np.ndarray) -> np.ndarray:
    """Return the fold of each of the labelled ``nodes``, or -1. A component shares one fold."""
    y = graphs.arrays.class_fractions[nodes].argmax(axis=1)
    return assign_folds(label_components(graphs)[nodes], y, graphs.arrays.pos[nodes])


def assign_folds(components: np.ndarray, y: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return a fold for each row, or -1. The components of each class are dealt out in turn."""
    folds = np.full(len(y), -1)
    for label in np.unique(y).tolist():
        indices = np.unique(components[y == label], return_inverse=True)[1]
        if not indices.any():  # A single component is cut in two along its longer axis.
            pos = positions[y == label]
            coordinates = pos[:, np.ptp(pos, axis=0).argmax()]
            indices = coordinates > np.median(coordinates)
        folds[y == label] = (indices + label) % FOLD_COUNT if indices.any() else -1
    return folds


def _compute_scaling(x: Tensor, ridge: float | None) -> Tensor:
    """Return a matrix after which two random rows of ``x`` lie about ``1 / BANDWIDTH`` apart.

    Without ``ridge`` it does not whiten, but restores the variances that the projection flattened.
    """
    covariance = compute_covariance(x)
    matrix = compute_whitening_matrix(x, ridge).T if ridge else covariance.diagonal().sqrt().diag()
    spread = (2 * (covariance @ matrix * matrix).sum().clamp(min=0)).sqrt()
    return (matrix / (BANDWIDTH * spread.clamp(min=1e-9))).float()
