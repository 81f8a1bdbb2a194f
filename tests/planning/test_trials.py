"""Trials choose the plan that suits the data, stop early, and leave their work to the plan."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import vgcn
from tests.synthetic_images import make_bar_dataset
from vgcn import _progress
from vgcn.backbones import fetch
from vgcn.backbones.runtime import Backbone
from vgcn.datasets.samples import VAL
from vgcn.datasets.splits import complete_splits
from vgcn.planning import backbone_selection
from vgcn.planning.evaluation import CandidateEvaluator, is_better_than_chance
from vgcn.planning.hyperparameters import Candidate
from vgcn.planning.selection import select_plan
from vgcn.training import data as training_data
from vgcn.training.trainer import Trainer


def make_data(images, y, **options):
    model = vgcn.VGCNClassifier(random_state=0, precision="fp32", n_jobs=1, **options)
    images = images.reshape(*images.shape[:3], -1)
    graphs = model.training_graphs(images).labelled(y)
    graphs = replace(graphs, splits=complete_splits(graphs, {VAL: 0.1}, 0))
    return training_data.TrainingData(graphs, model._make_request(), images, is_resizable=True)


@pytest.fixture
def mock_backbone(tiny_backbone, tmp_path, monkeypatch):
    """Return a function that sets feature 0 of the default backbone, and returns its calls.

    The other features are pseudorandom.
    """
    fetch.open_backbone(tiny_backbone)
    monkeypatch.setattr(backbone_selection, "DEFAULT_BACKBONE", tiny_backbone)
    monkeypatch.setattr("vgcn.backbones.cache.get_cache_directory", lambda: tmp_path)
    shapes = []

    def set_feature(compute_feature):
        def run(self, pixels, threads):
            shapes.append(pixels.shape[:2])
            row = np.random.default_rng(pixels.sum()).normal(size=32)
            row[0] += compute_feature(pixels)
            return np.tile(row.astype(np.float16), (1 + pixels[..., 0].size // 14**2, 1))

        monkeypatch.setattr(Backbone, "run", run)
        return shapes

    return set_feature


@pytest.fixture
def large_image_limits(monkeypatch):
    """Make pictures of over 64 pixels large, and fail if planning trains a network."""
    monkeypatch.setattr("vgcn.nn.defaults.LARGE_IMAGE_SIDE", 64)
    monkeypatch.setattr("vgcn.planning.classification.DOWNSCALED_SIZE", 64)
    monkeypatch.setattr(Trainer, "run", lambda *_: pytest.fail("A trial trained a network."))


def make_lesion_mosaics(count):
    """Return mosaics of random tiles. Class 1 has one of a colour that no other tile has."""
    rng, y = np.random.default_rng(0), np.arange(count) % 2
    tiles = rng.integers(30, 220, (count, 16, 16, 1)).repeat(3, 3)
    tiles += rng.integers(-25, 25, tiles.shape)
    tiles[np.flatnonzero(y), *rng.integers(0, 16, (2, y.sum()))] = 170, 90, 90
    tiles += rng.integers(-3, 3, (count, 1, 1, 3))
    return tiles.astype(np.uint8).repeat(8, 1).repeat(8, 2), y


def test_small_lesion_selects_bags_without_windows(mock_backbone, large_image_limits):
    shapes = mock_backbone(lambda _: 0)
    plan = select_plan(make_data(*make_lesion_mosaics(110)))
    assert (plan.model, plan.settings.working_size) == ("vgcn-attend", 128)
    assert (plan.settings.backbone, shapes) == (None, [(224, 224)] * 24)


def test_bag_probe_is_at_chance_on_unrelated_labels(large_image_limits):
    data = make_data(make_lesion_mosaics(80)[0], np.arange(80) // 40, region_size=8)
    bag = Candidate("vgcn-attend", data.graphs.settings)
    assert not is_better_than_chance(CandidateEvaluator(data, 80).evaluate(bag))


def test_label_of_whole_image_selects_probe_on_windows(
    mock_backbone, large_image_limits, monkeypatch
):
    """Colour tells the class weakly. Only a backbone that gets every pixel reads it exactly."""
    monkeypatch.setattr(backbone_selection, "WHOLE_IMAGE_SIDE", 84)
    rng, y = np.random.default_rng(0), np.arange(110) % 2
    means = rng.normal(50 + 8 * y, 4).round()[:, None, None, None]
    images = 2 * (means + rng.integers(0, 20, (110, 140, 140, 3))) + y[:, None, None, None]
    shapes = mock_backbone(lambda pixels: 20 * np.all(pixels % 2))
    plan = select_plan(make_data(images.astype(np.uint8), y, method="grid"))
    assert (plan.model, plan.settings.pretrained.scale) == ("vgcn-probe", 1)
    assert len(shapes) == 24 + 4 * 110  # The first stage of whole images, and 2x2 windows of all.


def test_useless_backbone_is_declined_after_a_quarter_of_the_trial(mock_backbone):
    shapes = mock_backbone(lambda _: 0)
    rng, y = np.random.default_rng(0), np.arange(220) % 2
    images = rng.normal(100 + 12 * y, 4)[:, None, None] + rng.integers(0, 60, (220, 64, 64))
    plan = select_plan(make_data(images.astype(np.uint8), y, preset="fast", flips="none"))
    assert (plan.settings.backbone, len(shapes)) == (None, 48)


@pytest.mark.parametrize("needs_backbone", [False, True])
def test_large_set_keeps_backbone_only_if_a_network_falls_short(
    mock_backbone, monkeypatch, needs_backbone
):
    """The class is a diagonal, which pooled statistics lack, or the parity of the pixel values."""
    monkeypatch.setattr("vgcn.planning.large_sets.LARGE_DATASET_SIZE", 100)
    monkeypatch.setattr("vgcn.planning.classification.TRIAL_SIZE", 40)
    monkeypatch.setattr(backbone_selection, "FAST_INPUT_SIDE", 70)
    rng, y = np.random.default_rng(0), np.arange(160) % 2
    is_rising = rng.random(160) < 0.5 if needs_backbone else y == 1
    images = 2 * rng.integers(0, 40, (160, 70, 70), np.uint8) + y[:, None, None].astype(np.uint8)
    images[:, :35, :35] += 100
    images[:, 35:, 35:] += 100
    images[is_rising] = images[is_rising, ::-1]
    images += 2 * rng.integers(0, 30, (160, 1, 1), np.uint8)
    shapes = mock_backbone(lambda pixels: 20 * np.all(pixels % 2))
    plan = select_plan(make_data(images, y, preset="fast", flips="none", method="grid"))
    assert "is expected to have" in plan.reasons["backbone"]
    assert bool(plan.settings.backbone) == needs_backbone
    assert len(shapes) == (160 if needs_backbone else 40)


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 11), min_size=1, unique=True), max_size=3))
def test_samples_are_built_once_and_equal_new_graphs(samples):
    images, y = make_bar_dataset(12)
    data, built_counts = make_data(images, y), []
    other_settings = data.graphs.settings.changed(n_segments=9)
    expected = vgcn.images_to_graphs(images, settings=other_settings)
    build = training_data.build_image_graphs

    def count_and_build(dataset, *arguments):
        built_counts.append(len(dataset))
        return build(dataset, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training_data, "build_image_graphs", count_and_build)
        for indices in map(np.array, samples):
            sample = data.build_sample(other_settings, None, indices)
            assert_array_equal(sample.arrays.x, expected[indices].arrays.x)
        assert_array_equal(data.build_graphs(other_settings).arrays.pairs, expected.arrays.pairs)
    assert sum(built_counts) == 12


@pytest.mark.parametrize(
    ("step_seconds", "messages"), [(4, []), (30, ["Training: about 10 minutes remain."])]
)
def test_long_step_logs_its_remaining_time_once(step_seconds, messages, monkeypatch, caplog):
    """The run resumes after 9 of 30 epochs."""
    with _progress.open_progress_bar("Training", enabled=False) as progress:
        for epoch in range(9, 31):
            with monkeypatch.context() as patch:
                patch.setattr(_progress.time, "monotonic", lambda e=epoch: e * step_seconds)
                progress(epoch, 30)
    assert caplog.messages == messages
