import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyogrio
import pytest
import rasterio.warp
import shapely
from numpy.testing import assert_array_equal
from shapely import LineString, Point, box

from tests.annotations.files import (
    UTM_CRS,
    UTM_TRANSFORM,
    rasterize_annotation,
    rasterize_labels,
    write_geojson,
    write_geotiff,
    write_image,
    write_json,
    write_photo,
)
from vgcn.annotations.annotation import Legend
from vgcn.annotations.load import as_annotated_dataset, has_annotations, load_annotated_dataset
from vgcn.io.images import open_source
from vgcn.io.resample import ResampledSource

IMAGE = np.zeros((24, 32), np.uint8)
LEFT_BOX = box(0, 0, 4, 4)
MIDDLE_BOX = box(8, 0, 12, 4)
RIGHT_BOX = box(16, 0, 20, 4)


def make_qupath_properties(name=None, **classification):
    return {"objectType": "annotation", "name": "first"} | (
        {"classification": {"name": name, **classification}} if name else {}
    )


def test_holes_overlaps_and_unlabelled_pixels(tmp_path):
    ring = box(2, 2, 22, 20).difference(box(6, 6, 10, 10))
    file = write_geojson(
        tmp_path / "a.geojson",
        (box(12, 4, 16, 8), make_qupath_properties("Tumor", color=[200, 0, 0])),
        (box(0, 0, 3, 3), make_qupath_properties()),
        (ring, make_qupath_properties("Stroma", colorRGB=-16711936)),
        (box(12, 12, 14, 14), make_qupath_properties("Ignore*")),
    )
    dataset = as_annotated_dataset(IMAGE, file)
    assert dataset.legend == Legend(("Stroma", "Tumor"), None, ((0, 255, 0), (200, 0, 0)))
    expected = np.full((24, 32), -1)
    expected[2:20, 2:22] = 0
    expected[6:10, 6:10] = expected[12:14, 12:14] = -1
    expected[4:8, 12:16] = 1
    assert_array_equal(rasterize_labels(dataset), expected)
    assert_array_equal(rasterize_annotation(dataset).shape_ids, np.array([2, 0, -1])[expected])
    assert dataset.annotations[0].compute_bounding_boxes(open_source(IMAGE)).tolist() == [
        [2, 2, 20, 22],
        [4, 12, 8, 16],
    ]


def test_lines_and_points_are_three_pixels_wide_and_survive_downsampling(tmp_path):
    shapes = (LineString([(-5, 4.5), (40, 4.5)]), 3), (Point(16.5, 16.5), 8)
    dataset = as_annotated_dataset(IMAGE, write_geojson(tmp_path / "a.geojson", *shapes))
    assert dataset.legend == Legend((3, 8), (3, 8))
    expected = np.full((24, 32), -1)
    expected[3:6], expected[15:18, 15:18] = 0, 1
    assert_array_equal(rasterize_labels(dataset), expected)
    downsampled = ResampledSource(open_source(IMAGE), 3, 4)
    assert {0, 1} <= set(
        dataset.annotations[0].rasterize_window(downsampled, range(3), range(4)).labels.flat
    )


def test_concurrent_windows_match_shapely(tmp_path):
    rng = np.random.default_rng(0)
    circles = zip(rng.uniform(0, 400, (30, 2)), np.linspace(60, 5, 30), strict=True)
    discs = [Point(centre).buffer(radius, quad_segs=150) for centre, radius in circles]
    file = write_geojson(tmp_path / "a.geojson", *((disc, i % 3) for i, disc in enumerate(discs)))
    image = np.zeros((400, 400), np.uint8)
    (annotation,) = as_annotated_dataset(image, file).annotations
    downsampled = ResampledSource(open_source(image), 100, 100)
    expected, (y, x) = np.full((100, 100), -1), np.mgrid[2:400:4, 2:400:4]
    for i, disc in enumerate(discs):
        expected[shapely.contains_xy(disc, x, y)] = i

    def rasterize_strip(top):
        return annotation.rasterize_window(
            downsampled, range(top, top + 10), range(7, 93)
        ).shape_ids

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(
            np.vstack(list(pool.map(rasterize_strip, range(0, 100, 10)))), expected[:, 7:93]
        )


