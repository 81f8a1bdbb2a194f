"""Discovery of the tables that label a directory's images, and merging them into one dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vgcn.datasets.directories import DirectoryTree
from vgcn.datasets.image_index import ImageIndex
from vgcn.datasets.labels import has_labels, read_labels
from vgcn.datasets.name_parsing import detect_split, make_word_set, parse_split_name, tokenize_name
from vgcn.datasets.samples import TRAIN, Dataset, as_splits, index_classes
from vgcn.datasets.table_parser import (
    AMBIGUOUS_LABEL_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    Table,
    canonicalize_name,
    find_column,
    peek_header,
    read_table,
)
from vgcn.datasets.tables import from_table

# These columns identify split files, predictions and bounding boxes, which also have labels.
_NON_LABEL_TABLE_COLUMNS = (
    "fingerprint",
    "confidence",
    "probability",
    "prediction",
    "predicted",
    "xmin",
)
_PREDICTION_FILE_WORDS = make_word_set(
    "pred preds prediction predictions submission samplesubmission"
)


class LabelTable(NamedTuple):
    table: Table
    images: ImageIndex
    split: int | None  # The split in the table's file name or directory name.


def find_label_tables(root: DirectoryTree, messages: list[str]) -> list[LabelTable]:
    """Return the label tables below ``root``, and report skipped tables in ``messages``."""
    tables = []
    for file, index in _iter_candidate_tables(root, ImageIndex(root)):
        if _PREDICTION_FILE_WORDS.intersection(tokenize_name(file.stem)) or not file.is_file():
            continue
        header = peek_header(file)
        if header is None or find_column(header, _NON_LABEL_TABLE_COLUMNS) is not None:
            continue
        try:
            table = read_table(file)
        except ValueError as error:
            if find_column(header, LABEL_COLUMN_NAMES + AMBIGUOUS_LABEL_COLUMN_NAMES) is not None:
                raise
            messages.append(f"Skipped an unreadable table. {error}")
            continue
        if _is_label_table(table, index):
            names = [*file.parts[len(root.path.parts) : -1], file.stem]
            splits = (split for split in map(detect_split, reversed(names)) if split is not None)
            tables.append(LabelTable(table, index, next(splits, None)))
        else:
            messages.append(f"Skipped {file}, which does not assign one label per image.")
    return tables


def read_label_tables(root: DirectoryTree, tables: list[LabelTable], group: str | None) -> Dataset:
    """Merge ``tables``, which must cover distinct splits or directories, into one dataset."""
    _check_disjoint_tables(root, tables)
    datasets = [from_table(table, index, group) for table, index, _ in tables]
    paths = [path for table_dataset in datasets for path in table_dataset.images]
    y, classes = index_classes(
        table_dataset.classes[i] for table_dataset in datasets for i in table_dataset.y.tolist()
    )
    if len(datasets) > 1:
        _check_label_consistency(tables, datasets)
    splits = [
        _resolve_splits(root, table_dataset, table.split)
        for table_dataset, table in zip(datasets, tables, strict=True)
    ]
    dataset = Dataset(paths, y=y, classes=classes, splits=as_splits(np.concatenate(splits)))
    if grouped_by := next(
        (table_dataset.grouped_by for table_dataset in datasets if table_dataset.grouped_by), None
    ):
        groups = [
            np.array(table_dataset.paths if table_dataset.groups is None else table_dataset.groups)
            for table_dataset in datasets
        ]
        dataset.groups, dataset.grouped_by = np.concatenate(groups), grouped_by
    return dataset


def _iter_candidate_tables(
    directory: DirectoryTree, index: ImageIndex
) -> Iterator[tuple[Path, ImageIndex]]:
    """Yield each table with an index of the nearest enclosing directory that contains images."""
    for file in directory.tables:
        yield file, index
    for child in directory.image_subdirectories + directory.imageless_subdirectories:
        yield from _iter_candidate_tables(child, ImageIndex(child) if child.image_count else index)


def _is_label_table(table: Table, index: ImageIndex) -> bool:
    cells = [row[table.image_column] for row in table.rows.values()]
    if not has_labels(table) or not any(
        index.find_matches(table.file.parent, cell) for cell in cells
    ):
        return False
    # A table of class IDs and names also matches images with numeric names. Unlike a label table,
    # it repeats no label.
    if all(map(str.isdigit, cells)) and 2 * len(cells) <= index.directory.image_count:
        return len(set(read_labels(table))) < len(cells)
    return True


def _resolve_splits(root: DirectoryTree, dataset: Dataset, table_split: int | None) -> np.ndarray:
    """Return the splits from the split column, else ``table_split``, else the image directories."""
    if dataset.splits is not None:
        return dataset.splits
    if table_split is not None:
        return np.full(len(dataset), table_split)
    return infer_splits_from_directories(root.path, dataset.images)


def infer_splits_from_directories(root: Path, paths: list[Path]) -> np.ndarray:
    """Return each image's split, from the names of the directories between ``root`` and the image.

    All images are `TRAIN` unless every path names a split and at least one names `TRAIN`.
    """
    depth = len(root.parts)
    splits = [
        next(
            (split for split in map(parse_split_name, path.parts[depth:-1]) if split is not None),
            None,
        )
        for path in paths
    ]
    return np.full(len(paths), TRAIN) if None in splits or TRAIN not in splits else np.array(splits)


def _check_disjoint_tables(root: DirectoryTree, tables: list[LabelTable]) -> None:
    files = [table.file for table, *_ in tables]
    splits = {table.split for table in tables}
    directories = {file.parent for file in files}
    has_distinct_splits = len(splits) == len(tables) and None not in splits
    has_distinct_directories = len(directories) == len(tables) and not any(
        directories & set(path.parents) for path in directories
    )
    if not (has_distinct_splits or has_distinct_directories):
        raise ValueError(
            f"{root.path} has several tables that could contain the labels: "
            f"{', '.join(map(str, files[:6]))}. Pass one of them as the dataset."
        )


def _check_label_consistency(tables: list[LabelTable], datasets: list[Dataset]) -> None:
    spellings: dict[str, tuple[str, Path]] = {}
    labels: dict[Path, tuple[str, Path]] = {}
    for (table, *_), table_dataset in zip(tables, datasets, strict=True):
        for name in table_dataset.classes:
            first_name, file = spellings.setdefault(canonicalize_name(name), (name, table.file))
            if first_name != name:
                raise ValueError(
                    f"{name!r} in {table.file} looks like {first_name!r} in {file}. Use the same "
                    "spelling."
                )
        for path, class_index in zip(table_dataset.images, table_dataset.y.tolist(), strict=True):
            first_name, file = labels.setdefault(
                path, (table_dataset.classes[class_index], table.file)
            )
            if first_name != table_dataset.classes[class_index]:
                raise ValueError(
                    f"{path} has one label in {file} and another in {table.file}. Keep one."
                )
