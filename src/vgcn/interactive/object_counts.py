"""The number of objects of each class in a view, as connected components of its map."""

from typing import NamedTuple

import numpy as np

from vgcn.instances.components import find_components
from vgcn.interactive.results import NO_CLASS
from vgcn.tiling import Box


class ObjectCounts(NamedTuple):
    counts: list[int]  # For each class.
    cut_count: int  # The objects that touch a side of the view beyond which the image continues.


def count_objects(classes: np.ndarray, box: Box, image_shape: tuple[int, int]) -> ObjectCounts:
    """Count the 4-connected components of ``classes``, the map of ``box`` at any resolution."""
    if (class_count := int(classes.max()) + 1) <= 0:
        return ObjectCounts([], 0)
    labels, class_indices, _ = find_components(classes.clip(NO_CLASS), np.eye(class_count), ())
    labels = np.asarray(labels)
    sides = labels[0], labels[:, 0], labels[-1], labels[:, -1]  # In the order of a `Box`.
    is_cut = np.zeros(len(class_indices) + 1, bool)  # The last entry is for the label -1.
    for side, position, limit in zip(sides, box, Box.from_shape(image_shape), strict=True):
        is_cut[side] |= position != limit
    return ObjectCounts(np.bincount(class_indices).tolist(), int(is_cut[:-1].sum()))
