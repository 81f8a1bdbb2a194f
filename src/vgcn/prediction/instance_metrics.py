"""How well predicted objects agree with annotated ones, from sparse counts of their overlaps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vgcn.annotations.annotation import Annotation, LabelRaster
from vgcn.annotations.labels import BACKGROUND, OBJECT
from vgcn.instances.components import Instances
from vgcn.io.resample import compute_nearest_indices
from vgcn.io.source import ImageSource
from vgcn.tiling import Box

STRIP_AREA = 2**22  # In pixels.
MATCH_IOU = 0.5  # Above this, an object can have only one match.
STRICT_IOU = 0.75
# Why an object has no match. A spurious one is a prediction, and the others are annotated.
ERROR_KINDS = ("missed", "merged", "split", "inexact", "spurious")
MISSED, MERGED, SPLIT, INEXACT, SPURIOUS = range(len(ERROR_KINDS))
NO_ERROR = -1
MAX_EXAMPLES = 8  # Of each kind of error.
MIN_EXAMPLE_SIDE = 32  # In pixels.
MAX_EXAMPLE_SIDE = 2048  # In pixels.
EXAMPLE_SIDE_FACTOR = 3  # An example shows this many times the object's length.
# An annotated or a predicted object. ``shape`` is that of `LabelRaster`. ``iou`` is 0 without a
# match, and ``class_iou`` also if the match has another class.
OBJECT_DTYPE = np.dtype(
    [(name, "i4") for name in ("image", "shape", "label", "error")]
    + [("is_predicted", "?"), ("iou", "f8"), ("class_iou", "f8")]
)
_UNLABELLED_ID, _BACKGROUND_ID = -2, -1


class ErrorExample(NamedTuple):
    """An object without a match, and the prediction around it."""

    priority: float  # Random. The lowest are kept, which gives a uniform sample.
    image: int
    position: tuple[int, int]  # The x and y of the centre of the object's bounding box.
    box: Box
    predicted_ids: np.ndarray  # Of ``box``, with -1 for no object.


class _Overlaps(NamedTuple):
    """The pixels that each annotated ID shares with each predicted ID."""

    true_ids: np.ndarray  # With `_UNLABELLED_ID` and `_BACKGROUND_ID` outside the objects.
    predicted_ids: np.ndarray  # With -1 outside the objects.
    labels: np.ndarray
    shape_ids: np.ndarray
    areas: np.ndarray
    boxes: np.ndarray  # Rows of (top, left, bottom, right).


def score_instances(expected: ArrayLike, predicted: ArrayLike) -> dict[str, Any]:
    """Return `InstanceMetrics.compute_scores` for two HxW arrays of object numbers.

    0 is no object, and a negative number in ``expected`` is unlabelled.
    """
    metrics = InstanceMetrics([BACKGROUND, OBJECT])
    metrics.add_arrays(0, expected, predicted)
    return metrics.compute_scores()


@dataclass
class InstanceMetrics:
    """The annotated and the predicted objects of a set of images, with their matches.

    A prediction that lies mostly on unlabelled pixels is not counted.

    Attributes:
        classes: The class names. The first is the background.
        images: The indices of the images that have labelled pixels.
        examples: A random sample of each of `ERROR_KINDS`.
    """

    classes: Sequence[str]
    images: set[int] = field(default_factory=set)
    examples: list[list[ErrorExample]] = field(default_factory=lambda: [[] for _ in ERROR_KINDS])
    _parts: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, OBJECT_DTYPE)])
    _rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def add_arrays(self, index: int, expected: ArrayLike, predicted: ArrayLike) -> None:
        """Add the image at ``index``, as the arguments of `score_instances`."""
        expected, predicted = (np.asarray(item).astype(np.int64) for item in (expected, predicted))
        if expected.ndim != 2 or expected.shape != predicted.shape:
            raise ValueError(
                f"expected has shape {expected.shape} and predicted {predicted.shape}, but both "
                "must have the same height and width."
            )
        bounds = Box.from_shape(expected.shape)

        def read_labels(box: Box) -> LabelRaster:
            numbers = expected[box.to_slices(bounds)]
            return LabelRaster(np.sign(numbers), None, numbers.clip(0) - 1)

        numbers, ids = np.unique(np.append(0, predicted.clip(0)), return_inverse=True)
        ids = ids[1:].reshape(predicted.shape) - 1
        class_indices = np.ones(len(numbers), np.intp)
        self.add_window(
            index, bounds, read_labels, lambda box: ids[box.to_slices(bounds)], class_indices
        )

    def add_instances(
        self,
        index: int,
        annotation: Annotation,
        source: ImageSource,
        box: Box,
        instances: Instances,
    ) -> None:
        """Add the ``instances`` in ``box`` of ``source``, the image at the model's scale."""
        full_shape = source.info.full_shape
        geometry = ImageSource(source.info, (*full_shape, 1), source.dtype)

        def read_labels(window: Box) -> LabelRaster:
            return annotation.rasterize_window(geometry, *window.ranges)

        def read_predictions(window: Box) -> np.ndarray:
            y, x = compute_nearest_indices(*window.ranges, source.shape, full_shape)
            extent = Box(y[0], x[0], y[-1] + 1, x[-1] + 1)
            return instances.labels[extent.to_slices(box)].take(y - y[0], 0).take(x - x[0], 1)

        full_box = scale_to_full_resolution(box, source)
        self.add_window(index, full_box, read_labels, read_predictions, instances.class_indices)

    def add_window(
        self,
        index: int,
        box: Box,
        read_labels: Callable[[Box], LabelRaster],
        read_predictions: Callable[[Box], np.ndarray],
        class_indices: np.ndarray,
    ) -> None:
        """Add ``box`` of the image at ``index``, which must contain its objects whole.

        Args:
            read_labels: Returns the annotation of a part of ``box``.
            read_predictions: Returns the predicted object indices of such a part, or -1.
            class_indices: The class of each predicted object.
        """
        strips = (
            _count_overlaps(read_labels(strip), read_predictions(strip), strip)
            for strip in box.iter_strips(STRIP_AREA)
        )
        overlaps = _merge_overlaps(_Overlaps(*map(np.concatenate, zip(*strips, strict=True))))
        if (overlaps.true_ids != _UNLABELLED_ID).any():
            self.images.add(index)
        objects, boxes = _match_objects(overlaps, class_indices)
        objects["image"] = index
        self._parts.append(objects)
        for kind, examples in enumerate(self.examples):
            candidates = boxes[objects["error"] == kind]
            priorities = self._rng.random(len(candidates))
            for row in priorities.argsort()[:MAX_EXAMPLES]:
                if len(examples) < MAX_EXAMPLES or priorities[row] < examples[-1].priority:
                    top, left, bottom, right = candidates[row].tolist()
                    crop = _frame_object(Box(top, left, bottom, right), box)
                    position = (left + right) // 2, (top + bottom) // 2
                    ids = read_predictions(crop).copy()
                    examples.append(ErrorExample(priorities[row], index, position, crop, ids))
                    examples.sort(key=lambda example: example.priority)
                    del examples[MAX_EXAMPLES:]

    @property
    def objects(self) -> np.ndarray:
        """All counted objects, as an array of `OBJECT_DTYPE`."""
        self._parts = [np.concatenate(self._parts)]
        return self._parts[0]

    def compute_scores(self) -> dict[str, Any]:
        """Return the scores, pooled over the objects. A ratio is None if its denominator is 0.

        Only the panoptic quality requires a match to have the same class.
        """
        objects = self.objects
        is_predicted, signs = objects["is_predicted"], 2 * objects["is_predicted"] - 1
        true_count, predicted_count = np.bincount(is_predicted, minlength=2).tolist()
        match_count = np.count_nonzero(objects["iou"][is_predicted])
        # Each match is in two rows, so a mean over the rows divides by TP + FP / 2 + FN / 2.
        qualities = {
            name: float(objects["class_iou"][mask].mean()) if (mask & ~is_predicted).any() else None
            for index, name in enumerate(self.classes[1:], 1)
            for mask in [objects["label"] == index]
        }
        measured = [value for value in qualities.values() if value is not None]
        count_errors = np.bincount(objects["image"], signs)
        error_counts = np.bincount(objects["error"] + 1, minlength=len(ERROR_KINDS) + 1)[1:]
        return {
            "object_f1": _divide(2 * match_count, len(objects)),
            "object_f1_75": _divide(np.sum(objects["iou"] > STRICT_IOU), len(objects)),
            "object_precision": _divide(match_count, predicted_count),
            "object_recall": _divide(match_count, true_count),
            "panoptic_quality": _divide(sum(measured), len(measured)),
            "class_panoptic_quality": qualities,
            "true_count": true_count,
            "predicted_count": predicted_count,
            "count_error": _divide(predicted_count - true_count, true_count),
            "mean_count_error": _divide(np.abs(count_errors).sum(), len(self.images)),
            "object_errors": dict(zip(ERROR_KINDS, error_counts.tolist(), strict=True)),
        }


