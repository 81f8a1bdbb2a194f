"""Parsing of CSV, TSV and JSON Lines tables of images."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from vgcn.datasets.samples import normalize_unicode

# Column names, in order of preference.
IMAGE_COLUMN_NAMES = (
    "path",
    "file path",
    "image path",
    "file name",
    "file",
    "image name",
    "image",
    "img path",
    "img name",
    "img",
    "image file",
    "image filename",
    "filepaths",
    "images",
    "image id",
    "img id",
    "file id",
    "isic id",
    "id code",
    "id",
)
LABEL_COLUMN_NAMES = ("label", "class", "class name", "category")
# Each of these can also be metadata rather than the label, so none takes precedence.
AMBIGUOUS_LABEL_COLUMN_NAMES = (
    "labels",
    "label name",
    "label id",
    "class id",
    "class label",
    "classes",
    "category id",
    "diagnosis",
    "dx",
    "target",
    "breed",
    "species",
    "level",
    "grade",
)
MAX_HEADER_LINES = 200  # The header must be within this many lines.


@dataclass(frozen=True)
class Table:
    file: Path
    header: list[str]
    # Keyed by first line number. Each row is at least as long as the header.
    rows: dict[int, list[str]]
    image_column: int

    def get_cells(self, column: int) -> list[str]:
        """Return the values of ``column``, or raise `ValueError` if one is empty."""
        for line, row in self.rows.items():
            if not row[column]:
                raise self.make_error(
                    line, f"{self.header[column]!r} is empty. Fill it in or remove the row."
                )
        return [row[column] for row in self.rows.values()]

    def get_categorical_values(self, column: int) -> list[str]:
        """Return the class or group names in ``column``, each of which must have one spelling."""
        names = [normalize_unicode(cell) for cell in self.get_cells(column)]
        spellings: dict[str, str] = {}
        canonical_names = {name: canonicalize_name(name) for name in set(names)}
        for line, name in zip(self.rows, names, strict=True):
            first_spelling = spellings.setdefault(canonical_names[name], name)
            if name != first_spelling:
                raise self.make_error(
                    line,
                    f"{name!r} looks like {first_spelling!r} above. Use one spelling, or "
                    "rename one.",
                )
        return names

    def make_error(self, line: int, message: str) -> ValueError:
        return ValueError(f"{self.file}, line {line}: {message}")


def find_column(header: list[str], names: Iterable[str]) -> int | None:
    """Return the index of the first of ``names`` in ``header``, ignoring case and separators."""
    keys = [_normalize_column_name(cell) for cell in header]
    return next(
        (keys.index(key) for key in map(_normalize_column_name, names) if key in keys), None
    )


def canonicalize_name(name: str) -> str:
    """Normalize case, whitespace and a trailing ``.0``, to detect inconsistent spellings.

    Single letters keep their case, because the classes may be an alphabet.
    """
    name = unicodedata.normalize("NFKC", name)
    name = re.sub(r"[\s\0]+|\.0*$", "", name)
    return name.casefold() if len(name) > 1 else name


def peek_header(file: Path, *, require_labels: bool = True) -> list[str] | None:
    """Return the header if it names an image column, or else None. The rows are not validated."""
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        first_lines = list(islice(stream, MAX_HEADER_LINES))
    if file.suffix.lower() == ".jsonl":
        header = _parse_json_rows(file, first_lines).get(0, [])
        return None if _find_header_index([header], require_labels) is None else header
    return match[1] if (match := _find_delimiter(first_lines, require_labels)) else None


def read_table(file: Path, *, require_labels: bool = True) -> Table:
    """Read ``file``. Its header must name an image column, and labels if ``require_labels``."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            lines = list(stream)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{file} is not a CSV file in UTF-8 ({error}). Save it as 'CSV UTF-8'."
        ) from error
    delimiter = ""
    if file.suffix.lower() == ".jsonl":
        rows = _parse_json_rows(file, lines)
    elif match := _find_delimiter(lines[:MAX_HEADER_LINES], require_labels):
        delimiter = match[0]
        rows = _parse_csv_rows(file, lines, delimiter)
    else:
        rows = {}
    first_rows = list(islice(rows.items(), MAX_HEADER_LINES))
    if (header_index := _find_header_index([row for _, row in first_rows], require_labels)) is None:
        raise make_missing_header_error(file, "label" if require_labels else "mask")
    header_line, header = first_rows[header_index]
    body = {
        line: row + [""] * (len(header) - len(row))
        for line, row in rows.items()
        if line > header_line
    }
    table = Table(file, header, body, find_column(header, IMAGE_COLUMN_NAMES) or 0)
    _check_rows(table, delimiter)
    return table


