"""Each named format is read by its own tool's rules."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from rasterio.features import rasterize
from roifile import ROI_TYPE, ImagejRoi

from tests.annotations.files import (
    get_skipped_counts,
    make_stripes,
    paint_names,
    rasterize_names,
    write_image,
    write_json,
    write_photo,
    write_text,
)
from tests.annotations.samples import (
    CAT_RING,
    DOG_RING,
    EXPECTED_BOXES,
    SAMPLES,
    format_vertices,
    make_feature,
    make_rectangle_roi,
    make_roi_set,
)
from vgcn.annotations.formats.registry import SHAPE_FORMATS
from vgcn.annotations.load import has_annotations, load_annotated_dataset
from vgcn.annotations.shape_collection import trace_runs
from vgcn.datasets.samples import TEST, TRAIN, VAL

FORMATS_WITHOUT_BACKGROUND = ("GeoJSON", "QuPath", "ASAP", "Aperio", "ImageJ")


@pytest.fixture
def image(tmp_path):
    return write_photo(tmp_path / "a.png")


def make_qupath_feature(ring, classification, object_type="annotation", **properties):
    properties |= {"objectType": object_type, "classification": classification}
    return make_feature(ring, properties)


def test_each_format_has_a_sample():
    assert {item.name for item in SHAPE_FORMATS} == {*SAMPLES, "shapefile", "GeoPackage"}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("background", [None, "other"])
def test_sample_is_rasterized_and_counted(tmp_path, image, name, background):
    file_name, content = SAMPLES[name]
    (tmp_path / file_name).write_bytes(content)
    write_text(tmp_path / "data.yaml", "names: [cat, dog]")
    dataset = load_annotated_dataset(image, tmp_path / file_name, background=background)
    default = background or ("" if name in FORMATS_WITHOUT_BACKGROUND else "background")
    assert_array_equal(rasterize_names(dataset), paint_names(default, *EXPECTED_BOXES))
    assert dataset.summary["formats"] == {name: 1}
    counts = [(row["name"], row["shapes"], row["pixels"]) for row in dataset.summary["classes"]]
    assert counts[-2:] == [("cat", 1, 64), ("dog", 1, 144)]
    assert not dataset.summary["skipped"]


@settings(max_examples=60)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)))
def test_traced_runs_rasterize_to_their_mask(mask):
    for order in "CF":
        ends = np.flatnonzero(np.diff(mask.ravel(order), prepend=False))
        counts = np.diff(ends, prepend=0, append=mask.size)
        outline = trace_runs(counts, mask.shape, is_row_major=order == "C")
        assert outline.area == mask.sum()
        if mask.any():
            assert_array_equal(rasterize([outline], mask.shape), mask)


def test_run_length_table_in_row_order_with_an_empty_image(tmp_path, image):
    write_photo(tmp_path / "b.png")
    runs = " ".join(f"{y * 32 + 3} 8" for y in range(4, 12))
    write_text(tmp_path / "train.csv", f"img,rle_mask\na.png,{runs}\nb.png,\n")
    write_text(tmp_path / "sample_submission.csv", "img,rle_mask\nc.png,1 1\n")
    assert has_annotations(tmp_path)
    dataset = load_annotated_dataset(tmp_path)
    assert_array_equal(
        rasterize_names(dataset), paint_names("background", ("object", 2, 4, 10, 12))
    )
    assert_array_equal(rasterize_names(dataset, 1), paint_names("background"))


def test_later_labelme_shape_is_on_top_unless_it_hides_another(tmp_path, image):
    boxes = ("cup", 2, 2, 12, 12), ("ring", 20, 4, 22, 6), ("hand", 8, 0, 30, 20)
    shapes = [{"label": name, "points": box, "shape_type": "rectangle"} for name, *box in boxes]
    dataset = load_annotated_dataset(image, write_json(tmp_path / "a.json", {"shapes": shapes}))
    expected = paint_names("background", boxes[0], boxes[2], boxes[1])
    assert_array_equal(rasterize_names(dataset), expected)


def test_listed_path_beats_equal_file_names(tmp_path):
    names = "x/a.png", "y/a.png", "z/a.png"
    images = "".join(
        f'<image name="{name}"><box label="{name[0]}" xtl="0" ytl="0" xbr="9" ybr="9"/></image>'
        for name in names
    )
    file = write_text(tmp_path / "annotations.xml", f"<annotations>{images}</annotations>")
    dataset = load_annotated_dataset(write_photo(tmp_path / "images/z/a.png"), file)
    assert dataset.legend.classes == ("background", "z")


def test_cvat_z_order_colours_and_tags(tmp_path, image):
    text = """<annotations><meta><task><labels>
        <label><name>top</name><color>#102030</color></label></labels></task></meta>
        <image name="x/a.png" width="32" height="24"><tag label="day"/>
        <polygon label="top" points="4,0;30,0;30,20;4,20" z_order="2"/>
        <box label="low" xtl="0" ytl="0" xbr="8" ybr="8" z_order="-1"/></image></annotations>"""
    dataset = load_annotated_dataset(image, write_text(tmp_path / "annotations.xml", text))
    expected = paint_names("background", ("low", 0, 0, 8, 8), ("top", 4, 0, 30, 20))
    assert_array_equal(rasterize_names(dataset), expected)
    assert dataset.legend.colours[2] == (16, 32, 48)
    assert get_skipped_counts(dataset) == {"shape of the type tag": 1}


def test_aperio_negative_region_is_a_hole(tmp_path, image):
    regions = (
        ('Type="0"', DOG_RING),
        ('Type="1" NegativeROA="1"', [[18, 8], [22, 12]]),
        ('Type="4"', CAT_RING[:2]),
    )
    body = "".join(
        f"<Region {attributes}><Vertices>{format_vertices('Vertex', ring)}</Vertices></Region>"
        for attributes, ring in regions
    )
    text = f'<Annotations><Annotation Id="3" LineColor="255"><Regions>{body}</Regions></Annotation>'
    write_text(tmp_path / "a.xml", f"{text}</Annotations>")
    dataset = load_annotated_dataset(image)
    expected = paint_names("", ("Layer 3", 16, 6, 28, 18), ("", 18, 8, 22, 12))
    assert_array_equal(rasterize_names(dataset), expected)
    assert dataset.legend.colours == ((255, 0, 0),)
    assert sorted(get_skipped_counts(dataset).values()) == [1, 1]


def test_unnamed_imagej_rois_are_objects(tmp_path, image):
    oval = ImagejRoi(roitype=ROI_TYPE.OVAL, left=14, top=4, right=28, bottom=18, position=7)
    (tmp_path / "a_rois.zip").write_bytes(make_roi_set(make_rectangle_roi(2, 4, 10, 12), oval))
    expected = paint_names("background", ("object", 2, 4, 10, 12))
    expected[np.hypot(*(np.mgrid[-11:13, -21:11] + 0.5)) < 7] = "object"
    assert_array_equal(rasterize_names(load_annotated_dataset(tmp_path)), expected)


def test_qupath_classes_and_skipped_objects(tmp_path, image):
    derived = {"name": "Positive", "colorRGB": -65536, "parentClass": {"name": "Tumor"}}
    measurements = {"confidence": 0.9, "p_Stroma": 0.9, "p_Fat": 0.1}
    features = [
        make_qupath_feature(CAT_RING, derived),
        make_qupath_feature(DOG_RING, {"name": "Stroma"}, measurements=measurements),
        make_qupath_feature(DOG_RING, {"name": "Fat"}, measurements=measurements),  # Corrected.
        make_qupath_feature(CAT_RING, {"name": "Cell"}, "cell"),
        make_qupath_feature([[0, 0], [32, 0], [32, 24]], {"name": "Region*"}),
        make_feature(CAT_RING, {"classification": {"name": "Deep"}}, plane={"z": 2}),
    ]
    dataset = load_annotated_dataset(image, write_json(tmp_path / "a.geojson", features))
    expected = paint_names("", ("Tumor: Positive", 2, 4, 10, 12), ("Fat", 16, 6, 28, 18))
    assert_array_equal(rasterize_names(dataset), expected)
    assert dataset.legend.colours[1] == (255, 0, 0)  # Although the other class has no colour.
    assert get_skipped_counts(dataset) == {
        "shape that are vgcn's own predictions": 1,
        "shape that are QuPath detections, not annotations": 1,
        "shape of QuPath's class Region*": 1,
        "shape on a z-plane or time point that is not read": 1,
    }


def test_qupath_planes_label_the_slices_of_a_stack(tmp_path):
    stack = np.arange(5, dtype=np.uint8)[:, None, None] * np.ones((24, 32), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    features = [
        make_feature(ring, {"classification": {"name": name}}, plane={"z": z})
        for name, ring, z in (("cat", CAT_RING, 1), ("dog", DOG_RING, 3))
    ]
    write_json(tmp_path / "a.geojson", features)
    dataset = load_annotated_dataset(tmp_path / "a.tif")
    assert [pixels.max() for pixels in dataset.images] == [1, 3]
    for index, box in enumerate(EXPECTED_BOXES):
        assert_array_equal(rasterize_names(dataset, index), paint_names("", box))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_shapes_in_stored_coordinates_rotate_with_the_photo(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    write_image(tmp_path / "a.jpg", np.zeros((24, 32)), exif=exif)
    (tmp_path / "a.json").write_bytes(SAMPLES["LabelMe"][1])
    is_cat = paint_names("", *EXPECTED_BOXES) == "cat"
    with Image.open(write_image(tmp_path / ".cat.png", is_cat, exif=exif)) as stored:
        expected = ImageOps.exif_transpose(stored)
    assert_array_equal(rasterize_names(load_annotated_dataset(tmp_path)) == "cat", expected)


def test_yolo_directory_with_a_background_image(tmp_path):
    for name in ("train/a", "train/b", "val/c"):
        write_photo(tmp_path / f"images/{name}.jpg")
    write_text(tmp_path / "labels/train/a.txt", SAMPLES["YOLO"][1].decode())
    write_text(tmp_path / "labels/val/c.txt", "")
    write_text(tmp_path / "pets.yaml", "names:\n  0: no\n  1: dog\n")
    assert has_annotations(tmp_path)
    dataset = load_annotated_dataset(tmp_path)
    assert dataset.legend.classes == ("background", "dog", "no")
    assert dataset.splits.tolist() == [TRAIN, TRAIN, VAL]
    assert_array_equal(rasterize_names(dataset, 1), paint_names("background"))


def test_boxes_beside_class_directories_are_not_annotations(tmp_path):
    for name in ("cats/1", "dogs/2"):
        write_photo(tmp_path / f"{name}.jpg")
        write_text(tmp_path / f"{name}.txt", "0 0.5 0.5 0.2 0.2")
        write_text(tmp_path / f"{name}.xml", SAMPLES["Pascal VOC"][1].decode())
    assert not has_annotations(tmp_path)


def test_voc_directory_has_the_challenge_classes_and_splits(tmp_path):
    root = tmp_path / "VOC2012"
    for name, split in (("a", "val"), ("b", "train")):
        write_photo(root / f"JPEGImages/{name}.jpg")
        write_image(root / f"SegmentationClass/{name}.png", make_stripes(0, 8, 255))
        write_image(root / f"SegmentationObject/{name}.png", make_stripes(0, 1, 255))
        write_text(root / f"ImageSets/Segmentation/{split}.txt", f"{name}\n")
    for arguments in ([tmp_path], [root / "JPEGImages", root / "SegmentationClass"]):
        dataset = load_annotated_dataset(*arguments)
        assert_array_equal(rasterize_names(dataset), make_stripes("background", "cat", ""))
        assert dataset.splits.tolist() == [VAL, TRAIN]


@pytest.mark.parametrize("labels", [{"bone": 2, "ignore": 3}, {"2": "bone", "3": "ignore"}])
def test_nnunet_directory(tmp_path, labels):
    for split in ("Tr", "Ts"):
        write_photo(tmp_path / f"images{split}/knee_{split}_0000.png")
        write_image(tmp_path / f"labels{split}/knee_{split}.png", make_stripes(2, 3))
    write_json(tmp_path / "dataset.json", {"labels": labels})
    dataset = load_annotated_dataset(tmp_path)
    assert_array_equal(rasterize_names(dataset), make_stripes("bone", ""))
    assert dataset.splits.tolist() == [TRAIN, TEST]


def test_cityscapes_scores_only_its_benchmark_classes(tmp_path):
    for name in ("train/ulm/ulm_0", "test/bonn/bonn_0"):
        write_photo(tmp_path / f"leftImg8bit/{name}_leftImg8bit.png")
        write_image(tmp_path / f"gtFine/{name}_gtFine_labelIds.png", make_stripes(1, 7, 9, 26))
        write_photo(tmp_path / f"gtFine/{name}_gtFine_color.png")
    dataset = load_annotated_dataset(tmp_path)
    assert len(dataset) == 1
    assert_array_equal(rasterize_names(dataset), make_stripes("", "road", "", "car"))
    assert dataset.legend.colours == ((128, 64, 128), (0, 0, 142))


def test_labelme_exports_share_only_their_names(tmp_path):
    for name in ("cat", "dog"):
        write_photo(tmp_path / f"{name}_json/img.png")
        write_image(tmp_path / f"{name}_json/label.png", make_stripes(0, 1), [0, 0, 0, 128, 0, 0])
        write_text(tmp_path / f"{name}_json/label_names.txt", f"_background_\n{name}\n")
    dataset = load_annotated_dataset(tmp_path)
    assert_array_equal(rasterize_names(dataset, 1), make_stripes("background", "dog"))


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("a.png", "a_Simple Segmentation.png"),
        ("s [x=0,y=0,w=9,h=9].jpg", "s [x=0,y=0,w=9,h=9].png"),
    ],
)
def test_ilastik_and_qupath_mask_names(tmp_path, image_name, mask_name):
    write_photo(tmp_path / image_name)
    write_image(tmp_path / mask_name, make_stripes(1, 2))
    assert has_annotations(tmp_path)
    assert_array_equal(rasterize_names(load_annotated_dataset(tmp_path)), make_stripes("1", "2"))
