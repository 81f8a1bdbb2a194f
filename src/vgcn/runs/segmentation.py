"""From annotated images or node-labelled graphs to a finished run directory."""

import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vgcn.annotations.annotation import AnnotatedDataset, DrawnObjects
from vgcn.datasets.samples import EXCLUDED, TEST, TRAIN, VAL
from vgcn.graphs.graphset import GraphSet
from vgcn.planning.segmentation import make_segmentation_data
from vgcn.planning.selection import select_plan
from vgcn.prediction.segmentation_metrics import SegmentationMetrics
from vgcn.reports.annotation_text import DivisionSummary
from vgcn.reports.object_examples import draw_error_examples
from vgcn.reports.segmentation_report import draw_worst_images, write_segmentation_report
from vgcn.reports.segmentation_scores import (
    assess_accuracy,
    list_contradictions,
    summarise_contradictions,
)
from vgcn.runs import run_directory as files
from vgcn.runs.cross_validation import cross_validate, score_labels
from vgcn.runs.data import check_fold_count
from vgcn.runs.description import describe_model
from vgcn.segmenter import VGCNSegmenter
from vgcn.settings.checks import check_choice
from vgcn.storage.files import remove_file, run_writers
from vgcn.training.annotation_groups import SegmentationData
from vgcn.training.annotation_splits import NO_FOLD, Division, divide_dataset
from vgcn.training.distributed import is_rank_zero
from vgcn.training.fitting import fit_plan
from vgcn.training.request import TrainingRequest
from vgcn.training.window_cache import WindowCache

# The keys of `assess_accuracy` that the summary has: with the prefix "test_", and as they are.
TEST_KEYS = "miou", "interval", "accuracy", "accuracy_interval", "group_count"
CLASS_KEYS = "iou", "precision", "recall", "class_intervals", "confusion", "possible_miou"
OBJECT_KEYS = (  # With the prefix "test_", for instance labels.
    "object_f1",
    "object_f1_interval",
    "object_f1_75",
    "object_precision",
    "object_recall",
    "panoptic_quality",
    "class_panoptic_quality",
    "true_count",
    "predicted_count",
    "count_error",
    "mean_count_error",
    "object_errors",
)


def split_dataset(
    model: VGCNSegmenter,
    dataset: AnnotatedDataset | GraphSet,
    request: TrainingRequest,
    split: str,
    folds: int | None = None,
) -> Division:
    """Load the images and choose the test split or the folds, as ``split`` and ``folds`` ask."""
    folds = folds if folds is None else check_fold_count(folds)
    if check_choice("With annotations, split", split, ("auto", "groups", "random")) != "auto":
        dataset = replace(dataset, splits=None)
    if split == "random":
        dataset = replace(dataset, groups=None, grouped_by=None)
    loaded = model._load_dataset(dataset, request)
    return divide_dataset(loaded, request.validation_fraction, folds, request.seed, request.threads)


def describe_division(division: Division) -> DivisionSummary:
    splits, pieces = division.image_splits, division.pieces
    return DivisionSummary(
        split=division.method,
        images={files.SPLIT_NAMES[s]: int(np.sum(splits == s)) for s in (TRAIN, VAL, TEST)},
        left_out=int(np.sum(splits == EXCLUDED)),
        group_count=len(np.unique(division.grouping.image_group_ids)),
        grouped_by=division.data.grouped_by,
        label_group_count=len({*pieces.group_ids[division.folds != NO_FOLD]}) if pieces else None,
    )


