"""Merging and renumbering of the IDs in a label map, which may be on disk."""

from collections.abc import Iterable

import numpy as np

from vgcn._jit import inline, kernel
from vgcn.graphs.pooling import LabelMap, iter_row_slices
from vgcn.storage.run_length_encoding import RunLengthArray


def merge_labels(labels: LabelMap, id_count: int, pairs: np.ndarray) -> tuple[LabelMap, np.ndarray]:
    """Merge provisional IDs into objects, which are numbered in the raster order of first pixels.

    Args:
        labels: HxW provisional IDs below ``id_count``, or -1. It is not modified.
        id_count: The number of provisional IDs. Some may have no pixel.
        pairs: Nx2 provisional IDs that belong to the same object.

    Returns:
        The label map of object indices, and the object index of each provisional ID, which is -1
        if neither it nor any ID that it was merged with has a pixel.
    """
    groups, group_count = group_ids(id_count, pairs)
    merged, group_objects = renumber_labels(labels, groups, group_count)
    return merged, group_objects[groups]


def renumber_labels(
    labels: LabelMap, groups: np.ndarray, group_count: int
) -> tuple[LabelMap, np.ndarray]:
    """Return the label map of `merge_labels`, and the object index of each group, or -1.

    ``groups`` has the int32 group of each provisional ID, or -1 to remove its pixels.
    """
    group_objects, object_count = np.full(group_count, -1, np.int32), np.zeros(1, np.int32)

    def renumber_rows(rows: slice) -> np.ndarray:
        strip = np.array(labels[rows], np.int32, order="C")
        _check_ids(strip, -1, len(groups))
        _number_groups(strip.reshape(-1), groups, group_objects, object_count)
        return strip

    return stack_strips(map(renumber_rows, iter_row_slices(len(labels))), labels), group_objects


def remap_labels(labels: LabelMap, index_map: np.ndarray) -> LabelMap:
    """Return a copy of ``labels`` with each ``i`` replaced by ``index_map[i]``, also for -1."""
    strips = (index_map.take(labels[rows]) for rows in iter_row_slices(len(labels)))
    return stack_strips(strips, labels)


def stack_strips(strips: Iterable[np.ndarray], template: LabelMap) -> LabelMap:
    """Return the label map of the int32 ``strips``. It has the shape and type of ``template``."""
    if isinstance(template, RunLengthArray):
        return RunLengthArray(strips)
    labels, top = np.empty(template.shape, np.int32), 0
    for strip in strips:
        labels[top : top + len(strip)] = strip
        top += len(strip)
    return labels


def group_ids(id_count: int, pairs: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the connected component of each ID, ordered by smallest ID, and their number."""
    pairs = np.ascontiguousarray(pairs, np.int64).reshape(-1, 2)
    _check_ids(pairs, 0, id_count)
    return _unite_ids(id_count, pairs)


def _check_ids(ids: np.ndarray, minimum: int, id_count: int) -> None:
    if ids.size and not minimum <= ids.min() <= ids.max() < id_count:
        raise ValueError(
            f"IDs must be from {minimum} to {id_count - 1}, not {ids.min()} to {ids.max()}."
        )


@inline
def _find_root(parents: np.ndarray, index: int) -> int:
    while parents[index] != index:
        parents[index] = parents[parents[index]]  # Path halving.
        index = parents[index]
    return index


@kernel
def _unite_ids(id_count: int, pairs: np.ndarray) -> tuple[np.ndarray, int]:
    """Run union-find, in which a parent is never larger than its child."""
    parents = np.empty(id_count, np.int32)
    for index in range(id_count):
        parents[index] = index
    for pair in range(len(pairs)):
        a, b = _find_root(parents, pairs[pair, 0]), _find_root(parents, pairs[pair, 1])
        parents[max(a, b)] = min(a, b)
    group_count = 0
    for index in range(id_count):  # The entries before `index` already hold their group.
        is_root = parents[index] == index
        parents[index] = group_count if is_root else parents[parents[index]]
        group_count += is_root
    return parents, group_count


@kernel
def _number_groups(
    labels: np.ndarray, groups: np.ndarray, group_objects: np.ndarray, object_count: np.ndarray
) -> None:
    for index in range(len(labels)):
        group = groups[labels[index]] if labels[index] >= 0 else -1
        if group >= 0 and group_objects[group] < 0:
            group_objects[group] = object_count[0]
            object_count[0] += 1
        labels[index] = group_objects[group] if group >= 0 else -1
