"""Near-duplicate detection from image thumbnails.

Each thumbnail is reduced to a sketch that is invariant to flips and 90-degree rotations. Several
random projection trees partition the sketches into small leaves, and only images that share a leaf
are compared, so the cost per image is nearly independent of the dataset's size.

The distance threshold adapts to the local density. Among similar images, such as handwritten
digits or tiles of open sea, two are duplicates only if they are much closer than their neighbours.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from vgcn._threads import limit_blas_threads

# Distances are Euclidean, between normalised thumbnails. Unrelated images are about 1.4 apart.
MIN_THRESHOLD = 0.1  # Closer pairs are always duplicates.
MAX_THRESHOLD = 0.5  # More distant pairs are never duplicates.
# Within those bounds, an image's threshold is the larger of
#   LOCAL_FACTOR * (the LOCAL_QUANTILE of its thumbnail distances in a leaf) ** 2, and
#   WIDE_FACTOR * (the WIDE_QUANTILE of its sketch distances in a wide leaf).
# The second term applies where the nearest neighbours are all duplicates.
LOCAL_FACTOR = 0.3
LOCAL_QUANTILE = 0.125
WIDE_FACTOR = 0.2
WIDE_QUANTILE = 0.75
SKETCH_RADIUS_FACTOR = 0.35  # Thumbnails are compared up to this fraction of the wide quantile.
MIN_RESIDUAL_RMS = 1.0  # In grey levels. Thumbnails that deviate less from shading are blank.
FREQUENCY_COUNT = 8  # DCT frequencies per axis.
LEAF_SIZE = 128
WIDE_LEAF_SIZE = 1024
TREE_COUNT = 8
LARGE_DATASET_TREE_COUNT = 4
LARGE_DATASET_SIZE = 100_000  # In images.
CHUNK_SIZE = 2**12  # In images or pairs.


class Copies(NamedTuple):
    """The pairs of near-duplicate images in a `GraphSet`.

    Attributes:
        pairs: The image indices of each pair, an int64 array of shape (P, 2).
        distances: The distance between each pair's normalised thumbnails, a float32 array of
            shape (P,). It is 0 for identical images, and about 1.4 for unrelated ones.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> images = np.random.default_rng(0).integers(256, size=(3, 16, 16), dtype=np.uint8)
        >>> graphs = vgcn.images_to_graphs([*images, images[0, ::-1]], n_segments=4)
        >>> graphs.copies.pairs.tolist()
        [[0, 3]]
    """

    pairs: np.ndarray
    distances: np.ndarray


NO_DUPLICATES = Copies(np.empty((0, 2), np.int64), np.empty(0, np.float32))


@limit_blas_threads()
def find_duplicates(thumbnails: np.ndarray, ranks: np.ndarray) -> Copies:
    """Return the near-duplicate pairs among ``thumbnails``, of shape (N, S, S).

    For a cluster of duplicates, only enough pairs are returned to connect the cluster, and to link
    each image to one with a higher value in ``ranks``, if there is one.
    """
    sketches = np.concatenate(
        [
            _compute_sketches(thumbnails[start : start + CHUNK_SIZE])
            for start in range(0, len(thumbnails), CHUNK_SIZE)
        ]
    )
    nonblank_indices = np.flatnonzero(sketches.any(axis=1))  # Blank images match nothing.
    if len(nonblank_indices) < 2:
        return NO_DUPLICATES
    sketches, ranks = sketches[nonblank_indices], ranks[nonblank_indices]
    rng = np.random.default_rng(0)
    thresholds, search_radii = _compute_thresholds(thumbnails, nonblank_indices, sketches, rng)
    tree_count = (
        2
        if len(nonblank_indices) <= LEAF_SIZE
        else TREE_COUNT
        if len(nonblank_indices) < LARGE_DATASET_SIZE
        else LARGE_DATASET_TREE_COUNT
    )
    pair_keys = [
        _find_candidate_pairs(sketches, search_radii, ranks, leaves, rng)
        for _ in range(tree_count)
        for leaves in _iter_leaves(sketches, rng, LEAF_SIZE)
    ]
    candidates = np.stack(
        divmod(np.unique(np.concatenate(pair_keys)), len(nonblank_indices)), axis=1
    )
    pairs = nonblank_indices[candidates]
    distances = np.concatenate(
        [
            _compute_pair_distances(thumbnails[chunk[:, 0]], thumbnails[chunk[:, 1]])
            for chunk in np.split(pairs, range(CHUNK_SIZE, len(pairs), CHUNK_SIZE))
        ]
    )
    is_duplicate = distances < thresholds[candidates].mean(axis=1)
    return Copies(pairs[is_duplicate], distances[is_duplicate])


def _compute_thresholds(
    thumbnails: np.ndarray,
    nonblank_indices: np.ndarray,
    sketches: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each non-blank image's thumbnail distance threshold and sketch search radius."""
    local_distances, wide_distances = np.empty((2, len(nonblank_indices)), np.float32)
    for leaves in _iter_leaves(sketches, rng, LEAF_SIZE):
        vectors = normalise_thumbnails(thumbnails[nonblank_indices[leaves.ravel()]]).reshape(
            *leaves.shape, -1
        )
        local_distances[leaves] = _compute_distance_quantile(
            _compute_squared_distances(vectors, vectors), LOCAL_QUANTILE
        )
    for leaves in _iter_leaves(sketches, rng, WIDE_LEAF_SIZE):
        sample = rng.permuted(leaves, axis=1)[:, :LEAF_SIZE]
        wide_distances[leaves] = _compute_distance_quantile(
            _compute_squared_distances(sketches[leaves], sketches[sample]), WIDE_QUANTILE
        )
    thresholds = np.maximum(LOCAL_FACTOR * local_distances**2, WIDE_FACTOR * wide_distances).clip(
        MIN_THRESHOLD, MAX_THRESHOLD
    )
    return thresholds, (SKETCH_RADIUS_FACTOR * wide_distances).clip(MIN_THRESHOLD, thresholds)


