"""Splits of segmentation data: a test split if there are many groups, and otherwise folds."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.datasets.leakage import exclude_leaking_images
from vgcn.datasets.samples import TEST, TRAIN, VAL
from vgcn.datasets.splits import TEST_FRACTION, assign_folds, select_holdout
from vgcn.prediction.segmentation_metrics import count_values
from vgcn.training.annotation_groups import (
    MIN_IMAGE_GROUPS,
    Grouping,
    PieceGroups,
    SegmentationData,
)
from vgcn.training.label_pieces import encode_labels, iter_label_windows

MIN_HOLDOUT_GROUPS = 30  # With fewer groups of images, the score is cross-validated.
# Validation decides nothing in segmentation, so by default a smaller set holds none out.
MIN_VALIDATED_IMAGES = 50
DEFAULT_VALIDATION_FRACTION = 0.1
DEFAULT_FOLD_COUNT = 5
DENSE_FOLD_COUNT = 3  # For dense masks, where each fold trains a deep network.
NO_FOLD = -1


@dataclass
class Division:
    """The result of `divide_dataset`.

    Attributes:
        data: The images, each with its split.
        method: How the score is measured, for the summary.
        pieces: The groups within the images, if the folds consist of those.
        folds: The fold of each piece or else of each image. It is `NO_FOLD` for those that every
            fold trains on, and for all of them without cross-validation.
    """

    data: SegmentationData
    grouping: Grouping
    method: str
    pieces: PieceGroups | None
    folds: np.ndarray

    @property
    def image_splits(self) -> np.ndarray:
        return np.asarray(self.data.splits)

    @property
    def fold_count(self) -> int:
        return int(self.folds.max(initial=NO_FOLD)) + 1

    def select_training_data(self, fold: int) -> SegmentationData:
        """Return ``data`` with the labels of ``fold`` removed, or moved to the test split."""
        if self.pieces and isinstance(self.data, AnnotatedDataset):
            return self.pieces.filter_labels(self.data, np.append(self.folds != fold, False))
        return replace(self.data, splits=np.where(self.folds == fold, TEST, self.image_splits))

    def select_test_data(self, fold: int) -> tuple[SegmentationData, np.ndarray]:
        """Return ``data`` with only the labels of ``fold``, and a mask of the images to score."""
        is_training = self.image_splits == TRAIN
        if self.pieces and isinstance(self.data, AnnotatedDataset):
            is_kept = np.append(self.folds == fold, False)
            return self.pieces.filter_labels(self.data, is_kept), is_training
        return self.data, is_training & (self.folds == fold)


def complete_image_splits[T: SegmentationData](
    data: T, grouping: Grouping, test_fraction: float, validation_fraction: float | None, seed: int
) -> T:
    """Make the splits that ``data`` lacks, and exclude the images that leak into those it has.

    Whole groups are held out, and never all the labels of a class.
    """
    splits = np.zeros(len(data), np.int8)
    if data.splits is not None and data.splits.any():
        splits = exclude_leaking_images(data.labelled(splits), grouping.image_pairs)
        images, classes = grouping.image_classes.T
        is_unlearned = (splits[images] == VAL) & ~np.isin(classes, classes[splits[images] == TRAIN])
        group_ids = grouping.image_group_ids
        splits[np.isin(group_ids, group_ids[images[is_unlearned]]) & (splits == VAL)] = TRAIN

    def hold_out(split: int, fraction: float, min_groups: int, min_images: int) -> None:
        if not fraction or split in splits or np.sum(splits == TRAIN) < min_images:
            return
        images, classes = grouping.image_classes[splits[grouping.image_classes[:, 0]] == TRAIN].T
        if len(np.unique(units := grouping.image_group_ids[images])) >= min_groups:
            y = np.unique(classes, return_inverse=True)[1]
            splits[images[select_holdout(y, units, fraction, seed)]] = split

    hold_out(TEST, test_fraction, MIN_HOLDOUT_GROUPS, MIN_HOLDOUT_GROUPS)
    if validation_fraction is not None:
        hold_out(VAL, validation_fraction, 2, 2)
    elif not (isinstance(data, AnnotatedDataset) and data.has_instances):
        hold_out(VAL, DEFAULT_VALIDATION_FRACTION, MIN_IMAGE_GROUPS, MIN_VALIDATED_IMAGES)
    return replace(data, splits=splits)


def divide_dataset(
    data: SegmentationData,
    validation_fraction: float | None,
    fold_count: int | None,
    seed: int,
    threads: int,
) -> Division:
    """Choose the labels that give the score. ``fold_count`` forces cross-validation."""
    grouping, has_own_test = Grouping(data, threads), data.in_split(TEST).any()
    test_fraction = 0 if fold_count else TEST_FRACTION
    data = complete_image_splits(data, grouping, test_fraction, validation_fraction, seed)
    unit = f"groups ({data.grouped_by})" if data.groups is not None else "whole images"
    own_test, is_training = "the data's own test split", data.in_split(TRAIN)
    if data.in_split(TEST).any() and not fold_count:
        method = own_test if has_own_test else unit
        return Division(data, grouping, method, None, np.full(len(data), NO_FOLD))

    pieces, group_ids = None, grouping.image_group_ids
    table = grouping.image_classes[is_training[grouping.image_classes[:, 0]]]
    if isinstance(data, AnnotatedDataset) and grouping.should_group_pieces(is_training):
        pieces = grouping.group_pieces()
        group_ids, table = pieces.group_ids, _list_piece_classes(data, pieces)
        unit = "blocks of the images" if pieces.has_blocks else "whole annotations"
    is_dense = not grouping.pieces or any(item.is_dense for item in grouping.pieces)
    default_count = DENSE_FOLD_COUNT if is_dense else DEFAULT_FOLD_COUNT
    (items, classes), folds = table.T, np.full(len(group_ids), NO_FOLD)
    y = np.unique(classes, return_inverse=True)[1]
    for count in ([fold_count] if fold_count else range(default_count, 1, -1)) if len(y) else ():
        with suppress(*([] if fold_count else [ValueError])):  # There are too few groups.
            row_folds = assign_folds(y, group_ids[items], count, seed)
            if fold_count or len(np.unique(y[row_folds != NO_FOLD])) > 1:
                folds[items] = row_folds
                break
    count = folds.max(initial=NO_FOLD) + 1
    method = f"{count}-fold cross-validation by {unit}" if count else "none"
    return Division(data, grouping, own_test if has_own_test else method, pieces, folds)


def _list_piece_classes(data: AnnotatedDataset, pieces: PieceGroups) -> np.ndarray:
    """Return a row (piece, class) for each class that a piece has in the training images."""
    numbered = pieces.filter_labels(data, np.append(np.ones(len(pieces.group_ids), bool), False))
    class_count, codes = len(data.legend.classes), [np.empty(0, np.int64)]
    for index in np.flatnonzero(data.in_split(TRAIN)).tolist():
        for _, raster in iter_label_windows(numbered, index):
            codes.append(count_values(encode_labels(raster, class_count))[0])
    unique = np.unique(np.concatenate(codes))
    return np.column_stack(np.divmod(unique[unique >= 0] - class_count, class_count))
