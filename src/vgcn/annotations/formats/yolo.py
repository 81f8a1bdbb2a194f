"""Read YOLO labels: one text file per image, with coordinates as fractions of the image's size."""

from functools import lru_cache, partial
from pathlib import Path

import numpy as np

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
    make_polygon,
)
from vgcn.annotations.text_files import MAX_CLASS_TABLE_BYTES, read_text, translate_parse_errors

MAX_FRACTION = 1.5  # A larger coordinate is in pixels.
MAX_ROOT_DEPTH = 3  # From `labels/train` or `train/labels` up to the dataset's directory.
_NAME_FILE_PATTERNS = ("data.yaml", "dataset.yaml", "classes.txt", "obj.names", "*.yaml", "*.yml")


def read_yolo(path: Path, options: ShapeOptions) -> ShapeCollection:
    names = _find_class_names(path.absolute().parent)
    shapes = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (cells := line.split()):
            continue
        class_id, values = str(int(float(cells[0]))), check_coordinates(cells[1:])
        if len(values) < 4 or len(values) % 2 or np.abs(values).max() > MAX_FRACTION:
            raise ValueError(f"line {number} is not a class and pairs of fractions from 0 to 1")
        if names and class_id not in names:
            raise ValueError(f"line {number} has the class {class_id}, which has no name")
        if len(values) == 4:  # The centre and the size of a box.
            geometry = make_box([values[:2] - values[2:] / 2, values[:2] + values[2:] / 2])
        else:
            geometry = make_polygon(values)
        label = Label.from_name(names.get(class_id, class_id))
        shapes.append(Shape(geometry, label, is_box=len(values) == 4))
    scale = partial(_scale_geometries, [shape.geometry for shape in shapes])
    return ShapeCollection(
        str(path), collect_shapes(shapes), BACKGROUND_LABEL, build_geometries=scale
    )


def _scale_geometries(
    geometries: list[Geometry | None], image_shape: tuple[int, int]
) -> list[Geometry | None]:
    import shapely

    return list(shapely.transform(np.array(geometries, object), lambda xy: xy * image_shape[::-1]))


def _find_class_names(directory: Path) -> dict[str, str]:
    """Return the names by class number from the nearest file that lists them, or {}."""
    for ancestor in (directory, *directory.parents)[:MAX_ROOT_DEPTH]:
        for file in _list_name_files(ancestor, ancestor.stat().st_mtime_ns):
            if names := _read_class_names(file, file.stat().st_mtime_ns):
                return names
    return {}


@lru_cache(maxsize=16)
def _list_name_files(directory: Path, modification_time: int) -> list[Path]:
    return [file for pattern in _NAME_FILE_PATTERNS for file in sorted(directory.glob(pattern))]


@lru_cache(maxsize=16)
def _read_class_names(file: Path, modification_time: int) -> dict[str, str]:
    import yaml

    with translate_parse_errors(file, "classes", "List them as YOLO does, under the key names."):
        text = read_text(file, MAX_CLASS_TABLE_BYTES)
        if file.suffix in (".yaml", ".yml"):
            # This loader constructs only strings, lists and dicts, so a class "no" stays text.
            document = yaml.load(text, yaml.BaseLoader) if "names" in text else None
            names = document.get("names", ()) if isinstance(document, dict) else ()
        else:
            names = text.strip().splitlines()
        if isinstance(names, str):
            raise ValueError("names is not a list")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {str(class_id): name.strip() for class_id, name in pairs}
