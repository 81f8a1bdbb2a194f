"""The Triton kernels equal PyTorch's operators. Without a GPU, Triton interprets them."""

import copy

import numpy as np
import pytest
import torch

import vgcn
from tests.nn.trainers import assert_results_close
from tests.synthetic_images import make_blob_image
from vgcn.nn import GATConv, GeoConv, NormReLU, collate, packing
from vgcn.nn.device_check import measure_training_error
from vgcn.nn.gpu_kernels import dispatch
from vgcn.nn.layers.readout import compute_graph_means
from vgcn.nn.models.network import PaddableNetwork
from vgcn.nn.pyramid import GraphLevel

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # In masked lanes.

DEVICE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
INDICES = np.array([2, 0, 1])
WIDTH = 37  # It fills no block.
LAYERS = {
    "attention": (lambda: GATConv(WIDTH, 10, 2), lambda f, x, level: f(x, level.topology)),
    "directions": (lambda: GeoConv(WIDTH, 5), lambda f, x, level: f(x, level)),
    "means": (torch.nn.Module, lambda _, x, level: compute_graph_means(x, level.topology)),
}


@pytest.fixture(autouse=True)
def _enable_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "enabled_devices", {DEVICE})


@pytest.fixture(scope="module")
def graphs():
    """Graphs of 1, 12 and over 64 nodes."""
    images = [make_blob_image(side, side, seed=side) for side in (2, 10, 27)]
    return vgcn.images_to_graphs(images, region_size=3)


def gather_level(graphs, device):
    packs = [packing.pack_graphs(collate(graphs, i), PaddableNetwork()) for i in ([0, 1], [2])]
    offsets, arrays = packing.upload_packs(packs, device)
    table, shape = packing.build_gather_table(offsets, INDICES, packing.ShapeBuckets())
    return packing.gather_padded(arrays, torch.from_numpy(table).to(device), shape)[1][0]


def run_backward(layer, forward, x, row_count):
    """Return the first ``row_count`` output rows, their gradients and the layer's buffers."""
    x = x.detach().requires_grad_()
    out = forward(layer, x)[:row_count]
    (out * torch.randn(out.shape, generator=torch.manual_seed(1)).to(out)).sum().backward()
    gradients = {name: weight.grad for name, weight in layer.named_parameters()}
    return {"out": out.detach(), "x": x.grad} | gradients | dict(layer.named_buffers())


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_float64_operators(name, graphs):
    torch.manual_seed(0)
    make_layer, forward = LAYERS[name]
    level, padded = GraphLevel.from_batch(collate(graphs, INDICES)), gather_level(graphs, DEVICE)
    layer, node_count = make_layer(), len(level.pos)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    reference, x = copy.deepcopy(layer).double(), torch.randn(padded.node_count, WIDTH)
    expected = run_backward(
        reference, lambda f, x: forward(f, x, level), x[:node_count].double(), None
    )
    row_count, x = len(expected["out"]), x.to(DEVICE)
    actual = run_backward(layer.to(DEVICE), lambda f, x: forward(f, x, padded), x, row_count)
    assert not actual["x"][node_count:].any()
    assert "_edges" not in vars(padded)  # Only the operators read the edge list.
    assert_results_close(actual | {"x": actual["x"][:node_count]}, expected, 1e-5)
    with torch.no_grad():
        assert_results_close(
            {"out": forward(layer, x[:node_count], level)}, {"out": expected["out"]}, 1e-5
        )


def test_gradients_of_directed_edges_use_operators():
    layer, edge_index = GATConv(2, 2).to(DEVICE), torch.tensor([[0], [1]])
    x = torch.eye(2, device=DEVICE, requires_grad=True)
    layer(x, edge_index)[1].sum().backward()
    assert x.grad[0].any()


@pytest.mark.parametrize(
    ("real_count", "padding_count", "momentum", "is_training"),
    [(1, 4, 0.1, True), (5, 0, None, True), (300, 130, 0.1, True), (140, 0, 0.1, False)],
)
def test_norm_matches_pytorch(real_count, padding_count, momentum, is_training, monkeypatch):
    from vgcn.nn.gpu_kernels import norm

    compute_grid = norm._compute_grid  # With two parts, each covers several blocks.
    monkeypatch.setattr(
        norm, "_compute_grid", lambda *a, **k: (min(compute_grid(*a, **k)[0], 2), 2)
    )
    torch.manual_seed(0)
    layer, reference = NormReLU(20).train(is_training), torch.nn.BatchNorm1d(20).double()
    layer.momentum = reference.momentum = momentum
    for tensor in layer.state_dict().values():
        tensor.copy_(1 + torch.rand(tensor.shape))
    layer.running_mean += 99
    reference.train(is_training and real_count > 1).load_state_dict(layer.state_dict())
    x = 100 + torch.randn(real_count + padding_count, 20)
    mask = torch.arange(len(x), device=DEVICE) < real_count if padding_count else None
    expected = run_backward(
        reference, lambda f, x: f(x).relu() + x / 100, x[:real_count].double(), None
    )
    actual = run_backward(
        layer.to(DEVICE), lambda f, x: f(x, x / 100, mask=mask), x.to(DEVICE), real_count
    )
    assert_results_close(actual | {"x": actual["x"][:real_count]}, expected, 1e-3)


def test_first_use_comparison_accepts_rounding_and_detects_a_faulty_kernel(monkeypatch):
    from vgcn.nn.gpu_kernels.means import GraphMeans

    with torch.inference_mode():
        assert 0 < measure_training_error(DEVICE, torch.float32) < 1e-4
    backward = GraphMeans.backward
    monkeypatch.setattr(GraphMeans, "backward", lambda ctx, grad: backward(ctx, 1.1 * grad))
    assert measure_training_error(DEVICE, torch.float32) > 0.05
