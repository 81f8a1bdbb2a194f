"""Serialisation of the fields of a `GraphSet`, as one file or as a directory of shards."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from vgcn.datasets.samples import EXCLUDED
from vgcn.features.blocks import get_layout_from_settings
from vgcn.graphs.arrays import (
    ARRAY_KEYS,
    NO_CLASS_FRACTIONS,
    NO_EMBEDDINGS,
    GraphArrays,
    concatenate_graph_arrays,
)
from vgcn.graphs.records import NO_RECORDS, RECORD_DTYPE
from vgcn.settings.graphs import GraphSettings
from vgcn.storage.archive import (
    read_archive,
    read_header,
    translate_corruption_errors,
    write_archive,
)
from vgcn.storage.files import PathLike

ARCHIVE_KIND = "graph set"
FORMAT_VERSION = 6
NUMBER_COLUMNS = ("y", "splits")
TEXT_COLUMNS = ("paths", "groups")
INDEX_FILE = "shards.json"  # Written last, so its presence marks the directory as complete.
SHARD_PATTERN = "shard-*.safetensors"


def get_shard_path(directory: Path, index: int) -> Path:
    return directory / f"shard-{index:05}.safetensors"


def has_shards(path: Path) -> bool:
    return (path / INDEX_FILE).is_file() or any(
        file.stem.removeprefix("shard-").isdigit() for file in path.glob(SHARD_PATTERN)
    )


def write_graph_set(
    path: PathLike, fields: dict[str, Any], metadata: dict[str, Any] | None = None
) -> None:
    """Write the ``fields`` of a `GraphSet`. `read_shard_metadata` reads ``metadata`` back."""
    arrays = dict(zip(ARRAY_KEYS, fields["arrays"], strict=True))
    arrays |= {name: fields[name] for name in NUMBER_COLUMNS if fields[name] is not None}
    records = arrays.pop("records")
    arrays |= {f"records/{name}": records[name] for name in RECORD_DTYPE.names or ()}
    # Strings are stored as NUL-terminated bytes, because a safetensors header is limited to 100 MB.
    arrays |= {
        name: np.frombuffer(os.fsencode("".join(text + "\0" for text in fields[name])), np.uint8)
        for name in TEXT_COLUMNS
        if fields[name]
    }
    header = {
        "settings": fields["settings"].to_json(),
        "classes": fields["classes"],
        "grouped_by": fields["grouped_by"],
        "notes": metadata or {},
    }
    if fields["node_classes"]:
        header["node_classes"] = fields["node_classes"]
    else:
        del arrays["shares"]
    if not arrays["embeddings"].size:
        del arrays["embeddings"]
    write_archive(path, ARCHIVE_KIND, FORMAT_VERSION, header, arrays)


def read_shard_metadata(path: Path) -> dict[str, Any]:
    return read_header(path, ARCHIVE_KIND, FORMAT_VERSION).get("notes", {})


def read_graph_sizes(path: Path) -> np.ndarray:
    """Return the node count and pair count of each graph, without reading the other arrays."""
    with safe_open(path, "numpy") as file:
        return file.get_tensor("sizes")[:, :2]


def read_graph_set(path: PathLike) -> dict[str, Any]:
    """Return the validated fields of a `GraphSet`, from a file or a directory of shards."""
    return _read_shards(Path(path)) if has_shards(Path(path)) else _read_file(path)


def _read_file(path: PathLike) -> dict[str, Any]:
    with read_archive(path, ARCHIVE_KIND, FORMAT_VERSION) as (header, stored):
        defaults = {
            "records": _assemble_records(stored),
            "shares": NO_CLASS_FRACTIONS,
            "embeddings": NO_EMBEDDINGS,
        }
        arrays = GraphArrays._make((defaults | stored)[key] for key in ARRAY_KEYS)
        node_classes = header.get("node_classes", [])
        if not isinstance(node_classes, list) or (
            arrays.class_fractions.shape[1:] != (len(node_classes),)
        ):
            raise ValueError("shares does not have one column for each of node_classes")
        arrays.check_structure()
        arrays.check_values()
        columns: dict[str, Any] = {name: stored[name] for name in NUMBER_COLUMNS if name in stored}
        for name in stored.keys() & TEXT_COLUMNS:
            columns[name] = os.fsdecode(stored[name].tobytes()).split("\0")[:-1]
        if any(len(column) != len(arrays.sizes) for column in columns.values()):
            raise ValueError(f"a column's length differs from its {len(arrays.sizes)} graphs")
        settings = GraphSettings.from_json(header["settings"])
        names = get_layout_from_settings(settings).names
        width = 2 * settings.pretrained.feature_width if settings.pretrained else 0
        if (names and arrays.x.shape[1] != len(names)) or arrays.embeddings.shape[1] != width:
            raise ValueError("the number of features in x or embeddings does not match settings")
        if (classes := header["classes"]) and isinstance(classes[0], str):
            _check_codes(columns["y"], len(classes), "labels in y")
        elif "y" in columns and not np.isfinite(columns["y"]).all():
            raise ValueError("a label in y is not a finite number")
        if "splits" in columns:
            _check_codes(columns["splits"], EXCLUDED + 1, "splits")
        return columns | {
            "arrays": arrays,
            "settings": settings,
            "classes": classes,
            "grouped_by": header["grouped_by"],
            "node_classes": node_classes or None,
        }


def _check_codes(codes: np.ndarray, count: int, name: str) -> None:
    if codes.ndim != 1 or codes.dtype.kind not in "iu" or ((codes < 0) | (codes >= count)).any():
        raise ValueError(f"the {name} are not a vector of integers from 0 to {count - 1}")


def _assemble_records(stored: dict[str, np.ndarray]) -> np.ndarray:
    if "records/identity" not in stored:  # Formats 1 and 2 have no records.
        return NO_RECORDS
    records = np.empty(len(stored["records/identity"]), RECORD_DTYPE)
    for name in RECORD_DTYPE.names or ():
        records[name] = stored[f"records/{name}"]
    return records


def _read_shards(directory: Path) -> dict[str, Any]:
    if not (index_path := directory / INDEX_FILE).is_file():
        raise ValueError(f"The shards in {directory} are unfinished. Repeat the command to resume.")
    with translate_corruption_errors(index_path, ARCHIVE_KIND):
        index = json.loads(index_path.read_bytes())
        settings = GraphSettings.from_json(index["settings"])
        shard_indices = range(index["shards"])
    first = _read_file(get_shard_path(directory, 0))
    column_parts = defaultdict(list)

    def generate_parts() -> Iterator[GraphArrays]:
        for shard_index in shard_indices:
            path = get_shard_path(directory, shard_index)
            fields = _read_file(path) if shard_index else first
            if (
                fields.keys() != first.keys()
                or any(fields[name] != first[name] for name in ("classes", "node_classes"))
                or settings.list_differences(fields["settings"])
            ):
                raise ValueError(f"{path} is from another set. Build the shards again.")
            for name in fields.keys() & {*NUMBER_COLUMNS, *TEXT_COLUMNS}:
                column_parts[name].append(fields[name])
            yield fields["arrays"]

    arrays = concatenate_graph_arrays(
        generate_parts(), len(shard_indices) * len(first["arrays"].sizes)
    )
    columns = {
        name: list(chain.from_iterable(parts)) if name in TEXT_COLUMNS else np.concatenate(parts)
        for name, parts in column_parts.items()
    }
    return first | columns | {"arrays": arrays, "settings": settings}