def run_segmentation(
    model: VGCNSegmenter,
    dataset: AnnotatedDataset | GraphSet,
    directory: Path,
    *,
    seed: int = 0,
    split: str = "auto",
    folds: int | None = None,
    on_start: Callable[[], None] | None = None,
    on_split: Callable[[DivisionSummary], None] | None = None,
) -> dict[str, Any]:
    """Choose one plan, train it, score it, and write the run. Return the run's summary.

    The score is that of the test split if there is one, and otherwise that of the pooled folds.
    """
    start_time, request = time.perf_counter(), model.set_params(random_state=seed)._make_request()
    division = split_dataset(model, dataset, request, split, folds)
    if on_split:
        on_split(describe_division(division))
    if isinstance(division.data, AnnotatedDataset) and TEST not in division.image_splits:
        cache = WindowCache()
        images = [replace(image, window_cache=cache) for image in division.data.images]
        division.data = replace(division.data, images=images)
    dataset, grouping, splits = division.data, division.grouping, division.image_splits
    data = make_segmentation_data(dataset, request)
    if on_start:
        on_start()
    checkpoint_paths = [directory / n for n in files.list_checkpoint_files(division.fold_count)]
    plan = select_plan(data, checkpoint_paths[0])

    # If a given test split has all the labels of a class, the saved model learns from it too.
    image_indices, classes = grouping.image_classes.T
    needs_refit = not np.isin(classes, classes[splits[image_indices] == TRAIN]).all()
    tested, complete, saved_data = copy(model), dataset, data
    if needs_refit:
        tested.trained_ = fit_plan(plan, data)
        complete = replace(dataset, splits=np.where(splits == VAL, VAL, TRAIN).astype(np.int8))
        saved_data = data.with_dataset(complete)
    untrained_classes = model._fit_saved_model(
        plan, saved_data, complete, grouping, checkpoint_paths[0]
    )
    tested = tested if needs_refit else model

    results: list[tuple[SegmentationMetrics, dict[str, Any]]] = []  # The main score is first.
    contradictions, originals = [], _restore_originals(dataset)
    if plan.has_undrawn_objects and isinstance(originals, AnnotatedDataset):
        originals = replace(originals, annotations=[*map(DrawnObjects, originals.annotations)])
    list_rows = partial(list_contradictions, paths=dataset.paths)
    if TEST in splits:
        metrics = tested._compute_metrics(originals, {}, dataset.in_split(TEST))
        results.append((metrics, assess_accuracy(metrics, grouping.image_group_ids, None)))
        contradictions += list_rows(metrics, None, is_held_out=True)
    if division.fold_count:
        metrics = cross_validate(model, plan, data, division, checkpoint_paths[1:])
        results.append(
            (metrics, assess_accuracy(metrics, grouping.image_group_ids, division.pieces))
        )
        contradictions += list_rows(metrics, division.pieces, is_held_out=True)
    if division.fold_count or not results:
        metrics = SegmentationMetrics.from_classes(model.legend_.classes)
        score_labels(metrics, model, *division.select_test_data(NO_FOLD), request)
        contradictions += list_rows(metrics, division.pieces, is_held_out=False)

    test_keys = TEST_KEYS + (OBJECT_KEYS if model.legend_.has_instances else ())
    scores = results[0][1] if results else dict.fromkeys(test_keys + CLASS_KEYS)
    pooled = results[1][1] if len(results) > 1 else None
    summary = {
        **{f"test_{key}": scores[key] for key in test_keys},
        **{key: scores[key] for key in CLASS_KEYS},
        "unfamiliar_share": scores.get("unfamiliar_share"),
        **({f"cv_{key}": pooled[key] for key in test_keys} if pooled else {}),
        "val_accuracy": model.history_[-1]["val_accuracy"] if model.history_ else None,
        "classes": list(map(str, model.legend_.classes)),
        "untrained_classes": untrained_classes,
        **describe_division(division),
        "folds": division.fold_count,
        **summarise_contradictions(contradictions),
        "annotations": dataset.summary if isinstance(dataset, AnnotatedDataset) else None,
        "learned_from_all": needs_refit or TEST not in splits,
        "region_size": plan.settings.region_size,
        **describe_model(model),
        "seconds": round(time.perf_counter() - start_time, 2),
    }
    if not is_rank_zero():
        return summary
    split_names = [files.SPLIT_NAMES[s] for s in splits.tolist()]
    details = summary | {
        "seed": seed,
        "settings": model.plan_.settings.to_json(),
        "test": scores,
        "cross_validation": pooled,
        "splits": list(zip(dataset.paths or range(len(dataset)), split_names, strict=True)),
        "history": model.history_,
    }

    def write_report() -> None:
        worst, examples = [], {}
        if results and isinstance(originals, AnnotatedDataset):
            metrics = results[0][0]
            worst = draw_worst_images(tested.map, originals, metrics.compute_error_rates())
            if metrics.instances:
                examples = draw_error_examples(metrics.instances, originals, plan.settings.bands)
        write_segmentation_report(directory / files.REPORT_FILE, details, worst, examples)

    run_writers(
        partial(model.save, directory),
        write_report,
        partial(files.write_metrics, directory, details),
        *(partial(remove_file, path) for path in checkpoint_paths),
    )
    return summary


def _restore_originals(dataset: SegmentationData) -> SegmentationData:
    if isinstance(dataset, GraphSet):
        return dataset
    return replace(dataset, images=[image.original for image in dataset.images])
