"""Tests of georeferenced files, with rasterio and pyogrio as references."""

import json

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

import vgcn
from tests.synthetic_images import UTM, count_connected_components, make_blob_image, write_scene
from vgcn.io import source
from vgcn.io.images import open_source, read_image

SINUSOIDAL = "+proj=sinu +lon_0=0 +R=6371007.181 +units=m +no_defs"


@pytest.mark.parametrize("side", [40, 200])
@pytest.mark.parametrize(
    "invalid_marker", [-9999, np.nan, "undeclared NaN", "masked array", "GDAL mask"]
)
def test_single_invalid_pixel_has_only_local_effect(tmp_path, side, invalid_marker):
    image, path = (make_blob_image(side, side) / 255).astype("f4"), tmp_path / "a.tif"
    expected, corrupted = vgcn.image_to_graph(image, 30), image.copy()
    corrupted[17, 23] = (
        np.nan
        if invalid_marker == "undeclared NaN"
        else 7e7
        if isinstance(invalid_marker, str)
        else invalid_marker
    )
    image_input = write_scene(
        path, corrupted, nodata=None if isinstance(invalid_marker, str) else invalid_marker
    )
    if invalid_marker == "masked array":
        image_input = np.ma.masked_greater(corrupted, 2)
    elif invalid_marker == "GDAL mask":
        with rasterio.open(path, "r+") as scene:
            scene.write_mask(corrupted[..., 0] < 2)
    graph = vgcn.image_to_graph(image_input, 30)
    assert np.argwhere(graph.labels < 0).tolist() == [[17, 23]]
    assert (graph.labels == expected.labels).mean() > 0.98
    assert_allclose(graph.x, expected.x, atol=0.03)
    assert_array_equal(vgcn.images_to_graphs([image_input], None, 30)[0].x, graph.x)


@pytest.mark.parametrize("in_strips", [False, True])
@pytest.mark.parametrize(("dtype", "nodata"), [("u1", 0), ("i2", -32768), ("f4", -3.4e38)])
def test_no_data_border_is_ignored(tmp_path, monkeypatch, dtype, nodata, in_strips):
    y, x = np.mgrid[:600, :300]
    valid = (x + y / 3 > 90) & (y < 570) & (x % 97 != 50)
    image = np.where(valid[..., None], make_blob_image(600, 300), np.array(nodata, dtype))
    path = write_scene(tmp_path / "a.tif", image, nodata=nodata, tiled=True)
    if in_strips:
        monkeypatch.setattr(source, "MAX_IN_MEMORY_PIXELS", 0)
        monkeypatch.setattr(source, "MAX_STRIP_VALUES", 1)
    graph = vgcn.image_to_graph(path, 60)
    labels = np.asarray(graph.labels)
    assert_array_equal(labels >= 0, valid)
    assert in_strips or count_connected_components(labels) == 60
    means = [image[labels == i].mean(axis=0, dtype=float) / 255 for i in range(graph.num_nodes)]
    assert_allclose(graph.x[:, :3], means, atol=1e-5)


def test_no_data_in_one_band_invalidates_int16_but_not_uint8(tmp_path):
    for dtype, nodata, invalid_count in [("u1", 0, 0), ("i2", -9999, 1)]:
        image = make_blob_image().astype(dtype)
        image[3, 4, 1] = nodata
        labels = vgcn.segment(write_scene(tmp_path / "a.tif", image, nodata=nodata))
        assert (labels < 0).sum() == invalid_count


def test_scene_without_valid_pixels_error_names_file(tmp_path):
    path = write_scene(tmp_path / "sea.tif", np.zeros((9, 9), "u1"), nodata=0)
    with pytest.raises(ValueError, match=r"sea\.tif has no valid pixels"):
        vgcn.image_to_graph(path)


def test_resampling_ignores_invalid_pixels(tmp_path):
    image = np.full((60, 60), 700, "i2")
    image[:, :20] = -9999
    graph = vgcn.image_to_graph(write_scene(tmp_path / "a.tif", image, nodata=-9999), 4, mpp="20m")
    assert_array_equal(graph.labels >= 0, np.tile(np.arange(30) >= 10, (30, 1)))
    assert_allclose(graph.x[:, 0], 700 / 4095, atol=1e-5)