def make_missing_header_error(file: Path, column: str = "label") -> ValueError:
    return ValueError(
        f"{file} has no header row that names a path and a {column} column. "
        f"Start it with the line: path,{column}"
    )


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", normalize_unicode(name)).casefold()


def _find_header_index(rows: list[list[str]], require_labels: bool) -> int | None:
    """Return the index of the first row with an image column and a label column, or None.

    The fallback is the first row with an image column and two others, which may be one-hot classes.
    Without ``require_labels``, the image column is sufficient.
    """
    image_keys = set(map(_normalize_column_name, IMAGE_COLUMN_NAMES))
    label_keys = set(map(_normalize_column_name, LABEL_COLUMN_NAMES + AMBIGUOUS_LABEL_COLUMN_NAMES))
    keys = [set(map(_normalize_column_name, row)) - {""} for row in rows]
    with_images = [i for i, row in enumerate(keys) if row & image_keys]
    with_labels = [i for i in with_images if keys[i] & label_keys] or [
        i for i in with_images if len(keys[i]) > 2
    ]
    return next(iter(with_labels if require_labels else with_images), None)


def _find_delimiter(first_lines: list[str], require_labels: bool) -> tuple[str, list[str]] | None:
    """Return the delimiter and the header, or None.

    Each line is parsed separately, so that an unclosed quote cannot hide the header.
    """
    candidates = [
        (
            delimiter,
            next(
                csv.reader(
                    [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
                )
            ),
        )
        for line in first_lines
        for delimiter in ",;\t"
    ]
    header_index = _find_header_index([row for _, row in candidates], require_labels)
    return None if header_index is None else candidates[header_index]


def _parse_csv_rows(file: Path, lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """Return the non-blank rows by line number, with their cells stripped."""
    # Make an unclosed quote on the last line span several lines too.
    lines = [*lines, "\n"]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, start = {}, 1
    try:
        for row in reader:
            # Validate the quoting of a multi-line row in strict mode.
            if reader.line_num > start:
                row_lines = lines[start - 1 : reader.line_num]
                list(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
            if any(cells := [cell.strip() for cell in row]):
                rows[start] = cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise _make_unclosed_quote_error(file, start) from error
    return rows


def _parse_json_rows(file: Path, lines: list[str]) -> dict[int, list[str]]:
    """Parse one JSON object per line. The keys of scalar values form the header, at line 0."""
    records = {}
    for line, text in enumerate(lines, 1):
        try:
            if text.strip():
                records[line] = dict(json.loads(text).items())
        except (json.JSONDecodeError, AttributeError) as error:
            raise ValueError(
                f"{file}, line {line}: this is not a JSON object. Correct or remove the line."
            ) from error
    header = list(
        {
            key: 0
            for record in records.values()
            for key in record
            if not isinstance(record[key], list | dict)
        }
    )
    return {0: header} | {
        line: ["" if record.get(key) is None else str(record[key]).strip() for key in header]
        for line, record in records.items()
    }


def _check_rows(table: Table, delimiter: str) -> None:
    for line, row in table.rows.items():
        if delimiter and "\n" in "".join(row) and _has_embedded_rows(row, table, delimiter):
            raise _make_unclosed_quote_error(table.file, line)
        if any(row[len(table.header) :]):
            raise table.make_error(
                line, "the row has more cells than the header. Quote values with a separator."
            )


def _has_embedded_rows(row: list[str], table: Table, delimiter: str) -> bool:
    """Return whether a multi-line cell contains table rows.

    This occurs when an unclosed quote is terminated by an unrelated quote on a later line.
    """
    column = table.image_column
    row_image = row[column]
    suffix = Path(row_image).suffix
    for line in (line for cell in row for line in cell.split("\n")[1:]):
        cells = line.split(delimiter)
        if len(cells) > max(column, 1):
            image = cells[column].strip()
            is_image_name = (
                Path(image).suffix[1:].isalnum()
                if suffix
                else " " not in image and (len(image) == len(row_image) or not image.isalpha())
            )
            if image and is_image_name:
                return True
    return False


def _make_unclosed_quote_error(file: Path, line: int) -> ValueError:
    return ValueError(
        f'{file}, line {line}: a quote (") opens here and is not closed, so the following rows '
        "would become part of one cell. Close the quote or remove it."
    )
