"""A comparison of a device's results with the CPU's, on one small batch."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vgcn.nn.batch import GraphBatch, Topology
from vgcn.nn.layers.gat_conv import GATConv
from vgcn.nn.layers.geo_conv import GeoConv
from vgcn.nn.layers.norm_relu import NormReLU
from vgcn.nn.layers.readout import compute_graph_means
from vgcn.nn.models.geo import Geo
from vgcn.nn.models.network import PaddableNetwork
from vgcn.nn.models.table2 import Table2
from vgcn.nn.packing import (
    ShapeBuckets,
    build_gather_table,
    gather_padded,
    pack_graphs,
    upload_packs,
)

if TYPE_CHECKING:
    from vgcn.backbones.torch_program import TorchProgram

GRID_SIDE = 8
FEATURE_COUNT = 8
PATCH_GRID_SHAPE = (6, 8)


@torch.inference_mode()
def measure_device_error(device: torch.device, dtype: torch.dtype) -> float:
    """Return the larger relative error of two networks, against float64 on the CPU."""
    errors = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        batch = _make_grid_batch()
        networks = Geo(FEATURE_COUNT, 2), Table2(FEATURE_COUNT, 2)
    for network in networks:
        reference_batch = replace(batch, x=batch.x.double(), dtype=torch.float64)
        expected = network.eval().double().embed(reference_batch)
        actual = network.to(device, torch.float32).embed(batch.to(device, dtype)).cpu()
        errors.append((actual - expected).norm() / expected.norm())
    return torch.stack(errors).max().item()


@torch.inference_mode(False)
@torch.enable_grad()
def measure_training_error(device: torch.device, dtype: torch.dtype) -> float:
    """Return the larger relative error of the outputs and gradients of the layers with kernels.

    The batch is padded, and the reference is float64 on the CPU.
    """

    def run_step(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            batch = _make_grid_batch()
            layers = GATConv(FEATURE_COUNT, 32, 2), NormReLU(64), GeoConv(64, 64)
        network = nn.ModuleList(layers).to(device, torch.promote_types(dtype, torch.float32))
        offsets, arrays = upload_packs([pack_graphs(batch, PaddableNetwork())], device)
        table, shape = build_gather_table(offsets, np.arange(1), ShapeBuckets())
        x, (level,) = gather_padded(arrays, torch.from_numpy(table).to(device), shape)
        attention, norm, convolution = layers
        h = convolution(attention(x.to(dtype), level, norm), level)
        outputs = compute_graph_means(h.square(), level)
        gradients = torch.autograd.grad(outputs.sum(), list(network.parameters()))
        return outputs.detach().cpu(), torch.cat([grad.flatten() for grad in gradients]).cpu()

    pairs = zip(run_step(device, dtype), run_step(torch.device("cpu"), torch.float64), strict=True)
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


@torch.no_grad()
def measure_backbone_error(program: TorchProgram) -> float:
    """Return the larger relative error of two images' features, against ONNX Runtime."""
    backbone = program.backbone
    height, width = (backbone.side or count * backbone.stride for count in PATCH_GRID_SHAPE)
    colours = np.random.default_rng(0).integers(0, 256, (2, 5, 5, 3), np.uint8)
    images = np.stack([np.asarray(Image.fromarray(c).resize((width, height))) for c in colours])
    expected = torch.from_numpy(np.stack([backbone.run(image) for image in images])).float()
    actual = program.compute_rows(torch.from_numpy(images).to(program.device)).cpu()
    return ((actual - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max().item()


def _make_grid_batch() -> GraphBatch:
    nodes = torch.arange(GRID_SIDE**2)
    pos = torch.stack([nodes % GRID_SIDE, nodes // GRID_SIDE], 1) + torch.rand(len(nodes), 2) / 2
    topology = Topology.from_pyg((torch.cdist(pos, pos) < 1.5).nonzero().T, len(nodes))
    extents = np.full((1, 2), GRID_SIDE, np.float32)
    return GraphBatch(torch.randn(len(nodes), FEATURE_COUNT), pos.numpy(), extents, topology)
