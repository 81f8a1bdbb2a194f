"""The per-image columns that `Dataset` and `GraphSet` share: labels, splits and groups."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from vgcn.io.images import as_images
from vgcn.settings.checks import check_choice
from vgcn.storage import mapped
from vgcn.storage.files import is_path

TRAIN, VAL, TEST = 0, 1, 2
EXCLUDED = 3  # An image that would leak a validation or test image.

SPLIT_NAMES = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VAL,
    "valid": VAL,
    "validation": VAL,
    "test": TEST,
    "testing": TEST,
}


PER_IMAGE_COLUMNS = ("y", "splits", "paths", "groups")


@dataclass(eq=False, repr=False, kw_only=True)
class Samples(Sized):
    """A table with one row per image. Any column may be None."""

    # The numeric labels, or indices into ``classes`` for string labels.
    y: Any = None
    classes: Any = None  # The distinct labels.
    # `TRAIN`, `VAL`, `TEST` or `EXCLUDED`, if the data defines splits.
    splits: np.ndarray | None = None
    paths: list[str] | None = None  # Set if all images are files.
    # The patient, slide or other group, whose images stay in one split.
    groups: Any = None
    # A short description of the groups' source, for reports.
    grouped_by: str | None = None

    @property
    def targets(self) -> np.ndarray | None:
        """The original label of each image, of shape (N,), or None if there are no labels."""
        return np.array(self.classes)[self.y] if self._has_string_labels else self.y

    @property
    def _has_string_labels(self) -> bool:
        return bool(self.classes) and isinstance(self.classes[0], str)

    def class_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Encode the labels as indices into the classes that occur.

        Returns:
            The classes that occur, in order, of shape (C,), and each image's index into them, of
            shape (N,).

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> dataset = vgcn.Dataset(np.zeros((3, 4, 4, 1), np.uint8)).labelled([7, 2, 7])
            >>> classes, indices = dataset.class_indices()
            >>> classes.tolist(), indices.tolist()
            ([2, 7], [1, 0, 1])
        """
        unique_labels, indices = np.unique(self.y, return_inverse=True)
        if self._has_string_labels:
            return np.array(self.classes)[unique_labels], indices
        return unique_labels.astype(np.array(self.classes or unique_labels).dtype), indices

    def in_split(self, split: int | str) -> np.ndarray:
        """Test which images belong to a split. Without splits, all are training images.

        Args:
            split: "train", "val" or "test", or its code in ``splits``.

        Returns:
            A boolean mask of shape (N,).

        Raises:
            ValueError: If ``split`` is an unknown name.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> dataset = vgcn.Dataset(np.zeros((3, 4, 4, 1)), splits=np.int8([0, 2, 0]))
            >>> dataset.in_split("train").tolist(), dataset.in_split("test").tolist()
            ([True, False, True], [False, True, False])
        """
        if isinstance(split, str):
            split = SPLIT_NAMES[check_choice("split", split, SPLIT_NAMES)]
        return np.full(len(self), split == TRAIN) if self.splits is None else self.splits == split

    def merge_validation_into_training(self) -> Self:
        """Return the same images, with the validation split reassigned to training."""
        if self.splits is None:
            return self
        return replace(self, splits=np.where(self.splits == VAL, TRAIN, self.splits).astype("i1"))

    def labelled(self, y: ArrayLike) -> Self:
        """Return a shallow copy with the labels ``y``.

        Args:
            y: One label per image, either all strings or all numbers.

        Returns:
            The same images, with ``y`` and ``classes`` replaced.

        Raises:
            ValueError: If ``y`` has the wrong shape, mixes strings and numbers, or has missing
                values.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> dataset = vgcn.Dataset(np.zeros((2, 4, 4, 1), np.uint8)).labelled(["dog", "cat"])
            >>> dataset.classes, dataset.y.tolist()
            (['cat', 'dog'], [1, 0])
        """
        labels = np.asarray(y)
        if labels.dtype == object:
            label_types = {isinstance(label, str) for label in labels.flat}
            labels = np.array(labels.tolist()) if len(label_types) == 1 else labels
        if labels.shape != (len(self),):
            raise ValueError(
                f"y must have one label for each of {len(self)} images, not {labels.shape}."
            )
        if (kind := labels.dtype.kind) not in "biufU" or (labels != labels).any():
            raise ValueError("y must be all strings or all numbers, with none missing.")
        classes, indices = np.unique(labels, return_inverse=True)
        encoded_labels = (
            indices if kind == "U" else labels.astype(labels.dtype if kind == "f" else "i8")
        )
        return replace(self, y=encoded_labels, classes=classes.tolist())

    def get_columns(self, indices: np.ndarray | None = None) -> dict[str, Any]:
        """Return the columns as `GraphSet` arguments, for all rows or those at ``indices``."""
        table = {name: getattr(self, name) for name in PER_IMAGE_COLUMNS}
        if indices is not None:
            table = {name: _take_rows(column, indices) for name, column in table.items()}
        if isinstance(table["groups"], np.ndarray):
            table["groups"] = table["groups"].astype(str).tolist()
        return table | {
            "classes": self.classes and list(self.classes),
            "grouped_by": self.grouped_by,
        }


