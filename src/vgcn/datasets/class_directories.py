"""Inference of classes and splits from a directory tree.

Each directory is a class, a split, or a wrapper: a directory that only contains the others.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vgcn.datasets.directories import DirectoryTree
from vgcn.datasets.groups import GROUPED_BY_SUBDIRECTORY, infer_groups_from_subdirectories
from vgcn.datasets.masks import is_mask_name, reject_mask_directories
from vgcn.datasets.name_parsing import (
    UNLABELLED_WORDS,
    detect_split,
    get_content_words,
    is_container_name,
    is_variant_name,
    parse_split_name,
    tokenize_name,
)
from vgcn.datasets.samples import (
    SPLIT_NAMES,
    TEST,
    TRAIN,
    Dataset,
    as_splits,
    index_classes,
    normalize_unicode,
)


class _LabelledDirectory(NamedTuple):
    """A directory whose images all have the same class and split."""

    directory: DirectoryTree
    label: str
    split: int


def read_class_directories(root: DirectoryTree) -> tuple[Dataset, list[str]]:
    """Read ``CLASS/...``, ``SPLIT/CLASS/...`` or ``CLASS/SPLIT/...``.

    Return the dataset, and warning messages about skipped images and ambiguous directories.
    """
    root.require_images()
    reject_mask_directories(root)
    messages: list[str] = []
    paths: list[Path] = []
    subdirectories: list[tuple[str, ...]] = []
    labels, splits = [], []
    for directory, label, split in _find_labelled_directories(root, messages):
        images, depth = list(directory.iter_images()), len(directory.path.parts)
        paths += images
        labels += [label] * directory.image_count
        splits += [split] * directory.image_count
        subdirectories += [path.parts[depth:-1] for path in images]
    y, classes = index_classes(labels)
    dataset = Dataset(paths, y=y, classes=classes, splits=as_splits(splits))
    if (groups := infer_groups_from_subdirectories(paths, y, subdirectories)) is not None:
        dataset.groups, dataset.grouped_by = groups, GROUPED_BY_SUBDIRECTORY
    return dataset, messages


def _find_labelled_directories(
    parent: DirectoryTree, messages: list[str]
) -> list[_LabelledDirectory]:
    """Return the labelled directories below ``parent``, which is outside any split or class."""
    children = parent.image_subdirectories
    wraps_splits = (
        len(children) == 1
        and len(grandchildren := children[0].image_subdirectories) > 1
        and _is_split_level(grandchildren)
    )
    if _is_split_level(children) and not wraps_splits:
        _report_skipped_images(parent.direct_images, messages)
        return _read_split_directories(children, messages)
    if wrappers := _unwrap_directory(parent, messages):
        return [
            labelled
            for directory in wrappers
            for labelled in _find_labelled_directories(directory, messages)
        ]
    if children and all(
        not child.direct_images and _is_split_level(child.image_subdirectories)
        for child in children
    ):
        labelled_directories = [
            _LabelledDirectory(directory, child.name, split)
            for child in _validate_class_directories(parent, messages)
            for directory in child.image_subdirectories
            if (split := detect_split(directory.name)) is not None
        ]
        for child in children:
            _report_skipped_images(
                [
                    path
                    for subdirectory in child.image_subdirectories
                    if _is_unlabelled(subdirectory)
                    for path in subdirectory.iter_images()
                ],
                messages,
            )
        return labelled_directories
    _reject_mixed_splits(parent)
    return [
        _LabelledDirectory(child, child.name, TRAIN)
        for child in _validate_class_directories(parent, messages)
    ]


def _is_split_level(directories: list[DirectoryTree]) -> bool:
    """Return whether all ``directories`` are splits, unlike ``freight_train`` and ``test_tube``."""
    names = [directory.name for directory in directories if not _is_unlabelled(directory)]
    splits = {detect_split(name) for name in names}
    if not names or None in splits:
        return False
    if all(name.lower() in SPLIT_NAMES for name in names):
        return True
    content_word_sets = {get_content_words(name) for name in names}
    if content_word_sets == {frozenset()}:
        return len(splits) > 1 or TRAIN in splits
    if len(content_word_sets) == 1:  # For example, `seg_train` with `seg_test` or `seg_pred`.
        return len(splits) > 1 or len(names) < len(directories)
    return len(splits) > 1 and _has_common_classes(directories)


def _is_unlabelled(directory: DirectoryTree) -> bool:
    """Return whether the name denotes unlabelled images. ``unknown`` is allowed as a class name."""
    keywords = UNLABELLED_WORDS.intersection(tokenize_name(directory.name)) - {"unknown"}
    return bool(keywords) and detect_split(directory.name) is None


def _find_candidate_classes(directory: DirectoryTree) -> set[str]:
    """Return the subdirectory names that could be classes, descending through wrappers."""
    names = set()
    for child in directory.image_subdirectories:
        is_wrapper = (
            is_variant_name(child.name)
            or is_container_name(child.name)
            or child.name == directory.name
        )
        names |= _find_candidate_classes(child) if is_wrapper else {normalize_unicode(child.name)}
    return names


def _has_common_classes(directories: list[DirectoryTree]) -> bool:
    """Return whether at least two candidate classes each occur in several ``directories``."""
    counts = Counter(
        name for directory in directories for name in _find_candidate_classes(directory)
    )
    return sum(count > 1 for count in counts.values()) > 1


def _unwrap_directory(parent: DirectoryTree, messages: list[str]) -> list[DirectoryTree]:
    """Return the subdirectories of ``parent`` if they are wrappers, and otherwise an empty list."""
    children = parent.image_subdirectories
    if len(children) == 1:
        (only_child,) = children
        has_wrapper_name = (
            is_container_name(only_child.name) or detect_split(only_child.name) is not None
        )
        if (
            not only_child.image_subdirectories
            or 2 * len(only_child.direct_images) >= only_child.image_count
            or len(parent.direct_images) > only_child.image_count
        ):
            return []
        # A single class is not a wrapper. It contains only variants, such as `original` and
        # `augmented`, or has an empty sibling class.
        if not has_wrapper_name and (
            not _find_candidate_classes(only_child)
            or not all(is_mask_name(sibling.name) for sibling in parent.imageless_subdirectories)
        ):
            return []
    elif all(
        is_variant_name(child.name) or is_container_name(child.name) for child in children
    ) and _has_common_classes(children):
        names = ", ".join(child.name for child in children)
        messages.append(
            f"Inferred the classes from the subdirectories of {names} in {parent.path}."
        )
    else:
        return []
    _report_skipped_images(parent.direct_images, messages)
    return children


def _read_split_directories(
    directories: list[DirectoryTree], messages: list[str]
) -> list[_LabelledDirectory]:
    """Return the labelled directories inside the split ``directories``.

    The training split is read first, because its classes distinguish a class from a wrapper in the
    other splits.
    """
    classes_by_directory: dict[DirectoryTree, list[_LabelledDirectory]] = {}
    training_classes: set[str] = set()
    for directory in sorted(
        directories, key=lambda directory: detect_split(directory.name) != TRAIN
    ):
        split = detect_split(directory.name)
        classes = (
            []
            if split is None
            else list(_iter_split_classes(directory, training_classes, messages))
        )
        if split is not None and classes:
            classes_by_directory[directory] = [
                _LabelledDirectory(child, child.name, split) for child in classes
            ]
            training_classes.update(
                normalize_unicode(child.name) for child in classes if split == TRAIN
            )
        elif split == TRAIN or not classes_by_directory:
            raise _make_missing_classes_error(directory.path)
        else:
            messages.append(
                f"Skipped {directory.path}: its {directory.image_count} image(s) have no labels."
            )
    return [
        labelled
        for directory in directories
        for labelled in classes_by_directory.get(directory, [])
    ]


def _iter_split_classes(
    parent: DirectoryTree, training_classes: set[str], messages: list[str]
) -> Iterator[DirectoryTree]:
    """Yield the class directories of the split ``parent``, or nothing if it is unlabelled."""
    names = [normalize_unicode(child.name) for child in parent.image_subdirectories]
    if training_classes.isdisjoint(names):
        if wrappers := _unwrap_directory(parent, messages):
            for directory in wrappers:
                yield from _iter_split_classes(directory, training_classes, messages)
            return
        if all(
            name == normalize_unicode(parent.name)
            or is_container_name(name)
            or parse_split_name(name) == TEST
            or UNLABELLED_WORDS.intersection(tokenize_name(name))
            for name in names
        ):
            return
    if parent.direct_images:
        raise _make_missing_classes_error(parent.path)
    yield from _validate_class_directories(parent, messages)


def _validate_class_directories(parent: DirectoryTree, messages: list[str]) -> list[DirectoryTree]:
    """Return the subdirectories of ``parent``, or raise `ValueError` if they cannot be classes."""
    names = [child.name for child in parent.image_subdirectories]
    if not names:
        raise _make_missing_classes_error(parent.path)
    if all(map(is_container_name, names)):
        raise _make_layout_error(parent, names, "have generic container names")
    splits = {name: split for name in names if (split := parse_split_name(name)) is not None}
    if len(set(splits.values())) > 1:
        raise _make_layout_error(parent, list(splits), "are split names")
    pairs = {
        (get_content_words(name), detect_split(name))
        for name in names
        if detect_split(name) is not None
    }
    if len(pairs) == len(names) >= 2 * len({content_words for content_words, _ in pairs}):
        raise _make_layout_error(parent, names, "mix classes with splits")
    sibling_names = set(names)
    for child in parent.image_subdirectories:
        if sum(directory.name in sibling_names for directory in child.image_subdirectories) > 1:
            raise ValueError(
                f"{child.path} repeats the class directories of its parent, so it is not a class. "
                f"Pass that directory as the dataset, or move it out of {parent.path}."
            )
        if splits.get(child.name) == TEST or _is_unlabelled(child):
            messages.append(
                f"Treating {child.path} as a class. If it is not one, move it elsewhere."
            )
    for directory in parent.imageless_subdirectories:
        directory.require_images()
    _report_skipped_images(parent.direct_images, messages)
    return parent.image_subdirectories


def _reject_mixed_splits(parent: DirectoryTree) -> None:
    """Raise `ValueError` if a split directory that contains classes has non-split siblings.

    A ``train`` directory that contains only images is a class, like ``bus`` and ``car``.
    """
    split_directories = [
        child for child in parent.image_subdirectories if detect_split(child.name) is not None
    ]
    content_word_counts = Counter(
        content_words
        for content_words, _ in {
            (get_content_words(sibling.name), detect_split(sibling.name))
            for sibling in split_directories
        }
    )
    for child in split_directories:
        content_words = get_content_words(child.name)
        if (
            not content_words or content_word_counts[content_words] > 1
        ) and _find_candidate_classes(child):
            siblings = [
                sibling
                for sibling in parent.image_subdirectories
                if detect_split(sibling.name) is None
            ] or parent.image_subdirectories
            if sibling_name := next(
                (sibling.name for sibling in siblings if sibling is not child), None
            ):
                raise ValueError(
                    f"{parent.path} has the split directory {child.name!r} beside "
                    f"{sibling_name!r}, which is not train, val or test. Move or rename "
                    f"{sibling_name!r}; or rename {child.name!r} if it is a class."
                )


def _report_skipped_images(images: list[Path], messages: list[str]) -> None:
    if images:
        messages.append(f"Skipped {len(images)} image(s) without a class, such as {images[0]}.")


def _make_layout_error(parent: DirectoryTree, names: list[str], reason: str) -> ValueError:
    return ValueError(
        f"The directories {', '.join(map(repr, names[:4]))} of {parent.path} {reason}, so the "
        "classes are unknown. Arrange the images as CLASS/a.png or train/CLASS/a.png, or pass a "
        "CSV file of paths and labels."
    )


def _make_missing_classes_error(directory: Path) -> ValueError:
    return ValueError(
        f"{directory} has images outside class directories, so their classes are unknown. Move "
        "them into one directory per class, or pass a CSV file of paths and labels."
    )