def test_infrared_is_not_alpha(tmp_path):
    image = make_blob_image(channels=4)
    image[:20, :, 3] = 0  # Water.
    with rasterio.open(path := write_scene(tmp_path / "a.tif", image)) as scene:
        assert scene.colorinterp[3] == ColorInterp.alpha
    assert_array_equal(read_image(path), image)
    assert vgcn.segment(path).min() == 0


@pytest.mark.parametrize(("dtype", "opaque_alpha"), [("u1", 255), ("u2", 255), ("u2", 65535)])
def test_scene_alpha_becomes_validity_mask(tmp_path, dtype, opaque_alpha):
    mask = np.tri(28, dtype=bool)
    path = write_scene(
        tmp_path / "a.tif", np.dstack([make_blob_image(), opaque_alpha * mask]).astype(dtype)
    )
    with rasterio.open(path, "r+") as scene:
        scene.colorinterp = [*[ColorInterp.gray] * 3, ColorInterp.alpha]
    graph = vgcn.image_to_graph(path)
    assert_array_equal(graph.labels >= 0, mask)
    assert_allclose(graph.x, vgcn.image_to_graph(make_blob_image(), mask=mask).x, atol=1e-6)


def test_palette_is_converted_to_rgb(tmp_path):
    with rasterio.open(path := write_scene(tmp_path / "a.tif", np.uint8([[0, 1]])), "r+") as scene:
        scene.write_colormap(1, {0: (9, 8, 7, 255), 1: (1, 2, 3, 255)})
    assert read_image(path).tolist() == [[[9, 8, 7], [1, 2, 3]]]


@pytest.mark.parametrize(
    ("crs", "cell_size", "origin", "options", "metres"),
    [
        ("EPSG:32632", 10, (500_000, 4_600_000), {}, 10),
        ("EPSG:6539+6360", 1, (1_000_000, 200_000), {}, 0.3048),
        ("EPSG:2263", 1, (1_000_000, 200_000), {"geotiff_version": "1.1"}, 0.3048),
        ("EPSG:3857", 20, (1_000_000, 8_399_738), {}, 10.02),  # At 60 degrees north.
        ("EPSG:4326", 1e-4, (179.999, 0), {}, 11.09),
        (SINUSOIDAL, 463.3, (1e6, 5e6), {}, 463.3),
        ("+proj=eqc +R=3396190 +units=m", 6, (0, 0), {}, 6),  # Mars.
        (None, 3, (0, 0), {}, None),
    ],
)
def test_pixel_size_is_ground_distance(tmp_path, crs, cell_size, origin, options, metres):
    transform = Affine(cell_size, 0, origin[0], 0, -cell_size, origin[1])
    path = write_scene(
        tmp_path / "a.tif", make_blob_image(20, 20), crs=crs, transform=transform, **options
    )
    assert open_source(path).pixel_size == (metres and pytest.approx(metres * 1e6, rel=1e-3))


CORNERS = [(0, 0), (0, 60), (40, 0), (40, 60)]
GEOREFERENCES = [
    UTM,
    {"crs": SINUSOIDAL, "transform": Affine(463.3, 0, 1e6, 0, -463.3, 5e6)},
    {"crs": "EPSG:6539+6360", "transform": Affine(1, 0.3, 1e6, 0.3, -1, 2e5)},
    {"crs": "EPSG:4326", "transform": Affine(1e-3, 0, 11, 0, -1e-3, 48)},
    {
        "crs": "EPSG:3035",
        "transform": Affine(30, 0, 4.3e6, 0, -30, 3e6),
    },  # Northing comes first_feature.
    {
        "crs": "EPSG:32632",
        "gcps": [GroundControlPoint(r, c, 5e5 + 9 * c + r, 4.6e6 - 9 * r) for r, c in CORNERS],
    },
]


