"""Object scores, against worked examples and an optimal assignment of a dense IoU matrix."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from tests.annotations.test_instances import make_random_objects
from vgcn.annotations.annotation import LabelRaster
from vgcn.prediction import instance_metrics
from vgcn.prediction.instance_metrics import InstanceMetrics, score_instances
from vgcn.tiling import Box


def parse_row(text):
    """Return a 1xN array from digits, with "." for 0 and "?" for unlabelled."""
    return np.array([[-1 if item == "?" else int(item) for item in text.replace(".", "0")]])


@pytest.mark.parametrize("seed", range(4))
def test_scores_equal_those_of_an_optimal_assignment(seed, monkeypatch):
    monkeypatch.setattr(instance_metrics, "STRIP_AREA", 300)
    expected = make_random_objects(seed)
    predicted = np.roll(expected, 1, axis=seed % 2) * 1000
    predicted[:20] = make_random_objects(seed + 9)[:20]
    first, second = ([mask == i for i in np.unique(mask)[1:]] for mask in (expected, predicted))
    iou = np.array([[(a & b).sum() / (a | b).sum() for b in second] for a in first])
    matched = iou[linear_sum_assignment(np.where(iou > 0.5, iou, 0), maximize=True)]
    matched, half_count = matched[matched > 0.5], sum(iou.shape) / 2
    scores = score_instances(expected, predicted)
    assert 0 < len(matched) < len(first)
    assert scores["object_f1"] == pytest.approx(len(matched) / half_count)
    assert scores["object_f1_75"] == pytest.approx(np.sum(matched > 0.75) / half_count)
    assert scores["object_precision"] == pytest.approx(len(matched) / len(second))
    assert scores["object_recall"] == pytest.approx(len(matched) / len(first))
    assert scores["panoptic_quality"] == pytest.approx(matched.sum() / half_count)
    assert scores["count_error"] == pytest.approx(len(second) / len(first) - 1)


def test_errors_are_named_and_unlabelled_predictions_are_not_counted():
    scores = score_instances(
        parse_row("1111.22.3344.555555.6666......??????"),
        parse_row("1111....2222.334455.66...77..8888.99"),
    )
    assert (scores["true_count"], scores["predicted_count"], scores["object_f1"]) == (6, 7, 2 / 13)
    assert list(scores["object_errors"].items()) == [
        ("missed", 1),
        ("merged", 2),
        ("split", 1),
        ("inexact", 1),
        ("spurious", 1),
    ]


def test_prediction_is_not_trimmed_to_the_labelled_pixels():
    assert score_instances(parse_row("11???"), parse_row("11111"))["object_recall"] == 0


def test_counting_errors_cancel_in_total_but_not_per_image():
    metrics = InstanceMetrics(["background", "object"])
    for index, rows in enumerate([("1.2", "1.."), ("...", "..1"), ("...", "..."), ("???", "1.2")]):
        metrics.add_arrays(index, *map(parse_row, rows))
    scores = metrics.compute_scores()
    assert (scores["count_error"], scores["mean_count_error"]) == (0, 2 / 3)
    assert score_instances([[0]], [[0]])["object_f1"] is None


def test_only_panoptic_quality_depends_on_the_class():
    metrics, ids = InstanceMetrics(["background", "oak", "ash", "elm"]), parse_row("1.2.3") - 1
    raster = LabelRaster(parse_row("1.1.2"), None, ids)
    metrics.add_window(0, Box(0, 0, 1, 5), lambda _: raster, lambda _: ids, np.array([1, 2, 2]))
    scores = metrics.compute_scores()
    assert scores["class_panoptic_quality"] == {"oak": 2 / 3, "ash": 2 / 3, "elm": None}
    assert (scores["object_f1"], scores["panoptic_quality"]) == (1, 2 / 3)
