"""Parsing of directory and table names for splits, containers and image variants."""

import re
from functools import lru_cache

from vgcn.datasets.samples import SPLIT_NAMES, normalize_unicode


def make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


IMAGE_WORDS = make_word_set("""
    image images img imgs photo photos picture pictures pics frames input inputs jpg jpeg png
    rgb
""")
# Generic words that identify neither a split nor a class.
STOP_WORDS = IMAGE_WORDS | make_word_set("all data dataset dir files folder set sets split v")
BATCH_WORDS = make_word_set("batch chunk fold shard")
UNLABELLED_WORDS = make_word_set("""
    inference pred predict prediction predictions unknown unlabeled unlabelled
""")
# Words that denote a variant of the same images.
VARIANT_WORDS = make_word_set("""
    aug augment augmentation augmentations augmented augs blur blurred bright brightness color
    colour contrast copies copy crop cropped crops enhanced flip flipped flips grayscale
    greyscale hflip horizontal mirror mirrored noise noisy normalised normalized orig original
    originals preprocessed processed raw rescaled resize resized rot rotate rotated rotation
    rotations scaled segmented shear sheared shift shifted thumbnails thumbs vertical vflip zoom
    zoomed
""")

_TOKEN_PATTERN = re.compile(r"\d+|[A-Z]+(?![^\W\dA-Z_])|[^\W\d_][^\W\dA-Z_]*")
_COMPOUND_SPLIT_PATTERN = re.compile(rf"({'|'.join(SPLIT_NAMES)})({'|'.join(STOP_WORDS)}|labels?)")


@lru_cache(maxsize=4096)
def tokenize_name(name: str) -> tuple[str, ...]:
    """Return lowercase tokens: ``TrainSet2`` and ``trainset2`` both give train, set and 2."""
    tokens: list[str] = []
    for word in map(str.casefold, _TOKEN_PATTERN.findall(normalize_unicode(name))):
        tokens += match.groups() if (match := _COMPOUND_SPLIT_PATTERN.fullmatch(word)) else [word]
    return tuple(tokens)


def get_content_words(name: str) -> frozenset[str]:
    """Return the tokens other than splits, stop words and numbers: ``seg`` in ``seg_train_v2``."""
    return frozenset(
        word
        for word in tokenize_name(name)
        if word not in SPLIT_NAMES and word not in STOP_WORDS and not word.isdigit()
    )


def detect_split(name: str) -> int | None:
    """Return the split that ``name`` contains, or None unless it contains exactly one.

    This is only a hint, because a class name such as ``freight_train`` also matches.
    """
    splits = {SPLIT_NAMES[word] for word in tokenize_name(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def parse_split_name(name: str) -> int | None:
    """Return the split of a name without content words, such as ``Train_Data``, or else None."""
    return None if get_content_words(name) else detect_split(name)


def is_container_name(name: str) -> bool:
    """Return whether ``name`` is a generic container, such as ``images`` or ``batch0``."""
    return get_content_words(name) <= BATCH_WORDS and not (STOP_WORDS | BATCH_WORDS).isdisjoint(
        tokenize_name(name)
    )


def is_variant_name(name: str) -> bool:
    """Return whether ``name`` denotes only a variant of the images, such as ``rotated_90``."""
    return bool(get_content_words(name)) and get_content_words(name) <= VARIANT_WORDS


def strip_variant_words(name: str) -> str:
    """Remove the variant words: ``P07_flipped`` becomes ``P07``, and ``flipped`` becomes empty."""
    if VARIANT_WORDS.isdisjoint(tokenize_name(name)):
        return name
    if is_variant_name(name) and not name[0].isdigit():
        return ""
    return _TOKEN_PATTERN.sub(
        lambda match: "" if match[0].casefold() in VARIANT_WORDS else match[0], name
    ).strip(" _-.()")
