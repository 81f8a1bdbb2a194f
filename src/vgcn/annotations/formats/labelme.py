"""Read LabelMe JSON: one file of shapes per image, which are drawn in order."""

import base64
import math
from pathlib import Path

from vgcn.annotations.class_tables import ClassTable, read_class_table
from vgcn.annotations.labels import Label
from vgcn.annotations.shape_collection import (
    BACKGROUND_LABEL,
    Geometry,
    Shape,
    ShapeCollection,
    ShapeOptions,
    check_coordinates,
    collect_shapes,
    make_box,
    make_ellipse,
    make_line,
    make_points,
    make_polygon,
    parse_canvas_shape,
    trace_mask,
)
from vgcn.annotations.text_files import JSONObject, read_json
from vgcn.io.errors import UnreadableFileError
from vgcn.io.images import read_image


def read_labelme(path: Path, options: ShapeOptions) -> ShapeCollection:
    document = read_json(path)
    shapes = collect_shapes(
        Shape(
            _parse_geometry(shape),
            Label.from_name(shape["label"]),
            group=None if shape.get("group_id") is None else str(shape["group_id"]),
            is_box=shape.get("shape_type") == "rectangle",
        )
        for shape in document["shapes"]
    )
    canvas_shape = parse_canvas_shape(document.get("imageHeight"), document.get("imageWidth"))
    return ShapeCollection(str(path), shapes, BACKGROUND_LABEL, canvas_shape, is_ordered=True)


def _parse_geometry(shape: JSONObject) -> Geometry | None:
    if not len(points := check_coordinates(shape["points"]).reshape(-1, 2)):
        return None
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle" | "rotation":
            return make_polygon(points)
        case "rectangle":
            return make_box(points)
        case "circle":
            return make_ellipse(points[0], math.dist(points[0], points[-1]))
        case "line" | "linestrip":
            return make_line(points)
        case "point" | "points":
            return make_points(points)
        case "mask":  # An embedded image whose top left pixel is at the first point.
            try:
                mask = read_image(base64.b64decode(shape["mask"]))[..., 0] > 0
            except UnreadableFileError as error:
                raise ValueError("an embedded mask is not a readable image") from error
            return trace_mask(mask, *points[0].astype(int).tolist())
    raise ValueError(f"it has a shape of the unknown type {shape['shape_type']!r}")


def read_labelme_export_classes(directory: Path) -> ClassTable | None:
    """Return the classes of a directory that LabelMe exported, which numbers them on its own."""
    file = directory / "label_names.txt"
    return read_class_table(file)._replace(is_per_image=True) if file.is_file() else None
