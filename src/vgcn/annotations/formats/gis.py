"""Read the shapes and classes of a GeoJSON file, shapefile or GeoPackage."""

from pathlib import Path

from vgcn.annotations.formats.fields import PREDICTION, is_prediction, read_field_labels
from vgcn.annotations.shape_collection import Shape, ShapeCollection, ShapeOptions, collect_shapes
from vgcn.io.vectors import read_shapes


def read_gis(path: Path, options: ShapeOptions) -> ShapeCollection:
    geometries, crs, fields = read_shapes(path)
    count = len(geometries)
    labels, field = read_field_labels(path, fields, count, options) if count else ([], None)
    shapes = list(map(Shape, geometries, labels, strict=True))
    if options.class_field is None and "confidence" in fields:
        for index, shape in enumerate(shapes):
            if is_prediction({name: cells[index] for name, cells in fields.items()}, shape.label):
                shapes[index] = shape._replace(label=PREDICTION)
    return ShapeCollection(
        str(path),
        collect_shapes(shapes),
        crs=crs,
        in_pixels=False,
        inferred_field=field,
        may_merge_objects=True,
    )
