import numpy as np
import pytest
from rasterio import CRS, Affine
from scipy import ndimage
from skimage.draw import ellipse
from skimage.measure import regionprops_table

from vgcn import ImageInfo, InstanceMap, Place
from vgcn.instances import sums
from vgcn.io.source import ArraySource
from vgcn.storage.run_length_encoding import RunLengthArray

SKIMAGE_NAMES = {
    "area_px": "area",
    "centroid_x": "centroid-1",
    "centroid_y": "centroid-0",
    "top": "bbox-0",
    "left": "bbox-1",
    "bottom": "bbox-2",
    "right": "bbox-3",
    "perimeter_px": "perimeter",
    "major_axis_px": "axis_major_length",
    "minor_axis_px": "axis_minor_length",
    "eccentricity": "eccentricity",
    "solidity": "solidity",
    "mean_1": "intensity_mean-0",
    "mean_2": "intensity_mean-1",
}


def make_objects(mask, valid=None, **info):
    """Return the objects of ``mask``, numbered from 1, in an image with the given metadata."""
    info = ImageInfo("a", **{"full_shape": mask.shape} | info)
    source, count = ArraySource(info, mask[..., None].astype(np.uint8), valid), mask.max()
    labels = mask.astype(np.int32) - 1
    return InstanceMap(labels, np.zeros(count, int), np.ones(count), np.array(["a"]), source)


def draw_ellipse(height, width):
    mask = np.zeros((height + 10, width + 10), int)
    mask[ellipse(height / 2 + 4.5, width / 2 + 4.5, height / 2, width / 2)] = 1
    return mask


@pytest.mark.parametrize("seed", range(12))
def test_table_matches_regionprops(monkeypatch, seed):
    """Objects touch each other and the border, and have holes, specks and disjoint parts."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(20, 70, 2)
    field = ndimage.gaussian_filter(rng.normal(size=(6, *shape)), (0, seed % 4, seed % 4))
    mask = field.argmax(axis=0)
    if seed % 3:
        mask += 6 * ndimage.label(mask > 1)[0]
    image = rng.integers(0, 4000, (*shape, 2)).astype([np.uint16, np.float32][seed % 2])
    monkeypatch.setattr(sums, "STRIP_AREA", [1, 300, 2**22][seed // 4])
    objects = InstanceMap.from_label_map(mask, image)
    if seed % 2:
        objects.labels = RunLengthArray([objects.labels])
    names = {name.split("-")[0] for name in SKIMAGE_NAMES.values()}
    expected, table = regionprops_table(mask, image, [*names, "orientation"]), objects.table
    for column, name in SKIMAGE_NAMES.items():
        np.testing.assert_allclose(table[column], expected[name], 1e-6, 1e-5, err_msg=column)
    differences = np.sin(table["orientation_rad"] - expected["orientation"])
    is_off_diagonal = ~np.isclose(abs(expected["orientation"]), np.pi / 4)  # Or else a circle.
    np.testing.assert_allclose(differences[is_off_diagonal], 0, atol=1e-6)
    border_ids = np.r_[objects.label_map[[0, -1]].ravel(), objects.label_map[:, [0, -1]].ravel()]
    np.testing.assert_array_equal(table["touches_border"], np.isin(table["id"], border_ids))


def test_no_data_counts_as_border_and_not_as_area():
    mask = np.pad([[1, 0, 0, 2]], 2)
    valid = np.ones(mask.shape, bool)
    valid[:, 1] = False
    objects = make_objects(mask, valid, pixel_size=100)
    assert objects.table["touches_border"].tolist() == [True, False]
    assert (objects.valid_area, objects.area_unit) == (pytest.approx(0.35), "mm2")
    assert objects.densities == {"a": pytest.approx(2 / 0.35)}


@pytest.mark.parametrize(
    ("info", "unit"),
    [
        ({"pixel_size": 2**0.5, "pixel_aspect": 2}, "um"),
        ({"place": Place(Affine(1, 0, 500_000, 0, -2, 4e6), CRS.from_epsg(32632))}, "m"),
        ({"place": Place(Affine(2, 0, 0, 0, -4, 8_399_738), CRS.from_epsg(3857))}, "m"),
        ({"place": Place(Affine(1.795e-5, 0, 9, 0, -1.795e-5, 60), CRS.from_epsg(4326))}, "m"),
    ],
)
def test_physical_units_account_for_non_square_pixels(info, unit):
    """Each pixel is 1 wide and 2 high, so the ellipse is a circle with a diameter of 200."""
    mask = draw_ellipse(100, 200)
    if place := info.get("place"):
        info = info | {"pixel_size": place.pixel_size(*mask.shape)}
    objects = make_objects(mask, **info)
    table = objects.table
    assert table[f"area_{unit}2"] == pytest.approx(np.pi * 100**2, rel=0.01)
    assert table[f"major_axis_{unit}"] == pytest.approx(200, rel=0.01)
    assert table[f"minor_axis_{unit}"] == pytest.approx(200, rel=0.01)
    assert table[f"perimeter_{unit}"] == pytest.approx(np.pi * 200, rel=0.09)
    assert table["eccentricity"] < 0.1
    assert objects.valid_area == pytest.approx(2 * mask.size / {"um": 1e6, "m": 1e4}[unit], 0.01)
    if place:
        assert (*table["map_x"], *table["map_y"]) == pytest.approx(place.transform @ (105, 55))


def test_downscaled_labels_are_reported_at_full_resolution():
    objects = make_objects(draw_ellipse(20, 30), full_shape=(90, 160))
    expected = InstanceMap.from_label_map(objects.label_map, objects.label_map).table
    for column in ("area_px", "centroid_x", "centroid_y", "left", "top", "right", "bottom"):
        assert objects.table[column] == pytest.approx(expected[column])
    assert objects.table["major_axis_px"] == pytest.approx(expected["major_axis_px"], rel=0.01)
    window = objects.read_labels((7, 9, 101, 50))
    np.testing.assert_array_equal(window, objects.label_map[9:50, 7:101])


@pytest.mark.parametrize("min_area", [3, "3px", "0.03um2", "0.03 µm²", "3e-8mm^2"])
def test_filter_by_area(min_area):
    objects = make_objects(np.array([[1, 1, 2, 2, 2, 3]]), pixel_size=0.1).filter(min_area=min_area)
    assert objects.label_map.tolist() == [[0, 0, 1, 1, 1, 0]]
    assert (objects.table["id"].tolist(), objects.table["mean_1"].tolist()) == ([1], [2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"min_area": "20um2"}, "states no pixel size"),
        ({"min_area": "20um"}, "must be an area such as"),
        ({"min_area": -1}, "must be a number"),
        ({"keep": [0]}, "keep must be 1 booleans"),
    ],
)
def test_filter_rejects_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_objects(np.ones((2, 2), int)).filter(**arguments)


def test_labels_must_match_the_object_count():
    with pytest.raises(ValueError, match="no pixel of the object at index 0"):
        _ = make_objects(np.array([[2]])).table
    objects = make_objects(np.array([[1, 0]]))
    objects.labels[0, 1] = 1
    with pytest.raises(ValueError, match="labels has the index 1"):
        _ = objects.table