@dataclass(eq=False, repr=False)
class Dataset(Samples):
    """Images with their labels, splits and groups, as returned by `load_dataset`.

    All attributes except ``images`` are keyword-only arguments that default to None.

    Attributes:
        images: An array of shape (N, H, W, C), or a list of N images or paths. Files are not read.
        y: The N numeric labels or, for string labels, their indices into ``classes``.
        classes: The distinct labels.
        splits: The split of each image, an int8 array of shape (N,): 0 for training, 1 for
            validation and 2 for test.
        paths: The path of each image as a string, if all images are files.
        groups: The patient, slide or other group of each image. A group stays in one split.
        grouped_by: A short description of the source of ``groups``.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> images = np.zeros((2, 4, 4, 3), np.uint8)
        >>> dataset = vgcn.Dataset(images, y=np.array([1, 0]), classes=("cat", "dog"))
        >>> dataset.targets.tolist()
        ['dog', 'cat']
    """

    images: Any

    def __post_init__(self) -> None:
        if self.paths is None and isinstance(self.images, list) and all(map(is_path, self.images)):
            self.paths = list(map(os.fspath, self.images))

    def __len__(self) -> int:
        return len(self.images)

    def select(self, chosen: np.ndarray) -> Self:
        """Return a subset of the images.

        Args:
            chosen: A boolean mask of shape (N,).

        Returns:
            The images where the mask is true, with their labels, splits, paths and groups.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> dataset = vgcn.Dataset(np.zeros((3, 4, 4, 1), np.uint8)).labelled([0, 1, 1])
            >>> len(dataset.select(dataset.y == 1))
            2
        """
        indices = np.flatnonzero(chosen)
        images = (
            _take_rows(self.images, indices)
            if isinstance(self.images, list)
            else mapped.select(self.images, chosen)
        )
        return replace(
            self,
            images=images,
            **{name: _take_rows(getattr(self, name), indices) for name in PER_IMAGE_COLUMNS},
        )


def as_dataset(images: Any, y: ArrayLike | None = None, channel_axis: int | None = None) -> Dataset:
    """Convert ``images`` to a `Dataset`, and replace its labels if ``y`` is not None."""
    dataset = images if isinstance(images, Dataset) else Dataset(as_images(images, channel_axis))
    return dataset if y is None else dataset.labelled(y)


def _take_rows(column: list[object] | np.ndarray | None, indices: np.ndarray) -> Any:
    if isinstance(column, list):
        return [column[i] for i in indices.tolist()]
    return None if column is None else column[indices]


def normalize_unicode(name: str) -> str:
    """Return ``name`` in Unicode NFC, so that accents compare equal on every platform."""
    return unicodedata.normalize("NFC", name)


def index_classes(labels: Iterable[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each label's class index, and the class names: numbers by value, then strings."""
    names = [normalize_unicode(label) for label in labels]
    classes = tuple(sorted(set(names), key=_get_class_sort_key))
    index = {name: i for i, name in enumerate(classes)}
    return np.array([index[name] for name in names], np.int64), classes


def as_splits(splits: Sequence[int] | np.ndarray) -> np.ndarray | None:
    """Return ``splits`` as an int8 array, or None if all are `TRAIN`."""
    codes = np.array(splits, np.int8)
    return None if (codes == TRAIN).all() else codes


def _get_class_sort_key(name: str) -> tuple[float, str]:
    return float(name) if re.fullmatch(r"[-+]?\d+(\.\d+)?", name) else np.inf, name
