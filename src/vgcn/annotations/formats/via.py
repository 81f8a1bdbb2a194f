"""Read the JSON of VGG Image Annotator 1 and 2: an export or a project, for many images."""

from pathlib import Path

from vgcn.annotations.formats.fields import make_columns, read_field_labels
from vgcn.annotations.labels import OBJECT, Label
from vgcn.annotations.shape_collection import (
    BACKGROUND_LABEL,
    Geometry,
    Shape,
    ShapeCollection,
    ShapeOptions,
    collect_shapes,
    make_box,
    make_ellipse,
    make_line,
    make_points,
    make_polygon,
)
from vgcn.annotations.text_files import JSONObject, read_json


def read_via(path: Path, options: ShapeOptions) -> dict[str, ShapeCollection]:
    """Return the shapes by image name. VIA also lists the images that are not annotated yet."""
    document = read_json(path)
    regions_by_image = {
        # Version 1 stores the regions as an object.
        image["filename"]: list(regions.values()) if isinstance(regions, dict) else regions
        for image in document.get("_via_img_metadata", document).values()
        if (regions := image["regions"])
    }
    records = [
        {name: _parse_attribute(value) for name, value in region["region_attributes"].items()}
        for regions in regions_by_image.values()
        for region in regions
    ]
    labels, field = [Label(OBJECT)] * len(records), None
    if options.class_field is not None or any(any(record.values()) for record in records):
        labels, field = read_field_labels(path, make_columns(records), len(records), options)
    label_iterator = iter(labels)
    return {
        name.replace("\\", "/"): ShapeCollection(
            str(path),
            collect_shapes(
                Shape(
                    _parse_geometry(region["shape_attributes"]),
                    next(label_iterator),
                    is_box=region["shape_attributes"]["name"] == "rect",
                )
                for region in regions
            ),
            BACKGROUND_LABEL,
            inferred_field=field,
        )
        for name, regions in regions_by_image.items()
    }


def _parse_attribute(value: object) -> object:
    """Convert a checkbox attribute to the names of its selected options."""
    if isinstance(value, dict):
        return ", ".join(sorted(name for name, is_selected in value.items() if is_selected))
    return value


def _parse_geometry(shape: JSONObject) -> Geometry:
    match shape["name"]:
        case "polygon" | "polyline":
            points = list(zip(shape["all_points_x"], shape["all_points_y"], strict=True))
            return make_polygon(points) if shape["name"] == "polygon" else make_line(points)
        case "rect":
            x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
            return make_box([x, y, x + width, y + height])
        case "circle":
            return make_ellipse([shape["cx"], shape["cy"]], shape["r"])
        case "ellipse":
            radii, angle = [shape["rx"], shape["ry"]], float(shape.get("theta", 0))
            return make_ellipse([shape["cx"], shape["cy"]], radii, angle)
        case "point":
            return make_points([shape["cx"], shape["cy"]])
    raise ValueError(f"it has a shape of the unknown type {shape['name']!r}")
