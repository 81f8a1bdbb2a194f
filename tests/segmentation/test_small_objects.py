"""Objects of a few pixels get finer regions, or a classifier of single pixels."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

import vgcn
from tests.synthetic_images import PATCH_COLOURS, make_patch_image
from vgcn.graphs import windows
from vgcn.prediction import pixel_map
from vgcn.prediction.ood_detection import RegionOODDetector


def render_mask(mask):
    noise = np.random.default_rng(0).normal(0, 10, (*mask.shape, 3))
    return (PATCH_COLOURS[mask] + noise).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def scene():
    """Six bands whose classes change every two pixels, their mask, and 150 labelled pixels."""
    rng = np.random.default_rng(0)
    mask = rng.integers(0, 4, (40, 50)).repeat(2, axis=0).repeat(2, axis=1)
    spectra = rng.uniform(1000, 3000, (4, 6))
    image = (spectra[mask] + rng.normal(0, 350, (*mask.shape, 6))).astype(np.int16)
    return image, mask, np.where(rng.random(mask.shape) < 150 / mask.size, mask, -1)


@pytest.fixture(scope="module")
def spectral_model(scene):
    return vgcn.VGCNSegmenter(random_state=0).fit(scene[0], scene[2])


@pytest.mark.parametrize("is_dense", [False, True])
def test_class_of_small_objects_is_mapped(is_dense):
    rows, columns = np.indices((400, 400))
    mask = np.where((rows % 80 < 4) & (columns % 80 < 4), 2, columns // 200)
    is_labelled = (mask == 2) | ((rows // 40 == 3) & (columns % 200 // 40 == 2))
    labels = mask if is_dense else np.where(is_labelled, mask, -1)
    options = {"epochs": 2, "preset": "fast"} if is_dense else {}
    model = vgcn.VGCNSegmenter(backbone="none", random_state=0, **options)
    predicted = model.fit(render_mask(mask), labels).predict(render_mask(mask))
    assert np.mean(predicted[mask == 2] == 2) > 0.7
    assert np.mean(predicted == mask) > 0.98


def test_spectral_model_is_selected_and_matches_a_forest(scene, spectral_model):
    image, mask, labels = scene
    forest = RandomForestClassifier(random_state=0).fit(image[labels >= 0], labels[labels >= 0])
    expected = forest.score(image.reshape(-1, 6), mask.ravel())
    assert spectral_model.plan_.model == "vgcn-spectral"
    assert 0.8 < expected <= np.mean(spectral_model.predict(image) == mask)


def test_spectral_standardisation_does_not_depend_on_the_drawn_classes(scene):
    image, _, labels = scene
    first, second = (
        vgcn.VGCNSegmenter(model="vgcn-spectral", region_size=2, random_state=0)
        .fit(image, np.where(np.isin(labels, classes), labels, -1))
        .trained_.model.encoder.mean[:6]
        for classes in ([0, 1], [2, 3])
    )
    np.testing.assert_allclose(first, second, atol=0.02)


def test_regions_are_kept_where_single_pixels_are_too_noisy():
    mask = make_patch_image(0, 120, 120)[1]
    rng = np.random.default_rng(0)
    image = (3000 + 300 * np.eye(6)[mask] + rng.normal(0, 300, (120, 120, 6))).astype(np.int16)
    labels = np.where(np.indices(mask.shape)[0] % 24 == 10, mask, -1)
    assert vgcn.VGCNSegmenter(random_state=0).fit(image, labels).plan_.model == "vgcn-hops"


def test_spectral_map_is_the_same_in_windows_strips_and_after_saving(
    scene, spectral_model, tmp_path, monkeypatch
):
    image = np.ma.masked_array(scene[0], False)
    image[:10] = np.ma.masked
    expected = spectral_model.predict_proba(image)
    assert not expected[:10].any()
    np.testing.assert_allclose(expected[10:].sum(axis=2), 1, atol=1e-6)
    spectral_model.save(tmp_path)
    monkeypatch.setattr(pixel_map, "STRIP_SIZE", 6 * 100 * 7)
    monkeypatch.setattr(windows, "MAX_IN_MEMORY_LABELS", 0)
    monkeypatch.setattr("vgcn.io.source.MAX_IN_MEMORY_PIXELS", 1000)
    loaded = vgcn.load_model(tmp_path)
    actual = loaded.predict_proba(image, window=(13, 5, 77, 60))
    assert np.mean(actual == expected[5:60, 13:77]) > 0.999  # Rounding can change a level.
    class_map = loaded.map(image)
    assert np.mean(class_map.class_indices()[10:] == expected[10:].argmax(axis=2)) > 0.999
    assert class_map.unfamiliar_share() < 0.05


def test_spectral_model_flags_another_season(scene, spectral_model):
    assert spectral_model.map(scene[0][..., ::-1] + 1500).unfamiliar_share() > 0.8


def test_spectral_model_rejects_a_graph_set(scene):
    graphs = vgcn.images_to_graphs([scene[0]], annotations=[scene[1]])
    with pytest.raises(ValueError, match="needs the images"):
        vgcn.VGCNSegmenter(model="vgcn-spectral").fit(graphs)


def test_ood_detector_reads_regions_of_the_training_size(monkeypatch):
    image, mask = make_patch_image(0, 192, 192)
    model = vgcn.VGCNSegmenter(backbone="none", region_size=8, epochs=1, random_state=0)
    trained = model.fit(image, mask).trained_
    trained.plan = replace(trained.plan, recipe=replace(trained.plan.recipe, finer=0.5))
    detect_regions, node_counts = RegionOODDetector.detect_regions, []

    def record_node_count(detector, x, *arguments):
        node_counts.append(len(x))
        return detect_regions(detector, x, *arguments)

    monkeypatch.setattr(RegionOODDetector, "detect_regions", record_node_count)
    class_map = model.map(np.hstack([image, 255 - image]))
    assert node_counts == [2 * (192 // 8) ** 2]
    assert class_map.unfamiliar_share() == pytest.approx(0.5, abs=0.05)
