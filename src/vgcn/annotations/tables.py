"""CSV files that list the annotation file of each image."""

from pathlib import Path

from vgcn.annotations.formats.registry import RUN_LENGTH_TABLE, SHAPE_SUFFIXES, detect_format
from vgcn.datasets.directories import DirectoryTree
from vgcn.datasets.image_index import ImageIndex
from vgcn.datasets.table_parser import (
    LABEL_COLUMN_NAMES,
    Table,
    find_column,
    peek_header,
    read_table,
)
from vgcn.io.decoders import IMAGE_SUFFIXES

_COLUMN_NAMES = ("mask", "annotations", "annotation", "masks", "mask path", "mask file", "label")


def find_annotation_column(table: Table) -> int | None:
    """Return the index of the column of annotation files, or None.

    The column must contain file names, since ``mask`` can also be a yes/no attribute of a face.
    """
    for column in (find_column(table.header, [name]) for name in _COLUMN_NAMES):
        cells = [] if column is None else [row[column] for row in table.rows.values()]
        if any(cell.lower().endswith((*IMAGE_SUFFIXES, *SHAPE_SUFFIXES)) for cell in cells):
            return column
    return None


def _read_annotation_table(file: Path) -> Table | None:
    """Return the table in ``file``, or None if it has no column of annotation files."""
    header = peek_header(file, require_labels=False)
    if header is None or find_column(header, _COLUMN_NAMES) is None:
        return None
    table = read_table(file, require_labels=False)
    return None if find_annotation_column(table) is None else table


def is_segmentation_table(file: Path) -> bool:
    """Return whether ``file`` lists annotations but no image labels, which would take priority."""
    if detect_format(file) is RUN_LENGTH_TABLE:
        return True
    if (table := _read_annotation_table(file)) is None:
        return False
    images = table.get_cells(table.image_column)
    # If an image has several rows, the classes are those of its masks.
    return find_class_column(table) is None or len(set(images)) < len(images)


def find_class_column(table: Table) -> int | None:
    column = find_column(table.header, LABEL_COLUMN_NAMES)
    return None if column == find_annotation_column(table) else column


def find_annotation_table(tree: DirectoryTree) -> Path | None:
    files = [
        file
        for file in tree.tables
        if file.is_file()
        and "submission" not in file.name.lower()
        and (detect_format(file) is RUN_LENGTH_TABLE or _read_annotation_table(file) is not None)
    ]
    if len(files) > 1:
        raise ValueError(
            f"{files[0]} and {files[1]} both list images with their annotations. Pass one of "
            "them as the data, or merge them into one file with a column named split."
        )
    return files[0] if files else None


def locate_annotations(table: Table, column: int) -> list[Path]:
    directory, paths = table.file.parent, []
    # The index is empty, so that a bare mask file name cannot match the image of the same name.
    index = ImageIndex(DirectoryTree(directory))
    for line, cell in zip(table.rows, table.get_cells(column), strict=True):
        if not (matches := index.find_matches(directory, cell)):
            raise table.make_error(
                line,
                f"there is no file {directory / cell}. Correct the path, which is relative to "
                "the CSV file, or remove the row.",
            )
        paths += matches
    return paths
