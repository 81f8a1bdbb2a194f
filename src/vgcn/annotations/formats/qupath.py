"""Read the GeoJSON that QuPath 0.2 and later export."""

from pathlib import Path

import numpy as np

from vgcn.annotations.formats.fields import (
    PREDICTION,
    is_prediction,
    make_columns,
    parse_qupath_classification,
    read_field_labels,
)
from vgcn.annotations.labels import BACKGROUND, Label
from vgcn.annotations.shape_collection import (
    BACKGROUND_LABEL,
    WITHOUT_CLASS,
    Shape,
    ShapeCollection,
    ShapeOptions,
    collect_shapes,
)
from vgcn.annotations.text_files import JSONObject, read_json
from vgcn.datasets.table_parser import find_column
from vgcn.io.vectors import WGS84_CRS, read_shapes

_SEARCH_REGION_NAME = "Region*"  # It marks where to analyse, and classifiers do not train on it.
_OBJECT_TYPES = ("detection", "cell")
_DETECTION_TYPES = (*_OBJECT_TYPES, "tile", "tmacore")
_DETECTION = "that are QuPath detections, not annotations"


def read_qupath(path: Path, options: ShapeOptions) -> ShapeCollection:
    """Return the annotations, or the detections if no annotation has a class."""
    import shapely

    document, class_field = read_json(path), options.class_field
    features = document if isinstance(document, list) else document.get("features", [document])
    records = [feature.get("properties") or {} for feature in features]
    labels: list[Label | str] = [
        parse_qupath_classification(record.get("classification") or {}) for record in records
    ]
    if class_field not in (None, "classification") or all(label == Label() for label in labels):
        columns = make_columns(records)
        if class_field or find_column(list(columns), ("class", "label", "category")) is not None:
            labels = list(read_field_labels(path, columns, len(records), options)[0])
    for index, (record, label) in enumerate(zip(records, labels, strict=True)):
        if isinstance(label, Label) and label.name == _SEARCH_REGION_NAME:
            if options.has_instances:
                continue
            labels[index] = f"of QuPath's class {_SEARCH_REGION_NAME}"
        elif class_field is None and is_prediction(_parse_measurements(record), label):
            labels[index] = PREDICTION
    types = list(map(_get_object_type, features, records, strict=True))
    is_detection = [name in _DETECTION_TYPES for name in types]
    if not options.has_instances and any(
        isinstance(label, Label) and not label.is_ignored() and not is_detection[index]
        for index, label in enumerate(labels)
    ):
        labels = [
            _DETECTION if is_detection[index] and label != PREDICTION else label
            for index, label in enumerate(labels)
        ]
    shapes = []
    for feature, label in zip(features, labels, strict=True):
        geometry = feature.get("geometry")
        plane = (geometry and geometry.get("plane")) or {}
        shapes.append(
            Shape(
                shapely.force_2d(shapely.geometry.shape(geometry)) if geometry else None,
                label,
                (int(plane.get("t", 0)), int(plane.get("z", 0))),
            )
        )
    # A file that went through a GIS can have map coordinates.
    crs = read_shapes(path).crs if "crs" in document else WGS84_CRS
    if isinstance(document, dict) and document.get("coordinate_unit") == "pixel":  # A project's.
        crs = crs if "crs" in document else None
    shapes = collect_shapes(shapes)
    if options.has_instances:
        shapes = _resolve_hierarchy(shapes, types)
    return ShapeCollection(str(path), shapes, crs=crs, may_merge_objects=True)


def _resolve_hierarchy(shapes: list[Shape], types: list[str]) -> list[Shape]:
    """Turn the parents of objects into regions of interest.

    The objects are the detections if there are any, and otherwise the annotations.
    """
    import shapely

    is_drawn = np.array([shape.label != PREDICTION for shape in shapes], bool)
    is_cell = np.isin(types, _OBJECT_TYPES) & is_drawn
    geometries = np.array([shape.geometry for shape in shapes], object)
    has_cells = is_cell.any()
    children = np.flatnonzero(is_cell if has_cells else is_drawn)
    tree = shapely.STRtree(shapely.centroid(geometries[children]))
    candidates = np.flatnonzero(~is_cell)
    parents, indices = tree.query(geometries[candidates], "contains")
    parents = candidates[parents]
    is_smaller = shapely.area(geometries[children[indices]]) < shapely.area(geometries[parents])
    child_counts = np.bincount(parents[is_smaller], minlength=len(shapes))

    def resolve_label(index: int, label: Label | str) -> Label | str:
        is_ignored = isinstance(label, Label) and label.is_ignored()
        if is_cell[index] or is_ignored or not is_drawn[index]:
            return label
        if not has_cells:
            is_region = label == WITHOUT_CLASS and child_counts[index] > 1
            return BACKGROUND_LABEL if is_region else label
        name = label.name if isinstance(label, Label) else None
        is_region = child_counts[index] or name in (_SEARCH_REGION_NAME, BACKGROUND)
        return BACKGROUND_LABEL if is_region else "that are annotations without detections"

    return [shape._replace(label=resolve_label(i, shape.label)) for i, shape in enumerate(shapes)]


def _get_object_type(feature: JSONObject, record: JSONObject) -> str:
    # Version 0.2 stores the type as an ID such as PathCellObject.
    name = record.get("objectType") or record.get("object_type") or feature.get("id")
    return str(name).removeprefix("Path").removesuffix("Object").lower()


def _parse_measurements(record: JSONObject) -> JSONObject:
    measurements = record.get("measurements") or {}
    if isinstance(measurements, list):  # Before version 0.4.
        return {entry["name"]: entry["value"] for entry in measurements}
    return measurements
