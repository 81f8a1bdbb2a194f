"""The class areas, area fractions and out-of-distribution regions of a `ClassMap`."""

import csv
import json

import numpy as np
import pytest
import rasterio
import shapely
from rasterio import warp

from tests.synthetic_images import make_striped_image, write_scene, write_slide
from vgcn.io.georeference import Place
from vgcn.prediction.classmap import ClassMap
from vgcn.prediction.ood_detection import Assessment

FINE_STRIPES = make_striped_image(51, 75, 6)


def make_two_class_map(height=4, width=6, **attributes):
    """Return a map with class a in the upper half and class b in the lower half."""
    labels = np.repeat([0, 1], height * width // 2).reshape(height, width)
    image = np.zeros((height, width, 3), np.uint8)
    attributes = {"steps": (1, 1), "shape": (height, width)} | attributes
    return ClassMap(np.array(["a", "b"]), np.eye(2), labels, image, **attributes)


def test_areas_account_for_partial_edge_pixels():
    class_map = make_two_class_map(steps=(4, 4), shape=(13, 22), pixel_size=100)
    assert class_map.area_unit == "mm2"
    assert class_map.areas() == pytest.approx({"a": 0.8 * 2.2, "b": 0.5 * 2.2})
    assert class_map.shares() == pytest.approx({"a": 8 / 13, "b": 5 / 13})


def test_areas_are_none_without_pixel_size():
    class_map = make_two_class_map()
    assert (class_map.areas(), class_map.area_unit, class_map.unfamiliar_share()) == (
        None,
        None,
        None,
    )
    assert class_map.shares() == {"a": 0.5, "b": 0.5}


@pytest.mark.parametrize(
    ("epsg", "step", "corner"),
    [
        (32632, 10, (500_000, 4_600_000)),
        (3857, 2000, (0, 8_400_000)),  # Web Mercator at 60° north, and on the equator.
        (3857, 20, (0, 0)),
        (4326, 0.02, (10, 70)),
        (2263, 30, (1_000_000, 200_000)),  # In survey feet.
    ],
)
def test_areas_match_equal_area_projection(epsg, step, corner):
    transform = rasterio.Affine(step, 0, corner[0], 0, -step, corner[1])
    place = Place(transform, rasterio.CRS.from_epsg(epsg))
    class_map = make_two_class_map(100, 60, place=place, pixel_size=place.pixel_size(100, 60))

    def to_equal_area_crs(points):
        return np.column_stack(warp.transform(place.crs, "EPSG:6933", *points.T))

    outlines = shapely.transform(shapely.segmentize(class_map.polygons(), step), to_equal_area_crs)
    assert class_map.area_unit == "ha"
    assert [*class_map.areas().values()] == pytest.approx(shapely.area(outlines) / 1e4, rel=1e-3)


def test_pixel_width_is_measured_along_rows():
    """At 60° north, a degree of longitude is 55.8 km, and one of latitude twice that."""
    place = Place(rasterio.Affine(0.001, 0, 10, 0, -0.001, 60.001), rasterio.CRS.from_epsg(4326))
    assert place.pixel_width(2, 2) == pytest.approx(55.8e6, rel=1e-3)


def test_pixel_size_comes_from_file_argument_or_model(model, tmp_path):
    def measure_pixel_size(image, **read_options):
        return np.sqrt(1e6 * sum(model.map(image, **read_options).areas().values()) / (51 * 75))

    assert measure_pixel_size(
        write_slide(tmp_path / "a.tif", FINE_STRIPES, mpp=0.25)
    ) == pytest.approx(0.25)
    assert measure_pixel_size(FINE_STRIPES, mpp=0.4) == pytest.approx(0.4)
    assert measure_pixel_size(FINE_STRIPES, level=0) == pytest.approx(0.5)


def test_region_is_unfamiliar_by_majority_of_windows(model, monkeypatch):
    flags = np.random.default_rng(0).random((3, 5)) < 0.5
    assessment = Assessment(np.tile([0.2, 0.8], (15, 1)), flags.ravel())
    monkeypatch.setattr(type(model), "assess", lambda *_: assessment)
    class_map = model.map(FINE_STRIPES[:48, :72], level=0)
    unfamiliar_counts, window_counts = np.zeros((2, 48, 72))
    for (row, column), flag in np.ndenumerate(flags):
        window = np.s_[12 * row : 12 * row + 24, 12 * column : 12 * column + 24]
        unfamiliar_counts[window] += flag
        window_counts[window] += 1
    region_masks = [class_map.labels == region for region in range(len(class_map.probabilities))]
    expected = np.array(
        [2 * unfamiliar_counts[mask].sum() > window_counts[mask].sum() for mask in region_masks]
    )
    np.testing.assert_array_equal(class_map.unfamiliar, expected)
    assert 0 < class_map.unfamiliar_share() == pytest.approx(expected[class_map.labels].mean())
    assert class_map.shares() == {"fine": 0, "wide": 1}

    assessment = assessment._replace(unfamiliar=None)
    monkeypatch.setattr(model.trained_, "ood_detector", None)
    assert model.map(FINE_STRIPES[:48, :72], level=0).unfamiliar is None


def test_unfamiliar_region_keeps_its_class_and_is_hatched(tmp_path):
    class_map = make_two_class_map(unfamiliar=np.array([False, True]), pixel_size=100)
    for name in ("a.geojson", "a.svg"):
        class_map.save(tmp_path / name)
    _, second = (
        feature["properties"]
        for feature in json.loads((tmp_path / "a.geojson").read_text())["features"]
    )
    assert (second["class"], second["unfamiliar"]) == ("b", True)
    assert second["probabilities"] == {"a": 0, "b": 1}
    assert second["measurements"] == {"confidence": 1, "p_a": 0, "p_b": 1, "unfamiliar": 1}
    svg = (tmp_path / "a.svg").read_text(encoding="utf-8")
    for part in ("<pattern", "unfamiliar, 50.0%", "b, 50.0%, 0.12 mm²", "200 µm"):
        assert part in svg

    make_two_class_map().save(tmp_path / "a.svg")
    assert "<pattern" not in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_predict_command_reports_fractions_and_areas(run_directory, tmp_path, vgcn_cli):
    scene = write_scene(tmp_path / "scene.tif", FINE_STRIPES)
    slide = write_slide(tmp_path / "slide.tif", FINE_STRIPES, mpp=2)
    command = (
        "predict",
        run_directory,
        scene,
        slide,
        "--level",
        0,
        "--map",
        tmp_path / "{name}.geojson",
    )
    _, lines = vgcn_cli(*command, "-o", tmp_path / "shares.csv")
    assert "of the area is unfamiliar" in lines[0]
    assert [line.split() for line in lines[1:3]] == [
        ["fine", "100.0%", "38.25", "ha"],
        ["wide", "0.0%", "0", "ha"],
    ]
    rows = list(csv.DictReader((tmp_path / "shares.csv").read_text().splitlines()))
    assert [(row["unit"], float(row["share_fine"]), float(row["area_fine"])) for row in rows] == [
        ("ha", 1, pytest.approx(38.25)),
        ("mm2", 1, pytest.approx(0.0153)),
    ]
    result, _ = vgcn_cli(*command, "--overwrite", "--json")[1]
    assert (result["areas"], result["area_unit"]) == (
        pytest.approx({"fine": 38.25, "wide": 0}),
        "ha",
    )
    assert result["unfamiliar_share"] == float(rows[0]["unfamiliar_share"])
