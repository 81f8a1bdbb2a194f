"""Format the results of the training and evaluation commands as text."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vgcn.reports.annotation_text import format_table

type Summary = dict[str, Any]  # The JSON object that a command prints with --json.

MAX_LISTED_NAMES = 30
MAX_MATRIX_CLASSES = 8  # With more, the confusion matrix is only in the report and the JSON.


def format_class_counts(counts: dict[str, int]) -> str:
    text = f"{sum(counts.values()):,} images in {len(counts):,} classes"
    if len(counts) > MAX_LISTED_NAMES:
        size_range = sorted({min(counts.values()), max(counts.values())})
        text += f" of {' to '.join(f'{size:,}' for size in size_range)} images each"
    return f"{text}: {_join_names(f'{name} ({count:,})' for name, count in counts.items())}."


def format_annotation_classes(image_count: int, classes: Sequence[object]) -> str:
    names = _join_names(map(str, classes))
    return f"{image_count:,} annotated image(s) with {len(classes)} classes: {names}."


def format_classification_run(summary: Summary, run_directory: Path) -> str:
    test_set = f"{summary['images']['test']:,} images"
    if group_count := summary["test_groups"]:
        test_set += f" of {group_count:,} group(s)"
    val_accuracy = summary["val_accuracy"]
    lines = [
        f"Test accuracy {summary['test_accuracy']:.2%} on {test_set} "
        f"{_format_interval(summary['test_interval'])}; split: {summary['split']}."
        + _format_excluded_counts(summary["leaks"]),
        f"{_format_scores(summary, summary['group_accuracy'])}. "
        f"Unfamiliar test images: {summary['unfamiliar_share']:.1%}.",
        _format_model(summary["model"] if summary["epochs"] else "A linear head", summary)
        + ("." if val_accuracy is None else f", validation accuracy {val_accuracy:.2%}."),
        *_format_backbone_lines(summary),
    ]
    if (leaks := summary["leaks"])["kept_together"]:
        line = f"{leaks['kept_together']:,} images have a copy or near-copy in the data."
        if leaks["alike"]:
            line += f" {leaks['alike']:,} resemble most of their class, and may be on both sides."
        if leaks["conflicts"]:
            line += f" {leaks['conflicts']:,} pair(s) have different labels: see the report."
        lines.append(line)
    if untested_classes := summary["not_measured"]:
        lines.append(f"Not measured, for lack of test images: {_join_names(untested_classes)}.")
    if "cv_accuracy" in summary:
        fold_accuracies = ", ".join(f"{accuracy:.1%}" for accuracy in summary["fold_accuracies"])
        lines.append(
            f"Cross-validated accuracy {summary['cv_accuracy']:.2%} "
            f"{_format_interval(summary['cv_interval'])}; by fold: {fold_accuracies}."
        )
    return "\n".join([*lines, f"Report: {run_directory / 'report.html'}"])


def format_segmentation_run(summary: Summary, run_directory: Path) -> str:
    if summary["test_miou"] is None:
        lines = ["Nothing was measured: there are too few annotations to hold any out."]
    else:
        scores = summary | {
            key.removeprefix("test_"): summary[key] for key in summary if key.startswith("test_")
        }
        lines = _format_map_scores(scores, f"held-out pixels; split: {summary['split']}")
        if summary["plan"].get("objects", {}).get("is_partial"):
            lines.append(
                "Only some objects seem to be outlined, so these scores leave out the background "
                "and any false objects on it."
            )
        if "cv_miou" in summary:
            interval = _format_interval(summary["cv_interval"])
            lines.append(f"Cross-validated mean IoU {summary['cv_miou']:.2%} {interval}.")
        if summary.get("cv_object_f1") is not None:
            interval = _format_interval(summary["cv_object_f1_interval"])
            lines.append(f"Cross-validated object F1 {summary['cv_object_f1']:.2%} {interval}.")
        if summary["learned_from_all"]:
            lines.append("The saved model follows the same plan, and learned from all the labels.")
    if count := summary["contradicted_count"]:
        lines.append(f"The model contradicts {count:,} annotation(s): see the report.")
    if summary["left_out"]:
        lines.append(
            f"Left out of training, for a held-out copy or group: {summary['left_out']:,}."
        )
    lines.append(_format_model(f"{summary['model']} for regions", summary) + ".")
    return "\n".join(
        [*lines, *_format_backbone_lines(summary), f"Report: {run_directory / 'report.html'}"]
    )


def format_classification_result(result: Summary) -> str:
    text = f"Accuracy {result['accuracy']:.2%} on {result['images']:,} images"
    text += f" with {result['noise']} noise" if result["noise"] else ""
    text += f" {_format_interval(result['interval'])}.{_format_training_overlap(result)}"
    text += f"\n{_format_scores(result, result['by_group'] and result['by_group']['accuracy'])}."
    if result["unfamiliar"] is not None:
        text += f" Unfamiliar images: {result['unfamiliar'] / result['images']:.1%}."
    return text


def format_segmentation_result(result: Summary) -> str:
    test_set = f"the labels of {result['images']:,} image(s)"
    lines = _format_map_scores(result, test_set)
    if estimates := result["area_estimates"]:
        lines += _format_area_estimates(estimates)
    if overlap := _format_training_overlap(result):
        lines.append(overlap.strip())
    if count := result["on_training_ground"]:
        lines.append(f"In {count:,} image(s), the labels on training labels were left out.")
    return "\n".join(lines)


def _format_model(name: str, summary: Summary) -> str:
    training = f"{summary['epochs']} epochs" if summary["epochs"] else "fitted"
    return f"{name}, {summary['parameters']:,} parameters, {training} in {summary['seconds']:.1f} s"


def _format_backbone_lines(summary: Summary) -> list[str]:
    if summary["backbone"]:
        return [f"It uses the backbone {summary['backbone']}, which the model's file holds."]
    return [summary["backbone_note"]] if summary["backbone_note"] else []


def _format_map_scores(scores: Summary, test_set: str) -> list[str]:
    """Return the headline, and a table of each class's scores and row of the confusion matrix."""
    names = list(scores["iou"])
    predicted_names = names if len(names) <= MAX_MATRIX_CLASSES else []
    rows = [["Class", "IoU", "User's", "Producer's", *(f"as {name}" for name in predicted_names)]]
    for name, counts in zip(names[:MAX_LISTED_NAMES], scores["confusion"], strict=False):
        values = (scores[key][name] for key in ("iou", "precision", "recall"))
        cells = ["-" if value is None else f"{value:.1%}" for value in values]
        rows.append([name, *cells, *(f"{count:,}" for count in counts[: len(predicted_names)])])
    lines = [
        *(_format_object_scores(scores) if "object_f1" in scores else ()),
        f"Mean IoU {scores['miou']:.2%} {_format_interval(scores['interval'])} and accuracy "
        f"{scores['accuracy']:.2%} on {test_set}.",
        f"Scores by class, from {scores['group_count']:,} independent group(s):",
        *format_table(rows),
    ]
    if untested_classes := [name for name in names if scores["iou"][name] is None]:
        lines.append(f"Not measured, for lack of test labels: {_join_names(untested_classes)}.")
    return lines


