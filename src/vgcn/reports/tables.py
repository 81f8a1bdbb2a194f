"""Write a run's predictions as CSV files."""

from pathlib import Path

import numpy as np

from vgcn.graphs.graphset import GraphSet
from vgcn.reports.metrics import MAX_CLASS_COLUMNS
from vgcn.reports.predictions import SUSPECT_COLUMNS, Predictions, get_image_id
from vgcn.storage.spreadsheets import make_class_column_names, open_csv_writer

PROBABILITY_DECIMALS = 6
RUNNER_UP_RANKS = range(2, 6)  # Written instead of per-class columns above MAX_CLASS_COLUMNS.


def write_predictions(
    path: Path, classes: np.ndarray, graphs: GraphSet, predictions: Predictions
) -> None:
    class_names, labels = classes.tolist(), np.asarray(graphs.targets)
    header = ["image", "label", "prediction", "confidence", "unfamiliar"]
    if has_class_columns := len(class_names) <= MAX_CLASS_COLUMNS:
        header += make_class_column_names("p", class_names)
    else:
        header += [
            f"{column}_{rank}"
            for rank in RUNNER_UP_RANKS
            for column in ("prediction", "confidence")
        ]
    with open_csv_writer(path, header) as write_row:
        for index, probabilities, unfamiliar in zip(*predictions, strict=True):
            best, rounded = probabilities.argmax(), probabilities.round(PROBABILITY_DECIMALS)
            cells = [get_image_id(graphs, int(index)), labels[index].item(), class_names[best]]
            cells += [rounded[best].item(), "true" if unfamiliar else "false"]
            if has_class_columns:
                write_row(cells, rounded.tolist())
            else:
                write_row(cells + _list_runners_up(class_names, rounded))


def _list_runners_up(class_names: list[object], probabilities: np.ndarray) -> list[object]:
    """Return the class and the probability at each of `RUNNER_UP_RANKS`, as a flat list."""
    order = np.argsort(-probabilities, kind="stable")[1 : 1 + len(RUNNER_UP_RANKS)]
    return [cell for i in order for cell in (class_names[i], probabilities[i].item())]


def write_suspects(path: Path, suspects: list[dict[str, object]]) -> None:
    with open_csv_writer(path, SUSPECT_COLUMNS) as write_row:
        for suspect in suspects:
            write_row([suspect[column] for column in SUSPECT_COLUMNS])
