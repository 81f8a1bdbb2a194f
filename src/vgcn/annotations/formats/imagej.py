"""Read an ImageJ ROI, or the ZIP file of ROIs that the ROI Manager saves, with roifile."""

import re
import zipfile
from functools import reduce
from pathlib import Path

import numpy as np

from vgcn.annotations.labels import OBJECT, Label
from vgcn.annotations.shape_collection import (
    BACKGROUND_LABEL,
    NOT_A_REGION,
    Shape,
    ShapeCollection,
    ShapeOptions,
    check_coordinates,
    collect_shapes,
    make_ellipse,
    make_line,
    make_points,
    make_polygon,
    repair_geometries,
)
from vgcn.annotations.text_files import check_file_size

MAX_UNCOMPRESSED_BYTES = 2**28
# The ROI Manager names a ROI by its position, as in 0120-0345, and appends -1 to a repeated name.
_NUMBERING_PATTERN = re.compile(r"^[-\d]+$|(?:[-_ ]\d+){1,3}$")


def read_imagej(path: Path, options: ShapeOptions) -> ShapeCollection:
    """Return the ROIs. If none has a name or a group, they are objects on a background."""
    if path.suffix.lower() == ".roi":
        shapes = [_parse_roi(path.read_bytes(), "")]
    else:
        with zipfile.ZipFile(path) as archive:
            entries = [
                entry
                for entry in archive.infolist()
                if entry.filename.endswith(".roi") and not Path(entry.filename).name.startswith(".")
            ]
            check_file_size(sum(entry.file_size for entry in entries), MAX_UNCOMPRESSED_BYTES)
            shapes = []
            for entry in entries:
                with archive.open(entry) as stream:
                    data = stream.read(entry.file_size)
                shapes.append(_parse_roi(data, Path(entry.filename).stem))
    default_label = Label()
    names = {shape.label.name for shape in shapes if isinstance(shape.label, Label)}
    if options.has_instances and {str(name).casefold() for name in names} == {"roi"}:
        # As in roi_1 and roi_2. These are objects, since there is nothing else.
        shapes = [s._replace(label=Label()) if isinstance(s.label, Label) else s for s in shapes]
    elif not any(names) and not options.has_instances:
        default_label = BACKGROUND_LABEL
        shapes = [
            shape._replace(label=Label(OBJECT)) if shape.label == Label() else shape
            for shape in shapes
        ]
    return ShapeCollection(
        str(path), collect_shapes(shapes), default_label, planes=None, may_merge_objects=True
    )


def _parse_roi(data: bytes, entry_name: str) -> Shape:
    import shapely
    from roifile import ROI_SUBTYPE, ROI_TYPE, ImagejRoi

    roi = ImagejRoi.frombytes(data)
    if roi.roitype == ROI_TYPE.ANGLE or roi.subtype in (
        ROI_SUBTYPE.TEXT,
        ROI_SUBTYPE.ARROW,
        ROI_SUBTYPE.IMAGE,
    ):
        return Shape(None, NOT_A_REGION)
    rings = [check_coordinates(ring) for ring in roi.coordinates(multi=True)]
    if roi.composite:  # The rings of a composite ROI combine by the even-odd rule.
        polygons = repair_geometries([make_polygon(ring) for ring in rings if len(ring) > 2])
        geometry = reduce(shapely.symmetric_difference, polygons, shapely.Polygon())
    elif roi.roitype == ROI_TYPE.OVAL:
        corners = np.array([rings[0].min(axis=0), rings[0].max(axis=0)])
        geometry = make_ellipse(corners.mean(axis=0), np.ptp(corners, axis=0) / 2)
    elif roi.roitype == ROI_TYPE.POINT:  # Points and lines refer to pixel centres.
        geometry = make_points(rings[0] + 0.5)
    elif roi.roitype in (ROI_TYPE.LINE, ROI_TYPE.FREELINE, ROI_TYPE.POLYLINE):
        geometry = make_line(rings[0] + 0.5)
    else:
        geometry = make_polygon(rings[0])
    name = _NUMBERING_PATTERN.sub("", roi.name or entry_name)
    label = Label.from_name(f"group {roi.group}" if roi.group else name)
    # Positions are numbered from 1, and 0 means none.
    plane = max(roi.t_position - 1, 0), max((roi.z_position or roi.position) - 1, 0)
    return Shape(geometry, label, plane)
