"""From images with one label each to a finished run directory."""

import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vgcn.classifier import VGCNClassifier
from vgcn.datasets.leakage import describe_leaks
from vgcn.datasets.samples import EXCLUDED, TEST, TRAIN, VAL, Dataset
from vgcn.datasets.splits import complete_splits
from vgcn.graphs.arrays import GRAPH_CHUNK_SIZE
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.set_builder import ImageSequence
from vgcn.graphs.source_cache import cache_sources
from vgcn.planning.selection import select_plan
from vgcn.reports.html_report import write_report
from vgcn.reports.metrics import SUMMARY_METRICS, compute_metrics, get_true_class_indices
from vgcn.reports.predictions import (
    Predictions,
    concatenate_predictions,
    describe_pairs,
    find_suspects,
)
from vgcn.reports.tables import write_predictions, write_suspects
from vgcn.runs import run_directory as files
from vgcn.runs.cache import load_or_build_graphs
from vgcn.runs.data import NO_FOLD, check_fold_count, select_paper_subset, split_graphs
from vgcn.runs.description import describe_model
from vgcn.settings.backbones import NONE
from vgcn.settings.inputs import get_user_mask
from vgcn.storage.files import remove_file, run_writers
from vgcn.training.data import TrainingData
from vgcn.training.distributed import is_rank_zero
from vgcn.training.fitting import fit_plan


def run_classification(
    model: VGCNClassifier,
    dataset: Dataset | GraphSet,
    directory: Path,
    *,
    seed: int = 0,
    split: str = "auto",
    folds: int | None = None,
    on_bad_file: Callable[[str], None] | None = None,
    on_start: Callable[[GraphSet], None] | None = None,
) -> tuple[dict[str, Any], GraphSet]:
    """Split the data, train, test once, and write the run. Return its summary and graphs.

    Training resumes from the directory's checkpoints, if it has any. The directory is not touched
    before ``on_start`` is called, with the graphs and their splits.
    """
    start_time, request = time.perf_counter(), model.set_params(random_state=seed)._make_request()
    folds = folds if folds is None else check_fold_count(folds)
    dataset = select_paper_subset(dataset) if split == "paper" else dataset
    with cache_sources(request.backbone != NONE):
        graphs, images = _build_graphs(model, dataset, on_bad_file)
        graphs, method, fold_indices = split_graphs(
            graphs, split, model.validation_fraction, folds, seed
        )
        if on_start:
            on_start(graphs)
        checkpoint_paths = [directory / name for name in files.list_checkpoint_files(folds)]
        data = TrainingData(graphs, request, images, is_resizable=True)
        graphs = _fit_model(model, data, checkpoint_paths[0])
    seconds = time.perf_counter() - start_time

    test, validation = (_predict_graphs(model, graphs, graphs.in_split(s)) for s in (TEST, VAL))
    scores = compute_metrics(model.classes_, graphs, test.indices, test.probabilities)
    leaks = describe_leaks(graphs)
    summary = _summarise_scores(graphs, scores) | {
        "val_accuracy": _compute_accuracy(model, graphs, validation)
        if len(validation.indices)
        else None,
        **describe_model(model),
        "leaks": leaks._asdict() | {"conflicts": len(leaks.conflicts)},
        "seconds": round(seconds, 2),
        "split": method,
        "unfamiliar_share": float(test.unfamiliar.mean()),
    }
    details = {
        "seed": seed,
        "settings": model.plan_.settings.to_json(),
        "mpp": model.plan_.settings.pixel_size,
        "test": scores,
        "conflicts": describe_pairs(graphs, leaks.conflicts),
    }
    predictions = {files.TEST_FILE: test, files.VAL_FILE: validation}
    if fold_indices is not None:
        parts, details["fold_plans"] = _cross_validate(
            model, data, fold_indices, checkpoint_paths[1:]
        )
        pooled = concatenate_predictions(parts)
        details["cross_validation"] = pooled_scores = compute_metrics(
            model.classes_, graphs, pooled.indices, pooled.probabilities
        )
        summary |= {
            "cv_accuracy": pooled_scores["accuracy"],
            "cv_interval": pooled_scores["interval"],
            "fold_accuracies": [_compute_accuracy(model, graphs, part) for part in parts],
        }
        predictions = {files.FOLDS_FILE: pooled} | predictions  # First, to decide on the suspects.
    suspects = find_suspects(model.classes_, graphs, concatenate_predictions(predictions.values()))
    summary["suspect_count"] = len(suspects)
    if is_rank_zero():
        metrics = summary | details | {"suspects": suspects, "history": model.history_}
        run_writers(
            partial(files.write_split, directory, graphs, fold_indices),
            partial(model.save, directory),
            *(
                partial(write_predictions, directory / name, model.classes_, graphs, rows)
                for name, rows in predictions.items()
            ),
            partial(write_suspects, directory / files.SUSPECTS_FILE, suspects),
            partial(
                write_report, directory / files.REPORT_FILE, metrics, model, graphs, images, test
            ),
            partial(files.write_metrics, directory, metrics),
            *(partial(remove_file, path) for path in checkpoint_paths),
        )
    return summary, graphs


