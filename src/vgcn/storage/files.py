"""Atomic file writes, and the removal of cached and intermediate files."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import TypeIs

from vgcn.storage.temporary_files import (
    open_temporary_file,
    remove_stale_files_periodically,
    remove_stale_temporary_files,
)

PathLike = str | os.PathLike[str]
# Delays between rename attempts, in seconds. A virus scanner releases a file within their sum.
RENAME_RETRY_DELAYS_SECONDS = 0.05, 0.2, 0.5, 1.0

# Files that other programs keep beside a file, and would apply to its replacement: SQLite's
# journals, and GDAL's statistics, overviews and mask.
SIDECAR_SUFFIXES = {
    ".gpkg": ("-wal", "-shm", "-journal", ".aux.xml"),
    **dict.fromkeys((".tif", ".tiff", ".png", ".jpg"), (".aux.xml", ".ovr", ".msk")),
}


class FileLockedError(OSError):
    """Another program has locked a file, so the new content was written to ``fallback_path``."""

    def __init__(self, message: str, fallback_path: Path | None = None) -> None:
        super().__init__(message)
        self.fallback_path = fallback_path


def is_path(value: object) -> TypeIs[PathLike]:
    # Faster than an isinstance check against `os.PathLike`.
    return isinstance(value, str) or hasattr(value, "__fspath__")


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path in the directory of ``path``, and rename it to ``path`` on success."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_files_periodically(target.parent)
    try:
        temporary_path, lock_file = open_temporary_file(target.parent)
    except OSError as error:
        raise _make_path_error(target, error) from error
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if sys.platform == "win32":  # Windows cannot rename an open file.
            lock_file.close()
        _rename_with_retries(temporary_path, target)
        for suffix in SIDECAR_SUFFIXES.get(target.suffix.lower(), ()):
            remove_file(target.with_name(target.name + suffix))
    except FileLockedError:
        raise
    except OSError as error:
        if error.filename is None or error.filename == str(temporary_path):
            raise _make_path_error(target, error) from error
        raise
    finally:
        lock_file.close()
        remove_file(temporary_path)


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    """Write ``value`` to ``path`` atomically, as JSON with a final newline."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=indent) + "\n")


def _rename_with_retries(temporary_path: Path, target: Path) -> None:
    """Rename ``temporary_path`` to ``target``, or else copy it to a numbered fallback path.

    Windows denies the rename while a program such as Excel has either file open.
    """
    for delay in (*RENAME_RETRY_DELAYS_SECONDS, 0):
        with suppress(PermissionError):
            temporary_path.replace(target)
            return
        time.sleep(delay)
    numbered_paths = (target.with_stem(f"{target.stem} ({number})") for number in count(2))
    fallback_path = next(
        path for path in chain([target], numbered_paths) if not os.path.lexists(path)
    )
    shutil.copyfile(temporary_path, fallback_path)
    if fallback_path == target:  # Only the temporary file was locked.
        return
    raise FileLockedError(
        f"{target} cannot be replaced, probably because another program has it open. The new file "
        f"was written to {fallback_path.name} in the same directory. Close that program, and "
        f"rename the new file to {target.name}.",
        fallback_path,
    )


def run_writers(*writers: Callable[[], None]) -> None:
    """Call every writer, then raise one `FileLockedError` for all the files that were locked."""
    messages = []
    for write in writers:
        try:
            write()
        except FileLockedError as error:
            messages.append(str(error))
    if messages:
        raise FileLockedError("\n".join(messages))


def remove_file(path: Path) -> None:
    """Delete ``path``, unless it is missing or another program has locked it."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)


def evict_cache_files(paths: Iterable[Path], max_bytes: int) -> None:
    """Delete the least recently used files, by mtime, until the rest fit in ``max_bytes``."""
    stats = {path: path.stat() for path in paths}
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
        if (max_bytes := max_bytes - stats[path].st_size) < 0:
            path.unlink()


def validate_suffix(path: PathLike, suffixes: tuple[str, ...]) -> str:
    """Return the lowercase suffix of ``path``, which must be one of ``suffixes``."""
    if (suffix := Path(path).suffix.lower()) not in suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(suffixes)}.")
    return suffix


def _make_path_error(target: Path, error: OSError) -> OSError:
    """Return a copy of ``error`` whose file name is ``target``."""
    return OSError(error.errno, error.strerror or str(error), str(target))


def get_parts_directory(output: Path) -> Path:
    """Return the directory that stores a job's partial results until ``output`` is complete."""
    return output.with_name(f".{output.name}.parts")


def clear_parts(directory: Path, parts: Iterable[Path]) -> None:
    """Delete the files in ``parts``, and ``directory`` if it is then empty."""
    with suppress(OSError):
        for path in list(parts):
            path.unlink()
        remove_stale_temporary_files(directory)
        directory.rmdir()
