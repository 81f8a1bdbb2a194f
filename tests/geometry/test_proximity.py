from itertools import combinations

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph

from vgcn.geometry.proximity import compute_delaunay_pairs, compute_knn_pairs

# A small lattice produces many duplicate, collinear and cocircular points.
lattice_points = st.lists(
    st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=30
).map(lambda points: np.array(points, np.float32) + 0.5)


def make_random_points(point_count, seed=0):
    return np.random.default_rng(seed).uniform(0, 100, (point_count, 2)).astype(np.float32)


def normalize_edges(edges):
    return [list(pair) for pair in sorted({(min(edge), max(edge)) for edge in edges})]


def assert_connected(pairs, point_count):
    assert pairs.dtype == np.int32
    assert pairs.tolist() == normalize_edges(pairs.tolist())
    assert (pairs[:, 0] < pairs[:, 1]).all()
    assert (
        connected_components(
            coo_array((np.ones(len(pairs)), pairs.T), shape=(point_count, point_count))
        )[0]
        == 1
    )


@pytest.mark.parametrize("point_count", [3, 4, 50, 500])
def test_delaunay_matches_shapely(point_count):
    pos = make_random_points(point_count)
    index = {point: i for i, point in enumerate(map(tuple, pos.tolist()))}
    lines = shapely.delaunay_triangles(shapely.multipoints(pos), only_edges=True).geoms
    assert compute_delaunay_pairs(pos).tolist() == normalize_edges(
        [index[p] for p in s.coords] for s in lines
    )


@given(lattice_points)
def test_delaunay_is_connected_and_planar_for_any_arrangement(pos):
    pairs = compute_delaunay_pairs(pos)
    assert_connected(pairs, len(pos))
    segments = [segment for segment in pos[pairs].tolist() if segment[0] != segment[1]]
    assert shapely.MultiLineString(segments).is_simple


def test_delaunay_gives_each_square_of_a_grid_one_diagonal():
    pos = np.indices((9, 7)).reshape(2, -1).T.astype(np.float32)
    squared_lengths = (np.diff(pos[compute_delaunay_pairs(pos)], axis=1) ** 2).sum(axis=(1, 2))
    assert np.bincount(squared_lengths.astype(int)).tolist() == [0, 9 * 6 + 8 * 7, 8 * 6]


@pytest.mark.parametrize("direction", [(1, 0), (0, 1), (1, 1), (0.3, -0.7), (1e-6, 1)])
@pytest.mark.parametrize("point_count", [2, 3, 40])
def test_delaunay_joins_collinear_points_in_order(point_count, direction):
    steps = np.random.default_rng(0).permutation(point_count)
    pos = (5000 + np.outer(steps, direction)).astype(np.float32)
    order = np.argsort(steps).tolist()
    assert compute_delaunay_pairs(pos).tolist() == normalize_edges(
        order[i : i + 2] for i in range(point_count - 1)
    )


@pytest.mark.parametrize("noise", [1e-15, 1e-12, 1e-9, 1e-6, 1e-4])
def test_delaunay_connects_nearly_degenerate_points(noise):
    rng = np.random.default_rng(0)
    for pos in (np.outer(np.arange(30), [1, 2]), make_random_points(10).repeat(3, axis=0)):
        assert_connected(compute_delaunay_pairs(pos + rng.normal(0, noise, pos.shape)), 30)


@pytest.mark.parametrize("k", [1, 3, 8])
def test_knn_matches_scikit_learn(k):
    pos = make_random_points(200)
    expected = np.transpose(kneighbors_graph(pos, k).nonzero())
    assert compute_knn_pairs(pos, k).tolist() == normalize_edges(expected.tolist())


@given(lattice_points, st.integers(1, 12))
def test_knn_breaks_ties_by_index(pos, k):
    order = np.argsort(cdist(pos, pos), kind="stable").tolist()
    expected = [(i, j) for i, row in enumerate(order) for j in [j for j in row if j != i][:k]]
    assert compute_knn_pairs(pos, k).tolist() == normalize_edges(expected)


def test_k_is_capped():
    assert compute_knn_pairs(make_random_points(5), 10**30).tolist() == normalize_edges(
        combinations(range(5), 2)
    )


def test_many_coincident_points():
    pos = np.ones((50_000, 2), np.float32)
    assert len(compute_delaunay_pairs(pos)) == 49_999
    assert len(compute_knn_pairs(pos, 2)) == 3 + 2 * 49_997


@pytest.mark.parametrize("point_count", [0, 1])
def test_too_few_points_give_no_pairs(point_count):
    for pairs in (
        compute_delaunay_pairs(make_random_points(point_count)),
        compute_knn_pairs(make_random_points(point_count), 8),
    ):
        assert (pairs.shape, pairs.dtype) == ((0, 2), np.int32)


@pytest.mark.parametrize("pos", [np.zeros(2), np.zeros((4, 3)), np.array([[0, np.nan]])])
def test_rejects_invalid_points(pos):
    with pytest.raises(ValueError, match="pos"):
        compute_delaunay_pairs(pos)
    with pytest.raises(ValueError, match="pos"):
        compute_knn_pairs(pos, 1)


@pytest.mark.parametrize("k", [0, -1, 1.5])
def test_rejects_invalid_k(k):
    with pytest.raises(ValueError, match="positive integer"):
        compute_knn_pairs(make_random_points(5), k)
