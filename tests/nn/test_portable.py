"""The PyTorch operators that a GPU runs match the fused CPU kernels in training mode."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from vgcn import nn
from vgcn.nn.affinity import build_device_affinity
from vgcn.nn.batch import as_batch
from vgcn.nn.kernels import memory
from vgcn.nn.kernels.pool import max_pool
from vgcn.nn.layers import gat_conv, norm_relu, pair_attention, spatial_conv
from vgcn.nn.layers.shape_conv import ShapeConv
from vgcn.nn.layers.spline_conv import SplineConv
from vgcn.nn.pyramid import GraphLevel

SIDE, WIDTH = 48, 32
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.015}


def disable_kernels(monkeypatch):
    for module in (memory, gat_conv, norm_relu, pair_attention, spatial_conv):
        monkeypatch.setattr(module, "can_use_kernels", lambda x: False)


@pytest.fixture(scope="module")
def batch():
    """Two grid graphs, each with a hub adjacent to nearly every node, to produce long sums."""
    nodes = torch.arange(SIDE * SIDE)
    grid, spokes = nodes.view(SIDE, SIDE), nodes[2 * SIDE :]
    sources = torch.cat([grid[:, :-1].flatten(), grid[:-1].flatten(), 0 * spokes])
    targets = torch.cat([grid[:, 1:].flatten(), grid[1:].flatten(), spokes])
    edges = torch.stack([torch.cat([sources, targets]), torch.cat([targets, sources])])
    pos = torch.stack([nodes % SIDE, nodes // SIDE], 1) + 0.5
    graph = Data(pos, edges, torch.ones(edges.shape[1], 1), pos=pos)
    return as_batch(Batch.from_data_list([graph, graph]))


def apply_to_topology(layer, x, batch):
    return layer(x, batch.topology)


def apply_to_level(layer, x, batch):
    return layer(x, GraphLevel.from_batch(batch))


LAYERS = {
    "mean": (torch.nn.Identity, lambda _, x, batch: batch.topology.graph_means.apply(x)),
    "tied maximum": (
        torch.nn.Identity,
        lambda _, x, batch: max_pool(x, batch.topology.graph_means),
    ),
    "norm": (lambda: nn.NormReLU(WIDTH), lambda layer, x, _: layer(x, x)),
    "gcn": (lambda: nn.GCNConv(WIDTH, 64), apply_to_topology),
    "gat": (lambda: nn.GATConv(WIDTH, 64, 2), apply_to_topology),
    "pairs": (lambda: pair_attention.PairAttention(WIDTH, 32, 2), apply_to_topology),
    "gates": (lambda: spatial_conv.SpatialConv(WIDTH, 16, 8), apply_to_level),
    "geo": (lambda: nn.GeoConv(WIDTH, 64), apply_to_level),
    "spline": (lambda: SplineConv(WIDTH, 32), apply_to_level),
    "shape": (
        lambda: ShapeConv(WIDTH, 64),
        lambda layer, x, batch: layer(x, batch, GraphLevel.from_batch(batch)),
    ),
}


def compute_outputs_and_gradients(layer, run_forward, x, batch):
    leaf = x.clone().requires_grad_()
    out = run_forward(layer.train(), leaf, batch)
    # Positive gradients expose the saturation of a low-precision accumulator.
    out.backward(0.5 + torch.rand(out.shape, generator=torch.manual_seed(1)).to(out))
    grads = {name: weight.grad for name, weight in layer.named_parameters()}
    return {"out": out.detach(), "x": leaf.grad, **grads, **dict(layer.named_buffers())}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_portable_layers_match_fused_layers(batch, monkeypatch, name, dtype):
    torch.manual_seed(0)
    make_layer, run_forward = LAYERS[name]
    layer, x = make_layer(), (1 + 0.5 * torch.randn(len(batch.x), WIDTH)).to(dtype)
    if name == "tied maximum":
        x = x.clamp(max=1)
    # Gradients through two batch norms lose precision to cancellation.
    tolerance = max(TOLERANCES[dtype], 2e-3 if name == "shape" else 0)
    fused = compute_outputs_and_gradients(copy.deepcopy(layer), run_forward, x, batch)
    disable_kernels(monkeypatch)
    for key, actual in compute_outputs_and_gradients(layer, run_forward, x, batch).items():
        expected = fused[key].double()
        assert actual.dtype == fused[key].dtype, key
        assert (actual - expected).norm() <= tolerance * expected.norm(), key
        if key in ("out", "x"):  # The overall norm would mask an error in the hub's row.
            hub_error = (actual[0] - expected[0]).norm()
            assert hub_error <= 2 * tolerance * expected[0].norm(), key


def test_bf16_mean_of_many_rows_is_exact(monkeypatch):
    disable_kernels(monkeypatch)
    means = as_batch(Data(torch.ones(576, 1), torch.zeros(2, 0, dtype=int))).topology.graph_means
    mean = means.apply(torch.ones(576, 4, dtype=torch.bfloat16))
    np.testing.assert_array_equal(mean.float(), [[1] * 4])


@pytest.mark.parametrize("stride", [None, 3])
def test_tensor_affinity_matches_host_affinity(batch, stride):
    x = torch.randn(len(batch.x), 5, generator=torch.manual_seed(0))
    mask = stride and np.arange(len(x)) % stride == 0
    expected, actual = (  # The kernels do not support float64.
        build_device_affinity(replace(batch, x=rows), 3, torch.tensor(0.7), mask).apply(rows)
        for rows in (x, x.double())
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