def count_classes(graphs: GraphSet) -> dict[str, int]:
    """Return the number of images of each class, in the order of a model's classes."""
    classes, y = graphs.class_indices()
    return dict(zip(map(str, classes.tolist()), np.bincount(y).tolist(), strict=True))


def _build_graphs(
    model: VGCNClassifier, dataset: Dataset | GraphSet, on_bad_file: Callable[[str], None] | None
) -> tuple[GraphSet, ImageSequence | None]:
    """Return the graphs, and the image of each if the dataset has images."""
    if isinstance(dataset, GraphSet):
        return model.training_graphs(dataset), None
    is_usable = np.ones(len(dataset), bool)

    def skip_image(index: int, message: str) -> None:
        is_usable[index] = False
        assert on_bad_file is not None
        on_bad_file(message)

    settings = model.training_settings(dataset)
    build = partial(model.training_graphs, dataset, on_bad_file and skip_image, settings=settings)
    graphs = load_or_build_graphs(dataset, settings, build, get_user_mask(model.mask))
    return graphs, dataset.images if is_usable.all() else dataset.select(is_usable).images


def _fit_model(model: VGCNClassifier, data: TrainingData, checkpoint_path: Path) -> GraphSet:
    """Plan and train ``model``. Return the graphs of all the data, as it takes and split them."""
    plan = select_plan(data, checkpoint_path)
    model.trained_ = fit_plan(plan, data, checkpoint_path)
    graphs = data.build_graphs(plan.settings, model.trained_.extractor)
    return graphs if plan.uses_validation else graphs.merge_validation_into_training()


def _predict_graphs(model: VGCNClassifier, graphs: GraphSet, mask: np.ndarray) -> Predictions:
    """Predict the graphs that ``mask`` marks, without copying them all at once."""
    if not len(indices := np.flatnonzero(mask)):
        return Predictions(indices, np.zeros((0, len(model.classes_))), np.zeros(0, bool))
    chunks = np.array_split(indices, len(indices) // GRAPH_CHUNK_SIZE + 1)
    columns = zip(*(model.assess(graphs[chunk]) for chunk in chunks), strict=True)
    return Predictions(indices, *map(np.concatenate, columns))


def _compute_accuracy(model: VGCNClassifier, graphs: GraphSet, predictions: Predictions) -> float:
    truth = get_true_class_indices(model.classes_, graphs, predictions.indices)
    return float(np.mean(predictions.probabilities.argmax(1) == truth))


def _summarise_scores(graphs: GraphSet, scores: dict[str, Any]) -> dict[str, Any]:
    region_counts = np.quantile(graphs.arrays.sizes[:, 0], (0, 0.5, 1), method="lower").tolist()
    return {
        "test_accuracy": scores["accuracy"],
        "test_interval": scores["interval"],
        "test_groups": scores["groups"],
        **{name: scores[name] for name in SUMMARY_METRICS},
        "group_accuracy": scores["by_group"] and scores["by_group"]["accuracy"],
        "classes": list(scores["classes"]),
        "class_counts": count_classes(graphs),
        "images": {files.SPLIT_NAMES[s]: int(graphs.in_split(s).sum()) for s in (TRAIN, VAL, TEST)},
        "regions": dict(zip(("least", "median", "most"), region_counts, strict=True)),
        "not_measured": [name for name, row in scores["classes"].items() if not row["images"]],
        "calibration_error": scores["calibration_error"],
    }


def _cross_validate(
    model: VGCNClassifier,
    data: TrainingData,
    fold_indices: np.ndarray,
    checkpoint_paths: list[Path],
) -> tuple[list[Predictions], list[dict[str, Any]]]:
    """Return each fold's predictions and plan.

    A fold chooses its plan from its own training images, since the run's plan has seen those that
    the fold tests. A test split that came with the data is in no fold, and is not trained on.
    """
    splits = np.where(fold_indices == NO_FOLD, TEST, TRAIN).astype(np.int8)
    splits[data.graphs.in_split(EXCLUDED)] = EXCLUDED
    fold_model, predictions, plans = copy(model), [], []
    for fold, checkpoint_path in enumerate(checkpoint_paths):
        graphs = replace(data.graphs, splits=np.where(fold_indices == fold, TEST, splits))
        data = data.with_splits(
            complete_splits(graphs, {VAL: model.validation_fraction}, data.request.seed)
        )
        graphs = _fit_model(fold_model, data, checkpoint_path)
        predictions.append(_predict_graphs(fold_model, graphs, fold_indices == fold))
        plans.append(fold_model.plan_.to_json())
    return predictions, plans
