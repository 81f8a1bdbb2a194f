"""Read "CVAT for images 1.1" XML: one file for many images, whose shapes have a z-order."""

import math
from pathlib import Path
from xml.etree import ElementTree

from vgcn.annotations.labels import Label, parse_colour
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
    parse_canvas_shape,
    trace_runs,
)

_POINT_LIST_CONSTRUCTORS = {"polygon": make_polygon, "polyline": make_line, "points": make_points}


def read_cvat(path: Path, options: ShapeOptions) -> dict[str, ShapeCollection]:
    root = ElementTree.parse(path).getroot()
    if root.find("track") is not None:
        raise ValueError("it has the tracks of a video, and must be in the format CVAT for images")
    colours = {
        label.findtext("name"): parse_colour(label.findtext("color"))
        for label in root.iterfind("meta/*/labels/label")
    }
    collections = {}
    for image in root.iterfind("image"):
        shapes = []
        for element in sorted(image, key=lambda element: int(element.get("z_order", 0))):
            name, geometry = element.get("label"), _parse_geometry(element)
            label = Label.from_name(name, colours.get(name))
            reason = f"of the type {element.tag}"
            shape = Shape(geometry, reason if geometry is None else label)
            group = int(element.get("group_id") or 0) or None
            shapes.append(shape._replace(group=group, is_box=element.tag == "box"))
        if (image_name := image.attrib["name"].replace("\\", "/")) in collections:
            raise ValueError(f"it lists the image {image_name} twice")
        collections[image_name] = ShapeCollection(
            str(path),
            collect_shapes(shapes),
            BACKGROUND_LABEL,
            parse_canvas_shape(image.get("height"), image.get("width")),
            is_ordered=True,
        )
    return collections


def _parse_geometry(element: ElementTree.Element) -> Geometry | None:
    """Return None for a tag, a cuboid or a skeleton, which mark no region."""
    from shapely.affinity import translate

    def get_numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    angle = math.radians(float(element.get("rotation", 0)))
    if make_geometry := _POINT_LIST_CONSTRUCTORS.get(element.tag):
        return make_geometry(element.attrib["points"].replace(";", ",").split(","))
    if element.tag == "box":
        return make_box(get_numbers("xtl", "ytl", "xbr", "ybr"), angle)
    if element.tag == "ellipse":
        return make_ellipse(get_numbers("cx", "cy"), get_numbers("rx", "ry"), angle)
    if element.tag == "mask":
        size = parse_canvas_shape(element.attrib["height"], element.attrib["width"]) or (0, 0)
        outline = trace_runs(element.attrib["rle"].split(","), size, is_row_major=True)
        return translate(outline, *get_numbers("left", "top"))
    return None
