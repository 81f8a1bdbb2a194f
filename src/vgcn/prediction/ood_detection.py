"""Detect out-of-distribution (OOD) images, which the outputs call unfamiliar.

The descriptor of an image is the mean and log standard deviation of its region features. Its score
is the Mahalanobis distance from the descriptors of the training images. The network's embedding
is a far worse descriptor, since it learns to discard whatever does not separate the classes.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from vgcn._jit import kernel
from vgcn._threads import limit_blas_threads
from vgcn.features.blocks import POSITION, SHAPE
from vgcn.graphs.arrays import GRAPH_CHUNK_SIZE
from vgcn.graphs.embeddings import MAX_GREY_CHROMA, ImageEmbeddings
from vgcn.graphs.graphset import GraphSet
from vgcn.prediction.blas import multiply_matrices
from vgcn.storage import mapped

# Holding out a group can remove an entire class, which would inflate the threshold until nothing
# is OOD. So grouped folds raise the threshold by at most this factor.
MAX_GROUP_THRESHOLD_FACTOR = 1.25
MIN_GREY_FRACTION = 0.05  # With a smaller fraction of grey training images, grey images are OOD.
FOLD_COUNT = 5
MAX_FIT_IMAGES = 10_000
MAX_FEATURE_COLUMNS = 96
MAX_EMBEDDING_COLUMNS = 384
MIN_SCALE = 1e-3  # With the ridge, it bounds the weight of a column that is constant in training.
FEATURE_STD_EPSILON = 1e-4
CHROMA_STD_EPSILON = 1e-3
REGION_THRESHOLD_QUANTILE = 0.9  # Of the training regions' distances.
BLOCK_SIDE = 12  # In regions.
VOTER_STEP = 7  # Every 7th region votes.
OOD_PREDICTION_WEIGHT = 0.25  # OOD probabilities are mixed with the uniform distribution.


class Assessment(NamedTuple):
    """The result of `VGCNClassifier.assess`.

    Attributes:
        probabilities: The class probabilities, of shape (images, classes).
        unfamiliar: Whether each image is out-of-distribution, as booleans of shape (images,).
            None for a model file of format 1 or 2, which has no detector.

    Examples:
        >>> import numpy as np, vgcn
        >>> result = vgcn.Assessment(np.array([[0.9, 0.1], [0.6, 0.4]]), np.array([False, True]))
        >>> result.probabilities[~result.unfamiliar]
        array([[0.9, 0.1]])
    """

    probabilities: np.ndarray
    unfamiliar: np.ndarray | None


@dataclass
class OODDetector:
    """A Mahalanobis detector on the statistics of region features.

    Model files store the fields by position, so their order is part of the file format.
    """

    columns: np.ndarray  # The indices of the features that enter the descriptor.
    mean: np.ndarray
    whitening: np.ndarray
    threshold: float
    requires_colour: bool  # Whether under `MIN_GREY_FRACTION` of the training images were grey.
    ridge: ClassVar[float] = 1e-3  # Added to the eigenvalues of the correlation matrix.
    threshold_quantile: ClassVar[float] = 0.985  # Of the out-of-fold distances.

    @classmethod
    @limit_blas_threads()
    def fit(cls, graphs: GraphSet, indices: np.ndarray, seed: int) -> Self:
        """Fit to the graphs at ``indices``, with a threshold from out-of-fold distances."""
        rng = np.random.default_rng(seed)
        indices = np.sort(rng.permutation(indices)[:MAX_FIT_IMAGES])
        columns = cls._select_columns(graphs)
        descriptors, is_grey = cls._compute_descriptors(graphs, indices, columns)

        threshold = cls._estimate_threshold(descriptors, graphs.split_group_ids[indices], rng)
        if graphs.groups is not None:
            ungrouped = cls._estimate_threshold(
                descriptors, replace(graphs, groups=None).split_group_ids[indices], rng
            )
            threshold = float(np.clip(threshold, ungrouped, MAX_GROUP_THRESHOLD_FACTOR * ungrouped))
        mean, whitening = _fit_whitening(descriptors, cls.ridge)
        return cls(columns, mean, whitening, threshold, bool(is_grey.mean() < MIN_GREY_FRACTION))

    def detect_outliers(self, graphs: GraphSet) -> np.ndarray:
        """Return whether each graph is out-of-distribution."""
        indices = np.arange(len(graphs))
        return self._flag_descriptors(*self._compute_descriptors(graphs, indices, self.columns))

    def _flag_descriptors(self, descriptors: np.ndarray, is_grey: np.ndarray) -> np.ndarray:
        is_distant = _compute_distances(descriptors, self.mean, self.whitening) > self.threshold
        return is_distant | is_grey if self.requires_colour else is_distant

    def check_compatibility(self, feature_count: int, channel_count: int) -> None:
        """Check that a loaded detector fits its model, since the kernel does not check bounds."""
        size = self._get_descriptor_size(channel_count)
        shapes = self.columns.shape, self.mean.shape, self.whitening.shape
        if shapes != ((len(self.columns),), (size,), (size, size)) or not self.threshold > 0:
            raise ValueError("its familiarity arrays have invalid shapes or an invalid threshold")
        if self.columns.dtype != np.int64 or (self.columns.view(np.uint64) >= feature_count).any():
            raise ValueError(f"its familiarity columns are not indices below {feature_count}")

    @classmethod
    def _estimate_threshold(
        cls, descriptors: np.ndarray, group_ids: np.ndarray, rng: np.random.Generator
    ) -> float:
        """Return the `threshold_quantile` of the out-of-fold distances, and at least 1.

        If there are too few images to estimate that quantile, extrapolate from the maximum.
        """
        count = len(descriptors)
        group_ids = np.unique(group_ids, return_inverse=True)[1]
        group_ids = group_ids if group_ids.any() else np.arange(count)
        folds = rng.permutation(group_ids.max() + 1)[group_ids] % FOLD_COUNT
        distances = np.empty(count)
        for in_fold in (folds == fold for fold in np.unique(folds)):
            distances[in_fold] = _compute_distances(
                descriptors[in_fold], *_fit_whitening(descriptors[~in_fold], cls.ridge)
            )
        rank = int(np.ceil((count + 1) * cls.threshold_quantile))
        threshold = (
            np.sort(distances)[rank - 1] if rank <= count else distances.max() * (1 + 8 / count)
        )
        return max(float(threshold), 1.0)

    @staticmethod
    def _select_columns(graphs: GraphSet) -> np.ndarray:
        columns = np.arange(graphs.layout.base_feature_count or graphs.num_features)
        if POSITION in graphs.layout.blocks:
            columns = np.delete(columns, graphs.layout.get_columns(POSITION))
        return columns[:: -(-len(columns) // MAX_FEATURE_COLUMNS)].copy()

    @staticmethod
    def _compute_descriptors(
        graphs: GraphSet, indices: np.ndarray, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the descriptor of each graph at ``indices``, and whether it is grey RGB."""
        x = graphs.arrays.x.view()
        x.flags.writeable = False  # One compiled signature then serves memory-mapped sets too.
        is_rgb = bool(graphs.layout.blocks) and graphs.layout.channels == 3
        descriptors = np.empty((len(indices), 2 * len(columns) + 2 * is_rgb))
        is_grey = np.zeros(len(indices), bool)
        for start in range(0, len(indices), GRAPH_CHUNK_SIZE):
            chunk = slice(start, start + GRAPH_CHUNK_SIZE)
            _fill_descriptors(
                x, graphs.offsets[0], indices[chunk], columns, descriptors[chunk], is_grey[chunk]
            )
            mapped.release_pages(x)
        return descriptors, is_grey

    def _get_descriptor_size(self, channel_count: int) -> int:
        return 2 * len(self.columns) + 2 * (channel_count == 3)


