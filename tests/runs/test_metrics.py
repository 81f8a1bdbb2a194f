import csv
import json

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

import vgcn
from tests.synthetic_images import make_blob_image
from vgcn.cli.summary import format_class_counts
from vgcn.datasets.samples import Dataset
from vgcn.reports.intervals import compute_accuracy_interval
from vgcn.reports.metrics import compute_metrics
from vgcn.reports.predictions import Predictions, concatenate_predictions, find_suspects
from vgcn.reports.tables import write_predictions


def make_dataset(y, **columns):
    return Dataset(np.zeros(len(y)), y=np.array(y), **columns)


def score_predictions(y, probabilities, **columns):
    classes = np.arange(np.shape(probabilities)[1])
    return compute_metrics(
        classes, make_dataset(y, **columns), np.arange(len(y)), np.array(probabilities)
    )


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize(("classes", "present_count"), [(2, 2), (5, 5), (5, 3)])
def test_metrics_match_scikit_learn(classes, present_count):
    rng = np.random.default_rng(0)
    y = rng.choice(present_count, 200, p=rng.dirichlet([4] * present_count))
    votes = rng.integers(1, 4, (200, classes)) + np.eye(classes)[y]  # With many ties.
    probabilities = votes / votes.sum(1, keepdims=True)
    result, y_pred = score_predictions(y, probabilities), probabilities.argmax(1)
    expected = {
        "balanced_accuracy": metrics.balanced_accuracy_score(y, y_pred),
        "macro_f1": metrics.f1_score(y, y_pred, labels=range(present_count), average="macro"),
        "auc": np.mean(
            [metrics.roc_auc_score(y == k, probabilities[:, k]) for k in range(present_count)]
        ),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    matrix = metrics.confusion_matrix(y, y_pred, labels=range(classes))
    assert result["confusion"] == matrix.tolist()
    assert all(matrix[int(a), int(b)] == count for a, b, count in result["confusions"])
    assert sum(count for *_, count in result["confusions"]) == (y != y_pred).sum()


def test_auc_is_none_for_single_class():
    result = score_predictions([1, 1], [[0.2, 0.8], [0.6, 0.4]])
    assert (result["auc"], result["balanced_accuracy"]) == (None, 0.5)
    assert "NaN" not in json.dumps(result)


@pytest.mark.parametrize(("correct", "count"), [(0, 5), (1, 1), (81, 100), (40, 40)])
def test_interval_matches_wilson_interval(correct, count):
    expected = pytest.approx(tuple(binomtest(correct, count).proportion_ci(method="wilson")))
    is_correct = np.arange(count) < correct
    assert compute_accuracy_interval(is_correct) == expected
    assert compute_accuracy_interval(is_correct, np.arange(count)) == expected


@pytest.mark.parametrize("groups", [1, 2, 3, 10, 50])
def test_grouped_interval_covers_true_accuracy(groups):
    rng, group_ids = np.random.default_rng(0), np.repeat(np.arange(groups), 100)
    trials = [rng.random(len(group_ids)) < rng.beta(4, 1, groups)[group_ids] for _ in range(400)]
    low, high = np.transpose([compute_accuracy_interval(correct, group_ids) for correct in trials])
    assert np.mean((low < 0.8) & (high > 0.8)) >= 0.92
    assert groups < 50 or np.mean(high - low) < 0.11  # The exact width is 0.093.


def test_three_error_free_groups_have_effective_size_three():
    actual = compute_accuracy_interval(np.ones(300, bool), np.arange(300) % 3)
    assert actual == pytest.approx([3 / (3 + 1.959964**2), 1])


def test_group_prediction_uses_mean_probabilities():
    first, groups = np.array([0.4, 0.4, 1.0, 0.7, 0.5, 0.1]), list("aaabbc")
    probabilities = np.stack([first, 1 - first], 1)
    actual = score_predictions([0, 0, 0, 1, 1, 1], probabilities, groups=groups)["by_group"]
    assert [tuple(row.values()) for row in actual["predictions"]] == [
        ("a", 3, "0", "0", pytest.approx(0.6)),
        ("b", 2, "1", "0", pytest.approx(0.6)),
        ("c", 1, "1", "1", pytest.approx(0.9)),
    ]
    assert (actual["accuracy"], actual["balanced_accuracy"]) == pytest.approx((2 / 3, 0.75))
    assert score_predictions([0, 0, 1, 1, 1, 1], probabilities, groups=groups)["by_group"] is None


def test_suspects_are_sorted_by_label_probability_of_first_prediction():
    folds = Predictions(np.array([2, 0]), np.array([[0.3, 0.7], [0.9, 0.1]]), np.zeros(2, bool))
    test = Predictions(np.array([0, 3]), np.array([[0.0, 1.0], [0.8, 0.2]]), np.zeros(2, bool))
    data = make_dataset([0, 1, 0, 1], paths=list("wxyz"))
    actual = find_suspects(np.arange(2), data, concatenate_predictions([folds, test]))
    assert [tuple(row.values()) for row in actual] == [
        ("z", 1, 0, 0.8, 0.2, 3),
        ("y", 0, 1, 0.7, 0.3, 2),
    ]


def test_output_size_is_linear_for_thousands_of_classes(tmp_path):
    y = np.arange(3000)
    probabilities = np.random.default_rng(0).random((3000, 3000), np.float32)
    assert len(json.dumps(score_predictions(y, probabilities), indent=2)) < 300 * len(y)
    assert len(format_class_counts(dict.fromkeys(map(str, y), 5))) < 400

    predictions = Predictions(y[:2], probabilities[:2], np.array([False, True]))
    write_predictions(tmp_path / "a.csv", y, make_dataset(y), predictions)
    _, row = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert len(row) == 13
    best = [int(value) for name, value in row.items() if name.startswith("prediction")]
    assert best == np.argsort(-probabilities[1])[:5].tolist()


def test_duplicates_do_not_narrow_interval():
    images, y = [make_blob_image(seed=seed) for seed in range(30)], np.arange(30) % 2
    probabilities = np.eye(2)[np.where(np.arange(30) < 24, y, 1 - y)]
    graphs = vgcn.images_to_graphs(images * 4, np.tile(y, 4), 4)
    actual = compute_metrics(np.arange(2), graphs, np.arange(120), np.tile(probabilities, (4, 1)))[
        "interval"
    ]
    np.testing.assert_allclose(actual, binomtest(24, 30).proportion_ci(method="wilson"), atol=0.01)
