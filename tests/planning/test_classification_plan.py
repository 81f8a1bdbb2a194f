"""A classifier's plan depends only on training images, is followed, and is recorded."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from markupsafe import escape
from PIL import Image

import vgcn
from tests.test_backbones import (
    make_lesion_dataset,
    make_square_dataset,
    run_lesion_detector,
)
from vgcn.backbones import fetch
from vgcn.backbones.runtime import Backbone
from vgcn.datasets.samples import TEST, as_dataset
from vgcn.io import photos
from vgcn.planning import backbone_selection, selection
from vgcn.planning.evaluation import CandidateEvaluator
from vgcn.planning.hyperparameters import EXEMPLAR_RATE_FACTOR
from vgcn.runs import classification
from vgcn.settings.plan import Plan
from vgcn.storage.archive import read_header
from vgcn.training import checkpoint
from vgcn.training.fitting import describe_inputs
from vgcn.training.trainer import Trainer


def write_class_directories(directory, images, y):
    paths = [directory / str(label) / f"{index:03}.png" for index, label in enumerate(y)]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


def test_fold_plan_is_independent_of_its_test_images(tiny_backbone, tmp_path, monkeypatch):
    """Planning any fold again, with noise for its test images, must give the recorded plan."""
    monkeypatch.setattr(backbone_selection, "DEFAULT_BACKBONE", tiny_backbone)
    monkeypatch.setattr(classification, "write_report", lambda *_: None)
    monkeypatch.setattr("vgcn.planning.classification.MAX_SOLVED_ERROR", -1)  # Always test it.
    monkeypatch.setattr(backbone_selection, "is_backbone_beneficial", lambda *_: True)
    planned_data = []

    def record_and_select_plan(data, checkpoint_path):
        planned_data.append(data)
        return selection.select_plan(data, checkpoint_path)

    monkeypatch.setattr(classification, "select_plan", record_and_select_plan)
    images, y = make_square_dataset(36)
    model = vgcn.VGCNClassifier(preset="fast", n_segments=16, epochs=1, precision="fp32")
    classification.run_classification(model, as_dataset(images, y), tmp_path, folds=3)
    fold_plans = json.loads((tmp_path / "metrics.json").read_text())["fold_plans"]
    test_masks = [data.graphs.in_split(TEST) for data in planned_data[1:]]
    assert (np.sum(test_masks, axis=0) == 1).all()
    assert len({plan["probe_temperature"] for plan in fold_plans}) == 3

    for data, is_test, fold_plan in zip(planned_data[1:], test_masks, fold_plans, strict=True):
        assert fold_plan["settings"]["backbone"] == tiny_backbone
        assert not is_test[CandidateEvaluator(data, len(y)).indices].any()
        corrupted = images.copy()
        corrupted[is_test] = np.random.default_rng(0).integers(0, 256, images[is_test].shape)
        graphs = model.training_graphs(as_dataset(corrupted, np.where(is_test, 1 - y, y)))
        graphs.splits = data.graphs.splits
        plan = selection.select_plan(type(data)(graphs, data.request, corrupted, is_resizable=True))
        plan = replace(plan, settings=describe_inputs(plan.settings, data.graphs, data.request))
        assert json.loads(json.dumps(plan.to_json())) == fold_plan


def test_recorded_learning_rate_is_used_with_exemplars(tiny_backbone, monkeypatch):
    fetch.open_backbone(tiny_backbone)
    monkeypatch.setattr(Backbone, "run", run_lesion_detector)
    used_rates, run = [], Trainer.run

    def record_rate_and_run(trainer, progress):
        used_rates.append(trainer.optimisers[0].param_groups[0]["lr"])
        return run(trainer, progress)

    monkeypatch.setattr(Trainer, "run", record_rate_and_run)
    images, y, _ = make_lesion_dataset(60)
    graphs = vgcn.images_to_graphs(images, y, region_size=7, method="grid", backbone=tiny_backbone)

    def fit_plan(labels, **options):
        options |= {"preset": "fast", "epochs": 1, "random_state": 0}
        return vgcn.VGCNClassifier("vgcn-attend", **options).fit(graphs, labels).plan_

    plans = fit_plan(np.arange(60) // 30), fit_plan(y), fit_plan(y, learning_rate=0.0123)
    assert [plan.uses_exemplars for plan in plans] == [False, True, True]
    assert [plan.recipe.learning_rate for plan in plans] == used_rates
    assert used_rates[1:] == [EXEMPLAR_RATE_FACTOR * used_rates[0], 0.0123]


def test_plan_is_recorded_everywhere_and_reused_on_resume(tmp_path, vgcn_cli, monkeypatch):
    write_class_directories(tmp_path / "data", *make_square_dataset(24))
    run_directory, save = tmp_path / "run", checkpoint.Checkpoint.save
    arguments = "train", tmp_path / "data", "-o", run_directory, "--epochs", 2, "--json"

    def save_and_interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "save", save_and_interrupt)
        assert vgcn_cli(*arguments)[0] == 130
    path = run_directory / "checkpoint-model.safetensors"
    expected = read_header(path, checkpoint.KIND, checkpoint.FORMAT_VERSION)["plan"]
    reasons = expected["reasons"]
    assert set(reasons) == {"settings", "backbone", "model", "recipe", "validation", "symmetries"}

    monkeypatch.setattr(
        selection, "select_classification_plan", lambda _: pytest.fail("Resuming planned again.")
    )
    status, (summary,) = vgcn_cli(*arguments, "--resume")
    assert (status, summary["epochs"]) == (0, 2)
    plan = vgcn.load_model(run_directory).plan_
    assert Plan.from_json(summary["plan"]) == plan
    # Training adds the sizes and brightness of the images to the pixel format.
    for saved in (expected, summary["plan"]):
        del saved["settings"]["pixel_format"]
    assert summary["plan"] == expected
    report = (run_directory / "report.html").read_text()
    assert [reason for reason in reasons.values() if escape(reason) not in report] == []


def test_default_fit_decodes_each_file_once(tmp_path, monkeypatch):
    """The images have 192x192 pixels, since training resegments those of up to 128x128."""
    images, y = make_square_dataset(60)
    paths = write_class_directories(tmp_path, images.repeat(3, 1).repeat(3, 2), y)
    decode_counts, make_source = Counter(), photos._make_source

    def count_and_make_source(file, pixels):
        decode_counts[file.name] += 1
        return make_source(file, pixels)

    monkeypatch.setattr(photos, "_make_source", count_and_make_source)
    vgcn.VGCNClassifier(epochs=2, random_state=0).fit(paths, y)
    assert len(decode_counts) == len(paths)
    assert np.median(list(decode_counts.values())) == 1
    # Up to 9 files are decoded first for their size, 5 for their area and 1 for its pixel format.
    assert decode_counts.total() <= len(paths) + 15
