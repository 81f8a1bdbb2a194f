"""Detection of images in which only some of the objects are drawn.

This is positive-unlabelled learning. A classifier tells drawn regions from all others. Among the
held-out regions that it ranks highest, the fraction that is drawn estimates the fraction of all
objects that is drawn (Garg et al., 2021).
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn.ensemble import HistGradientBoostingClassifier

from vgcn.datasets.samples import TRAIN
from vgcn.features.blocks import POSITION
from vgcn.graphs.graphset import GraphSet

MAX_SAMPLE_NODE_COUNT = 2**18
MAX_CLASS_SAMPLE_SIZE = 10_000  # Regions of drawn objects, and as many others.
MIN_DRAWN_NODE_COUNT = 10  # In each fold.
FOLD_BLOCK_SIDE = 16  # In regions. The two folds are the colours of a checkerboard.
TOP_FRACTION = 0.5  # The estimate uses this many of the highest ranks for each drawn region.
MIN_RELATIVE_PROBABILITY = 0.15  # Of an undrawn object's region, over the drawn fraction.


class UndrawnObjectDetector(NamedTuple):
    drawn_fraction: float
    classifiers: list[HistGradientBoostingClassifier]

    @classmethod
    def fit(cls, graphs: GraphSet, seed: int) -> UndrawnObjectDetector:
        """Fit to the training split of ``graphs``, whose class 0 is the background."""
        rng, indices = np.random.default_rng(seed), np.flatnonzero(graphs.in_split(TRAIN))
        step = graphs.arrays.sizes[indices, 0].sum() // MAX_SAMPLE_NODE_COUNT + 1
        sample = graphs[indices[::step]]
        x = np.concatenate([_describe_nodes(sample, index)[0] for index in range(len(sample))])
        fractions = sample.arrays.class_fractions
        y = fractions[:, 1:].sum(axis=1) > 0.5
        blocks = sample.arrays.pos // (FOLD_BLOCK_SIDE * (graphs.settings.region_size or 1))
        folds = np.where(y | _is_background(fractions), blocks.sum(axis=1) % 2, -1)
        groups = [
            [np.flatnonzero((folds == fold) & (y == label)) for label in (False, True)]
            for fold in range(2)
        ]
        if min(len(group) for fold in groups for group in fold) < MIN_DRAWN_NODE_COUNT:
            return cls(1.0, [])
        classifiers, top_labels = [], []
        for fitted, held_out in (groups, groups[::-1]):
            rows = np.concatenate([rng.permutation(g)[:MAX_CLASS_SAMPLE_SIZE] for g in fitted])
            labels = y[rows].astype(int)
            weights = np.divide([*map(len, fitted)], np.bincount(labels))[labels]
            classifier = HistGradientBoostingClassifier(
                max_iter=40, max_depth=4, l2_regularization=5, early_stopping=False
            )
            classifiers.append(classifier.fit(x[rows], labels, weights))
            rows = rng.permutation(np.concatenate(held_out))
            ranks = np.argsort(-classifier.decision_function(x[rows]), kind="stable")
            top_labels.append(y[rows[ranks[: int(TOP_FRACTION * len(held_out[1]))]]])
        return cls(float(np.concatenate(top_labels).mean()), classifiers)

    def detect_nodes(self, graphs: GraphSet, index: int) -> np.ndarray:
        """Return which background nodes of a graph look like an object, or touch such a node."""
        x, neighbour_means = _describe_nodes(graphs, index)
        probabilities = sum(each.predict_proba(x)[:, 1] for each in self.classifiers) / 2
        rows = slice(*graphs.offsets[0, index : index + 2])
        is_background = _is_background(graphs.arrays.class_fractions[rows])
        is_similar = probabilities > MIN_RELATIVE_PROBABILITY * self.drawn_fraction
        return is_background & (neighbour_means @ (is_similar & is_background) > 0)


def _is_background(class_fractions: np.ndarray) -> np.ndarray:
    return (class_fractions[:, 0] > 0) & ~class_fractions[:, 1:].any(axis=1)


def _describe_nodes(graphs: GraphSet, index: int) -> tuple[np.ndarray, csr_array]:
    """Return a graph's features beside their neighbourhood means, and the matrix of those means."""
    nodes, pairs = (slice(*offsets) for offsets in graphs.offsets[:2, index : index + 2])
    x = np.delete(graphs.arrays.x[nodes], graphs.layout.get_columns(POSITION), axis=1)
    edges, loops = graphs.arrays.pairs[pairs].T, np.arange(len(x))
    rows, columns = np.hstack([edges, edges[::-1], [loops, loops]])
    means = csr_array(((1 / np.bincount(rows))[rows].astype(np.float32), (rows, columns)))
    return np.hstack([x, means @ x]), means
