"""One small file in each format of shapes. All draw `EXPECTED_BOXES` on a 32x24 image `a.png`."""

import io
import json
import zipfile

import numpy as np
from roifile import ROI_TYPE, ImagejRoi

EXPECTED_BOXES = ("cat", 2, 4, 10, 12), ("dog", 16, 6, 28, 18)
CAT_RING = [[2, 4], [10, 4], [10, 12], [2, 12]]
DOG_RING = [[16, 6], [28, 6], [28, 18], [16, 18]]


def make_feature(ring, properties, **geometry_members):
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]]], **geometry_members}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def make_roi_set(*rois):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for index, roi in enumerate(rois):
            archive.writestr(zipfile.ZipInfo(f"{index:04}-0001.roi"), roi.tobytes())
    return buffer.getvalue()


def make_rectangle_roi(left, top, right, bottom, **attributes):
    return ImagejRoi(
        roitype=ROI_TYPE.RECT, left=left, top=top, right=right, bottom=bottom, **attributes
    )


def format_vertices(tag, ring):
    return "".join(f'<{tag} Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(ring))


_DOG_RUNS = [16 * 24 + 6, *[12, 12] * 11, 12, 6 + 4 * 24]
_DOCUMENTS = {
    "GeoJSON": (
        "a.geojson",
        {
            "type": "FeatureCollection",
            "features": [
                make_feature(CAT_RING, {"class": "cat"}),
                make_feature(DOG_RING, {"class": "dog"}),
            ],
        },
    ),
    "QuPath": (
        "a.geojson",
        [
            make_feature(
                ring,
                {"objectType": "annotation", "classification": {"name": name, "color": [9, 8, 7]}},
                plane={"c": -1, "z": 0, "t": 0},
            )
            for name, ring in (("cat", CAT_RING), ("dog", DOG_RING))
        ],
    ),
    "LabelMe": (
        "a.json",
        {
            "shapes": [
                {"label": "cat", "points": CAT_RING, "shape_type": "polygon"},
                {"label": "dog", "points": DOG_RING[::2], "shape_type": "rectangle"},
            ],
            "imageHeight": 24,
            "imageWidth": 32,
        },
    ),
    "COCO": (
        "objects.json",
        {
            "images": [{"id": 1, "file_name": "a.png", "height": 24, "width": 32}],
            "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
            "annotations": [
                {"image_id": 1, "category_id": 1, "segmentation": [np.ravel(CAT_RING).tolist()]},
                {
                    "image_id": 1,
                    "category_id": 2,
                    "segmentation": {"size": [24, 32], "counts": _DOG_RUNS},
                },
            ],
        },
    ),
    "VIA": (
        "via.json",
        {
            "_via_img_metadata": {
                "a.png123": {
                    "filename": "a.png",
                    "regions": [
                        {
                            "shape_attributes": {
                                "name": "polygon",
                                "all_points_x": [2, 10, 10, 2],
                                "all_points_y": [4, 4, 12, 12],
                            },
                            "region_attributes": {"animal": {"cat": True}},
                        },
                        {
                            "shape_attributes": {
                                "name": "rect",
                                "x": 16,
                                "y": 6,
                                "width": 12,
                                "height": 12,
                            },
                            "region_attributes": {"animal": "dog"},
                        },
                    ],
                }
            }
        },
    ),
    "CVAT": (
        "annotations.xml",
        '<annotations><image name="a.png" width="32" height="24">'
        '<box label="cat" xtl="2" ytl="4" xbr="10" ybr="12" rotation="90" z_order="1"/>'
        '<mask label="dog" rle="0, 144" left="16" top="6" width="12" height="12"/>'
        "</image></annotations>",
    ),
    "ASAP": (
        "a.xml",
        "<ASAP_Annotations><Annotations>"
        + "".join(
            f'<Annotation Type="Polygon" PartOfGroup="{name}"><Coordinates>'
            f"{format_vertices('Coordinate', ring)}</Coordinates></Annotation>"
            for name, ring in (("cat", CAT_RING), ("dog", DOG_RING))
        )
        + "</Annotations></ASAP_Annotations>",
    ),
    "Aperio": (
        "a.xml",
        "<Annotations>"
        + "".join(
            f'<Annotation Id="1" Name="{name}" LineColor="255"><Regions><Region Type="0">'
            f"<Vertices>{format_vertices('Vertex', ring)}</Vertices>"
            "</Region></Regions></Annotation>"
            for name, ring in (("cat", CAT_RING), ("dog", DOG_RING))
        )
        + "</Annotations>",
    ),
    "Pascal VOC": (
        "a.xml",
        "<annotation><size><width>32</width><height>24</height></size>"
        + "".join(
            f"<object><name>{name}</name><bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>"
            f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
            for name, left, top, right, bottom in EXPECTED_BOXES
        )
        + "</annotation>",
    ),
    "ImageJ": (
        "RoiSet.zip",
        make_roi_set(
            ImagejRoi.frompoints(CAT_RING, name="cat-1"),
            make_rectangle_roi(16, 6, 28, 18, name="dog"),
        ),
    ),
    "YOLO": (
        "a.txt",
        f"0 {' '.join(map(str, np.divide(CAT_RING, [32, 24]).ravel()))}\n1 0.6875 0.5 0.375 0.5\n",
    ),
    "run-length table": (
        "train.csv",
        "id,class,rle\n"
        + "".join(
            f"a,{name},"
            + " ".join(f"{x * 24 + top + 1} {bottom - top}" for x in range(left, right))
            + "\n"
            for name, left, top, right, bottom in EXPECTED_BOXES
        ),
    ),
}


def _encode_document(document):
    if isinstance(document, bytes):
        return document
    return (document if isinstance(document, str) else json.dumps(document)).encode()


SAMPLES = {
    name: (file_name, _encode_document(item)) for name, (file_name, item) in _DOCUMENTS.items()
}
