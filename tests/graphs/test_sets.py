import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import save_file
from torch_geometric.loader import DataLoader

import vgcn
from tests.synthetic_images import make_blob_image
from vgcn.datasets.samples import TEST, TRAIN, Dataset


def assert_graphs_equal(actual, expected):
    for name in ("x", "pos", "edge_index", "edge_attr", "labels", "shape"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("n_jobs", [1, 2, 5])
@pytest.mark.parametrize("options", [{}, {"edges": "knn", "features": "rich"}, {"max_skew": 20}])
def test_set_matches_single_image_graphs(n_jobs, options):
    images = [
        make_blob_image(*size, seed=i)
        for i, size in enumerate([(9, 9)] * 5 + [(30, 12), (2, 3)] * 3)
    ]
    graphs = vgcn.images_to_graphs(images, None, 10, keep_labels=True, n_jobs=n_jobs, **options)
    assert len(graphs) == len(images)
    for image, graph in zip(images, graphs, strict=True):
        assert_graphs_equal(graph, vgcn.image_to_graph(image, min(10, image.size // 3), **options))


def test_shared_and_per_image_masks():
    images, mask = (
        np.stack([make_blob_image(seed=0), make_blob_image(seed=1)]),
        np.tri(28, dtype=bool),
    )
    for masks, expected_mask in [
        (mask, mask),
        ([mask, ~mask], ~mask),
        (np.stack([mask, ~mask]), ~mask),
    ]:
        graphs = vgcn.images_to_graphs(images, mask=masks, keep_labels=True)
        assert_graphs_equal(graphs[1], vgcn.image_to_graph(images[1], mask=expected_mask))


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_images_of_one_dtype_share_a_value_range(n_jobs):
    dark, bright = np.full((4, 4), 1000, np.uint16), np.full((4, 4), 60000, np.uint16)
    graphs = vgcn.images_to_graphs([dark, dark, dark.astype("f4") / 4000, bright], n_jobs=n_jobs)
    actual = [graph.x[0, 0] for graph in graphs]
    np.testing.assert_allclose(actual, [1000 / 65535] * 2 + [0.25, 60000 / 65535], atol=1e-5)
    assert vgcn.image_to_graph(dark).x[0, 0] == pytest.approx(1000 / 4095, abs=1e-5)


def test_value_range_excludes_test_split():
    images = np.stack([np.full((4, 4, 1), value) for value in (-1.0, 1.0, 1.5)])
    data = Dataset(
        images,
        y=np.array([0, 1, 1]),
        classes=("a", "b"),
        splits=np.array([TRAIN, TRAIN, TEST], "i1"),
    )
    assert vgcn.images_to_graphs(data).settings.pixel_format.value_ranges == (("float", -1, 1),)


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("f4", (-1e-6, 1 + 1e-6), (0, 1)),
        ("f4", (0, 200), (0, 255)),
        ("f4", (-0.01, 250), (0, 255)),
        ("f8", (-1, 1), (-1, 1)),
        ("f8", (-1e-6, 1e-6), (-1e-6, 1e-6)),
        ("f8", (-3, -3), (-3, 0)),
        ("u2", (0, 100), (0, 4095)),
        ("u2", (0, 200), (0, 255)),
        ("i2", (0, 200), (0, 255)),
        ("i2", (-1, 200), (0, 255)),
        ("i2", (-90, 200), (-90, 200)),
        ("i4", (5, 70_000), (5, 70_000)),
    ],
)
def test_value_range_inference(dtype, values, expected):
    graphs = vgcn.images_to_graphs([np.array([values], dtype)])
    assert graphs.settings.pixel_format.value_ranges[0][1:] == expected


def test_value_range_overrides_and_clips():
    graph = vgcn.image_to_graph(np.array([[0, 150, 255]], np.uint8), value_range=(100, 200))
    np.testing.assert_allclose(graph.x[:, 0], [0, 0.5, 1], atol=1e-5)


def test_set_is_greyscale_only_if_all_images_are():
    grey = make_blob_image(channels=1)
    assert vgcn.images_to_graphs([grey.repeat(3, 2), grey]).num_features == 3
    mixed = vgcn.images_to_graphs([grey, grey, make_blob_image()], keep_labels=True)
    assert_graphs_equal(mixed[0], vgcn.image_to_graph(grey.repeat(3, 2)))
    with pytest.raises(ValueError, match="Image 0 has 1, Image 1 has 5"):
        vgcn.images_to_graphs([grey, make_blob_image(channels=5)])


def test_invalid_files_are_reported_or_skipped(tmp_path):
    paths = [tmp_path / f"{i}.png" for i in range(6)]
    for i, path in enumerate(paths):
        Image.fromarray(make_blob_image(seed=i)).save(path)
    paths[0].write_bytes(paths[0].read_bytes()[:200])
    paths[3].unlink()
    with pytest.raises(ValueError, match=r"(?s)2 images.*0\.png is damaged.*3\.png does not exist"):
        vgcn.images_to_graphs(paths)
    error_indices = []
    graphs = vgcn.images_to_graphs(
        paths, list("abcdef"), on_error=lambda i, _: error_indices.append(i)
    )
    assert error_indices == [0, 3]
    assert graphs.targets.tolist() == list("bcef")
    assert graphs.paths[2] == str(paths[4])
    np.testing.assert_array_equal(graphs[2].x, vgcn.image_to_graph(paths[4]).x)


def test_nan_error_reports_image_index():
    images = np.zeros((9, 4, 4))
    images[6, 2, 3] = np.nan
    with pytest.raises(ValueError, match=r"^Image 6 has 1 NaN .* row 2, column 3"):
        vgcn.images_to_graphs(images)


def test_noise_amount_and_thread_independence():
    images = np.full((40, 20, 20), 0.5)
    a, b = (
        vgcn.images_to_graphs(images, None, 400, noise="gaussian:0.1", n_jobs=n) for n in (1, 3)
    )
    np.testing.assert_array_equal(a.arrays.x, b.arrays.x)
    assert a.arrays.x[:, 0].std() == pytest.approx(0.1, rel=0.03)
    values = vgcn.images_to_graphs(images, None, 400, noise="salt-pepper:0.1").arrays.x[:, 0]
    assert [(values == 0).mean(), (values == 1).mean()] == pytest.approx([0.05, 0.05], rel=0.1)


@pytest.fixture
def graphs():
    images = [make_blob_image(6 + i, 9, seed=i) for i in range(5)]
    return vgcn.images_to_graphs(images, ["é", "b", "é", "a", "b"], 7, keep_labels=True)


@pytest.mark.parametrize(
    ("index", "expected_indices"),
    [(slice(1, 4), [1, 2, 3]), ([4, -5], [4, 0]), (np.arange(5) > 2, [3, 4]), (slice(0), [])],
)
def test_indexing_returns_subset(graphs, index, expected_indices):
    subset = graphs[index]
    assert subset.targets.tolist() == graphs.targets[expected_indices].tolist()
    for graph, i in zip(subset, expected_indices, strict=True):
        assert_graphs_equal(graph, graphs[i])


def test_plot_requires_label_map():
    graph = vgcn.images_to_graphs([make_blob_image()])[0]
    with pytest.raises(ValueError, match="keep_labels=True"):
        graph.plot()


def test_pyg_loader(graphs):
    dataset = pickle.loads(pickle.dumps(graphs.to_pyg()))
    (batch,) = DataLoader(dataset, batch_size=5)
    assert (dataset.num_classes, dataset.num_features) == (3, 5)
    assert batch.y.tolist() == [2, 1, 2, 0, 1]
    np.testing.assert_array_equal(batch[3].edge_index, graphs[3].edge_index)
    assert vgcn.images_to_graphs([make_blob_image()] * 2, [7, 3]).to_pyg()[0].y.tolist() == [7]


def test_save_load_round_trip(graphs, tmp_path):
    graphs = replace(graphs, paths=["a b", "é", "", "c", "d"], splits=np.arange(5, dtype="i1") % 3)
    graphs.save(tmp_path / "set.safetensors")
    loaded = vgcn.load_graphs(tmp_path / "set.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["set.safetensors"]
    for name in ("settings", "classes", "paths", "groups"):
        assert getattr(loaded, name) == getattr(graphs, name)
    np.testing.assert_array_equal(loaded.splits, graphs.splits)
    np.testing.assert_array_equal(loaded.targets, graphs.targets)
    for a, b in zip(loaded, graphs, strict=True):
        assert_graphs_equal(a, b)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda arrays, _: arrays["pairs"].fill(7), "damaged.*node"),
        (lambda arrays, _: arrays["pairs"].fill(-1), "damaged.*node"),
        (lambda arrays, _: arrays["sizes"].fill(3), "damaged.*shape"),
        (lambda arrays, _: arrays["y"].fill(9), "damaged.*label"),
        (lambda arrays, _: arrays["y"].fill(-1), "damaged.*label"),
        (lambda arrays, _: arrays.update(splits=np.full(5, 7, "i1")), "damaged.*split"),
        (lambda arrays, _: arrays["x"][-1:, -1].fill(np.nan), "damaged.*finite"),
        (lambda arrays, _: arrays["pos"][:1].fill(np.inf), "damaged.*finite"),
        (lambda arrays, _: arrays["pair_attr"][:1].fill(np.nan), "damaged.*finite"),
        (lambda arrays, _: arrays["labels"][-1:].fill(99), "damaged.*region"),
        (lambda _, header: header.update(format_version=3), "damaged.*checksum"),
        (lambda arrays, _: arrays.pop("pos"), "damaged.*pos"),
        (lambda _, header: header.update(format_version=99), "Upgrade vgcn"),
        (lambda _, header: header.update(kind="model"), "holds a model"),
    ],
)
def test_corrupt_file_is_rejected(graphs, tmp_path, corrupt, message):
    path = tmp_path / "set.safetensors"
    graphs.save(path)
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["vgcn"])
        arrays = {name: file.get_tensor(name).copy() for name in file.offset_keys()}
    header["format_version"] = 2  # Format 2 has no checksum, so validation must fail instead.
    corrupt(arrays, header)
    save_file(arrays, path, {"vgcn": json.dumps(header)})
    with pytest.raises(ValueError, match=rf"set\.safetensors.*{message}"):
        vgcn.load_graphs(path)


def test_checksum_detects_bit_flips(graphs, tmp_path):
    path = tmp_path / "set.safetensors"
    graphs.save(path)
    content = np.fromfile(path, np.uint8)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header_offset = content.tobytes().index(b"n_segments") + len('n_segments\\": ')
    for offset in [header_offset, *np.random.default_rng(0).integers(start, len(content), 20)]:
        (content ^ (np.arange(len(content)) == offset)).tofile(path)
        with pytest.raises(ValueError, match=r"damaged.*checksum"):
            vgcn.load_graphs(path)


def test_truncated_or_missing_file_is_rejected(graphs, tmp_path):
    path = tmp_path / "set.safetensors"
    with pytest.raises(ValueError, match="no saved graph set"):
        vgcn.load_graphs(path)
    graphs.save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        vgcn.load_graphs(path)