def _format_object_scores(scores: Summary) -> list[str]:
    predicted_count = scores["predicted_count"]
    if not (true_count := scores["true_count"]):
        return [f"The labels have no object, and {predicted_count:,} were predicted."]
    qualities = {
        name: value for name, value in scores["class_panoptic_quality"].items() if value is not None
    }
    by_class = _join_names(f"{name} {value:.1%}" for name, value in qualities.items())
    errors = [f"{count:,} {kind}" for kind, count in scores["object_errors"].items() if count]
    return [
        f"Object F1 {scores['object_f1']:.2%} {_format_interval(scores['object_f1_interval'])} at "
        f"IoU 0.5, and {scores['object_f1_75']:.2%} at 0.75.",
        f"Precision {scores['object_precision'] or 0:.1%}, recall {scores['object_recall']:.1%}, "
        f"panoptic quality {scores['panoptic_quality']:.1%}"
        + (f" ({by_class})." if len(qualities) > 1 else "."),
        f"Counted {predicted_count:,} objects for {true_count:,} ({scores['count_error']:+.1%}), "
        f"off by {scores['mean_count_error']:,.1f} per image"
        + (f": {', '.join(errors)}." if errors else "."),
    ]


def _format_area_estimates(estimates: Summary) -> list[str]:
    if names := estimates["undersampled_classes"]:
        return [f"Error-adjusted areas need two points or more in the mapped {_join_names(names)}."]

    def format_estimate(pair: list[float] | None, spec: str) -> str:
        return f"{pair[0]:{spec}} +/- {pair[1]:{spec}}" if pair else "-"

    spec = ",.4g" if max(estimates["mapped_area"].values()) < 1000 else ",.0f"
    rows = [["Class", f"Mapped ({estimates['unit']})", "Adjusted", "User's", "Producer's"]] + [
        [name, f"{area:{spec}}", format_estimate(estimates["area"][name], spec)]
        + [format_estimate(estimates[key][name], ".1%") for key in ("precision", "recall")]
        for name, area in estimates["mapped_area"].items()
    ]
    return [
        "If the points are a probability sample, the map's accuracy is "
        f"{format_estimate(estimates['accuracy'], '.1%')}, with these areas (95% intervals):",
        *format_table(rows),
    ]


def _format_training_overlap(result: Summary) -> str:
    if result["left_out"]:
        return f" {result['left_out']:,} others were left out, since the run trained on them."
    if result["seen_in_training"]:
        return " The run trained on all of them, so expect less on new images."
    return ""


def _format_scores(result: Summary, group_accuracy: float | None) -> str:
    text = f"Balanced accuracy {result['balanced_accuracy']:.2%}, macro F1 {result['macro_f1']:.2%}"
    if result["auc"] is not None:
        text += f", AUC {result['auc']:.3f}"
    if group_accuracy is not None:
        text += f"; with one answer per group, accuracy {group_accuracy:.2%}"
    return text


def _format_excluded_counts(leaks: dict[str, int]) -> str:
    reasons = {"copies": "copies of held-out images", "shared_groups": "images of held-out groups"}
    counts = [f"{leaks[key]:,} {reason}" for key, reason in reasons.items() if leaks[key]]
    return f" Left out of training: {' and '.join(counts)}." if counts else ""


def _format_interval(bounds: list[float] | None) -> str:
    return f"(95% interval {bounds[0]:.1%} to {bounds[1]:.1%})" if bounds else "(no interval)"


def _join_names(names: Iterable[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` names with commas, and count the remainder."""
    names = list(names)
    suffix = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix
