"""Interoperability with scikit-learn, PyG and notebooks."""

import annotationlib
import inspect
import io
import json
import re

import networkx
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from scipy import ndimage
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, train_test_split
from torch_geometric import transforms
from torch_geometric.data import Batch

import vgcn
from tests.synthetic_images import make_bar_dataset, make_blob_image
from tests.training.helpers import make_sampler
from vgcn import nn
from vgcn.settings.training import Recipe

FAST_OPTIONS = {"epochs": 6, "preset": "fast", "random_state": 0, "backbone": "none"}


@pytest.fixture(scope="module")
def graphs():
    return vgcn.images_to_graphs(*make_bar_dataset(96), n_segments=16, features="rich")


@pytest.fixture(scope="module")
def model():
    return vgcn.VGCNClassifier(**FAST_OPTIONS).fit(*make_bar_dataset(48))


def test_graph_set_works_with_model_selection(graphs):
    model, y = vgcn.VGCNClassifier(**FAST_OPTIONS), graphs.targets
    scores = cross_val_score(model, graphs, y, cv=GroupKFold(2), groups=np.arange(96) // 8)
    assert scores.min() > 0.8
    search = GridSearchCV(model, {"learning_rate": [1e-9, 0.003]}, cv=2).fit(graphs)
    assert search.best_params_ == {"learning_rate": 0.003}
    train, test = train_test_split(graphs, test_size=16, random_state=0)
    assert (len(train), len(test), test.settings) == (80, 16, graphs.settings)
    np.testing.assert_array_equal(search.predict_proba(list(test)), search.predict_proba(test))


def test_fit_transform_matches_fit_then_transform(graphs):
    model = vgcn.VGCNClassifier(**FAST_OPTIONS)
    np.testing.assert_array_equal(model.fit_transform(graphs), model.fit(graphs).transform(graphs))


def test_sampling_frequency_matches_weights(graphs):
    subset = graphs[:6]
    subset.weights = np.array([0.5, 0.5, 2, 1.5, 0.5, 1])
    y = np.array([0, 0, 0, 1, 1, 1])
    sampler = make_sampler(subset, y, Recipe())
    sample_counts = np.bincount(
        np.concatenate([sampler.list_batch_indices(epoch)[0] for epoch in range(400)])
    )
    np.testing.assert_allclose(sample_counts / 400, subset.weights, atol=0.1)


def test_zero_weight_samples_are_ignored():
    images, y = make_bar_dataset(96)
    corrupted_y, weights = y.copy(), (np.arange(96) < 32).astype(float)
    corrupted_y[32:] = np.roll(y, 1)[32:]
    model = vgcn.VGCNClassifier(**FAST_OPTIONS | {"epochs": 20}).fit(
        images, corrupted_y, sample_weight=weights
    )
    assert model.score(images[32:], y[32:]) > 0.8
    for invalid_weights in (weights[1:], -weights, 0 * weights):
        with pytest.raises(ValueError, match="sample_weight"):
            model.fit(images, y, sample_weight=invalid_weights)


def test_transform_composes_with_pyg_transforms():
    pyg_transforms = [transforms.Delaunay(), transforms.FaceToEdge(), transforms.Cartesian()]
    image = torch.from_numpy(make_blob_image(32, 32) / np.float32(255)).permute(2, 0, 1)
    data = transforms.Compose([vgcn.ToVoronoiGraph(75), *pyg_transforms])(image)
    assert data.edge_attr.shape == (data.num_edges, 2)
    with_edge_attr = vgcn.ToVoronoiGraph(75, add_edge_attr=True)(make_blob_image(32, 32))
    np.testing.assert_array_equal(
        with_edge_attr.edge_attr, vgcn.image_to_graph(make_blob_image(32, 32), 75).edge_attr
    )


def test_geo_conv_accepts_pyg_arguments():
    conv, x = nn.GeoConv(1, 1), torch.tensor([[1.0], [2.0], [4.0]])
    conv.weight.data = torch.tensor([[1.0, 10, 100, 1000, 10_000]])  # Self, left, right, up, down.
    edges = torch.tensor([[1, 0, 2, 0], [0, 1, 0, 2]])
    pos = torch.tensor([[0.0, 0], [1, 0], [0, 1]])
    torch.testing.assert_close(conv(x, edges, pos), torch.tensor([[40_201.0], [12], [1004]]))
    with pytest.raises(ValueError, match="needs pos"):
        conv(x, edges)


def test_geo_accepts_default_arguments_and_centred_positions(graphs):
    network = nn.Geo(graphs.num_features, 3).eval()
    centred = Batch.from_data_list([transforms.Center()(g.to_pyg()) for g in graphs[:4]])
    assert network(centred).shape == (4, 3)
    level = vgcn.nn.pyramid.GraphLevel.from_batch(vgcn.nn.batch.as_batch(centred))
    assert len(level.pooled[0].pos) == 4 * 4


def test_public_return_types_are_exported():
    public = [getattr(vgcn, name) for name in vgcn.__all__]
    members = [
        getattr(member, "fget", getattr(member, "_function", member))
        for owner in filter(inspect.isclass, public)
        for name, member in inspect.getmembers(owner)
        if name == "__call__" or not name.startswith("_")
    ]
    package_classes = {
        cls.__name__ for cls in _iter_subclasses(object) if str(cls.__module__).startswith("vgcn.")
    }
    returned = {
        name
        for function in filter(inspect.isfunction, public + members)
        for name in re.findall(
            r"\w+",
            annotationlib.get_annotations(function, format=annotationlib.Format.STRING).get(
                "return", ""
            ),
        )
    }
    assert "Explanation" in returned
    assert returned & package_classes <= {*vgcn.__all__}


def _iter_subclasses(cls):
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _iter_subclasses(subclass)


def test_images_to_graphs_accepts_labels_and_seeds():
    images = [make_blob_image(20, 30, seed=seed) for seed in range(3)]
    label_maps = [np.indices((20, 30)).sum(0) // size - 1 for size in (5, 9, 30)]
    graphs = vgcn.images_to_graphs(images, labels=label_maps)
    for graph, image, labels in zip(graphs, images, label_maps, strict=True):
        means = ndimage.mean(image[..., 0] / 255, labels, range(labels.max() + 1))
        np.testing.assert_allclose(graph.x[:, 0], means, rtol=1e-5)
    seeds = [(2, 2), (25, 3), (14, 18)]
    for seeds_argument in (seeds, [seeds] * 3):
        for graph in vgcn.images_to_graphs(
            np.stack(images), seeds=seeds_argument, keep_labels=True
        ):
            assert graph.labels[[2, 3, 18], [2, 25, 14]].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="2 entries for 3 images"):
        vgcn.images_to_graphs(images, labels=label_maps[:2])
    with pytest.raises(ValueError, match=r"(?i)image 1.*labels"):
        vgcn.images_to_graphs(images, labels=[label_maps[0], label_maps[1][:5], label_maps[2]])


def test_model_with_custom_regions_rejects_other_inputs(tmp_path):
    images, y = make_bar_dataset(24)
    height, width = images.shape[1:3]
    cells = np.arange(height)[:, None] // 4 * width + np.arange(width) // 4
    graphs = vgcn.GraphSet.from_graphs((vgcn.image_to_graph(x, labels=cells) for x in images), y)
    vgcn.VGCNClassifier(**FAST_OPTIONS).fit(graphs, images=images).save(tmp_path)
    model = vgcn.load_model(tmp_path)
    rebuilt = vgcn.images_to_graphs(images, labels=[cells] * 24, settings=model.settings_)
    np.testing.assert_array_equal(model.predict_proba(rebuilt), model.predict_proba(graphs))
    np.testing.assert_array_equal(rebuilt.identities, graphs.identities)
    for invalid_input in (images, vgcn.images_to_graphs(images, settings=model.settings_)):
        with pytest.raises(ValueError, match="your own regions"):
            model.predict(invalid_input)


def test_from_graphs_rejects_incompatible_graphs():
    first = vgcn.image_to_graph(make_blob_image(16, 16))
    cases = {
        "features='rich'": [first, vgcn.image_to_graph(make_blob_image(16, 16), features="rich")],
        "1 channel": [first, vgcn.image_to_graph(make_blob_image(16, 16)[..., 0])],
        "Data, not a Graph": [first.to_pyg()],
        "at least one": [],
    }
    for message, graphs in cases.items():
        with pytest.raises(ValueError, match=message):
            vgcn.GraphSet.from_graphs(graphs)


def test_save_infers_format_from_suffix(model, tmp_path):
    explanation = model.explain(make_bar_dataset(1)[0][0])
    graph = explanation.graph
    for result, suffixes in ((explanation, "png SVG pdf csv"), (graph, "png SVG geojson graphml")):
        for suffix in suffixes.split():
            result.save(str(path := tmp_path / f"a.{suffix}"))
            magic_bytes = {"png": b"\x89PNG", "pdf": b"%PDF", "csv": b"region,x,y", "geojson": b"{"}
            assert path.read_bytes().startswith(magic_bytes.get(suffix, b"<?xml"))
        with pytest.raises(ValueError, match="must end in"):
            result.save(tmp_path / "a.txt")
    assert len(json.loads((tmp_path / "a.geojson").read_bytes())["features"]) == graph.num_nodes
    assert networkx.read_graphml(tmp_path / "a.graphml").number_of_edges() == len(graph.pairs)
    graph.save(tmp_path / "a.safetensors")
    (loaded,) = vgcn.load_graphs(tmp_path / "a.safetensors")
    np.testing.assert_equal((loaded.x, loaded.labels), (graph.x, graph.labels))


def test_results_render_as_png_in_notebooks(model, graphs):
    image = make_bar_dataset(1)[0][0]
    explanation = model.explain(image)
    for result in (explanation, explanation.graph, model.map(np.hstack([image] * 3), level=0)):
        assert min(Image.open(io.BytesIO(result._repr_png_())).size) > 100
    assert graphs[0]._repr_png_() is None  # Without a label map, notebooks fall back to repr.


def test_plot_colours_each_region_by_its_value():
    graph = vgcn.image_to_graph(
        np.zeros((4, 6), np.uint8), labels=np.tile(np.arange(6) // 2, (4, 1))
    )

    def plot_values(values):
        ax = graph.plot(values, ax=Figure().subplots())
        return ax, np.asarray(ax.images[0].get_array())[0, ::2]

    np.testing.assert_allclose(plot_values(np.eye(3))[1], np.eye(3))
    ax, colours = plot_values(["b", "$a", "b"])
    assert [text.get_text() for text in ax.get_legend().texts] == ["$a", "b"]
    assert (colours == colours[0]).all(axis=1).tolist() == [True, False, True]
    ax, colours = plot_values(torch.tensor([2.0, np.nan, 5.0], requires_grad=True))
    assert ax.figure.axes[1].get_ylim() == (2, 5)
    np.testing.assert_allclose(colours[1], 0.25)
    with pytest.raises(ValueError, match="each of 3 regions"):
        plot_values([1, 2])


@pytest.mark.parametrize(
    ("options", "python_message", "cli_message"),
    [
        ({"n_segments": 0}, "n_segments must", "--n-segments must"),
        ({"bands": "5"}, "with bands=.", "with --bands."),
        ({"n_segments": 4, "region_size": 4}, "n_segments or region_size", "or --region-size"),
        ({"n_jobs": 0}, "n_jobs must", "--n-jobs must"),
    ],
)
def test_error_uses_python_or_cli_option_name(
    options, python_message, cli_message, tmp_path, vgcn_cli
):
    Image.fromarray(make_blob_image(16, 16)).save(path := tmp_path / "a.png")
    flags = [word for k, v in options.items() for word in ("--" + k.replace("_", "-"), v)]
    assert cli_message in vgcn_cli("graph", path, "-o", tmp_path / "a.svg", *flags)[0]
    with pytest.raises(ValueError, match=re.escape(python_message)):
        vgcn.image_to_graph(path, **options)
