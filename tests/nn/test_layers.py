"""Layers against PyG. float32 tests the fused kernels, and float64 the PyTorch fallback."""

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Batch, Data

import vgcn
from benchmarks.pyg_table2 import PygTable2
from tests.nn.helpers import assert_modules_close, use_threads
from tests.synthetic_images import make_blob_image
from tests.training.helpers import CLASSIFIER_NETWORKS
from vgcn import nn
from vgcn.features.blocks import get_feature_layout
from vgcn.graphs.fingerprint import DatasetFingerprint
from vgcn.nn.kernels import memory, parallel
from vgcn.nn.registry import MODELS

DTYPES = [torch.float32, torch.float64]


def make_random_edges(node_count):
    """Return directed edges with duplicates, self-loops, a hub and an isolated node."""
    edges = torch.randint(max(node_count - 1, 1), (2, 4 * node_count))
    edges[1, :node_count] = 0
    return edges


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("node_count", [1, 40, 900])
@pytest.mark.parametrize(
    ("name", "sizes"), [("GATConv", (7, 64, 2)), ("GATConv", (4, 5, 3)), ("GCNConv", (7, 5))]
)
def test_layers_match_pyg(name, sizes, node_count, dtype):
    torch.manual_seed(node_count)
    module, reference = (getattr(package, name)(*sizes).to(dtype) for package in (nn, pyg))
    torch.nn.init.normal_(reference.bias)
    module.load_state_dict(reference.state_dict())
    x, edges = torch.randn(node_count, sizes[0], dtype=dtype), make_random_edges(node_count)
    assert_modules_close(module, reference, x, lambda layer, x: layer(x, edges))


def test_attention_is_stable_for_large_logits():
    torch.manual_seed(0)
    module, reference = nn.GATConv(4, 5, 3), pyg.GATConv(4, 5, 3)
    module.load_state_dict(reference.state_dict())
    x, edges = 300 * torch.randn(30, 4), make_random_edges(30)
    torch.testing.assert_close(module(x, edges), reference(x, edges), rtol=1e-3, atol=0.1)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("row_count", [2, 1500])
def test_norm_relu_matches_pytorch(training, row_count):
    torch.manual_seed(0)
    module, reference = nn.NormReLU(32).train(training), torch.nn.BatchNorm1d(32).train(training)
    for tensor in (reference.weight, reference.bias, reference.running_mean):
        torch.nn.init.normal_(tensor)
    module.load_state_dict(reference.state_dict())
    x = torch.randn(row_count, 32) + 3
    assert_modules_close(
        module, reference, x, lambda m, x: m(x, x) if m is module else m(x).relu() + x
    )
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


def test_norm_is_accurate_for_small_variance_and_large_mean():
    x = 1000 + 0.01 * torch.randn(4000, 32, generator=torch.manual_seed(0))
    expected = torch.nn.BatchNorm1d(32).double()(x.double()).relu().float()
    torch.testing.assert_close(nn.NormReLU(32)(x), expected, atol=0.01, rtol=0)


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(parallel, "MIN_ROWS_PER_CHUNK", 8)  # Run small batches in parallel too.
    sizes = [(12, 12)] * 5 + [(1, 1), (1, 5), (3, 20)]
    return vgcn.images_to_graphs(
        [make_blob_image(*size, 1, i) for i, size in enumerate(sizes)], n_segments=10
    )


