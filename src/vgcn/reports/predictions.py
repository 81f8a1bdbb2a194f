"""Held-out predictions, and the suspected label errors that they reveal."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from vgcn.graphs.graphset import GraphSet
from vgcn.reports.metrics import get_true_class_indices

SUSPECT_COLUMNS = "image", "label", "prediction", "confidence", "label_probability", "index"


class Predictions(NamedTuple):
    """Predictions for a subset of a `GraphSet`: one row per entry of ``indices``."""

    indices: np.ndarray
    probabilities: np.ndarray
    unfamiliar: np.ndarray


def concatenate_predictions(parts: Iterable[Predictions]) -> Predictions:
    """Concatenate and sort by graph index, keeping the first row of a repeated index."""
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    first_rows = np.unique(columns[0], return_index=True)[1]
    return Predictions(*(column[first_rows] for column in columns))


def get_image_id(graphs: GraphSet, index: int) -> str | int:
    """Return the image's identifier in output files: its path if known, otherwise its index."""
    return graphs.paths[index] if graphs.paths else index


def find_suspects(
    classes: np.ndarray, graphs: GraphSet, predictions: Predictions
) -> list[dict[str, Any]]:
    """Return the misclassified images, by ascending probability of their label."""
    y_true = get_true_class_indices(classes, graphs, predictions.indices)
    y_pred = predictions.probabilities.argmax(1)
    label_probabilities = predictions.probabilities[np.arange(len(y_true)), y_true]
    wrong_rows = np.flatnonzero(y_true != y_pred)
    class_names = classes.tolist()
    return [
        {
            "image": get_image_id(graphs, int(predictions.indices[row])),
            "label": class_names[y_true[row]],
            "prediction": class_names[y_pred[row]],
            "confidence": float(predictions.probabilities[row, y_pred[row]]),
            "label_probability": float(label_probabilities[row]),
            "index": int(predictions.indices[row]),
        }
        for row in wrong_rows[np.argsort(label_probabilities[wrong_rows], kind="stable")]
    ]


def describe_pairs(graphs: GraphSet, pairs: np.ndarray) -> list[list[dict[str, object]]]:
    """Return the identifier, label and index of both images of each row of ``pairs``."""
    labels = np.asarray(graphs.targets)
    return [
        [{"image": get_image_id(graphs, i), "label": labels[i].item(), "index": i} for i in pair]
        for pair in pairs.tolist()
    ]
