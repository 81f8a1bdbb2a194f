"""The accuracy assessment of maps: intervals over groups, and the contradicted annotations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.special import ndtr, stdtrit

from vgcn.prediction.segmentation_metrics import SegmentationMetrics, compute_class_scores
from vgcn.reports.intervals import UPPER_QUANTILE
from vgcn.training.annotation_groups import PieceGroups

RESAMPLE_COUNT = 2000
MAX_CHUNK_WEIGHTS = 2**22  # Resamples times groups.
PRIOR_WEIGHT = 0.5  # Of a correct and of a wrong pseudo-group, as in the Jeffreys interval.
MAX_CONTRADICTIONS = 100


def assess_accuracy(
    metrics: SegmentationMetrics, image_group_ids: np.ndarray, pieces: PieceGroups | None
) -> dict[str, Any]:
    """Return the scores with their 95% intervals, over groups of ``pieces`` or else of images."""
    scores, counts = metrics.compute_scores(), metrics.counts
    groups, group_ids = _assign_groups(counts, image_group_ids, pieces)
    shape, is_correct = (
        (len(groups), len(metrics.classes) + 1),
        counts["label"] == counts["prediction"],
    )
    correct, labelled, predicted = (
        coo_array((counts["pixels"] * mask, (group_ids, counts[name])), shape).toarray()[:, :-1]
        for name, mask in (("label", is_correct), ("label", 1), ("prediction", 1))
    )
    intervals = compute_bootstrap_intervals(correct, labelled, predicted)
    if metrics.instances:
        objects = metrics.instances.objects
        interval = _compute_f1_interval(
            objects, _assign_groups(objects, image_group_ids, pieces)[1]
        )
        scores |= metrics.instances.compute_scores() | {"object_f1_interval": interval}
    return scores | {
        "interval": intervals.pop("miou").tolist() if intervals else None,
        "accuracy_interval": intervals.pop("accuracy").tolist() if intervals else None,
        "class_intervals": {
            name: metrics.format_class_values(rows) for name, rows in intervals.items()
        },
        "group_count": len(groups),
        "class_group_counts": metrics.format_class_values(np.count_nonzero(labelled, axis=0)),
    }


def _assign_groups(
    rows: np.ndarray, image_group_ids: np.ndarray, pieces: PieceGroups | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct groups of ``rows``, by their image and shape, and each row's index."""
    keys = image_group_ids[rows["image"]]
    if pieces:
        piece_keys = np.append(pieces.group_ids, -1)[rows["shape"]]
        keys = np.where(piece_keys < 0, -1 - keys, piece_keys)
    return np.unique(keys, return_inverse=True)


def _compute_f1_interval(objects: np.ndarray, group_ids: np.ndarray) -> list[float] | None:
    """Return the interval of the object F1, which is an increasing function of the counts' IoU."""
    is_predicted = objects["is_predicted"]
    if is_predicted.all():
        return None
    masks = is_predicted & (objects["iou"] > 0), ~is_predicted, is_predicted
    intervals = compute_bootstrap_intervals(*(np.bincount(group_ids, m)[:, None] for m in masks))
    return (2 * intervals["miou"] / (1 + intervals["miou"])).tolist() if intervals else None


def compute_bootstrap_intervals(
    correct: np.ndarray, labelled: np.ndarray, predicted: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the 95% interval of each score, from pixel counts of shape groups x classes.

    The Bayesian bootstrap gives each group an exponentially distributed weight, so that no
    resample lacks a class. Two corrections widen the interval of few groups: the quantiles follow
    Student's t, and an average group is added as half correct and half wrong, without which a
    sample that has no error would claim certainty. One group gives no interval.
    """
    if (group_count := len(correct)) < 2:
        return {}
    rng, table = np.random.default_rng(0), np.stack([correct, labelled, predicted])
    chunks = np.array_split(
        range(RESAMPLE_COUNT), RESAMPLE_COUNT * group_count // MAX_CHUNK_WEIGHTS + 1
    )
    sums = np.hstack([rng.exponential(size=(len(chunk), group_count)) @ table for chunk in chunks])
    hits, misses = rng.gamma(PRIOR_WEIGHT, size=(2, RESAMPLE_COUNT, 1))
    totals, class_group_counts = labelled.sum(axis=0), np.count_nonzero(labelled, axis=0)

    def compute_scores(totals: np.ndarray) -> dict[str, np.ndarray]:
        scores = compute_class_scores(*totals)
        accuracy = totals[0].sum(axis=-1) / totals[1].sum(axis=-1)
        return scores | {"miou": np.nanmean(scores["iou"], axis=-1), "accuracy": accuracy}

    def resample_scores(prior_sizes: np.ndarray) -> dict[str, np.ndarray]:
        return compute_scores(sums + np.stack([hits, hits + misses, hits + misses]) * prior_sizes)

    overall = resample_scores(totals / group_count)
    by_class = resample_scores(totals / np.maximum(class_group_counts, 1))
    tail = ndtr(-stdtrit(group_count - 1, UPPER_QUANTILE))
    intervals = {}
    for name, estimate in compute_scores(table.sum(axis=1)).items():
        low, high = np.quantile((by_class if estimate.ndim else overall)[name], [tail, 1 - tail], 0)
        intervals[name] = np.stack([np.minimum(low, estimate), np.maximum(high, estimate)], -1)
    return intervals


def list_contradictions(
    metrics: SegmentationMetrics,
    pieces: PieceGroups | None,
    paths: Sequence[str] | None,
    *,
    is_held_out: bool,
) -> list[dict[str, Any]]:
    """Return the annotations of which over half the pixels were mapped as other classes.

    An annotation is a shape, or else the pixels of one class in a piece of a mask or in an image.
    """
    counts = metrics.counts[metrics.counts["prediction"] < len(metrics.classes)]
    shapes = counts["shape"]
    if pieces:
        shape_ids = np.append(pieces.shape_ids, -1)[shapes]
        shapes = np.where(shape_ids < 0, -2 - shapes, shape_ids)
    keys = np.column_stack([counts["image"], shapes, counts["label"]])
    units = np.unique(keys, axis=0, return_inverse=True)[1]
    errors = counts["pixels"] * (counts["label"] != counts["prediction"])
    unit_errors, unit_pixels = np.bincount(units, errors), np.bincount(units, counts["pixels"])
    order = np.argsort(-errors, kind="stable")
    largest_errors = order[np.unique(units[order], return_index=True)[1]]  # A row of each unit.
    rows = []
    for unit in np.flatnonzero(2 * unit_errors > unit_pixels):
        image, _, label, prediction, x, y, _ = counts[row := largest_errors[unit]].tolist()
        rows.append(
            {
                "image": paths[image] if paths else image,
                "shape": int(shapes[row]) if shapes[row] >= 0 and not metrics.instances else None,
                "position": [x, y] if x >= 0 else None,
                "label": metrics.classes[label],
                "prediction": metrics.classes[prediction],
                "pixels": round(unit_pixels[unit]),
                "error_rate": float(unit_errors[unit] / unit_pixels[unit]),
                "held_out": is_held_out,
            }
        )
    return rows


def summarise_contradictions(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the number of ``rows``, and those with the most wrong pixels."""
    rows = sorted(rows, key=lambda row: -row["pixels"] * row["error_rate"])
    return {"contradicted_count": len(rows), "contradicted": rows[:MAX_CONTRADICTIONS]}
