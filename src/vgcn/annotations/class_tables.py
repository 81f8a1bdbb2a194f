"""Read the tables that name classes: a user's class map, and the table beside a set of masks."""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vgcn.annotations.labels import VOID, Label, format_colour, parse_colour, sanitize_name
from vgcn.annotations.text_files import MAX_CLASS_TABLE_BYTES, read_text, translate_parse_errors
from vgcn.datasets.arrays import read_classes
from vgcn.datasets.masks import is_mask_name
from vgcn.datasets.name_parsing import detect_split
from vgcn.datasets.table_parser import MAX_HEADER_LINES, find_column

WILDCARD = "*"  # In a class map, it matches every label that no other row matches.
CLASS_TABLE_NAMES = (
    "classes.txt",
    "class_names.txt",  # LabelMe's conversion to VOC.
    "labelmap.txt",  # CVAT's export of masks.
    "class_dict.csv",
    "label_class_dict.csv",
    "classes.csv",
    "_classes.csv",  # Roboflow.
)
# Column names, in order of preference.
_CLASS_COLUMN_NAMES = ("class", "to", "new", "target", "class name", "class names", "name", "label")
_VALUE_COLUMN_NAMES = ("value", "pixel value", "class id", "id", "index")
_COLOUR_COLUMN_NAMES = ("colour", "color", "hex", "rgb")
_KEY_COLUMN_NAMES = (
    *_VALUE_COLUMN_NAMES,
    *_COLOUR_COLUMN_NAMES,
    "code",
    "from",
    "old",
    "source",
    "name",
    "label",
)
_RGB_COLUMN_NAMES = ("r", "red"), ("g", "green"), ("b", "blue")
_CSV_FIX = "Use a header such as value,class or colour,class or name,class, and one row per label."

type ClassMapLike = str | os.PathLike[str] | Mapping[str | int, str | int | None]


class ClassTable(NamedTuple):
    """The classes that a dataset declares for its masks.

    Attributes:
        source: The file or the format that declares them, for messages.
        rows: Each class's name, with its value or colour if they are stated. Without values, the
            row index is the value.
        is_per_image: Whether the table belongs to one mask, so that only its names are shared.
    """

    source: str
    rows: tuple[Label, ...]
    is_per_image: bool = False


def read_class_map(class_map: ClassMapLike) -> dict[str, str]:
    """Return the class for each case-folded name, value or colour. An empty class is ignored."""
    if isinstance(class_map, Mapping):
        return {
            _normalize_key(str(key)): "" if name is None else sanitize_name(str(name))
            for key, name in class_map.items()
        }
    if not isinstance(class_map, str | os.PathLike):
        raise ValueError(f"class_map must be a path or a dict, not {type(class_map).__name__}.")
    classes: dict[str, str] = {}
    with translate_parse_errors(os.fspath(class_map), "classes", _CSV_FIX):
        for line, keys, name in _iter_csv_rows(Path(class_map).expanduser()):
            for key in keys:
                if classes.setdefault(key, name) != name:
                    raise ValueError(f"line {line} maps {key} to a second class, {name!r}")
    return classes


def find_class_table(masks: list[Path]) -> ClassTable | None:
    """Read the class table in the common directory of ``masks``.

    Search upwards for as long as a directory is named for a split or for masks.
    """
    try:
        directory = Path(os.path.commonpath([path.absolute().parent for path in masks]))
    except ValueError:  # The paths are on different drives.
        return None
    while True:
        for name in CLASS_TABLE_NAMES:
            if (directory / name).is_file():
                return read_class_table(directory / name)
        if not is_mask_name(directory.name) and detect_split(directory.name) is None:
            return None
        directory = directory.parent


def read_class_table(file: Path) -> ClassTable:
    if file.suffix.lower() == ".csv":
        with translate_parse_errors(file, "classes", _CSV_FIX):
            rows = [_make_table_row(*row) for row in _iter_csv_rows(file)]
    elif file.name == "labelmap.txt":
        with translate_parse_errors(file, "classes", "Use one line per class: name:r,g,b::"):
            lines = map(str.strip, read_text(file, MAX_CLASS_TABLE_BYTES).splitlines())
            rows = [_parse_label_map_line(line) for line in lines if line and line[0] != "#"]
    else:
        names = read_classes(file) or []
        # LabelMe numbers its list from -1 if it starts with `__ignore__`.
        rows = list(map(Label.from_name, names[1:] if names[:1] == ["__ignore__"] else names))
    return ClassTable(str(file), tuple(rows))


def _parse_label_map_line(line: str) -> Label:
    name, _, remainder = line.partition(":")
    channels = remainder.partition(":")[0]
    return Label.from_name(name, parse_colour(_normalize_key(channels)))


