import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image

from vgcn.io.images import as_image, as_images

BATCH = np.arange(2 * 4 * 5 * 3, dtype=np.uint8).reshape(2, 4, 5, 3)
RGB = BATCH[0]


def test_arrays_and_tensors_become_views():
    planes = RGB.transpose(2, 0, 1)
    for pixels, expected in [
        (as_image(RGB), RGB),
        (as_image(RGB[..., 0]), RGB[..., :1]),
        (as_image(planes, channel_axis=0), RGB),
        (as_image(torch.from_numpy(planes)), RGB),
        (as_image(torch.from_numpy(RGB[..., 0])), RGB[..., :1]),
        (as_image(torch.from_numpy(RGB), channel_axis=-1), RGB),
        (as_images(BATCH), BATCH),
        (as_images(BATCH[..., 0]), BATCH[..., :1]),
        (as_images(BATCH.transpose(0, 3, 1, 2), channel_axis=1), BATCH),
        (as_images(torch.from_numpy(BATCH).permute(0, 3, 1, 2)), BATCH),
        (as_images(torch.from_numpy(BATCH[..., 0])), BATCH[..., :1]),
    ]:
        assert_array_equal(pixels, expected, strict=True)
        assert np.shares_memory(pixels, BATCH)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (torch.tensor([[0.5]], dtype=torch.bfloat16, requires_grad=True), np.float32(0.5)),
        (np.array([[True]]), np.uint8(255)),
        (np.array([[258]], ">u2"), np.uint16(258)),
        (Image.new("I;16B", (1, 1), 258), np.uint16(258)),
        (Image.new("F", (1, 1), 0.5), np.float32(0.5)),
        (Image.new("LA", (1, 1), (0, 51)), np.uint8(204)),
        (Image.new("La", (1, 1), (10, 51)), np.uint8(214)),
    ],
)
def test_dtypes(image, expected):
    assert_array_equal(as_image(image), np.full((1, 1, 1), expected), strict=True)


def test_as_image_reads_path(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    assert_array_equal(as_image(tmp_path / "a.png"), RGB)
    assert_array_equal(as_image(str(tmp_path / "a.png"), channel_axis=0), RGB)


@pytest.mark.parametrize(
    ("image", "channel_axis", "message"),
    [
        (np.zeros((0, 4)), None, "empty"),
        (np.zeros((4, 4, 0)), None, "empty"),
        (np.zeros(4), None, "2 or 3 axes"),
        (BATCH, None, "2 or 3 axes"),
        (np.zeros((2, 2), complex), None, "complex"),
        (np.full((2, 2), "a"), None, "dtype"),
        (None, None, "dtype"),
        (RGB, 3, "channel_axis"),
    ],
)
def test_invalid_image_raises(image, channel_axis, message):
    with pytest.raises(ValueError, match=message):
        as_image(image, channel_axis)


def test_collections_become_lists_with_paths_unread():
    items = as_images(iter(["a.png", Path("b.png"), Image.fromarray(RGB), RGB[..., 0]]))
    assert items[:2] == ["a.png", Path("b.png")]
    assert [item.shape for item in items[2:]] == [(4, 5, 3), (4, 5, 1)]
    for dtype in (str, object):
        assert as_images(np.array(["a.png", "b.png"], dtype)) == ["a.png", "b.png"]


@pytest.mark.parametrize(
    ("images", "channel_axis", "message"),
    [
        ("a.png", None, "single str"),
        (Path("a.png"), None, "single"),
        (Image.new("L", (2, 2)), None, "single Image"),
        (np.zeros((4, 4)), None, "3 or 4 axes"),
        (np.zeros((32, 32, 3)), None, "one colour image"),
        ([], None, "empty"),
        (BATCH[:0], None, "empty"),
        (BATCH, 0, "channel_axis"),
        (RGB, -1, "channel_axis"),
    ],
)
def test_invalid_batch_raises(images, channel_axis, message):
    with pytest.raises(ValueError, match=message):
        as_images(images, channel_axis)


def test_heavy_libraries_are_not_imported():
    heavy_modules = {"torch", "sklearn", "scipy", "pooch", "tifffile", "imagecodecs"}
    code = f"import sys, vgcn.datasets.load; assert not {heavy_modules} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
