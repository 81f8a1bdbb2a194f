"""The shapes that a format's reader returns, and constructors for their geometries."""

import math
from collections.abc import Callable, Hashable, Iterable
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vgcn.annotations.labels import BACKGROUND, Label

if TYPE_CHECKING:
    from shapely.geometry.base import BaseGeometry

MAX_COORDINATE = 1e12  # In pixels or map units.
MAX_CANVAS_SIDE = 2**22  # In pixels. The largest slides have about 2**18.
MAX_RUN_GRID_CELLS = 2**27  # Distinct rows times distinct columns at which an object's runs end.
MAX_SELF_CROSSINGS = 2000  # Of one outline. The time to repair it grows faster than their number.
CROSSING_QUERY_CHUNK_SIZE = 256  # In segments.
ELLIPSE_VERTEX_COUNT = 128
RASTERIO_LOCK = Lock()  # `rasterio.features` changes the global warning filters.
BACKGROUND_LABEL = Label(BACKGROUND)
# The reasons to skip a shape that several formats share.
WITHOUT_CLASS = "without a class"
WITHOUT_GEOMETRY = "without a geometry"
NOT_A_REGION = "that are measurements or text"

type Geometry = BaseGeometry  # Evaluated lazily, so importing it does not import Shapely.


class Shape(NamedTuple):
    geometry: Geometry | None
    label: Label | str  # A string is the reason to skip the shape.
    plane: tuple[int, int] = (0, 0)  # The time point and the z-slice.
    group: Hashable = None  # Shapes with one label and one group are parts of one object.
    is_box: bool = False  # Whether it is an object's bounding box instead of its outline.


class ShapeOptions(NamedTuple):
    """What a format's reader must know of the user's options."""

    class_field: str | None = None
    has_instances: bool = False


class ShapeCollection(NamedTuple):
    """The shapes of one image or one vector file, in the file's coordinates."""

    file_name: str
    shapes: list[Shape]
    default_label: Label = Label()  # The label of the pixels outside all shapes.
    canvas_shape: tuple[int, int] | None = None  # The image's (height, width), if the file has it.
    crs: str | None = None
    in_pixels: bool = True  # Whether the annotation tool uses pixel coordinates.
    is_ordered: bool = False  # Whether the later of two shapes is on top, instead of the smaller.
    inferred_field: str | None = None  # The class field, if nothing but its values identify it.
    # Computes the geometries from the image's (height, width), if they depend on it.
    build_geometries: Callable[[tuple[int, int]], list[Geometry | None]] | None = None
    planes: frozenset[tuple[int, int]] | None = frozenset({(0, 0)})  # Those to draw; None for all.
    may_merge_objects: bool = False  # Whether a shape of several parts can be several objects.


def collect_shapes(shapes: Iterable[Shape]) -> list[Shape]:
    """Validate the coordinates, and give each shape without a class or a geometry its reason."""
    import shapely

    shapes = list(shapes)
    geometries = np.array([shape.geometry for shape in shapes], object)
    check_coordinates(shapely.get_coordinates(geometries))
    is_blank = shapely.is_missing(geometries) | shapely.is_empty(geometries)
    for index, shape in enumerate(shapes):
        if shape.label == Label():
            shapes[index] = shape._replace(label=WITHOUT_CLASS)
        elif is_blank[index] and isinstance(shape.label, Label):
            shapes[index] = shape._replace(label=WITHOUT_GEOMETRY)
    return shapes


def check_coordinates(coordinates: ArrayLike) -> np.ndarray:
    """Return ``coordinates`` as floats. Raise `ValueError` if one is NaN or too large."""
    values = np.asarray(coordinates, float)
    if (is_invalid := ~(np.abs(values) <= MAX_COORDINATE)).any():
        raise ValueError(
            f"a vertex has the coordinate {values[is_invalid][0]}, which is not a number between "
            f"-{MAX_COORDINATE:g} and {MAX_COORDINATE:g}"
        )
    return values


def repair_geometries(geometries: ArrayLike) -> np.ndarray:
    """Return valid geometries that cover the same pixels, for GEOS's overlays and predicates."""
    import shapely

    repaired = np.array(geometries, object, ndmin=1)
    is_invalid = ~shapely.is_valid(repaired)
    for geometry in repaired[is_invalid]:
        points = shapely.get_coordinates(geometry)
        segments = shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1))
        tree, pair_count = shapely.STRtree(segments), 0
        for start in range(0, len(segments), CROSSING_QUERY_CHUNK_SIZE):
            chunk = segments[start : start + CROSSING_QUERY_CHUNK_SIZE]
            pair_count += tree.query(chunk, "crosses").shape[1]
            if pair_count > 2 * MAX_SELF_CROSSINGS:
                raise ValueError(f"an outline crosses itself over {MAX_SELF_CROSSINGS:,} times")
    repaired[is_invalid] = shapely.make_valid(repaired[is_invalid])
    return repaired


