"""Files written by a release must load in every later one. Never regenerate tests/released."""

import json
from pathlib import Path

import numpy as np
import pytest

import vgcn

FORMAT_1_DIRECTORY = Path(__file__).parent / "released" / "1"
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("2")
FORMAT_3_DIRECTORY = FORMAT_1_DIRECTORY.with_name("3")
FORMAT_4_DIRECTORY = FORMAT_1_DIRECTORY.with_name("4")
FORMAT_5_DIRECTORY = FORMAT_1_DIRECTORY.with_name("5")
FORMAT_6_DIRECTORY = FORMAT_1_DIRECTORY.with_name("6")
EXPECTED = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())
IMAGES = np.array(EXPECTED["images"], np.uint8)


@pytest.mark.parametrize("name", ["vgcn-geo", "vgcn-gat", "vgcn-gcn"])
def test_format_1_models_reproduce_predictions(name):
    model = vgcn.load_model(FORMAT_1_DIRECTORY / f"{name}.safetensors", precision="fp32")
    assert model.classes_.tolist() == ["flat", "upright"]
    np.testing.assert_allclose(model.predict_proba(IMAGES), EXPECTED[name], atol=1e-4)


def test_format_1_graph_set_matches_rebuilt_graphs():
    saved = vgcn.load_graphs(FORMAT_1_DIRECTORY / "graphs.safetensors")
    assert saved.targets.tolist() == ["flat", "upright", "flat"]
    assert (saved.paths, saved.groups) == (["a.png", "é.png", "c.png"], ["p", "q", "q"])
    assert saved.splits.tolist() == [0, 1, 2]
    built = vgcn.images_to_graphs(IMAGES, settings=saved.settings, keep_labels=True)
    for a, b in zip(saved, built, strict=True):
        for name in ("x", "pos", "edge_index", "edge_attr", "labels"):
            np.testing.assert_allclose(getattr(a, name), getattr(b, name), atol=1e-6)


