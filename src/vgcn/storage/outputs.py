"""Checks that a command never overwrites an input, and overwrites other files only on request."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vgcn.storage.band_files import is_image_directory
from vgcn.storage.files import PathLike, is_path
from vgcn.storage.input_files import iter_input_files


def check_outputs(targets: Iterable[Path], inputs: Iterable[object], *, overwrite: bool) -> None:
    """Raise `ValueError` unless all ``targets`` may be written. Non-path ``inputs`` are ignored."""
    targets = list(targets)
    _check_distinct_paths(targets)
    if not (existing_paths := list(filter(os.path.lexists, targets))):
        return
    # A directory, such as a run, can receive outputs.
    input_paths = [os.fspath(path) for path in inputs if is_path(path)]
    files = [
        path for path in input_paths if is_image_directory(Path(path)) or not Path(path).is_dir()
    ]
    input_ids = set(map(_get_file_id, iter_input_files(files))) - {None}
    for target in existing_paths:
        if target.is_dir():
            raise ValueError(f"{target} is a directory. Choose another output path.")
        if _get_file_id(target) in input_ids:
            raise ValueError(
                f"{target} is an input, and would be overwritten. Choose another output path."
            )
    if not overwrite:
        remainder_text = (
            f", as do {len(existing_paths) - 1:,} more of the outputs"
            if len(existing_paths) > 1
            else ""
        )
        raise ValueError(
            f"{existing_paths[0]} already exists{remainder_text}. Choose another output path, or "
            "add --overwrite."
        )


def _check_distinct_paths(targets: list[Path]) -> None:
    """Compare without regard to case, as the file systems of Windows and macOS do."""
    path_keys = set()
    for target in targets:
        key = str(target.parent.resolve() / target.name).casefold()
        if key in path_keys:
            raise ValueError(f"Two outputs would both write {target}. Rename one.")
        path_keys.add(key)


def _get_file_id(path: PathLike) -> tuple[int, int] | None:
    """Return (device, inode), which is equal for all paths and links to a file, or None."""
    with suppress(OSError, ValueError):
        stat = os.stat(path)  # noqa: PTH116
        return stat.st_dev, stat.st_ino
    return None