def scale_to_full_resolution(box: Box, source: ImageSource) -> Box:
    """Return the full-resolution pixels whose nearest pixel of ``source`` is in ``box``."""
    full_shape = source.info.full_shape
    nearest = compute_nearest_indices(*Box.from_shape(full_shape).ranges, source.shape, full_shape)
    return Box(*(int(nearest[i % 2].searchsorted(edge)) for i, edge in enumerate(box)))


def _divide(numerator: float | np.integer, denominator: int) -> float | None:
    return float(numerator / denominator) if denominator else None


def _count_overlaps(raster: LabelRaster, predicted_ids: np.ndarray, box: Box) -> _Overlaps:
    """Return the overlaps in ``box``, which the two rasters cover."""
    true_ids = np.where(raster.labels < 0, _UNLABELLED_ID, np.asarray(raster.object_ids))
    is_start = np.ones(box.shape, bool)
    is_start[:, 1:] = (true_ids[:, 1:] != true_ids[:, :-1]) | (
        predicted_ids[:, 1:] != predicted_ids[:, :-1]
    )
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=box.area)
    index = y, x = np.divmod(starts, box.shape[1])
    runs = _Overlaps(
        true_ids[index],
        predicted_ids[index],
        raster.labels[index],
        np.full(len(starts), -1) if raster.shape_ids is None else raster.shape_ids[index],
        lengths,
        np.column_stack([y, x, y + 1, x + lengths]) + np.tile(box[:2], 2),
    )
    return _merge_overlaps(runs)


