"""The file names of a run directory, and the writers of its metrics and split files."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from vgcn.graphs.graphset import GraphSet
from vgcn.prediction.model_file import MODEL_FILE
from vgcn.storage.files import write_json
from vgcn.storage.spreadsheets import open_csv_writer

METRICS_FILE = "metrics.json"
SPLIT_FILE = "split.csv"
REPORT_FILE = "report.html"
TEST_FILE = "predictions-test.csv"
VAL_FILE = "predictions-val.csv"
FOLDS_FILE = "predictions-folds.csv"
SUSPECTS_FILE = "suspects.csv"
COMMON_RESULT_FILES = [MODEL_FILE, METRICS_FILE, REPORT_FILE]
DIGITS_FIGURE_FILE = "digits.png"
STROKES_FIGURE_FILE = "strokes.png"
DEMO_MARKER_FILE = ".demo"  # Lets a demo replace an earlier demo, but no other run.
CHECKPOINT_PATTERN = re.compile(r"checkpoint-(?:model|fold-([1-9][0-9]*))\.safetensors")
SPLIT_NAMES = ("train", "val", "test", "left out")
SPLIT_HEADER_PATTERN = re.compile(
    rb"(\xef\xbb\xbf)?image,label,split(,group)?(,fold)?,fingerprint\s*"
)


def list_result_files(fold_count: int | None) -> list[str]:
    """Return the file names of a finished classification run."""
    names = [*COMMON_RESULT_FILES, SPLIT_FILE, TEST_FILE, VAL_FILE, SUSPECTS_FILE]
    return [*names, FOLDS_FILE] if fold_count else names


def list_checkpoint_files(fold_count: int | None) -> list[str]:
    """Return the checkpoint file name of the main model, then that of each fold."""
    names = ["model", *(f"fold-{fold + 1}" for fold in range(fold_count or 0))]
    return [f"checkpoint-{name}.safetensors" for name in names]


def is_checkpoint_file(name: str, fold_count: int | None) -> bool:
    """Test for membership in `list_checkpoint_files`. An unvalidated ``fold_count`` may be huge."""
    match = CHECKPOINT_PATTERN.fullmatch(name)
    return match is not None and int(match[1] or 0) <= (fold_count or 0)


def is_split_file(path: Path) -> bool:
    """Return whether ``path`` starts with the header that `write_split` writes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(SPLIT_HEADER_PATTERN.fullmatch(file.readline(1000)))


def write_metrics(directory: Path, metrics: Mapping[str, object]) -> None:
    write_json(directory / METRICS_FILE, metrics, indent=2)


def write_split(directory: Path, graphs: GraphSet, folds: np.ndarray | None) -> None:
    """Write one row per graph. ``folds`` holds 0-based fold indices, negative for no fold."""
    assert graphs.targets is not None
    assert graphs.splits is not None
    all_columns: dict[str, Iterable[object] | None] = {
        "image": graphs.paths or range(len(graphs)),
        "label": (label.item() for label in graphs.targets),
        "split": (SPLIT_NAMES[split] for split in graphs.splits),
        "group": graphs.groups,
        "fold": None
        if folds is None
        else ("" if fold < 0 else fold + 1 for fold in folds.tolist()),
        "fingerprint": (f"0x{value:016x}" for value in graphs.identities.tolist()),
    }
    columns = {name: column for name, column in all_columns.items() if column is not None}
    with open_csv_writer(directory / SPLIT_FILE, list(columns)) as write_row:
        for row in zip(*columns.values(), strict=True):
            write_row(row)