@pytest.mark.parametrize("thread_count", [1, 2, 3])
@pytest.mark.parametrize("attention", [True, False])
def test_table2_matches_pyg_with_shared_state_dict(graphs, attention, thread_count):
    torch.manual_seed(3)
    module, reference = nn.Table2(3, 10, attention=attention), PygTable2(3, 10, attention).double()
    reference.load_state_dict(module.state_dict())
    order = np.random.default_rng(0).permutation(len(graphs))
    batch, data = nn.collate(graphs, order), Batch.from_data_list(graphs[order].to_pyg()[:])

    def run_forward(network, x):
        batch.x, data.x = x, x.double()
        return network(batch) if network is module else network(data).float()

    margins = []
    for norm in [*reference.norms, reference.norm]:
        norm.register_forward_hook(lambda _, __, out: margins.append(out.abs().min().item()))
    with use_threads(thread_count):
        assert_modules_close(module, reference, batch.x, run_forward)
    assert min(margins) > 1e-5, "A ReLU input is so close to 0 that rounding changes its gradient."
    reloaded = nn.Table2(3, 10, attention=attention).eval()
    reloaded.load_state_dict(reference.state_dict())
    data.x = data.x.float()
    expected = reference.float().eval()(data)
    for grad_enabled in (True, False):  # In no-grad mode, batch norm is fused into attention.
        with torch.set_grad_enabled(grad_enabled), use_threads(thread_count):
            torch.testing.assert_close(reloaded(data), expected, rtol=1e-4, atol=1e-4)


def test_table2_parameter_count_matches_paper():
    assert sum(weight.numel() for weight in nn.Table2(3, 10).parameters()) == 31_946


def test_thread_pool_fallback_matches_openmp(graphs, monkeypatch):
    network, batch = nn.Table2(3, 10), nn.collate(graphs, np.arange(len(graphs)))
    with use_threads(3):
        expected = network(batch)
        monkeypatch.setattr(parallel, "_load_openmp_addresses", lambda: None)
        assert torch.equal(network(batch), expected)


def test_bf16_approximates_fp32():
    torch.manual_seed(0)
    conv, x, edges = nn.GATConv(4, 5, 3), torch.randn(600, 4), make_random_edges(600)
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        out = conv(x.to(dtype), edges)
        assert out.dtype == dtype
        results.append([out, *torch.autograd.grad(out.float().square().sum(), conv.parameters())])
    for fp32_result, bf16_result in zip(*results, strict=True):
        assert (fp32_result - bf16_result).norm() < 0.02 * fp32_result.norm()


def test_pool_reuses_block_only_after_views_are_freed():
    tensor, _ = memory.allocate_tensor(1000, 64)
    address, live_view = tensor.data_ptr(), tensor.fill_(1)[5:].numpy()
    del tensor, _
    assert memory.allocate_tensor(1000, 64)[0].fill_(2).data_ptr() != address
    assert (live_view == 1).all()
    del live_view
    assert memory.allocate_tensor(1000, 64)[0].data_ptr() == address


@pytest.mark.parametrize(
    ("edges", "batch", "message"),
    [
        ([[0], [3]], None, "from 0 to 2"),
        ([[-1], [0]], None, "from 0 to 2"),
        ([[0, 1]], None, "2xE"),
        ([[0], [2]], [0, 0, 1], "different graphs"),
        ([[0], [1]], [1, 1, 0], "ascending"),
    ],
)
def test_invalid_edges_raise_value_error(edges, batch, message):
    data = Data(torch.zeros(3, 3), torch.tensor(edges), batch=batch and torch.tensor(batch))
    with pytest.raises(ValueError, match=message):
        nn.Table2(3, 2)(data)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [m for m in CLASSIFIER_NETWORKS if m != "togl"])
def test_network_tensors_stay_on_device(graphs, name, dtype):
    """The meta device has no data, so a tensor left on the host or copied to it raises an error.

    TOGL is excluded because it computes persistence on the host.
    """
    architecture, _ = MODELS[name].make_hyperparameters(
        DatasetFingerprint(100, get_feature_layout("rich", 1), 10, 100), "balanced"
    )
    network = MODELS[name].make_network(3, 10, **architecture).to("meta")
    logits = network(nn.collate(graphs, np.arange(len(graphs))).to("meta", dtype))
    logits.sum().backward()
    # In training, a multiple-instance network returns four scores per member and class.
    row_shape = (4, 10, 4) if name == "vgcn-attend" else (10,)
    assert (logits.shape, logits.dtype) == ((len(graphs), *row_shape), torch.float32)
    assert all(weight.grad.is_meta for weight in network.parameters())