def parse_canvas_shape(
    height: str | float | None, width: str | float | None
) -> tuple[int, int] | None:
    """Return the stated size of an image, or None if a side is missing or zero."""
    rows, columns = check_coordinates([height or 0, width or 0]).astype(int).tolist()
    if max(rows, columns) > MAX_CANVAS_SIDE:
        raise ValueError(
            f"it states the size {columns}x{rows}, and the limit is {MAX_CANVAS_SIDE:,}"
        )
    return (rows, columns) if min(rows, columns) > 0 else None


def make_polygon(points: ArrayLike) -> Geometry:
    """Return the polygon with the (x, y) vertices ``points``, or a stroke if there are under 3."""
    import shapely

    vertices = check_coordinates(points).reshape(-1, 2)
    return shapely.Polygon(vertices) if len(vertices) > 2 else make_line(vertices)


def make_line(points: ArrayLike) -> Geometry:
    import shapely

    vertices = check_coordinates(points).reshape(-1, 2)
    return shapely.LineString(vertices) if len(vertices) > 1 else make_points(vertices)


def make_points(points: ArrayLike) -> Geometry:
    import shapely

    return shapely.MultiPoint(check_coordinates(points).reshape(-1, 2))


def make_box(corners: ArrayLike, angle: float = 0.0) -> Geometry:
    """Return the bounding box of the (x, y) ``corners``, rotated clockwise by ``angle`` radians."""
    vertices = check_coordinates(corners).reshape(-1, 2)
    (left, top), (right, bottom) = vertices.min(axis=0), vertices.max(axis=0)
    ring = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    return make_polygon(_rotate_points(ring, ring.mean(axis=0), angle))


def make_ellipse(centre: ArrayLike, radii: ArrayLike, angle: float = 0.0) -> Geometry:
    """Return the ellipse with (x, y) ``radii``, rotated clockwise by ``angle`` radians."""
    steps = np.linspace(0, math.tau, ELLIPSE_VERTEX_COUNT, endpoint=False)
    origin = check_coordinates(centre)
    ring = origin + check_coordinates(radii) * np.column_stack([np.cos(steps), np.sin(steps)])
    return make_polygon(_rotate_points(ring, origin, angle))


def _rotate_points(points: np.ndarray, centre: np.ndarray, angle: float) -> np.ndarray:
    if not angle:
        return points
    cosine, sine = math.cos(angle), math.sin(angle)
    return centre + (points - centre) @ np.array([[cosine, sine], [-sine, cosine]])


def trace_mask(mask: np.ndarray, left: int = 0, top: int = 0) -> Geometry:
    """Return the polygons that rasterize to exactly ``mask``, offset by (``left``, ``top``)."""
    import shapely
    from rasterio import Affine, features

    mask = np.ascontiguousarray(mask, bool)
    with RASTERIO_LOCK:
        transform = Affine.translation(left, top)
        outlines = list(features.shapes(mask.view(np.uint8), mask, transform=transform))
    return shapely.MultiPolygon([shapely.geometry.shape(outline) for outline, _ in outlines])


def trace_runs(counts: ArrayLike, shape: tuple[int, int], *, is_row_major: bool) -> Geometry:
    """Return the polygons of a run-length mask of ``shape``, without decoding it at full size.

    ``counts`` are the lengths of runs that are alternately outside and inside the object.
    """
    import shapely

    lengths = np.asarray(counts, float)
    line_length = shape[1] if is_row_major else shape[0]
    pixel_count = shape[0] * shape[1]
    if lengths.ndim != 1 or not (lengths >= 0).all() or lengths.sum() > min(pixel_count, 2**53):
        raise ValueError(f"its run lengths do not fit the size {shape[1]}x{shape[0]}")
    if not lengths[1::2].any():
        return shapely.MultiPolygon()
    # Keep only the lines and offsets at which a run ends. All others repeat their predecessor.
    lines, offsets = np.divmod(
        lengths.astype(np.int64).cumsum()[: len(lengths) // 2 * 2], line_length
    )
    line_edges = np.union1d(lines, lines + 1)
    offset_edges = np.union1d(offsets, [0, line_length])
    grid_shape = len(line_edges) - 1, len(offset_edges) - 1
    if math.prod(grid_shape) > MAX_RUN_GRID_CELLS:
        raise ValueError(f"a run-length mask has over {MAX_RUN_GRID_CELLS:,} distinct cells")
    ends = line_edges.searchsorted(lines) * grid_shape[1] + offset_edges.searchsorted(offsets)
    cell_counts = np.diff(ends, prepend=0, append=math.prod(grid_shape))
    grid = np.repeat(np.arange(len(cell_counts)) % 2 == 1, cell_counts).reshape(grid_shape)

    def expand_points(points: np.ndarray) -> np.ndarray:
        x, y = points.astype(np.intp).T
        return np.column_stack([offset_edges[x], line_edges[y]])[:, :: 1 if is_row_major else -1]

    return shapely.transform(trace_mask(grid), expand_points)
