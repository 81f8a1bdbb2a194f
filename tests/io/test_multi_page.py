"""Tests of TIFF images with several pages or several files."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import vgcn
from tests.synthetic_images import make_blob_image
from vgcn.datasets.directories import find_images
from vgcn.io.images import open_source
from vgcn.storage.cache_keys import compute_job_key

IMAGE = make_blob_image(32, 48)
PLANES = IMAGE.transpose(2, 0, 1)


def test_imagej_lookup_table_adds_no_channels(tmp_path):
    table = np.outer([256, 0, 0], np.arange(256)).astype(np.uint16)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, PLANES, imagej=True, colormap=table, metadata={"axes": "CYX"})
    assert_array_equal(vgcn.read_image(path), IMAGE)
    assert open_source(path, is_legacy=True).shape[2] == 5


@pytest.mark.parametrize("options", [None, {}, {"metadata": None}, {"tile": (16, 16)}])
def test_plain_pages_are_channels(tmp_path, options):
    path = tmp_path / "a.tif"
    if options is None:
        first, *others = map(Image.fromarray, PLANES)
        first.save(path, save_all=True, append_images=others)
    else:
        for plane in (*PLANES, PLANES[0, ::2, ::2]):  # The last page is a thumbnail.
            tifffile.imwrite(path, plane, append=True, **options)
    assert_array_equal(vgcn.read_image(path), IMAGE)
    assert open_source(path, is_legacy=True).shape[2] == 1


def test_pages_of_different_dtypes_are_rejected(tmp_path):
    for dtype in ("u1", "f4"):
        tifffile.imwrite(tmp_path / "a.tif", PLANES[0].astype(dtype), append=True)
    with pytest.raises(ValueError, match="2 pages that differ in format"):
        vgcn.read_image(tmp_path / "a.tif")


def test_skipped_slices_are_reported(tmp_path, caplog):
    tifffile.imwrite(tmp_path / "a.tif", PLANES, imagej=True, metadata={"axes": "ZYX"})
    assert_array_equal(vgcn.read_image(tmp_path / "a.tif"), IMAGE[..., :1])
    assert "only the first slice" in caplog.text


def write_ome_fields(directory, template, has_companion=False, **options):
    """Write two fields of view with a file per channel. Field 1 is the negative of field 0."""
    images = "".join(
        f'<Image ID="Image:{field}"><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="48" '
        'SizeY="32" SizeC="3" SizeZ="1" SizeT="1">'
        + "".join(
            f'<TiffData FirstC="{channel}" PlaneCount="1"><UUID FileName="'
            f'{template.format(field, channel)}">urn:uuid:{field}{channel}</UUID></TiffData>'
            for channel in range(3)
        )
        + "</Pixels></Image>"
        for field in range(2)
    )
    header = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    directory.mkdir(exist_ok=True)
    (directory / "a.companion.ome").write_text(f"{header}>{images}</OME>")
    body = '<BinaryOnly MetadataFile="a.companion.ome"/>' if has_companion else images
    for field, channel in np.ndindex(2, 3):
        tifffile.imwrite(
            directory / f"f{field}c{channel}.ome.tif",
            ~PLANES[channel] if field else PLANES[channel],
            description=f'{header} UUID="urn:uuid:{field}{channel}">{body}</OME>',
            metadata=None,
            **options,
        )


@pytest.mark.parametrize("options", [{}, {"tile": (16, 16)}, {"has_companion": True}])
def test_ome_channel_files_are_one_image(tmp_path, options):
    write_ome_fields(tmp_path, "f{}c{}.ome.tif", **options)
    first, second = find_images(tmp_path)
    assert_array_equal(vgcn.read_image(first), IMAGE)
    assert_array_equal(vgcn.read_image(second), ~IMAGE)
    assert_array_equal(vgcn.read_image(tmp_path / "f1c2.ome.tif"), ~IMAGE)
    with pytest.raises(ValueError, match="Pass its path"):
        vgcn.read_image(first.read_bytes())
    key = compute_job_key([first], None)
    (tmp_path / "f0c2.ome.tif").unlink()
    assert compute_job_key([first], None) != key
    with pytest.raises(ValueError, match=r"f0c2\.ome\.tif, which is missing"):
        vgcn.read_image(first)


def test_ome_file_cannot_refer_outside_its_directory(tmp_path):
    write_ome_fields(tmp_path, "f{}c{}.ome.tif")
    write_ome_fields(tmp_path / "inner", "../f{}c{}.ome.tif")
    with pytest.raises(ValueError, match="own directory tree"):
        vgcn.read_image(tmp_path / "inner/f0c0.ome.tif")


@pytest.mark.parametrize(
    "options",
    [
        {"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 2}},
        {"imagej": True, "resolution": (2, 0.5), "metadata": {"unit": "um"}},
        {"resolution": (20_000, 5_000), "resolutionunit": "centimeter"},
    ],
)
def test_pixel_size_accounts_for_both_sides(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[0], **options)
    info = open_source(tmp_path / "a.tif").info
    assert (info.pixel_size, info.pixel_aspect) == pytest.approx((1, 4))
    assert open_source(tmp_path / "a.tif", is_legacy=True).pixel_size == 0.5
