from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given

from tests.geometry.label_maps import find_voronoi_vertices, label_maps
from vgcn.geometry.boundaries import trace_boundaries


def split_paths(boundaries):
    return np.split(boundaries.points, boundaries.offsets[1:-1])


@given(label_maps)
def test_every_crack_is_traced_once_with_its_sides(labels):
    padded = np.pad(labels, 1, constant_values=-1)
    boundaries = trace_boundaries(labels)
    traced = Counter()
    for path, sides in zip(split_paths(boundaries), boundaries.sides, strict=True):
        for start, end in pairwise(path):
            step = np.sign(end - start)
            assert np.abs(step).sum() == 1
            right = np.array([-step[1], step[0]])
            for i in range(np.abs(end - start).sum()):
                midpoint = start + (i + 0.5) * step
                x, y = np.floor([midpoint + right / 2, midpoint - right / 2]).astype(int).T
                assert padded[y + 1, x + 1].tolist() == sides.tolist()
                traced[tuple(midpoint)] += 1
    n_cracks = sum(np.count_nonzero(np.diff(padded, axis=axis)) for axis in (0, 1))
    assert len(traced) == traced.total() == n_cracks


@given(label_maps)
def test_boundaries_end_exactly_at_voronoi_vertices(labels):
    expected = find_voronoi_vertices(labels)
    ends = set()
    for path in split_paths(trace_boundaries(labels)):
        first, *inner, last = map(tuple, path.tolist())
        assert expected.isdisjoint(inner)
        is_isolated_loop = first == last and first not in expected
        ends |= set() if is_isolated_loop else {first, last}
    assert ends == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, ">i4"])
def test_accepts_any_integer_dtype(dtype):
    labels = np.array([[0, 0, 1], [2, 1, 1]], np.int32)
    converted = np.asfortranarray(labels.astype(dtype))
    np.testing.assert_array_equal(
        trace_boundaries(converted).points, trace_boundaries(labels).points
    )


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.zeros(4, np.int32), "H x W"),
        (np.zeros((0, 4), np.int32), "non-empty"),
        (np.zeros((2, 2)), "integers"),
        (np.full((2, 2), -1), "no region"),
        (np.array([[0, -2]], np.int32), "got -2"),
        (np.array([[0, 2**32]]), "got 4294967296"),
    ],
)
def test_rejects_invalid_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        trace_boundaries(labels)
