"""Pair annotation files with images by directory and file name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from itertools import product
from pathlib import Path

from vgcn.datasets.masks import is_mask_name
from vgcn.datasets.name_parsing import STOP_WORDS, detect_split, tokenize_name
from vgcn.datasets.samples import normalize_unicode
from vgcn.io.decoders import IMAGE_SUFFIXES

_MASK_WORDS = (
    "masks?|labels?|labell?ed|label_?(?:train)?ids|lab|lbl|gt|gtfine|ground_?truth|truth|seg|"
    "(?:simple[ _])?segmentation|ann|anno|annot|annotations?|manual1?|1stho|rois|roiset"
)
_IMAGE_WORDS = "images?|img|sat|rgb|raw|leftimg8bit|training|test|ome"
_MASK_AFFIX_PATTERN = re.compile(
    rf"^(?:{_MASK_WORDS})(?:[-_. ]|(?=\d))|[-_. ](?:{_MASK_WORDS}|l|m)$"
)
_AFFIX_PATTERN = re.compile(
    rf"^(?:{_MASK_WORDS}|{_IMAGE_WORDS})(?:[-_. ]|(?=\d)|$)"
    rf"|(?:[-_. ](?:{_MASK_WORDS}|{_IMAGE_WORDS}|l|m))+$"
)


def pair_files(
    images: list[Path], image_root: Path, files: list[Path], annotation_root: Path
) -> tuple[dict[Path, Path], list[Path]]:
    """Return the annotation file of each image, and the ``files`` that match no image.

    The directories below the two roots must agree, unless a name is unique on both sides.
    """
    pairs: dict[Path, Path] = {}
    paired_files: set[Path] = set()
    for by_directory, get_name in product((True, False), (_get_stem, get_base_name)):
        image_groups = _group_paths(images, get_name, image_root if by_directory else None)
        file_groups = _group_paths(files, get_name, annotation_root if by_directory else None)
        for key, file_group in file_groups.items():
            image_group = image_groups.get(key, [])
            unpaired_files = [file for file in file_group if file not in paired_files]
            is_ambiguous = not by_directory and len(file_group) + len(image_group) > 2
            if not unpaired_files or not image_group or is_ambiguous:
                continue
            unpaired_images = [image for image in image_group if image not in pairs]
            if not unpaired_images or len(unpaired_files) > 1:
                conflicts = (
                    unpaired_files if unpaired_images else [pairs[image_group[0]], *unpaired_files]
                )
                raise ValueError(
                    f"Both {conflicts[0]} and {conflicts[1]} could be the labels of "
                    f"{image_group[0]}. Keep one, pass only its directory, or list the pairs in "
                    "a CSV file."
                )
            if len(unpaired_images) > 1:
                raise ValueError(
                    f"{unpaired_files[0]} could be the labels of {unpaired_images[0]} or of "
                    f"{unpaired_images[1]}. Keep one image, or list the pairs in a CSV file with "
                    "the columns path and mask."
                )
            pairs[unpaired_images[0]] = unpaired_files[0]
            paired_files.add(unpaired_files[0])
    return pairs, [file for file in files if file not in paired_files]


def has_mask_affix(path: Path) -> bool:
    """Return whether the file name identifies a mask, as in ``a_mask.png``."""
    stem = _get_stem(path)
    return _MASK_AFFIX_PATTERN.search(stem.casefold()) is not None or stem == "mask"


def get_base_name(path: Path) -> str:
    """Return the case-folded stem without affixes such as ``img_`` and ``_mask``."""
    return _AFFIX_PATTERN.sub("", _get_stem(path).casefold())


@lru_cache(maxsize=4096)
def is_mask_directory(name: str) -> bool:
    return is_mask_name(name) or name.lower().endswith("annot")


def _get_stem(path: Path) -> str:
    """Return the stem without any image suffix, such as ``slide`` for ``slide.svs.geojson``."""
    stem = normalize_unicode(path.stem)
    return stem.rpartition(".")[0] if stem.lower().endswith(IMAGE_SUFFIXES) else stem


def _group_paths(
    paths: Iterable[Path], get_name: Callable[[Path], str], root: Path | None
) -> dict[Hashable, list[Path]]:
    """Group ``paths`` by name and, unless ``root`` is None, by their directories below it."""
    groups: dict[Hashable, list[Path]] = defaultdict(list)
    for path in paths:
        directories = path.parts[len(root.parts) : -1] if root else ()
        tokens = tuple(token for name in directories for token in _extract_directory_tokens(name))
        groups[tokens, get_name(path)].append(path)
    return groups


def _extract_directory_tokens(name: str) -> list[str | int]:
    """Return the words of a directory name, except those that only denote images or masks.

    The name of a split is replaced by its code, so that ``val`` matches ``validation``.
    """
    words = tokenize_name(name.removesuffix("annot"))
    tokens = (
        [word for word in words if word.isdigit() or detect_split(word) is not None]
        if is_mask_directory(name)
        else [word for word in words if word not in STOP_WORDS]
    )
    return [token if (split := detect_split(token)) is None else split for token in tokens]


def match_listed_images(
    file: Path, names: list[str], images: list[Path]
) -> tuple[dict[Path, str], list[str]]:
    """Return the name under which ``file`` lists each of ``images``, and the unmatched ``names``.

    A name is matched as a path relative to ``file``, as the end of a path, or as a file name.
    """
    paths_by_suffix = defaultdict(list)
    for path in dict.fromkeys(images):
        parts = tuple(map(normalize_unicode, Path(os.path.normpath(path.absolute())).parts))
        for name in (parts[-1], parts[-1].rpartition(".")[0]):
            for start in range(len(parts)):
                paths_by_suffix[*parts[start:-1], name].append(path)
    matches = defaultdict(list)  # For each image: the rank of the query, the name, its image count.
    for name in names:
        full_path = Path(os.path.normpath(file.absolute().parent / name))
        for rank, query in enumerate((full_path.parts, Path(name).parts, Path(name).parts[-1:])):
            if paths := paths_by_suffix.get(tuple(map(normalize_unicode, query))):
                matches[paths[0]].append((rank, name, len(paths)))
                break
    names_by_image = {}
    for image, entries in matches.items():
        (rank, name, image_count), *others = sorted(entries)
        if image_count > 1 or (others and others[0][0] == rank):
            raise ValueError(
                f"{file} lists {name}, and several images have that name, such as {image}. List "
                "each image by its path relative to that file."
            )
        names_by_image[image] = name
    matched_names = set(names_by_image.values())
    return names_by_image, [name for name in names if name not in matched_names]


def find_object_files(images: list[Path], masks: list[Path]) -> dict[Path, list[Path]]:
    """Return the masks of each image if it has a directory with one per object, or else {}.

    That is ``a/masks`` or ``masks/a`` for the image ``a.png``.
    """
    masks_by_name = defaultdict(list)
    for mask in masks:
        directory = mask.absolute().parent
        directory = directory.parent if is_mask_directory(directory.name) else directory
        masks_by_name[normalize_unicode(directory.name)].append(mask)
    files = {image: group for image in images if (group := masks_by_name.get(_get_stem(image)))}
    is_paired_by_name = any(
        get_base_name(mask) == get_base_name(image) for image in files for mask in files[image]
    )
    has_unique_names = len(set(map(_get_stem, files))) == len(files)
    has_several = any(len(group) > 1 for group in files.values())
    return files if has_several and has_unique_names and not is_paired_by_name else {}


def find_class_layers(
    images: list[Path], image_root: Path, masks: list[Path], annotation_root: Path
) -> dict[Path, list[Path]]:
    """Return the masks of each image if they are in one directory per class, or else {}.

    The directory of a class is the last one of a mask's path, and occurs in no image's path.
    """
    class_names = {mask.parent.name for mask in masks}
    # Directories that differ only in a number, such as patient1 and patient2, are not classes.
    stems = {re.sub(r"(?<!^class)(?<!^class_)(?<!\d)\d+", "", name.lower()) for name in class_names}
    if (
        not len(stems) == len(class_names) > 1
        or any(is_mask_directory(name) or detect_split(name) is not None for name in class_names)
        or any(mask.parent == annotation_root for mask in masks)
        or any(
            not class_names.isdisjoint(image.parts[len(image_root.parts) : -1]) for image in images
        )
    ):
        return {}
    layers = defaultdict(list)
    for name in sorted(class_names):
        files = {
            mask.parent.with_name(mask.name): mask for mask in masks if mask.parent.name == name
        }
        for image, file in pair_files(images, image_root, list(files), annotation_root)[0].items():
            layers[image].append(files[file])
    return layers