def _merge_overlaps(rows: _Overlaps) -> _Overlaps:
    """Combine the rows of each pair of IDs."""
    keys = (rows.true_ids.astype(np.int64) << 32) + rows.predicted_ids
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    merged = _Overlaps(*(column[first] for column in rows))
    return merged._replace(
        areas=np.bincount(inverse, rows.areas), boxes=_unite_boxes(rows.boxes, inverse, len(first))
    )


def _unite_boxes(boxes: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    signs = np.array([-1, -1, 1, 1])
    extremes = np.full((4, group_count), np.iinfo(np.int32).min, np.int64)
    for output, values in zip(extremes, (boxes * signs).T, strict=True):
        np.maximum.at(output, groups, values)
    return extremes.T * signs


def _match_objects(overlaps: _Overlaps, class_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the counted objects of ``overlaps`` as `OBJECT_DTYPE`, and their bounding boxes."""
    areas = overlaps.areas
    # For each overlap, the index of its annotated and of its predicted object or non-object.
    true_ids, true = np.unique(overlaps.true_ids, return_inverse=True)
    predicted_ids, predicted = np.unique(overlaps.predicted_ids, return_inverse=True)
    true_areas, predicted_areas = np.bincount(true, areas), np.bincount(predicted, areas)
    is_pair = (overlaps.true_ids >= 0) & (overlaps.predicted_ids >= 0)
    iou = is_pair * areas / (true_areas[true] + predicted_areas[predicted] - areas)
    iou[iou <= MATCH_IOU] = 0
    predicted_labels = np.append(class_indices, 0)[overlaps.predicted_ids]
    class_iou = iou * (overlaps.labels == predicted_labels)

    is_covered = is_pair & (2 * areas > true_areas[true])
    is_inside = is_pair & (2 * areas > predicted_areas[predicted])
    is_merged = is_covered & (np.bincount(predicted, is_covered)[predicted] > 1)
    true_errors = np.select(
        [
            np.bincount(true, iou) > 0,
            np.bincount(true, is_merged) > 0,
            np.bincount(true, is_inside) > 1,
            2 * np.bincount(true, is_pair * areas) > true_areas,
            np.bincount(true, is_inside) > 0,
        ],
        [NO_ERROR, MERGED, SPLIT, INEXACT, INEXACT],
        MISSED,
    )
    is_labelled = overlaps.true_ids != _UNLABELLED_ID
    is_counted = 2 * np.bincount(predicted, is_labelled * areas) >= predicted_areas
    is_attached = np.bincount(predicted, is_covered | is_inside) > 0
    predicted_errors = np.where(is_attached, NO_ERROR, SPURIOUS)

    order, objects, boxes = np.argsort(-areas * is_labelled, kind="stable"), [], []
    for indices, labels, errors, mask in (
        (true, overlaps.labels, true_errors, true_ids >= 0),
        (predicted, predicted_labels, predicted_errors, (predicted_ids >= 0) & is_counted),
    ):
        largest = order[np.unique(indices[order], return_index=True)[1]]
        columns = np.broadcast_arrays(
            0,
            overlaps.shape_ids[largest],
            labels[largest],
            errors,
            indices is predicted,
            np.bincount(indices, iou),
            np.bincount(indices, class_iou),
        )
        objects.append(np.asarray(np.rec.fromarrays(columns, OBJECT_DTYPE))[mask])
        boxes.append(_unite_boxes(overlaps.boxes, indices, len(mask))[mask])
    return np.concatenate(objects), np.concatenate(boxes)


def _frame_object(box: Box, bounds: Box) -> Box:
    """Return a square around ``box``, moved and then clipped to lie within ``bounds``."""
    side = np.clip(EXAMPLE_SIDE_FACTOR * max(box.shape), MIN_EXAMPLE_SIDE, MAX_EXAMPLE_SIDE)
    start = (np.add(box[:2], box[2:]) - side) // 2
    start = np.maximum(np.minimum(start, np.subtract(bounds[2:], side)), bounds[:2])
    return Box(*start.tolist(), *(start + side).tolist()).intersect(bounds)
