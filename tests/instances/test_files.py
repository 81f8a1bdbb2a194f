import csv
import json

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import tifffile
from PIL import Image
from rasterio.features import rasterize

import vgcn
from tests.synthetic_images import write_scene
from vgcn import InstanceMap
from vgcn.instances import polygons


def make_mask():
    """Return objects that have holes, touch at corners and have disjoint parts."""
    mask = np.random.default_rng(0).integers(0, 5, (9, 12)).repeat(2, axis=0)
    mask[8:12] = 0
    return mask


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("strip_area", [1, 40, 2**24])
def test_polygons_cover_exactly_the_objects(monkeypatch, strip_area):
    monkeypatch.setattr(polygons, "STRIP_AREA", strip_area)
    objects = InstanceMap.from_label_map(mask := make_mask(), mask)
    outlines = objects.polygons()
    assert shapely.is_valid(outlines).all()
    assert shapely.area(outlines).tolist() == objects.table["area_px"].tolist()
    np.testing.assert_array_equal(
        rasterize(zip(outlines, range(1, 5), strict=True), (18, 12)), mask
    )


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg"])
def test_scene_polygons_have_the_table(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(polygons, "STRIP_AREA", 24)
    write_scene(tmp_path / "scene.tif", (mask := make_mask()).astype(np.uint8) + 1)
    mask[12:] *= 5
    objects = InstanceMap.from_label_map(mask, tmp_path / "scene.tif")
    objects.save(path := tmp_path / f"objects{suffix}")
    meta, _, geometries, values = pyogrio.raw.read(path, layer=0)
    columns, outlines = dict(zip(meta["fields"], values, strict=True)), shapely.from_wkb(geometries)
    assert meta["crs"] == "EPSG:32632"
    assert sorted(columns["id"]) == list(range(1, 9))
    for name, column in objects.table.items():
        assert columns[name].tolist() == pytest.approx(column[columns["id"] - 1].tolist())
    np.testing.assert_allclose(shapely.area(outlines), columns["area_m2"])
    np.testing.assert_allclose(shapely.get_y(shapely.centroid(outlines)), columns["map_y"], 1e-12)


def test_geojson_has_qupath_detections(tmp_path):
    InstanceMap.from_label_map(mask := make_mask(), mask).save(tmp_path / "a.geojson")
    properties = json.loads((tmp_path / "a.geojson").read_text())["features"][0]["properties"]
    assert properties["objectType"] == "detection"
    assert properties["classification"]["name"] == "object"
    assert properties["measurements"]["area_px"] == (mask == 1).sum()
    assert {type(value) for value in properties["measurements"].values()} == {int, float}


@pytest.mark.parametrize(("count", "dtype"), [(2**16 - 1, "uint16"), (2**16, "uint32")])
def test_label_raster_holds_every_id(tmp_path, count, dtype):
    mask = np.arange(300 * 300).reshape(300, 300)
    mask[mask > count] = 0
    write_scene(tmp_path / "scene.tif", np.ones(mask.shape, np.uint8))
    InstanceMap.from_label_map(mask, tmp_path / "scene.tif").save(tmp_path / "ids.tif")
    with rasterio.open(tmp_path / "ids.tif") as ids, rasterio.open(tmp_path / "scene.tif") as scene:
        assert (ids.dtypes, ids.nodata) == ((dtype,), None)
        assert (ids.crs, ids.transform) == (scene.crs, scene.transform)
        np.testing.assert_array_equal(ids.read(1), mask)


@pytest.mark.parametrize("suffix", [".csv", ".geojson", ".gpkg", ".tif", ".png"])
def test_no_objects_give_a_valid_file(tmp_path, suffix):
    write_scene(tmp_path / "scene.tif", np.ones((4, 5), np.float32))
    objects = InstanceMap.from_label_map(np.zeros((4, 5), int), tmp_path / "scene.tif")
    objects.save(path := tmp_path / f"objects{suffix}")
    if suffix == ".csv":
        assert path.read_text().split() == [",".join(objects.table)]
    elif suffix in (".geojson", ".gpkg"):
        assert pyogrio.read_info(path, layer=0)["features"] == 0
    else:
        Image.open(path).close()


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Return a directory with a model of bright squares, whose class looks like a formula."""
    directory = tmp_path_factory.mktemp("objects")
    mask = np.kron(
        np.uint8([[0, 0, 0, 0], [0, 1, 0, 1], [0, 0, 0, 1]]), np.ones((16, 16), np.uint8)
    )
    image = np.dstack([20 + 200 * mask] * 3)
    class_map = {"0": "background", "1": "=cell"}
    model = vgcn.VGCNSegmenter(model="vgcn-hops", class_map=class_map, random_state=0)
    model.fit(image, mask).save(directory / "run")
    (directory / "images").mkdir()
    Image.fromarray(image).save(directory / "images/a.png")
    Image.fromarray(image[:, :40, 0]).save(directory / "images/b.png")
    (directory / "images/c.png").write_text("not an image")
    return directory


@pytest.fixture
def predict(run_directory, tmp_path, monkeypatch, vgcn_cli):
    monkeypatch.chdir(tmp_path)
    return lambda inputs, options: vgcn_cli(
        "predict", run_directory / "run", run_directory / inputs, *options.split()
    )


def test_density_is_per_area_of_tissue(run_directory):
    model = vgcn.load_model(run_directory / "run")
    image = np.full((128, 128, 3), 240, np.uint8)
    image[16:80, 16:112] = 100
    mapped_area = (model.map(image, mask="tissue").regions() >= 0).sum()
    assert mapped_area < 128 * 128
    objects = model.predict_instances(image, mask="tissue")
    assert objects.valid_area == pytest.approx(mapped_area / 1e6)


def test_command_writes_one_table_for_a_directory(predict, tmp_path):
    status, results = predict(
        "images", "--instances all.csv --instances {name}.tif -o n.csv --json"
    )
    assert status == 1  # For c.png.
    assert [result["counts"] for result in results] == [{"=cell": 2}, {"=cell": 1}]
    assert results[0]["densities"] == {"=cell": pytest.approx(2e6 / (48 * 64))}
    rows = read_csv(tmp_path / "all.csv")
    assert [(row["image"][-5:], row["id"], row["touches_border"]) for row in rows] == [
        ("a.png", "1", "false"),
        ("a.png", "2", "true"),
        ("b.png", "1", "false"),
    ]
    assert {row["class"] for row in rows} == {"'=cell"}
    assert (rows[0]["mean_1"], rows[2]["mean_red"]) == ("", "")
    assert float(rows[2]["mean_1"]) == pytest.approx(220, abs=10)
    assert (tifffile.imread("a.tif") == 2).sum() == float(rows[1]["area_px"])
    assert [row["count_=cell"] for row in read_csv(tmp_path / "n.csv")] == ["2", "1"]


def test_command_combines_objects_with_a_map(predict, tmp_path):
    options = "--instances a.gpkg --map a.tif --mpp 0.5 --min-area 100um2 -o n.csv"
    status, lines = predict("images/a.png", options)
    assert status == 0
    assert lines[-3].endswith("a.png: 1 object in 0.000768 mm². Wrote a.gpkg.")
    assert lines[-2] == "  =cell  1  1,302 per mm²"
    assert {"share_=cell", "density_=cell"} < read_csv(tmp_path / "n.csv")[0].keys()
    assert "already exists" in predict("images/a.png", "--instances a.gpkg")[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--instances a.gpkg", "Put {name} in the output's name"),
        ("--instances a.csv -o a.csv", "Two outputs would both write"),
        ("--instances a.txt", "must end in one of .csv"),
        ("--instances a.csv --min-area 3um", "--min-area must be an area"),
        ("--instances a.csv --background sky", "one of the model's classes"),
        ("--min-area 3", "require --instances"),
    ],
)
def test_command_rejects_bad_options(predict, tmp_path, options, message):
    assert message in predict("images", options)[0]
    assert not any(tmp_path.iterdir())


def test_failed_command_keeps_the_old_table(predict, tmp_path, vgcn_cli):
    (tmp_path / "a.csv").write_text("old")
    assert predict("images/a.png", "--instances a.csv --min-area 3um2 --overwrite")[0] == 1
    assert "states no pixel size" in vgcn_cli.errors
    assert (tmp_path / "a.csv").read_text() == "old"
