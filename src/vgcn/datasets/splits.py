"""Stratified splits that keep related images together.

A unit is a set of images that must be in the same split, such as a group and its duplicates.
"""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array

from vgcn._jit import kernel
from vgcn.datasets.leakage import exclude_leaking_images
from vgcn.datasets.samples import EXCLUDED, TEST, TRAIN, Samples

TEST_FRACTION = 0.2


def get_training_classes(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Return `Samples.class_indices`, after checking for two or more classes, all in training."""
    classes, y = samples.class_indices()
    if classes.dtype.kind == "f" and (classes != np.floor(classes)).any():
        raise ValueError("y must be strings or integers, but it is continuous: it has fractions.")
    if len(classes) < 2:
        description = f"only one class, {classes[0].item()!r}" if len(classes) else "none"
        raise ValueError(
            f"Training needs two classes or more, but there is {description}. Add another."
        )
    if samples.splits is not None and len(
        missing_classes := np.setdiff1d(y, y[samples.splits == TRAIN])
    ):
        raise ValueError(
            f"The class {classes[missing_classes[0]].item()!r} has no training images. "
            "Add some, or remove the class from the other splits."
        )
    return classes, y


def complete_splits(graphs: Any, fractions: dict[int, float], seed: int) -> np.ndarray:
    """Create each split of ``fractions`` that the `GraphSet` lacks from its training images.

    Images that leak into an existing split are first marked `EXCLUDED`. Each fraction is relative
    to the training images that remain after the previous split.
    """
    y = get_training_classes(graphs)[1]
    _check_groups(graphs.groups, len(y))
    excluded_mask = graphs.in_split(EXCLUDED)
    splits = (
        np.where(excluded_mask, EXCLUDED, TRAIN).astype(np.int8)
        if (graphs.in_split(TRAIN) | excluded_mask).all()
        else exclude_leaking_images(graphs)
    )
    for split, fraction in fractions.items():
        if fraction and split not in splits:
            train_indices = np.flatnonzero(splits == TRAIN)
            holdout_mask = select_holdout(
                y[train_indices], graphs.split_group_ids[train_indices], fraction, seed
            )
            if split == TEST:
                holdout_mask = _add_missing_classes(
                    holdout_mask, y[train_indices], graphs.split_group_ids[train_indices]
                )
            splits[train_indices[holdout_mask]] = split
    return splits


def _check_groups(groups: ArrayLike | None, image_count: int) -> None:
    if groups is None:
        return
    entries = np.asarray(groups, object)
    if entries.shape != (image_count,):
        raise ValueError(
            f"groups must have one entry for each of {image_count} images, not {entries.shape}."
        )
    for i, group in enumerate(entries.tolist()):
        if not isinstance(group, Real | str | bytes | np.generic) or group != group:
            raise ValueError(f"Image {i} has {group!r} for a group. Use a string or a number.")


def select_holdout(y: np.ndarray, units: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of about ``fraction`` of each class, in complete ``units``.

    Every class keeps at least one image outside the mask. At least one unit is selected, unless
    that would violate this constraint.
    """
    holdout_mask = _partition_units(y, units, np.array([1 - fraction, fraction]), seed) == 1
    if not holdout_mask.any():
        _, pair_indices, pair_counts = np.unique(
            units * (y.max() + 1) + y, return_inverse=True, return_counts=True
        )
        # These units contain an entire class.
        required_units = units[pair_counts[pair_indices] == np.bincount(y)[y]]
        eligible_indices = np.flatnonzero(~np.isin(units, required_units))
        if len(eligible_indices):
            holdout_mask = (
                units
                == units[eligible_indices[np.bincount(units)[units[eligible_indices]].argmin()]]
            )
    return holdout_mask


def _add_missing_classes(holdout_mask: np.ndarray, y: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Add to ``holdout_mask``, for each class it lacks, the smallest unit that empties no class."""
    unit_class_counts = coo_array((np.ones(len(y), np.int64), (units, y))).tocsr()
    by_class = unit_class_counts.tocsc()
    unit_sizes = unit_class_counts.sum(axis=1)
    class_totals = np.bincount(y)
    train_counts = np.bincount(y[~holdout_mask], minlength=len(class_totals))
    added_units = []
    for label in np.flatnonzero(train_counts == class_totals):
        class_units = by_class.indices[by_class.indptr[label] : by_class.indptr[label + 1]]
        for unit in (
            class_units[unit_sizes[class_units].argsort(kind="stable")]
            if train_counts[label] == class_totals[label]
            else ()
        ):
            entries = slice(unit_class_counts.indptr[unit], unit_class_counts.indptr[unit + 1])
            classes, counts = unit_class_counts.indices[entries], unit_class_counts.data[entries]
            if (train_counts[classes] > counts).all():
                train_counts[classes] -= counts
                added_units.append(unit)
                break
    return holdout_mask | np.isin(units, added_units)


def assign_folds(y: np.ndarray, units: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each image's test fold, or -1 if its class needs it in every training set."""
    part_count = min(fold_count, len(np.unique(units)))
    folds = _partition_units(y, units, np.full(part_count, 1 / part_count), seed)
    for label in np.unique(y):
        if (class_folds := folds[y == label]).min() == class_folds.max() >= 0:
            folds[units == units[y == label][0]] = -1
    if len(nonempty_folds := np.setdiff1d(folds, [-1])) < fold_count:
        raise ValueError(
            f"The groups and distinct images are enough for {len(nonempty_folds)} fold(s), "
            f"not {fold_count}. Use fewer folds."
        )
    return folds


def _partition_units(
    y: np.ndarray, units: np.ndarray, fractions: np.ndarray, seed: int
) -> np.ndarray:
    """Return each image's index in a stratified partition with the size ``fractions``."""
    counts = coo_array((np.ones(len(y)), (units, y))).tocsr()
    sizes = counts.sum(axis=1)
    # Assign large units first, so that small units can balance the parts.
    order = np.argsort(-sizes * np.random.default_rng(seed).uniform(1, 2, len(sizes)))
    return _assign_units(
        order,
        counts.indptr.astype(np.int64),
        counts.indices.astype(np.int64),
        counts.data,
        np.bincount(y),
        fractions,
    )[units]


@kernel
def _assign_units(
    order: np.ndarray,
    starts: np.ndarray,
    classes: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
    fractions: np.ndarray,
) -> np.ndarray:
    """Assign each unit to the part that most lacks its classes, by the Sainte-Laguë method.

    ``starts``, ``classes`` and ``counts`` form a CSR matrix of images per unit and class. Only part
    0 may receive all images of a class.
    """
    parts = np.zeros(len(order), np.int64)
    assigned_counts = np.zeros((len(fractions), len(totals)))
    for unit in order:
        entries = range(starts[unit], starts[unit + 1])
        best_part, min_cost = 0, np.inf
        for part in range(len(fractions)):
            cost = 0.0
            for entry in entries:
                assigned, total = assigned_counts[part, classes[entry]], totals[classes[entry]]
                cost += (
                    counts[entry]
                    * (assigned + counts[entry] / 2)
                    / (total * total * fractions[part])
                )
                if part and assigned + counts[entry] == total:
                    cost = np.inf
            if cost < min_cost:
                best_part, min_cost = part, cost
        parts[unit] = best_part
        for entry in entries:
            assigned_counts[best_part, classes[entry]] += counts[entry]
    return parts