@pytest.mark.parametrize("georeference", GEOREFERENCES)
@pytest.mark.parametrize("options", [[], ["--working-size", 24.5]])
def test_exported_polygons_align_with_raster(tmp_path, vgcn_cli, georeference, options):
    path = write_scene(tmp_path / "a.tif", make_blob_image(40, 60), **georeference)
    assert vgcn_cli("graph", path, "-o", tmp_path / "a.geojson", *options)[0] == 0
    metadata, _, shapes, _ = pyogrio.raw.read(tmp_path / "a.geojson")
    assert {"mean_1", "mean_3", "pos_x"} < set(metadata["fields"])
    hull_points = shapely.get_coordinates(shapely.union_all(shapely.from_wkb(shapes)).convex_hull)
    with rasterio.open(path) as scene:
        crs = scene.crs or scene.gcps[1]
        corners = rasterio.transform.xy(
            georeference.get("gcps") or scene.transform, *np.transpose(CORNERS), offset="ul"
        )
    actual, expected = (
        shapely.multipoints(
            np.transpose(warp.transform(source_crs, "EPSG:4326", *points))
        ).convex_hull
        for source_crs, points in [(metadata["crs"], hull_points.T), (crs, corners)]
    )
    assert actual.symmetric_difference(expected).area < 1e-3 * expected.area
    first_feature = json.loads((tmp_path / "a.geojson").read_text())["features"][0]
    assert shapely.geometry.shape(first_feature["geometry"]).convex_hull.contains(
        shapely.Point(first_feature["properties"]["pos"])
    )


def test_world_file_georeferences_plain_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", make_blob_image())
    (tmp_path / "a.tfw").write_text("2\n0\n0\n-2\n101\n499\n")
    assert open_source(tmp_path / "a.tif").info.place.to_map(np.zeros((1, 2))).tolist() == [
        [100, 500]
    ]


def test_overviews_are_levels(tmp_path):
    with rasterio.open(
        path := write_scene(tmp_path / "a.tif", make_blob_image(128, 128)), "r+"
    ) as scene:
        scene.build_overviews([2, 4])
    with rasterio.open(path, overview_level=1) as scene:
        expected = scene.read().transpose(1, 2, 0)
    for options in ({"level": 2}, {"mpp": "40m"}):
        assert_array_equal(vgcn.image_to_graph(path, **options).image, expected)


@pytest.mark.parametrize("georeferenced", [False, True])
@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_jpeg_with_a_plane_per_band(tmp_path, georeferenced):
    georeference = {} if georeferenced else {"crs": None, "transform": None}
    path = write_scene(
        tmp_path / "a.tif",
        make_blob_image(64, 64),
        compress="jpeg",
        interleave="band",
        **georeference,
    )
    with rasterio.open(path) as scene:
        assert_array_equal(read_image(path), scene.read().transpose(1, 2, 0))


def test_subsampled_ycbcr_without_jpeg(tmp_path):
    # Each block of 2x2 is stored as four lumas, then Cb and Cr. 128 is neutral chroma.
    blocks = np.uint8([[10, 20, 30, 40, 128, 128], [50, 60, 70, 80, 128, 128]] * 2)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, blocks.reshape(2, 4, 3), photometric="ycbcr", subsampling=(1, 1))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag, value in {"YCbCrSubSampling": (2, 2), "ImageLength": 4, "RowsPerStrip": 4}.items():
            tiff.pages[0].tags[tag].overwrite(value)
    assert read_image(path)[:2, :, 1].tolist() == [[10, 20, 50, 60], [30, 40, 70, 80]]


@pytest.mark.parametrize("size_fraction", [0.3, 0.9])
def test_truncated_scene_error_names_file(tmp_path, size_fraction):
    path = write_scene(tmp_path / "cut.tif", make_blob_image(300, 300))
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"cut\.tif is damaged or truncated"):
        read_image(path)


def test_geojson_mask_without_crs_uses_scene_crs(tmp_path):
    path = write_scene(tmp_path / "a.tif", make_blob_image(40, 60))
    (tmp_path / "m.geojson").write_text(
        shapely.to_geojson(shapely.box(500_100, 4_599_800, 500_400, 4_599_950))
    )
    expected = np.zeros((40, 60), bool)
    expected[5:20, 10:40] = True
    np.testing.assert_array_equal(vgcn.segment(path, 4, mask=tmp_path / "m.geojson") >= 0, expected)