def _make_table_row(line: int, keys: list[str], name: str) -> Label:
    value = next((int(key) for key in keys if key.isdecimal()), None)
    colour = next(filter(None, map(parse_colour, keys)), None)
    if value is None and colour is None:
        raise ValueError(f"line {line} has no value or colour")
    return Label(Label.from_name(name).name or VOID, value, colour)


def _iter_csv_rows(file: Path) -> Iterator[tuple[int, list[str], str]]:
    """Yield the line number, the keys and the class of each row."""
    rows = _read_csv(file)
    header = next(iter(rows.values()))
    class_column = find_column(header, _CLASS_COLUMN_NAMES)
    key_columns = [find_column(header, [name]) for name in _KEY_COLUMN_NAMES]
    key_columns = [column for column in key_columns if column not in (None, class_column)]
    rgb_columns = [find_column(header, names) for names in _RGB_COLUMN_NAMES]
    if class_column is not None and (key_columns or None not in rgb_columns):
        del rows[min(rows)]
    elif not any(header[2:]):  # Two columns need no header.
        class_column, key_columns, header = 1, [0], header[:2]
    else:
        raise ValueError(f"line {min(rows)} does not name the columns")
    if not rows:
        raise ValueError("it has no rows below the header")
    for line, row in rows.items():
        if any(row[len(header) :]):
            raise ValueError(f"line {line} has more than {len(header)} cells")
        if len(row) <= class_column:
            raise ValueError(f"line {line} has no cell for the class")
        row = row + [""] * len(header)
        keys = [
            _parse_key(row[column], header[column], line)
            for column in key_columns
            if column is not None and row[column]
        ]
        channels = [_normalize_key(row[column]) for column in rgb_columns if column is not None]
        if len(channels) == 3 and any(channels):
            keys.append(_parse_key(",".join(channels), "rgb", line))
        if not keys:
            raise ValueError(f"line {line} has no value, colour or name")
        yield line, keys, sanitize_name(row[class_column])


def _read_csv(file: Path) -> dict[int, list[str]]:
    """Return the non-blank rows by line number, without the title rows above the table."""
    text = read_text(file, MAX_CLASS_TABLE_BYTES)
    # The header is the first row that names columns. Without one, the first row with two cells.
    first_rows = [
        (index, delimiter, [cell.strip() for cell in row])
        for index, line in enumerate(text.split("\n")[:MAX_HEADER_LINES])
        for delimiter in "\t;,"
        for row in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if sum(map(bool, row)) > 1
    ]
    if not first_rows:
        raise ValueError("it has no row with two cells")
    start, delimiter, _ = next(
        (
            entry
            for entry in first_rows
            if find_column(entry[2], _CLASS_COLUMN_NAMES) is not None
            and find_column(entry[2], (*_KEY_COLUMN_NAMES, "r", "red")) is not None
        ),
        first_rows[0],
    )
    body = io.StringIO(text.split("\n", start)[-1])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    rows = {}
    for row in reader:
        if any("\n" in cell.strip() for cell in row):
            raise ValueError(f"a quote is still open on line {start + reader.line_num}")
        if any(cells := [cell.strip() for cell in row]):
            rows[start + reader.line_num] = cells
    return rows


def _parse_key(cell: str, column_name: str, line: int) -> str:
    """Normalize a cell, which must be a value or a colour if its column is named so."""
    key = _normalize_key(cell)
    if find_column([column_name], _COLOUR_COLUMN_NAMES) is not None and key != WILDCARD:
        key = f"#{cell.lower()}" if parse_colour(key) is None else key
        if parse_colour(key) is None:
            raise ValueError(f"line {line} has {cell!r}, which is not a colour")
    elif find_column([column_name], _VALUE_COLUMN_NAMES) is not None and not re.fullmatch(
        r"-?\d+|\*", key
    ):
        raise ValueError(f"line {line} has {cell!r}, which is not an integer")
    return key


def _normalize_key(cell: str) -> str:
    """Convert a cell to a `Label` alias: ``07.0`` to ``7``, and ``(255, 0, 0)`` to ``#ff0000``."""
    text = sanitize_name(cell).casefold()
    if re.fullmatch(r"\+?\d{1,15}([.,]\d{1,2})?|\d([.,]\d+)?e\+\d", text.replace("e+0", "e+")):
        number = float(text.replace(",", "."))
        return str(int(number)) if number.is_integer() else text
    if match := re.fullmatch(r"(?:rgb)?[(\[]?(\d{1,3})[ ,]+(\d{1,3})[ ,]+(\d{1,3})[)\]]?", text):
        if (colour := parse_colour(list(map(int, match.groups())))) is None:
            raise ValueError(f"the colour {cell} has a channel above 255")
        return format_colour(colour)
    return text
