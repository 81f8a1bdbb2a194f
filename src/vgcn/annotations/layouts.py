"""Separate the files of a dataset into images and annotations, if no named format does."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vgcn.annotations.formats.registry import RUN_LENGTH_TABLE, SHAPE_SUFFIXES, detect_format
from vgcn.annotations.pairing import get_base_name, has_mask_affix, is_mask_directory
from vgcn.datasets.directories import DirectoryTree
from vgcn.datasets.name_parsing import is_container_name
from vgcn.io.decoders import IMAGE_SUFFIXES


class Layout(NamedTuple):
    """Image files and annotation files that are not yet paired."""

    images: list[Path]
    image_root: Path
    files: list[Path]  # The annotation files.
    annotation_root: Path


def make_layout(
    paths: list[Path], image_root: Path, tree: DirectoryTree, *, is_explicit: bool
) -> Layout:
    """Combine the image ``paths`` with the annotations in ``tree``. Either may contain the other.

    If ``is_explicit``, the user passed ``tree`` as the annotations.
    """
    shapes = {path: item for path in iter_shape_candidates(tree) if (item := detect_format(path))}
    files = select_masks(list(tree.iter_images()), tree.path)
    files += [path for path, item in shapes.items() if not item.is_detection_format]
    # YOLO keeps its files in a directory named labels.
    files = files or [path for path in shapes if is_explicit or "labels" in path.parts[-3:-1]]
    real_root, real_tree = image_root.resolve(), tree.path.resolve()
    is_separate = not real_root.is_relative_to(real_tree)
    if is_separate and shapes.keys().isdisjoint(files):  # Beside shapes, images are not masks.
        files = list(tree.iter_images())
    if real_tree.is_relative_to(real_root):
        inner = image_root / real_tree.relative_to(real_root)
        masks = set(select_masks(paths, image_root))
        masks.update(path for path in paths if is_separate and path.is_relative_to(inner))
        paths = [path for path in paths if path not in masks]
    return Layout(paths, image_root, files, tree.path)


def select_masks(paths: list[Path], root: Path) -> list[Path]:
    """Return the ``paths`` that a directory below ``root`` or an affix names as masks."""
    masks = {
        path for path in paths if any(map(is_mask_directory, path.parts[len(root.parts) : -1]))
    }
    affixed = set(filter(has_mask_affix, paths)) - masks
    image_keys = {
        (path.parent, get_base_name(path)) for path in {*paths} - affixed - masks if affixed
    }
    # Trust the affixes only if most of these files have an image in the same directory.
    if 2 * sum((path.parent, get_base_name(path)) in image_keys for path in affixed) > len(affixed):
        masks |= affixed
    return [path for path in paths if path in masks]


def find_sidecar_files(image: Path) -> list[Path]:
    """Return the annotation files in the directory of ``image`` that share its base name."""
    return [
        path
        for path in sorted(image.parent.iterdir())
        if path != image
        and get_base_name(path) == get_base_name(image)
        and (
            has_mask_affix(path)
            if path.suffix.lower() in IMAGE_SUFFIXES
            else (item := detect_format(path)) and not item.is_detection_format
        )
    ]


def find_parallel_mask_directory(directory: Path) -> Path | None:
    """Return ``masks/train`` for ``images/train``, or None unless there is exactly one match."""
    directory = Path(os.path.normpath(directory.absolute()))
    for image_root in (directory, directory.parent):
        if is_container_name(image_root.name):
            candidates = [
                sibling / directory.relative_to(image_root)
                for sibling in image_root.parent.iterdir()
                if sibling != image_root and is_mask_directory(sibling.name)
            ]
            matches = [path for path in candidates if path.is_dir()]
            return matches[0] if len(matches) == 1 else None
    return None


def iter_shape_candidates(tree: DirectoryTree) -> Iterator[Path]:
    """Yield the files in ``tree`` whose suffix is that of a format of shapes, other than tables."""
    suffixes = tuple(set(SHAPE_SUFFIXES) - set(RUN_LENGTH_TABLE.suffixes))
    with os.scandir(tree.path) as entries:
        names = [entry.name for entry in entries if entry.name.lower().endswith(suffixes)]
    yield from (tree.path / name for name in sorted(names) if name[0] != ".")
    for child in tree.image_subdirectories + tree.imageless_subdirectories:
        yield from iter_shape_candidates(child)
