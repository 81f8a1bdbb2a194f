"""Datasets defined by a table of image paths and labels."""

from pathlib import Path

import numpy as np

from vgcn.datasets.groups import extract_groups_by_pattern
from vgcn.datasets.image_index import ImageIndex, locate_images
from vgcn.datasets.labels import read_labels
from vgcn.datasets.name_parsing import detect_split, parse_split_name
from vgcn.datasets.samples import Dataset, as_splits, index_classes
from vgcn.datasets.table_parser import Table, find_column, read_table

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
# Column names, in order of preference.
_SPLIT_COLUMN_NAMES = ("split", "subset")
_GROUP_COLUMN_NAMES = ("group", "group id", "patient", "patient id", "slide", "slide id")


def read_csv(file: Path, group: str | None = None) -> Dataset:
    """Read a table of images and labels, with optional split and group columns.

    ``group`` is a column name or, if there is no such column, a regular expression on file names.
    """
    dataset = from_table(read_table(file), ImageIndex(file.parent), group)
    dataset.splits = None if dataset.splits is None else as_splits(dataset.splits)
    return dataset


def from_table(table: Table, index: ImageIndex, group: str | None) -> Dataset:
    """Convert ``table`` to a dataset. Its split column is kept even if all rows are `TRAIN`."""
    if not table.rows:
        raise ValueError(f"{table.file} lists no images. Add one row per image below the header.")
    y, classes = index_classes(read_labels(table))
    splits = read_splits(table)
    paths = locate_images(table, index, splits or [detect_split(table.file.stem)] * len(y))
    _check_label_consistency(table, paths, y)
    dataset = Dataset(
        paths, y=y, classes=classes, splits=np.array(splits, "i1") if splits else None
    )
    dataset.groups, dataset.grouped_by = read_groups(table, paths, group)
    return dataset


def _check_label_consistency(table: Table, paths: list[Path], y: np.ndarray) -> None:
    first_occurrences: dict[Path, tuple[int, int]] = {}
    for line, path, label in zip(table.rows, paths, y.tolist(), strict=True):
        first_line, first_label = first_occurrences.setdefault(path, (line, label))
        if label != first_label:
            raise table.make_error(
                line, f"{path} has another label on line {first_line}. Keep one."
            )


def read_splits(table: Table) -> list[int] | None:
    """Return each row's split, or None if ``table`` has no split column."""
    if (column := find_column(table.header, _SPLIT_COLUMN_NAMES)) is None:
        return None
    splits = []
    for line, name in zip(table.rows, table.get_cells(column), strict=True):
        if (split := parse_split_name(name)) is None:
            raise table.make_error(line, f"{name!r} is not a split. Use train, val or test.")
        splits.append(split)
    return splits


def read_groups(
    table: Table, paths: list[Path], group: str | None
) -> tuple[np.ndarray | None, str | None]:
    """Return each row's group and a description of its source, or (None, None)."""
    if (
        column := find_column(table.header, _GROUP_COLUMN_NAMES if group is None else [group])
    ) is not None:
        return np.array(table.get_categorical_values(column)), f"column {table.header[column]}"
    if group is None:
        return None, None
    try:
        return extract_groups_by_pattern(paths, group), f"pattern {group}"
    except ValueError as error:
        raise ValueError(
            f"{table.file} has no column {group!r}, only {', '.join(table.header)}. {error}"
        ) from error
