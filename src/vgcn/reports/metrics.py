"""Classification metrics: overall, per class and per group."""

from collections import Counter
from typing import Any
from warnings import catch_warnings

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

from vgcn.graphs.graphset import GraphSet
from vgcn.reports.intervals import compute_accuracy_interval
from vgcn.training.calibration import compute_calibration_error

MAX_CLASS_COLUMNS = 256  # Above this class count, outputs have no per-class columns.
SUMMARY_METRICS = "balanced_accuracy", "macro_f1", "auc"


def get_true_class_indices(
    classes: np.ndarray, graphs: GraphSet, indices: np.ndarray
) -> np.ndarray:
    """Return the index in ``classes`` of each label of ``graphs[indices]``, compared as text."""
    index_by_name = {str(name): i for i, name in enumerate(classes.tolist())}
    unique_labels, inverse = np.unique(np.asarray(graphs.targets)[indices], return_inverse=True)
    if unknown := [name for name in map(str, unique_labels.tolist()) if name not in index_by_name]:
        raise ValueError(
            f"The data has the class {unknown[0]!r}, which the model does not know. Rename or "
            f"remove it. The model's classes are {', '.join(index_by_name)}."
        )
    return np.array([index_by_name[str(name)] for name in unique_labels.tolist()])[inverse]


def compute_metrics(
    classes: np.ndarray, graphs: GraphSet, indices: np.ndarray, probabilities: np.ndarray
) -> dict[str, Any]:
    """Return the overall, per-class and per-group scores and the confusion counts as JSON.

    ``probabilities`` has one row per entry of ``indices``. Macro averages exclude the classes that
    have no images.
    """
    y_true, y_pred = get_true_class_indices(classes, graphs, indices), probabilities.argmax(1)
    is_wrong = y_pred != y_true
    class_names = list(map(str, classes.tolist()))
    groups = group_ids = None
    if graphs.groups is not None:
        groups, group_ids = np.unique(np.asarray(graphs.groups)[indices], return_inverse=True)
    class_scores = _compute_class_scores(y_true, probabilities)
    confusion_counts = Counter(
        zip(y_true[is_wrong].tolist(), y_pred[is_wrong].tolist(), strict=True)
    )
    n = len(class_names)
    matrix = (
        np.bincount(y_true * n + y_pred, minlength=n * n).reshape(n, n).tolist()
        if n <= MAX_CLASS_COLUMNS
        else None
    )
    result = _compute_overall_scores(
        ~is_wrong, class_scores, _get_correlation_groups(graphs, indices, group_ids)
    ) | {
        "images": len(y_true),
        "groups": None if groups is None else len(groups),
        "calibration_error": compute_calibration_error(probabilities.max(1), ~is_wrong),
        "classes": dict(zip(class_names, class_scores, strict=True)),
        "confusion": matrix,  # One row per true class.
        "confusions": [
            [class_names[true], class_names[predicted], count]
            for (true, predicted), count in confusion_counts.most_common()
        ],
        "by_group": None,
    }
    if groups is not None and group_ids is not None and _has_group_labels(graphs):
        result["by_group"] = _compute_group_scores(
            class_names, groups, group_ids, y_true, probabilities
        )
    return result


def _get_correlation_groups(
    graphs: GraphSet, indices: np.ndarray, groups: np.ndarray | None
) -> np.ndarray | None:
    """Return equal IDs for correlated images: members of a group or, without groups, duplicates."""
    if groups is not None or not isinstance(graphs, GraphSet):
        return groups
    unique_ids, duplicate_ids = np.unique(graphs.split_group_ids[indices], return_inverse=True)
    return duplicate_ids if len(unique_ids) < len(duplicate_ids) else None


def _compute_overall_scores(
    is_correct: np.ndarray, class_scores: list[dict[str, Any]], groups: np.ndarray | None = None
) -> dict[str, Any]:
    result: dict[str, Any] = {
        "accuracy": float(is_correct.mean()),
        "interval": compute_accuracy_interval(is_correct, groups),
    }
    for name, key in zip(SUMMARY_METRICS, ("recall", "f1", "auc"), strict=True):
        values = [row[key] for row in class_scores if row["images"]]
        result[name] = None if None in values else float(np.mean(values))
    return result


def _compute_class_scores(y_true: np.ndarray, probabilities: np.ndarray) -> list[dict[str, Any]]:
    labels = np.arange(probabilities.shape[1])
    with catch_warnings(action="ignore", category=UserWarning):  # Warns of few images per class.
        scores = precision_recall_fscore_support(
            y_true, probabilities.argmax(1), labels=labels, average=None, zero_division=np.nan
        )
    return [
        {
            "images": int(support),
            "precision": _replace_nan(precision),
            "recall": _replace_nan(recall),
            "f1": _replace_nan(f1),
            "auc": _compute_auc(probabilities[:, label], y_true == label),
        }
        for label, precision, recall, f1, support in zip(labels, *scores, strict=True)
    ]


def _compute_auc(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Return the one-vs-rest ROC AUC from the Mann-Whitney U statistic. A tie counts half.

    scikit-learn's validation and ROC curve would take seconds for thousands of classes.
    """
    if is_positive.all() or not is_positive.any():
        return None
    negatives = np.sort(scores[~is_positive])
    doubled_ranks = negatives.searchsorted(scores[is_positive], "left") + negatives.searchsorted(
        scores[is_positive], "right"
    )
    return float(doubled_ranks.mean() / (2 * len(negatives)))


def _has_group_labels(graphs: GraphSet) -> bool:
    """Return whether each group has a single label and any group has several images."""
    group_label_pairs = set(zip(graphs.groups, graphs.y.tolist(), strict=True))
    return len(group_label_pairs) == len(set(graphs.groups)) < len(graphs)


def _compute_group_scores(
    class_names: list[str],
    groups: np.ndarray,
    group_ids: np.ndarray,
    y_true: np.ndarray,
    probabilities: np.ndarray,
) -> dict[str, Any]:
    """Predict each group from the mean of its images' probabilities, and score the groups."""
    sizes = np.bincount(group_ids)
    mean_probabilities = np.zeros((len(groups), len(class_names)))
    np.add.at(mean_probabilities, group_ids, probabilities)
    mean_probabilities /= sizes[:, None]
    labels = y_true[np.unique(group_ids, return_index=True)[1]]
    y_pred = mean_probabilities.argmax(1)
    return _compute_overall_scores(
        y_pred == labels, _compute_class_scores(labels, mean_probabilities)
    ) | {
        "predictions": [
            {
                "group": str(group),
                "images": int(sizes[i]),
                "label": class_names[labels[i]],
                "prediction": class_names[y_pred[i]],
                "confidence": float(mean_probabilities[i].max()),
            }
            for i, group in enumerate(groups)
        ]
    }


def _replace_nan(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
