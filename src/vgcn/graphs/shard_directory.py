"""Identification of the files in a shard directory that vgcn wrote, and so may replace."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from vgcn.graphs.storage import INDEX_FILE, SHARD_PATTERN, read_shard_metadata
from vgcn.settings.option_format import format_option


def find_managed_shards(directory: Path) -> dict[Path, dict[str, Any]]:
    """Return the metadata of each shard that vgcn wrote. It is empty for a corrupt shard."""
    shards = {}
    indexed_count = _read_index(directory).get("shards", 0)
    for path in filter(Path.is_file, directory.glob(SHARD_PATTERN)):
        if match := re.fullmatch(r"shard-(\d{5,})", path.stem):
            try:
                if "key" in (metadata := read_shard_metadata(path)):
                    shards[path] = metadata
            except ValueError:
                if int(match[1]) < indexed_count or _has_vgcn_header(path):
                    shards[path] = {}
    return shards


def _read_index(directory: Path) -> dict[str, Any]:
    """Return the parsed index file, or an empty dict if it is missing or invalid."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        index = json.loads((directory / INDEX_FILE).read_bytes())
        if isinstance(index["shards"], int) and "settings" in index:
            return index
    return {}


def check_output_directory(
    directory: Path,
    shard_paths: list[Path],
    managed_paths: set[Path],
    job_key: str,
    *,
    overwrite: bool,
) -> None:
    """Raise `ValueError` unless the job may write ``shard_paths`` and the index file."""
    unmanaged_paths = set(directory.glob("[!.]*")) - managed_paths
    if index := _read_index(directory):
        unmanaged_paths.discard(directory / INDEX_FILE)
    if conflicts := unmanaged_paths & {*shard_paths, directory / INDEX_FILE}:
        raise ValueError(
            f"{min(conflicts)} is not from vgcn's shards, or is damaged. Move it, or choose "
            "another directory."
        )
    if names := [path.name for path in unmanaged_paths if not path.name.startswith("shard-")]:
        raise ValueError(
            f"{directory} holds other files, such as {min(names)}. Write the shards to a "
            "dedicated directory."
        )
    if index and index.get("job") != job_key and not overwrite:
        raise ValueError(
            f"{directory} holds the finished shards of other images or settings. Choose another "
            f"directory, or add {format_option('overwrite', True)}."
        )


def list_managed_files(directory: Path) -> list[Path]:
    index_paths = [directory / INDEX_FILE] if _read_index(directory) else []
    return [*index_paths, *find_managed_shards(directory)]


def _has_vgcn_header(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"vgcn"' in file.read(64)