class EmbeddingOODDetector(OODDetector):
    """A Mahalanobis detector on a backbone's class token, which encodes the image's content."""

    ridge = 0.1

    def detect_images(self, images: ImageEmbeddings) -> np.ndarray:
        """Return what `detect_outliers` does for the graphs of the same images."""
        descriptors = images.embeddings.take(self.columns, axis=1)
        return self._flag_descriptors(descriptors, images.is_grey)

    @staticmethod
    def _select_columns(graphs: GraphSet) -> np.ndarray:
        token_size = graphs.arrays.embeddings.shape[1] // 2
        return np.arange(0, token_size, -(-token_size // MAX_EMBEDDING_COLUMNS))

    @staticmethod
    def _compute_descriptors(
        graphs: GraphSet, indices: np.ndarray, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        _, is_grey = OODDetector._compute_descriptors(graphs, indices, columns[:0])
        descriptors = graphs.arrays.embeddings[np.ix_(indices, columns)]
        return descriptors.astype(np.float64), is_grey

    def _get_descriptor_size(self, channel_count: int) -> int:
        return len(self.columns)


class RegionOODDetector(OODDetector):
    """A segmenter's Mahalanobis detector, on the colour and texture of single regions.

    One region says little, so the regions of each block of an image vote.
    """

    ridge = 0.01

    @classmethod
    @limit_blas_threads()
    def fit(cls, graphs: GraphSet, indices: np.ndarray, seed: int) -> Self:
        columns = cls._select_columns(graphs)
        if SHAPE in graphs.layout.blocks:
            columns = np.setdiff1d(columns, np.r_[graphs.layout.get_columns(SHAPE)])
        x = graphs.arrays.x[np.ix_(graphs.sample_nodes(indices, seed), columns)].astype(np.float64)
        mean, whitening = _fit_whitening(x, cls.ridge)
        distances = np.linalg.norm((x - mean) @ whitening, axis=1)
        threshold = max(float(np.quantile(distances, REGION_THRESHOLD_QUANTILE)), 1.0)
        return cls(columns, mean, whitening, threshold, False)

    def detect_regions(self, x: np.ndarray, pos: np.ndarray, region_side: float) -> np.ndarray:
        """Return whether most nodes are outliers in the block that contains each node."""
        column, row = (pos // (BLOCK_SIDE * region_side)).astype(np.int64).T
        blocks = (row - row.min()) * (column.max() + 1) + column
        step = VOTER_STEP if len(x) > VOTER_STEP * BLOCK_SIDE**2 else 1
        is_outlier = np.concatenate(
            [
                _compute_distances(rows[:, self.columns], self.mean, self.whitening)
                > self.threshold
                for rows in mapped.iter_chunks(x[::step])
            ]
        )
        return np.bincount(blocks[::step], is_outlier - 0.5, blocks.max() + 1)[blocks] > 0

    def _get_descriptor_size(self, channel_count: int) -> int:
        return len(self.columns)


def build_assessment(probabilities: np.ndarray, unfamiliar: np.ndarray | None) -> Assessment:
    """Shrink the ``unfamiliar`` rows towards uniform in place, which preserves the class order."""
    if unfamiliar is not None and unfamiliar.any():
        uniform = (1 - OOD_PREDICTION_WEIGHT) / probabilities.shape[1]
        probabilities[unfamiliar] = OOD_PREDICTION_WEIGHT * probabilities[unfamiliar] + uniform
    return Assessment(probabilities, unfamiliar)


def _fit_whitening(descriptors: np.ndarray, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of ``descriptors``, and the matrix that whitens them after centring."""
    mean, scale = descriptors.mean(axis=0), np.maximum(descriptors.std(axis=0), MIN_SCALE)
    standardized = (descriptors - mean) / scale
    variances, axes = np.linalg.eigh(standardized.T @ standardized / len(descriptors))
    return mean, np.ascontiguousarray(axes / np.sqrt(variances + ridge) / scale[:, None])


def _compute_distances(
    descriptors: np.ndarray, mean: np.ndarray, whitening: np.ndarray
) -> np.ndarray:
    whitened = multiply_matrices(descriptors - mean, whitening)
    return np.sqrt(np.einsum("ij,ij->i", whitened, whitened))


@kernel
def _fill_descriptors(
    x: np.ndarray,
    node_offsets: np.ndarray,
    indices: np.ndarray,
    columns: np.ndarray,
    descriptors: np.ndarray,
    is_grey: np.ndarray,
) -> None:
    """Write the means, then the log standard deviations, of ``columns`` for each graph.

    If ``descriptors`` has two more columns, add the log standard deviations of R - G and B - G.
    """
    feature_count, column_count = x.shape[1], len(columns)
    is_rgb = descriptors.shape[1] > 2 * column_count
    sums, squares = np.empty(feature_count), np.empty(feature_count)
    for row in range(len(indices)):
        start, stop = node_offsets[indices[row]], node_offsets[indices[row] + 1]
        for j in range(feature_count):
            sums[j] = squares[j] = 0
        red_sum = blue_sum = red_squares = blue_squares = 0.0
        for node in range(start, stop):
            for j in range(feature_count):
                value = np.float64(x[node, j])
                sums[j] += value
                squares[j] += value * value
            if is_rgb:
                red, blue = np.float64(x[node, 0] - x[node, 1]), np.float64(x[node, 2] - x[node, 1])
                red_sum, red_squares = red_sum + red, red_squares + red * red
                blue_sum, blue_squares = blue_sum + blue, blue_squares + blue * blue
        weight = 1 / (stop - start)
        for k in range(column_count):
            mean = sums[columns[k]] * weight
            descriptors[row, k] = mean
            variance = max(squares[columns[k]] * weight - mean * mean, 0.0)
            descriptors[row, column_count + k] = np.log(np.sqrt(variance) + FEATURE_STD_EPSILON)
        if is_rgb:
            for k, (total, square) in enumerate(((red_sum, red_squares), (blue_sum, blue_squares))):
                variance = max(square * weight - (total * weight) ** 2, 0.0)
                descriptors[row, 2 * column_count + k] = np.log(
                    np.sqrt(variance) + CHROMA_STD_EPSILON
                )
            is_grey[row] = (red_squares + blue_squares) * weight < MAX_GREY_CHROMA**2
