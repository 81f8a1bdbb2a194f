"""Vector annotations: polygons, lines and points."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from vgcn.annotations.accounting import Accounting
from vgcn.annotations.annotation import UNLABELLED, Annotation, LabelRaster
from vgcn.annotations.labels import Label
from vgcn.annotations.legends import PendingAnnotation
from vgcn.annotations.shape_collection import (
    RASTERIO_LOCK,
    Geometry,
    ShapeCollection,
    repair_geometries,
)
from vgcn.annotations.shape_coordinates import list_coordinate_candidates
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.images import ImageLike, open_source
from vgcn.io.masks import check_aspect_ratio, compute_window_transform
from vgcn.io.source import ImageSource

STROKE_RADIUS = 1.5  # Of lines and points, in canvas pixels.
MIN_STROKE_RADIUS = 0.75  # In output pixels. A smaller point could miss every pixel centre.
MAX_UNCLIPPED_VERTICES = 500  # A polygon with more is clipped to the window before rasterization.
MAX_SEGMENT_LENGTH = 1024  # In canvas pixels. One box around a longer line would be nearly empty.
MAX_OVERHANG = 4  # In image sizes. A shape that extends further is clipped.
MAX_OUTLINE_SAMPLES = 10_000
COVER_QUERY_CHUNK_SIZE = 256  # Limits the memory for pairs of overlapping shapes.


class ShapeAnnotation(Annotation):
    """Shapes in canvas pixels that are rasterized on demand.

    Args:
        parts: N single-part geometries.
        shape_ids: For each part, the index of its shape in the file.
        class_indices: N + 1 class indices: that of the default label, then one per part.
        is_ordered: Whether a later part is drawn on top, instead of a smaller one.
        priorities: For each part, a number that overrides that order. The highest is on top.
    """

    def __init__(
        self,
        file_name: str,
        canvas_shape: tuple[int, int],
        parts: np.ndarray,
        shape_ids: np.ndarray,
        class_indices: np.ndarray,
        is_ordered: bool = False,
        source_id: int | None = None,
        priorities: np.ndarray | None = None,
    ) -> None:
        import shapely

        layers = _assign_layers(parts) if is_ordered else np.zeros(len(parts))
        # In each layer, sort by decreasing size, so that a small shape overwrites a large one.
        keys = -shapely.length(parts), -shapely.area(parts), layers
        order = np.lexsort(keys if priorities is None else (*keys, priorities))
        self._file_name, self._canvas_shape, self._parts = file_name, canvas_shape, parts[order]
        # In these two lookup tables, entry 0 is the default label and entry i + 1 is part i.
        self._class_indices = np.append(class_indices[0], class_indices[1:][order])
        self._shape_ids = np.append(-1, shape_ids[order]).astype(np.int32)
        self._shape_ids[self._class_indices == UNLABELLED] = -1
        self._is_stroke = shapely.get_dimensions(self._parts) < 2
        self._should_clip = ~self._is_stroke & (
            shapely.get_num_coordinates(self._parts) > MAX_UNCLIPPED_VERTICES
        )
        self._should_clip[self._should_clip] = shapely.is_valid(self._parts[self._should_clip])
        self._tree = shapely.STRtree(self._parts)
        self._is_point = shapely.get_dimensions(self._parts) == 0
        self._is_buffered, self.source_id = self._is_stroke, source_id
        self.has_only_points = bool(self._is_point.all() and class_indices[0] == UNLABELLED)

    def with_single_pixel_points(self) -> Annotation:
        other = copy(self)
        other._is_buffered = self._is_stroke & ~self._is_point
        return other

    def rasterize_window(self, source: ImageSource, rows: range, columns: range) -> LabelRaster:
        import shapely
        from rasterio.features import rasterize

        radius = self._compute_stroke_radius(source)
        part_ids = np.zeros((len(rows), len(columns)), np.int32)
        transform = compute_window_transform(source, rows, columns, self._canvas_shape)
        corners = np.array([transform @ (0, 0), transform @ part_ids.shape[::-1]])
        bounds = np.add(corners, [[-radius], [radius]]).ravel()
        with RASTERIO_LOCK:
            indices = np.sort(self._tree.query(shapely.box(*bounds)))
            parts = self._parts[indices]
            is_stroke, should_clip = self._is_buffered[indices], self._should_clip[indices]
            parts[is_stroke] = shapely.buffer(parts[is_stroke], radius)
            parts[should_clip] = shapely.clip_by_rect(parts[should_clip], *bounds)
            if (is_visible := ~shapely.is_empty(parts)).any() and part_ids.size:
                pairs = zip(parts[is_visible], (indices[is_visible] + 1).tolist(), strict=True)
                rasterize(pairs, out=part_ids, transform=transform)
        return LabelRaster(self._class_indices[part_ids], self._shape_ids[part_ids])

    def compute_bounding_boxes(self, source: ImageSource) -> np.ndarray:
        import shapely

        if self._class_indices[0] != UNLABELLED:
            return super().compute_bounding_boxes(source)
        is_labelled = self._class_indices[1:] != UNLABELLED
        padding = np.array([-1, -1, 1, 1]) * self._compute_stroke_radius(source)
        stroke_bounds = [
            _compute_segment_bounds(part) + padding
            for part in self._parts[is_labelled & self._is_stroke]
        ]
        polygon_bounds = shapely.bounds(self._parts[is_labelled & ~self._is_stroke])
        scale = np.divide(source.shape[:2], self._canvas_shape)
        corners = np.vstack([polygon_bounds, *stroke_bounds]).reshape(-1, 2, 2)[..., ::-1] * scale
        starts, stops = np.clip(
            [np.floor(corners[:, 0]), np.ceil(corners[:, 1])], 0, source.shape[:2]
        )
        return np.hstack([starts, stops])[(starts < stops).all(axis=1)].astype(np.int64)

    def iter_polygons(self, source: ImageSource) -> Iterator[tuple[Geometry, int]]:
        import shapely

        parts = np.append(shapely.box(0, 0, *self._canvas_shape[::-1]), self._parts)
        parts[1:][self._is_stroke] = shapely.buffer(self._parts[self._is_stroke], STROKE_RADIUS)
        scale = np.divide(source.info.full_shape, self._canvas_shape)[::-1]
        parts = shapely.make_valid(shapely.transform(parts, lambda points: points * scale))
        return zip(parts, self._class_indices.tolist(), strict=True)

    def _compute_stroke_radius(self, source: ImageSource) -> float:
        with add_image_name_to_errors(source):
            check_aspect_ratio(source.info, self._canvas_shape, self._file_name)
        return max(
            STROKE_RADIUS,
            MIN_STROKE_RADIUS * np.divide(self._canvas_shape, source.shape[:2]).max(),
        )


def _compute_segment_bounds(stroke: Geometry) -> np.ndarray:
    """Return the Nx4 bounds of a point, or of each `MAX_SEGMENT_LENGTH` of a line."""
    import shapely

    if stroke.length <= MAX_SEGMENT_LENGTH:
        return shapely.bounds([stroke])
    points = shapely.get_coordinates(shapely.segmentize(stroke, MAX_SEGMENT_LENGTH / 2))
    arc_lengths = np.append(0, np.hypot(*np.diff(points, axis=0).T).cumsum())
    starts = np.unique(arc_lengths[:-1] // MAX_SEGMENT_LENGTH, return_index=True)[1]
    minima, maxima = np.minimum(points[:-1], points[1:]), np.maximum(points[:-1], points[1:])
    return np.hstack([np.minimum.reduceat(minima, starts), np.maximum.reduceat(maxima, starts)])


def _assign_layers(parts: np.ndarray) -> np.ndarray:
    """Return the index of each part or, if later parts would hide it, that of the last of them."""
    import shapely

    valid_parts, layers = repair_geometries(parts), np.arange(len(parts))
    tree = shapely.STRtree(valid_parts)
    for start in range(0, len(parts), COVER_QUERY_CHUNK_SIZE):
        covering, covered = tree.query(
            valid_parts[start : start + COVER_QUERY_CHUNK_SIZE], "covers"
        )
        np.maximum.at(layers, covered, covering + start)
    return layers


class PlacedShapes(NamedTuple):
    """The N single-part geometries of a collection that lie on one image."""

    parts: np.ndarray  # In canvas pixels.
    canvas_shape: tuple[int, int]
    part_ids: np.ndarray  # For each part, its index in `file_parts`.
    areas: np.ndarray  # N + 1 areas in pixels: that of the rest of the canvas, then one per part.
    pixel_size: float | None
    file_parts: np.ndarray  # All parts, in the coordinates of the file.
    file_shape_ids: np.ndarray  # For each of those, the index of its shape.

    @property
    def shape_ids(self) -> np.ndarray:
        return self.file_shape_ids[self.part_ids]

    def list_labels(self, collection: ShapeCollection) -> list[Label]:
        """Return the label of each of ``areas``."""
        labels = [collection.shapes[index].label for index in self.shape_ids.tolist()]
        return [collection.default_label, *cast("list[Label]", labels)]


def prepare_shape_annotation(
    collection: ShapeCollection, image: ImageLike, accounting: Accounting
) -> PendingAnnotation | None:
    """Return the annotation of ``image``, or None if no shape overlaps it."""
    if not (placed := place_shapes(collection, image, accounting)):
        return None
    return PendingAnnotation(
        collection.file_name,
        placed.list_labels(collection),
        placed.areas,
        placed.pixel_size,
        partial(
            ShapeAnnotation,
            collection.file_name,
            placed.canvas_shape,
            placed.parts,
            placed.shape_ids,
            is_ordered=collection.is_ordered,
            source_id=id(collection.shapes),
        ),
        placed.shape_ids,
    )


def place_shapes(
    collection: ShapeCollection, image: ImageLike, accounting: Accounting
) -> PlacedShapes | None:
    """Convert the shapes that have a label to pixels. Return None if none overlaps ``image``."""
    import shapely

    # Opening every image would be slow, so trust a size that the annotation file states.
    info = None if collection.canvas_shape else open_source(image, -1).info
    stated_shape = collection.canvas_shape or (info and info.full_shape)
    assert stated_shape
    geometries = (
        collection.build_geometries(stated_shape)
        if collection.build_geometries
        else [shape.geometry for shape in collection.shapes]
    )
    indices = [
        index
        for index, shape in enumerate(collection.shapes)
        if isinstance(shape.label, Label)
        and (collection.planes is None or shape.plane in collection.planes)
    ]
    shape_ids = np.array(indices, np.intp)
    parts, shape_ids = _split_into_parts(np.array(geometries, object)[shape_ids], shape_ids)
    for pixel_parts, canvas_shape, assumption in list_coordinate_candidates(
        parts, collection, image, info
    ):
        canvas = shapely.box(0, 0, *canvas_shape[::-1])
        is_near = shapely.intersects(canvas, shapely.envelope(pixel_parts))
        pixel_parts, ids, areas = _clip_to_canvas(
            pixel_parts[is_near], np.flatnonzero(is_near), canvas
        )
        if len(pixel_parts) or (collection.default_label != Label() and not len(parts)):
            if assumption:
                accounting.add_note(f"{Path(collection.file_name).name} {assumption}.")
            areas = np.append(max(canvas.area - areas.sum(), 0), areas)
            pixel_size = info.pixel_size if info else None
            return PlacedShapes(pixel_parts, canvas_shape, ids, areas, pixel_size, parts, shape_ids)
    return None


def _split_into_parts(geometries: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-empty single-part geometries, each with the ID of its parent."""
    import shapely

    while (shapely.get_type_id(geometries) >= shapely.GeometryType.MULTIPOINT).any():
        geometries, parent_indices = shapely.get_parts(geometries, return_index=True)
        ids = ids[parent_indices]
    is_present = ~shapely.is_empty(geometries) & ~shapely.is_missing(geometries)
    return geometries[is_present], ids[is_present]


