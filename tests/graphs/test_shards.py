import numpy as np
import pytest
from PIL import Image

import vgcn
from tests.synthetic_images import assert_graph_sets_equal, make_bar_dataset, make_blob_image
from vgcn.graphs import shards


@pytest.fixture(autouse=True)
def _limit_shard_size(monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_IMAGES", 3)


def test_shards_share_one_pixel_format(tmp_path):
    dark, bright = (make_blob_image(channels=1) * np.uint16(gain) for gain in (16, 257))
    images, y = [dark] * 4 + [bright] * 3 + [make_blob_image()], list("aabbccab")
    vgcn.build_shards(images, tmp_path, y, 9, keep_labels=True)
    expected = vgcn.images_to_graphs(images, y, 9, keep_labels=True)
    assert_graph_sets_equal(vgcn.load_graphs(tmp_path), expected)


def test_only_missing_or_stale_shards_are_rebuilt(tmp_path):
    paths, directory = [tmp_path / f"{i}.png" for i in range(11)], tmp_path / "shards"
    for path, image in zip(paths, make_bar_dataset(11)[0], strict=True):
        Image.fromarray(image).save(path)
    paths[4].write_bytes(b"\x89PNG")
    with pytest.raises(ValueError, match=r"4\.png is damaged"):
        vgcn.build_shards(paths, directory)
    with pytest.raises(ValueError, match="unfinished"):
        vgcn.load_graphs(directory)

    inodes = {path.name: path.stat().st_ino for path in directory.iterdir()}
    for path in paths[4], paths[10]:
        Image.fromarray(make_blob_image(16, 16, 1)[..., 0]).save(path)
    vgcn.build_shards(paths, directory)
    reused_names = [
        name for name, inode in sorted(inodes.items()) if (directory / name).stat().st_ino == inode
    ]
    assert reused_names == ["shard-00000.safetensors", "shard-00002.safetensors"]
    assert_graph_sets_equal(vgcn.load_graphs(directory), vgcn.images_to_graphs(paths))

    vgcn.build_shards(paths[:5], directory, n_segments=4)
    assert_graph_sets_equal(vgcn.load_graphs(directory), vgcn.images_to_graphs(paths[:5], None, 4))
    assert len(list(directory.iterdir())) == 3


def test_error_reports_global_image_index(tmp_path):
    images = np.zeros((8, 5, 5))
    images[7, 0, 0] = np.nan
    with pytest.raises(ValueError, match="Image 7 has 1 NaN"):
        vgcn.build_shards(images, tmp_path)


def test_directory_with_other_files_is_rejected(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match=r"other files, such as notes\.txt"):
        vgcn.build_shards([make_blob_image()], tmp_path)
