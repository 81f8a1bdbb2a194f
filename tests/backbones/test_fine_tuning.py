"""Fine-tuning of a tiny random backbone, on the CPU and on the path that a GPU takes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import vgcn
from tests.backbones.helpers import make_blob_dataset, make_square_dataset, open_extractor
from vgcn.backbones import extractor as extractor_module
from vgcn.backbones.extractor import PatchGrid
from vgcn.backbones.runtime import Backbone
from vgcn.graphs.pooling import compute_pooling_matrix, pool_patches
from vgcn.nn.hardware import Hardware
from vgcn.nn.tunable_backbone import TunableBackbone
from vgcn.planning import backbone_selection, fine_tuning
from vgcn.storage.run_length_encoding import RunLengthArray
from vgcn.tiling import Box
from vgcn.training import fitting
from vgcn.training.checkpoint import Checkpoint
from vgcn.training.fine_tuning import JointSegmenter

CPU = Hardware(torch.device("cpu"), torch.float32)
OPTIONS = {"preset": "fast", "random_state": 0, "device": "cpu", "precision": "fp32"}
WINDOWS = list(make_square_dataset(2)[0][:, :56, :42])


@pytest.fixture
def tunable(tiny_backbone):
    return TunableBackbone(open_extractor(tiny_backbone), 0.5, 1.0, CPU, 1)


def run_mean_colours(backbone, windows):
    """Mock `TunableBackbone.forward`. The first three features are each patch's mean colour."""
    means = (w.reshape(len(w) // 14, 14, -1, 14, 3).mean(axis=(1, 3)) / 255 for w in windows)
    return [torch.tensor(np.pad(m.reshape(-1, 3), [(1, 0), (0, 61)])).float() for m in means]


def test_only_last_block_has_gradients(tunable):
    torch.stack(tunable(WINDOWS))[..., 0].square().sum().backward()
    assert len(tunable.weights) == 6
    assert all(weight.grad.any() for weight in tunable.parameters())


def test_frozen_layers_are_computed_once(tunable, monkeypatch):
    first = torch.stack(tunable(WINDOWS))
    monkeypatch.delattr(Backbone, "compute_outputs")
    assert torch.equal(torch.stack(tunable(WINDOWS)), first)
    tunable.prefix = None
    torch.testing.assert_close(torch.stack(tunable(WINDOWS)), first, atol=0.02, rtol=0)


def test_exported_program_has_updated_weights(tunable):
    original = tunable.extractor.backbone
    for weight in tunable.parameters():
        weight.data.normal_(generator=torch.Generator().manual_seed(0))
    exported, expected = tunable.export_extractor().backbone, tunable(WINDOWS)[0].detach().numpy()
    new_error, old_error = (
        abs(b.run(WINDOWS[0])[:, :32] - expected).mean() for b in (exported, original)
    )
    assert new_error < 0.1 * old_error
    assert len(exported.program) == len(original.program)


def test_updates_below_quantization_step_survive_export(tunable):
    graph, name = tunable.program.graph, tunable.weight_names[-1]
    weights, steps = graph.constants[name], graph.constants[graph.scale_names[name]]
    exported = graph.from_program(graph.export_with_weights({name: weights + 0.2 * steps}))
    assert np.mean((exported.constants[name] - weights) / steps) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("convert", [np.asarray, lambda labels: RunLengthArray(iter([labels]))])
def test_pooling_matrix_equals_pooling_of_patches(tiny_backbone, convert):
    (image,), _ = make_blob_dataset(1, 75)
    labels, box = vgcn.image_to_graph(image, 20).labels, Box.from_shape(image.shape)
    grid = PatchGrid(open_extractor(tiny_backbone), image.shape, lambda _: image, 1)
    matrix = compute_pooling_matrix(convert(labels), 20, box, grid, grid.windows.bounds)
    patches = grid.compute_patches(box, labels).reshape(-1, 32)
    np.testing.assert_allclose(matrix @ patches, pool_patches(labels, 20, grid, box), atol=1e-4)


def test_nodes_get_patches_of_their_own_pixels(tiny_backbone, monkeypatch):
    """This holds for a part of an image, across windows, and under flips of the windows."""
    checked_counts = []

    def check_features(network, sampler, *arguments, **keywords):
        if isinstance(network, JointSegmenter):
            network.symmetries, network.apply_matrix = range(8), lambda rows: rows[:, :3]
            x = network.compute_features(torch.from_numpy(sampler.graphs.arrays.x))
            assert (x[:, :3] - x[:, -3:]).abs().mean() < x[:, :3].std() / 10
            checked_counts.append(len(network.windows))
        return []

    monkeypatch.setattr(fitting, "_train_network", check_features)
    monkeypatch.setattr(TunableBackbone, "forward", run_mean_colours)
    monkeypatch.setattr("vgcn.graphs.backbone_features.WINDOW_SIDE", 196)
    y, x = np.mgrid[:600, :560]
    image = (128 + 100 * np.sin(np.stack([y / 30, x / 30, (x + y) / 50], 2))).astype(np.uint8)
    mask = np.where((y > 450) & (x > 400), image[..., 0] > 128, -1)
    options = OPTIONS | {"backbone": tiny_backbone, "fine_tune": True, "region_size": 8}
    vgcn.VGCNSegmenter(**options).fit(image, mask)
    assert checked_counts[0] > 1


def test_segmenter_save_load_round_trip(tiny_backbone, tmp_path):
    images, masks = make_blob_dataset(2)
    options = {"backbone": tiny_backbone, "fine_tune": True, "region_size": 8, "epochs": 1}
    model = vgcn.VGCNSegmenter(**options, **OPTIONS).fit(images, masks)
    assert model.score(images, masks) > 0.7
    assert model.trained_.extractor.backbone != open_extractor(tiny_backbone).backbone
    model.save(tmp_path)
    loaded = vgcn.load_model(tmp_path, device="cpu", precision="fp32")
    assert loaded.plan_.fine_tuning == model.plan_.fine_tuning
    np.testing.assert_array_equal(loaded.predict_proba(images[0]), model.predict_proba(images[0]))


def test_classifier_learns_and_rejects_frozen_graphs(tiny_backbone, tmp_path, monkeypatch):
    histories, train_network = [], fitting._train_network
    monkeypatch.setattr(fitting, "_train_network", lambda *a: histories.append(train_network(*a)))
    monkeypatch.setattr(backbone_selection, "DEFAULT_BACKBONE", tiny_backbone)
    images, y = make_square_dataset(16)
    model = vgcn.VGCNClassifier("vgcn-probe", fine_tune=True, n_segments=4, **OPTIONS).fit(
        images, y
    )
    assert histories[0][-1]["loss"] < histories[0][0]["loss"]
    model.save(tmp_path)
    loaded = vgcn.load_model(tmp_path, device="cpu", precision="fp32")
    for inputs in (images, loaded.graphs(images)):
        np.testing.assert_allclose(
            loaded.predict_proba(inputs), model.predict_proba(images), atol=1e-4
        )
    settings = loaded.settings_
    with pytest.raises(ValueError, match="were built with"):
        loaded.predict(
            vgcn.images_to_graphs(
                images, settings=replace(settings, pretrained=None, backbone=tiny_backbone)
            )
        )
    extractor_module.MODEL_BACKBONES.clear()
    with pytest.raises(ValueError, match="only its model holds"):
        vgcn.images_to_graphs(images, settings=settings)


def test_resume_continues_in_either_stage(tiny_backbone, tmp_path, monkeypatch):
    images, y = make_square_dataset(8)
    options = {"backbone": tiny_backbone, "fine_tune": True, "n_segments": 4, "epochs": 2}
    model = vgcn.VGCNClassifier(flips="none", validation_fraction=0, **options, **OPTIONS)
    monkeypatch.setitem(fine_tuning.MAX_EPOCHS, "fast", 2)
    expected, stages, save = model.fit(images, y).predict_proba(images), [], Checkpoint.save

    def save_and_interrupt(checkpoint, *arguments):
        save(checkpoint, *arguments)
        stages.append(checkpoint.stage)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            model.fit(images, y, checkpoint=tmp_path / "checkpoint")
    model.fit(images, y, checkpoint=tmp_path / "checkpoint")
    assert stages == ["fine_tuning.", "fine_tuning.", "", ""]
    np.testing.assert_array_equal(model.predict_proba(images), expected)


@pytest.mark.parametrize(("fine_tune", "is_tuned"), [(True, True), (None, False)])
def test_classifier_on_a_device_is_fine_tuned_on_request(
    tiny_backbone, cpu_as_device, monkeypatch, fine_tune, is_tuned
):
    monkeypatch.setitem(fine_tuning.MAX_EPOCHS, "best", 4)
    images, y = make_square_dataset(8)
    options = OPTIONS | {"preset": "best", "backbone": tiny_backbone, "fine_tune": fine_tune}
    model = vgcn.VGCNClassifier("vgcn-probe", flips="all", n_segments=4, **options).fit(images, y)
    assert ("fine-tuning" in model.plan_.reasons) == is_tuned
    assert model.score(images, y) == 1


@pytest.mark.parametrize(
    ("preset", "fine_tune", "is_tuned"),
    [("best", None, True), ("best", False, False), ("balanced", None, False)],
)
def test_best_segmenter_on_a_device_is_fine_tuned_by_default(
    tiny_backbone, cpu_as_device, monkeypatch, preset, fine_tune, is_tuned
):
    plans = []
    monkeypatch.setattr(vgcn.VGCNSegmenter, "_fit_saved_model", lambda _, p, *a: plans.append(p))
    options = OPTIONS | {"preset": preset, "backbone": tiny_backbone, "fine_tune": fine_tune}
    vgcn.VGCNSegmenter(region_size=8, **options).fit(*make_blob_dataset(2))
    assert bool(plans[0].fine_tuning) == is_tuned


def test_impossible_fine_tuning_names_its_cause(tiny_backbone):
    images, y = make_square_dataset(8)
    classifier = vgcn.VGCNClassifier(fine_tune=True, backbone="none", flips="none", n_segments=4)
    with pytest.raises(ValueError, match="fine_tune needs a backbone"):
        classifier.fit(images, y)
    with pytest.raises(ValueError, match="needs the images"):
        classifier.fit(vgcn.images_to_graphs(images, y, n_segments=4))
    segmenter = vgcn.VGCNSegmenter(model="vgcn-hops", fine_tune=True, backbone=tiny_backbone)
    with pytest.raises(ValueError, match="which vgcn-hops lacks"):
        segmenter.fit(*make_blob_dataset(1, 56))


def test_train_command_fine_tunes_each_fold(tiny_backbone, tmp_path, vgcn_cli, monkeypatch):
    monkeypatch.setitem(fine_tuning.MAX_EPOCHS, "balanced", 1)
    for index, (image, label) in enumerate(zip(*make_square_dataset(12), strict=True)):
        (directory := tmp_path / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    flags = "--fine-tune", "--backbone", tiny_backbone, "--model", "vgcn-probe", "--folds", 2
    status, (summary,) = vgcn_cli(
        "train", tmp_path / "data", "-o", tmp_path / "run", *flags, "--device", "cpu", "--json"
    )
    assert (status, summary["plan"]["fine_tuning"]["batch_size"]) == (0, 8)
    assert vgcn_cli("evaluate", tmp_path / "run", tmp_path / "data")[0] == 0
