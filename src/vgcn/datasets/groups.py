"""Groups of related images, such as the tiles of one slide."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vgcn.datasets.name_parsing import strip_variant_words
from vgcn.datasets.samples import normalize_unicode

# The `grouped_by` value of groups that were inferred, not specified.
GROUPED_BY_SUBDIRECTORY = "subfolder"


def extract_groups_by_pattern(paths: Sequence[Path], pattern: str) -> np.ndarray:
    """Return the captures of ``pattern`` in each file name, or the full match if it has none."""
    try:
        expression = re.compile(normalize_unicode(pattern))
    except re.error as error:
        raise ValueError(
            f"The group pattern {pattern} is not a regular expression: {error}."
        ) from error
    groups = []
    for path in paths:
        if (match := expression.search(normalize_unicode(path.name))) is None:
            raise ValueError(
                f"The group pattern {pattern} does not match the name of {path}. "
                "Use a regular expression that matches every file name."
            )
        groups.append("/".join(part for part in match.groups() if part) or match[0])
    if len(set(groups)) == 1 < len(groups):
        raise ValueError(
            f"The group pattern {pattern} assigns every image to one group, {groups[0]!r}. "
            r"Capture the part of the name that differs, as in patient(\d+)."
        )
    return np.array(groups)


def infer_groups_from_subdirectories(
    paths: Sequence[Path], y: np.ndarray, subdirectories: Sequence[tuple[str, ...]]
) -> np.ndarray | None:
    """Infer groups from the directories between each image and its class, or return None.

    The first level at which some class has several subdirectories defines the groups. The same name
    under two classes is one group, because a patient may have tiles of both. An image above that
    level forms its own group. A directory such as ``augmented`` is not a group: it contains
    duplicates, which belong to the group of their originals.
    """
    stripped_parts = {
        parts: tuple(filter(None, map(strip_variant_words, map(normalize_unicode, parts))))
        for parts in set(subdirectories)
    }
    subdirectories = [stripped_parts[parts] for parts in subdirectories]
    for level in range(max(map(len, subdirectories))):
        names = [parts[level] if level < len(parts) else None for parts in subdirectories]
        pairs = {pair for pair in zip(y.tolist(), names, strict=True) if pair[1] is not None}
        if len(pairs) > len({label for label, _ in pairs}):
            return np.array([name or str(path) for name, path in zip(names, paths, strict=True)])
    return None
