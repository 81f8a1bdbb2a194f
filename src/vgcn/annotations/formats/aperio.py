"""Read the XML of Aperio ImageScope, in which each layer of regions is a class."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from vgcn.annotations.labels import Label, unpack_rgb
from vgcn.annotations.shape_collection import (
    NOT_A_REGION,
    Geometry,
    Shape,
    ShapeCollection,
    ShapeOptions,
    check_coordinates,
    collect_shapes,
    make_box,
    make_ellipse,
    make_polygon,
    repair_geometries,
)

_RECTANGLE_TYPE = "1"
_ELLIPSE_TYPE = "2"  # Its vertices are two corners of its bounding box.
_MEASUREMENT_TYPES = ("3", "4")  # Arrows and rulers.


def read_aperio(path: Path, options: ShapeOptions) -> ShapeCollection:
    """Return the regions of all layers. A negative region is a hole in those of its own layer."""
    import shapely

    layers = ElementTree.parse(path).getroot().findall("Annotation")
    shapes = []
    for layer in layers:
        regions = [(region, _parse_geometry(region)) for region in layer.iterfind("Regions/Region")]
        holes = repair_geometries(
            np.array(
                [item for region, item in regions if item and region.get("NegativeROA") == "1"],
                object,
            )
        )
        hole_tree = shapely.STRtree(holes)
        for region, geometry in regions:
            if geometry is None:
                shapes.append(Shape(None, NOT_A_REGION))
            elif region.get("NegativeROA") == "1":
                shapes.append(Shape(None, "that are negative regions, which were cut out as holes"))
            else:
                for hole in holes[hole_tree.query(geometry)]:
                    (geometry,) = repair_geometries(geometry)
                    if not hole.covers(geometry):  # Otherwise it is an island in the hole.
                        geometry = geometry.difference(hole)
                shapes.append(Shape(geometry, _parse_label(layer, region, len(layers) == 1)))
    return ShapeCollection(str(path), collect_shapes(shapes))


def _parse_label(
    layer: ElementTree.Element, region: ElementTree.Element, is_only_layer: bool
) -> Label:
    """Use the layer's name, or the region's text in a single unnamed layer, or the layer's ID."""
    colour = layer.get("LineColor")
    blue, green, red = unpack_rgb(int(colour or 0))  # A Windows COLORREF, 0xBBGGRR.
    text = region.get("Text", "").strip()
    if is_only_layer and not layer.get("Name") and text and not text.isdecimal():
        return Label.from_name(text)
    name = layer.get("Name") or f"Layer {layer.attrib['Id']}"
    return Label.from_name(name, (red, green, blue) if colour else None)


def _parse_geometry(region: ElementTree.Element) -> Geometry | None:
    if region.get("Type") in _MEASUREMENT_TYPES:
        return None
    points = check_coordinates(
        [
            [vertex.attrib[axis].replace(",", ".") for axis in "XY"]
            for vertex in region.iter("Vertex")
        ]
    )
    if len(points) == 2 and region.get("Type") == _ELLIPSE_TYPE:
        return make_ellipse(points.mean(axis=0), np.ptp(points, axis=0) / 2)
    if len(points) == 2 and region.get("Type") == _RECTANGLE_TYPE:
        return make_box(points)
    return make_polygon(points)
