import os
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import vgcn
from tests.synthetic_images import make_blob_image
from vgcn.runs import cache


@pytest.fixture
def build_graphs(tmp_path, monkeypatch):
    """Return a function that returns the data set's graphs and whether the cache missed."""
    monkeypatch.setenv("VGCN_DATA", str(tmp_path / "cache"))
    for i, name in enumerate("ab"):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray(make_blob_image(seed=i)).save(tmp_path / "data" / name / "x.bmp")

    def load_or_build(**options):
        data = vgcn.load_dataset(tmp_path / "data")
        settings = vgcn.GraphSettings(**options)
        build = Mock(side_effect=lambda: vgcn.images_to_graphs(data, settings=settings))
        return cache.load_or_build_graphs(data, settings, build), build.called

    return load_or_build


def test_cache_is_invalidated_by_file_and_setting_changes(build_graphs, tmp_path, monkeypatch):
    (first, built), (second, rebuilt) = build_graphs(), build_graphs()
    assert (built, rebuilt) == (True, False)
    np.testing.assert_array_equal(first.arrays.x, second.arrays.x)
    assert (first.paths, first.classes) == (second.paths, second.classes)
    assert build_graphs(n_segments=9)[1]

    path = tmp_path / "data" / "a" / "x.bmp"
    original_stat = path.stat()
    Image.fromarray(make_blob_image(seed=1)).save(path)  # Same size; mtime is restored below.
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    np.testing.assert_array_equal(build_graphs()[0][0].x, first[1].x)

    assert build_graphs(algorithm_version=1000)[1]


def test_damaged_full_or_unwritable_cache_falls_back_to_building(
    build_graphs, tmp_path, monkeypatch
):
    build_graphs()
    (entry,) = (tmp_path / "cache" / "graphs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-5])
    assert [build_graphs()[1], build_graphs()[1]] == [True, False]
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1)
    build_graphs(n_segments=9)
    assert not entry.exists()
    monkeypatch.setenv("VGCN_DATA", str(tmp_path / "data" / "a" / "x.bmp"))
    assert len(build_graphs()[0]) == 2


def test_eviction_deletes_only_cache_entries(build_graphs, tmp_path, monkeypatch):
    graphs, _ = build_graphs()
    directory = tmp_path / "cache" / "graphs"
    (entry,) = directory.iterdir()
    graphs.save(directory / f"{'0' * 32}.safetensors")
    (directory / "copy.safetensors").write_bytes(entry.read_bytes())
    (directory / "notes.txt").write_text("user content")
    (directory / "more").mkdir()
    user_files = {*directory.iterdir()} - {entry}
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1)
    build_graphs(n_segments=9)
    assert not entry.exists()
    assert user_files < {*directory.iterdir()}
