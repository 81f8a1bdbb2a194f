"""Tests of GDAL's virtual rasters."""

from contextlib import suppress

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import vgcn
from tests.synthetic_images import make_blob_image, write_scene
from vgcn.datasets.directories import find_images
from vgcn.io.errors import UnreadableFileError
from vgcn.io.images import open_source
from vgcn.storage.cache_keys import compute_job_key

IMAGE = make_blob_image(20, 30)


def make_band(name, content="", attributes='dataType="Byte"'):
    source = f'<SourceFilename relativeToVRT="1">{name}</SourceFilename><SourceBand>1</SourceBand>'
    return (
        f"<VRTRasterBand {attributes}>{content}<SimpleSource>{source}</SimpleSource>"
        "</VRTRasterBand>"
    )


def write_vrt(path, *bands):
    path.write_text(f'<VRTDataset rasterXSize="30" rasterYSize="20">{"".join(bands)}</VRTDataset>')
    return path


def test_vrt_written_by_gdal_equals_its_source(tmp_path):
    (tmp_path / "tiles").mkdir()
    with rasterio.open(path := write_scene(tmp_path / "tiles/é & a.tif", IMAGE), "r+") as scene:
        scene.write_mask(np.tri(20, 30, 5, bool))
        scene.scales = 2, 2, 2
        scene.stats()
    rasterio.shutil.copy(path, tmp_path / "a.vrt", driver="VRT")
    expected, actual = vgcn.image_to_graph(path, 9), vgcn.image_to_graph(tmp_path / "a.vrt", 9)
    assert_array_equal(actual.labels, expected.labels)
    assert_array_equal(actual.x, expected.x)
    assert actual.info.place == expected.info.place
    assert find_images(tmp_path) == [path]


def test_nested_stack_with_mixed_dtypes_replaces_its_files(tmp_path):
    write_scene(tmp_path / "a.tif", IMAGE[..., 0])
    write_scene(tmp_path / "b.tif", heights := IMAGE[..., 1] * np.float32(-2.5))
    write_vrt(tmp_path / "inner.vrt", make_band("a.tif"))
    second = make_band(
        "b.tif", f"<NoDataValue>{heights[0, 0]}</NoDataValue>", attributes='dataType="Float32"'
    )
    path = write_vrt(tmp_path / "stack.vrt", make_band("inner.vrt"), second)
    (tmp_path / "shapes.vrt").write_text("<OGRVRTDataSource/>")
    pixels, valid = open_source(path).read()
    assert_array_equal(pixels, np.dstack([IMAGE[..., 0], heights]))
    assert_array_equal(valid, heights != heights[0, 0])
    assert find_images(tmp_path) == [path]
    key = compute_job_key([path], None)
    write_scene(tmp_path / "a.tif", IMAGE[..., 2])
    assert compute_job_key([path], None) != key


@pytest.mark.parametrize(
    ("band", "message"),
    [
        (make_band("../outside.tif"), "own directory tree"),
        (make_band("{root}/outside.tif"), "own directory tree"),
        (make_band("link.tif"), "own directory tree"),
        (make_band("file://{root}/outside.tif"), "own directory tree"),
        (make_band("/vsizip/a.zip/a.tif"), "own directory tree"),
        (make_band("GTIFF_DIR:1:a.tif"), "is missing"),
        (make_band("disguised.tif"), "is not a TIFF"),
        (make_band("inner.vrt"), "own directory tree"),
        (make_band("a.vrt"), "levels of nesting"),
        (make_band("a.tif", attributes='subClass="VRTDerivedRasterBand"'), "pixel functions"),
        (make_band("a.tif", attributes='SUBCLASS="VRTRawRasterBand"'), "raw files"),
        (make_band("a.tif", "<PixelFunctionCode>pass</PixelFunctionCode>"), "PixelFunctionCode"),
        (make_band("a.tif", '<SimpleSource SourceFilename="../outside.tif"/>'), "it uses Source"),
        (make_band("a.tif", "<sourcefilename/>"), "the element sourcefilename"),
        ("<MaskBand>" * 5000 + "</MaskBand>" * 5000, "the element MaskBand"),
    ],
    ids=range(15),
)
def test_unsupported_vrt_is_rejected(tmp_path, band, message):
    (directory := tmp_path / "scene").mkdir()
    write_scene(directory / "a.tif", IMAGE)
    (directory / "link.tif").symlink_to(write_scene(tmp_path / "outside.tif", IMAGE))
    for name in ("inner.vrt", "disguised.tif"):
        write_vrt(directory / name, make_band("../outside.tif"))
    with pytest.raises(ValueError, match=f"Cannot read .*{message}"):
        vgcn.read_image(write_vrt(directory / "a.vrt", band.format(root=tmp_path)))


@pytest.mark.parametrize("suffix", [".ovr", ".msk", ".aux.xml"])
def test_sidecar_cannot_refer_to_another_file(tmp_path, suffix):
    path, sidecar = write_scene(tmp_path / "a.tif", IMAGE), tmp_path / f"a.tif{suffix}"
    write_vrt(sidecar, make_band("b.tif"))
    if suffix == ".aux.xml":
        item = '<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">b.tif</MDI></Metadata>'
        sidecar.write_text(f"<PAMDataset>{item}</PAMDataset>")
    for image in (path, write_vrt(tmp_path / "a.vrt", make_band("a.tif"))):
        with pytest.raises(ValueError, match="its sidecar"):
            vgcn.read_image(image)


@settings(max_examples=150)
@given(st.integers(0, 300), st.integers(0, 12), st.text('<>/"=&;-09eB \0', max_size=6))
def test_corrupted_vrt_is_read_or_gives_one_error(tmp_path_factory, start, length, insertion):
    directory = tmp_path_factory.getbasetemp()
    write_scene(directory / "fuzz.tif", IMAGE)
    path = write_vrt(directory / "fuzz.vrt", make_band("fuzz.tif"))
    text = path.read_text()
    path.write_text(text[:start] + insertion + text[start + length :])
    with suppress(UnreadableFileError):
        assert open_source(path).read_window(slice(20), slice(30)).pixels.ndim == 3
