"""Tests of vendor slide formats, with files generated from OpenSlide's format documentation."""

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from numpy.testing import assert_array_equal

import vgcn
from tests.synthetic_images import make_blob_image, write_slide
from vgcn.datasets.directories import find_images
from vgcn.io.images import open_source, read_image

SCAN = make_blob_image(128, 192)
TILE_OPTIONS = {"tile": (64, 64), "compression": "zlib", "metadata": None, "photometric": "rgb"}


def write_philips_slide(path):
    def format_attribute(name, value_type, content):
        return f'<Attribute Name="{name}" PMSVR="{value_type}">{content}</Attribute>'

    def format_objects(name, object_type, *contents):
        items = "".join(
            f'<DataObject ObjectType="{object_type}">{c}</DataObject>' for c in contents
        )
        return format_attribute(name, "IDataObjectArray", f"<Array>{items}</Array>")

    def format_spacing(mm):
        return format_attribute("DICOM_PIXEL_SPACING", "IDoubleArray", f'"{mm}" "{mm}"')

    levels = format_objects(
        "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE",
        "PixelDataRepresentation",
        format_spacing(0.00025),
        format_spacing(0.0005),
    )
    scan = (
        format_attribute("PIM_DP_IMAGE_TYPE", "IString", "WSI") + format_spacing(0.00025) + levels
    )
    body = format_objects("PIM_DP_SCANNED_IMAGES", "DPScannedImage", scan)
    xml = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{body}</DataObject>'
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(SCAN, description=xml, software="Philips DP v1.0", **TILE_OPTIONS)
        tiff.write(SCAN[::2, ::2], subfiletype=1, **TILE_OPTIONS)
    return path


def write_leica_slide(path):
    def format_image(ifd, width, height, pixel_nm, left, top):
        return (
            f'<image><pixels><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="{ifd}"/>'
            f'</pixels><view sizeX="{width * pixel_nm}" sizeY="{height * pixel_nm}" '
            f'offsetX="{left}" offsetY="{top}"/>'
            "<scanSettings><objectiveSettings><objective>20</objective>"
            "</objectiveSettings><illuminationSettings><illuminationSource>brightfield"
            "</illuminationSource></illuminationSettings></scanSettings></image>"
        )

    images = format_image(0, 64, 64, 8000, 0, 0) + format_image(1, 192, 128, 500, 50_000, 100_000)
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="512000" sizeY="512000">{images}</collection></scn>'
    )
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(make_blob_image(64, 64, seed=1), description=xml, **TILE_OPTIONS)
        tiff.write(SCAN, resolution=(2e4, 2e4), resolutionunit="centimeter", **TILE_OPTIONS)
    return path


@pytest.mark.parametrize(
    ("write_file", "vendor", "pixel_size"),
    [(write_philips_slide, "philips", 0.25), (write_leica_slide, "leica", 0.5)],
)
def test_vendor_slide_pixels_and_pixel_size(tmp_path, write_file, vendor, pixel_size):
    path = write_file(tmp_path / "a.tif")
    assert openslide.OpenSlide.detect_format(path) == vendor
    assert open_source(path).pixel_size == pytest.approx(pixel_size)
    assert_array_equal(read_image(path), SCAN)
    assert_array_equal(
        open_source(path).read_window(slice(9, 70), slice(60, 99))[0], SCAN[9:70, 60:99]
    )
    assert vgcn.segment(path, mpp=2 * pixel_size).shape == (64, 96)


def test_aperio_jpeg_2000_matches_openslide(tmp_path):
    tiles = (
        imagecodecs.jpeg2k_encode(SCAN[y : y + 64, x : x + 64].copy(), codecformat="j2k", mct=False)
        for y in (0, 64)
        for x in (0, 64, 128)
    )
    layout = TILE_OPTIONS | {"compression": 33003, "shape": SCAN.shape, "dtype": "u1"}
    tifffile.imwrite(
        path := tmp_path / "a.svs", tiles, description="Aperio x\n|MPP = 0.5", **layout
    )
    expected = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (192, 128)))[..., :3]
    assert (expected != SCAN).any()  # The samples are YCbCr, regardless of the tags.
    assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize("write_file", [write_philips_slide, lambda path: write_slide(path, SCAN)])
def test_unscanned_tiles_are_invalid(tmp_path, write_file):
    with tifffile.TiffFile(path := write_file(tmp_path / "a.tif"), mode="r+") as tiff:
        for name in ("TileOffsets", "TileByteCounts"):
            tag = tiff.pages[0].tags[name]
            tag.overwrite((tag.value[0], 0, *tag.value[2:]))
    expected = np.ones((128, 192), bool)
    expected[:64, 64:128] = False
    assert_array_equal(vgcn.segment(path) >= 0, expected)


@pytest.mark.parametrize("unit", ["&#181;m", "&#xB5;m", "µm", "μm"])
def test_ome_micrometre_spellings(tmp_path, unit):
    tifffile.imwrite(
        path := tmp_path / "a.tif",
        SCAN,
        ome=True,
        metadata={"PhysicalSizeX": 0.3, "PhysicalSizeXUnit": "nm"},
    )
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('"nm"', f'"{unit}"').encode())
    assert open_source(path).pixel_size == 0.3


def test_every_slide_in_directory_is_read_or_reported(tmp_path):
    readable = [write_slide(tmp_path / f"a.{suffix}", SCAN) for suffix in ("svs", "qptiff", "BTF")]
    readable.append(write_leica_slide(tmp_path / "a.scn"))
    for suffix in ("ndpi", "bif", "mrxs", "dcm", "vsi"):
        (tmp_path / f"b.{suffix}").write_bytes(b"not a slide at all")
    errors = {}
    graphs = vgcn.images_to_graphs(find_images(tmp_path), on_error=errors.__setitem__)
    assert sorted(graphs.paths) == sorted(map(str, readable))
    assert sorted(message.split("b.")[1].split(":")[0] for message in errors.values()) == [
        "bif",
        "dcm",
        "mrxs",
        "ndpi",
        "vsi",
    ]
