"""Find and parse the attribute that holds the class of each shape."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from vgcn.annotations.labels import Label, parse_colour, sanitize_name, unpack_rgb
from vgcn.annotations.shape_collection import ShapeOptions
from vgcn.annotations.text_files import JSONObject
from vgcn.datasets.table_parser import find_column
from vgcn.io.errors import UnreadableFileError
from vgcn.settings.option_format import format_option
from vgcn.storage.spreadsheets import make_class_column_names

PREDICTION = "that are vgcn's own predictions"
MAX_FIELDS = 1000  # Of a JSON file. Each has a cell for every shape.
_CLASS_FIELD_NAMES = (
    "class",
    "label",
    "class name",
    "category",
    "classification",
    "label name",
    "class id",
    "class value",
    "label id",
    "category id",
)
_ID_FIELD_NAMES = ("id", "fid", "object id", "ogc fid", "uuid")


def read_field_labels(
    path: Path, fields: dict[str, np.ndarray], count: int, options: ShapeOptions
) -> tuple[list[Label], str | None]:
    """Return the labels of ``count`` shapes, and the field if only its values identify it.

    Objects need no class, so their classes are never inferred from a field of another name.
    """
    class_field = options.class_field
    if options.has_instances and class_field is None:
        fields = {name: fields[name] for name in fields if _is_class_field_name(name)}
        if all(cell is None or cell == "" for column in fields.values() for cell in column):
            return [Label()] * count, None
    field = (
        _infer_class_field(path, fields)
        if class_field is None
        else _find_field(path, fields, class_field)
    )
    if not _is_categorical(fields[field]):
        raise UnreadableFileError(
            f"The field {field!r} of {path} holds fractions or lists, which are not classes. "
            f"Set {format_option('class_field')} to one of {_describe_fields(fields)}."
        )
    is_inferred = class_field is None and not _is_class_field_name(field)
    labels = [_parse_label(cell) or Label() for cell in fields[field].tolist()]
    return labels, field if is_inferred else None


def make_columns(records: list[JSONObject]) -> dict[str, np.ndarray]:
    """Convert JSON objects to one column per key, with None for a missing value."""
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) > MAX_FIELDS:
        raise ValueError(
            f"its shapes have {len(names):,} attributes, and the limit is {MAX_FIELDS}"
        )
    return {name: np.fromiter((record.get(name) for record in records), object) for name in names}


def is_prediction(attributes: Mapping[str, object], label: Label | str) -> bool:
    """Return whether a shape is from a map that vgcn wrote, and still has its predicted class."""
    if not isinstance(label, Label) or attributes.get("confidence") is None:
        return False
    (name,) = make_class_column_names("p", [label.identifier])
    return attributes.get(name) == attributes["confidence"]


def _is_class_field_name(name: str) -> bool:
    return find_column([name], _CLASS_FIELD_NAMES) is not None


def _find_field(path: Path, fields: dict[str, np.ndarray], name: str) -> str:
    if name in fields:
        return name
    if (column := find_column(list(fields), [name])) is None:
        raise UnreadableFileError(
            f"{path} has no field {name!r}. Set {format_option('class_field')} to one of "
            f"{_describe_fields(fields)}."
        )
    return list(fields)[column]


def _infer_class_field(path: Path, fields: dict[str, np.ndarray]) -> str:
    """Return the field with a name in `_CLASS_FIELD_NAMES`, or else the only categorical one."""
    field_labels = {
        name: labels
        for name, column in fields.items()
        if _is_categorical(column) and any(labels := list(map(_parse_label, column.tolist())))
    }
    class_fields = [name for name in field_labels if _is_class_field_name(name)]
    if len({_encode_partition(field_labels[name]) for name in class_fields}) == 1:
        # The fields are equivalent, such as a class name and its code. Prefer the name.
        return max(class_fields, key=lambda name: fields[name].dtype == object)
    candidates = class_fields or [
        name
        for name, labels in field_labels.items()
        if find_column([name], _ID_FIELD_NAMES) is None or len(set(labels)) < len(labels)
    ]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise UnreadableFileError(
            f"The shapes in {path} have no class field. Add a field named class"
            + (
                f", or set {format_option('class_field')} to one of {_describe_fields(fields)}."
                if fields
                else "."
            )
        )
    raise UnreadableFileError(
        f"{path} has several fields that could hold the classes: "
        f"{_describe_fields({name: fields[name] for name in candidates})}. Choose one with "
        f"{format_option('class_field')}."
    )


def _is_categorical(column: np.ndarray) -> bool:
    if column.dtype.kind == "f":
        return not np.nan_to_num(column % 1).any()
    return column.dtype.kind in "biu" or all(
        isinstance(cell, str | int | None) for cell in column.tolist()
    )


def _encode_partition(labels: list[Label | None]) -> tuple[int, ...]:
    """Number ``labels`` by first occurrence, so that equal partitions compare equal."""
    indices: dict[Label | None, int] = {}
    return tuple(indices.setdefault(label, len(indices)) for label in labels)


def _parse_label(cell: object) -> Label | None:
    if isinstance(cell, int | float):  # An integer field with nulls is read as floats.
        return Label.from_text(str(int(cell))) if 0 <= cell < np.inf else None
    if not isinstance(cell, str):
        return None
    if cell.startswith("{"):  # A GIS has converted QuPath's classification to text.
        with suppress(ValueError):
            return parse_qupath_classification(json.loads(cell))
    return label if (label := Label.from_text(cell)) != Label() else None


def parse_qupath_classification(classification: JSONObject) -> Label:
    """Join the parts of a derived class as QuPath shows them, as in ``Tumor: Positive``."""
    if isinstance(classification, str):
        return Label.from_text(classification)
    colour = classification.get("color", classification.get("colorRGB"))
    names: list[str] = []
    while classification:
        names[:0] = classification.get("names") or [str(classification.get("name") or "")]
        classification = classification.get("parentClass", {})
    name = sanitize_name(": ".join(filter(None, names)))
    rgb = unpack_rgb(colour) if isinstance(colour, int) else parse_colour(colour)
    return Label(name, None, rgb) if name else Label()


def _describe_fields(fields: dict[str, np.ndarray]) -> str:
    """List the field names, each with up to three of its values."""
    examples = {
        name: list(dict.fromkeys(str(cell)[:20] for cell in column[:100] if cell is not None))
        for name, column in fields.items()
    }
    return ", ".join(
        f"{name} ({', '.join(values[:3])}{', ...' if len(values) > 3 else ''})"
        for name, values in examples.items()
    )