def test_bounding_boxes_cover_a_long_line_tightly(tmp_path):
    slide = np.broadcast_to(np.uint8(0), (20_000, 20_000))
    file = write_geojson(tmp_path / "a.geojson", (LineString([(0, 0), (20_000, 20_000)]), "a"))
    (annotation,) = as_annotated_dataset(slide, file).annotations
    top, left, bottom, right = annotation.compute_bounding_boxes(open_source(slide)).T
    assert ((bottom - top) * (right - left)).sum() < slide.size / 15
    diagonal = np.arange(20_000)[:, None]
    assert (
        ((top <= diagonal) & (diagonal < bottom) & (left <= diagonal) & (diagonal < right))
        .any(axis=1)
        .all()
    )


@pytest.mark.parametrize("name", ["fields.shp", "fields.gpkg", "fields.geojson"])
def test_shared_file_in_another_projection_labels_overlapping_scenes(tmp_path, name, caplog):
    for i, east in enumerate([0, 32, 500]):
        transform = UTM_TRANSFORM @ rasterio.Affine.translation(east, 0)
        write_geotiff(tmp_path / f"{i}.tif", np.ones((24, 32, 3), np.uint8), transform)
    write_geotiff(tmp_path / "fields.tif", IMAGE)
    utm_boxes = box(500_280, 3_999_900, 500_360, 3_999_950), box(500_000, 3_999_980, 500_020, 4e6)
    wgs84_boxes = shapely.transform(
        utm_boxes, lambda xy: np.transpose(rasterio.warp.transform(UTM_CRS, "EPSG:4326", *xy.T))
    )
    fields = [np.array([1, 2]), np.array(["rye", "oat"], object)], ["id", "crop"]
    pyogrio.raw.write(
        tmp_path / name,
        shapely.to_wkb(wgs84_boxes),
        *fields,
        geometry_type="Polygon",
        crs="EPSG:4326",
    )
    dataset = load_annotated_dataset(tmp_path, tmp_path / name)
    assert dataset.images == [tmp_path / "0.tif", tmp_path / "1.tif"]
    assert "2.tif" in caplog.text
    assert dataset.legend.classes == ("oat", "rye")
    expected = np.full((24, 64), -1)
    expected[5:10, 28:36], expected[:2, :2] = 1, 0
    assert_array_equal(
        np.hstack([rasterize_labels(dataset, 0), rasterize_labels(dataset, 1)]), expected
    )
    with pytest.raises(ValueError, match=rf"{name} do not overlap .*2\.tif.*correct projection"):
        load_annotated_dataset(tmp_path / "2.tif", tmp_path / name)
    with pytest.raises(ValueError, match=rf"{name} do not overlap .*not georeferenced"):
        as_annotated_dataset(np.zeros((100, 100)), tmp_path / name)


def test_qupath_shapes_use_pixel_coordinates_on_a_geotiff(tmp_path):
    file = write_geojson(tmp_path / "a.geojson", (LEFT_BOX, make_qupath_properties("a")))
    assert (
        rasterize_labels(load_annotated_dataset(write_geotiff(tmp_path / "a.tif", IMAGE), file))
        == 0
    ).sum() == 16


def test_shapes_without_overlap_or_class_are_rejected(tmp_path):
    file = write_geojson(
        tmp_path / "a.geojson", (box(100, 200, 300, 400), make_qupath_properties("a"))
    )
    with pytest.raises(
        ValueError, match=r"a\.geojson do not overlap .*a\.png: they span x 100 to 300"
    ):
        load_annotated_dataset(write_photo(tmp_path / "a.png"), file)
    with pytest.raises(ValueError, match=r"No shape in .*b\.geojson has a class"):
        as_annotated_dataset(
            IMAGE, write_geojson(tmp_path / "b.geojson", (LEFT_BOX, make_qupath_properties()))
        )


def test_class_field_inference_and_errors(tmp_path):
    def load_classes(field=None, **columns):
        rows = [{name: cells[i] for name, cells in columns.items()} for i in range(3)]
        file = write_geojson(
            tmp_path / f"{'-'.join(columns)}.geojson",
            *zip((LEFT_BOX, MIDDLE_BOX, RIGHT_BOX), rows, strict=True),
        )
        return as_annotated_dataset(IMAGE, file, class_field=field).legend.classes

    assert load_classes(owner="xyz", Class="aab") == ("a", "b")
    assert load_classes(class_id=[5, 5, 6], class_name="aab") == ("a", "b")
    assert load_classes(area=[0.5, 1.5, 2], code=[5, None, 6]) == (5, 6)
    assert load_classes("OWNER", owner="xyz", crop="aab") == ("x", "y", "z")
    with pytest.raises(ValueError, match=r"owner \(x, y, z\), crop \(a, b\).*class_field="):
        load_classes(owner="xyz", crop="aab")
    with pytest.raises(ValueError, match="several fields"):
        load_classes(label="abb", category="aab")
    with pytest.raises(ValueError, match=r"no field 'kind'.*crop"):
        load_classes("kind", crop="aab")
    with pytest.raises(ValueError, match="holds fractions"):
        load_classes("area", area=[0.5, 1.5, 2])


