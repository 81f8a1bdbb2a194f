import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.synthetic_images import GEO_KEYS, make_blob_image, write_slide
from vgcn.io import source
from vgcn.io.images import open_source, read_image
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.resample import ResampledSource
from vgcn.io.tiff_tiles import TiledTiffSource
from vgcn.settings.inputs import InputContract
from vgcn.storage.run_length_encoding import RunLengthArray


def open_slide(path, **options):
    return open_preprocessed_image(path, InputContract(**options), threads=2)


TILE_OPTIONS = {"tile": (48, 64)}


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((600, 150, 3), "u1", TILE_OPTIONS | {"compression": "jpeg"}),
        (
            (600, 150, 4),
            "u1",
            TILE_OPTIONS | {"extrasamples": ["unassalpha"], "photometric": "rgb"},
        ),
        ((600, 150), ">u2", TILE_OPTIONS | {"compression": "lzw", "predictor": True}),
        (
            (5, 600, 150),
            "f4",
            TILE_OPTIONS | {"planarconfig": "separate", "photometric": "minisblack"},
        ),
        ((2, 5, 600, 150), "u2", TILE_OPTIONS | {"ome": True, "metadata": {"axes": "ZCYX"}}),
        ((600, 150, 3), "u1", {"compression": "zlib", "rowsperstrip": 7}),
        ((600, 150, 3), ">u2", {"photometric": "rgb"}),
        ((3, 600, 150), "u1", {"planarconfig": "separate", "photometric": "rgb"}),
    ],
)
def test_windowed_read_matches_full_read(tmp_path, monkeypatch, shape, dtype, options):
    samples = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    expected = read_image(tmp_path / "a.tif")
    monkeypatch.setattr(source, "MAX_IN_MEMORY_PIXELS", 0)
    slide = open_slide(tmp_path / "a.tif")
    assert isinstance(slide, TiledTiffSource)
    assert (slide.shape, slide.dtype) == (expected.shape, expected.dtype)
    for rows in (slice(0, 300), slice(250, 900), slice(599, 600), slice(None)):
        for columns in (slice(None), slice(70, 131)):
            np.testing.assert_array_equal(
                slide.read_window(rows, columns).pixels, expected[rows, columns]
            )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"description": "Aperio Image Library\n9x9|AppMag = 20|MPP = 0.4990|Left = 2"}, 0.499),
        ({"resolution": (40_000, 40_000), "resolutionunit": "centimeter"}, 0.25),
        ({"resolution": (50_800, 50_800), "resolutionunit": "inch"}, 0.5),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um"}}, 0.25),
        ({"ome": True, "metadata": {"PhysicalSizeX": 650, "PhysicalSizeXUnit": "nm"}}, 0.65),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.3}}, 0.3),
        ({"extratags": GEO_KEYS}, 10e6),
        ({}, None),
    ],
)
def test_pixel_size_is_read_from_metadata(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", make_blob_image(9, 9), **{"metadata": None} | options)
    assert open_slide(tmp_path / "a.tif").pixel_size == pytest.approx(expected)


def test_level_and_mpp_select_resolution(tmp_path):
    image = make_blob_image(400, 600)
    path = write_slide(tmp_path / "a.tif", image, mpp=0.25, levels=3)
    for options in ({"level": 1}, {"mpp": 0.505}):
        slide = open_slide(path, **options)
        assert (slide.pixel_size, slide.info.full_shape) == (0.5, (400, 600))
        np.testing.assert_array_equal(slide.read().pixels, image[::2, ::2])
    assert open_slide(path, mpp=0.8).shape == (125, 188, 3)
    with pytest.raises(ValueError, match=r"a\.tif: it has levels 0 to 2"):
        open_slide(path, level=3)
    with pytest.raises(ValueError, match="Choose a coarser scale"):
        open_slide(path, mpp=1e-4)


@pytest.mark.parametrize("size", [(190, 45), (1500, 130)])
def test_resampling_matches_pillow(size):
    image = make_blob_image(900, 100)
    expected = np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))
    np.testing.assert_allclose(
        ResampledSource(open_source(image), *size).read().pixels, expected.astype(int), atol=1
    )
    resampled_12_bit = ResampledSource(open_source(image * np.uint16(16)), *size).read().pixels
    assert resampled_12_bit.max() <= 16 * int(image.max())
    assert abs(resampled_12_bit / 16 - expected).mean() < 0.4


@pytest.mark.parametrize("size_fraction", [0.2, 0.7, 0.9, 0.999])
def test_truncated_slide_error_names_file(tmp_path, size_fraction):
    path = write_slide(tmp_path / "cut.svs", make_blob_image(400, 600), levels=2)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"cut\.svs is damaged or truncated"):
        open_slide(path).read()


def test_run_length_array_indexing_matches_numpy():
    labels = np.random.default_rng(0).integers(-1, 2, (150, 9), np.int32)
    encoded = RunLengthArray(np.split(labels, [70, 71]))
    np.testing.assert_array_equal(np.asarray(encoded), labels)
    s = np.s_
    for key in (
        3,
        -1,
        s[5:9],
        s[::7, ::-2],
        s[4, 2],
        s[:, 3],
        s[[1, 9], [0, 8]],
        s[9:9],
        s[[2], 1:],
    ):
        assert np.shape(encoded[key]) == labels[key].shape
        np.testing.assert_array_equal(encoded[key], labels[key])
