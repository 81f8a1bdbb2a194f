"""Scoring a saved model on labelled or annotated data, without what it was trained on."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from vgcn._threads import count_threads, map_in_order
from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.datasets.image_hashes import match_hashes
from vgcn.datasets.samples import TEST, Dataset
from vgcn.graphs.graphset import GraphSet
from vgcn.io.images import ImageLike
from vgcn.prediction.classmap import ClassMap
from vgcn.prediction.image_predictor import ImagePredictor
from vgcn.prediction.region_predictor import RegionPredictor
from vgcn.prediction.segmentation_metrics import SegmentationMetrics
from vgcn.prediction.trained_model import TrainedModel
from vgcn.reports.area_estimates import MIN_STRATUM_POINTS, estimate_areas
from vgcn.reports.metrics import compute_metrics
from vgcn.reports.segmentation_scores import (
    assess_accuracy,
    list_contradictions,
    summarise_contradictions,
)
from vgcn.runs.training_overlap import remove_training_ground
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.inputs import DEFAULT_READ_OPTIONS
from vgcn.training.annotation_groups import Grouping, PieceGroups
from vgcn.training.loaded_images import load_image


def evaluate_classifier(
    model: ImagePredictor, data: Dataset | GraphSet, noise: str | None = None, **reading: Any
) -> dict[str, Any]:
    """Score the test split of ``data``, or all of it if it has none."""
    data = _select_test_split(data)
    graphs = model.prepare_inputs(data, **reading)
    is_scored, counts = _exclude_training_images(_match_training_graphs(model.trained_, graphs))
    if noise is not None:
        graphs = model.prepare_inputs(data, noise=noise, **reading)
    probabilities, is_outlier = model.assess(graphs)
    scores = compute_metrics(
        model.classes_, graphs, np.flatnonzero(is_scored), probabilities[is_scored]
    )
    outlier_count = None if is_outlier is None else int(is_outlier[is_scored].sum())
    return scores | counts | {"unfamiliar": outlier_count, "noise": noise}


def evaluate_maps(
    model: ImagePredictor | RegionPredictor, data: AnnotatedDataset | GraphSet, **reading: Any
) -> dict[str, Any]:
    """Score maps in pixels. Only a segmenter knows which ground it learned from."""
    data, threads = _select_test_split(data), count_threads(model.n_jobs)
    if isinstance(data, AnnotatedDataset):
        return _evaluate_images(model, data, reading, threads)
    assert isinstance(model, RegionPredictor)
    is_scored, counts = _exclude_training_images(_match_training_graphs(model.trained_, data))
    data = data.select(is_scored)
    metrics = model._compute_metrics(data, reading)
    scores = _assess_maps(metrics, Grouping(data, threads), None, data.paths, counts)
    return scores | {"on_training_ground": counts["left_out"], "area_estimates": None}


def _evaluate_images(
    model: ImagePredictor | RegionPredictor,
    data: AnnotatedDataset,
    reading: dict[str, Any],
    threads: int,
) -> dict[str, Any]:
    """Score the labels that lie outside the training ground, or all if none does."""
    settings, options, separate_objects = GraphSettings(), DEFAULT_READ_OPTIONS, None
    if isinstance(model, RegionPredictor):
        settings, options = model.plan_.settings, model._make_read_options(reading)
        separate_objects = model._separate_objects
    elif data.has_instances:
        raise ValueError("A classifier finds no objects. Remove --task instance.")
    load = partial(load_image, settings=settings, read_options=options, retains_pixels=False)
    loaded = replace(
        data,
        images=list(map_in_order(load, data.images, threads)),
        annotations=[annotation.with_single_pixel_points() for annotation in data.annotations],
        splits=None,
    )
    grouping, is_known, is_affected = Grouping(loaded, threads), *np.zeros((2, len(data)), bool)
    if isinstance(model, RegionPredictor):
        remainder, is_known, is_affected = remove_training_ground(
            model.trained_, loaded, grouping.pieces
        )
    is_scored, counts = _exclude_training_images(is_known)
    if is_affected.any() and not is_known.all():
        loaded = remainder.select(is_scored)
        grouping = Grouping(loaded, threads)
    pieces = None
    if grouping.should_group_pieces(np.ones(len(loaded), bool)):
        pieces = grouping.group_pieces()
        loaded = pieces.filter_labels(loaded, np.ones(len(pieces.group_ids) + 1, bool))
    mapped_areas: list[tuple[str, np.ndarray]] = []
    has_only_points = all(annotation.has_only_points for annotation in data.annotations)

    def make_map(image: ImageLike) -> ClassMap:
        class_map = model.map(image, **reading)
        if has_only_points:
            areas = class_map.areas() or class_map._sum_class_areas(1)
            mapped_areas.append((class_map.area_unit or "pixels", np.array([*areas.values()])))
        return class_map

    originals = replace(loaded, images=[image.original for image in loaded.images])
    metrics = SegmentationMetrics.from_maps(make_map, originals, separate_objects)
    return _assess_maps(metrics, grouping, pieces, loaded.paths, counts) | {
        "on_training_ground": int(np.sum(is_affected & ~is_known)),
        "area_estimates": _describe_areas(metrics, mapped_areas) if has_only_points else None,
    }


def _assess_maps(
    metrics: SegmentationMetrics,
    grouping: Grouping,
    pieces: PieceGroups | None,
    paths: list[str] | None,
    counts: dict[str, int],
) -> dict[str, Any]:
    rows = list_contradictions(metrics, pieces, paths, is_held_out=not counts["seen_in_training"])
    scores = assess_accuracy(metrics, grouping.image_group_ids, pieces)
    return scores | counts | summarise_contradictions(rows)


def _describe_areas(
    metrics: SegmentationMetrics, mapped_areas: list[tuple[str, np.ndarray]]
) -> dict[str, Any] | None:
    """Return the error-adjusted estimates, or None if the maps' areas have different units."""
    (unit, *other_units), confusion = {unit for unit, _ in mapped_areas}, metrics.confusion[:, :-1]
    if other_units:
        return None
    areas = np.sum([areas for _, areas in mapped_areas], axis=0)
    is_undersampled = (areas > 0) & (confusion.sum(axis=0) < MIN_STRATUM_POINTS)
    result = {
        "unit": unit,
        "mapped_area": metrics.format_class_values(areas),
        "undersampled_classes": np.array(metrics.classes)[is_undersampled].tolist(),
    }
    if is_undersampled.any():
        return result
    estimates = estimate_areas(confusion, areas)
    result["accuracy"] = estimates.pop("accuracy").tolist()
    return result | {name: metrics.format_class_values(rows) for name, rows in estimates.items()}


def _select_test_split[T: Dataset | GraphSet](data: T) -> T:
    return data.select(is_test) if (is_test := data.in_split(TEST)).any() else data  # type: ignore[return-value]


def _match_training_graphs(trained: TrainedModel, graphs: GraphSet) -> np.ndarray:
    """Return a mask of the training images and their near-duplicates."""
    identities, records = trained.training_identities, graphs.arrays.records
    if identities is None:  # Model formats 1 and 2.
        return np.zeros(len(graphs), bool)
    is_known = graphs.match_identities(identities)
    if trained.training_hashes is not None and len(records):
        indices = np.flatnonzero(~is_known)
        matches = match_hashes(records["thumbnail"][indices], trained.training_hashes)
        is_known[indices[matches[:, 0]]] = True
    return is_known


def _exclude_training_images(is_known: np.ndarray) -> tuple[np.ndarray, dict[str, int]]:
    """Return the images to score. Training images are left out, unless there are no others."""
    is_scored = ~is_known | is_known.all()
    return is_scored, {
        "left_out": int((~is_scored).sum()),
        "seen_in_training": int(is_known[is_scored].sum()),
    }
