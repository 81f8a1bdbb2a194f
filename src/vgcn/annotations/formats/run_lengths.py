"""Read a CSV file of run-length masks, as Kaggle's competitions publish them."""

import csv
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from vgcn.annotations.labels import BACKGROUND, OBJECT, Label
from vgcn.annotations.shape_collection import (
    Geometry,
    Shape,
    ShapeCollection,
    ShapeOptions,
    trace_runs,
)
from vgcn.annotations.text_files import MAX_FILE_BYTES
from vgcn.datasets.table_parser import LABEL_COLUMN_NAMES, Table, find_column, read_table
from vgcn.io.errors import UnreadableFileError

RUN_COLUMN_NAMES = ("encoded pixels", "rle", "rle mask", "mask rle")
_CLASS_COLUMN_NAMES = (*LABEL_COLUMN_NAMES, "class id", "category id")
MAX_OUTLINE_STEP = 2  # In pixels. Most outlines move less than this from one line to the next.


def read_long_table(path: Path) -> Table:
    """Read a table whose cells may be longer than the `csv` module allows by default."""
    previous_limit = csv.field_size_limit(MAX_FILE_BYTES - 1)
    try:
        return read_table(path, require_labels=False)
    except ValueError as error:
        raise UnreadableFileError(str(error)) from error
    finally:
        csv.field_size_limit(previous_limit)


def read_run_lengths(path: Path, options: ShapeOptions) -> dict[str, ShapeCollection]:
    """Return the objects by image name. A cell holds pairs of a start, from 1, and a length."""
    table, class_field = read_long_table(path), options.class_field
    if (run_column := find_column(table.header, RUN_COLUMN_NAMES)) is None:
        raise ValueError("it has no column EncodedPixels or rle")
    class_column = find_column(table.header, [class_field] if class_field else _CLASS_COLUMN_NAMES)
    if class_field and class_column is None:
        raise ValueError(f"it has no column {class_field!r}, only {', '.join(table.header)}")
    objects: dict[str, list[tuple[Label, np.ndarray]]] = defaultdict(list)
    for (line, row), name in zip(
        table.rows.items(), table.get_cells(table.image_column), strict=True
    ):
        image_objects = objects[name.replace("\\", "/")]
        if row[run_column].lower() not in ("", "-1", "nan"):  # Each marks an image without objects.
            class_name = OBJECT if class_column is None else row[class_column].removesuffix(".0")
            if (label := Label.from_text(class_name)) == Label():
                raise ValueError(f"line {line} has no class")
            image_objects.append((label, _parse_runs(row[run_column], line)))
    # Some tables have a row per class instead of one per object.
    has_class_rows = all(len(dict(entries)) == len(entries) for entries in objects.values())
    return {
        name: ShapeCollection(
            str(path),
            [Shape(None, label) for label, _ in entries],
            Label(BACKGROUND, 0),
            build_geometries=partial(_trace_objects, [runs for _, runs in entries]),
            may_merge_objects=has_class_rows,
        )
        for name, entries in objects.items()
    }


def _parse_runs(cell: str, line: int) -> np.ndarray:
    """Return the Nx2 starts and stops, from 0, of the runs in ``cell``."""
    numbers = cell.split()
    if len(numbers) % 2 or not all(item.isdecimal() and len(item) < 16 for item in numbers):
        raise ValueError(f"line {line} does not hold pairs of a start and a run length")
    pairs = np.array(numbers, np.int64).reshape(-1, 2)
    runs = pairs[pairs[:, 0].argsort()].cumsum(axis=1) - 1
    if (np.diff(runs.ravel(), prepend=0) < 0).any():
        raise ValueError(f"line {line} has runs that overlap, or that start before pixel 1")
    return runs


def _trace_objects(objects: list[np.ndarray], shape: tuple[int, int]) -> list[Geometry | None]:
    """Trace the runs down the columns, unless their starts repeat at the width of the image."""
    steps = np.concatenate([[], *(np.diff(runs[:, 0]) for runs in objects)])
    column_votes, row_votes = ((abs(steps - side) <= MAX_OUTLINE_STEP).sum() for side in shape)
    is_row_major = bool(row_votes > 2 * column_votes)
    return [
        trace_runs(np.diff(runs.ravel(), prepend=0), shape, is_row_major=is_row_major)
        for runs in objects
    ]
