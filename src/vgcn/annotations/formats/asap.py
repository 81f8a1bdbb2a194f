"""Read the XML of the slide viewer ASAP, in which the group of an annotation is its class."""

from pathlib import Path
from xml.etree import ElementTree

from vgcn.annotations.labels import Label, parse_colour
from vgcn.annotations.shape_collection import (
    NOT_A_REGION,
    WITHOUT_CLASS,
    Shape,
    ShapeCollection,
    ShapeOptions,
    collect_shapes,
    make_points,
    make_polygon,
)

_CONSTRUCTORS = {
    "Polygon": make_polygon,
    "Rectangle": make_polygon,
    "Spline": make_polygon,  # Approximated by its control points.
    "Dot": make_points,
    "PointSet": make_points,
}


def read_asap(path: Path, options: ShapeOptions) -> ShapeCollection:
    root = ElementTree.parse(path).getroot()
    colours = {group.get("Name"): parse_colour(group.get("Color")) for group in root.iter("Group")}
    shapes = []
    for element in root.iterfind("Annotations/Annotation"):
        if (make_geometry := _CONSTRUCTORS.get(element.attrib["Type"])) is None:
            shapes.append(Shape(None, NOT_A_REGION))
            continue
        vertices = sorted(
            element.iterfind("Coordinates/Coordinate"), key=lambda item: int(item.get("Order", 0))
        )
        # ASAP writes numbers with the decimal separator of the user's locale.
        points = [
            [float(item.attrib[axis].replace(",", ".")) for axis in "XY"] for item in vertices
        ]
        group = element.get("PartOfGroup", "None")
        label = WITHOUT_CLASS if group == "None" else Label.from_name(group, colours.get(group))
        shapes.append(Shape(make_geometry(points), label))
    return ShapeCollection(str(path), collect_shapes(shapes))
