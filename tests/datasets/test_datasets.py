import gzip
import hashlib
import io
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_digits

from vgcn.datasets import downloads
from vgcn.datasets.load import load_dataset
from vgcn.datasets.samples import TEST, TRAIN, VAL

GREY_IMAGES = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)
LABELS = np.uint8([9, 2, 7])


def get_registered_urls(name):
    """Return the URL of each file of the dataset ``name``."""
    rows = [line.split() for line in downloads.REGISTRY_PATH.read_text().splitlines()]
    return {
        file.removeprefix(f"{name}/"): url for file, _, url in rows if file.startswith(f"{name}/")
    }


def encode_idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def make_idx_files(name="{}-{}-idx{}-ubyte.gz", test="t10k"):
    compress = gzip.compress if name.endswith(".gz") else bytes
    return {
        name.format(split, kind, array.ndim): compress(encode_idx(array[rows]))
        for split, rows in (("train", slice(2)), (test, slice(2, 3)))
        for kind, array in (("images", GREY_IMAGES), ("labels", LABELS))
    }


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (directory / name).write_bytes(data)
    return directory


@pytest.mark.parametrize(
    "files",
    [
        make_idx_files(),
        make_idx_files("{}-{}.idx{}-ubyte"),
        make_idx_files("emnist-digits-{}-{}-idx{}-ubyte.gz", "test"),
        make_idx_files() | make_idx_files("{}-{}-idx{}-ubyte"),
    ],
)
def test_idx_directory(tmp_path, files):
    data = load_dataset(write_files(tmp_path, files))
    assert_array_equal(data.images, GREY_IMAGES[..., None], strict=True)
    assert_array_equal(data.y, np.int64([2, 0, 1]), strict=True)
    assert_array_equal(data.splits, np.int8([TRAIN, TRAIN, TEST]), strict=True)
    assert data.classes == ("2", "7", "9")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("train-images-idx3-ubyte.gz", gzip.compress(encode_idx(GREY_IMAGES))[:-9], "truncated"),
        (
            "train-images-idx3-ubyte.gz",
            gzip.compress(encode_idx(GREY_IMAGES)[:-1]),
            "59 values, not 60",
        ),
        ("train-images-idx3-ubyte.gz", gzip.compress(b"<html>"), "no valid IDX header"),
        (
            "train-images-idx3-ubyte.gz",
            gzip.compress(encode_idx(GREY_IMAGES)),
            "one label per image",
        ),
        ("val-images-idx3-ubyte", encode_idx(GREY_IMAGES), "no IDX file of labels"),
        ("z-train-images-idx3-ubyte", encode_idx(GREY_IMAGES), "the same split"),
    ],
    ids=range(6),
)
def test_invalid_idx_directory(tmp_path, name, data, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_dataset(write_files(tmp_path, make_idx_files() | {name: data}))


def test_npz_directory(tmp_path):
    for i, (split, label) in enumerate([("train", [[10]]), ("val", [2.0]), ("test", [0])]):
        np.savez(tmp_path / f"{split}.npz", images=GREY_IMAGES[i : i + 1], labels=label)
    data = load_dataset(tmp_path)
    assert_array_equal(data.images, GREY_IMAGES[..., None], strict=True)
    assert (data.classes, data.y.tolist()) == (("0", "2", "10"), [2, 1, 0])
    assert data.splits.tolist() == [TRAIN, VAL, TEST]

    (tmp_path / "classes.txt").write_text("\n".join("kjihgfedcba") + "\n\n")
    data = load_dataset(tmp_path)
    assert (data.classes, data.y.tolist()) == (tuple("kjihgfedcba"), [10, 2, 0])

    (tmp_path / "classes.txt").write_text("a\nb\nc")
    with pytest.raises(ValueError, match=r"train\.npz are not all from 0 to 2"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": GREY_IMAGES, "y": LABELS}, "no item named 'images"),
        ({"images": GREY_IMAGES, "labels": LABELS.astype(object)}, "Python objects"),
        ({"images": GREY_IMAGES, "labels": np.eye(3)}, "one label per image"),
        ({"images": GREY_IMAGES, "labels": [0, 1, np.nan]}, "NaN"),
        ({"images": GREY_IMAGES / 255, "labels": LABELS}, "4x5x1 float64.*4x5x1 uint8"),
        ({"images": GREY_IMAGES.reshape(3, 20), "labels": LABELS}, "flattened"),
    ],
)
def test_invalid_npz_directory(tmp_path, arrays, message):
    np.savez(tmp_path / "train.npz", images=GREY_IMAGES, labels=LABELS)
    np.savez(tmp_path / "test.npz", **arrays)
    with pytest.raises(ValueError, match=rf"test\.npz.*{message}"):
        load_dataset(tmp_path)


