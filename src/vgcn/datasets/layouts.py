"""Reading a directory of images that are labelled by tables or by subdirectory names."""

import logging
from pathlib import Path

import numpy as np

from vgcn.datasets.class_directories import read_class_directories
from vgcn.datasets.directories import DirectoryTree, scan_directory_tree
from vgcn.datasets.groups import GROUPED_BY_SUBDIRECTORY, extract_groups_by_pattern
from vgcn.datasets.label_tables import LabelTable, find_label_tables, read_label_tables
from vgcn.datasets.name_parsing import get_content_words, make_word_set
from vgcn.datasets.samples import Dataset
from vgcn.datasets.table_parser import canonicalize_name

MAX_WARNINGS = 8
_CLASS_WORDS = make_word_set("category class grade label level stage type")


def read_image_directory(path: Path, group: str | None = None) -> Dataset:
    """Read the dataset in ``path``. ``group`` is a column name or a file name pattern."""
    root = scan_directory_tree(path)
    messages: list[str] = []
    root.require_images()
    if tables := find_label_tables(root, messages):
        dataset = _read_with_tables(root, tables, group, messages)
    else:
        try:
            dataset, layout_messages = read_class_directories(root)
        except ValueError as error:
            raise ValueError(" ".join([str(error), *messages[:3]])) from None
        messages += layout_messages
    if group is not None and dataset.grouped_by in (None, GROUPED_BY_SUBDIRECTORY):
        dataset.groups = extract_groups_by_pattern(dataset.images, group)
        dataset.grouped_by = f"pattern {group}"
    if len(messages) > MAX_WARNINGS:  # Some datasets have one table per image.
        omitted_count = len(messages) - MAX_WARNINGS
        messages[1 : 1 + omitted_count] = [
            f"Omitted {omitted_count} similar warnings about {path}."
        ]
    for message in messages:
        logging.getLogger("vgcn").warning("%s", message)
    return dataset


def _read_with_tables(
    root: DirectoryTree, tables: list[LabelTable], group: str | None, messages: list[str]
) -> Dataset:
    """Read the labels from ``tables``, unless the directories are classes too.

    In that case both must agree, and the tables only add their splits and groups.
    """
    table_names = ", ".join(str(table.file) for table, *_ in tables[:6]) + (
        ", ..." if len(tables) > 6 else ""
    )
    try:
        directory_dataset, layout_messages = read_class_directories(root)
    except ValueError:  # The directories are not classes, so only the tables apply.
        directory_dataset, layout_messages = None, []
    try:
        table_dataset = read_label_tables(root, tables, group)
    except ValueError as error:
        if directory_dataset is None or not _is_class_level(directory_dataset.classes, ()):
            raise
        raise ValueError(
            f"{error} To use the directories as classes, move the tables out of {root.path}."
        ) from error
    if directory_dataset is None or not _is_class_level(
        directory_dataset.classes, table_dataset.classes
    ):
        messages.append(f"Read the labels from {table_names}.")
        labelled_paths = set(table_dataset.images)
        if unlabelled_paths := [path for path in root.iter_images() if path not in labelled_paths]:
            messages.append(
                f"Skipped {len(unlabelled_paths)} image(s) without a label, "
                f"such as {unlabelled_paths[0]}."
            )
        return table_dataset

    row_indices = {path: row for row, path in enumerate(table_dataset.images)}
    _check_label_consistency(root, directory_dataset, table_dataset, row_indices, table_names)
    if row_indices.keys() != set(directory_dataset.images):
        messages += [
            *layout_messages,
            f"Skipped {table_names}, whose images differ from the class directories.",
        ]
        return directory_dataset
    order = np.array([row_indices[path] for path in directory_dataset.images])
    if table_dataset.splits is not None:
        directory_dataset.splits = table_dataset.splits[order]
    if table_dataset.groups is not None:
        directory_dataset.groups = table_dataset.groups[order]
        directory_dataset.grouped_by = table_dataset.grouped_by
    messages += [*layout_messages, f"Also read {table_names}, which matches the class directories."]
    return directory_dataset


def _is_class_level(directory_names: tuple[str, ...], labels: tuple[str, ...]) -> bool:
    """Return whether ``directory_names`` can be classes.

    A single name, or names that differ only by a number or letter (``part1``, ``siteA``), are not
    classes unless they match ``labels``. Names such as ``grade1`` and ``grade2`` are.
    """
    if set(map(canonicalize_name, directory_names)) & set(map(canonicalize_name, labels)):
        return True
    content_word_sets = {
        frozenset(word for word in get_content_words(name) if len(word) > 1)
        for name in directory_names
    }
    return len(content_word_sets) > 1 or (
        len(directory_names) > 1 and not _CLASS_WORDS.isdisjoint(content_word_sets.pop())
    )


def _check_label_consistency(
    root: DirectoryTree,
    directory_dataset: Dataset,
    table_dataset: Dataset,
    row_indices: dict[Path, int],
    table_names: str,
) -> None:
    """Raise `ValueError` unless the table labels map one-to-one to the class directories.

    The table may use other names for the classes, such as numbers.
    """
    canonical_classes = {canonicalize_name(name): name for name in directory_dataset.classes}
    directory_by_label = {
        name: canonical_classes[canonicalize_name(name)]
        for name in table_dataset.classes
        if canonicalize_name(name) in canonical_classes
    }
    label_by_directory = {directory: label for label, directory in directory_by_label.items()}
    for path, class_index in zip(
        directory_dataset.images, directory_dataset.y.tolist(), strict=True
    ):
        if path in row_indices:
            directory = directory_dataset.classes[class_index]
            label = table_dataset.classes[table_dataset.y[row_indices[path]]]
            expected = (
                directory_by_label.setdefault(label, directory),
                label_by_directory.setdefault(directory, label),
            )
            if expected != (directory, label):
                raise ValueError(
                    f"{table_names} and the class directories disagree: {path} is in "
                    f"{directory!r}, but is listed as {label!r}. To use the table, pass it as the "
                    f"dataset. To use the directories, move the table out of {root.path}."
                )
