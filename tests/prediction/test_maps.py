import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
from PIL import Image

import vgcn
from tests.synthetic_images import GEO_KEYS, make_striped_image, write_scene, write_slide
from vgcn.prediction import tile_map


def make_two_class_image(scale=1):
    """Return fine stripes on the left and wide ones on the right, at 0.5 / ``scale`` mpp."""
    return np.hstack(
        [make_striped_image(101 * scale, 120 * scale, period * scale) for period in (6, 12)]
    )


def assert_halves_classified(class_map, width):
    x = shapely.get_x(shapely.centroid(class_map.polygons())) / width
    assert set(class_map.predictions[x < 0.4]) == {"fine"}
    assert set(class_map.predictions[x > 0.6]) == {"wide"}


def test_region_probabilities_are_area_weighted_window_means(model):
    image = make_two_class_image()[:53, 90:160]
    class_map = model.map(image, level=0)
    totals = np.zeros((53, 70, 2))
    for top in (0, 12, 24, 29):
        for left in (0, 12, 24, 36, 46):
            window = np.s_[top : top + 24, left : left + 24]
            totals[window] += model.predict_proba([image[window]])[0]
    sums = np.array([totals[class_map.labels == region].sum(0) for region in range(26)])
    np.testing.assert_allclose(
        class_map.probabilities, sums / sums.sum(1, keepdims=True), atol=1e-2
    )


@pytest.mark.parametrize("overview_pixels", [2**25, 2**13])
def test_slide_is_resampled_to_model_scale(model, tmp_path, monkeypatch, overview_pixels):
    monkeypatch.setattr(tile_map, "MAX_OVERVIEW_PIXELS", overview_pixels)
    slide_with_mpp = write_slide(tmp_path / "stated.tif", make_two_class_image(2), mpp=0.25)
    slide_without_mpp = write_slide(tmp_path / "silent.tif", make_two_class_image(2), levels=2)
    for class_map in (
        model.map(slide_with_mpp),
        model.map(slide_without_mpp, mpp=0.25),
        model.map(slide_without_mpp, level=1),
    ):
        assert_halves_classified(class_map, 480)
        assert shapely.union_all(class_map.polygons()).equals(shapely.box(0, 0, 480, 202))
    assert set(model.map(slide_with_mpp, level=0).predictions) == {"wide"}
    assert_halves_classified(
        model.map(write_slide(tmp_path / "half.tif", make_two_class_image()[::2, ::2], mpp=1)), 120
    )


def test_unknown_scale_is_rejected(model, tmp_path):
    slide_with_mpp = write_slide(tmp_path / "stated.tif", make_two_class_image(2), mpp=0.25)
    with pytest.raises(ValueError, match=r"states no scale.*mpp=.*level=0"):
        model.map(make_two_class_image())
    with pytest.raises(ValueError, match="is neither's"):
        model.map(slide_with_mpp, mpp=3)
    model_without_mpp = copy.deepcopy(model)
    pixel_format = model.settings_.pixel_format._replace(pixel_size=None)
    model_without_mpp.trained_.plan = replace(
        model.plan_, settings=model.settings_.changed(mpp=None, pixel_format=pixel_format)
    )
    with pytest.raises(ValueError, match=r"model's scale is unknown.*mpp=.*level=0"):
        model_without_mpp.map(slide_with_mpp)
    with pytest.raises(ValueError, match=r"nor does the model.*level=0"):
        model_without_mpp.map(make_two_class_image(), mpp=0.5)
    assert_halves_classified(model_without_mpp.map(slide_with_mpp, mpp=0.5), 480)


def test_tissue_mask_excludes_background(model):
    image = np.pad(make_two_class_image(), [(0, 150), (0, 0), (0, 0)], constant_values=244)
    class_map = model.map(image, level=0, mask="tissue")
    assert shapely.union_all(class_map.polygons()).bounds == pytest.approx((0, 0, 240, 101), abs=3)
    assert class_map.predictions[class_map.labels[30, [30, 210]]].tolist() == ["fine", "wide"]


