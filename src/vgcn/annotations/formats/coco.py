"""Read COCO JSON: one file of objects for many images."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from vgcn.annotations.labels import Label
from vgcn.annotations.shape_collection import (
    BACKGROUND_LABEL,
    Geometry,
    Shape,
    ShapeCollection,
    ShapeOptions,
    collect_shapes,
    make_box,
    make_polygon,
    parse_canvas_shape,
    trace_runs,
)
from vgcn.annotations.text_files import JSONObject, read_json
from vgcn.io.masks import ASPECT_RATIO_TOLERANCE

MAX_RUN_LENGTH_BITS = 60
_CROWD = "that mark a crowd of objects"


def read_coco(path: Path, options: ShapeOptions) -> dict[str, ShapeCollection]:
    """Return the shapes of each image, keyed by its path as written in the file."""
    document = read_json(path)
    labels = {str(entry["id"]): Label.from_name(entry["name"]) for entry in document["categories"]}
    records = defaultdict(list)
    for record in document["annotations"]:
        if "segments_info" in record:
            raise ValueError("it is panoptic, so its objects are in PNG files; pass class masks")
        if str(record["category_id"]) not in labels:
            raise ValueError(f"an object has the category {record['category_id']}, which it lacks")
        records[str(record["image_id"])].append(record)
    collections = {}
    for image in document["images"]:
        canvas_shape = parse_canvas_shape(image.get("height"), image.get("width"))
        shapes = collect_shapes(
            Shape(
                _parse_geometry(record, canvas_shape),
                _CROWD
                if options.has_instances and record.get("iscrowd") in (1, "1")
                else labels[str(record["category_id"])],
                is_box=not any(record.get("segmentation") or ()),
            )
            for record in records.pop(str(image["id"]), ())
        )
        if (name := image["file_name"].replace("\\", "/")) in collections:
            raise ValueError(f"it lists the image {name} twice")
        collections[name] = ShapeCollection(str(path), shapes, BACKGROUND_LABEL, canvas_shape)
    if unlisted_count := sum(map(len, records.values())):
        name, first = next(iter(collections.items()))
        unlisted = [Shape(None, "of an image that the file does not list")] * unlisted_count
        collections[name] = first._replace(shapes=first.shapes + unlisted)
    return collections


def _parse_geometry(record: JSONObject, canvas_shape: tuple[int, int] | None) -> Geometry | None:
    import shapely

    segmentation = record.get("segmentation")
    if isinstance(segmentation, dict):
        return _trace_run_lengths(segmentation, canvas_shape)
    if segmentation and any(segmentation):
        rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return shapely.GeometryCollection([make_polygon(points) for points in rings])
    if not record.get("bbox"):
        return None
    x, y, width, height = map(float, record["bbox"])
    return make_box([x, y, x + width, y + height])


def _trace_run_lengths(mask: JSONObject, canvas_shape: tuple[int, int] | None) -> Geometry:
    """Trace a mask, and scale it to ``canvas_shape`` if it has the same aspect ratio."""
    import shapely

    if (size := parse_canvas_shape(*mask["size"])) is None:
        raise ValueError(f"a run-length mask has the size {mask['size']}")
    scale = np.divide(canvas_shape or size, size)[::-1]
    if abs(scale[0] / scale[1] - 1) > ASPECT_RATIO_TOLERANCE:
        raise ValueError(f"a run-length mask has the size {size}, but its image has {canvas_shape}")
    counts = mask["counts"]
    counts = _decode_run_lengths(counts) if isinstance(counts, str) else counts
    return shapely.transform(trace_runs(counts, size, is_row_major=False), lambda xy: xy * scale)


def _decode_run_lengths(text: str) -> list[int]:
    """Decode COCO's compressed run lengths.

    Each character is 48 plus five bits of a signed integer, least significant first, plus 32 if
    another character follows. From the fourth on, an integer is relative to the count two before.
    """
    counts: list[int] = []
    number = shift = 0
    for character in text:
        continues, digit = divmod(ord(character) - 48, 32)
        number, shift = number + (digit << shift), shift + 5
        if shift > MAX_RUN_LENGTH_BITS:
            raise ValueError(f"a run length has over {MAX_RUN_LENGTH_BITS} bits")
        if not continues:
            number -= (digit >= 16) << shift
            counts.append(number + (counts[-2] if len(counts) > 2 else 0))
            number = shift = 0
    return counts
