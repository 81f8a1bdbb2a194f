"""The decisions of a segmenter's plan."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

import vgcn
from tests.synthetic_images import make_patch_dataset, make_patch_image
from vgcn.annotations.load import as_annotated_dataset
from vgcn.planning.region_size import select_region_size
from vgcn.runs import segmentation
from vgcn.training import loaded_images

FAST_OPTIONS = {"preset": "fast", "epochs": 1, "precision": "fp32", "random_state": 0}


def test_position_is_used_only_if_it_predicts_the_class():
    def fit_masks(masks):
        model = vgcn.VGCNSegmenter(**FAST_OPTIONS).fit(images, masks)
        assert bool(model.network_.whitening[:, 3:5].any()) == model.plan_.uses_position
        return model.plan_.uses_position, model.plan_.symmetries

    images, patch_masks = make_patch_dataset(6)
    rows = np.indices((48, 64))[0]
    assert fit_masks([(rows > 20 + i).astype(int) for i in range(6)]) == (True, [0, 1])
    assert fit_masks(patch_masks) == (False, list(range(8)))


@pytest.mark.parametrize(("stripe_width", "expected"), [(10, 8), (600, 33.3)])
def test_region_size_follows_the_detail_of_the_labels(stripe_width, expected):
    mask = np.indices((1200, 1200))[1] // stripe_width % 2
    dataset = as_annotated_dataset(np.zeros((1200, 1200), np.uint8), mask)
    dataset = loaded_images.load_images(dataset, vgcn.VGCNSegmenter()._make_request())
    assert select_region_size(dataset, "balanced", 1) == expected


def test_flips_option_keeps_the_model():
    image, mask = make_patch_image(0, 96, 96)
    scribbles = np.where(np.indices(mask.shape)[0] % 30 == 10, mask, -1)
    plan = vgcn.VGCNSegmenter(flips="none").fit(image, scribbles).plan_
    assert (plan.model, plan.symmetries) == ("vgcn-hops", [0])


def test_validation_fraction_applies_to_a_small_set():
    images, masks = make_patch_dataset(4)
    default = vgcn.VGCNSegmenter(**FAST_OPTIONS).fit(images, masks)
    assert default.history_[-1]["val_accuracy"] is None
    model = vgcn.VGCNSegmenter(validation_fraction=0.5, **FAST_OPTIONS).fit(images, masks)
    assert model.history_[-1]["val_accuracy"] > 0.5
    assert model.plan_.reasons["validation"].startswith("2 distinct")


def test_scored_model_and_saved_model_follow_one_plan(tmp_path, monkeypatch):
    plans, fit_plan = [], segmentation.fit_plan
    for module in ("vgcn.segmenter", "vgcn.runs.cross_validation"):
        monkeypatch.setattr(
            f"{module}.fit_plan", lambda plan, *rest: plans.append(plan) or fit_plan(plan, *rest)
        )
    model, dataset = (
        vgcn.VGCNSegmenter(**FAST_OPTIONS),
        as_annotated_dataset(*make_patch_dataset(6)),
    )
    summary = segmentation.run_segmentation(model, dataset, tmp_path, folds=2)
    assert summary["learned_from_all"]
    assert len(plans) == 3
    assert plans[0] is plans[1] is plans[2]
    assert vgcn.load_model(tmp_path).plan_.to_json() == model.plan_.to_json()
    assert summary["plan"]["reasons"] == plans[0].reasons


def test_training_decodes_each_image_once(tmp_path, monkeypatch):
    images, masks = make_patch_dataset(6)
    paths = [tmp_path / f"{index}.jpg" for index in range(6)]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    decode_counts, get_decoder = Counter(), Image._getdecoder

    def count_decoder(mode, codec, *arguments):
        decode_counts[codec] += 1
        return get_decoder(mode, codec, *arguments)

    monkeypatch.setattr(Image, "_getdecoder", count_decoder)
    vgcn.VGCNSegmenter(validation_fraction=0.3, **FAST_OPTIONS).fit(paths, masks)
    assert decode_counts["jpeg"] == len(paths)
