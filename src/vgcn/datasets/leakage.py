"""Detection of leakage between splits, through duplicate images or shared groups.

A ``graphs`` parameter is a `GraphSet`, which this package cannot import.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vgcn.datasets.groups import GROUPED_BY_SUBDIRECTORY
from vgcn.datasets.samples import EXCLUDED, TRAIN, VAL, Samples
from vgcn.settings.option_format import select_wording

# A cluster of near-duplicates that covers more of a class is treated as the class's appearance.
MAX_CLASS_FRACTION = 0.75
MIN_MIXED_CLUSTER_SIZE = 8  # A cluster of mixed classes with this many images is treated likewise.
REENCODING_DISTANCE = 0.03  # The maximum distance between duplicates that differ only by rounding.
MIN_TRAINING_FRACTION = 0.25  # The fraction of the training images that must remain.


class LeakageReport(NamedTuple):
    """Leakage statistics of a `GraphSet` with complete splits. The field names are JSON keys."""

    copies: int  # Images excluded as duplicates of a held-out image.
    # Other images excluded for sharing a group with a held-out image.
    shared_groups: int
    kept_together: int  # Images with an exact or near duplicate anywhere in the set.
    conflicts: np.ndarray  # Index pairs of duplicates that have different labels.
    # Images in clusters that `filter_duplicate_pairs` drops, which are split normally.
    alike: int


def compute_split_units(*keys: ArrayLike | None, pairs: np.ndarray | None = None) -> np.ndarray:
    """Return each image's unit ID. All images of a unit must be in the same split.

    Units are the connected components of the images linked by ``pairs`` or by any equal key.
    """
    edges = [pair_equal_keys(_to_sortable_array(key)) for key in keys if key is not None]
    return label_components(
        len(edges[0]), np.concatenate(edges if pairs is None else [*edges, pairs])
    )


def filter_duplicate_pairs(graphs: Any) -> np.ndarray:
    """Return the near-duplicate pairs, except those that reflect a class's common appearance.

    Otherwise, parts from one mould or stripes of one pattern would leave no test images. An
    appearance shared by many images of several classes does not leak a label either. Oversized
    clusters first keep only their re-encoded duplicates, and then no pairs if still oversized.
    """
    pairs, distances = graphs.copies
    if graphs.y is None or not len(pairs):
        return pairs
    y = graphs.class_indices()[1]
    for max_distance in (REENCODING_DISTANCE, -1):
        clusters = label_components(len(y), pairs)
        class_counts = coo_array((np.ones(len(y)), (clusters, y))).tocsr()
        sizes = np.bincount(clusters)
        class_fractions = (class_counts * (1 / np.bincount(y))).max(axis=1).toarray()
        is_mixed = class_counts.max(axis=1).toarray() <= MAX_CLASS_FRACTION * sizes
        is_oversized = ((class_fractions > MAX_CLASS_FRACTION) & (sizes > 2)) | (
            is_mixed & (sizes >= MIN_MIXED_CLUSTER_SIZE)
        )
        keep_mask = ~is_oversized[clusters[pairs[:, 0]]] | (distances <= max_distance)
        pairs, distances = pairs[keep_mask], distances[keep_mask]
    return pairs


def exclude_leaking_images(graphs: Any, pairs: np.ndarray | None = None) -> np.ndarray:
    """Return a copy of ``graphs.splits`` in which each leaking image is `EXCLUDED`.

    The test split is unchanged. A validation image is excluded if it leaks a test image. With
    ``pairs`` of images that share pixels or ground, ``graphs`` may be any labelled `Samples`.
    """
    splits = graphs.splits.copy()
    classes, y = graphs.class_indices()
    counts_before = np.bincount(y[splits == TRAIN], minlength=len(classes))
    ranks = np.where(splits == EXCLUDED, -1, splits)
    if pairs is None:
        duplicate_mask, group_mask = _find_leaking_images(graphs, ranks)
    else:
        duplicate_mask, group_mask = np.zeros(len(y), bool), _find_group_leaks(graphs, ranks)
        for images, others in (pairs.T, pairs.T[::-1]):
            duplicate_mask[images[ranks[others] > ranks[images]]] = True
    splits[duplicate_mask | group_mask] = EXCLUDED
    counts_after = np.bincount(y[splits == TRAIN], minlength=len(classes))
    if counts_after.sum() < MIN_TRAINING_FRACTION * counts_before.sum() or not counts_after.all():
        worst_class = int((counts_after / counts_before).argmin())
        reason = (
            "shares a group with"
            if group_mask.sum() > duplicate_mask.sum()
            else "is a duplicate of"
            if pairs is None
            else "shares pixels, ground or a shape with"
        )
        worst = f", and the class {classes[worst_class].item()!r} keeps {counts_after[worst_class]}"
        split_mode = "random" if graphs.groups is None else "groups"
        advice = select_wording(f"add --split {split_mode}", "pass the images without their splits")
        raise ValueError(
            f"Too few training images remain: {counts_before.sum() - counts_after.sum():,} of "
            f"{counts_before.sum():,} must be excluded, as each {reason} a test or validation "
            f"image{worst if len(classes) > 1 else ''}. To create a split without leakage, "
            f"{advice}."
        )
    return splits


def describe_leaks(graphs: Any) -> LeakageReport:
    """Return the leakage statistics of ``graphs``, whose splits must be complete."""
    y = graphs.class_indices()[1]
    excluded_mask = graphs.in_split(EXCLUDED)
    pairs = np.concatenate([pair_equal_keys(graphs.identities), graphs.copies.pairs])
    pairs = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)
    duplicate_mask = excluded_mask
    if excluded_mask.any():
        leaks_by_duplicate, leaks_by_group = _find_leaking_images(
            graphs, np.where(excluded_mask, TRAIN, graphs.splits)
        )
        duplicate_mask = excluded_mask & (leaks_by_duplicate | ~leaks_by_group)
    return LeakageReport(
        copies=int(duplicate_mask.sum()),
        shared_groups=int((excluded_mask & ~duplicate_mask).sum()),
        kept_together=len(np.unique(pairs)),
        conflicts=pairs[y[pairs[:, 0]] != y[pairs[:, 1]]],
        alike=len(np.setdiff1d(graphs.copies.pairs, filter_duplicate_pairs(graphs))),
    )


def _find_leaking_images(graphs: Any, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the images whose duplicate, and whose group, has a higher rank."""
    y = graphs.class_indices()[1]
    pairs = filter_duplicate_pairs(graphs)
    max_ranks = _compute_max_ranks(graphs.identities, ranks)
    pairs = pairs[y[pairs[:, 0]] == y[pairs[:, 1]]]
    neighbour_ranks = max_ranks.copy()
    for sources, targets in (pairs.T, pairs.T[::-1]):
        np.maximum.at(neighbour_ranks, sources, max_ranks[targets])
    duplicate_mask = np.isin(ranks, (TRAIN, VAL)) & (
        _compute_max_ranks(graphs.identities, neighbour_ranks) > ranks
    )
    return duplicate_mask, _find_group_leaks(graphs, ranks)


