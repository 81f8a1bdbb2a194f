"""Lock a run directory, and prevent the loss of an earlier run or of a user's files."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from vgcn.datasets.directories import scan_directory_tree
from vgcn.runs import run_directory as files
from vgcn.storage.files import remove_file, write_json
from vgcn.storage.temporary_files import remove_stale_temporary_files
from vgcn.training.annotation_splits import DEFAULT_FOLD_COUNT
from vgcn.training.distributed import broadcast_from_rank_zero, is_rank_zero

# The data set loader also uses both names to exclude a run directory from the classes.
LOCK_FILE = ".vgcn-lock"
MANIFEST_FILE = ".vgcn-run.json"


@dataclass
class RunDirectoryLock:
    """A context manager that locks a directory from data loading until the run is written.

    Entering only locks and validates. No file changes before `start_run`, and the results of an
    earlier run remain until the new ones replace them. Under ``torchrun``, only rank 0 acts.

    Attributes:
        data_path: The training data, which is never replaced or deleted.
        is_demo: Whether the run is a demo, which replaces an earlier demo without ``overwrite``.
        is_segmentation: Whether the run trains on annotations, and so writes fewer files.
    """

    directory: Path
    overwrite: bool = False
    resume: bool = False
    fold_count: int | None = None
    data_path: Path | None = None
    is_demo: bool = False
    is_segmentation: bool = False
    _previous_files: set[str] = field(default_factory=set, init=False)  # Of an earlier run.
    _exit_stack: ExitStack = field(default_factory=ExitStack, init=False)

    def __enter__(self) -> Self:
        if self.is_segmentation:  # It may be cross-validated without being asked to.
            self.fold_count = self.fold_count or DEFAULT_FOLD_COUNT
        with ExitStack() as stack:
            broadcast_from_rank_zero(lambda: self._acquire_lock(stack))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        with self._exit_stack:
            if exception_type is None:  # Stale results could be mistaken for this run's.
                self._delete_files(self._previous_files.difference(self._result_files))

    def start_run(self) -> None:
        """Write the manifest of planned files, and delete old checkpoints unless resuming."""
        if not is_rank_zero():
            return
        remove_stale_temporary_files(self.directory)
        managed_files = self._previous_files.union(
            self._result_files, files.list_checkpoint_files(self.fold_count)
        )
        self._write_manifest(managed_files)
        self._exit_stack.callback(self._prune_manifest, managed_files)
        if not self.resume:
            self._delete_files(self._previous_checkpoints)
        if self.is_demo:
            (self.directory / files.DEMO_MARKER_FILE).touch()
        else:
            self._delete_files(self._previous_files & {files.DEMO_MARKER_FILE})

    @property
    def _result_files(self) -> list[str]:
        if self.is_segmentation:
            names, figure = files.COMMON_RESULT_FILES, files.STROKES_FIGURE_FILE
        else:
            names, figure = files.list_result_files(self.fold_count), files.DIGITS_FIGURE_FILE
        return [*names, figure, files.DEMO_MARKER_FILE] if self.is_demo else names

    @property
    def _previous_checkpoints(self) -> set[str]:
        return set(filter(files.CHECKPOINT_PATTERN.fullmatch, self._previous_files))

    def _acquire_lock(self, stack: ExitStack) -> None:
        for path in reversed([self.directory, *self.directory.parents]):
            if not path.is_dir():
                path.mkdir(exist_ok=True)
                stack.callback(_try_remove, path.rmdir)  # Succeeds only if it stays empty.
        try:
            stack.enter_context(FileLock(self.directory / LOCK_FILE, blocking=False))
        except Timeout:
            raise ValueError(
                f"{self.directory} is in use by another run. Wait for it to finish, or change "
                "--output."
            ) from None
        # This fails on Windows, which cannot delete a locked file.
        stack.callback(_try_remove, (self.directory / LOCK_FILE).unlink)
        existing_files = {path.name for path in self.directory.iterdir()}
        self._previous_files = _read_manifest(self.directory) & existing_files
        self._reject_class_directory()
        self._check_conflicts(existing_files)

    def _reject_class_directory(self) -> None:
        """Reject a directory of training images, since the loader skips run directories."""
        in_data = self.data_path and self.data_path.resolve() in self.directory.resolve().parents
        if in_data and not self._previous_files and scan_directory_tree(self.directory).image_count:
            raise ValueError(f"{self.directory} holds images of the data set. Change --output.")

    def _check_conflicts(self, existing_files: set[str]) -> None:
        conflicts = [name for name in self._result_files if name in existing_files]
        conflicts += [
            name for name in existing_files if files.is_checkpoint_file(name, self.fold_count)
        ]
        data_path = self.data_path.resolve() if self.data_path and self.data_path.exists() else None
        for name in [*conflicts, *self._previous_files]:
            path = self.directory / name
            if path.resolve() == data_path:
                raise ValueError(f"{path} is the data, and would be overwritten. Change --output.")
            is_protected = name == files.SPLIT_FILE or files.CHECKPOINT_PATTERN.fullmatch(name)
            if path.is_dir() or (is_protected and name not in self._previous_files):
                raise ValueError(
                    f"{path} is not part of a run, but the run would write a file of that name. "
                    "Move it, or change --output."
                )
        if self.overwrite:
            return
        if not (self.is_demo and files.DEMO_MARKER_FILE in self._previous_files):
            if self._previous_checkpoints and not self.resume:
                advice = "Add" if self.is_demo else "Add --resume to continue it, or"
                raise ValueError(
                    f"{self.directory} holds an unfinished run. {advice} --overwrite to restart."
                )
            if self._previous_files and not self._previous_checkpoints:
                raise ValueError(
                    f"{self.directory} already holds a finished run. Change --output, or add "
                    "--overwrite."
                )
        if user_files := [name for name in conflicts if name not in self._previous_files]:
            raise ValueError(
                f"{self.directory / user_files[0]} already exists. Change --output, or add "
                "--overwrite."
            )

    def _write_manifest(self, names: set[str]) -> None:
        write_json(self.directory / MANIFEST_FILE, {"files": sorted(names)}, indent=2)

    def _prune_manifest(self, names: set[str]) -> None:
        """Drop missing files, so that a later user file of such a name is not overwritten."""
        with suppress(OSError):  # A full disk must not mask the error that ended the run.
            if existing_files := {name for name in names if (self.directory / name).exists()}:
                self._write_manifest(existing_files)
            else:
                self._delete_files({MANIFEST_FILE})

    def _delete_files(self, names: set[str]) -> None:
        for name in names:
            remove_file(self.directory / name)


def _read_manifest(directory: Path) -> set[str]:
    """Return the manifest's file names, without a split file that the user has replaced."""
    try:
        names = set(json.loads((directory / MANIFEST_FILE).read_bytes())["files"])
    except OSError, ValueError, LookupError, TypeError:
        return set()
    return (
        names if files.is_split_file(directory / files.SPLIT_FILE) else names - {files.SPLIT_FILE}
    )


def _try_remove(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()