@pytest.mark.parametrize("name", ["vgcn-geo", "vgcn-gat"])
def test_predict_rejects_a_slide(tmp_path, name):
    tiles = [make_striped_image(24, 24, 6 + 6 * (i % 2), i) for i in range(8)]
    model = vgcn.VGCNClassifier(name, epochs=1).fit(tiles, [0, 1] * 4)
    with pytest.raises(ValueError, match=r"a\.svs is 240x101.*model.map"):
        model.predict([write_slide(tmp_path / "a.svs", make_two_class_image())])


def test_predict_command_writes_maps(run_directory, tmp_path, vgcn_cli):
    intact = write_slide(tmp_path / "whole.svs", make_two_class_image(2), mpp=0.25)
    (truncated := tmp_path / "cut.svs").write_bytes(intact.read_bytes()[:-5000])
    map_options = ["--map", tmp_path / "{name}.geojson", "--map", tmp_path / "{name}.png"]
    status, (result,) = vgcn_cli(
        "predict", run_directory, truncated, intact, *map_options, "--json"
    )
    assert status == 1
    assert "cut.svs is damaged" in vgcn_cli.errors
    assert [path.name for path in tmp_path.glob("cut*")] == ["cut.svs"]
    assert result["shares"] == pytest.approx({"fine": 0.5, "wide": 0.5}, abs=0.06)
    assert Image.open(tmp_path / "whole.png").width > 1000

    features = json.loads((tmp_path / "whole.geojson").read_text())["features"]
    assert len(features) == result["regions"]
    assert (
        sum(shapely.geometry.shape(feature["geometry"]).area for feature in features) == 480 * 202
    )
    properties = features[0]["properties"]
    assert properties["classification"] == {"name": "fine", "color": [31, 119, 180]}
    assert properties["measurements"]["confidence"] == properties["confidence"]


def test_geotiff_map_uses_map_coordinates(model, tmp_path):
    scene = write_slide(tmp_path / "scene.tif", make_two_class_image(), extratags=GEO_KEYS)
    model.map(scene, level=0).save(tmp_path / "a.geojson")
    document = json.loads((tmp_path / "a.geojson").read_text())
    polygons = [shapely.geometry.shape(feature["geometry"]) for feature in document["features"]]
    assert shapely.union_all(polygons).bounds == (500_000, 4_598_990, 502_400, 4_600_000)
    assert all(polygon.exterior.is_ccw for polygon in polygons)
    assert document["crs"]["properties"]["name"] == "urn:ogc:def:crs:EPSG::32632"


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_no_data_has_no_class_and_no_area(model, tmp_path, dtype):
    image = np.pad(make_two_class_image(), [(0, 70), (55, 0), (0, 0)]).astype(dtype)
    class_map = model.map(write_scene(tmp_path / "a.tif", image, nodata=0), level=0)
    np.testing.assert_array_equal(class_map.labels >= 0, image.any(axis=2))
    assert class_map.shares() == pytest.approx({"fine": 0.5, "wide": 0.5}, abs=0.06)
    assert shapely.union_all(class_map.polygons()).area == 101 * 240 * 10**2


def test_hot_pixel_does_not_change_map(model):
    image = make_two_class_image() * np.uint16(16)
    image[50, 50] = 10_000
    assert_halves_classified(model.map(image, level=0), 240)


def test_windows_use_the_training_tissue_mask():
    def make_tile_with_background(seed):
        tile = make_striped_image(48, 48, 6 + 6 * (seed % 2), seed)
        tile[: seed % 5 * 6] = 243
        return tile

    tiles, y = list(map(make_tile_with_background, range(40))), np.arange(40) % 2
    model = vgcn.VGCNClassifier(n_segments=16, epochs=5, mask="tissue", precision="fp32")
    model.fit(tiles, y)
    class_map = model.map(tiles[3], level=0)
    np.testing.assert_allclose(
        class_map.probabilities[0], model.predict_proba(tiles[3:4])[0], atol=1e-5
    )
    assert (class_map.labels[:14] == -1).all()
    padded = np.pad(tiles[0], [(0, 96), (0, 0), (0, 0)], constant_values=243)
    assert (model.map(padded, level=0).labels[60:] == -1).all()
