from dataclasses import replace

import gudhi
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch

import vgcn
from benchmarks.pyg_baselines import BASELINES
from tests.nn.helpers import assert_modules_close, use_threads
from tests.synthetic_images import make_blob_image
from tests.training.helpers import make_sampler
from vgcn import nn
from vgcn.features.blocks import get_feature_layout
from vgcn.graphs.fingerprint import DatasetFingerprint
from vgcn.nn.batch import Topology
from vgcn.nn.clustering import cluster_graclus, cluster_quadtree_siblings
from vgcn.nn.hardware import choose_hardware
from vgcn.nn.persistence import compute_persistence_pairs
from vgcn.nn.pyramid import GraphLevel
from vgcn.nn.registry import MODELS
from vgcn.settings.training import Recipe
from vgcn.training.trainer import Trainer


def get_architecture(name, channels, preset="balanced"):
    return (
        MODELS[name]
        .make_hyperparameters(
            DatasetFingerprint(100, get_feature_layout("plain", channels), 75, 784), preset
        )
        .architecture
    )


@pytest.mark.parametrize(
    ("name", "channels", "parameter_count"),
    [
        ("hgnn", 1, 55_100),
        ("hgnn", 3, 55_364),
        ("sgcn", 1, 40_346),
        ("gcn4", 1, 101_365),
        ("gcn4", 3, 101_657),
        ("togl", 1, 100_889),
        ("wavemesh", 1, 30_506),
        ("wavemesh", 3, 139_178),
    ],
)
def test_parameter_counts_match_publications(name, channels, parameter_count):
    network = MODELS[name].make_network(channels + 2, 10, **get_architecture(name, channels))
    assert sum(weight.numel() for weight in network.parameters()) == parameter_count


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "preset"),
    [
        (name, preset)
        for name in ("hgnn", "sgcn", "gcn4", "togl", "wavemesh")
        for preset in MODELS[name].presets
    ],
)
def test_baseline_matches_pyg_reference(name, preset, dtype):
    torch.manual_seed(0)
    images = [make_blob_image(20, 24, 1, seed) for seed in range(9)]
    graphs = vgcn.images_to_graphs(images, settings=MODELS[name].make_settings(480, ""))
    data = Batch.from_data_list(list(graphs.to_pyg()))
    data.pos += 0.1 * torch.rand_like(data.pos)  # Break ties, whose order is unspecified.
    x = (data.x + 0.01 * torch.rand_like(data.x)).to(dtype)
    module = MODELS[name].make_network(3, 4, **get_architecture(name, 1, preset)).to(dtype)
    reference = BASELINES[name](3, 4, **get_architecture(name, 1, preset)).to(dtype)
    reference.load_state_dict(module.state_dict())

    def run_forward(network, x):
        data.x = x
        return network.train(name in ("gcn4", "togl"))(data)

    with use_threads(2):
        assert_modules_close(module, reference, x, run_forward)


@given(st.integers(1, 12), st.floats(0, 1), st.integers(0, 999), st.booleans())
def test_persistence_pairs_match_gudhi(node_count, density, seed, has_ties):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 4 if has_ties else 10**6, (node_count, 2)).astype(np.float32)
    pairs = np.argwhere(np.triu(rng.random((node_count, node_count)) < density, 1))
    topology = Topology.from_pyg(torch.tensor(np.vstack([pairs, pairs[:, ::-1]]).T), node_count)
    deaths, cycles, _ = compute_persistence_pairs(values, topology)
    for k, filtration in enumerate(values.T):
        tree = gudhi.SimplexTree()
        for simplex in [*([node] for node in range(node_count)), *pairs.tolist()]:
            tree.insert(simplex, filtration[simplex].max())
        max_value = filtration[pairs].max() if len(pairs) else filtration.max()
        expected = {0: [], 1: []}
        for dimension, (birth, death) in tree.persistence(
            min_persistence=-1, persistence_dim_max=True
        ):
            expected[dimension].append((birth, min(death, max_value)))
        assert sorted(zip(filtration, filtration[deaths[:, k]], strict=True)) == sorted(expected[0])
        assert sorted(map(tuple, filtration[cycles[cycles[:, k, 0] >= 0, k]])) == sorted(
            expected[1]
        )


def make_level(graph):
    return GraphLevel.from_batch(nn.collate(vgcn.GraphSet.of(graph), np.array([0, 0])))


def test_wave_pool_merges_sibling_leaves():
    image = np.zeros((16, 16), np.uint8)
    image[4:6, 8:10] = image[8:12, :4] = 255
    level, node_counts = make_level(vgcn.image_to_graph(image, method="wavemesh")), []
    for _ in range(5):
        node_counts.append(len(level.pos) // 2)
        level, _ = replace(level, cluster_nodes=cluster_quadtree_siblings).pooled
    assert node_counts == [13, 7, 4, 1, 1]
    assert level.pos.tolist() == [[8, 8]] * 2


def test_graclus_finds_maximal_matching():
    graph = vgcn.image_to_graph(make_blob_image(), 40)
    parents, parent_offsets = cluster_graclus(make_level(graph), 5)
    np.testing.assert_array_equal(parents[40:], parents[:40] + parent_offsets[1])
    sizes, (a, b) = np.bincount(parents), parents[graph.pairs.T]
    assert set(sizes) <= {1, 2}
    assert (a == b).sum() == (sizes[: parent_offsets[1]] == 2).sum()
    assert (sizes[a] + sizes[b] > 2).all()


@pytest.mark.parametrize(
    ("overrides", "expected_rates"),
    [
        ({"drops": (1 / 2, 5 / 6)}, [1, 1, 1, 0.1, 0.1, 0.01]),
        ({"halve_after": 1}, [1, 1, 1, 1, 0.5, 0.5]),
    ],
)
def test_learning_rate_schedule_matches_recipe(overrides, expected_rates, monkeypatch):
    graphs, y = vgcn.images_to_graphs(np.zeros((4, 2, 2))), np.arange(4) % 2
    recipe = Recipe(epochs=6, patience=None, learning_rate=1, **overrides)
    sampler = make_sampler(graphs, y, recipe)
    trainer = Trainer(nn.GCN4(3, 2), sampler, choose_hardware("cpu", "fp32"))
    actual_rates = []
    losses = [3, 2, 2, 2, 1, 1]
    monkeypatch.setattr(trainer, "_validate_epoch", lambda epoch: (losses[epoch], 0))
    trainer.optimisers[0].register_step_pre_hook(
        lambda optimiser, *_: actual_rates.append(optimiser.param_groups[0]["lr"])
    )
    trainer.run(lambda *_: None)
    assert actual_rates == pytest.approx(expected_rates)
