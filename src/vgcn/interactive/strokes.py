"""Strokes as polygons in full-resolution pixels, and what remains visible where they overlap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import ArrayLike
from shapely.geometry.base import BaseGeometry

from vgcn.settings.checks import check_number

MAX_POINT_COUNT = 20_000  # Of one stroke.
MAX_COORDINATE = 2**24  # In pixels. Also the maximum width.
MIN_RADIUS = 0.75  # In pixels. A smaller dot could miss every pixel centre.
MIN_PART_AREA = 0.5  # In pixels. Smaller remains of a partly covered stroke are dropped.
GRID_SIZE = 0.01  # In pixels: the precision of coordinates.
QUARTER_CIRCLE_SEGMENTS = 4

type Colour = tuple[int, int, int]


@dataclass(eq=False)
class StrokeClass:
    name: str
    colour: Colour


@dataclass(frozen=True, eq=False)
class Stroke:
    """A brush stroke, a polygon or, if ``stroke_class`` is None, an eraser stroke.

    Attributes:
        outline: The area that was drawn.
        visible: The part of ``outline`` that no later stroke of another class covers.
    """

    id: str
    stroke_class: StrokeClass | None
    outline: BaseGeometry
    visible: BaseGeometry

    @cached_property
    def geometry_json(self) -> str:
        return shapely.to_geojson(self.visible)

    @cached_property
    def edges(self) -> np.ndarray:
        """The segments of the rings of ``visible``, as E x 2 ends x (y, x)."""
        rings = shapely.get_rings(shapely.get_parts(self.visible))
        points, ring_indices = shapely.get_coordinates(rings, return_index=True)
        starts = np.flatnonzero(ring_indices[:-1] == ring_indices[1:])
        return points[starts[:, None] + (0, 1), ::-1]


def make_brush_outline(points: ArrayLike, width: float) -> BaseGeometry:
    vertices = _check_points(points, 1)
    radius = max(check_number("width", width, 1e-6, MAX_COORDINATE) / 2, MIN_RADIUS)
    path = shapely.LineString(vertices) if len(vertices) > 1 else shapely.Point(vertices[0])
    return shapely.buffer(path, radius, quad_segs=QUARTER_CIRCLE_SEGMENTS)


def make_polygon_outline(points: ArrayLike) -> BaseGeometry:
    return shapely.make_valid(shapely.Polygon(_check_points(points, 3)), method="structure")


def _check_points(points: ArrayLike, min_count: int) -> np.ndarray:
    message = (
        f"points must be {min_count} to {MAX_POINT_COUNT:,} pairs of (x, y) pixel coordinates, "
        f"each a number within {MAX_COORDINATE:,} of zero."
    )
    try:
        vertices = np.asarray(points, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(message) from error
    has_valid_shape = vertices.shape[1:] == (2,) and min_count <= len(vertices) <= MAX_POINT_COUNT
    if not has_valid_shape or not (np.abs(vertices) <= MAX_COORDINATE).all():
        raise ValueError(message)
    return vertices


def clip_outline(outline: BaseGeometry, image_shape: tuple[int, int]) -> BaseGeometry:
    """Return the polygons of the valid ``outline`` that lie in an image, on the coordinate grid."""
    bounds = shapely.box(0, 0, *image_shape[::-1])
    return _select_polygons(
        shapely.intersection(_select_polygons(outline), bounds, grid_size=GRID_SIZE)
    )


def _select_polygons(geometry: BaseGeometry) -> BaseGeometry:
    parts = shapely.get_parts(shapely.get_parts(geometry))  # A collection may be nested.
    parts = parts[shapely.area(parts) >= MIN_PART_AREA]
    return parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts.tolist())


def apply_edit(
    strokes: Sequence[Stroke], added: Sequence[Stroke], removed: Sequence[Stroke]
) -> tuple[Stroke, ...]:
    """Return ``strokes`` without ``removed`` and with ``added`` on top, with new visible parts."""
    updated = [*(stroke for stroke in strokes if stroke not in removed), *added]
    tree = shapely.STRtree([stroke.outline for stroke in updated])
    outlines = np.array([stroke.outline for stroke in (*added, *removed)], object)
    for index in np.unique(tree.query(outlines)[1]).tolist():
        if (stroke := updated[index]).stroke_class is None:
            continue
        # An addition only subtracts from what is visible.
        visible = stroke.outline if removed else stroke.visible
        start = index + 1 if removed else max(index + 1, len(updated) - len(added))
        covering = [
            updated[other].outline
            for other in tree.query(visible).tolist()
            if other >= start and updated[other].stroke_class is not stroke.stroke_class
        ]
        if covering and visible.intersects(cover := shapely.union_all(covering)):
            visible = _select_polygons(shapely.difference(visible, cover, grid_size=GRID_SIZE))
        if visible is not stroke.visible:
            updated[index] = replace(stroke, visible=visible)
    return tuple(updated)


class StrokeLayer:
    """The visible strokes of one image, with a spatial index."""

    def __init__(self, strokes: Sequence[Stroke]) -> None:
        self.strokes = [s for s in strokes if s.stroke_class and not s.visible.is_empty]
        self.tree = shapely.STRtree([stroke.visible for stroke in self.strokes])

    def select_strokes(self, bounds: Sequence[float]) -> list[Stroke]:
        """Return the strokes that overlap (left, top, right, bottom), in the order of drawing."""
        indices = self.tree.query(shapely.box(*bounds), "intersects")
        return [self.strokes[index] for index in np.sort(indices).tolist()]
