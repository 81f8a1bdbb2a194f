"""Out-of-fold predictions of a segmenter's plan."""

from collections.abc import Sequence
from copy import copy
from pathlib import Path

import numpy as np

from vgcn.annotations.annotation import AnnotatedDataset, DrawnObjects
from vgcn.graphs.graphset import GraphSet
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.resample import compute_nearest_indices
from vgcn.nn.kernels import memory
from vgcn.prediction.instance_metrics import scale_to_full_resolution
from vgcn.prediction.segmentation_metrics import SegmentationMetrics
from vgcn.segmenter import VGCNSegmenter
from vgcn.settings.plan import Plan
from vgcn.tiling import Box
from vgcn.training.annotated_images import list_annotated_windows, open_tiled_image
from vgcn.training.annotation_groups import SegmentationData
from vgcn.training.annotation_splits import Division
from vgcn.training.data import TrainingData
from vgcn.training.fitting import fit_plan
from vgcn.training.label_pieces import find_label_box
from vgcn.training.request import TrainingRequest

MIN_OBJECT_MARGIN = 32  # In pixels. A predicted object can extend beyond the labels.


def cross_validate(
    model: VGCNSegmenter,
    plan: Plan,
    data: TrainingData,
    division: Division,
    checkpoint_paths: Sequence[Path],
) -> SegmentationMetrics:
    """Train ``plan`` without each fold, and pool its predictions of that fold's labels."""
    assert data.legend is not None
    metrics, fold_model = SegmentationMetrics.from_legend(data.legend), copy(model)
    for fold, checkpoint_path in enumerate(checkpoint_paths):
        fold_data = data.with_dataset(division.select_training_data(fold))
        fold_model.trained_ = fit_plan(plan, fold_data, checkpoint_path)
        score_labels(metrics, fold_model, *division.select_test_data(fold), data.request)
    return metrics


def score_labels(
    metrics: SegmentationMetrics,
    model: VGCNSegmenter,
    dataset: SegmentationData,
    image_mask: np.ndarray,
    request: TrainingRequest,
) -> None:
    """Add the images in ``image_mask`` to ``metrics``. Only their labelled parts are mapped."""
    indices = np.flatnonzero(image_mask)
    if isinstance(dataset, GraphSet):
        if len(indices):
            metrics.add_graphs(model.predict_proba(graphs := dataset[indices]), graphs, indices)
        return
    for index in indices.tolist():
        with add_image_name_to_errors(dataset.images[index].original), memory.trim_pool_on_exit():
            _score_image(metrics, model, dataset, index, request)


def _score_image(
    metrics: SegmentationMetrics,
    model: VGCNSegmenter,
    dataset: AnnotatedDataset,
    index: int,
    request: TrainingRequest,
) -> None:
    image, annotation, trained = dataset.images[index], dataset.annotations[index], model.trained_
    annotation = DrawnObjects(annotation) if trained.plan.has_undrawn_objects else annotation
    geometry, settings, tile_boxes = image.geometry, trained.plan.settings, dict[Box, list[Box]]()
    side = max(settings.compute_region_side(geometry.area), 1.0)
    for tile, window in list_annotated_windows(dataset, index, side):
        box = window.intersect(tile)
        if (is_labelled := annotation.rasterize_window(geometry, *box.ranges).labels >= 0).any():
            tile_boxes.setdefault(tile, []).append(find_label_box(is_labelled, box))
    if not tile_boxes:
        return
    tiled = open_tiled_image(image, settings, model._prepare_extractor(), request.threads)
    full_shape = geometry.info.full_shape
    nearest = compute_nearest_indices(
        *Box.from_shape(full_shape).ranges, geometry.shape, full_shape
    )
    # The network runs on a whole tile at once.
    boxes = list(map(Box.from_boxes, tile_boxes.values()))
    if metrics.instances:
        boxes = _merge_nearby_boxes(boxes, Box.from_shape(geometry.shape))
    for box in boxes:
        full_box = scale_to_full_resolution(box, geometry)
        if not full_box.area:
            continue
        result = model._predict_box(tiled, box)
        if metrics.instances:
            instances = model._separate_objects(result.labels, result.probabilities)
            metrics.instances.add_instances(index, annotation, geometry, box, instances)
        rows = nearest[0][full_box.top : full_box.bottom] - box.top
        columns = nearest[1][full_box.left : full_box.right] - box.left
        regions, predictions = np.asarray(result.labels), result.probabilities.argmax(axis=1)
        if is_resampled := geometry.shape[:2] != full_shape:
            regions = np.append(predictions, -1).astype(np.int32)[regions]
        metrics.add_window(
            index,
            image.original,
            geometry.info,
            annotation,
            full_box,
            lambda strip: regions.take(rows[strip], 0).take(columns, 1),  # noqa: B023
            None if is_resampled else predictions,
        )


def _merge_nearby_boxes(boxes: Sequence[Box], bounds: Box) -> list[Box]:
    """Return disjoint boxes that cover ``boxes`` with a margin, so that they cut no object."""
    merged: list[Box] = []
    for box in boxes:
        box = box.expand(max(MIN_OBJECT_MARGIN, min(box.shape) // 2)).intersect(bounds)
        while others := [other for other in merged if min(box.intersect(other).shape) > 0]:
            merged = [other for other in merged if other not in others]
            box = Box.from_boxes([box, *others])
        merged.append(box)
    return merged
