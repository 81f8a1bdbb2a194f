"""Crops, propagation, unpooling and boundary smoothing, against reference implementations."""

import numpy as np
import pytest
import shapely
import torch
from scipy import ndimage
from skimage import measure
from torch_geometric.utils import subgraph

import vgcn
from tests.synthetic_images import make_blob_image
from vgcn.graphs import crops
from vgcn.graphs.pooling import look_up_labels
from vgcn.nn.batch import collate
from vgcn.nn.hardware import choose_hardware
from vgcn.nn.models.multi_hop import MultiHopKernelClassifier
from vgcn.nn.node_inference import infer_nodes
from vgcn.nn.pyramid import GraphLevel
from vgcn.prediction import smoothing
from vgcn.storage.run_length_encoding import RunLengthArray
from vgcn.tiling import Box


def test_descriptors_match_dense_matrix_powers():
    graphs = vgcn.images_to_graphs([make_blob_image()], n_segments=30)
    network = MultiHopKernelClassifier(5, 2, 3, 5, [1], 1)
    graph, weights = graphs[0], 0.3 * np.eye(30)
    weights[*graph.edge_index] = np.exp(-graph.edge_attr[:, 1]) + 1e-3
    step, batch = weights / weights.sum(axis=1, keepdims=True), collate(graphs, np.arange(1))
    expected = np.hstack([np.linalg.matrix_power(step, n) @ graph.x for n in (0, 1, 4, 16)])
    actual = network.compute_descriptors(batch.x, network.build_propagation(batch))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("on_disk", [False, True])
def test_smoothing_gives_the_classes_of_blurred_probabilities(on_disk, monkeypatch):
    monkeypatch.setattr(smoothing, "PIXEL_CHUNK_SIZE", 900)
    labels = vgcn.segment(make_blob_image(70, 90), 150)
    labels[30:33, 40:44], labels[:3, :20] = 150, -1  # A tiny region, and invalid pixels.
    positive = np.append(np.random.default_rng(0).random(150), 0.5).astype(np.float32)
    positive[labels[26:37, 36:48]], positive[150] = 0.1, 0.6
    probabilities = np.c_[1 - positive, positive]
    label_map = RunLengthArray([labels]) if on_disk else labels
    smoothed, is_used = smoothing.smooth_classes(label_map, probabilities, 2, 0, 2)
    kept = probabilities[is_used]
    smoothed, blur = np.asarray(smoothed), np.array([1, 0, 4, 0, 6, 0, 4, 0, 1])
    margin = ndimage.correlate(
        np.append(positive - 0.5, 0)[labels], np.outer(blur, blur), mode="nearest"
    )
    assert np.mean((kept.argmax(1)[smoothed] == (margin > 0))[labels >= 0]) > 0.995
    assert np.mean((positive[labels] > 0.5) == (margin > 0)) < 0.95
    np.testing.assert_array_equal(smoothed < 0, labels < 0)
    assert np.unique(smoothed).tolist() == list(range(-1, len(kept)))
    assert len(kept) < len(probabilities)


@pytest.mark.parametrize(("class_count", "sigma"), [(3, 1), (8, 2), (11, 3), (16, 2)])
def test_smoothing_moves_a_pixel_only_to_a_class_of_higher_blurred_probability(class_count, sigma):
    labels = vgcn.segment(make_blob_image(50, 70), 60)
    rng = np.random.default_rng(class_count)
    probabilities = rng.dirichlet(np.full(class_count, 0.2), 60).astype(np.float32)
    smoothed, is_used = smoothing.smooth_classes(labels, probabilities, sigma, 0, 1)
    old, new = probabilities.argmax(1)[labels], probabilities[is_used].argmax(1)[smoothed]
    taps = np.zeros(4 * sigma + 1)
    taps[::sigma] = 1, 4, 6, 4, 1
    blurred = ndimage.correlate(
        probabilities[labels], np.outer(taps, taps)[..., None], mode="nearest"
    )
    rows, columns = np.nonzero(old != new)
    assert (
        blurred[rows, columns, new[rows, columns]]
        > blurred[rows, columns, old[rows, columns]] - 1e-3
    ).all()
    assert np.mean(new != blurred.argmax(2)) < 0.7 * np.mean(old != blurred.argmax(2))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float64, str])
