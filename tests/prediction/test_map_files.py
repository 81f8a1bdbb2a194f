"""The raster, vector and figure exports of a `ClassMap`, read back with other libraries."""

import csv
import json
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from tests.synthetic_images import make_striped_image, write_scene, write_video
from vgcn.annotations.annotation import Legend
from vgcn.cli import common
from vgcn.io.georeference import Place
from vgcn.prediction import classmap
from vgcn.prediction.classmap import ClassMap
from vgcn.prediction.region_predictor import RegionPredictor
from vgcn.storage.run_length_encoding import RunLengthArray

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

CLASS_NAMES = ["forêt <b>", "Water", "water"]
COLOURS = (0, 200, 0), (0, 0, 255), (255, 0, 255)
UTM_PLACE = Place(rasterio.Affine(10, 0, 500_000, 0, -10, 4_600_000), rasterio.CRS.from_epsg(32632))
# Each block is 100x100 pixels. Class 0 surrounds class 1, and the last column of blocks is class 2.
BLOCK_REGIONS = np.array([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, -1]], np.int32)
BLOCK_CLASSES = np.array([[0, 0, 0, 2], [0, 1, 0, 2], [0, 0, 0, -1]])


def upsample_blocks(grid, block_size=100):
    return grid.repeat(block_size, 0).repeat(block_size, 1)


def make_block_map(**overrides):
    probabilities = (0.1 + 0.7 * np.eye(3)[BLOCK_CLASSES.ravel()[:-1]]).astype(np.float32)
    probabilities[0] = 0.4, 0.3, 0.3
    image = np.full((30, 40, 3), 128, np.uint8)
    class_map = ClassMap(
        np.array(CLASS_NAMES),
        probabilities,
        upsample_blocks(BLOCK_REGIONS),
        image,
        (1, 1),
        (300, 400),
    )
    return replace(class_map, **overrides)


def read_vectors(path):
    metadata, _, shapes, columns = pyogrio.raw.read(path, layer=0)
    return (
        metadata["crs"],
        shapely.from_wkb(shapes),
        dict(zip(metadata["fields"], columns, strict=True)),
    )


@pytest.mark.parametrize("convert_labels", [np.asarray, lambda labels: RunLengthArray([labels])])
@pytest.mark.parametrize("block_size", [100, 25, 40, 200])
def test_class_indices_are_at_full_resolution(convert_labels, block_size):
    class_map = make_block_map(
        labels=convert_labels(upsample_blocks(BLOCK_REGIONS, block_size)),
        steps=(100 / block_size,) * 2,
    )
    assert class_map.class_indices().dtype == np.int16
    np.testing.assert_array_equal(class_map.class_indices(), upsample_blocks(BLOCK_CLASSES))
    np.testing.assert_array_equal(
        class_map.class_indices(slice(95, 999)), upsample_blocks(BLOCK_CLASSES)[95:]
    )
    assert list(class_map.shares().values()) == pytest.approx([8 / 11, 1 / 11, 2 / 11])


@pytest.mark.parametrize(
    ("classes", "legend_values", "values", "dtype", "no_data"),
    [
        (CLASS_NAMES, None, [0, 1, 2], "uint8", 255),
        (CLASS_NAMES, (10, 20, 5), [10, 20, 5], "uint8", 255),
        (CLASS_NAMES, (0, 128, 255), [0, 128, 255], "uint8", 254),
        ([3, 7, 300], None, [3, 7, 300], "uint16", 255),
        (["1", "2", "10"], None, [1, 2, 10], "uint8", 255),
        ([-5, 255, 65535], None, [-5, 255, 65535], "int32", -1),
    ],
)
def test_class_raster_values_and_metadata(tmp_path, classes, legend_values, values, dtype, no_data):
    legend = Legend(tuple(classes), legend_values, COLOURS)
    make_block_map(classes=np.array(classes), legend=legend, place=UTM_PLACE).save(
        tmp_path / "a.tif"
    )
    sidecars = {"a.tif.aux.xml"} if min(values) >= 0 else set()
    assert {path.name for path in tmp_path.iterdir()} == {"a.tif", *sidecars}
    for sidecar in sidecars:
        names = [entry.text for entry in ElementTree.parse(tmp_path / sidecar).iter("Category")]
        assert [names[value] for value in values] == list(map(str, classes))
    if dtype == "uint8":
        assert set(np.unique(Image.open(tmp_path / "a.tif"))) == {*values, no_data}
    expected = np.array([*values, no_data])[BLOCK_CLASSES]
    with rasterio.open(tmp_path / "a.tif") as file:
        np.testing.assert_array_equal(file.read(1), upsample_blocks(expected))
        assert (file.transform, file.crs) == UTM_PLACE
        assert (file.dtypes, file.nodata, file.overviews(1)) == ((dtype,), no_data, [2])
        assert (file.profile["tiled"], file.profile["compress"]) == (True, "deflate")
        assert [file.tags(1)[f"CLASS_{value}"] for value in values] == list(map(str, classes))
        assert file.tags(1)[f"COLOUR_{values[0]}"] == "#00c800"
        if dtype != "int32":
            assert tuple(file.colormap(1)[value][:3] for value in values) == COLOURS
    np.testing.assert_array_equal(
        tifffile.imread(tmp_path / "a.tif", level=1), upsample_blocks(expected, 50)
    )


