"""The connected objects of a mask of any size, held in memory as runs of pixels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from vgcn._arrays import concatenate_ranges
from vgcn.annotations.object_parts import join_parts
from vgcn.io.source import ImageInfo, ImageSource, Window


class Runs(NamedTuple):
    """Runs of equal, non-zero values in row-major order.

    Their positions are ``row * (width + 1) + column``, so that no run touches the next row.
    """

    starts: np.ndarray
    stops: np.ndarray
    values: np.ndarray


class RunSource(ImageSource):
    """An int32 image that is 0 outside ``runs``."""

    def __init__(self, info: ImageInfo, runs: Runs) -> None:
        super().__init__(info, (*info.full_shape, 1), np.dtype(np.int32), info.full_shape[0])
        self._runs = runs

    def _read(self, rows: range, columns: range) -> Window:
        starts, stops, values = self._runs
        origins = np.arange(rows.start, rows.stop) * (self.shape[1] + 1) + columns.start
        y, indices = _expand_ranges(
            stops.searchsorted(origins, "right"), starts.searchsorted(origins + len(columns))
        )
        steps = np.zeros((len(rows), len(columns) + 1), np.int32)
        steps[y, np.maximum(starts[indices] - origins[y], 0)] = values[indices]
        steps[y, np.minimum(stops[indices] - origins[y], len(columns))] -= values[indices]
        return Window(steps[:, :-1].cumsum(axis=1, dtype=np.int32)[..., None])


def encode_strips(strips: Iterable[np.ndarray]) -> Runs:
    """Return the runs of an image, given as consecutive strips of its full width."""
    parts, offset = [], 0
    for strip in strips:
        flat = np.pad(strip, ((0, 0), (0, 1))).ravel()
        starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
        indices = np.flatnonzero(flat[starts])
        parts.append(
            (starts[indices] + offset, starts[indices + 1] + offset, flat[starts[indices]])
        )
        offset += len(flat)
    return Runs(*map(np.concatenate, zip(*parts, strict=True)))


def number_objects(runs: Runs, width: int, *, can_join: bool) -> np.ndarray:
    """Return each run's object, from 0: an 8-connected area of one value.

    If ``can_join``, the nearby areas of one value can form one object.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    starts, stops, values = runs
    stride = width + 1
    lower, upper = _expand_ranges(
        stops.searchsorted(starts - stride), starts.searchsorted(stops - stride, "right")
    )
    is_linked = values[lower] == values[upper]
    links = np.ones(is_linked.sum(), bool), (lower[is_linked], upper[is_linked])
    count, parts = connected_components(coo_array(links, (len(starts),) * 2), directed=False)
    if not can_join or not count:
        return parts
    order = parts.argsort(kind="stable")
    first = parts[order].searchsorted(np.arange(count))
    corners = np.column_stack(np.divmod(starts[order], stride))
    lengths = (stops - starts)[order]
    minima = np.minimum.reduceat(corners, first)
    corners[:, 0] += 1
    corners[:, 1] += lengths
    boxes = np.hstack([minima, np.maximum.reduceat(corners, first)])
    roots = join_parts(values[order[first]], boxes, np.add.reduceat(lengths, first))
    return np.unique(roots, return_inverse=True)[1][parts]


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of its range, and the value, for each integer in each range."""
    return np.arange(len(starts)).repeat(stops - starts), concatenate_ranges(starts, stops)
