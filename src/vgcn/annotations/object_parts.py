"""Decide which of the disconnected parts that share a number or a shape are one object."""

import numpy as np

MIN_MAJOR_AREA_FRACTION = 0.1  # Of the largest part with the same key. Smaller parts are specks.
MAX_MAJOR_PARTS = 3  # A key with more marks several objects.
MIN_SINGLE_FRACTION = 0.5  # Of the keys. If fewer have one major part, they do not mark objects.


def join_parts(
    keys: np.ndarray, boxes: np.ndarray, areas: np.ndarray, can_join: np.ndarray | bool = True
) -> np.ndarray:
    """Return for each part the index of the largest part of its object.

    A part joins the largest part with its key if most keys mark single objects, and if the gap
    between the two is at most the larger one's length.

    Args:
        keys: The number or the shape of each of N parts.
        boxes: Their Nx4 bounds, as two minima and two maxima.
        areas: Their areas.
        can_join: Whether each may be a part of a larger object at all.
    """
    indices = np.arange(len(keys))
    order = np.argsort(-areas, kind="stable")
    _, first, inverse = np.unique(keys[order], return_index=True, return_inverse=True)
    key_indices = np.empty_like(indices)
    key_indices[order] = inverse
    largest = order[first][key_indices]
    major_counts = np.bincount(key_indices, areas >= MIN_MAJOR_AREA_FRACTION * areas[largest])
    if len(first) < 2 or np.mean(major_counts == 1) < MIN_SINGLE_FRACTION:
        return indices
    starts, stops = boxes[:, :2], boxes[:, 2:]
    gaps = np.maximum(starts - stops[largest], starts[largest] - stops).max(axis=1)
    is_near = gaps <= (stops - starts)[largest].max(axis=1)
    is_joined = can_join & is_near & (major_counts[key_indices] <= MAX_MAJOR_PARTS)
    return np.where(is_joined, largest, indices)