def test_raster_preserves_gcps_rpcs_and_pixel_size(tmp_path):
    corners = [(0, 0, 9, 48), (0, 400, 9.1, 48), (300, 0, 9, 47.9)]
    points = [GroundControlPoint(*corner) for corner in corners]
    make_block_map(place=Place(points, rasterio.CRS.from_epsg(4326))).save(tmp_path / "points.tif")
    with rasterio.open(tmp_path / "points.tif") as file:
        assert [(p.row, p.col, p.x, p.y) for p in file.gcps[0]] == corners
        assert file.gcps[1].to_epsg() == 4326

    unit_coefficients, x, y = np.eye(20)[:3].tolist()
    rpcs = RPC(0, 1, 48, 1, unit_coefficients, y, 150, 150, 9, 1, unit_coefficients, x, 200, 200)
    make_block_map(place=Place(rpcs, rasterio.CRS.from_epsg(4326))).save(tmp_path / "rpcs.tif")
    with rasterio.open(tmp_path / "rpcs.tif") as file:
        assert (file.rpcs.lat_off, file.rpcs.samp_num_coeff) == (48, x)

    make_block_map(pixel_size=0.5).save(tmp_path / "slide.tif")
    with tifffile.TiffFile(tmp_path / "slide.tif") as file:
        assert file.pages[0].get_resolution("micrometer") == pytest.approx((2, 2))
    assert len(list(tmp_path.iterdir())) == 5  # Only the two scenes have a sidecar.

    make_block_map(pixel_size=1, pixel_aspect=4).save(tmp_path / "slide.tif")
    with tifffile.TiffFile(tmp_path / "slide.tif") as file:
        assert file.pages[0].get_resolution("micrometer") == pytest.approx((2, 0.5))


def test_probability_raster_has_a_band_per_class(tmp_path):
    class_map = make_block_map(place=UTM_PLACE)
    class_map.save_probabilities(tmp_path / "p.tif")
    expected = np.vstack([class_map.probabilities, [np.nan] * 3])[upsample_blocks(BLOCK_REGIONS)]
    with rasterio.open(tmp_path / "p.tif") as file:
        np.testing.assert_array_equal(file.read().transpose(1, 2, 0), expected)
        assert (list(file.descriptions), file.overviews(3), file.crs) == (
            CLASS_NAMES,
            [2],
            UTM_PLACE.crs,
        )
        assert np.isnan(file.nodata)
    with pytest.raises(ValueError, match=r"must end in one of \.tif"):
        class_map.save_probabilities(tmp_path / "p.png")


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson"])
def test_vector_export_per_region_and_merged(tmp_path, name):
    class_map = make_block_map(place=UTM_PLACE, unfamiliar=np.arange(11) == 7, merged=True)
    class_map.save(tmp_path / name, merged=False)
    crs, polygons, columns = read_vectors(tmp_path / name)
    assert (crs, columns["region"].tolist()) == ("EPSG:32632", list(range(11)))
    assert columns["class"].tolist() == [CLASS_NAMES[i] for i in BLOCK_CLASSES.ravel()[:-1]]
    assert polygons[5].equals(shapely.box(501_000, 4_598_000, 502_000, 4_599_000))

    class_map.save(tmp_path / name)
    _, polygons, columns = read_vectors(tmp_path / name)
    assert columns["class"].tolist() == [*CLASS_NAMES, "water"]
    assert columns["unfamiliar"].tolist() == [False, False, False, True]
    assert columns["confidence"].tolist() == [0.75, 0.8, 0.8, 0.8]
    assert shapely.area(polygons).tolist() == [8e6, 1e6, 1e6, 1e6]
    assert shapely.is_valid(polygons).all()
    assert columns["area"] == pytest.approx([800, 100, 100, 100])
    assert set(columns["area_unit"]) == {"ha"}
    sidecars = {"a.qml"} if name == "a.geojson" else set()
    assert {path.name for path in tmp_path.iterdir()} == {name, *sidecars}