def test_digits():
    data, original = load_dataset("digits"), load_digits()
    assert (data.images.shape, data.images.dtype) == ((1797, 28, 28, 1), np.uint8)
    assert (data.classes, data.splits) == (tuple("0123456789"), None)
    assert_array_equal(data.y, original.target)
    # Resizing preserves the mean brightness of each quadrant.
    quadrant_means = data.images.reshape(-1, 2, 14, 2, 14).mean(axis=(2, 4)) / 255
    expected = original.images.reshape(-1, 2, 4, 2, 4).mean(axis=(2, 4)) / 16
    assert np.abs(quadrant_means - expected).max() < 0.04


def test_path_takes_precedence_over_builtin_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "digits", make_idx_files())
    assert len(load_dataset("digits").y) == 3


def test_invalid_source(tmp_path):
    with pytest.raises(ValueError, match=r"minst does not exist.*fashion-mnist"):
        load_dataset("minst")
    with pytest.raises(ValueError, match=r"a\.xlsx is not a dataset"):
        load_dataset(write_files(tmp_path, {"a.xlsx": b""}) / "a.xlsx")
    with pytest.raises(ValueError, match="no file names or columns"):
        load_dataset("digits", group="patient")


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def serve_dataset(tmp_path, monkeypatch):
    """Return a function that serves a built-in dataset on loopback and returns the server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VGCN_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=tmp_path / "site"))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()

    def register_files(name, files):
        assert set(files) == set(get_registered_urls(name))
        write_files(tmp_path / "site", files)
        url = f"http://127.0.0.1:{server.server_port}/"
        rows = [
            f"{name}/{f} {hashlib.sha256(data).hexdigest()} {url}{f}" for f, data in files.items()
        ]
        monkeypatch.setattr(downloads, "REGISTRY_PATH", tmp_path / "registry.txt")
        downloads.REGISTRY_PATH.write_text("\n".join(rows))
        return server

    yield register_files
    stop_server(server)


def stop_server(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(("name", "first_class"), [("mnist", "9"), ("fashion-mnist", "Ankle boot")])
def test_download_is_cached(serve_dataset, name, first_class):
    server = serve_dataset(name, make_idx_files())
    data = load_dataset(name)
    assert data.classes[data.y[0]] == first_class
    stop_server(server)
    assert_array_equal(load_dataset(name).images, GREY_IMAGES[..., None])


def test_offline_error_lists_urls_and_cache_directory(serve_dataset, tmp_path):
    files = make_idx_files()
    stop_server(serve_dataset("mnist", files))
    with pytest.raises(ValueError, match="unreachable") as error_info:
        load_dataset("mnist")
    directory = tmp_path / "cache" / "mnist"
    assert str(directory) in str(error_info.value)
    assert all(get_registered_urls("mnist")[file] in str(error_info.value) for file in files)
    write_files(directory, files)
    assert load_dataset("mnist").y.tolist() == [9, 2, 7]


def test_checksum_mismatch_leaves_no_files(serve_dataset, tmp_path):
    serve_dataset("mnist", make_idx_files())
    write_files(tmp_path / "site", {"train-images-idx3-ubyte.gz": b"<html>"})
    with pytest.raises(ValueError, match="wrong checksum"):
        load_dataset("mnist")
    assert not any((tmp_path / "cache" / "mnist").iterdir())


@pytest.mark.parametrize(
    ("name", "names", "train", "test", "coarse"),
    [
        ("cifar10", "batches.meta.txt", "data_batch_1.bin", "test_batch.bin", b""),
        ("cifar100", "fine_label_names.txt", "train.bin", "test.bin", b"\x13"),
    ],
)
def test_cifar(serve_dataset, name, names, train, test, coarse):
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    planes = [b"".join(image[..., c].tobytes() for c in range(3)) for image in images]
    members = {
        test: coarse + b"\0" + planes[1],
        train: coarse + b"\1" + planes[0],
        names: b"ship\nfrog\n\n",
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for member, content in members.items():
            info = tarfile.TarInfo(f"cifar/{member}")
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    serve_dataset(name, dict.fromkeys(get_registered_urls(name), archive.getvalue()))
    data = load_dataset(name)
    assert_array_equal(data.images, images, strict=True)
    assert (data.classes, data.y.tolist()) == (("ship", "frog"), [1, 0])
    assert data.splits.tolist() == [TRAIN, TEST]
