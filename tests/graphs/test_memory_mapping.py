import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

import vgcn
from tests.synthetic_images import make_bar_dataset
from vgcn.storage import mapped


def test_memory_mapped_set_matches_in_memory_set(tmp_path, monkeypatch):
    images, y = make_bar_dataset(1500, size=8)
    in_memory = vgcn.images_to_graphs(images, y, 9, keep_labels=True)
    monkeypatch.setattr(mapped, "MAX_IN_MEMORY_BYTES", 1000)
    on_disk = vgcn.images_to_graphs(images, y, 9, keep_labels=True)
    on_disk.save(tmp_path / "set")
    loaded = vgcn.load_graphs(tmp_path / "set")

    histories = []
    for graphs in (in_memory, on_disk, loaded, loaded[:]):
        assert (mapped.get_mapping(graphs.arrays.x) is None) == (graphs is in_memory)
        for actual, expected in zip(graphs.arrays, in_memory.arrays, strict=True):
            np.testing.assert_array_equal(actual, expected)
        assert graphs[7].to_pyg().x.add_(1).min() >= 1
        histories.append(
            vgcn.VGCNClassifier("vgcn-gcn", epochs=1, random_state=0).fit(graphs).history_
        )
    assert histories[1:] == histories[:-1]


@pytest.mark.parametrize("order", "CF")
def test_large_npz_is_memory_mapped(tmp_path, monkeypatch, order):
    images, y = make_bar_dataset(30)
    for name, rows in [("train", slice(20)), ("test", slice(20, 30))]:
        np.savez_compressed(tmp_path / name, images=images[rows].copy(order), labels=y[rows])
    monkeypatch.setattr(mapped, "MAX_IN_MEMORY_BYTES", 1000)
    data = vgcn.load_dataset(tmp_path)
    assert mapped.get_mapping(data.images) is not None
    np.testing.assert_array_equal(data.images[..., 0], images)


def test_user_copy_on_write_mapping_is_preserved(tmp_path):
    np.save(tmp_path / "images.npy", np.zeros((9, 32, 32), np.uint8))
    images = np.load(tmp_path / "images.npy", mmap_mode="c")
    images += 255
    assert vgcn.images_to_graphs(images).arrays.x[:, 0].min() == 1
    assert images.min() == 255


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")
def test_release_pages_reduces_resident_memory(tmp_path):
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    np.ones(2**25, np.uint8).tofile(tmp_path / "file")
    with (tmp_path / "file").open("rb") as file:
        rows = mapped.map_file(file, writeable=False)[8:].view(np.int32).reshape(-1, 2)
    assert rows.min() == 0x01010101
    before = get_resident_bytes()
    mapped.release_pages(rows)
    assert before - get_resident_bytes() > 2**24
