"""Count the shapes and pixels of each class, and those that belong to no class."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from vgcn.annotations.accounting import Accounting, ClassSummary
from vgcn.annotations.annotation import UNLABELLED, Legend
from vgcn.annotations.label_sources import (
    LabelSource,
    get_source_key,
)
from vgcn.annotations.labels import VOID, Label
from vgcn.annotations.legends import PendingAnnotation
from vgcn.annotations.shape_collection import ShapeCollection


def summarize_areas(
    pending: list[PendingAnnotation],
    class_indices: list[np.ndarray],
    legend: Legend,
    accounting: Accounting,
) -> list[ClassSummary]:
    """Sum the area of each class, and record the mask pixels that have none."""
    image_counts, pixel_counts, areas = np.zeros((3, len(legend.classes)))
    largest_counts, example_indices = np.zeros((2, len(legend.classes)))
    for image_index, (item, indices) in enumerate(zip(pending, class_indices, strict=True)):
        is_used = indices != UNLABELLED
        counts = np.bincount(indices[is_used], item.areas[is_used], len(legend.classes))
        example_indices[counts > largest_counts] = image_index
        largest_counts = np.maximum(largest_counts, counts)
        image_counts += counts > 0
        pixel_counts += counts
        areas[counts > 0] += counts[counts > 0] * (item.pixel_size or np.nan) ** 2
        for index in np.flatnonzero(~is_used) if item.shape_ids is None else ():
            reason, count = _describe_ignored_label(item.labels[index]), int(item.areas[index])
            accounting.record_skipped("pixel", reason, item.file_name, count, is_expected=True)
    summaries = [
        ClassSummary(
            name=str(name),
            images=int(image_counts[index]),
            example_index=int(example_indices[index]),
            shapes=0,
            pixels=round(pixel_counts[index]),
            square_microns=float(areas[index]) if areas[index] > 0 else None,
        )
        for index, name in enumerate(legend.classes)
    ]
    if legend.has_instances:
        objects = map(_list_objects, pending, class_indices, strict=True)
        object_classes, object_areas = np.hstack(list(objects))
        for class_index, summary in enumerate(summaries):
            class_areas = object_areas[object_classes == class_index]
            summary["objects"] = len(class_areas)
            summary["median_object_pixels"] = (
                float(np.median(class_areas).round(1)) if len(class_areas) else None
            )
    return summaries


def _list_objects(item: PendingAnnotation, class_indices: np.ndarray) -> np.ndarray:
    """Return a row with the class index of each object of ``item``, and a row with its area."""
    is_object = class_indices > 0
    ids = np.asarray(item.object_ids)[is_object]
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.array([class_indices[is_object][first], np.bincount(inverse, item.areas[is_object])])


def count_shapes(
    sources: Sequence[LabelSource],
    results: list[PendingAnnotation | None],
    indices: dict[Label, int],
    classes: list[ClassSummary],
    accounting: Accounting,
) -> None:
    """Count each shape once: in its class if it labels any image, and otherwise by its reason."""
    collections: dict[object, ShapeCollection] = {}
    used_ids: dict[object, set[int]] = defaultdict(set)
    used_planes: dict[object, set[tuple[int, int]]] = defaultdict(set)
    for source, item in zip(sources, results, strict=True):
        if isinstance(source, ShapeCollection):
            collections[key := get_source_key(source)] = source
            used_planes[key] |= source.planes or {shape.plane for shape in source.shapes}
            if item and item.shape_ids is not None:
                used_ids[key].update(item.shape_ids.tolist())
    for key, collection in collections.items():
        for shape_id, (_, label, plane, *_) in enumerate(collection.shapes):
            if isinstance(label, str):
                accounting.record_skipped("shape", label, collection.file_name)
            elif plane not in used_planes[key]:
                reason = "on a z-plane or time point that is not read"
                accounting.record_skipped("shape", reason, collection.file_name)
            elif shape_id not in used_ids[key]:
                accounting.record_skipped("shape", "outside the images", collection.file_name)
                if label not in indices:
                    accounting.add_note(f"The class {label.identifier} has no shape on any image.")
            elif label in indices:
                classes[indices[label]]["shapes"] += 1
            else:
                reason = _describe_ignored_label(label)
                accounting.record_skipped("shape", reason, collection.file_name, is_expected=True)


def _describe_ignored_label(label: Label) -> str:
    if label.identifier is None:
        return "that are no-data, transparent or negative"
    if label.name == VOID and label.value is not None:
        return f"of the unlabelled value {label.value}"
    return f"of the ignored class {label.identifier}"
