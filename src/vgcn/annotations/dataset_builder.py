"""Build an `AnnotatedDataset` from images and their label sources, and account for the labels."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vgcn._threads import count_threads, map_in_order
from vgcn.annotations.accounting import Accounting
from vgcn.annotations.annotation import UNLABELLED, AnnotatedDataset
from vgcn.annotations.label_counts import count_shapes, summarize_areas
from vgcn.annotations.label_sources import WITHOUT_LABELS, LabelSource, get_source_key
from vgcn.annotations.labels import Label
from vgcn.annotations.legends import LabelRules, PendingAnnotation, resolve_classes
from vgcn.annotations.mask_objects import MaskObjects
from vgcn.annotations.mask_preparation import prepare_masks
from vgcn.annotations.masks import compute_mask_window
from vgcn.annotations.shape_collection import WITHOUT_CLASS, ShapeCollection
from vgcn.annotations.shape_objects import classify_object_shapes, prepare_shape_objects
from vgcn.annotations.shapes import prepare_shape_annotation
from vgcn.annotations.slices import expand_stacks
from vgcn.annotations.text_files import translate_parse_errors
from vgcn.datasets.samples import Dataset
from vgcn.io.errors import add_image_name_to_errors, get_image_name
from vgcn.io.images import ImageLike, open_source
from vgcn.io.masks import check_aspect_ratio, should_reproject
from vgcn.io.source import ImageInfo
from vgcn.settings.option_format import format_option

MAX_THREADS = 8  # Each thread holds a decoded mask in memory.


def build_annotated_dataset(
    dataset: Dataset, sources: Sequence[LabelSource], rules: LabelRules, accounting: Accounting
) -> AnnotatedDataset:
    """Attach ``sources`` to the images of ``dataset``.

    Skip an image if none of its shapes has a class, or if a shared source does not overlap it.
    """
    dataset, sources = expand_stacks(dataset, sources)
    thread_count = min(count_threads(-1), MAX_THREADS)
    masks, rules = prepare_masks(dataset.images, sources, rules, accounting, thread_count)
    if rules.has_instances:
        sources = classify_object_shapes(sources, rules)
    use_counts = Counter(map(get_source_key, sources))

    def prepare_annotation(index: int) -> PendingAnnotation | None:
        source, image = sources[index], dataset.images[index]
        if isinstance(source, ShapeCollection):
            with translate_parse_errors(source.file_name, "shapes"):
                if rules.has_instances:
                    annotation = prepare_shape_objects(source, image, accounting)
                else:
                    shapes = source._replace(default_label=rules.background or source.default_label)
                    annotation = prepare_shape_annotation(shapes, image, accounting)
            name = source.file_name
        else:
            annotation, info = masks[source]
            # To avoid opening every image file, the other masks are checked when rasterized.
            if info.place or not isinstance(image, str | Path):
                annotation = annotation if _has_overlap(info, image, index) else None
            name = info.name
        if not annotation:
            errors[index] = source, name
            if use_counts[get_source_key(source)] == 1 and not _is_blank(source):
                raise _make_no_labels_error(source, name, image, index)
        return annotation

    errors: dict[int, tuple[LabelSource, str]] = {}
    results = list(map_in_order(prepare_annotation, range(len(dataset)), thread_count))
    if not any(results):
        raise _make_no_labels_error(*errors[0], dataset.images[0], 0)
    for index in sorted(errors):
        accounting.record_skipped(
            "image", WITHOUT_LABELS, get_image_name(dataset.images[index], index)
        )
    if errors:
        dataset = dataset.select(np.array([item is not None for item in results]))
    pending = [item for item in results if item]
    first_files: dict[Label, str] = {}
    for item in pending:
        first_files |= {label: item.file_name for label in item.labels if label not in first_files}
    indices, legend = resolve_classes(first_files, rules, accounting)
    if len(legend.classes) == 1:
        accounting.add_note(
            f"Only the class {legend.classes[0]} is drawn. If the rest is another class, name it "
            f"with {format_option('background')}."
        )
    class_indices = [
        np.array([indices.get(label, UNLABELLED) for label in item.labels], np.int16)
        for item in pending
    ]
    classes = summarize_areas(pending, class_indices, legend, accounting)
    count_shapes(sources, results, indices, classes, accounting)
    annotations = [
        item.build(item_indices) for item, item_indices in zip(pending, class_indices, strict=True)
    ]
    if legend.has_instances:
        has_background = bool(classes[0]["pixels"])
        partial_count = 0
        for index, annotation in enumerate(annotations):
            if not isinstance(annotation, MaskObjects):
                partial_count += int(class_indices[index][0] == UNLABELLED)
            elif not has_background:
                annotations[index] = annotation.with_rings(dataset.images[index])
                partial_count += 1
        if partial_count:
            accounting.add_note(
                f"{partial_count:,} image(s) are partly annotated. A ring around each object is "
                "background too, and the rest is unlabelled."
            )
    return AnnotatedDataset(
        dataset.images,
        annotations,
        legend,
        accounting.create_summary(len(dataset), classes),
        splits=dataset.splits,
        paths=dataset.paths,
        groups=dataset.groups,
        grouped_by=dataset.grouped_by,
    )


def _has_overlap(mask: ImageInfo, image: ImageLike, index: int) -> bool:
    """Return whether ``mask`` overlaps ``image``. Without reprojection, check the aspect ratio."""
    source = open_source(image, -1)
    if should_reproject(source.info, mask):
        top, left, bottom, right = compute_mask_window(mask, source, *map(range, source.shape[:2]))
        return top < bottom and left < right
    with add_image_name_to_errors(get_image_name(image, index)):
        check_aspect_ratio(source.info, mask.full_shape, mask.name)
    return True


def _is_blank(source: LabelSource) -> bool:
    return isinstance(source, ShapeCollection) and not any(
        isinstance(shape.label, Label) and (source.planes is None or shape.plane in source.planes)
        for shape in source.shapes
    )


def _make_no_labels_error(
    source: LabelSource, source_name: str, image: ImageLike, index: int
) -> ValueError:
    import shapely

    name, info = get_image_name(image, index), open_source(image, -1).info
    if not isinstance(source, ShapeCollection):
        return ValueError(
            f"The georeferenced mask {source_name} does not overlap {name}. Check that they "
            "belong together, and that each states the correct projection."
        )
    if _is_blank(source):
        reasons = Counter(
            shape.label if isinstance(shape.label, str) else "on another z-plane or time point"
            for shape in source.shapes
        )
        if set(reasons) <= {WITHOUT_CLASS}:
            problem = f"No shape in {source_name} has a class"
        else:
            counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
            problem = f"{source_name} has only shapes that are left out: {counts}"
        return ValueError(
            f"{problem}. Draw and classify shapes in the annotation tool, or select the class "
            f"field with {format_option('class_field')}."
        )
    extent = np.array([(0, 0), (source.canvas_shape or info.full_shape)[::-1]])
    fix = "Use full-resolution pixel coordinates"
    if info.place and not source.in_pixels:
        extent = np.sort(info.place.to_map(extent), axis=0)
        fix = "Check that each file states the correct projection"
    elif not source.in_pixels:
        fix = "The image is not georeferenced, so georeference it or use pixel coordinates"
    bounds = shapely.total_bounds([shape.geometry for shape in source.shapes])
    return ValueError(
        f"The shapes in {source_name} do not overlap {name}: they span {_format_bounds(bounds)}, "
        f"and the image spans {_format_bounds(extent.ravel())}. {fix}, and check that they were "
        "drawn on this image."
    )


def _format_bounds(bounds: np.ndarray) -> str:
    return "x {0:.7g} to {2:.7g} and y {1:.7g} to {3:.7g}".format(*bounds)