def normalise_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Subtract the smooth shading that tiles of sky or sea share, and scale to unit L2 norm.

    Blank thumbnails become zero.
    """
    shading = _make_shading_basis(thumbnails.shape[1])
    values = thumbnails.reshape(len(thumbnails), len(shading)).astype(np.float32)
    values -= values @ shading @ shading.T
    squared_norms = np.einsum("nk,nk->n", values, values)
    values *= (
        (squared_norms > MIN_RESIDUAL_RMS**2 * len(shading)) / np.sqrt(squared_norms + 1e-6)
    )[:, None]
    return values.reshape(thumbnails.shape)


@cache
def _make_shading_basis(side: int) -> np.ndarray:
    """Return an orthonormal basis, of shape (side * side, 6), of the quadratic polynomials."""
    y, x = np.mgrid[:side, :side].reshape(2, -1)
    monomials = np.stack([x**i * y**j for i in range(3) for j in range(3 - i)], axis=1)
    return np.linalg.qr(monomials)[0].astype(np.float32)


def _compute_sketches(thumbnails: np.ndarray) -> np.ndarray:
    """Return the magnitudes of the lowest DCT coefficients, with each transposed pair sorted.

    A flip only negates coefficients and a rotation also transposes them, so the result is invariant
    to both. The sketch distance is a lower bound on the thumbnail distance in every orientation.
    """
    side = thumbnails.shape[1]
    basis = np.cos(np.pi / side * np.outer(np.arange(FREQUENCY_COUNT), np.arange(side) + 0.5))
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    basis_2d = np.kron(basis, basis).T.astype(np.float32)
    magnitudes = np.abs(normalise_thumbnails(thumbnails).reshape(-1, side * side) @ basis_2d)
    u, v = np.divmod(np.arange(FREQUENCY_COUNT**2), FREQUENCY_COUNT)
    transposed = magnitudes[:, v * FREQUENCY_COUNT + u]
    return np.where(u < v, np.maximum(magnitudes, transposed), np.minimum(magnitudes, transposed))


def _iter_leaves(
    sketches: np.ndarray, rng: np.random.Generator, leaf_size: int
) -> Iterator[np.ndarray]:
    """Build a random projection tree by median splits, down to at most ``leaf_size`` images.

    Yield its leaves in batches of indices, of shape (leaves, images per leaf).
    """
    image_count = len(sketches)
    depth = max(0, int(np.ceil(np.log2(image_count / leaf_size))))
    order = np.resize(rng.permutation(image_count), -(-image_count // 2**depth) << depth)[None]
    sample = sketches[rng.integers(image_count, size=LEAF_SIZE)]
    weights = rng.standard_normal((depth, LEAF_SIZE), np.float32)
    for projections in weights @ (sample - sample.mean(axis=0)) @ sketches.T:
        half = order.shape[1] // 2
        order = np.take_along_axis(order, projections[order].argpartition(half), 1).reshape(
            -1, half
        )
    yield from np.array_split(order, max(1, order.size // CHUNK_SIZE))


def _compute_squared_distances(points: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the (L, I, J) squared distances from (L, I, K) points to (L, J, K) references."""
    squared_distances = points @ (-2 * references.transpose(0, 2, 1))
    squared_distances += np.einsum("lik,lik->li", points, points)[:, :, None]
    squared_distances += np.einsum("lik,lik->li", references, references)[:, None]
    return squared_distances


