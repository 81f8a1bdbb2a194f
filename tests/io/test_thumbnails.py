"""Reduced JPEG decoding and the resize kernel, against Pillow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from tests.synthetic_images import make_blob_image
from vgcn.io.thumbnails import read_reduced_jpeg, resize_rgb

SHAPES = st.tuples(st.integers(1, 90), st.integers(1, 90))


def accept_any_shape(height, width):
    return True


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SHAPES, SHAPES)
def test_resize_matches_pillow(input_shape, output_shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*input_shape, 3), np.uint8)[::-1]
    resize_rgb(pixels, actual := np.empty((*output_shape, 3), np.uint8))
    bands = [
        Image.fromarray(np.float32(band)).resize(output_shape[::-1], Image.Resampling.BICUBIC)
        for band in pixels.transpose(2, 0, 1)
    ]
    np.testing.assert_allclose(actual, np.dstack(bands).clip(0, 255), atol=0.501)


def test_resize_rejects_other_channel_counts():
    with pytest.raises(ValueError, match="as RGB"):
        resize_rgb(np.zeros((4, 4, 1), np.uint8), np.empty((2, 2, 3), np.uint8))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    ("orientation", "min_side", "divisor"), [(None, 41, 1), (None, 40, 2), (6, 20, 4), (3, 5, 8)]
)
def test_reduced_jpeg_matches_pillow(tmp_path, mode, orientation, min_side, divisor):
    exif, path = Image.Exif(), str(tmp_path / "a.jpg")
    exif[ExifTags.Base.Orientation] = orientation or 1
    image = Image.fromarray(make_blob_image(80, 120)).convert(mode)
    image.save(path, exif=exif if orientation else b"")
    with Image.open(path) as image:
        image.draft(None, (120 // divisor, 80 // divisor))
        expected = np.asarray(ImageOps.exif_transpose(image).convert("RGB"), int)
    actual = read_reduced_jpeg(path, min_side, accept_any_shape)
    np.testing.assert_allclose(actual, expected, atol=1)


def test_other_files_are_left_to_general_reader(tmp_path):
    image = Image.fromarray(make_blob_image(80, 120))
    image.save(tmp_path / "rejected.jpg")
    image.save(tmp_path / "png.jpg", "PNG")
    image.convert("CMYK").save(tmp_path / "cmyk.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "rejected.jpg").read_bytes()[:-200])
    assert read_reduced_jpeg(str(tmp_path / "rejected.jpg"), 8, lambda *_: False) is None
    for name in ("png", "cmyk", "truncated", "missing"):
        assert read_reduced_jpeg(str(tmp_path / f"{name}.jpg"), 8, accept_any_shape) is None
