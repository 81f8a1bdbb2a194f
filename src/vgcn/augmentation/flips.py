"""Automatic selection of the flips and 90-degree rotations that preserve a data set's labels.

A flip preserves labels if a classifier fitted to unflipped images still classifies the flipped
ones. The classifier is a ridge regression on the untrained network's embeddings, evaluated by
leave-one-out. Its score drops on mirrored digits and letters and on upside-down photos, but not on
tissue or on mirrored photos.
"""

from collections.abc import Callable

import numpy as np
import torch

from vgcn.augmentation.symmetry import apply_dihedral_transform, list_symmetries
from vgcn.features.blocks import MIRROR_X, MIRROR_Y, SWAP_AXES
from vgcn.graphs.graphset import GraphSet
from vgcn.nn.batch import collate
from vgcn.nn.hardware import Hardware
from vgcn.nn.inference import split_into_batches
from vgcn.nn.models.network import Network

SAMPLE_SIZE = 1200  # Images.
MIN_SAMPLES_PER_CLASS = 10
RIDGE_PENALTY = 30.0
# The fraction of the score that a label-preserving flip may lose, overall and for any one class.
MAX_SCORE_DROP = 0.18
MAX_CLASS_SCORE_DROP = 0.6


def choose_symmetries(
    network: Network,
    graphs: GraphSet,
    y: np.ndarray,
    train_indices: np.ndarray,
    hardware: Hardware,
) -> list[int]:
    """Return the dihedral symmetries to augment with, starting with the identity."""
    shuffled = np.random.default_rng(0).permutation(train_indices)
    classes = np.unique(y[train_indices])
    samples_per_class = max(MIN_SAMPLES_PER_CLASS, SAMPLE_SIZE // len(classes))
    sample = np.concatenate(
        [shuffled[y[shuffled] == label][:samples_per_class] for label in classes]
    )

    def compute_embeddings(symmetry: int) -> np.ndarray:
        batch_embeddings = []
        for indices in split_into_batches(graphs, sample, hardware):
            batch = collate(graphs, indices)
            apply_dihedral_transform(batch, graphs.layout, np.full(len(indices), symmetry))
            batch_embeddings.append(network.embed(batch.to(*hardware)))
        return torch.cat(batch_embeddings).cpu().double().numpy()

    network.eval()
    with torch.inference_mode():
        is_label_preserving = _fit_invariance_test(compute_embeddings(0), y[sample])
        allowed_bits = sum(
            mirror
            for mirror in (MIRROR_X, MIRROR_Y)
            if is_label_preserving(compute_embeddings(mirror))
        )
        if allowed_bits == MIRROR_X | MIRROR_Y and is_label_preserving(
            compute_embeddings(SWAP_AXES)
        ):
            allowed_bits |= SWAP_AXES
    return list_symmetries(allowed_bits)


def _fit_invariance_test(embeddings: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], bool]:
    """Fit a ridge classifier, and return a predicate on the embeddings of the flipped images."""
    mean, scale = embeddings.mean(0), embeddings.std(0) + 1e-3 * embeddings.std() + 1e-12
    features, class_counts = (embeddings - mean) / scale, np.bincount(y)
    targets = np.eye(len(class_counts))[y] - class_counts / len(y)
    pseudoinverse = np.linalg.solve(
        features.T @ features + RIDGE_PENALTY * np.eye(features.shape[1]), features.T
    )
    weights = (pseudoinverse @ targets)[:, y].T  # Row i holds the weights of class y[i].
    residuals = targets[np.arange(len(y)), y] - (features * weights).sum(1)
    # The Sherman-Morrison formula gives each image its leave-one-out weights.
    weights -= pseudoinverse.T * (residuals / (1 - (features * pseudoinverse.T).sum(1)))[:, None]
    score = max((features * weights).sum(1).mean(), 0.05)  # 0 is chance; about 1 is perfect.

    def is_label_preserving(flipped_embeddings: np.ndarray) -> bool:
        score_drops = ((embeddings - flipped_embeddings) / scale * weights).sum(1) / score
        class_drops = np.bincount(y, score_drops) / class_counts
        is_significant = class_drops > 3 * score_drops.std() / np.sqrt(class_counts)
        return (
            score_drops.mean() < MAX_SCORE_DROP
            and not (is_significant & (class_drops > MAX_CLASS_SCORE_DROP)).any()
        )

    return is_label_preserving