def test_label_lookup_matches_indexing(dtype):
    table, labels = (
        np.array([5, 0, 7, 9]).astype(dtype),
        np.array([[0, -1, 2], [1, 1, -1]], np.int32).T,
    )
    np.testing.assert_array_equal(look_up_labels(table, labels), table[labels], strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_smoothing_leaves_no_speck_and_ignores_the_bands(seed, monkeypatch):
    rng, max_area = np.random.default_rng(seed), 3 + seed
    labels = vgcn.segment(rng.integers(0, 256, (90, 70), np.uint8), 120, compactness=1)
    probabilities = rng.dirichlet([1, 1, 1], 120).astype(np.float32)

    def smooth_map(speck_area):
        smoothed, is_used = smoothing.smooth_classes(labels, probabilities, 2, speck_area, 1)
        return probabilities[is_used].argmax(axis=1)[smoothed] + 1

    def count_specks(classes):
        return np.sum(np.bincount(measure.label(classes, connectivity=1).ravel())[1:] <= max_area)

    raw, cleaned = smooth_map(0), smooth_map(max_area)
    assert count_specks(raw) > 10
    assert count_specks(cleaned) == 0
    assert np.mean(raw == cleaned) > 0.9
    monkeypatch.setattr(smoothing, "PIXEL_CHUNK_SIZE", 900)
    np.testing.assert_array_equal(smooth_map(max_area), cleaned)


def test_crop_matches_the_subgraph_of_pyg():
    images = [make_blob_image(20, 20), make_blob_image(60, 80)]
    graphs = vgcn.images_to_graphs(images, n_segments=200)
    crop, graph = crops.Crop.from_graph(graphs, 1, Box(10, 20, 40, 60)), graphs[1]
    is_inside = shapely.intersects_xy(shapely.box(20, 10, 60, 40), *graph.pos.T)
    expected = subgraph(torch.tensor(is_inside), torch.tensor(graph.pairs.T).long(), None, True)[0]
    np.testing.assert_array_equal(crop.node_rows, 200 + np.flatnonzero(is_inside))
    np.testing.assert_array_equal(crop.pairs, expected.T)
    pos = crops.gather_crops(graphs, [crop]).arrays.pos
    np.testing.assert_allclose(pos, graph.pos[is_inside] - (20, 10), atol=1e-5)


def test_network_tiles_cover_every_node(monkeypatch):
    monkeypatch.setattr(crops, "NETWORK_TILE_SIDE", 12)
    monkeypatch.setattr(crops, "HALO", 2)
    images = [make_blob_image(9, 9), make_blob_image(120, 170)]
    graphs, node_counts = vgcn.images_to_graphs(images, region_size=4), []

    def get_features(batch):
        node_counts.append(len(batch.x))
        return batch.x

    outputs = infer_nodes(get_features, graphs, 1, 5, choose_hardware("cpu", "fp32"))
    np.testing.assert_array_equal(outputs, graphs[1].x)
    assert max(node_counts) < len(outputs) / 5


def test_unpooling_gives_each_node_the_row_of_its_parent():
    graphs = vgcn.images_to_graphs([make_blob_image(), make_blob_image(seed=1)])
    level = GraphLevel.from_batch(collate(graphs, np.arange(2)))
    coarse_level, members = level.pooled
    parents = level.unpooling.apply(torch.arange(len(coarse_level.pos))[:, None].float())[:, 0]
    offsets, nodes, _ = members.csr
    for parent in range(len(coarse_level.pos)):
        assert set(parents[nodes[offsets[parent] : offsets[parent + 1]]].tolist()) == {parent}
