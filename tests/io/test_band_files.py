"""Tests of scenes with one file per band, and of stacked dates."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import Affine

import vgcn
from tests.synthetic_images import make_blob_image, write_scene
from vgcn.annotations.load import load_annotated_dataset
from vgcn.datasets.directories import find_images
from vgcn.io.images import open_source
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.storage.cache_keys import compute_job_key
from vgcn.storage.outputs import check_outputs

CUBE = make_blob_image(36, 48, channels=4).astype(np.uint16) * 9 + 1
JP2_OPTIONS = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}


def write_band(path, pixels, metres=10, east=500_000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    options |= JP2_OPTIONS if path.suffix == ".jp2" else {}
    transform = Affine(metres, 0, east, 0, -metres, 4_600_000)
    return write_scene(path, pixels, transform=transform, **options)


def write_bands(directory, template, bands, cube=CUBE):
    return [
        write_band(directory / template.format(band), cube[..., index])
        for index, band in enumerate(bands)
    ]


@pytest.mark.parametrize(
    ("template", "bands", "auxiliary_name", "scene_name"),
    [
        ("T33_2024_{}.jp2", "B02 B08 B8A B11", "T33_2024_TCI.jp2", "T33_2024"),
        ("LC08_T1_{}.TIF", "SR_B2 SR_B3 SR_B4 ST_B10", "LC08_T1_QA_PIXEL.TIF", "LC08_T1"),
        ("LE07_{}.TIF", "B5 B6_VCID_1 B6_VCID_2 B7", "LE07_BQA.TIF", "LE07"),
        ("LT05_sr_band{}.tif", "1 2 9 10", "LT05_pixel_qa.tif", "LT05"),
        ("HLS.S30.v2.0.{}.tif", "B02 B03 B04 B05", "HLS.S30.v2.0.Fmask.tif", "HLS.S30.v2.0"),
        ("{}.tif", "blue green red nir", "scl.tif", "item"),
        ("L2A_{}_(Raw).tiff", "B02 B03 B04 B08", "L2A_True_color.tiff", "L2A_(Raw)"),
    ],
)
def test_band_files_are_one_scene(tmp_path, template, bands, auxiliary_name, scene_name):
    directory = tmp_path / "item"
    write_bands(directory, template, bands.split())
    write_band(directory / auxiliary_name, CUBE[..., 0])
    (scene,) = find_images(tmp_path)
    assert scene.stem == scene_name
    assert_array_equal(vgcn.read_image(scene), CUBE)
    expected = vgcn.image_to_graph(write_scene(tmp_path / "stack.tif", CUBE), 9)
    assert_array_equal(vgcn.image_to_graph(directory, 9).x, expected.x)


def test_red_green_and_blue_files_are_an_rgb_image(tmp_path):
    write_bands(tmp_path / "a", "{}.tif", ["red", "green", "blue"])
    expected = vgcn.image_to_graph(
        write_scene(tmp_path / "a.tif", CUBE[..., :3], photometric="rgb")
    )
    assert_array_equal(vgcn.image_to_graph(tmp_path / "a").x, expected.x)


def test_similar_names_are_not_bands(tmp_path):
    for index, name in enumerate(("B1", "B2")):
        tifffile.imwrite(tmp_path / f"well_{name}.tif", CUBE[..., 0])
        write_band(tmp_path / f"tile_{name}.tif", CUBE[..., 0], east=500_000 + 480 * index)
        write_band(tmp_path / f"colour_{name}.tif", CUBE)
    assert find_images(tmp_path) == sorted(tmp_path.iterdir())


@pytest.fixture(scope="module")
def sentinel_product(tmp_path_factory):
    """Return a level 2A product, and its bands at 10 m."""
    product = tmp_path_factory.mktemp("download") / "S2A_MSIL2A.SAFE"
    granule = product / "GRANULE/L2A_T33"
    for index, band, metres in [(0, 2, 10), (0, 2, 20), (1, 3, 10), (2, 5, 20), (3, 9, 60)]:
        path = granule / f"IMG_DATA/R{metres}m/T33_B0{band}_{metres}m.jp2"
        write_band(path, CUBE[:: metres // 10, :: metres // 10, index], metres)
    write_band(granule / "IMG_DATA/R20m/T33_SCL_20m.jp2", CUBE[::2, ::2, 0], 20)
    write_bands(granule / "QI_DATA", "MSK_DETFOO_{}.jp2", ["B02", "B03"])
    entries = "".join(
        f'<BOA_ADD_OFFSET band_id="{index}">-1000</BOA_ADD_OFFSET>'
        f'<Spectral_Information bandId="{index}" physicalBand="B{band}"/>'
        for index, band in [(1, 2), (2, 3), (4, 5), (9, 9)]
    )
    (product / "MTD_MSIL2A.xml").write_text(
        f"<Product><BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>{entries}</Product>"
    )
    planes = [
        CUBE[::step, ::step, index].repeat(step, 0).repeat(step, 1)
        for index, step in enumerate((1, 1, 2, 6))
    ]
    return product, np.dstack(planes)


def test_sentinel_product_is_reflectance_at_the_finest_resolution(sentinel_product):
    product, expected = sentinel_product
    assert find_images(product.parent) == find_images(product) == [product]
    assert len(find_images(product / "GRANULE/L2A_T33/IMG_DATA")) == 1
    source = open_preprocessed_image(product, vgcn.GraphSettings())
    assert source.pixel_size == 10e6
    assert_allclose(source.read().pixels, (expected - 1000.0) / 10_000, atol=1e-6)


@settings(max_examples=15)
@given(st.integers(0, 35), st.integers(0, 47), st.integers(1, 30), st.permutations([1, 2, 3, 4]))
def test_windows_match_the_enlarged_bands(sentinel_product, top, left, side, bands):
    product, expected = sentinel_product
    window = np.s_[top : top + side, left : left + side]
    actual = open_source(product).with_bands(tuple(bands[:2])).read_window(*window).pixels
    assert_array_equal(actual, expected[window][..., np.subtract(bands[:2], 1)])


def test_model_selects_its_bands_by_name(tmp_path):
    write_bands(tmp_path / "train", "a_{}.tif", ["B03", "B04", "B08"], CUBE[..., 1:])
    write_bands(tmp_path / "more", "a_{}.tif", ["B02", "B03", "B04", "B08"])
    write_bands(tmp_path / "other", "a_{}.tif", ["B02", "B03", "B04"])
    expected = vgcn.image_to_graph(tmp_path / "train", 9)
    actual = vgcn.image_to_graph(tmp_path / "more", settings=expected.settings)
    assert_array_equal(actual.x, expected.x)
    with pytest.raises(ValueError, match="B2, B3, B4, but the model needs B3, B4, B8"):
        vgcn.image_to_graph(tmp_path / "other", settings=expected.settings)


def test_dates_are_stacked_only_in_a_stack_directory(tmp_path):
    directory = tmp_path / "season"
    write_bands(directory, "day9_{}.tif", ["B1", "B2"])
    cloudy = CUBE[..., 2:].copy()
    cloudy[5, 6] = 0
    write_band(directory / "day10.tif", cloudy, nodata=0)
    assert len(find_images(tmp_path)) == 2
    directory = directory.rename(tmp_path / "season.stack")
    assert find_images(tmp_path) == [directory]
    pixels, valid = open_source(directory).read()
    assert np.argwhere(~valid).tolist() == [[5, 6]]
    assert_array_equal(pixels[valid], CUBE[valid])
    write_band(directory / "day11.tif", CUBE, east=500_020)
    with pytest.raises(ValueError, match=r"day11\.tif and .* cover different areas"):
        vgcn.read_image(directory)


def test_damaged_band_is_named(tmp_path):
    write_bands(tmp_path, "a_{}.tif", ["B1", "B2"])[0].write_bytes(b"II*\0")
    with pytest.raises(ValueError, match=r"a_B1\.tif is damaged"):
        vgcn.read_image(*find_images(tmp_path))


def test_band_files_are_inputs_of_their_scene(tmp_path):
    paths = write_bands(tmp_path, "a_{}.tif", ["B1", "B2"])
    scenes = find_images(tmp_path)
    key = compute_job_key(scenes, None)
    with pytest.raises(ValueError, match="is an input"):
        check_outputs(paths[1:], scenes, overwrite=True)
    write_band(paths[1], CUBE[..., 3])
    assert compute_job_key(scenes, None) != key


def test_virtual_path_is_accepted_with_annotations(tmp_path):
    write_bands(tmp_path, "a_{}.tif", ["B02", "B03", "B04", "B08"])
    mask = write_band(tmp_path / "masks/a.tif", np.tri(36, 48, dtype=np.uint8))
    dataset = load_annotated_dataset(tmp_path / "a.bands", mask)
    assert (dataset.images, dataset.legend.classes) == ([tmp_path / "a.bands"], (0, 1))
