"""A region has the same features and logits in training and prediction, through any window."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

import vgcn
from tests.synthetic_images import make_patch_image, write_geojson
from vgcn.annotations.load import as_annotated_dataset
from vgcn.features.blocks import POSITION
from vgcn.graphs import crops, windows
from vgcn.nn.hardware import choose_hardware
from vgcn.nn.node_inference import infer_nodes
from vgcn.planning.segmentation import make_segmentation_data
from vgcn.prediction import region_predictor
from vgcn.training.annotated_images import list_annotated_windows
from vgcn.training.annotation_groups import Grouping
from vgcn.training.annotation_splits import complete_image_splits
from vgcn.training.loaded_images import load_images

HEIGHT, WIDTH = 200, 270
OPTIONS = {"region_size": 5, "precision": "fp32", "random_state": 0}


@pytest.fixture(scope="module", autouse=True)
def _small_tiles():
    """Give a small image 3x4 cells and 2x3 network tiles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "CELL_SIDE_RANGE", (64, 2048))
        patch.setattr(crops, "NETWORK_TILE_SIDE", 30)
        patch.setattr(crops, "HALO", 4)
        yield


@pytest.fixture(scope="module")
def scene():
    """An image with no-data and with glass beside its tissue, and its mask."""
    image, mask = make_patch_image(0, HEIGHT, WIDTH)
    image[:, 230:] = 245
    image = np.ma.masked_array(image)
    image[90:110, 50:75] = np.ma.masked
    return image, mask


@pytest.fixture(scope="module", params=["unet", "unet-fine-tissue", "hops"])
def model(request, scene):
    options = {
        "unet": {"preset": "fast", "epochs": 1},
        "unet-fine-tissue": {"preset": "fast", "epochs": 1, "mask": "tissue"},
        "hops": {"model": "vgcn-hops"},
    }
    model = vgcn.VGCNSegmenter(**OPTIONS, **options[request.param]).fit(*scene)
    if "fine" in request.param:  # As a model with a backbone does.
        model.trained_.plan = replace(model.plan_, recipe=replace(model.recipe_, finer=0.7))
    return model


@pytest.fixture(scope="module")
def whole_probabilities(model, scene):
    return model.predict_proba(scene[0])


def test_threads_do_not_change_the_map(model, scene, monkeypatch):
    monkeypatch.setattr(region_predictor, "MIN_THREADED_AREA", 0)
    image = np.ma.vstack([scene[0], scene[0]])  # Enough rows of cells to give each thread its own.
    results = []
    for thread_count in (1, 2):
        monkeypatch.setattr(model, "n_jobs", thread_count)
        results.append(model.predict_proba(image))
    np.testing.assert_allclose(*results, atol=1e-5)


@st.composite
def generate_windows(draw):
    left, top = draw(st.integers(0, WIDTH - 1)), draw(st.integers(0, HEIGHT - 1))
    return left, top, draw(st.integers(left + 1, WIDTH)), draw(st.integers(top + 1, HEIGHT))


def build_training_graphs(estimator, images, masks):
    request = estimator._make_request()
    dataset = load_images(as_annotated_dataset(images, masks), request)
    dataset = complete_image_splits(dataset, Grouping(dataset, 1), 0, 0, 0)
    return make_segmentation_data(dataset, request).graphs


def build_prediction_graphs(model, image):
    tiled = model._open_image(image, None, {})
    return tiled.build_window(tiled.bounds).graphs


def match_nodes(x, reference):
    """Return the node of ``reference`` at the position of each row of ``x``."""
    columns = reference.layout.get_columns(POSITION)
    return KDTree(reference.arrays.x[:, columns]).query(x[:, columns])[1]


@settings(max_examples=15)
@given(window=generate_windows())
def test_window_has_the_probabilities_of_the_whole_map(model, scene, whole_probabilities, window):
    left, top, right, bottom = window
    actual = model.predict_proba(scene[0], window=window)
    np.testing.assert_allclose(actual, whole_probabilities[top:bottom, left:right], atol=1e-4)


