"""Recursive scanning of directories for image files and tables."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vgcn.datasets.samples import normalize_unicode
from vgcn.io.decoders import IMAGE_SUFFIXES
from vgcn.io.listing import find_combined_images, has_multi_file_names
from vgcn.storage.band_files import RESOLUTION_DIRECTORY_PATTERN, is_image_directory
from vgcn.storage.files import is_path

_TABLE_NAME_PATTERN = re.compile(r".*\.[ct]sv|metadata\.jsonl", re.IGNORECASE)
_RUN_FILE_PATTERN = re.compile(r"model\.safetensors|checkpoint-.*\.safetensors|\.vgcn.*")


@dataclass(eq=False)
class DirectoryTree:
    """A snapshot of a directory and all its descendants."""

    path: Path
    entries: list[Path | DirectoryTree] = field(
        default_factory=list
    )  # Images and subdirectories, sorted by name.
    image_subdirectories: list[DirectoryTree] = field(default_factory=list)
    imageless_subdirectories: list[DirectoryTree] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    image_count: int = 0  # Includes the images of all descendants.

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def direct_images(self) -> list[Path]:
        """The images directly in this directory."""
        return [entry for entry in self.entries if not isinstance(entry, DirectoryTree)]

    def iter_images(self) -> Iterator[Path]:
        for entry in self.entries:
            if isinstance(entry, DirectoryTree):
                yield from entry.iter_images()
            else:
                yield entry

    def iter_directories(self) -> Iterator[DirectoryTree]:
        """Yield this directory and each descendant that contains images, in pre-order."""
        yield self
        for directory in self.image_subdirectories:
            yield from directory.iter_directories()

    def require_images(self) -> None:
        if not self.image_count:
            raise ValueError(
                f"{self.path} contains no images. Add PNG, JPEG or TIFF files, or omit it."
            )


def find_images(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Replace each directory in ``paths`` with its images, recursively and in sorted order."""
    image_paths: list[Path] = []
    for path in map(Path, [paths] if is_path(paths) else paths):
        if path.is_dir():
            directory = scan_directory_tree(path)
            directory.require_images()
            image_paths += directory.iter_images()
        else:
            image_paths.append(path)
    return image_paths


def is_unlabelled(path: Path) -> bool:
    """Return whether ``path`` is an image, or a directory that directly contains images."""
    names = (
        [entry.name for entry in _filter_visible_entries(_list_entries(path))]
        if path.is_dir()
        else [path.name]
    )
    return is_image_directory(path) or any(
        name.lower().endswith(IMAGE_SUFFIXES)
        or RESOLUTION_DIRECTORY_PATTERN.fullmatch(name)
        or is_image_directory(Path(name))
        for name in names
    )


def scan_directory_tree(path: Path, *, quiet: bool = False) -> DirectoryTree:
    """Scan ``path`` recursively, skipping run directories, with a warning unless ``quiet``.

    Symbolic links are followed, except those to an ancestor. The files of a multi-file image, such
    as a scene with one file per band, become one path that `open_source` accepts.
    """
    if is_image_directory(path):
        return DirectoryTree(path, [path], image_count=1)
    run_directories: list[Path] = []
    directory = _build_tree(path, _list_entries(path), frozenset({path.resolve()}), run_directories)
    if run_directories and not quiet:
        logging.getLogger("vgcn").warning(
            "Skipped the vgcn run directory %s.", ", ".join(map(str, run_directories))
        )
    return directory


def _build_tree(
    path: Path,
    entries: list[os.DirEntry[str]],
    ancestors: frozenset[Path],
    run_directories: list[Path],
) -> DirectoryTree:
    directory = DirectoryTree(path)
    for entry in _filter_visible_entries(entries):
        entry_path, is_directory = path / entry.name, entry.is_dir()
        if is_directory and not is_image_directory(entry_path):
            if child := _scan_subdirectory(entry_path, ancestors, run_directories):
                directory.entries.append(child)
        elif is_directory or entry.name.lower().endswith(IMAGE_SUFFIXES):
            directory.entries.append(entry_path)
        elif _TABLE_NAME_PATTERN.fullmatch(entry.name):
            directory.tables.append(entry_path)
    # The bands in a subdirectory such as R10m are combined in its parent.
    is_part = RESOLUTION_DIRECTORY_PATTERN.fullmatch(path.name) and len(ancestors) > 1
    has_children = any(isinstance(entry, DirectoryTree) for entry in directory.entries)
    if not is_part and (has_children or has_multi_file_names(entry.name for entry in entries)):
        _combine_multi_file_images(directory)
    _index_entries(directory)
    return directory


def _combine_multi_file_images(directory: DirectoryTree) -> None:
    """Replace the files of each multi-file image in ``directory`` with the path of that image."""
    paths = directory.direct_images
    for child in directory.entries:
        if isinstance(child, DirectoryTree) and RESOLUTION_DIRECTORY_PATTERN.fullmatch(child.name):
            paths += child.direct_images
    scenes, parts = find_combined_images(directory.path, paths)
    if parts:
        directory.entries += scenes
        directory.entries.sort(key=lambda entry: normalize_unicode(entry.name))
        _remove_images(directory, parts)


def _remove_images(directory: DirectoryTree, paths: set[Path]) -> None:
    directory.entries = [entry for entry in directory.entries if entry not in paths]
    for entry in directory.entries:
        if isinstance(entry, DirectoryTree):
            _remove_images(entry, paths)
    _index_entries(directory)


def _index_entries(directory: DirectoryTree) -> None:
    """Set the attributes of ``directory`` that follow from its entries."""
    children = [entry for entry in directory.entries if isinstance(entry, DirectoryTree)]
    directory.image_subdirectories = [child for child in children if child.image_count]
    directory.imageless_subdirectories = [child for child in children if not child.image_count]
    direct_count = len(directory.entries) - len(children)
    directory.image_count = direct_count + sum(child.image_count for child in children)


def _scan_subdirectory(
    path: Path, ancestors: frozenset[Path], run_directories: list[Path]
) -> DirectoryTree | None:
    """Return None for a symlink cycle, a run directory, or a directory with runs but no images."""
    if (resolved_path := path.resolve()) in ancestors:
        return None
    entries = _list_entries(path)
    if any(_RUN_FILE_PATTERN.fullmatch(entry.name) and entry.is_file() for entry in entries):
        run_directories.append(path)
        return None
    previous_run_count = len(run_directories)
    directory = _build_tree(path, entries, ancestors | {resolved_path}, run_directories)
    return (
        directory if directory.image_count or len(run_directories) == previous_run_count else None
    )


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except OSError as error:
        raise ValueError(
            f"Cannot list {directory}: {error.strerror}. Check its permissions."
        ) from error


def _filter_visible_entries(entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
    """Return ``entries`` sorted by name, without hidden entries and archive metadata."""
    return sorted(
        (entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"),
        key=lambda entry: normalize_unicode(entry.name),
    )