def make_wave_image():
    y, x = np.mgrid[:150, :170]
    return (np.dstack([x * y // 40, x + 2 * y, (x - y) ** 2 // 90]) % 256).astype(np.uint8)


def test_format_1_settings_disable_downsampling():
    settings = vgcn.load_graphs(FORMAT_1_DIRECTORY / "graphs.safetensors").settings
    grey = make_wave_image()[..., 0]
    expected = vgcn.segment(grey, settings.n_segments, coarse=False)
    np.testing.assert_array_equal(vgcn.segment(grey, settings=settings), expected)
    assert (vgcn.segment(grey, settings.n_segments) != expected).any()


@pytest.mark.parametrize("name", ["vgcn-geo", "hgnn", "sgcn", "togl", "wavemesh"])
def test_format_2_models_reproduce_predictions(name):
    model = vgcn.load_model(FORMAT_2_DIRECTORY / f"{name}.safetensors", precision="fp32")
    assert (model.settings_.pixel_size, model.settings_.pixel_format.tile_shape) == (0.5, (16, 16))
    expected = json.loads((FORMAT_2_DIRECTORY / "expected.json").read_text())[name]
    np.testing.assert_allclose(model.predict_proba(IMAGES), expected, atol=1e-4)


def test_format_2_shards_match_rebuilt_graphs():
    saved = vgcn.load_graphs(FORMAT_2_DIRECTORY / "shards")
    assert saved.targets.tolist() == ["a", "b"]
    built = vgcn.images_to_graphs(
        [make_wave_image(), make_wave_image()[::-1]], settings=saved.settings
    )
    for actual, expected in zip(saved.arrays[:6], built.arrays[:6], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def make_reflectance_images():
    """Return three 4-band images, at twice the model's training size."""
    bands = (
        np.dstack([make_wave_image(), make_wave_image()[::-1, :, :1]]).astype(np.float32) * 7 + 300
    )
    return [bands[top : top + 48, 40:88] for top in (0, 50, 100)]


def test_format_3_model_reproduces_assessment():
    model = vgcn.load_model(FORMAT_3_DIRECTORY, precision="fp32")
    expected, settings = (
        json.loads((FORMAT_3_DIRECTORY / "expected.json").read_text()),
        model.settings_,
    )
    assert (settings.bands, settings.working_size, settings.algorithm_version) == ((4, 1, 2), 24, 4)
    images = [*make_reflectance_images(), np.full((24, 24, 4), 1500, np.float32)]
    probabilities, unfamiliar = model.assess(images)
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)
    assert unfamiliar.tolist() == [False, False, False, True]
    in_training = model.graphs(images).match_identities(model.trained_.training_identities)
    assert in_training.tolist() == [True, True, False, False]


def test_format_3_graph_set_matches_rebuilt_graphs():
    saved = vgcn.load_graphs(FORMAT_3_DIRECTORY / "graphs.safetensors")
    assert (saved.targets.tolist(), saved.splits.tolist()) == (["a", "b", "a"], [0, 3, 2])
    images = [make_wave_image(), make_wave_image()[::-1], make_wave_image()[:90, :70]]
    built = vgcn.images_to_graphs(images, settings=saved.settings)
    for actual, expected in zip(saved.arrays[:6], built.arrays[:6], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_array_equal(saved.identities, built.identities)
    assert saved.copies.pairs.tolist() == [[0, 1]]


def test_format_3_segmenter_reproduces_predictions():
    model = vgcn.load_model(FORMAT_3_DIRECTORY / "segmenter.safetensors", precision="fp32")
    expected = json.loads((FORMAT_3_DIRECTORY / "expected.json").read_text())["segmenter"]
    assert (model.classes_.tolist(), model.legend_.values) == ([3, 7], (3, 7))
    np.testing.assert_allclose(
        model.predict_proba(make_wave_image())[20::50, 20::60, 0], expected, atol=1e-4
    )


@pytest.mark.parametrize("name", ["joined", "attend", "hops", "regions"])
def test_format_4_backbone_models_reproduce_predictions(name):
    model = vgcn.load_model(FORMAT_4_DIRECTORY / f"{name}.safetensors", precision="fp32")
    if isinstance(model, vgcn.VGCNSegmenter):
        actual = model.predict_proba(make_wave_image())[20::50, 20::60, 0]
    else:
        crops = [make_wave_image()[5:69, left : left + 64] for left in (10, 50, 90)]
        actual = model.predict_proba(crops)[:, 0]
    # The tolerance allows for CPUs that round the backbone's int8 arithmetic differently.
    expected = json.loads((FORMAT_4_DIRECTORY / "expected.json").read_text())[name]
    np.testing.assert_allclose(actual, expected, atol=5e-3)
    assert model.backbone_ == "tiny"
    if not isinstance(model, vgcn.VGCNSegmenter):
        assert model.explain(make_wave_image()[5:69, 10:74]).contributions.sum() > 0


def test_format_5_segmenter_reproduces_predictions():
    model = vgcn.load_model(FORMAT_5_DIRECTORY, precision="fp32")
    assert model.settings_.pretrained.feature_width == 2 * model.trained_.extractor.backbone.width
    expected = json.loads((FORMAT_5_DIRECTORY / "expected.json").read_text())
    np.testing.assert_allclose(
        model.predict_proba(make_wave_image())[20::50, 20::60, 0], expected, atol=5e-3
    )


def test_format_4_graph_set_matches_rebuilt_graph():
    (saved,) = vgcn.load_graphs(FORMAT_4_DIRECTORY / "graphs.safetensors")
    built = vgcn.image_to_graph(make_wave_image(), settings=saved.settings.changed(backbone=None))
    np.testing.assert_allclose(saved.x[:, :5], built.x, atol=1e-6)
    areas = np.bincount(built.labels.ravel())
    np.testing.assert_allclose(np.average(saved.x[:, 5:], 0, areas), saved.embedding[8:], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "model_name", "classes"),
    [
        ("spectral", "vgcn-spectral", [3, 7]),
        ("hops", "vgcn-hops", [3, 7]),
        ("corrected", "vgcn-corrected", ["3", "7", "new"]),
    ],
)
def test_format_6_segmenters_reproduce_predictions(name, model_name, classes):
    model = vgcn.load_model(FORMAT_6_DIRECTORY / f"{name}.safetensors", precision="fp32")
    assert (model.plan_.model, model.classes_.tolist()) == (model_name, classes)
    expected = json.loads((FORMAT_6_DIRECTORY / "expected.json").read_text())[name]
    # A spectral map rounds its probabilities to steps of 0.02.
    tolerance = 0.021 if name == "spectral" else 1e-3
    actual = model.predict_proba(make_wave_image())[20::50, 20::60, 0]
    np.testing.assert_allclose(actual, expected, atol=tolerance)
    assert model.trained_.training_ground.list_infos()[0].full_shape == (150, 170)
    assert model.map(np.full((150, 170, 3), (255, 0, 255), np.uint8)).unfamiliar_share() > 0.9


def test_format_6_classifier_reproduces_predictions():
    model = vgcn.load_model(FORMAT_6_DIRECTORY / "classifier.safetensors", precision="fp32")
    crops = [make_wave_image()[:32, left : left + 32] for left in (5, 45, 90, 130)]
    expected = json.loads((FORMAT_6_DIRECTORY / "expected.json").read_text())["classifier"]
    np.testing.assert_allclose(model.predict_proba(crops)[:, 0], expected, atol=1e-4)
    assert model.plan_.reasons
    assert model.trained_.training_hashes.shape == (24, 32)


def test_format_6_graph_set_matches_rebuilt_graph():
    graphs = vgcn.load_graphs(FORMAT_6_DIRECTORY / "graphs.safetensors")
    assert (graphs.settings.nodata, graphs.node_classes) == (0, [0, 1])
    built = vgcn.image_to_graph(make_wave_image(), settings=graphs.settings)
    np.testing.assert_allclose(graphs[0].x, built.x, atol=1e-6)
    mask = (np.indices((150, 170))[1] >= 80).astype(int)
    np.testing.assert_allclose(graphs[0].shares, built.targets(mask), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "areas", "confidences"),
    [
        ("instance", [235, 235, 237, 239, 249], [0.9445, 0.9412, 0.9371, 0.9394, 0.9345]),
        ("local-masks", [234, 248, 238, 244, 249], [0.9835, 0.9853, 0.9837, 0.9782, 0.9856]),
    ],
)
def test_format_6_instance_model_reproduces_objects(name, areas, confidences):
    y, x = np.mgrid[:48, :80]
    centres = (12, 12), (14, 27), (34, 20), (24, 50), (30, 64)
    distances = np.min([np.hypot(y - row, x - column) for row, column in centres], axis=0)
    image = np.where(distances < 9, 220 - 1.5 * distances**2, 30).astype(np.uint8)
    model = vgcn.load_model(FORMAT_6_DIRECTORY / f"{name}.safetensors", precision="fp32")
    table = model.predict_instances(image).table
    np.testing.assert_allclose(table["area_px"], areas, atol=2)
    np.testing.assert_allclose(table["confidence"], confidences, atol=5e-3)
