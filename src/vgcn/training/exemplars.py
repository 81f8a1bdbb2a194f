"""Exemplars: directions in a backbone's features that only one class's images contain.

This is the search for discriminative patches of Singh, Gupta and Efros (2012). It finds a rare
cause in a second, where gradient descent overfits the images.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vgcn.datasets.samples import TRAIN
from vgcn.graphs.graphset import GraphSet

CANDIDATE_COUNT = 2048  # Per class, for two classes.
MAX_EXEMPLARS = 4  # Per class.
REFINEMENT_ROUNDS = 3
MAX_SEARCHED_REGIONS = 2**19
MAX_SEARCHED_IMAGES = 256
MIN_STANDARD_ERRORS = 4.2  # One of the candidates reaches this by chance 3% of the time.
THRESHOLD_QUANTILE = 0.95  # The fraction of all regions that do not match an exemplar.
NEGATIVE_WEIGHT = 0.5  # Of the best matches in the other classes.


@torch.no_grad()
def find_exemplars(graphs: GraphSet, seed: int) -> dict[int, tuple[Tensor, Tensor]]:
    """Return, by class, the exemplars as unit rows of backbone columns, and their thresholds."""
    rng = np.random.default_rng(seed)
    y = graphs.class_indices()[1]
    base_count = graphs.layout.base_feature_count
    indices = rng.permutation(np.flatnonzero(graphs.in_split(TRAIN)))[:MAX_SEARCHED_IMAGES]
    bags = []
    for index in indices:
        start, stop = graphs.offsets[0, index : index + 2]
        step = (stop - start - 1) // (MAX_SEARCHED_REGIONS // len(indices)) + 1
        bags.append(normalize(torch.tensor(graphs.arrays.x[start:stop:step, base_count:])))
    labels, exemplars = np.unique(y[indices]).tolist(), {}
    sample = torch.tensor(graphs.arrays.x[graphs.sample_nodes(indices, seed), base_count:])
    for label in labels:
        count = 2 * CANDIDATE_COUNT // max(len(labels), 2) + 1
        if len(rows := _search_class(bags, y[indices] == label, count, rng)):
            exemplars[label] = rows, (sample @ rows.T).quantile(THRESHOLD_QUANTILE, dim=0)
    return exemplars


def _search_class(
    bags: list[Tensor], is_member: np.ndarray, count: int, rng: np.random.Generator
) -> Tensor:
    """Test ``count`` regions of the member ``bags``, and refine those that tell the class."""
    origins, mask = rng.choice(np.flatnonzero(is_member), count), torch.from_numpy(is_member)
    candidates = torch.stack([bags[origin][rng.integers(len(bags[origin]))] for origin in origins])
    matches = torch.stack([(bag @ candidates.T).amax(0) for bag in bags])
    matches[origins, np.arange(count)] = matches.median(0).values  # Ignore a match with itself.
    effects = (matches[mask].mean(0) - matches[~mask].mean(0)) / matches.std(0)
    scores, order = (
        effects.nan_to_num(0, 0, 0).mul(np.sqrt(is_member.var() * len(is_member))).sort()
    )
    exemplars = candidates[order[scores > MIN_STANDARD_ERRORS][-MAX_EXEMPLARS:]]
    for _ in range(REFINEMENT_ROUNDS):
        nearest = torch.stack([bag[(bag @ exemplars.T).argmax(0)] for bag in bags])
        exemplars = normalize(nearest[mask].mean(0) - NEGATIVE_WEIGHT * nearest[~mask].mean(0))
    return exemplars