def test_geopackage_without_crs_has_a_column_per_class(tmp_path, recwarn):
    make_block_map().save(tmp_path / "a.gpkg")
    assert not recwarn
    crs, polygons, columns = read_vectors(tmp_path / "a.gpkg")
    assert (crs, shapely.total_bounds(polygons).tolist()) == (None, [0, 0, 400, 300])
    assert [columns[name][5] for name in ("p_forêt <b>", "p_Water", "p_water_")] == [0.1, 0.8, 0.1]
    assert np.isnan(columns["unfamiliar"]).all()


def test_disk_backed_map_exports_merged_geojson_and_legend_colours(tmp_path, monkeypatch):
    monkeypatch.setattr(classmap, "MAX_MERGE_PIXELS", 300 * 400 // 16)
    monkeypatch.delattr(RunLengthArray, "__array__")
    labels = upsample_blocks(BLOCK_REGIONS)
    labels[100:200, 100:200], labels[0, 0] = 4, 5  # Class 1 is too small to be outlined.
    class_map = make_block_map(
        labels=RunLengthArray([labels]), legend=Legend(tuple(CLASS_NAMES), None, COLOURS)
    )
    class_map.save(tmp_path / "a.geojson", merged=True)
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert [shapely.geometry.shape(feature["geometry"]).bounds for feature in features] == [
        (0, 0, 300, 300),
        (300, 0, 400, 200),
    ]
    assert features[1]["properties"]["objectType"] == "annotation"
    assert features[1]["properties"]["classification"] == {"name": "water", "color": [255, 0, 255]}

    class_map.save(tmp_path / "a.png")
    red, green, blue = np.asarray(Image.open(tmp_path / "a.png").convert("RGB"), int).T
    ratio = (green - red > 100).sum() / (np.minimum(red, blue) - green > 100).sum()
    assert ratio == pytest.approx(9 / 2, rel=0.05)


def test_predict_command_writes_rasters_and_requires_overwrite(run_directory, tmp_path, vgcn_cli):
    scene = write_scene(tmp_path / "scene.tif", make_striped_image(51, 75, 6))
    command = "predict", run_directory, scene, "--level", 0, "--probabilities", tmp_path / "p.tif"
    map_options = "--map", tmp_path / "a.tif", "--map", tmp_path / "a.gpkg", "--merge"
    assert vgcn_cli(*command, *map_options)[0] == 0
    assert "already exists" in vgcn_cli(*command)[0]
    assert "both write" in vgcn_cli(*command, "--map", tmp_path / "p.tif", "--overwrite")[0]
    assert ".geojson or .gpkg" in vgcn_cli(*command, "--merge")[0]
    assert vgcn_cli(*command, *map_options, "--overwrite")[0] == 0
    assert {path.name for path in tmp_path.iterdir()} == {
        "scene.tif",
        "p.tif",
        "a.tif",
        "a.tif.aux.xml",
        "a.gpkg",
    }
    with (
        rasterio.open(tmp_path / "a.tif") as classes,
        rasterio.open(tmp_path / "p.tif") as probabilities,
    ):
        np.testing.assert_array_equal(classes.read(1), probabilities.read().argmax(axis=0))
        assert classes.bounds == (500_000, 4_599_490, 500_750, 4_600_000)
    assert set(read_vectors(tmp_path / "a.gpkg")[2]["class"]) == {"fine"}


def test_predict_command_reports_segmenter_fractions(tmp_path, vgcn_cli, monkeypatch):
    model = Mock(
        RegionPredictor,
        legend_=None,
        plan_=Mock(objects=None),
        classes_=np.array(CLASS_NAMES),
        map=lambda image: make_block_map(),
    )
    monkeypatch.setattr(common, "open_model", lambda *_: model)
    Image.new("RGB", (400, 300)).save(image := tmp_path / "a.png")
    status, lines = vgcn_cli("predict", tmp_path, image)
    assert (status, lines[0], lines[1][-5:]) == (0, f"{image}: 11 regions.", "72.7%")
    assert vgcn_cli("predict", tmp_path, image, "-o", tmp_path / "a.csv")[0] == 0
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text("utf-8").splitlines())
    assert float(row["share_Water"]) == pytest.approx(1 / 11)

    write_video(tmp_path / "a.mp4", [make_striped_image(16, 16, 6)] * 2)
    assert "only stills" in vgcn_cli("predict", tmp_path, tmp_path / "a.mp4")[0]
    assert "Drop --scheduler" in vgcn_cli("predict", tmp_path, image, "--scheduler", "none")[0]
    assert "Drop --region-size" in vgcn_cli("predict", tmp_path, image, "--region-size", 9)[0]