@settings(max_examples=10)
@given(window=generate_windows())
def test_training_features_match_prediction_wherever_the_labels_are(model, scene, window):
    (image, mask), (left, top, right, bottom) = scene, window
    labels = np.full_like(mask, -1)
    labels[top:bottom, left:right] = mask[top:bottom, left:right]
    labels[150:153, 100:110] = np.arange(10) // 5  # Two classes that lie on valid tissue.
    x = build_training_graphs(model, image, labels).arrays.x
    reference = build_prediction_graphs(model, image)
    np.testing.assert_allclose(x, reference.arrays.x[match_nodes(x, reference)], atol=1e-5)


def test_training_logits_match_prediction(model, scene):
    graphs, reference = (
        build_training_graphs(model, *scene),
        build_prediction_graphs(model, scene[0]),
    )
    hardware, function = choose_hardware("cpu", "fp32"), model.trained_.compute_logits
    expected = infer_nodes(function, reference, 0, 3, hardware)
    assert len(graphs) == 6
    for index, graph in enumerate(graphs):
        is_labelled = graphs.arrays.class_fractions[slice(*graphs.offsets[0, index : index + 2])]
        is_labelled = is_labelled.any(axis=1)
        actual = infer_nodes(function, graphs, index, 3, hardware)[is_labelled]
        nodes = match_nodes(graph.x[is_labelled], reference)
        np.testing.assert_allclose(actual, expected[nodes], atol=1e-3)


def test_positions_of_one_outlined_object_are_relative_to_the_image():
    images = [make_patch_image(seed, HEIGHT, WIDTH)[0] for seed in range(4)]
    mask = np.full((HEIGHT, WIDTH), -1)
    mask[170:190, 230:250] = np.arange(20) // 10
    graphs = build_training_graphs(vgcn.VGCNSegmenter(**OPTIONS), images, [mask] * 4)
    is_labelled = graphs.arrays.class_fractions.any(axis=1)
    positions = graphs.arrays.x[is_labelled, graphs.layout.get_columns(POSITION)]
    np.testing.assert_allclose(positions.mean(axis=0), (240 / WIDTH, 180 / HEIGHT), atol=0.02)


def test_tissue_threshold_is_that_of_the_whole_slide():
    image, mask = make_patch_image(0, HEIGHT, WIDTH)
    image[:, 200:] = 245
    image[:, :100] = image[:, :100] // 2 + 110  # Alone, this pale half would get another threshold.
    labels = np.where(np.indices(mask.shape).max(axis=0) < 40, mask, -1)
    model = vgcn.VGCNSegmenter(model="vgcn-hops", mask="tissue", **OPTIONS).fit(image, labels)
    x = build_training_graphs(model, image, labels).arrays.x
    reference = build_prediction_graphs(model, image)
    assert 0 < len(x) < len(reference.arrays.x) / 3
    np.testing.assert_allclose(x, reference.arrays.x[match_nodes(x, reference)], atol=1e-5)
    assert model.predict(image).mask[:, 220:].all()


def test_only_the_surroundings_of_annotations_are_built(tmp_path):
    boxes = [("a", shapely.box(100, 200, 150, 260)), ("b", shapely.box(3000, 3500, 3040, 3520))]
    image = np.zeros((4000, 4000), np.uint8)
    dataset = as_annotated_dataset(image, write_geojson(tmp_path / "a.geojson", boxes))
    dataset = load_images(dataset, vgcn.VGCNSegmenter()._make_request())
    cores = [box.intersect(tile) for tile, box in list_annotated_windows(dataset, 0, 4)]
    assert sum(box.area for box in cores) < 0.01 * image.size
    geometry, annotation = dataset.images[0].geometry, dataset.annotations[0]
    rasters = [annotation.rasterize_window(geometry, *box.ranges) for box in cores]
    assert sum(np.count_nonzero(raster.labels >= 0) for raster in rasters) == 3000 + 800


@pytest.mark.parametrize("window", [(0, 0, WIDTH + 1, 5), (5, 5, 5, 9), (-1, 0, 4, 4)])
def test_window_outside_the_image_is_rejected(model, scene, window):
    with pytest.raises(ValueError, match="window must be"):
        model.predict(scene[0], window=window)
