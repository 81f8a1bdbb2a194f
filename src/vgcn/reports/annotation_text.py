"""Describe a dataset's annotations and its split as text, for commands and for pages."""

from collections.abc import Sequence
from typing import TypedDict

from vgcn.annotations.accounting import AnnotationSummary, format_skipped_items
from vgcn.settings.units import SQUARE_MICRONS_PER_UNIT, format_area

MAX_LISTED_CLASSES = 30
MIN_HINT_SHAPES = 20  # Of one class per image. So many shapes are probably objects.
MIN_HECTARE_AREA = 1e12  # In square microns: one square metre.


class DivisionSummary(TypedDict):
    split: str  # How the test split was made.
    images: dict[str, int]  # The number of images in train, val and test.
    left_out: int  # The number of images that would leak held-out data.
    group_count: int
    grouped_by: str | None
    label_group_count: int | None  # Of the folds, if they divide the labels within the images.


def format_annotation_summary(summary: AnnotationSummary) -> str:
    formats = ", ".join(f"{name} ({count:,})" for name, count in summary["formats"].items())
    classes = summary["classes"]
    rows = [("Class", "Images", "Shapes", "Objects", "Median pixels", "Pixels", "Area")] + [
        (
            row["name"],
            f"{row['images']:,}",
            f"{row['shapes']:,}" if row["shapes"] else "-",
            f"{count:,}" if (count := row.get("objects")) else "-",
            f"{area:,.0f}" if (area := row.get("median_object_pixels")) else "-",
            f"{row['pixels']:,}",
            format_class_area(row["square_microns"]),
        )
        for row in classes[:MAX_LISTED_CLASSES]
    ]
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    lines = [
        f"{summary['images']:,} annotated image(s) with {len(classes):,} classes. "
        f"Files: {formats}.",
        *format_table(list(zip(*columns, strict=True))),
    ]
    if remainder := classes[MAX_LISTED_CLASSES:]:
        lines.append(f"  and {len(remainder):,} more")
    lines += [*map(format_skipped_items, summary["skipped"]), *summary["notes"]]
    if "objects" not in classes[0] and any(
        row["shapes"] >= MIN_HINT_SHAPES * row["images"] > 0 for row in classes
    ):
        lines.append("If each shape is an object to separate and count, pass --task instance.")
    return "\n".join(lines)


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return indented lines, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
        for name, *cells in rows
    ]


def format_class_area(square_microns: float | None) -> str:
    if square_microns is None:
        return "-"
    unit = "ha" if square_microns >= MIN_HECTARE_AREA else "mm2"
    return format_area(square_microns / SQUARE_MICRONS_PER_UNIT[unit], unit)


def format_division(division: DivisionSummary) -> str:
    grouping = f", by {division['grouped_by']}" if division["grouped_by"] else ""
    text = f"{division['group_count']:,} group(s) of images{grouping}. "
    if division["split"] == "none":
        return f"{text}There are too few annotations to hold any out."
    text += f"Split: {division['split']}"
    if count := division["label_group_count"]:
        text += f", in {count:,} groups of labels"
    if (counts := division["images"])["test"]:
        text += "; {train:,} training, {val:,} validation and {test:,} test images".format_map(
            counts
        )
    if division["left_out"]:
        text += f"; {division['left_out']:,} left out, as they would leak held-out data"
    return f"{text}."
