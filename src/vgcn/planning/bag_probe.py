"""A linear multiple-instance model, which predicts in seconds whether a network would succeed.

Each class has a few directions in feature space. An image's feature for a direction is the soft
maximum of its regions' projections, so a few regions can decide it.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vgcn.graphs.graphset import GraphSet
from vgcn.nn.affinity import build_affinity_matrix, estimate_contrast
from vgcn.nn.batch import collate
from vgcn.nn.models.geo import compute_whitening_matrix

MAX_FEATURE_VALUES = 2**26  # Of all bags together. Larger sets are subsampled.
WHITENING_STEP = 10  # One in this many regions is sampled for the whitening.
WHITENING_RIDGE = 0.001
DIRECTIONS_PER_CLASS = 4
SHARPNESS = 2.0  # The inverse temperature of the soft maximum, for projections of unit variance.
STEP_COUNT = 12
INITIAL_NORM = 0.1  # Of a direction. It is small, so that the first step follows the class means.
STEP_NORM = 0.5


def pool_regions(graphs: GraphSet, y: np.ndarray, training_masks: np.ndarray) -> np.ndarray:
    """Return folds x graphs x features. Each fold learns from one row of ``training_masks``.

    The features are of the backbone columns if there are any, and else of the base features.
    """
    layout = graphs.layout
    bags = _compute_bags(graphs)
    sample = torch.cat([bag[::WHITENING_STEP] for bag in bags])
    is_backbone = graphs.num_features > layout.base_feature_count
    matrix = torch.eye(sample.shape[1])
    if not is_backbone:
        matrix = compute_whitening_matrix(sample, WHITENING_RIDGE).float()
    mean, norm, colours = sample.mean(0), matrix.any(dim=0).sum().sqrt(), []
    for bag in bags:
        whitened = (bag - mean) @ matrix.T
        colours.append(whitened[:, : layout.channels].clone())
        # Rare textures would dominate the soft maximum, so only the colours keep their norms.
        bag.copy_(norm * normalize(whitened))
    views = [bags] if is_backbone else [bags, colours]
    return np.concatenate([_pool_bags(view, y, training_masks) for view in views], axis=2)


def _compute_bags(graphs: GraphSet) -> list[Tensor]:
    """Return each graph's backbone columns, or else the neighbourhood means of its features."""
    layout, contrast, bags = graphs.layout, estimate_contrast(graphs), []
    backbone_width = graphs.num_features - layout.base_feature_count
    value_count = len(graphs.arrays.x) * (backbone_width or graphs.num_features)
    rows = slice(None, None, value_count // MAX_FEATURE_VALUES + 1)
    for index in np.arange(len(graphs))[:, None]:
        batch = collate(graphs, index)
        if backbone_width:
            x = batch.x[:, -backbone_width:]
        else:
            x = build_affinity_matrix(batch, layout.channels, contrast).apply(batch.x)
            x[:, layout.directional_columns] = 0  # Whitening then ignores them.
        bags.append(x[rows].clone())
    return bags


def _pool_bags(bags: list[Tensor], y: np.ndarray, training_masks: np.ndarray) -> np.ndarray:
    """Fit directions to each row of ``training_masks``. Return folds x bags x soft maxima.

    Gradient ascent maximises the mean soft maximum of a class's bags minus that of the others.
    """
    is_member = np.arange(y.max() + 1).repeat(DIRECTIONS_PER_CLASS)[:, None] == y
    positive, negative = (
        mask / np.maximum(mask.sum(axis=2, keepdims=True), 1)
        for mask in (training_masks[:, None] & is_member, training_masks[:, None] & ~is_member)
    )
    weights = torch.from_numpy(positive - negative).flatten(0, 1).float()
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(len(weights), bags[0].shape[1], generator=generator)
    directions = INITIAL_NORM * normalize(directions)
    for _ in range(STEP_COUNT):
        gradient = torch.zeros_like(directions)
        for bag, bag_weights in zip(bags, weights.T, strict=True):
            attention = (SHARPNESS * directions @ bag.T).softmax(1)
            gradient.addcmul_(attention @ bag, bag_weights[:, None])
        directions = normalize(directions + STEP_NORM * normalize(gradient))
    pooled = [(SHARPNESS * directions @ bag.T).logsumexp(1) - np.log(len(bag)) for bag in bags]
    return torch.stack(pooled).unflatten(1, (len(training_masks), -1)).transpose(0, 1).numpy()
