"""The named annotation formats. A format is recognized by its signature, never by trial."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vgcn.annotations.class_tables import ClassTable
from vgcn.annotations.formats.aperio import read_aperio
from vgcn.annotations.formats.asap import read_asap
from vgcn.annotations.formats.cityscapes import get_cityscapes_classes
from vgcn.annotations.formats.coco import read_coco
from vgcn.annotations.formats.cvat import read_cvat
from vgcn.annotations.formats.gis import read_gis
from vgcn.annotations.formats.imagej import read_imagej
from vgcn.annotations.formats.labelme import read_labelme, read_labelme_export_classes
from vgcn.annotations.formats.nnunet import read_nnunet_classes
from vgcn.annotations.formats.qupath import read_qupath
from vgcn.annotations.formats.run_lengths import read_run_lengths
from vgcn.annotations.formats.via import read_via
from vgcn.annotations.formats.voc import read_voc_boxes, read_voc_classes, read_voc_splits
from vgcn.annotations.formats.yolo import read_yolo
from vgcn.annotations.shape_collection import ShapeCollection, ShapeOptions
from vgcn.annotations.text_files import check_file_size, read_json, translate_parse_errors

_SIGNATURE_BYTES = 2**16  # Read from each end of a file.


class ShapeFormat(NamedTuple):
    """A format of files that hold shapes.

    Attributes:
        name: The name in summaries.
        suffixes: The file name suffixes, in lowercase.
        signature: A regular expression that occurs near the start or the end of each file.
        read: Takes the path and the options. If ``lists_images``, it returns a collection for
            each image name.
        lists_images: Whether one file names its images, instead of being named after one.
        has_fields: Whether the class is one of several attributes, which the user can choose.
        is_detection_format: Whether classification datasets also ship such files, for boxes.
    """

    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    read: Callable[[Path, ShapeOptions], ShapeCollection | dict[str, ShapeCollection]]
    lists_images: bool = False
    has_fields: bool = False
    is_detection_format: bool = False


class MaskFormat(NamedTuple):
    """A format that fixes the paths of images and masks.

    Attributes:
        name: The name in summaries.
        image_pattern: A regular expression for an image's absolute path. It captures the dataset's
            directory as ``root``, the image's name as ``key``, and optionally ``split``.
        mask_pattern: The same for a mask, which labels the image with equal captures.
        read_classes: Returns the classes of the masks below a root.
        read_splits: Returns the split for each key below a root.
    """

    name: str
    image_pattern: str
    mask_pattern: str
    read_classes: Callable[[Path], ClassTable | None] = lambda root: None
    read_splits: Callable[[Path], dict[str, int]] = lambda root: {}


_JSON = (".json",)
_GEOJSON = (".geojson", ".json")
_XML = (".xml",)
YOLO = ShapeFormat(
    "YOLO",
    (".txt",),
    rb"\A(\xef\xbb\xbf)?\s*(\Z|\d+(\.0*)?([ \t]+[-+.\deE]+){4})",
    read_yolo,
    is_detection_format=True,
)
RUN_LENGTH_TABLE = ShapeFormat(
    "run-length table",
    (".csv", ".tsv"),
    rb"(?im)(^|[,;\t\xbf])[\" ]*(encoded[ _]?pixels|rle([ _]?mask)?|mask[ _]?rle)"
    rb"[\" ]*([,;\t\r]|$)",
    read_run_lengths,
    lists_images=True,
    has_fields=True,
)
SHAPE_FORMATS = (  # The first that matches is used.
    ShapeFormat(
        "QuPath",
        _GEOJSON,
        rb'"(objectType|object_type)"\s*:\s*"(annotation|detection|cell|tile)"|"isLocked"\s*:'
        rb'|"Path\w{1,12}Object"|"classification"\s*:\s*\{\s*"(names?|color|colorRGB|parentClass)"',
        read_qupath,
        has_fields=True,
    ),
    ShapeFormat(
        "GeoJSON", _JSON, rb'"type"\s*:\s*"Feature(Collection)?"', read_gis, has_fields=True
    ),
    ShapeFormat("GeoJSON", (".geojson",), b"", read_gis, has_fields=True),
    ShapeFormat("shapefile", (".shp",), b"", read_gis, has_fields=True),
    ShapeFormat("GeoPackage", (".gpkg",), b"", read_gis, has_fields=True),
    ShapeFormat("LabelMe", _JSON, rb'"shapes"\s*:\s*\[', read_labelme),
    ShapeFormat(
        "COCO",
        _JSON,
        rb'"category_id"\s*:|"categories"\s*:\s*\[\s*\{',
        read_coco,
        lists_images=True,
    ),
    ShapeFormat(
        "VIA",
        _JSON,
        rb'"(shape_attributes|file_attributes|_via_img_metadata)"\s*:',
        read_via,
        lists_images=True,
        has_fields=True,
    ),
    ShapeFormat("CVAT", _XML, rb"<annotations[\s>]", read_cvat, lists_images=True),
    ShapeFormat("ASAP", _XML, rb"<ASAP_Annotations[\s>]", read_asap),
    ShapeFormat("Aperio", _XML, rb"<Annotations[\s>]", read_aperio),
    ShapeFormat("Pascal VOC", _XML, rb"<annotation[\s>]", read_voc_boxes, is_detection_format=True),
    ShapeFormat("ImageJ", (".roi", ".zip"), rb"\AIout|\.roi", read_imagej),
    YOLO,
    RUN_LENGTH_TABLE,
)
SHAPE_SUFFIXES = tuple({suffix: 0 for item in SHAPE_FORMATS for suffix in item.suffixes})

_QUPATH_TILE = r"(?P<root>.*)/(?P<key>[^/]* \[(?:d=[\d.]+,)?x=\d+,y=\d+,w=\d+,h=\d+[^/]*\])"
# The masks of these cities are the benchmark's test split, whose labels are withheld.
_CITYSCAPES_FRAME = r"(?!berlin|bielefeld|bonn|leverkusen|mainz|munich)(?P<key>[^/]+)"
MASK_FORMATS = (
    MaskFormat(
        "Pascal VOC",
        r"(?P<root>.*)/JPEGImages/(?P<key>.+)\.\w+",
        r"(?P<root>.*)/SegmentationClass/(?P<key>.+)\.png",
        read_voc_classes,
        read_voc_splits,
    ),
    MaskFormat(
        "nnU-Net",
        r"(?P<root>.*)/images(?P<split>Tr|Ts)/(?P<key>[^/]+)_\d{4}\.\w+",
        r"(?P<root>.*)/labels(?P<split>Tr|Ts)/(?P<key>[^/]+)\.\w+",
        read_nnunet_classes,
    ),
    MaskFormat(
        "Cityscapes",
        r"(?P<root>).*/(?P<key>[^/]+)_leftImg8bit\.\w+",
        rf"(?P<root>).*/{_CITYSCAPES_FRAME}_gtFine_labelIds\.png",
        get_cityscapes_classes,
    ),
    MaskFormat(
        "LabelMe export",
        r"(?P<root>.*)/(?P<key>)img\.png",
        r"(?P<root>.*)/(?P<key>)label\.png",
        read_labelme_export_classes,
    ),
    MaskFormat(
        "QuPath tiles",
        rf"{_QUPATH_TILE}\.(?:jpg|jpeg|tif|ome\.tif)",
        rf"{_QUPATH_TILE}(?:-labelled)?\.png",
    ),
)


def detect_format(path: Path) -> ShapeFormat | None:
    """Return the format of a file of shapes, or None, without parsing it."""
    candidates = [item for item in SHAPE_FORMATS if path.suffix.lower() in item.suffixes]
    if not candidates or not path.is_file():
        return None
    with path.open("rb") as file:
        text = file.read(_SIGNATURE_BYTES)
        file.seek(max(path.stat().st_size - _SIGNATURE_BYTES, len(text)))
        text += file.read()
    return next((item for item in candidates if re.search(item.signature, text)), None)


def read_shape_file(
    path: Path, options: ShapeOptions
) -> tuple[ShapeFormat, ShapeCollection | dict[str, ShapeCollection]]:
    """Return the format of ``path`` and its shapes, by image name if the file lists its images."""
    with translate_parse_errors(path, "shapes"):
        if path.suffix.lower() not in (".shp", ".gpkg"):  # GDAL reads these in parts.
            check_file_size(path.stat().st_size)
        if shape_format := detect_format(path):
            return shape_format, shape_format.read(path, options)
        if path.suffix.lower() == ".json":
            read_json(path)  # Report a syntax error or a wrong encoding as such.
        names = {item.name: 0 for item in SHAPE_FORMATS if path.suffix.lower() in item.suffixes}
        raise ValueError(f"it has no UTF-8 signature of {' or '.join(names)}")
