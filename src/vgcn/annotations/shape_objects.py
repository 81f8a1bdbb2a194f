"""Instance labels from shapes: which shapes are objects, and where the background is known."""

from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np

from vgcn.annotations.accounting import Accounting
from vgcn.annotations.annotation import UNLABELLED, Annotation, LabelRaster
from vgcn.annotations.label_sources import LabelSource
from vgcn.annotations.labels import BACKGROUND, OBJECT, VOID, Label
from vgcn.annotations.legends import LabelRules, PendingAnnotation
from vgcn.annotations.object_parts import join_parts
from vgcn.annotations.shape_collection import WITHOUT_CLASS, Shape, ShapeCollection
from vgcn.annotations.shapes import PlacedShapes, ShapeAnnotation, place_shapes
from vgcn.io.images import ImageLike
from vgcn.io.source import ImageSource
from vgcn.settings.option_format import format_option

RING_WIDTH_FRACTION = 0.5  # Of the object's radius.
MIN_RING_WIDTH = 2  # In pixels.
POINT_RADIUS_FACTOR = 2  # A point or a line hides the background within this many typical radii.
WITHOUT_OUTLINE = "that are boxes, points or lines, which give no outline"
_BACKGROUND_LAYER, _UNKNOWN_LAYER, _OBJECT_LAYER = range(3)  # From the bottom up.


class ShapeObjects(ShapeAnnotation):
    """Shapes whose ``shape_ids`` identify objects. A ring has the ID of its object."""

    def rasterize_window(self, source: ImageSource, rows: range, columns: range) -> LabelRaster:
        labels, shape_ids, _ = super().rasterize_window(source, rows, columns)
        object_ids = np.where(labels > 0, np.asarray(shape_ids), np.int32(-1))
        return LabelRaster(labels, shape_ids, object_ids)


def make_rings(polygons: np.ndarray) -> np.ndarray:
    """Return ``polygons`` grown by the width of the background that an outline implies."""
    import shapely

    widths = np.maximum(RING_WIDTH_FRACTION * _compute_radii(polygons), MIN_RING_WIDTH)
    return shapely.buffer(polygons, widths, quad_segs=4)


def classify_object_shapes(sources: Sequence[LabelSource], rules: LabelRules) -> list[LabelSource]:
    """Label each shape as an object, as background or as skipped, and set each default label.

    Raises:
        ValueError: If objects are marked, but none by its outline.
    """
    import shapely

    collections = {id(item.shapes): item for item in sources if isinstance(item, ShapeCollection)}
    rename_label = cache(rules.rename_label)

    def is_background(label: Label | str) -> bool:
        return isinstance(label, Label) and rename_label(label).name == BACKGROUND

    @cache
    def is_object(label: Label | str) -> bool:
        return isinstance(label, Label) and not is_background(label) and not label.is_ignored()

    has_classes = any(
        is_object(shape.label) for item in collections.values() for shape in item.shapes
    )

    def classify_shape(shape: Shape) -> Shape:
        if shape.label == WITHOUT_CLASS and not has_classes and shape.geometry:
            shape = shape._replace(label=Label(OBJECT))
        is_stroke = shape.geometry is not None and shapely.get_dimensions(shape.geometry) < 2
        if is_object(shape.label) and (shape.is_box or is_stroke):
            return shape._replace(label=WITHOUT_OUTLINE)
        return shape

    changes = {}
    for key, item in collections.items():
        shapes = list(map(classify_shape, item.shapes))
        is_partial = any(is_background(shape.label) for shape in shapes)
        changes[key] = shapes, Label() if is_partial else Label(BACKGROUND, 0)
    labels = {
        shape.label: item.file_name
        for item in collections.values()
        for shape in changes[id(item.shapes)][0]
    }
    if WITHOUT_OUTLINE in labels and not any(map(is_object, labels)):
        raise ValueError(
            f"{labels[WITHOUT_OUTLINE]} has only boxes, points or lines, but instance labels need "
            f"each object's outline. Draw polygons, or pass {format_option('task', 'semantic')}."
        )

    def replace_shapes(item: ShapeCollection) -> ShapeCollection:
        shapes, default_label = changes[id(item.shapes)]
        return item._replace(shapes=shapes, default_label=default_label)

    return [replace_shapes(item) if isinstance(item, ShapeCollection) else item for item in sources]


