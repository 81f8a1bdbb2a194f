"""Detection of mask and bounding box directories, which must not be read as classes."""

from vgcn.datasets.directories import DirectoryTree
from vgcn.datasets.name_parsing import (
    IMAGE_WORDS,
    detect_split,
    get_content_words,
    make_word_set,
    parse_split_name,
    tokenize_name,
)
from vgcn.settings.option_format import select_wording

# These words can also name a class, as in `mask` and `no_mask`.
_AMBIGUOUS_MASK_WORDS = make_word_set("ann label mask seg")
_MASK_WORDS = make_word_set("""
    annot annotation annotations anns groundtruth gt gts labels masks segmentation segmentations
    trimaps truth
""")
_SOURCE_IMAGE_WORDS = IMAGE_WORDS | {"original", "originals", "raw"}


def reject_mask_directories(root: DirectoryTree) -> None:
    """Raise `ValueError` if ``root`` contains a directory of images with a directory of masks."""
    if pair := find_mask_directories(root):
        destination = select_wording("with --annotations", "to VGCNSegmenter.fit")
        raise ValueError(
            f"{pair[0].path} and {pair[1].path} look like images and their masks, not like "
            f"classes. For semantic segmentation, pass the masks {destination}. For image "
            "classification, pass one directory per class without the masks, or a CSV file of "
            "paths and labels."
        )


def find_mask_directories(root: DirectoryTree) -> tuple[DirectoryTree, DirectoryTree] | None:
    """Return the first pair of an image directory and its mask directory, or None."""
    for directory in root.iter_directories():
        mask_directories = [
            child
            for child in directory.image_subdirectories + directory.imageless_subdirectories
            if is_mask_name(child.name)
        ]
        if not mask_directories:
            continue
        image_directories = [
            child
            for child in directory.image_subdirectories
            if not is_mask_name(child.name)
            and (
                _SOURCE_IMAGE_WORDS.intersection(tokenize_name(child.name))
                or detect_split(child.name) is not None
            )
        ]
        for masks in mask_directories:
            images = next(
                (child for child in image_directories if _is_image_mask_pair(child, masks)), None
            )
            if images or _has_matching_stems(directory, masks):
                return images or directory, masks
    return None


def is_mask_name(name: str) -> bool:
    # `seg_train` is as often a classification split as a directory of segmentations.
    return (
        any(
            word in _MASK_WORDS or word in _AMBIGUOUS_MASK_WORDS - {"seg"}
            for word in tokenize_name(name)
        )
        or name.lower() == "seg"
    )


def _is_image_mask_pair(images: DirectoryTree, masks: DirectoryTree) -> bool:
    if not masks.image_count and any(
        parse_split_name(child.name) is None for child in images.image_subdirectories
    ):
        # Text annotations next to class directories do not make this a segmentation dataset.
        return False
    names_match = (
        get_content_words(masks.name) - _MASK_WORDS - _AMBIGUOUS_MASK_WORDS - {"ground"}
        == get_content_words(images.name) - _SOURCE_IMAGE_WORDS
    )
    # For example, `train` and `train_labels`.
    if _SOURCE_IMAGE_WORDS.isdisjoint(tokenize_name(images.name)):
        return names_match and detect_split(images.name) == detect_split(masks.name)
    return names_match or not _MASK_WORDS.isdisjoint(tokenize_name(masks.name))


def _has_matching_stems(directory: DirectoryTree, masks: DirectoryTree) -> bool:
    """Return whether most of ``masks`` have the stem of an image directly in ``directory``."""
    stems = {path.stem for path in directory.direct_images}
    return (
        bool(stems)
        and 2 * sum(path.stem in stems for path in masks.iter_images()) > masks.image_count
    )
