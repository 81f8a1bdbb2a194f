"""Resolution of table cells (paths, file names or IDs without an extension) to image files."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from vgcn.datasets.directories import DirectoryTree, scan_directory_tree
from vgcn.datasets.name_parsing import detect_split
from vgcn.datasets.samples import TEST, TRAIN, VAL, normalize_unicode
from vgcn.datasets.table_parser import Table


class ImageIndex:
    """A lazily built index of the images below a directory, by their trailing path components."""

    def __init__(self, directory: Path | DirectoryTree) -> None:
        self._source = directory
        self._paths_by_depth: dict[int, dict[str, list[Path]]] = {}

    @cached_property
    def directory(self) -> DirectoryTree:
        return (
            self._source
            if isinstance(self._source, DirectoryTree)
            else scan_directory_tree(self._source)
        )

    def find_matches(self, base_directory: Path, cell: str) -> list[Path]:
        """Return ``base_directory / cell`` if it exists, else the images that end in ``cell``.

        ``cell`` may use either path separator, and either Unicode normalization form.
        """
        name = cell.replace("\\", "/")
        spellings = (
            [name]
            if name.isascii()
            else [name, normalize_unicode(name), unicodedata.normalize("NFD", name)]
        )
        for spelling in spellings:
            if (path := base_directory / spelling).is_file():
                return [path]
        name = normalize_unicode(name).removeprefix("./")
        return self._get_suffix_index(name.count("/") + 1).get(name, [])

    def _get_suffix_index(self, depth: int) -> dict[str, list[Path]]:
        """Index the images by their last ``depth`` path components, with and without extension."""
        if depth not in self._paths_by_depth:
            paths_by_suffix: dict[str, list[Path]] = defaultdict(list)
            for path in self.directory.iter_images():
                path_suffix = normalize_unicode("/".join(path.parts[-depth:]))
                paths_by_suffix[path_suffix].append(path)
                paths_by_suffix[path_suffix.rpartition(".")[0]].append(path)
            self._paths_by_depth[depth] = paths_by_suffix
        return self._paths_by_depth[depth]


def locate_images(table: Table, index: ImageIndex, splits: Sequence[int | None]) -> list[Path]:
    """Return each row's image path, resolving ambiguous cells by split and by table name."""
    base_directory = table.file.parent
    paths, missing = [], []
    for line, cell, split in zip(
        table.rows, table.get_cells(table.image_column), splits, strict=True
    ):
        matches = index.find_matches(base_directory, cell)
        if len(matches) > 1:
            matches = _filter_matches(
                matches, len(index.directory.path.parts), split, table.file.stem
            )
        if len(matches) > 1:
            raise table.make_error(
                line,
                f"{cell!r} could be {matches[0]} or {matches[1]}. Use its path relative to the "
                "table's directory, with the extension.",
            )
        paths += matches
        if not matches:
            missing.append((line, cell))
    if missing:
        line, cell = missing[0]
        raise table.make_error(
            line,
            f"there is no file {base_directory / cell}, and no image of that name in a "
            f"subdirectory ({len(missing)} of {len(table.rows)} are missing). Correct the path, "
            "which is relative to the table's directory, or remove the row.",
        )
    return paths


def _filter_matches(
    matches: list[Path], depth: int, split: int | None, table_name: str
) -> list[Path]:
    # Validation images often have their own table but are stored with the training images.
    for expected_split in {TRAIN: [TRAIN], VAL: [VAL, TRAIN], TEST: [TEST], None: []}[split]:
        if split_matches := [
            path for path in matches if expected_split in map(detect_split, path.parts[depth:-1])
        ]:
            matches = split_matches
            break
    return [path for path in matches if table_name in path.parts[depth:-1]] or matches
