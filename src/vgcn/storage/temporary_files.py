"""Temporary files for atomic writes, and the removal of those that a killed process left.

A writer keeps its temporary file open and locked. The operating system closes and unlocks the file
when the process exits, so an unlocked file is stale.
"""

import fnmatch
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

TEMPORARY_NAME_FORMAT = ".vgcn-{}.part"
MAX_ENTRIES_PER_WRITE = 64  # The number of directory entries listed per write, amortized.

_writes_to_skip: dict[Path, int] = {}


def open_temporary_file(directory: Path) -> tuple[Path, BinaryIO]:
    """Create an empty file that `remove_stale_temporary_files` skips until it is closed."""
    while True:
        path = directory / TEMPORARY_NAME_FORMAT.format(uuid.uuid4().hex)
        file = path.open("xb")
        # On a file system without locks, no file is removed as stale either.
        with suppress(OSError):
            _lock_file(file, blocking=True)
        # Another process may have removed the file before it was locked.
        if path.exists():
            return path, file
        file.close()


def remove_stale_temporary_files(directory: Path) -> None:
    """Delete the temporary files in ``directory`` that no process is writing."""
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(directory)  # noqa: PTH208
    for path in map(directory.joinpath, fnmatch.filter(names, TEMPORARY_NAME_FORMAT.format("*"))):
        with suppress(OSError):
            if sys.platform == "win32":  # Windows cannot delete an open file.
                path.unlink()
            elif path.is_file():
                with path.open("rb+") as file:
                    _lock_file(file, blocking=False)
                    path.unlink()
    if len(names) >= MAX_ENTRIES_PER_WRITE:
        _writes_to_skip[directory] = len(names) // MAX_ENTRIES_PER_WRITE


def remove_stale_files_periodically(directory: Path) -> None:
    """Remove stale files before a write, at an interval proportional to the directory's size."""
    if remaining_writes := _writes_to_skip.pop(directory, 0):
        _writes_to_skip[directory] = remaining_writes - 1
    else:
        remove_stale_temporary_files(directory)


def _lock_file(file: BinaryIO, *, blocking: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