def test_labelme_shapes_are_rasterized(tmp_path):
    encoded_mask = base64.b64encode(
        write_image(tmp_path / ".png", np.eye(3), format="PNG").read_bytes()
    )
    shapes = [
        {"label": "box", "shape_type": "rectangle", "points": [[10, 8], [2, 2]]},
        {"label": "__ignore__", "points": [[4, 4], [6, 4], [6, 6], [4, 6]]},
        {"label": "disc", "shape_type": "circle", "points": [[20, 12], [23, 16]]},
        {
            "label": "box",
            "shape_type": "mask",
            "points": [[1, 20], [3, 22]],
            "mask": encoded_mask.decode(),
        },
    ]
    write_json(tmp_path / "a.json", {"shapes": shapes, "imageHeight": 24, "imageWidth": 32})
    write_json(tmp_path / "b.json", {"shapes": []})
    write_json(tmp_path / "notes.json", {"camera": "left"})
    write_photo(tmp_path / "a.jpg")
    write_photo(tmp_path / "b.jpg")
    assert has_annotations(tmp_path)
    dataset = load_annotated_dataset(tmp_path)
    assert dataset.legend.classes == ("background", "box", "disc")
    expected = 2 * (np.hypot(*(np.mgrid[-12:12, -20:12] + 0.5)) < 5)
    expected[2:8, 2:10] = expected[[20, 21, 22], [1, 2, 3]] = 1
    expected[4:6, 4:6] = -1
    assert_array_equal(rasterize_labels(dataset), expected)
    assert not rasterize_labels(dataset, 1).any()
    assert_array_equal(
        rasterize_labels(load_annotated_dataset(tmp_path / "a.jpg", ignore=["background"])) < 0,
        expected < 1,
    )


# Encoding: 40 is 8 + 32 * 1, or "X1". The fourth run is 3 - 5 = -2, or "N". The fifth is 701 - 19,
# or 10 + 32 * 21, which needs a third character because 21 would be negative: "Ze0".
@pytest.mark.parametrize("counts", [[40, 5, 19, 3, 701], "X15c0NZe0"])
def test_coco_objects_are_rasterized(tmp_path, counts):
    record = {
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "height": 24, "width": 32} for i in (7, 8, 9)
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(["cat", "ant", "unused"])],
        "annotations": [
            {"image_id": 7, "category_id": 0, "segmentation": [[8, 2, 12, 2, 12, 6, 8, 6]]},
            {"image_id": 7, "category_id": 1, "segmentation": {"size": [24, 32], "counts": counts}},
            {"image_id": 8, "category_id": 0, "segmentation": [], "bbox": [1, 2, 3, 4]},
        ],
    }
    file = write_json(tmp_path / "annotations/instances.json", record)
    images = [
        write_photo(tmp_path / f"images/{i}.jpg", 24 * scale, 32 * scale)
        for i, scale in [(7, 1), (8, 2), (9, 1)]
    ]
    assert has_annotations(tmp_path)
    dataset = load_annotated_dataset(tmp_path)
    assert dataset.legend.classes == ("background", "ant", "cat")
    expected = np.zeros((24, 32))
    expected[2:6, 8:12], expected[16:21, 1], expected[16:19, 2] = 2, 1, 1
    assert_array_equal(rasterize_labels(dataset), expected)
    assert_array_equal(np.argwhere(rasterize_labels(dataset, 1))[[0, -1]], [[4, 2], [11, 7]])
    assert not rasterize_labels(dataset, 2).any()
    assert_array_equal(rasterize_labels(as_annotated_dataset(images[::-1], file), 2), expected)
    assert len(load_annotated_dataset(images[0], file)) == 1
    images[2].unlink()
    with pytest.raises(ValueError, match=r"no image in .* for the labels 9\.jpg in .*instances"):
        load_annotated_dataset(tmp_path / "images", file)


def test_unknown_json_format_is_rejected(tmp_path):
    with pytest.raises(
        ValueError, match=r"a\.json \(it has no UTF-8 signature of QuPath or GeoJSON"
    ):
        as_annotated_dataset(IMAGE, write_json(tmp_path / "a.json", {"regions": []}))
