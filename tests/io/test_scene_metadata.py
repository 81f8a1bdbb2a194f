"""Tests of sidecars, scales, band order and undeclared no-data."""

import subprocess
import sys

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.enums import ColorInterp

import vgcn
from tests.synthetic_images import make_blob_image, write_scene
from vgcn.io.images import open_source
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.storage.cache_keys import compute_job_key

IMAGE = make_blob_image(48, 60).clip(20, 230)
LEGACY_SETTINGS = vgcn.GraphSettings(algorithm_version=6)
Y, X = np.mgrid[:48, :60]


def read_preprocessed(path, **options):
    return open_preprocessed_image(path, vgcn.GraphSettings(**options)).read()


def write_tagged_scene(path, image, **attributes):
    with rasterio.open(write_scene(path, image, photometric="minisblack"), "r+") as scene:
        for name, value in attributes.items():
            setattr(scene, name, value)
    return path


@pytest.mark.parametrize(
    "names", ["a.png a.pgw", "a.jpg a.jgw", "a.jpeg a.wld", "a.tiff a.tiffw", "A.PNG A.PGW"]
)
def test_world_file_and_prj_georeference_an_image(tmp_path, names):
    path, world_file = (tmp_path / name for name in names.split())
    Image.fromarray(IMAGE).save(path)
    expected = vgcn.read_image(path)
    world_file.write_text("10\n0\n0\n-10\n500005\n4599995\n")
    path.with_suffix(".prj").write_text(rasterio.CRS.from_epsg(32632).to_wkt())
    source = open_source(path)
    assert source.info.place.to_map(np.zeros((1, 2))).tolist() == [[500_000, 4_600_000]]
    assert source.pixel_size == 10e6
    assert abs(source.read().pixels - expected.astype(int)).mean() < 1
    assert open_preprocessed_image(path, LEGACY_SETTINGS).pixel_size is None


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_no_data_in_a_sidecar_applies_and_changes_the_cache_key(tmp_path, name):
    Image.fromarray(grey := IMAGE[..., 0]).save(path := tmp_path / name)
    key = compute_job_key([path], None)
    band = f'<PAMRasterBand band="1"><NoDataValue>{grey[0, 0]}</NoDataValue></PAMRasterBand>'
    (tmp_path / f"{name}.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert_array_equal(read_preprocessed(path).valid, grey != grey[0, 0])
    assert compute_job_key([path], None) != key
    assert read_preprocessed(path, algorithm_version=6).valid is None


def test_scale_and_offset_give_physical_values(tmp_path):
    stored = IMAGE.astype(np.uint16)
    paths = [
        write_tagged_scene(tmp_path / "a.tif", 10 * stored, scales=[1e-4] * 3),
        write_tagged_scene(
            tmp_path / "b.tif",
            (stored * (10, 20, 40) + 1000).astype(np.uint16),
            scales=[1e-4, 5e-5, 2.5e-5],
            offsets=[-0.1, -0.05, -0.025],
        ),
    ]
    for path in paths:
        actual = read_preprocessed(path, bands=(3, 1)).pixels
        assert_allclose(actual, IMAGE[..., [2, 0]] / 1000, atol=1e-6)
    graphs = vgcn.images_to_graphs(paths, None, 9, method="grid")
    assert_allclose(graphs[0].x, graphs[1].x, atol=1e-4)
    assert_array_equal(read_preprocessed(paths[0], algorithm_version=6).pixels, 10 * stored)


def test_blue_green_red_is_read_as_rgb(tmp_path):
    colours = [ColorInterp.blue, ColorInterp.green, ColorInterp.red]
    path = write_tagged_scene(tmp_path / "a.tif", IMAGE[..., ::-1], colorinterp=colours)
    assert_array_equal(vgcn.image_to_graph(path).x, vgcn.image_to_graph(IMAGE).x)
    for options in ({"algorithm_version": 6}, {"bands": (1, 2, 3)}):
        assert_array_equal(read_preprocessed(path, **options).pixels, IMAGE[..., ::-1])


@pytest.mark.parametrize(
    ("attribute", "values"),
    [
        ("descriptions", ["B02", "B03", "B04", "B08"]),
        ("descriptions", ["DAPI", "CD3", "CD8", "PanCK"]),
        ("colorinterp", [ColorInterp[name] for name in ("blue", "green", "red", "undefined")]),
    ],
)
@pytest.mark.parametrize("bands", [None, (4, 1)])
def test_named_bands_follow_the_first_image(tmp_path, attribute, values, bands):
    cube = make_blob_image(channels=4) * np.uint16([3, 5, 7, 11])
    paths = [
        write_tagged_scene(
            tmp_path / f"{order[0]}.tif",
            cube[..., order],
            **{attribute: [values[i] for i in order]},
        )
        for order in ([0, 1, 2, 3], [2, 3, 1, 0])
    ]
    graphs = vgcn.images_to_graphs(paths, None, 9, bands=bands)
    assert_array_equal(graphs[0].x, graphs[1].x)


def test_bands_apply_to_scenes_with_three_and_four_bands(tmp_path):
    images = IMAGE, np.dstack([IMAGE, IMAGE[..., 0]])
    paths = [write_scene(tmp_path / f"{i}.tif", image) for i, image in enumerate(images)]
    graphs = vgcn.images_to_graphs(paths, None, 9, bands="1,2,3")
    assert_array_equal(graphs[0].x, graphs[1].x)


@pytest.mark.parametrize(
    ("dtype", "fill"), [("u1", 255), ("u1", 0), ("u2", 65535), ("i2", -9999), ("f4", -3.4e38)]
)
@pytest.mark.parametrize(
    "valid", [X >= 20, Y < 32, X + Y < 65, (abs(X - 29.5) < 27) & (abs(Y - 23.5) < 21)]
)
def test_undeclared_border_is_excluded(tmp_path, caplog, dtype, fill, valid):
    image = np.where(valid[..., None], IMAGE.astype(dtype), np.array(fill, dtype))
    path = write_scene(tmp_path / "a.tif", image)
    assert_array_equal(read_preprocessed(path).valid, valid)
    assert "nodata" in caplog.text
    for options in ({"nodata": "none"}, {"algorithm_version": 6}):
        assert read_preprocessed(path, **options).valid is None


def test_saturated_cloud_in_a_corner_is_kept(tmp_path):
    cloud = 900 * np.exp(-(X**2 + Y**2) / 300)
    image = (255 - (255 - IMAGE) * (1 - cloud / 255).clip(0)[..., None] ** 2).round().astype("u1")
    assert (image[0, :16] == 255).all()
    assert read_preprocessed(write_scene(tmp_path / "a.tif", image)).valid is None


@pytest.mark.parametrize(
    ("dtype", "fill", "nodata"),
    [("u1", 7, 7), ("i2", -1, "-1"), ("f4", -3.4028235e38, -3.402823e38), ("f4", np.nan, np.nan)],
)
def test_nodata_option_masks_an_array(dtype, fill, nodata):
    image = IMAGE.astype(dtype)
    image[10:20, 10:20] = fill
    assert (vgcn.segment(image, 9, nodata=nodata) < 0).sum() == 100


def test_nodata_is_stored_with_the_model(tmp_path, vgcn_cli):
    image, scribbles = IMAGE.copy(), np.full((48, 60), -1)
    image[20:30], scribbles[5, :20], scribbles[40, 40:] = 7, 0, 1
    model = vgcn.VGCNSegmenter(backbone="none", nodata=7).fit(image, scribbles)
    model.save(tmp_path / "run")
    assert vgcn.load_model(tmp_path / "run").predict(image).mask.sum() == 600
    image[20:30], image[:5] = IMAGE[20:30], 9
    tifffile.imwrite(tmp_path / "a.tif", image)
    arguments = "predict", tmp_path / "run", tmp_path / "a.tif", "--nodata", 9, "--mpp", "1mm"
    assert sum(vgcn_cli(*arguments, "--json")[1][0]["areas"].values()) == pytest.approx(43 * 60)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks safely.")
def test_forked_child_reads_a_scene_after_its_parent(tmp_path):
    path = write_scene(tmp_path / "a.tif", make_blob_image(600, 600), tiled=True, compress="lzw")
    script = f"""
import os, signal, sys
from vgcn.io.images import open_source
open_source({str(path)!r}, threads=2).read()
if not os.fork():
    signal.alarm(10)
    open_source({str(path)!r}, threads=2).read()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_segmenter_follows_band_names_and_training_pixel_size(tmp_path):
    scribbles = np.full((48, 60), -1)
    scribbles[5, :20], scribbles[40, 40:] = 0, 1
    names = ["B3", "B4", "B8"]
    paths = [
        write_tagged_scene(tmp_path / f"{step}.tif", IMAGE[..., ::step], descriptions=names[::step])
        for step in (1, -1)
    ]
    expected, actual = (
        vgcn.VGCNSegmenter(backbone="none", mpp="10m", random_state=0).fit(images, [scribbles] * 2)
        for images in (paths[:1] * 2, paths)
    )
    assert_allclose(actual.predict_proba(paths[1]), expected.predict_proba(paths[0]), atol=1e-4)
    assert sum(actual.map(IMAGE).areas().values()) == pytest.approx(48 * 60 / 100)


def test_segmenter_trains_on_many_bands():
    rng, expected = np.random.default_rng(0), (X >= 30).astype(int)
    cube = rng.uniform(500, 3000, (2, 121))[expected] + rng.normal(0, 100, (48, 60, 121))
    scribbles = np.where((Y == 24) & (abs(X - 30) > 8), expected, -1)
    model = vgcn.VGCNSegmenter(backbone="none", channel_axis=-1).fit(cube.astype("u2"), scribbles)
    assert (model.predict(cube.astype("u2")) == expected).mean() > 0.97


def test_stream_follows_channel_axis():
    frames = np.stack([make_blob_image(16, 20, seed=seed).transpose(2, 0, 1) for seed in range(4)])
    model = vgcn.VGCNClassifier(epochs=1, backbone="none", channel_axis=-3).fit(frames, [0, 1] * 2)
    actual = [frame.probabilities for frame in model.stream(frames)]
    assert_allclose(actual, model.predict_proba(frames), atol=1e-2)
