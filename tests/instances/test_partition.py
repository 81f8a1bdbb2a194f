import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vgcn.instances.partition import absorb_fragments, partition_graph
from vgcn.instances.upsampling import iter_upsampled_strips
from vgcn.tiling import Box


def make_grid_pairs(side):
    nodes = np.arange(side * side).reshape(side, side)
    ends = (nodes[:, :-1], nodes[:, 1:]), (nodes[:-1], nodes[1:])
    return np.vstack([np.column_stack([a.ravel(), b.ravel()]) for a, b in ends])


@given(st.integers(0, 2**32 - 1), st.integers(2, 12))
def test_clusters_are_connected_and_no_two_could_merge(seed, side):
    rng, pairs = np.random.default_rng(seed), make_grid_pairs(side)
    affinities, weights = rng.random(len(pairs)), rng.integers(1, 5, len(pairs))
    clusters = partition_graph(side**2, pairs, affinities, weights, 0.6)
    first, second = np.sort(clusters[pairs], axis=1).T
    is_inner = first == second
    graph = coo_array((np.ones(is_inner.sum()), pairs[is_inner].T), (side**2,) * 2)
    assert connected_components(graph)[0] == clusters.max() + 1
    for a, b in {*zip(first[~is_inner], second[~is_inner], strict=True)}:
        is_between = (first == a) & (second == b)
        assert np.average(affinities[is_between], weights=weights[is_between]) <= 0.6


def test_one_wrong_edge_does_not_join_two_objects():
    pairs, expected = make_grid_pairs(8), np.arange(64) // 32
    is_inner = np.equal(*expected[pairs].T)
    affinities = np.where(is_inner, 0.97, 0.1)
    affinities[np.flatnonzero(~is_inner)[3]] = 0.85
    assert (partition_graph(64, pairs, affinities, np.ones(len(pairs)), 0.6) == expected).all()


def test_fragment_joins_only_its_best_neighbour():
    pairs, clusters = np.array([[0, 1], [1, 2], [2, 3], [3, 4]]), np.int32([0, 1, 1, 2, 3, 4])
    is_fragment, affinities = np.array([0, 1, 0, 0, 1], bool), np.array([0.1, 0.9, 0.3, 0.5])
    joined = absorb_fragments(clusters, is_fragment, pairs, affinities, np.ones(4))
    assert joined.tolist() == [0, 1, 1, 1, 2, 3]


def test_partition_rejects_a_pair_outside_the_graph():
    with pytest.raises(ValueError, match="below 2"):
        partition_graph(2, np.array([[0, 2]]), np.ones(1), np.ones(1), 0.5)


@given(st.integers(0, 2**32 - 1), st.integers(13, 60), st.integers(11, 60))
def test_upsampled_binary_labels_match_thresholded_bilinear_interpolation(seed, height, width):
    labels = np.random.default_rng(seed).integers(0, 2, (12, 10), np.int32)
    image = Image.fromarray(labels.astype(np.float32))
    expected = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))[3:, 2:]
    scales, box = np.divide(labels.shape, (height, width)), Box(3, 2, height, width)
    actual = np.vstack([*iter_upsampled_strips(labels, Box(0, 0, 12, 10), box, scales)])
    is_decided = abs(expected - 0.5) > 1e-4
    assert (actual == (expected > 0.5))[is_decided].all()
