"""Reading a table's labels, from a single label column or from one-hot class columns."""

import re
from functools import lru_cache

from vgcn.datasets.table_parser import (
    AMBIGUOUS_LABEL_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    Table,
    find_column,
    make_missing_header_error,
)

_BINARY_ALIASES = {"true": "1", "false": "0", "": "0"}


def read_labels(table: Table) -> list[str]:
    """Return the class name of each row."""
    if (column := find_column(table.header, LABEL_COLUMN_NAMES)) is not None:
        return table.get_categorical_values(column)
    candidate_columns = _find_ambiguous_columns(table)
    if len(candidate_columns) > 1:
        raise ValueError(
            f"{table.file} has several columns that could contain the labels: "
            f"{', '.join(table.header[column] for column in candidate_columns)}. "
            "Rename one to label."
        )
    return (
        _read_discrete_labels(table, candidate_columns[0])
        if candidate_columns
        else _read_one_hot_labels(table)
    )


def has_labels(table: Table) -> bool:
    """Return whether ``table`` has label or one-hot columns, even if some rows are invalid."""
    column = find_column(table.header, LABEL_COLUMN_NAMES)
    if columns := _find_ambiguous_columns(table) if column is None else [column]:
        return any(row[column] for row in table.rows.values() for column in columns)
    return 2 * _count_one_hot_rows(table, _find_one_hot_columns(table)) > len(table.rows)


def _find_ambiguous_columns(table: Table) -> list[int]:
    return sorted(
        column
        for name in AMBIGUOUS_LABEL_COLUMN_NAMES
        if (column := find_column(table.header, [name])) is not None
    )


def _read_discrete_labels(table: Table, column: int) -> list[str]:
    """Read a column such as ``target``, and reject it if it contains fractional values."""
    names = table.get_categorical_values(column)
    for line, name in zip(table.rows, names, strict=True):
        if re.fullmatch(r"[-+]?\d*[.,]\d*[1-9]\d*", name):
            raise table.make_error(
                line,
                f"{table.header[column]!r} is {name}, which looks like a measurement. If the "
                "column contains classes, rename it to label.",
            )
    return names


def _read_one_hot_labels(table: Table) -> list[str]:
    if not (columns := _find_one_hot_columns(table)):
        raise make_missing_header_error(table.file)
    labels = []
    for line, row in table.rows.items():
        for column in columns:
            if _parse_binary_cell(row[column]) is None:
                raise table.make_error(
                    line, f"{table.header[column]!r} is {row[column]!r}. Use 0 or 1."
                )
        names = [table.header[column] for column in columns if _parse_binary_cell(row[column])]
        if len(names) != 1:
            problem = f"{' and '.join(names)} are each 1" if names else "no class is 1"
            raise table.make_error(
                line,
                f"{problem}, but an image must have exactly one class. Correct or remove the row, "
                "or add a label column.",
            )
        labels += names
    return labels


def _find_one_hot_columns(table: Table) -> list[int]:
    """Return the indices of two or more binary columns, or an empty list.

    Columns with a minority of other values are included only if the strictly binary columns do not
    label every row.
    """
    invalid_counts = {
        column: sum(_parse_binary_cell(row[column]) is None for row in table.rows.values())
        for column, name in enumerate(table.header)
        if name and column != table.image_column and any(row[column] for row in table.rows.values())
    }
    columns = [column for column, count in invalid_counts.items() if not count]
    if len(columns) < 2 or _count_one_hot_rows(table, columns) < len(table.rows):
        mostly_binary_columns = [
            column for column, count in invalid_counts.items() if 2 * count < len(table.rows)
        ]
        if len(columns) < 2 or _count_one_hot_rows(
            table, mostly_binary_columns
        ) >= _count_one_hot_rows(table, columns):
            columns = mostly_binary_columns
    return columns if len(columns) > 1 else []


def _count_one_hot_rows(table: Table, columns: list[int]) -> int:
    """Count the rows that have a 1 in exactly one of ``columns``."""
    return sum(
        sum(bool(_parse_binary_cell(row[column])) for column in columns) == 1
        for row in table.rows.values()
    )


@lru_cache(maxsize=256)
def _parse_binary_cell(cell: str) -> bool | None:
    """Return True for any spelling of 1, False for any spelling of 0, and otherwise None."""
    try:
        number = float(_BINARY_ALIASES.get(cell.lower(), cell).replace(",", "."))
    except ValueError:
        return None
    return bool(number) if number in (0, 1) else None