def _find_group_leaks(samples: Samples, ranks: np.ndarray) -> np.ndarray:
    has_explicit_groups = (
        samples.groups is not None and samples.grouped_by != GROUPED_BY_SUBDIRECTORY
    )
    group_ranks = _compute_max_ranks(samples.groups, ranks) if has_explicit_groups else ranks
    return np.isin(ranks, (TRAIN, VAL)) & (group_ranks > ranks)


def _to_sortable_array(keys: ArrayLike) -> np.ndarray:
    """Convert ``keys`` to an array, as strings if they mix strings and numbers."""
    return array.astype(str) if (array := np.asarray(keys)).dtype == object else array


def _compute_max_ranks(keys: ArrayLike, ranks: np.ndarray) -> np.ndarray:
    """Return, for each image, the maximum rank of the images with the same key."""
    key_indices = np.unique(_to_sortable_array(keys), return_inverse=True)[1]
    max_ranks = np.full(len(ranks), -1, np.int8)
    np.maximum.at(max_ranks, key_indices, ranks.astype(np.int8))
    return max_ranks[key_indices]


def pair_equal_keys(keys: np.ndarray) -> np.ndarray:
    """Return (N, 2) indices that pair each image with the first image that has the same key."""
    _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([first_indices[key_indices], np.arange(len(keys))], axis=1)


def label_components(node_count: int, pairs: np.ndarray) -> np.ndarray:
    adjacency = coo_array(
        (np.ones(len(pairs), bool), tuple(pairs.T)), shape=(node_count, node_count)
    )
    return connected_components(adjacency, directed=False)[1].astype(np.int64)
