from io import BytesIO

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from vgcn.interactive import display
from vgcn.interactive.display import DisplayPyramid, TilePendingError
from vgcn.interactive.overlays import render_overlay
from vgcn.interactive.results import NO_CLASS, PENDING, MapRaster
from vgcn.io.images import open_source


def decode_image(data, mode="RGB"):
    return np.array(Image.open(BytesIO(data)).convert(mode), int)


def render_until_ready(pyramid, *arguments):
    for call_count in range(1, 100):
        try:
            return decode_image(pyramid.render_tile(*arguments)), call_count
        except TilePendingError:
            continue
    pytest.fail("The tile made no progress.")


@settings(max_examples=15)
@given(st.integers(1, 400), st.integers(1, 400), st.data())
def test_tile_shows_its_part_of_gradient(height, width, data):
    y, x = np.mgrid[:height, :width]
    image = np.dstack([x // 2, y // 2, 0 * x]).astype(np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(display, "TILE_SIDE", 32)
        pyramid = DisplayPyramid(open_source(image, -1))
        level = data.draw(st.integers(0, pyramid.level_count - 1))
        point_y, point_x = (data.draw(st.integers(0, side - 1)) for side in (height, width))
        (row, tile_y), (column, tile_x) = divmod(point_y >> level, 32), divmod(point_x >> level, 32)
        tile, _ = render_until_ready(pyramid, level, row, column, [0, 1, 2], 0)
    assert tile.shape == (32, 32, 3)
    np.testing.assert_allclose(tile[tile_y, tile_x], image[point_y, point_x], atol=4 + 2**level / 2)


def test_coarse_tile_resumes_after_timeout(monkeypatch):
    monkeypatch.setattr(display, "TILE_SIDE", 8)
    monkeypatch.setattr(display, "TILE_TIMEOUT_SECONDS", -1)
    pyramid = DisplayPyramid(open_source(np.full((128, 128), 90, np.uint8)))
    tile, call_count = render_until_ready(pyramid, 4, 0, 0, [0, 0, 0], 0)
    assert call_count > 4
    assert (tile == 90).all()


def test_coarse_tile_is_read_from_file_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "slide.tif") as writer:
        writer.write(np.full((1024, 1024), 10, np.uint8), subifds=1, tile=(256, 256))
        writer.write(np.full((512, 512), 200, np.uint8), subfiletype=1, tile=(256, 256))
    pyramid = DisplayPyramid(open_source(tmp_path / "slide.tif"))
    tiles = [decode_image(pyramid.render_tile(level, 0, 0, [0, 0, 0], 0)) for level in (0, 1)]
    assert [tile.mean() for tile in tiles] == [10, 200]


def test_bands_are_stretched_and_invalid_pixels_are_excluded():
    image = np.full((48, 48, 5), 1000, np.float32)
    image[:, 16:32, 4], image[:, 32:] = 3000, np.nan
    source = open_source(np.ma.masked_invalid(image))
    tile = decode_image(DisplayPyramid(source).render_tile(0, 0, 0, [0, 4, 0], 1))
    expected = [(0, 0, 0), (0, 255, 0), display.INVALID_COLOUR]
    np.testing.assert_allclose(tile[24, [8, 24, 40]], expected, atol=3)


def test_overlay_styles():
    classes = np.int16([[PENDING, NO_CLASS, 0, 0, 0, 0, 0, 1, 1]])
    raster = MapRaster(classes, np.uint8([[0, 0, 0, 0, 0, 0, 0, 255, 0]]), False, 1)
    fill, outlines, uncertainty = (
        decode_image(render_overlay(raster, [(1, 2, 3), (4, 5, 6)], style, zoom), "RGBA")
        for style, zoom in (("fill", 2), ("outlines", 1), ("uncertainty", 1))
    )
    assert fill.shape == (2, 18, 4)
    assert fill[0, ::2].tolist() == [[0] * 4] * 2 + [[1, 2, 3, 255]] * 5 + [[4, 5, 6, 255]] * 2
    assert (outlines[0, :, 3] // 255).tolist() == [0, 0, 1, 1, 0, 1, 1, 1, 1]
    assert (uncertainty[0, :, 3] // 255).tolist() == [0] * 2 + [1] * 7
    assert uncertainty[0, 7].sum() > uncertainty[0, 6].sum()
