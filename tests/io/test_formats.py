import struct
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from vgcn.io.images import as_image, read_image

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (6, 9, 3), np.uint8)
RGB_16_BIT = RNG.integers(0, 65536, (6, 9, 3), np.uint16)


def write_png(path, width, height, depth, colour_type, rows, **chunks):
    """Write a PNG file chunk by chunk, following the PNG specification."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}.items():
        chunk = name.encode() + body
        data += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(data)
    return path


@pytest.fixture
def round_trip_tiff(tmp_path):
    def save_and_read(samples, **options):
        tifffile.imwrite(tmp_path / "a.tif", samples, **options)
        return read_image(tmp_path / "a.tif")

    return save_and_read


def assert_identical(actual, expected):
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "bmp", "gif"])
@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_lossless_formats_round_trip(tmp_path, suffix, mode):
    image = Image.fromarray(RGB)
    if mode == "P":  # One palette entry per pixel.
        image = Image.fromarray(np.arange(RGB[..., 0].size, dtype=np.uint8).reshape(RGB.shape[:2]))
        image.putpalette(RGB.tobytes())
    image.save(tmp_path / f"a.{suffix}", lossless=True)
    pixels = read_image(tmp_path / f"a.{suffix}")
    assert_identical(pixels, RGB)
    assert pixels.flags.c_contiguous
    assert pixels.flags.writeable


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_one_bit_becomes_0_and_255(tmp_path, suffix):
    Image.fromarray(np.array([[True, False]])).save(tmp_path / f"a.{suffix}")
    assert_identical(read_image(tmp_path / f"a.{suffix}"), np.uint8([[[255], [0]]]))


def test_format_is_detected_from_content(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "PNG")
    assert_identical(read_image(tmp_path / "a.jpg"), RGB)


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_depth_is_preserved(tmp_path, round_trip_tiff, channels):
    pixels = np.ascontiguousarray(RGB_16_BIT[..., :channels])
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    assert_identical(read_image(tmp_path / "a.png"), pixels)
    assert_identical(round_trip_tiff(pixels.squeeze(), byteorder=">"), pixels)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_alpha_compositing_matches_pillow(tmp_path, suffix):
    image = Image.fromarray(RNG.integers(0, 256, (32, 32, 4), np.uint8))
    image.save(tmp_path / f"a.{suffix}", lossless=True)
    expected = Image.alpha_composite(Image.new("RGBA", (32, 32), "white"), image)
    assert_identical(read_image(tmp_path / f"a.{suffix}"), np.array(expected)[..., :3])


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "chunks", "expected"),
    [
        (2, 0, b"\x60", {}, [[85], [170]]),
        (4, 0, b"\x12", {"tRNS": b"\0\x01"}, [[255], [34]]),
        (8, 0, b"\x01\x02", {"tRNS": b"\0\x01"}, [[255], [2]]),
        (16, 0, b"\x01\x00\x01\x01", {"tRNS": b"\x01\x00"}, [[65535], [257]]),
        (8, 2, b"\1\2\3\1\2\4", {"tRNS": b"\0\1\0\2\0\3"}, [[255] * 3, [1, 2, 4]]),
        (16, 2, b"\0\1" * 3 + b"\0\2" * 3, {"tRNS": b"\0\1" * 3}, [[65535] * 3, [2] * 3]),
        (8, 3, b"\0\1", {"PLTE": b"\0\0\0\1\2\3", "tRNS": b"\x33"}, [[204] * 3, [1, 2, 3]]),
        (8, 4, b"\0\x33\x07\xff", {}, [[204], [7]]),
        (16, 4, b"\0\0\x33\x33\0\x07\xff\xff", {}, [[0xCCCC], [7]]),
    ],
)
def test_png_depths_and_transparency(tmp_path, depth, colour_type, row, chunks, expected):
    file = write_png(tmp_path / "a.png", 2, 1, depth, colour_type, [row], **chunks)
    assert read_image(file).tolist() == [expected]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_orientation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).save(file, exif=exif)
    with Image.open(file) as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert expected.shape == ((9, 6, 3) if orientation > 4 else (6, 9, 3))
    assert_identical(read_image(file), expected)
    with Image.open(file) as image:
        assert_identical(as_image(image), expected)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk(tmp_path, suffix):
    Image.frombytes("CMYK", (16, 16), RNG.bytes(1024)).save(tmp_path / f"a.{suffix}")
    with Image.open(tmp_path / f"a.{suffix}") as image:
        assert_identical(read_image(tmp_path / f"a.{suffix}"), np.array(image.convert("RGB")))


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tif"])
def test_animation_returns_first_frame(tmp_path, suffix):
    file, later_frames = tmp_path / f"a.{suffix}", [Image.fromarray(255 - RGB)]
    Image.fromarray(RGB).save(file, save_all=True, append_images=later_frames, lossless=True)
    assert_identical(read_image(file), RGB)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (np.uint8([0, 5]), {"photometric": "miniswhite"}, [255, 250]),
        (np.uint16([0, 5]), {"photometric": "miniswhite"}, [65535, 65530]),
        (np.array([False, True]), {"photometric": "miniswhite"}, [255, 0]),
        (np.int16([-5, 5]), {}, [-5, 5]),
        (np.float32([-0.5, 7]), {"compression": "zlib"}, [-0.5, 7]),
    ],
)
def test_grey_tiff(round_trip_tiff, samples, options, expected):
    assert round_trip_tiff(samples[None], **options).ravel().tolist() == expected


def test_4_bit_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.uint8([[0x1F]]), metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages[0].tags["BitsPerSample"].overwrite(4)
        tiff.pages[0].tags["ImageWidth"].overwrite(2)
    assert_identical(read_image(tmp_path / "a.tif"), np.uint8([[[17], [255]]]))


@pytest.mark.parametrize(
    ("extra_sample_type", "expected"),
    [
        ("unspecified", [10, 20, 30, 51]),
        ("unassalpha", [206, 208, 210]),
        ("assocalpha", [214, 224, 234]),
    ],
)
def test_fourth_tiff_band(round_trip_tiff, extra_sample_type, expected):
    pixels = round_trip_tiff(
        np.uint8([[[10, 20, 30, 51]]]), photometric="rgb", extrasamples=[extra_sample_type]
    )
    assert pixels.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("bands_first", "options"),
    [
        (False, {"planarconfig": "contig"}),
        (False, {"planarconfig": "contig", "tile": (16, 16), "compression": "lzw"}),
        (True, {"planarconfig": "separate", "bigtiff": True}),
        (False, {}),
        (True, {}),
        (True, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (True, {"ome": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_multispectral_tiff(round_trip_tiff, bands_first, options):
    bands = RNG.integers(0, 4096, (20, 30, 13), np.uint16)
    samples = bands.transpose(2, 0, 1) if bands_first else bands
    assert_identical(round_trip_tiff(samples, photometric="minisblack", **options), bands)


def test_time_series_returns_all_bands_of_first_frame(round_trip_tiff):
    stack = RNG.integers(0, 256, (5, 2, 6, 9), np.uint8)
    pixels = round_trip_tiff(stack, imagej=True, metadata={"axes": "TCYX"})
    assert_identical(pixels, stack[0].transpose(1, 2, 0))


def test_jpeg_in_tiff_is_rgb(round_trip_tiff):
    orange = np.full((16, 16, 3), (250, 120, 10), np.uint8)
    assert np.abs(round_trip_tiff(orange, compression="jpeg") - orange.astype(int)).max() <= 2


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (np.ones((2, 2), np.complex64), {}, "not real numbers"),
        (np.full((2, 2, 4), 9, np.float32), {"photometric": "rgb"}, "marked as alpha"),
    ],
)
def test_unsupported_tiff(round_trip_tiff, samples, options, message):
    with pytest.raises(ValueError, match=rf"a\.tif.*{message}"):
        round_trip_tiff(samples, **options)


def test_cielab_tiff(round_trip_tiff):
    white_and_black = round_trip_tiff(np.uint8([[[255, 0, 0], [0, 0, 0]]]), photometric="cielab")
    assert white_and_black[0, 0, 1] > 250
    assert white_and_black[0, 1].tolist() == [0, 0, 0]


def test_unreadable_file_error_messages(tmp_path):
    (tmp_path / "text.png").write_text("not an image")
    (tmp_path / "empty.png").touch()
    (tmp_path / "directory.png").mkdir()
    messages = {
        "missing": "not exist",
        "text": "not supported",
        "empty": "empty",
        "directory": "Give an",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=rf"{name}\.png.*{message}"):
            read_image(tmp_path / f"{name}.png")


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "bmp", "gif"])
@pytest.mark.parametrize("size_fraction", [0.01, 0.5, 0.9])
def test_truncated_file(tmp_path, suffix, size_fraction):
    file = tmp_path / f"a.{suffix}"
    Image.frombytes("RGB", (64, 64), RNG.bytes(64 * 64 * 3)).save(file)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * size_fraction)])
    with pytest.raises(ValueError, match=rf"a\.{suffix} is damaged or truncated"):
        read_image(file)


@pytest.mark.parametrize(
    ("options", "size_fraction"),
    [({"compression": "zlib"}, 0.5), ({"imagej": True}, 0.5), ({"ome": True}, 0.95)],
)
def test_truncated_multiband_tiff_raises(tmp_path, options, size_fraction):
    file, bands = tmp_path / "a.tif", RNG.integers(0, 256, (5, 20, 30), np.uint8)
    tifffile.imwrite(file, bands, metadata={"axes": "CYX"}, **options)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * size_fraction)])
    with pytest.raises(ValueError, match="damaged or truncated"):
        read_image(file)


def test_oversized_image_is_rejected_from_header(tmp_path):
    with pytest.raises(ValueError, match=r"a\.png.*30000x20000 pixels.*500,000,000"):
        read_image(write_png(tmp_path / "a.png", 30000, 20000, 8, 0, []))
    tifffile.imwrite(tmp_path / "a.tif", RGB, metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(100_000_000)
    with pytest.raises(ValueError, match=r"a\.tif.*100000000x6 pixels"):
        read_image(tmp_path / "a.tif")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp"])
def test_pillow_size_limit_is_ignored(tmp_path, monkeypatch, suffix):
    Image.fromarray(RGB).save(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    assert read_image(tmp_path / f"a.{suffix}").shape == RGB.shape
    assert Image.MAX_IMAGE_PIXELS == 1


@pytest.mark.parametrize("suffix", ["ppm", "jp2", "j2k", "avif", "heic"])
def test_additional_photo_formats(tmp_path, suffix):
    image, file = Image.fromarray(RGB).resize((72, 48)), tmp_path / f"a.{suffix}"
    if suffix == "heic":
        pillow_heif.from_pillow(image).save(file, quality=-1, chroma=444)
    else:
        image.save(file, quality=100, subsampling="4:4:4")
    assert abs(read_image(file) - np.array(image, int)).max() <= (
        3 if suffix in ("avif", "heic") else 0
    )


@pytest.mark.parametrize("suffix", ["avif", "heic"])
def test_avif_and_heic_orientation(tmp_path, suffix):
    pixels, exif, file = np.zeros((32, 64, 3), np.uint8), Image.Exif(), tmp_path / f"a.{suffix}"
    pixels[:16, :16], exif[0x0112] = 255, 6
    image = Image.fromarray(pixels)
    (pillow_heif.from_pillow(image) if suffix == "heic" else image).save(file, exif=exif.tobytes())
    assert abs(read_image(file) - np.rot90(pixels, -1).astype(int)).mean() < 2


def test_trailing_alpha_applies_to_all_bands(round_trip_tiff):
    extra_samples = ["unspecified", "unspecified", "unassalpha"]
    samples = np.uint8([[[10, 20, 30, 51]]])
    actual = round_trip_tiff(
        samples, photometric="minisblack", planarconfig="contig", extrasamples=extra_samples
    )
    assert actual.ravel().tolist() == [206, 208, 210]


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "gif"])
def test_white_on_transparent_is_composited_on_black(tmp_path, suffix):
    drawing = np.eye(8, dtype=np.uint8) * 255
    Image.fromarray(np.dstack([np.full((8, 8, 3), 255, np.uint8), drawing])).save(
        tmp_path / f"a.{suffix}", lossless=True
    )
    assert_array_equal(read_image(tmp_path / f"a.{suffix}")[..., 0], drawing)