def prepare_shape_objects(
    collection: ShapeCollection, image: ImageLike, accounting: Accounting
) -> PendingAnnotation | None:
    """Return the objects on ``image``, or None if no shape overlaps it.

    A skipped shape may mark an object, so its area is unlabelled instead of background.
    """
    shapes = [
        shape._replace(label=Label(VOID)) if isinstance(shape.label, str) else shape
        for shape in collection.shapes
    ]
    labelled = collection._replace(shapes=shapes)
    if not (placed := place_shapes(labelled, image, accounting)):
        return None
    object_ids = _identify_objects(collection, placed)[placed.part_ids]

    def build_annotation(class_indices: np.ndarray) -> Annotation:
        return _build_annotation(collection, placed, object_ids, class_indices)

    return PendingAnnotation(
        collection.file_name,
        placed.list_labels(labelled),
        placed.areas,
        placed.pixel_size,
        build_annotation,
        placed.shape_ids,
        np.append(-1, object_ids),
    )


def _identify_objects(collection: ShapeCollection, placed: PlacedShapes) -> np.ndarray:
    """Return an object ID for each of the file's parts, which is the same on every image."""
    import shapely

    first_indices: dict[Hashable, int] = {}
    keys = np.array(
        [
            index if shape.group is None else first_indices.setdefault(shape[1:4], index)
            for index, shape in enumerate(collection.shapes)
        ],
        np.int64,
    )[placed.file_shape_ids]
    if not collection.may_merge_objects or not len(keys):
        return keys
    # The only shape of a class is all its objects, merged.
    classes = [first_indices.setdefault(s.label, i) for i, s in enumerate(collection.shapes)]
    can_join = (np.bincount(classes)[classes] > 1)[keys]
    parts = placed.file_parts
    return join_parts(keys, shapely.bounds(parts), shapely.area(parts), can_join)


def _build_annotation(
    collection: ShapeCollection,
    placed: PlacedShapes,
    object_ids: np.ndarray,
    class_indices: np.ndarray,
) -> Annotation:
    import shapely

    parts, classes = placed.parts.copy(), class_indices[1:]
    is_object, is_stroke = classes > 0, shapely.get_dimensions(parts) < 2
    is_skipped = np.array([isinstance(shape.label, str) for shape in collection.shapes], bool)
    is_skipped = is_skipped[placed.shape_ids]
    if (is_outline := is_object & ~is_stroke).any():
        radius = POINT_RADIUS_FACTOR * np.median(_compute_radii(parts[is_outline]))
        parts[is_skipped & is_stroke] = shapely.buffer(parts[is_skipped & is_stroke], radius)
    layers = np.where(is_skipped, _UNKNOWN_LAYER, _OBJECT_LAYER)
    # A background shape around an object is a region of interest. Any other may be a hole.
    regions = np.flatnonzero((classes == 0) & ~is_stroke)
    tree = shapely.STRtree(parts[is_object])
    region_indices, covered = tree.query(parts[regions])
    is_larger = shapely.area(parts[regions[region_indices]]) > shapely.area(
        tree.geometries[covered]
    )
    layers[regions[region_indices[is_larger]]] = _BACKGROUND_LAYER
    ids = np.where(is_object, object_ids, -1)
    if class_indices[0] == UNLABELLED:
        parts = np.append(parts, make_rings(shapely.make_valid(parts[is_object])))
        ids = np.append(ids, ids[is_object])
        class_indices = np.append(class_indices, np.zeros(is_object.sum(), np.int16))
        layers = np.append(layers, np.full(is_object.sum(), _BACKGROUND_LAYER))
    return ShapeObjects(
        collection.file_name,
        placed.canvas_shape,
        parts,
        ids,
        class_indices,
        collection.is_ordered,
        id(collection.shapes),
        layers,
    )


def _compute_radii(polygons: np.ndarray) -> np.ndarray:
    """Return the radius of a disc, and about the width of an elongated polygon."""
    import shapely

    return 2 * shapely.area(polygons) / np.maximum(shapely.length(polygons), 1)
