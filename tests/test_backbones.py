"""Backbone features, tested with tiny random backbones and once with DINOv2-small."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image
from rasterio.enums import ColorInterp
from scipy import ndimage, stats
from sklearn.base import clone

import vgcn
from tests.backbones.helpers import (
    NETWORK_CONFIGS,
    assert_device_matches_onnx_runtime,
    make_square_dataset,
    write_backbone,
)
from tests.conftest import HUB_ENVIRONMENT
from tests.synthetic_images import make_blob_image, make_patch_image, write_scene
from vgcn._cluster import run_tasks
from vgcn.backbones import fetch
from vgcn.backbones.runtime import Backbone
from vgcn.planning import backbone_selection
from vgcn.prediction.attribution import _localise_probe_logits
from vgcn.training import checkpoint
from vgcn.training.exemplars import find_exemplars

IMAGENET_MEAN, IMAGENET_STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


@pytest.mark.parametrize("kind", NETWORK_CONFIGS)
def test_region_features_match_pooled_transformers_patches(kind, tmp_path):
    model, image = write_backbone(tmp_path, kind), make_blob_image(224, 224)
    graph = vgcn.image_to_graph(image, 30, backbone=tmp_path)
    with torch.no_grad():
        x = torch.from_numpy((image / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD).permute(
            2, 0, 1
        )
        (rows,) = model(x[None]).last_hidden_state.numpy()
    grid_side = int(len(rows) ** 0.5)
    grid = rows.transpose(1, 2, 0) if rows.ndim == 3 else rows[1:].reshape(grid_side, grid_side, -1)
    pixels = grid.repeat(224 // len(grid), 0).repeat(224 // len(grid), 1)
    expected = np.array([pixels[graph.labels == region].mean(axis=0) for region in range(30)])
    np.testing.assert_allclose(graph.x[:, 5:], expected, atol=0.03 * abs(expected).max())
    token = grid.mean(axis=(0, 1)) if rows.ndim == 3 else rows[0]
    np.testing.assert_allclose(graph.embedding, np.r_[token, grid.mean(axis=(0, 1))], atol=0.06)
    np.testing.assert_array_equal(graph.x[:, :5], vgcn.image_to_graph(image, 30).x)
    assert graph.feature_names[4:6] == ["pos_y", "backbone_1"]


@pytest.mark.parametrize(("kind", "depths"), [("Dinov2", 2), ("ViT", 2), ("ResNet", 1)])
def test_transformer_features_include_middle_block(kind, depths, tmp_path):
    model, image = write_backbone(tmp_path, kind), make_blob_image(224, 224)
    backbone = fetch.open_backbone(str(tmp_path))
    features = backbone.run(image)
    assert_device_matches_onnx_runtime(backbone)
    assert (backbone.depths, features.shape[1]) == (depths, 32 * depths)
    if depths == 2:
        with torch.no_grad():
            x = torch.from_numpy((image / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD).permute(
                2, 0, 1
            )
            (middle,) = model(x[None], output_hidden_states=True).hidden_states[1].numpy()
        np.testing.assert_allclose(features[:, 32:], stats.zscore(middle, axis=1), atol=0.06)


def test_sliding_window_patches_align_with_image(tiny_backbone, backbone_calls, monkeypatch):
    vgcn.image_to_graph(make_blob_image(), backbone=tiny_backbone)

    def run_mean_colours(self, pixels, threads):
        """Mock `Backbone.run`. The first three features are each patch's mean colour."""
        backbone_calls.append(pixels.shape)
        means = pixels.reshape(len(pixels) // 14, 14, -1, 14, 3).mean(axis=(1, 3)).reshape(-1, 3)
        return np.pad(means, [(1, 0), (0, 29)]).astype(np.float16)

    monkeypatch.setattr(Backbone, "run", run_mean_colours)
    image = ndimage.gaussian_filter(make_blob_image(701, 1003), (25, 25, 0))
    backbone_calls.clear()
    graph = vgcn.image_to_graph(image, region_size=12, backbone=tiny_backbone)
    patches = np.asarray(Image.fromarray(image).resize((60, 42), Image.Resampling.BOX))
    np.testing.assert_allclose(graph.x[:, 5:8], graph.pool(patches), atol=2)
    assert (len(backbone_calls), len(set(backbone_calls))) == (6, 1)

    mask = np.zeros(image.shape[:2], bool)
    mask[:100, :100] = True
    backbone_calls.clear()
    vgcn.image_to_graph(image, region_size=12, backbone=tiny_backbone, mask=mask)
    assert len(backbone_calls) == 1


def test_streamed_slide_matches_in_memory_features(tiny_backbone, tmp_path, monkeypatch):
    path = write_scene(tmp_path / "a.tif", make_blob_image(600, 500))
    in_memory = vgcn.image_to_graph(path, region_size=24, backbone=tiny_backbone)
    monkeypatch.setattr("vgcn.io.source.MAX_IN_MEMORY_PIXELS", 1000)
    monkeypatch.setattr("vgcn.io.source.MAX_STRIP_VALUES", 1000)
    streamed = vgcn.image_to_graph(path, region_size=24, backbone=tiny_backbone)
    assert not isinstance(streamed.labels, np.ndarray)
    np.testing.assert_allclose(streamed.x, in_memory.x, atol=1e-4)


def test_embedding_is_invariant_to_dtype_and_masked_pixels(tiny_backbone):
    def compute_embedding(image):
        return vgcn.image_to_graph(image, 9, backbone=tiny_backbone).embedding

    image, is_masked = make_blob_image(70, 70), np.zeros((70, 70, 3), bool)
    np.testing.assert_array_equal(
        compute_embedding(image), compute_embedding(image * np.uint16(257))
    )
    np.testing.assert_array_equal(
        compute_embedding(image[..., 0]), compute_embedding(image[..., [0, 0, 0]])
    )
    is_masked[:20] = True
    other = np.where(is_masked, 255 - image, image)
    np.testing.assert_array_equal(
        *(compute_embedding(np.ma.masked_array(x, is_masked)) for x in (image, other))
    )


def test_rgb_bands_follow_colour_interpretation(tiny_backbone, tmp_path):
    image = make_blob_image(70, 70)
    path = write_scene(tmp_path / "a.tif", np.dstack([image[..., :2] // 3, image[..., ::-1]]))
    with pytest.raises(ValueError, match=r"5 bands.*bands="):
        vgcn.image_to_graph(path, backbone=tiny_backbone)
    expected = vgcn.image_to_graph(image, backbone=tiny_backbone).embedding
    selected = vgcn.image_to_graph(path, backbone=tiny_backbone, bands=(5, 4, 3))
    np.testing.assert_array_equal(selected.embedding, expected)
    with rasterio.open(path, "r+") as file:
        file.colorinterp = [ColorInterp[c] for c in ("gray", "undefined", "blue", "green", "red")]
    np.testing.assert_array_equal(
        vgcn.image_to_graph(path, backbone=tiny_backbone).embedding, expected
    )


def test_graph_set_with_backbone_round_trips_and_trains(tiny_backbone, tmp_path):
    images, y = make_square_dataset(40)
    graphs = vgcn.images_to_graphs(images, y, 16, backbone=tiny_backbone)
    np.testing.assert_array_equal(
        graphs[7].x, vgcn.image_to_graph(images[7], 16, backbone=tiny_backbone).x
    )
    float_graph = vgcn.ToVoronoiGraph(16, backbone=tiny_backbone)(images[7].astype(np.float32))
    np.testing.assert_allclose(float_graph.x[:, 3:], graphs[7].x[:, 5:], atol=1e-5)
    assert graphs.to_pyg()[0].embedding.shape == (1, 64)
    graphs.save(tmp_path / "a.safetensors")
    vgcn.build_shards(images, tmp_path / "shards", y, 16, backbone=tiny_backbone)
    for loaded in map(vgcn.load_graphs, (tmp_path / "a.safetensors", tmp_path / "shards")):
        assert loaded.settings == graphs.settings
        np.testing.assert_array_equal(loaded.arrays.embeddings, graphs.arrays.embeddings)
    model = vgcn.VGCNClassifier(epochs=2, random_state=0, precision="fp32").fit(loaded)
    assert model.backbone_ == tiny_backbone
    np.testing.assert_allclose(model.predict_proba(graphs), model.predict_proba(images), atol=1e-4)
    with pytest.raises(ValueError, match="built with backbone='none'"):
        vgcn.VGCNClassifier(backbone=tiny_backbone).fit(vgcn.images_to_graphs(images, y))


@pytest.fixture(scope="module")
def ensemble(tiny_backbone):
    options = {"preset": "fast", "epochs": 2, "precision": "fp32", "random_state": 0}
    return vgcn.VGCNClassifier(backbone=tiny_backbone, **options).fit(*make_square_dataset(60))


def test_model_file_predicts_without_backbone_source(tiny_backbone, ensemble, tmp_path):
    images, y = make_square_dataset(10, 1)
    ensemble.save(tmp_path)
    np.save(tmp_path / "images.npy", images)
    code = (
        "import sys, numpy, vgcn; model = vgcn.load_model('.', precision='fp32');"
        "print(model.predict_proba(numpy.load('images.npy')).tolist());"
        "assert not {'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    shutil.move(tiny_backbone, tmp_path / "moved")
    try:
        environment = os.environ | {"VGCN_DATA": str(tmp_path / "empty")}
        output = subprocess.check_output(
            [sys.executable, "-c", code], cwd=tmp_path, env=environment
        )
    finally:
        shutil.move(tmp_path / "moved", tiny_backbone)
    np.testing.assert_allclose(json.loads(output), ensemble.predict_proba(images), atol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ensemble)).predict(images), y)


def test_explain_map_and_stream_support_backbone(ensemble):
    images, y = make_square_dataset(6, 2)
    for image in images:
        explanation = ensemble.explain(image)
        masked_graphs = ensemble.prepare_inputs(vgcn.GraphSet.of(explanation.graph))[[0, 0]]
        order, trained = np.argsort(-explanation.contributions), ensemble.trained_
        masked_rows = order[:13], order[2::5]
        for x, rows in zip(np.split(masked_graphs.arrays.x, 2), masked_rows, strict=True):
            x[rows] = trained.feature_mean
        logits = ensemble._infer(masked_graphs, trained.compute_logits).numpy()
        # The probe reads the image's embedding, so remove the masked regions' terms from it too.
        terms = _localise_probe_logits(trained, explanation.graph).numpy() - trained.probe_mean
        logits = logits - [terms[rows].sum(axis=0) / len(terms) for rows in masked_rows]
        without_top, without_some = logits[:, explanation.label] - logits[:, 1 - explanation.label]
        assert without_top < without_some - 0.1
    expected = ensemble.predict_proba(images)
    np.testing.assert_allclose(
        [f.probabilities for f in ensemble.stream(images)], expected, atol=1e-5
    )
    class_indices = ensemble.map(np.vstack(images[[0, 2, 1, 3]]), level=0).class_indices()
    assert class_indices[[10, -10], 32].tolist() == [0, 1]
    assert ensemble.transform(images).shape[1] > 64
    assert ensemble.score(images, y) == 1


def test_resume_reuses_cached_features_and_backbone(
    tiny_backbone, backbone_calls, tmp_path, monkeypatch
):
    images, y = make_square_dataset(30, 3)
    checkpoint_path, save = tmp_path / "c.safetensors", checkpoint.Checkpoint.save
    model = vgcn.VGCNClassifier(backbone=tiny_backbone, preset="fast", epochs=2, random_state=0)
    fetch.open_backbone(tiny_backbone)
    backbone_calls.clear()
    clone(model).fit(images[:20], y[:20])
    assert len(backbone_calls) == 20

    def save_and_interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "save", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.fit(images, y, checkpoint=checkpoint_path)
    assert (
        model.set_params(backbone="auto").fit(images, y, checkpoint=checkpoint_path).backbone_
        == tiny_backbone
    )
    assert len(backbone_calls) == 30


def test_auto_selects_backbone_only_if_score_improves(tiny_backbone, backbone_calls, monkeypatch):
    monkeypatch.setattr(backbone_selection, "DEFAULT_BACKBONE", tiny_backbone)
    fetch.open_backbone(tiny_backbone)
    backbone_calls.clear()
    (images, y), model = (
        make_square_dataset(40, 4),
        vgcn.VGCNClassifier(preset="fast", random_state=0),
    )
    assert (model.fit(images, y).backbone_, backbone_calls) == (None, [])
    assert "no gain" in model.plan_.reasons["backbone"]

    def run_corner_detector(self, pixels, threads):
        """Mock `Backbone.run`. Feature 0 is the brighter corner, which pooled statistics lack."""
        rows = np.zeros((145, 32), np.float16)
        rows[:, 0] = np.sign(pixels[:9, :9].mean() - pixels[-9:, -9:].mean())
        return rows

    monkeypatch.setattr(Backbone, "run", run_corner_detector)
    noise = np.random.default_rng(0).integers(0, 256, (120, 64, 64, 3), np.uint8)
    y = np.arange(120) % 2
    noise[y == 1, :4, :4], noise[y == 1, -4:, -4:] = 200, 50
    noise[y == 0, :4, :4], noise[y == 0, -4:, -4:] = 50, 200
    model.fit(noise[:80], y[:80])
    assert (model.backbone_, model.history_, model.score(noise[80:], y[80:])) == (
        tiny_backbone,
        [],
        1,
    )
    model.fit(noise[:, 1:], np.arange(120) // 60)
    assert model.backbone_ is None
    assert "under 64x64 pixels" in model.plan_.reasons["backbone"]


def test_offline_auto_reports_reason_and_named_backbone_raises(tmp_path, vgcn_cli):
    for i, image in enumerate(make_square_dataset(24)[0]):
        (tmp_path / "data" / "ab"[i // 12]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "data" / "ab"[i // 12] / f"{i}.png")
    arguments = (
        "train",
        tmp_path / "data",
        "-o",
        tmp_path / "run",
        "--preset",
        "fast",
        "--epochs",
        1,
    )
    assert "some/model is not a directory" in vgcn_cli(*arguments, "--backbone", "some/model")[0]
    status, (summary,) = vgcn_cli(*arguments, "--json")
    assert (status, summary["backbone"]) == (0, None)
    assert "unreachable" in summary["backbone_note"]
    assert "unreachable" in (tmp_path / "run/report.html").read_text()


def test_commands_support_backbone(tiny_backbone, tmp_path, vgcn_cli):
    for i, (image, label) in enumerate(zip(*make_square_dataset(40), strict=True)):
        (tmp_path / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"data/{label}/{i}.png")
    data, run = tmp_path / "data", tmp_path / "run"
    arguments = "--backbone", tiny_backbone, "--json"
    (summary,) = vgcn_cli("train", data, "-o", run, "--folds", 2, "--preset", "fast", *arguments)[1]
    assert (summary["backbone"], summary["test_accuracy"], summary["cv_accuracy"]) == (
        tiny_backbone,
        1,
        1,
    )
    assert vgcn_cli("evaluate", run, data, "--json")[1][0]["images"] == summary["images"]["test"]
    assert vgcn_cli("graph", data, "-o", tmp_path / "a.safetensors", *arguments)[0] == 0
    assert vgcn.load_graphs(tmp_path / "a.safetensors").num_features == 5 + 32


def test_pickled_weights_and_remote_code_are_rejected(tmp_path):
    torch.save(write_backbone(tmp_path, "ViT").state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").rename(tmp_path / "backup")
    with pytest.raises(ValueError, match="cannot serve as a backbone"):
        vgcn.image_to_graph(make_blob_image(), backbone=tmp_path)
    (tmp_path / "backup").rename(tmp_path / "model.safetensors")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.B"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="cannot serve as a backbone"):
        vgcn.image_to_graph(make_blob_image(), backbone=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("options", [{}, {"epochs": 2}])
def test_segmenter_with_backbone_save_load_round_trip(tiny_backbone, options, tmp_path):
    image, mask = make_patch_image(0, 96, 96)
    scribbles = np.full_like(mask, -1)
    scribbles[10::30, 8:88] = mask[10::30, 8:88]
    model = vgcn.VGCNSegmenter(backbone=tiny_backbone, preset="fast", random_state=0, **options)
    model.fit(image, scribbles).save(tmp_path)
    assert np.mean(model.predict(image) == mask) > 0.9
    loaded = vgcn.load_model(tmp_path)
    assert (loaded.backbone_, bool(loaded.history_)) == (Path(tiny_backbone).name, bool(options))
    assert loaded.settings_.pretrained.feature_width == (64 if options else 32)
    np.testing.assert_array_equal(loaded.predict_proba(image), model.predict_proba(image))


def test_map_averages_two_region_sizes_with_one_backbone_pass(
    tiny_backbone, backbone_calls, tmp_path, monkeypatch
):
    image, mask = make_patch_image(0, 160, 160)
    model = vgcn.VGCNSegmenter(backbone=tiny_backbone, region_size=10, epochs=1, precision="fp32")
    trained = model.fit(image, mask).trained_
    trained.plan = plan = replace(trained.plan, recipe=replace(trained.plan.recipe, smooth=False))
    backbone_calls.clear()
    class_map, call_count = model.map(image), len(backbone_calls)
    with monkeypatch.context() as patch:
        patch.setattr("vgcn.io.source.MAX_IN_MEMORY_PIXELS", 1000)
        streamed = model.predict_proba(write_scene(tmp_path / "a.tif", image))
    np.testing.assert_allclose(streamed, class_map.probabilities[class_map.regions()], atol=1e-4)

    recipe, single_scale = replace(plan.recipe, finer=0), []
    for size in (10, 6):
        settings = replace(plan.settings, region_size=size)
        model.trained_ = replace(trained, plan=replace(plan, recipe=recipe, settings=settings))
        backbone_calls.clear()
        single_scale.append(model.predict_proba(image)[..., 0])
        assert len(backbone_calls) == call_count
    expected = ndimage.mean(
        np.mean(single_scale, 0), class_map.regions(), range(len(class_map.probabilities))
    )
    np.testing.assert_allclose(class_map.probabilities[:, 0], expected, atol=1e-4)


def test_backbone_libraries_are_not_imported_without_backbone():
    code = (
        "import sys, numpy, vgcn; x = numpy.random.default_rng(0).random((8, 70, 70));"
        "vgcn.VGCNClassifier(backbone='none', epochs=1).fit(x, [0, 1] * 4).predict(x);"
        "print([n for n in ('transformers', 'huggingface_hub', 'onnxruntime') if n in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_mil_model_locates_small_lesion(tmp_path, monkeypatch):
    monkeypatch.setattr("vgcn.nn.defaults.LARGE_IMAGE_SIDE", 100)
    rng, y = np.random.default_rng(0), np.arange(60) % 2
    tiles = rng.integers(0, 160, (60, 16, 16, 3), np.uint8)
    corners = rng.integers(0, 14, (60, 2))
    for image, (top, left) in zip(tiles[1::2], corners[1::2], strict=True):
        image[top : top + 2, left : left + 2] = 220, 80, 80
    images = tiles.repeat(8, 1).repeat(8, 2) + rng.integers(0, 20, (60, 128, 128, 3), np.uint8)
    model = vgcn.VGCNClassifier(region_size=4, backbone="none", random_state=0)
    model.fit(images[:40], y[:40]).save(tmp_path)
    model = vgcn.load_model(tmp_path)
    assert (model.plan_.model, model.model) == ("vgcn-attend", "vgcn-geo")
    assert model.score(images[40:], y[40:]) >= 0.9
    explanations = [model.explain(image, 1) for image in images[41::2]]
    log_odds = np.log(explanations[0].probability / (1 - explanations[0].probability))
    assert explanations[0].unfamiliar or explanations[0].contributions.sum() == pytest.approx(
        log_odds, abs=0.1
    )
    top_positions = np.array([e.graph.pos[e.contributions.argmax(), ::-1] for e in explanations])
    assert np.mean(abs(top_positions - 8 * corners[41::2] - 8).max(axis=1) < 8) >= 0.8


def make_lesion_dataset(count):
    """Return images of random tiles, labels and lesion corners. A lesion has odd values."""
    rng, y = np.random.default_rng(0), np.arange(count) % 2
    images = (2 * rng.integers(0, 128, (count, 6, 6, 3), np.uint8)).repeat(28, 1).repeat(28, 2)
    corners = 28 * rng.integers(0, 6, (count, 2))
    for image, (top, left) in zip(images[1::2], corners[1::2], strict=True):
        image[top : top + 28, left : left + 28] += 1
    return images, y, corners


def run_lesion_detector(self, pixels, threads):
    """Mock `Backbone.run`. Features are pseudorandom, but similar for patches of odd values."""
    patches = pixels.reshape(len(pixels) // 14, 14, -1, 14, 3).swapaxes(1, 2).reshape(-1, 196, 3)
    rows = np.sin(patches[:, 105] @ np.random.default_rng(0).normal(size=(3, 32)))
    is_lesion = (patches % 2).mean(axis=(1, 2)) > 0.9
    rows[is_lesion] = 0.3 * rows[is_lesion] + np.resize([0.7, -0.7], 32)
    return np.vstack([np.zeros(32), rows]).astype(np.float16)


def test_exemplars_are_specific_to_one_class(tiny_backbone, monkeypatch):
    fetch.open_backbone(tiny_backbone)
    monkeypatch.setattr(Backbone, "run", run_lesion_detector)
    images, y, _ = make_lesion_dataset(60)
    graphs = vgcn.images_to_graphs(images, y, region_size=7, method="grid", backbone=tiny_backbone)
    exemplars = find_exemplars(graphs, 0)
    assert list(exemplars) == [1]
    assert (exemplars[1][0].numpy() @ np.resize([1, -1], 32) / 32**0.5 > 0.9).all()
    assert find_exemplars(graphs.labelled(np.arange(60) // 30), 0) == {}


def test_auto_selects_backbone_for_lesion_in_backbone_features(tiny_backbone, monkeypatch):
    fetch.open_backbone(tiny_backbone)
    monkeypatch.setattr(Backbone, "run", run_lesion_detector)
    monkeypatch.setattr(backbone_selection, "DEFAULT_BACKBONE", tiny_backbone)
    monkeypatch.setattr("vgcn.nn.defaults.LARGE_IMAGE_SIDE", 100)
    images, y, corners = make_lesion_dataset(100)
    model = vgcn.VGCNClassifier(region_size=7, preset="fast", random_state=0)
    model.fit(images[:80], y[:80])
    assert (model.backbone_, model.plan_.model) == (tiny_backbone, "vgcn-attend")
    assert model.score(images[80:], y[80:]) >= 0.9
    explanation = model.explain(images[81], 1)
    assert (
        abs(
            explanation.graph.pos[explanation.contributions.argmax(), ::-1] - corners[81] - 14
        ).max()
        < 14
    )


def test_slide_has_fixed_region_size_and_nodes_are_sampled_evenly(tmp_path):
    path = write_scene(tmp_path / "a.tif", np.zeros((2100, 2100, 3), np.uint8))
    settings = vgcn.VGCNClassifier().training_settings([path])
    assert (settings.region_size, settings.n_segments) == (64, None)
    graphs = vgcn.images_to_graphs(np.zeros((3, 300, 300), np.uint8), region_size=1, method="grid")
    rows = graphs.sample_nodes(np.arange(3), 0)
    assert np.bincount(rows // 300**2).tolist() == [22_500] * 3


def test_dinov2_separates_sample_photos(tmp_path):
    code = """if True:
        import sys, numpy as np, vgcn
        from sklearn.datasets import load_sample_images
        from vgcn.backbones.fetch import UnavailableError

        rng, (tower, flower) = np.random.default_rng(0), load_sample_images().images
        corners = rng.integers(0, 70, (24, 2))
        crops = [
            (flower[:, 160:] if i % 2 else tower[:, 40:])[60 + y :, x:][:260, :260]
            for i, (y, x) in enumerate(corners)
        ]
        try:
            model = vgcn.VGCNClassifier(backbone="facebook/dinov2-small", preset="fast")
            graphs = vgcn.images_to_graphs(crops, backbone="auto")
        except UnavailableError:
            sys.exit(77)
        tokens = graphs.arrays.embeddings[:, :384].astype(float)
        correlations = np.corrcoef(tokens)[0]
        assert graphs.num_features == 389
        assert correlations[::2].min() > 0.5 > correlations[1::2].max()
        assert model.fit(crops[:16], np.arange(16) % 2).score(crops[16:], np.arange(8) % 2) == 1
    """
    environment = os.environ | HUB_ENVIRONMENT | {"VGCN_DATA": str(tmp_path)}
    environment = {name: value for name, value in environment.items() if value is not None}
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    if process.returncode == 77:
        pytest.skip("Hugging Face is unreachable.")
    assert process.returncode == 0, process.stderr.decode()


def test_backbone_joins_an_interactive_session_without_blocking(
    tiny_backbone, tmp_path, monkeypatch
):
    gate, run = threading.Event(), Backbone.run
    monkeypatch.setattr(Backbone, "run", lambda *arguments: gate.wait(60) and run(*arguments))
    image, mask = make_patch_image(0, 96, 128)
    editor = vgcn.InteractiveSegmenter(image, backbone=tiny_backbone)
    for y, x in np.ndindex(6, 8):
        editor.add_stroke([(16 * x + 8.5, 16 * y + 8.5)], str(mask[16 * y + 8, 16 * x + 8]), 2)
    editor.predict_window()
    before = editor.get_status()
    gate.set()
    assert editor.wait_until_idle(120)
    after = editor.get_status()
    assert (before.uses_backbone, after.uses_backbone, after.error) == (False, True, None)
    assert after.version > before.version
    editor.export_segmenter().save(tmp_path)
    model = vgcn.load_model(tmp_path)
    assert model.backbone_
    assert np.mean(model.predict(image) == model.classes_[editor.predict_window()]) > 0.95


def test_shard_tasks_do_not_hold_the_backbone(tiny_backbone, tmp_path, monkeypatch):
    calls = []

    def record_tasks(tasks, scheduler, threads, extractor):
        tasks = list(tasks)
        calls.append((len(pickle.dumps(tasks)), extractor.backbone.program.nbytes))
        return run_tasks(tasks, scheduler, threads, extractor)

    monkeypatch.setattr("vgcn.graphs.shards.run_tasks", record_tasks)
    vgcn.build_shards([make_blob_image(64, 64)], tmp_path, n_segments=16, backbone=tiny_backbone)
    ((task_size, backbone_size),) = calls
    assert task_size < backbone_size
    assert vgcn.load_graphs(tmp_path).arrays.embeddings.shape == (1, 64)
