from itertools import combinations

import numpy as np
import pytest

from tests.geometry.label_maps import label_nearest_site
from vgcn.geometry.skew import is_within_max_skew

PAIR = np.array([[0, 1]], np.int32)
HALVES = np.array([[0, 0, 1, 1]] * 4, np.int32)


def list_all_pairs(count):
    return np.array(list(combinations(range(count), 2)), np.int32)


@pytest.mark.parametrize(("rise", "skew"), [(0, 0), (2, 45), (-2, 45), (1, 26.5651)])
def test_skew_is_measured_from_perpendicular(rise, skew):
    pos = np.array([[1, 2], [3, 2 + rise]], np.float32)
    assert is_within_max_skew(HALVES, pos, PAIR, skew).all()
    assert not skew or not is_within_max_skew(HALVES, pos, PAIR, skew - 0.01).any()


def test_skew_uses_only_boundary_endpoints():
    labels = HALVES.copy()
    labels[1, 1] = 1
    assert is_within_max_skew(labels, np.array([[1, 2], [3, 2]]), PAIR, 0).all()


@pytest.mark.parametrize("max_skew", [0, 90])
def test_corner_contacts_fail(max_skew):
    pos = np.array([[0.5, 0.5], [1.5, 0.5], [0.5, 1.5], [1.5, 1.5]], np.float32)
    pairs = list_all_pairs(4)
    retained = pairs[is_within_max_skew(np.array([[0, 1], [2, 3]]), pos, pairs, max_skew)]
    assert retained.tolist() == [[0, 1], [0, 2], [1, 3], [2, 3]]


def test_closed_boundaries_pass():
    labels = np.pad([[1]], ((1, 3), (1, 5)))
    assert is_within_max_skew(labels, np.array([[3.6, 2.5], [1.5, 1.5]]), PAIR, 0).all()


def test_coincident_generators_pass():
    assert is_within_max_skew(HALVES, np.full((2, 2), 2.0), PAIR, 0).all()


@pytest.mark.parametrize(("offset", "expected"), [((1, 0), True), ((0, 1), True), ((1, 1), False)])
def test_one_passing_boundary_is_sufficient(offset, expected):
    labels = np.array([[0, 0], [1, 0]], np.int32).repeat(2, axis=0).repeat(2, axis=1)
    labels[1, 2] = -1  # Splits the boundary into a horizontal and a vertical part.
    assert is_within_max_skew(labels, np.array([(0, 0), offset]), PAIR, 10).tolist() == [expected]


def test_exact_voronoi_edges_pass():
    sites = np.array([[20, 22], [71, 17], [48, 50], [18, 77], [80, 69]]) * 3.0
    labels, pairs = label_nearest_site(sites, (288, 288)), list_all_pairs(5)
    is_adjacent = is_within_max_skew(labels, sites, pairs, 90)
    assert is_adjacent.sum() == 8
    np.testing.assert_array_equal(is_within_max_skew(labels, sites, pairs, 3), is_adjacent)


def test_empty_pairs():
    result = is_within_max_skew(np.zeros((1, 1), np.int32), np.zeros((1, 2)), PAIR[:0], 10)
    assert (result.shape, result.dtype) == ((0,), bool)


@pytest.mark.parametrize(
    ("pos", "pairs", "max_skew", "message"),
    [
        (np.zeros((2, 2)), PAIR, -1, "max_skew"),
        (np.zeros((2, 2)), PAIR, 91, "max_skew"),
        (np.zeros((2, 2)), PAIR, np.nan, "max_skew"),
        (np.zeros((1, 2)), PAIR, 10, "each of 2 regions"),
        (np.zeros((2, 2)), PAIR[0], 10, "E x 2"),
    ],
)
def test_rejects_invalid_arguments(pos, pairs, max_skew, message):
    with pytest.raises(ValueError, match=message):
        is_within_max_skew(HALVES, pos, pairs, max_skew)
