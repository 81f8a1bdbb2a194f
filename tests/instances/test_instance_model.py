"""Training and prediction of the model that separates objects."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import vgcn
from tests.synthetic_images import make_disc_image
from vgcn.graphs import crops, windows
from vgcn.io.source import ArraySource
from vgcn.nn.models.instance_unet import compute_centroid_distances
from vgcn.planning.segmentation import make_segmentation_data
from vgcn.planning.selection import select_plan
from vgcn.prediction import object_map
from vgcn.prediction.object_tile import find_tile_objects
from vgcn.storage.run_length_encoding import RunLengthArray
from vgcn.training import instance_sampler
from vgcn.training.loaded_images import load_images

OPTIONS = {"epochs": 1, "batch_size": 2, "random_state": 0, "precision": "fp32"}


def compute_f1(predicted, expected, threshold=0.5):
    overlaps = np.zeros((predicted.max() + 1, expected.max() + 1))
    np.add.at(overlaps, (predicted, expected), 1)
    unions = overlaps.sum(1, keepdims=True) + overlaps.sum(0) - overlaps
    match_count = np.count_nonzero((overlaps > threshold * unions)[1:, 1:])
    return 2 * match_count / (len(np.unique(predicted)) + len(np.unique(expected)) - 2)


def fit_model(pairs, **options):
    return vgcn.VGCNSegmenter(**OPTIONS | options).fit(*map(list, zip(*pairs, strict=True)))


@pytest.fixture(scope="module")
def model():
    return fit_model([make_disc_image(seed) for seed in range(4)], epochs=2)


@pytest.fixture
def short_epochs(monkeypatch):
    monkeypatch.setattr(instance_sampler.InstanceSampler, "step_count", 2)


def test_touching_objects_are_separated(model):
    image, mask = make_disc_image(10, (150, 130))
    assert model.plan_.model == "vgcn-instance"
    assert compute_f1(ndimage.label(mask)[0], mask) < 0.7
    assert compute_f1(model.predict_instances(image).label_map, mask) > 0.9


def test_saved_model_gives_the_same_objects_for_any_dtype(model, tmp_path):
    image, _ = make_disc_image(11)
    model.save(tmp_path)
    loaded, expected = vgcn.load_model(tmp_path, precision="fp32"), model.predict_instances(image)
    np.testing.assert_array_equal(loaded.predict_instances(image).label_map, expected.label_map)
    assert compute_f1(loaded.predict_instances(image / 255).label_map, expected.label_map, 0.9) == 1


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_objects_cross_tile_borders_whole(model, monkeypatch, is_on_disk):
    image, _ = make_disc_image(12, (260, 300))
    expected = model.predict_instances(image)
    monkeypatch.setattr(crops, "NETWORK_TILE_SIDE", 2 * crops.HALO + 20)
    if is_on_disk:
        monkeypatch.setattr(ArraySource, "is_large", True)
        monkeypatch.setattr(windows, "MAX_IN_MEMORY_LABELS", 0)
    objects = model.predict_instances(image)
    assert isinstance(objects.labels, RunLengthArray) == is_on_disk
    label_map = np.asarray(objects.label_map)
    assert compute_f1(label_map, expected.label_map) > 0.96
    assert np.unique(label_map).tolist() == list(range(len(objects) + 1))
    np.testing.assert_array_equal(model.predict(image) == "object", label_map > 0)
    window = model.predict(image, window=(100, 120, 180, 200))
    np.testing.assert_array_equal(window == "object", label_map[120:200, 100:180] > 0)


def test_empty_image_has_no_objects(model):
    noise = np.random.default_rng(0).normal(30, 4, (80, 80)).astype(np.uint8)
    assert len(model.predict_instances(noise)) == 0
    assert model.map(noise).shares()["background"] == 1
    assert len(model.predict_instances(noise[:1, :1])) == 0


def test_masked_pixels_are_in_no_object(model):
    image, mask = make_disc_image(13)
    is_valid = np.indices(mask.shape)[1] < 48
    label_map = model.predict_instances(image, mask=is_valid).label_map
    assert not label_map[~is_valid].any()
    assert compute_f1(label_map, mask * is_valid) > 0.8


def test_flips_are_averaged_in_the_image_orientation(model):
    image, mask = make_disc_image(14, (70, 110))
    model.plan_.recipe.__dict__["average_flips"] = True
    try:
        assert compute_f1(model.predict_instances(image).label_map, mask) > 0.85
    finally:
        model.plan_.recipe.__dict__["average_flips"] = False


def test_large_objects_are_found_on_a_downscaled_image():
    model = fit_model(
        [make_disc_image(seed, zoom=6) for seed in range(3)], task="instance", epochs=2
    )
    image, mask = make_disc_image(15, zoom=6)
    assert model.plan_.objects.scale < 0.5
    assert compute_f1(model.predict_instances(image).label_map, mask, 0.75) > 0.8


@pytest.mark.parametrize("step", [1, 4])
def test_undrawn_objects_are_not_learned_as_background(step):
    image, mask = make_disc_image(0, (300, 300))
    segmenter = vgcn.VGCNSegmenter(task="instance")
    request = segmenter._make_request()
    dataset = load_images(segmenter._as_dataset(image, mask * (mask % step == 0), None), request)
    dataset.splits = np.zeros(1, np.int8)
    data = make_segmentation_data(dataset, request)
    plan = select_plan(data)
    (window,) = data.list_windows(plan, data.graphs)
    assert plan.objects.is_partial == (step > 1)
    assert np.mean(window.objects[mask > 0] == 0) < 0.1
    assert (window.objects[(mask > 0) & (mask % step == 0)] > 0).all()
    assert np.mean(window.objects[mask == 0] == 0) > 0.3


def test_outlines_follow_the_channel_that_shows_the_objects(short_epochs):
    image, mask = make_disc_image(0)
    noise = np.random.default_rng(0).integers(0, 60, image.shape, np.uint8)
    model = fit_model([(np.dstack([noise, noise.T, image]), mask)], task="instance")
    assert model.plan_.objects.channel_weights == pytest.approx([0, 0, 1], abs=0.05)


def test_centroid_distance_is_in_object_radii():
    """Nodes at x = 0 and 3 predict objects of radius 4, around x = 1 and either 1 or 9."""
    geometry = torch.tensor([[x / 4, 0, np.log(4 / 2)] for x in (1, -2, 6)])
    ends, offsets = torch.tensor([[0, 0], [1, 2]]), torch.tensor([[3.0, 0], [3.0, 0]])
    assert compute_centroid_distances(geometry, *ends, offsets).tolist() == pytest.approx([0, 2])


def test_training_resumes_from_a_checkpoint(tmp_path, short_epochs):
    image, mask = make_disc_image(0)
    options, path = OPTIONS | {"epochs": 2, "task": "instance"}, tmp_path / "checkpoint"
    first, second = (vgcn.VGCNSegmenter(**options).fit(image, mask, checkpoint=path) for _ in "ab")
    assert second.plan_.objects == first.plan_.objects
    assert second.history_ == first.history_


def test_requested_validation_is_scored(short_epochs):
    model = fit_model([make_disc_image(seed) for seed in range(4)], validation_fraction=0.25)
    assert 0 < model.history_[-1]["val_accuracy"] <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "vgcn-hops"}, "Only vgcn-instance separates objects"),
        ({"method": "wavemesh"}, "regions of one size"),
        ({"model": "vgcn-instance", "task": "semantic"}, "needs annotations that separate"),
    ],
)
def test_conflicting_options_are_refused(options, message):
    image, mask = make_disc_image(0)
    with pytest.raises(ValueError, match=message):
        fit_model([(image, mask.clip(max=1))], **{"task": "instance"} | options)


def test_map_and_instances_come_from_one_run(model, tmp_path, vgcn_cli, monkeypatch):
    image, _ = make_disc_image(16)
    Image.fromarray(image).save(tmp_path / "image.png")
    model.save(tmp_path / "run")
    expected = model.predict_instances(image)
    monkeypatch.setattr(object_map, "find_tile_objects", spy := Mock(wraps=find_tile_objects))
    outputs = "--map", tmp_path / "map.tif", "--instances", tmp_path / "objects.csv"
    options = "--precision", "fp32", "--json"
    _, (result,) = vgcn_cli("predict", tmp_path / "run", tmp_path / "image.png", *outputs, *options)
    assert spy.call_count == 1
    assert result["objects"] == len(expected)
    assert result["shares"]["object"] == pytest.approx(np.mean(expected.label_map > 0))


def test_partial_outlines_are_scored_without_their_background(tmp_path, vgcn_cli, short_epochs):
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
    for seed in range(10):
        image, mask = make_disc_image(seed)
        Image.fromarray(image).save(tmp_path / "images" / f"{seed}.png")
        mask = (mask * (mask % 3 == 0)).astype(np.uint8)
        Image.fromarray(mask).save(tmp_path / "masks" / f"{seed}.png")
    data = tmp_path / "images", "--annotations", tmp_path / "masks", "--task", "instance"
    options = "--epochs", 1, "--folds", 2, "--json"
    _, (summary,) = vgcn_cli("train", *data, "-o", tmp_path / "run", *options)
    assert summary["plan"]["objects"]["is_partial"]
    assert summary["test_object_errors"]["spurious"] == 0
    assert summary["iou"]["background"] is None
    assert "Only some objects" in (tmp_path / "run" / "report.html").read_text()
    _, (result,) = vgcn_cli("predict", tmp_path / "run", tmp_path / "images" / "0.png", "--json")
    assert list(result["counts"]) == ["object"]
