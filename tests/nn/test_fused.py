"""Fused inference against the layers that training uses, computed in float64."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import vgcn
from vgcn.nn import collate
from vgcn.nn.kernels.fused_layer import FusedLayer, pad_columns
from vgcn.nn.models.graph_unet import GraphUNet


def make_case(seed, widths=(8, 16), backbone_width=0, region_count=40):
    torch.manual_seed(seed)
    images = np.random.default_rng(seed).integers(0, 256, (2, 40, 48, 3), np.uint8)
    batch = collate(vgcn.images_to_graphs(images, n_segments=region_count), np.arange(2))
    batch.x = torch.hstack([batch.x, torch.randn(len(batch.x), backbone_width)])
    network = GraphUNet(batch.x.shape[1], 3 + 7 * seed, widths, backbone_width)
    network.adapt(batch.x)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        network(batch)  # Updates the statistics of batch norm.
    return network.eval(), batch


@torch.no_grad()
def assert_matches_float64(network, batch):
    expected = copy.deepcopy(network).double()(
        replace(batch, x=batch.x.double(), dtype=torch.float64)
    )
    torch.testing.assert_close(network(batch), expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("seed", "widths", "backbone_width", "region_count"),
    [
        (0, (48, 64, 96), 0, 403),
        (1, (5, 5, 17), 3, 61),
        (2, (16,), 32, 2),
        (3, (7, 9, 9, 33), 0, 1),
    ],
)
def test_fused_logits_match_the_layers(seed, widths, backbone_width, region_count):
    network, batch = make_case(seed, widths, backbone_width, region_count)
    assert_matches_float64(network, batch)
    assert network._fused is not None


def update_statistics(network, batch):
    network.train()(batch)
    network.eval()


@pytest.mark.parametrize(
    "change",
    [
        update_statistics,
        lambda network, _: network.stem.conv.weight.mul_(2),
        lambda network, batch: network.adapt(2 * batch.x),
        lambda network, _: network.load_state_dict(
            {k: 2 * v for k, v in network.state_dict().items()}, assign=True
        ),
        lambda network, _: setattr(network, "head", torch.nn.Linear(8, 5)),
    ],
)
@torch.no_grad()
def test_fused_logits_follow_changes_to_the_network(change):
    network, batch = make_case(0)
    before = network(batch)
    change(network, batch)
    assert not torch.equal(network(batch), before)
    assert_matches_float64(network, batch)


def test_fused_layer_rejects_rows_of_another_width():
    with pytest.raises(ValueError, match="does not match the layer"):
        FusedLayer.from_weight(torch.ones(4, 20)).apply(pad_columns(np.ones((3, 8))))
