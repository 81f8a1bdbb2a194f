from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import vgcn
from vgcn.graphs.pooling import count_class_pixels, transfer_region_values
from vgcn.storage.run_length_encoding import RunLengthArray

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def graph():
    """A graph that is taller than one strip, with its top left corner masked out."""
    mask = np.ones((300, 24), bool)
    mask[:9, :7] = False
    return vgcn.image_to_graph(RNG.integers(0, 256, (300, 24, 3), np.uint8), 40, mask=mask)


def compute_reference_means(graph, plane):
    """Return the region means of ``plane``, after upsampling both arrays to a common shape."""
    shape = np.lcm(graph.shape, plane.shape)
    labels, values = (np.kron(a, np.ones(shape // a.shape, int)) for a in (graph.labels, plane))
    return ndimage.mean(values, labels, range(graph.num_nodes))


@pytest.mark.parametrize("shape", [(300, 24), (2, 3), (1, 1), (7, 5), (450, 60)])
def test_pool_is_area_weighted_at_any_resolution(graph, shape):
    array = RNG.normal(size=(*shape, 2))
    expected = np.column_stack([compute_reference_means(graph, array[..., d]) for d in range(2)])
    np.testing.assert_allclose(graph.pool(array), expected, atol=1e-6)
    np.testing.assert_allclose(graph.pool(array[..., 1]), expected[:, 1], atol=1e-6)


@pytest.mark.parametrize("shape", [(300, 24), (7, 5), (600, 48)])
def test_targets_are_fractions_of_region_area(graph, shape):
    mask = RNG.integers(-1, 3, shape)
    expected = np.column_stack([compute_reference_means(graph, mask == k) for k in range(4)])
    np.testing.assert_allclose(graph.targets(mask), expected[:, :3], atol=1e-6)
    np.testing.assert_allclose(graph.targets(mask, 4), expected, atol=1e-6)
    np.testing.assert_allclose(graph.targets(mask * 100, [200, 0]), expected[:, [2, 0]], atol=1e-6)
    np.testing.assert_allclose(graph.targets(mask == 1)[:, 1], expected[:, 1], atol=1e-6)


def test_masked_values_are_ignored(graph):
    array = np.ma.masked_greater(RNG.choice(np.uint8([1, 255]), graph.shape), 1)
    valid_fractions = compute_reference_means(graph, ~array.mask)
    np.testing.assert_allclose(graph.pool(array), np.where(valid_fractions, 1, np.nan))
    np.testing.assert_allclose(
        graph.targets(array), np.column_stack([0 * valid_fractions, valid_fractions])
    )


def test_paint_broadcasts_region_values(graph):
    values = RNG.normal(size=(graph.num_nodes, 3))
    painted = graph.paint(values)
    assert np.isnan(painted[:9, :7]).all()
    np.testing.assert_allclose(graph.pool(painted), values, atol=1e-6)
    np.testing.assert_array_equal(graph.paint(np.arange(graph.num_nodes)), graph.labels)
    assert graph.paint(np.ones(graph.num_nodes, np.uint8), outside=255)[0, 0] == 255
    assert graph.paint(["a"] * graph.num_nodes)[[0, -1], 0].tolist() == ["", "a"]


def test_run_length_label_map_matches_array(graph):
    on_disk = replace(graph, labels=RunLengthArray([graph.labels]))
    mask = RNG.integers(-1, 3, graph.shape)
    np.testing.assert_array_equal(on_disk.targets(mask), graph.targets(mask))
    np.testing.assert_array_equal(on_disk.pool(mask[::7]), graph.pool(mask[::7]))


def test_transfer_region_values_weights_by_overlap():
    regions = np.array([[0, 0, 0, 1], [2, 2, -1, 1]])
    source_regions = np.array([[0, 1, 1, 1], [-1, -1, 0, -1]])
    actual = transfer_region_values(regions, 3, source_regions, np.float32([[3, 0], [0, 6]]))
    np.testing.assert_allclose(actual, [[1, 4], [0, 6], [0, 0]])


def test_class_counts_ignore_masked_and_unlabelled_pixels():
    regions, labels = np.int32([[0, 0, 1], [-1, 1, 1]]), np.int16([[1, -1, 0], [1, 0, 1]])
    assert count_class_pixels(regions, labels, 3, 2).tolist() == [[0, 1], [2, 1], [0, 0]]
    with pytest.raises(ValueError, match="region 1"):
        count_class_pixels(regions, labels, 1, 2)
    with pytest.raises(ValueError, match="class 1"):
        count_class_pixels(regions, labels, 2, 1)
    with pytest.raises(ValueError, match="shape"):
        count_class_pixels(regions, labels.T, 2, 2)


def test_invalid_arguments_are_rejected(graph):
    with pytest.raises(ValueError, match="has the value 5"):
        graph.targets([[0, 5]], 3)
    with pytest.raises(ValueError, match="HxW integers"):
        graph.targets([[0.5]])
    with pytest.raises(ValueError, match="HxW or HxWxD"):
        graph.pool([1, 2])
    with pytest.raises(ValueError, match="a row for each"):
        graph.paint([1, 2])
    with pytest.raises(ValueError, match="keep_labels"):
        replace(graph, labels=None).pool([[1]])