def _clip_to_canvas(
    parts: np.ndarray, ids: np.ndarray, canvas: Geometry
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the parts that overlap ``canvas``, their IDs, and their areas on it in pixels."""
    import shapely

    # Work on a line grows with its length, and GDAL rasterizes with 32-bit coordinates.
    margin = MAX_OVERHANG * max(canvas.bounds)
    exceeds = np.abs(shapely.bounds(parts)).max(axis=1, initial=0) > margin
    if exceeds.any():
        parts[exceeds] = shapely.intersection(
            repair_geometries(parts[exceeds]), canvas.buffer(margin, join_style="mitre")
        )
        parts, ids = _split_into_parts(parts, ids)
    parts, ids = _split_into_parts(_widen_thin_polygons(parts), ids)
    areas = shapely.area(parts)
    is_stroke = shapely.get_dimensions(parts) < 2
    areas[is_stroke] = STROKE_RADIUS * (
        2 * shapely.length(parts[is_stroke]) + np.pi * STROKE_RADIUS
    )
    crosses = ~shapely.covers(canvas, shapely.envelope(parts)) & ~is_stroke
    areas[crosses] = shapely.area(shapely.intersection(repair_geometries(parts[crosses]), canvas))
    return parts[areas > 0], ids[areas > 0], areas[areas > 0]


def _widen_thin_polygons(parts: np.ndarray) -> np.ndarray:
    """Widen to a pixel each polygon that contains no pixel centre."""
    import shapely

    is_thin = 2 * shapely.area(parts) <= 1.5 * shapely.length(parts)  # Mean width of up to 1.5.
    indices = np.flatnonzero(is_thin & (shapely.get_dimensions(parts) == 2))
    middles = shapely.bounds(parts[indices]).reshape(-1, 2, 2).mean(axis=1)
    for index in indices[~shapely.contains_xy(parts[indices], np.floor(middles) + 0.5)]:
        (polygon,) = repair_geometries(parts[index])
        left, top, right, bottom = polygon.bounds
        # A pixel centre in a thin polygon is in a pixel that is near its outline.
        step = max(0.5, polygon.length / MAX_OUTLINE_SAMPLES)
        centres = np.floor(shapely.get_coordinates(shapely.segmentize(polygon, step))) + 0.5
        offsets = np.array([(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)])[:, None]
        if polygon.area and shapely.contains_xy(polygon, (centres + offsets).reshape(-1, 2)).any():
            continue
        x, y = np.floor(shapely.get_coordinates(polygon.point_on_surface())[0])
        parts[index] = shapely.box(x, y, x + 1, y + 1)
        if max(right - left, bottom - top) > 2:  # A sliver, not a speck.
            parts[index] = parts[index].union(polygon.buffer(0.5, quad_segs=2))
    return parts