def test_overwritten_geopackage_ignores_the_old_journal(tmp_path):
    make_block_map().save(path := tmp_path / "map.gpkg", merged=True)
    with closing(sqlite3.connect(path, isolation_level=None)) as editor:
        editor.executescript("PRAGMA journal_mode=WAL; CREATE TABLE edits(x);")
        make_block_map().save(path, merged=False)
        assert pyogrio.read_info(path, layer="regions")["features"] == 11


def test_overwritten_raster_loses_its_sidecars(tmp_path):
    for name in ("map.tif.aux.xml", "map.tif.ovr", "map.tif.txt"):
        (tmp_path / name).touch()
    make_block_map().save(tmp_path / "map.tif")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["map.tif", "map.tif.txt"]


def test_polygons_have_a_qgis_style_and_keep_a_custom_one(tmp_path):
    class_map = make_block_map(place=UTM_PLACE, legend=Legend(tuple(CLASS_NAMES), None, COLOURS))
    for name in ("a.gpkg", "a.geojson"):
        class_map.save(tmp_path / name)
    with closing(sqlite3.connect(tmp_path / "a.gpkg")) as database:
        ((embedded,),) = database.execute("SELECT styleQML FROM layer_styles WHERE useAsDefault")
    for style in map(ElementTree.fromstring, (embedded, (tmp_path / "a.qml").read_bytes())):
        assert [category.get("value") for category in style.iter("category")] == CLASS_NAMES
        colours = [option.get("value") for option in style.iterfind(".//Option[@name='color']")]
        assert colours == ["0,200,0,255", "0,0,255,255", "255,0,255,255"]
    (tmp_path / "a.qml").write_text("<qgis/>")
    class_map.save(tmp_path / "a.geojson")
    assert (tmp_path / "a.qml").read_text() == "<qgis/>"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file size limit.")
@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.6, 0.9, 0.999])
def test_full_disk_error_names_the_cause_and_keeps_the_old_raster(tmp_path, fraction):
    import resource

    labels = np.random.default_rng(0).integers(0, 11, (300, 400), np.int32)
    class_map, path = make_block_map(labels=labels), tmp_path / "p.tif"
    class_map.save_probabilities(path)
    expected, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(fraction * len(expected)), limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*p\.tif"):
            class_map.save_probabilities(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [expected]


def test_outputs_of_different_images_cannot_share_a_path(run_directory, tmp_path, vgcn_cli):
    for name in ("a.png", "A_p.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    outputs = "--map", tmp_path / "{name}.tif", "--probabilities", tmp_path / "{name}_p.tif"
    assert "would both write" in vgcn_cli("predict", run_directory, tmp_path, *outputs)[0]


def test_classifier_refuses_instances(run_directory, tmp_path, vgcn_cli):
    write_scene(path := tmp_path / "a.tif", np.zeros((24, 24, 3), np.uint8))
    message, _ = vgcn_cli("predict", run_directory, path, "--instances", tmp_path / "a.csv")
    assert "--instances needs a segmenter" in message