def _compute_distance_quantile(squared_distances: np.ndarray, quantile: float) -> np.ndarray:
    return np.sqrt(
        np.maximum(np.sort(squared_distances)[..., int(quantile * squared_distances.shape[2])], 0)
    )


def _find_candidate_pairs(
    sketches: np.ndarray,
    search_radii: np.ndarray,
    ranks: np.ndarray,
    leaves: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the candidate pairs in ``leaves``, each encoded as ``low * len(sketches) + high``.

    Each image contributes up to three neighbours within its search radius: the nearest, a random
    one, and the nearest of a higher rank.
    """
    leaf_sketches = sketches[leaves]
    squared_distances = _compute_squared_distances(leaf_sketches, leaf_sketches)
    in_radius = (squared_distances < search_radii[leaves][..., None] ** 2) & (
        leaves[:, :, None] != leaves[:, None]
    )
    leaf, row = np.nonzero(in_radius.any(axis=2))
    images, neighbours, in_radius = leaves[leaf, row], leaves[leaf], in_radius[leaf, row]
    squared_distances = squared_distances[leaf, row]
    criteria = (
        (in_radius, squared_distances),
        (in_radius, rng.random(in_radius.shape, np.float32)),
        (in_radius & (ranks[neighbours] > ranks[images, None]), squared_distances),
    )
    pair_keys = []
    for mask, costs in criteria:
        rows = np.flatnonzero(mask.any(axis=1))
        matches = neighbours[rows, np.where(mask[rows], costs[rows], np.inf).argmin(axis=1)]
        low, high = np.minimum(images[rows], matches), np.maximum(images[rows], matches)
        pair_keys.append(low * len(sketches) + high)
    return np.concatenate(pair_keys)


def _compute_pair_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distance of each pair of thumbnails, minimized over the 8 dihedral transforms."""
    a, b = normalise_thumbnails(first), normalise_thumbnails(second)
    max_similarity = np.zeros(len(first), np.float32)
    for transposed in (b, b.transpose(0, 2, 1).copy()):
        for mirrored in (transposed, transposed[:, :, ::-1].copy()):
            for oriented in (mirrored, mirrored[:, ::-1]):
                max_similarity = np.maximum(max_similarity, np.einsum("nyx,nyx->n", a, oriented))
    return np.sqrt(np.maximum(2 - 2 * max_similarity, 0))
