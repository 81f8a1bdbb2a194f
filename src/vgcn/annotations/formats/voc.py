"""Pascal VOC: the class masks and split lists of a dataset, and the boxes of its XML files."""

import re
from pathlib import Path
from xml.etree import ElementTree

from vgcn.annotations.class_tables import ClassTable, find_class_table
from vgcn.annotations.labels import Label
from vgcn.annotations.shape_collection import (
    BACKGROUND_LABEL,
    Shape,
    ShapeCollection,
    ShapeOptions,
    collect_shapes,
    make_box,
    parse_canvas_shape,
)
from vgcn.annotations.text_files import read_text, translate_parse_errors
from vgcn.datasets.samples import TEST, TRAIN, VAL

_CHALLENGE_CLASSES = """background aeroplane bicycle bird boat bottle bus car cat chair cow
    diningtable dog horse motorbike person pottedplant sheep sofa train tvmonitor"""


def read_voc_classes(root: Path) -> ClassTable | None:
    """Return the table in ``root``, or the challenge's classes if it is named like VOC2012."""
    table = find_class_table([root / "mask.png"])
    if table is None and re.fullmatch(r"VOC20\d\d", root.name):
        return ClassTable("Pascal VOC", tuple(map(Label, _CHALLENGE_CLASSES.split())))
    return table


def read_voc_splits(root: Path) -> dict[str, int]:
    """Return the split of each image that ``ImageSets/Segmentation`` lists, by its stem."""
    splits: dict[str, int] = {}
    for name, split in (("train", TRAIN), ("val", VAL), ("test", TEST)):
        if (file := root / f"ImageSets/Segmentation/{name}.txt").is_file():
            with translate_parse_errors(file, "image names"):
                splits |= dict.fromkeys(map(str.strip, read_text(file).splitlines()), split)
    return splits


def read_voc_boxes(path: Path, options: ShapeOptions) -> ShapeCollection:
    root = ElementTree.parse(path).getroot()
    shapes = []
    for element in root.iterfind("object"):
        left, top, right, bottom = (
            float(element.findtext(f"bndbox/{name}", ""))
            for name in ("xmin", "ymin", "xmax", "ymax")
        )
        # Pixels are numbered from 1, and a box includes its last row and column.
        box = make_box([left - 1, top - 1, right, bottom])
        is_difficult = element.findtext("difficult", "").strip() == "1"  # These are not scored.
        label = Label.from_name("ignore" if is_difficult else element.findtext("name"))
        shapes.append(Shape(box, label, is_box=True))
    canvas_shape = parse_canvas_shape(root.findtext("size/height"), root.findtext("size/width"))
    return ShapeCollection(str(path), collect_shapes(shapes), BACKGROUND_LABEL, canvas_shape)
