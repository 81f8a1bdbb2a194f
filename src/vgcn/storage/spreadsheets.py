"""CSV output that is protected against formula injection in spreadsheets."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from vgcn.storage.files import PathLike, write_atomically

FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGNED_NUMBER_PATTERN = re.compile(r"[-+]\d+(\.\d+)?")


@contextmanager
def open_csv_writer(path: PathLike, header: Sequence[str]) -> Iterator[Callable[..., object]]:
    """Write ``header``, and yield a function ``write(row, numbers=())`` that writes one row.

    The cells of ``row`` are escaped, and ``numbers`` are appended unescaped. The file is written
    atomically.
    """
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_cell, header))
        yield lambda row, numbers=(): writer.writerow([*map(_escape_cell, row), *numbers])


def make_class_column_names(prefix: str, classes: Iterable[object]) -> list[str]:
    """Prefix each class name, so that it cannot be a formula, a number or another column's name."""
    return [f"{prefix}_{name}" for name in classes]


def _escape_cell(cell: object) -> object:
    """Prepend an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = (
        isinstance(cell, str)
        and FORMULA_PATTERN.match(cell)
        and not SIGNED_NUMBER_PATTERN.fullmatch(cell)
    )
    return f"'{cell}" if is_formula else cell
