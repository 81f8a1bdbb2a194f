"""Shapes in unusual coordinates, and files that a GIS has edited."""

import numpy as np
import pyogrio
import pytest
import rasterio.warp
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from shapely import LineString, Polygon, box

from tests.annotations.files import (
    UTM_CRS,
    get_skipped_counts,
    paint_names,
    rasterize_labels,
    rasterize_names,
    write_geojson,
    write_geotiff,
)
from vgcn.annotations.load import as_annotated_dataset, load_annotated_dataset

IMAGE = np.zeros((24, 32), np.uint8)
UTM_BOX = box(500_020, 3_999_880, 500_100, 3_999_960)
EXPECTED = paint_names("", ("rye", 2, 4, 10, 12))


def write_layer(path, geometries, crs=UTM_CRS, **options):
    names = np.array(["rye"] * len(geometries), object)
    wkb = shapely.to_wkb(geometries)
    pyogrio.raw.write(path, wkb, [names], ["class"], geometry_type="Polygon", crs=crs, **options)
    return path


def convert_to_degrees(geometry, crs):
    return shapely.transform(
        geometry, lambda xy: np.transpose(rasterio.warp.transform(crs, "EPSG:4326", *xy.T))
    )


@settings(max_examples=25)
@given(st.floats(1, 20), st.floats(1, 10), st.floats(0, 0.9), st.floats(0.01, 12))
def test_polygon_under_a_pixel_wide_has_pixels(tmp_path_factory, x, y, width, height):
    shapes = (box(x, y, x + width, y + height), "thin"), (box(0, 0, 32, 24), "wide")
    file = write_geojson(tmp_path_factory.mktemp("thin") / "a.geojson", *shapes)
    rows, columns = np.nonzero(rasterize_names(as_annotated_dataset(IMAGE, file)) == "thin")
    assert 0 < len(rows) <= 3 * (height + 2)
    assert abs(columns + 0.5 - x).max() < 2


def test_thin_polygon_with_a_pixel_centre_is_not_widened(tmp_path):
    sliver = Polygon([(2, 2.12), (22, 4.12), (22, 4.42), (2, 2.42)])
    dataset = as_annotated_dataset(IMAGE, write_geojson(tmp_path / "a.geojson", (sliver, "a")))
    y, x = np.mgrid[:24, :32] + 0.5
    assert_array_equal(rasterize_labels(dataset) == 0, shapely.contains_xy(sliver, x, y))


def test_negative_rows_of_qgis_and_a_very_long_line(tmp_path):
    file = write_geojson(tmp_path / "a.geojson", (box(2, -12, 10, -4), "rye"))
    assert_array_equal(rasterize_names(as_annotated_dataset(IMAGE, file)), EXPECTED)
    file = write_geojson(tmp_path / "b.geojson", (LineString([(-9, 4.5), (1e11, 4.5)]), "a"))
    expected = paint_names("", ("a", 0, 3, 32, 6))
    assert_array_equal(rasterize_names(as_annotated_dataset(IMAGE, file)), expected)


@pytest.mark.parametrize("west", [179.9, -180.1])
def test_geographic_scene_across_the_antimeridian(tmp_path, west):
    transform = rasterio.Affine(0.01, 0, west, 0, -0.01, -16)
    image = write_geotiff(tmp_path / "a.tif", IMAGE, transform, "EPSG:4326")
    shapes = (
        (box(179.95, -16.04, -179.95, -16), "across"),
        (box(-179.9, -16.2, -179.85, -16.1), "east"),
        (box(-1, -17, 1, -15), "opposite"),
    )
    dataset = load_annotated_dataset(image, write_geojson(tmp_path / "a.geojson", *shapes))
    expected = paint_names("", ("across", 5, 0, 15, 4), ("east", 20, 10, 25, 20))
    assert_array_equal(rasterize_names(dataset), expected)
    assert get_skipped_counts(dataset) == {"shape outside the images": 1}
    assert "The class opposite has no shape on any image." in dataset.summary["notes"]


def test_projected_scene_across_the_antimeridian(tmp_path):
    (x,), (y,) = rasterio.warp.transform("EPSG:4326", "EPSG:32760", [180], [-16])
    transform = rasterio.Affine(10, 0, x - 60, 0, -10, y)
    image = write_geotiff(tmp_path / "a.tif", IMAGE, transform, "EPSG:32760")
    field = convert_to_degrees(box(x - 40, y - 120, x + 40, y - 40), "EPSG:32760")
    shapes = (field, "rye"), (box(-5, -1, -1, 1), "rye"), (box(87, 0, 88, 1), "rye")
    dataset = load_annotated_dataset(image, write_geojson(tmp_path / "a.geojson", *shapes))
    assert_array_equal(rasterize_names(dataset), EXPECTED)


@pytest.mark.parametrize("in_degrees", [False, True])
def test_assumed_coordinate_system_is_stated(tmp_path, in_degrees):
    field = convert_to_degrees(UTM_BOX, UTM_CRS) if in_degrees else UTM_BOX
    file = write_layer(tmp_path / "fields.shp", [field])
    file.with_suffix(".prj").unlink()
    dataset = load_annotated_dataset(write_geotiff(tmp_path / "a.tif", IMAGE), file)
    assert_array_equal(rasterize_names(dataset), EXPECTED)
    note = dataset.summary["notes"][0]
    assert ("longitude" if in_degrees else "32633") in note


def test_edited_attribute_table_is_read_again(tmp_path):
    image = write_geotiff(tmp_path / "a.tif", IMAGE)
    file = write_layer(tmp_path / "fields.shp", [UTM_BOX])
    assert load_annotated_dataset(image, file).legend.classes == ("rye",)
    table = file.with_suffix(".dbf")
    table.write_bytes(table.read_bytes().replace(b"rye", b"oat"))
    assert load_annotated_dataset(image, file).legend.classes == ("oat",)


def test_geopackage_with_styles_and_missing_geometries(tmp_path):
    file = write_layer(tmp_path / "a.gpkg", [UTM_BOX, None, Polygon()])
    pyogrio.raw.write(file, None, [np.arange(1)], ["style"], layer="layer_styles", append=True)
    dataset = load_annotated_dataset(write_geotiff(tmp_path / "a.tif", IMAGE), file)
    assert_array_equal(rasterize_names(dataset), EXPECTED)
    assert get_skipped_counts(dataset) == {"shape without a geometry": 2}


def test_shape_on_two_scenes_is_counted_once(tmp_path):
    for name in "ab":
        write_geotiff(tmp_path / f"{name}.tif", IMAGE)
    dataset = load_annotated_dataset(tmp_path, write_layer(tmp_path / "f.gpkg", [UTM_BOX]))
    assert (rasterize_labels(dataset, 1) == 0).sum() == 64
    (row,) = dataset.summary["classes"]
    assert (row["images"], row["shapes"], row["pixels"]) == (2, 1, 128)
