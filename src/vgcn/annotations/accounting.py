"""Record what was read from the annotations, and what was skipped and why."""

import logging
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict


class ClassSummary(TypedDict):
    name: str
    images: int  # The number of images that contain the class.
    example_index: int  # The image in which it has the largest area.
    shapes: int  # 0 for masks.
    pixels: int  # At full resolution. Overlapping shapes or layers each count their whole area.
    square_microns: float | None  # None unless the pixel size of each of its images is known.
    objects: NotRequired[int]  # This and the next are only for instance labels.
    median_object_pixels: NotRequired[float | None]


class SkippedItems(TypedDict):
    kind: str  # "image", "file", "shape" or "pixel".
    reason: str  # A phrase that follows the kind, such as "without a class".
    count: int
    example: str  # A file name, without its directories.


class AnnotationSummary(TypedDict):
    """The accounting of a dataset, as data that can be serialized to JSON."""

    images: int
    formats: dict[str, int]  # The number of files that were read in each format.
    classes: list[ClassSummary]  # In the order of the legend.
    skipped: list[SkippedItems]
    notes: list[str]  # The assumptions that were made.


@dataclass
class Accounting:
    """Collects the entries of an `AnnotationSummary` while a dataset is loaded.

    Attributes:
        quiet: Whether to log no warnings, because the caller prints the summary.
    """

    quiet: bool = False
    _formats: dict[object, str] = field(default_factory=dict)
    _skipped: dict[tuple[str, str], SkippedItems] = field(default_factory=dict)
    _expected: set[tuple[str, str]] = field(default_factory=set)
    _notes: dict[str, None] = field(default_factory=dict)

    def record_format(self, file: object, format_name: str) -> None:
        """Record the format of ``file``, unless it already has one."""
        self._formats.setdefault(file, format_name)

    def record_skipped(
        self,
        kind: str,
        reason: str,
        example: str | os.PathLike[str],
        count: int = 1,
        *,
        is_expected: bool = False,
    ) -> None:
        """Add ``count`` skipped items. If ``is_expected``, they cause no warning."""
        if count:
            entry = SkippedItems(kind=kind, reason=reason, count=0, example=Path(example).name)
            self._skipped.setdefault((kind, reason), entry)["count"] += count
            if is_expected:
                self._expected.add((kind, reason))

    def add_note(self, text: str) -> None:
        self._notes[text] = None

    def create_summary(self, image_count: int, classes: list[ClassSummary]) -> AnnotationSummary:
        """Return the summary, and log its notes and its unexpected skipped items."""
        if not self.quiet:
            unexpected = (item for key, item in self._skipped.items() if key not in self._expected)
            for message in (*map(format_skipped_items, unexpected), *self._notes):
                logging.getLogger("vgcn").warning("%s", message)
        return AnnotationSummary(
            images=image_count,
            formats=dict(Counter(self._formats.values())),
            classes=classes,
            skipped=list(self._skipped.values()),
            notes=list(self._notes),
        )


def format_skipped_items(items: SkippedItems) -> str:
    preposition = "as" if items["kind"] in ("image", "file") else "as in"
    return (
        f"Left out {items['count']:,} {items['kind']}(s) {items['reason']}, "
        f"such {preposition} {items['example']}."
    )
