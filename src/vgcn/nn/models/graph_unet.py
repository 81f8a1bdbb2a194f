"""A graph U-Net, which classifies each node."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from vgcn.nn.batch import AnyBatch, GraphBatch
from vgcn.nn.directions import DIRECTION_COUNT
from vgcn.nn.kernels.dense import linear
from vgcn.nn.kernels.fused_layer import FusedLayer
from vgcn.nn.kernels.memory import can_use_kernels
from vgcn.nn.kernels.pool import max_pool
from vgcn.nn.layers.geo_conv import GeoConv
from vgcn.nn.layers.norm_relu import NormReLU
from vgcn.nn.models.fused_unet import FusedBlock, FusedLevel, FusedUNet
from vgcn.nn.models.geo import WhiteningNetwork
from vgcn.nn.models.network import PaddableNetwork
from vgcn.nn.pyramid import AnyLevel

if TYPE_CHECKING:
    from torch_geometric.data import Data

BACKBONE_DROPOUT = 0.2


class _ConvBlock(nn.Module):
    """Convolution, batch norm and ReLU, with a residual connection if the width is unchanged."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.conv, self.norm = GeoConv(input_width, output_width), NormReLU(output_width)
        self.is_residual = input_width == output_width

    def forward(self, h: Tensor, level: AnyLevel) -> Tensor:
        return self.norm(
            self.conv(h, level), h if self.is_residual else None, mask=level.topology.node_mask
        )

    def fuse_layers(self) -> FusedBlock:
        weight = self.conv.weight.unflatten(1, (DIRECTION_COUNT, -1))
        affine = self.norm.fold_parameters()
        assert affine is not None
        scale, shift = torch.from_numpy(affine)
        layer = FusedLayer.from_weight(scale[:, None, None] * weight, shift, has_relu=True)
        return FusedBlock(layer, self.is_residual)


class _FusedCache(NamedTuple):
    network: FusedUNet
    parameters: list[nn.Parameter]
    versions: list[tuple[int, int]]


def _get_versions(parameters: list[nn.Parameter]) -> list[tuple[int, int]]:
    """Return values that change when a parameter is moved or modified in place."""
    return [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in parameters]


class GraphUNet(WhiteningNetwork, PaddableNetwork):
    """An encoder and a decoder on a pyramid of graphs. `embed` and the logits have a row per node.

    Each encoder level is max pooling and two blocks. Each decoder level adds a node's parent to
    its skip connection, and applies one block.

    Args:
        widths: The width at the regions, and then at each coarser level.
        backbone_width: The number of last features that are a backbone's. They are added to the
            stem's output, and also go straight to the head.
    """

    head: nn.Linear

    def __init__(
        self, feature_count: int, class_count: int, widths: Sequence[int], backbone_width: int = 0
    ) -> None:
        super().__init__(base_count := feature_count - backbone_width)
        levels = list(pairwise(widths))
        self.pooling_count = len(levels)
        self.stem = _ConvBlock(base_count, widths[0])
        self.widening_blocks = nn.ModuleList(_ConvBlock(fine, coarse) for fine, coarse in levels)
        self.encoder_blocks = nn.ModuleList(_ConvBlock(coarse, coarse) for _, coarse in levels)
        self.reductions = nn.ModuleList(
            nn.Linear(coarse, fine, bias=False) for fine, coarse in levels
        )
        self.decoder_blocks = nn.ModuleList(_ConvBlock(fine, fine) for fine, _ in levels)
        self.backbone_input = (
            nn.Linear(backbone_width, widths[0], bias=False) if backbone_width else None
        )
        self.head = nn.Linear(widths[0] + backbone_width, class_count)
        self._fused: _FusedCache | None = None

    def adapt(self, x: Tensor) -> None:
        self._fused = None
        super().adapt(x[:, : len(self.centre)])

    def train(self, mode: bool = True) -> Self:
        self._fused = None  # Kernels update the statistics of batch norm without a new version.
        return super().train(mode)

    def forward(self, data: AnyBatch | Data) -> Tensor:
        """Return the logits of each node. Inference on a CPU is fused, and always in float32."""
        if (
            self.training
            or torch.is_grad_enabled()
            or not isinstance(data, GraphBatch)
            or not can_use_kernels(data.x)
            or self.centre.dtype is not torch.float32
        ):
            return super().forward(data)
        fused = self._fused
        if (
            not fused
            or fused.parameters[-1] is not self.head.bias
            or fused.versions != _get_versions(fused.parameters)
        ):
            parameters = list(self.parameters())
            fused = self._fused = _FusedCache(
                self._fuse_layers(), parameters, _get_versions(parameters)
            )
        x = data.x.float().numpy(force=True)
        return torch.from_numpy(fused.network.compute_logits(x, self.build_level(data)))

    def _fuse_layers(self) -> FusedUNet:
        head_weights = self.head.weight.tensor_split([self.stem.norm.num_features], 1)
        backbone_weights = (
            [self.backbone_input.weight, head_weights[1]] if self.backbone_input else []
        )
        stacks: list[Iterable[Any]]  # The items of a `ModuleList` have no specific type.
        stacks = [self.widening_blocks, self.encoder_blocks, self.reductions, self.decoder_blocks]
        levels = [
            FusedLevel(
                widening.fuse_layers(),
                encoder.fuse_layers(),
                FusedLayer.from_weight(reduction.weight),
                decoder.fuse_layers(),
            )
            for widening, encoder, reduction, decoder in zip(*stacks, strict=True)
        ]
        return FusedUNet(
            centre=self.centre.numpy().copy(),
            whitening=FusedLayer.from_weight(self.whitening),
            stem=self.stem.fuse_layers(),
            levels=levels,
            head=FusedLayer.from_weight(head_weights[0], self.head.bias),
            backbone_layers=list(map(FusedLayer.from_weight, backbone_weights)),
            class_count=self.head.out_features,
        )

    def embed(self, batch: AnyBatch) -> Tensor:
        level, skips = self.get_level(batch), []
        base_features, backbone_features = batch.x.tensor_split([len(self.centre)], 1)
        h = self.stem(self.whiten_features(replace(batch, x=base_features)), level)
        if self.backbone_input:
            backbone_features = self._drop_columns(backbone_features, batch).to(batch.dtype)
            h = h + linear(backbone_features, self.backbone_input.weight)
        for widening, block in zip(self.widening_blocks, self.encoder_blocks, strict=True):
            skips.append((h, level))
            level, members = level.pooled
            h = block(widening(max_pool(h, members), level), level)
        for reduction, block in zip(
            reversed(self.reductions), reversed(self.decoder_blocks), strict=True
        ):
            skip, level = skips.pop()
            h = block(
                skip + level.unpooling.apply(linear(h, reduction.get_parameter("weight"))), level
            )
        h = torch.cat([h, backbone_features], 1) if self.backbone_input else h
        return h.to(self.centre.dtype)

    def _drop_columns(self, x: Tensor, batch: AnyBatch) -> Tensor:
        """Apply dropout per crop and column, since no augmentation alters backbone features."""
        if not self.training:
            return x
        means = batch.topology.graph_means
        mask = nn.functional.dropout(x.new_ones(means.shape[0], x.shape[1]), BACKBONE_DROPOUT)
        return x * mask.index_select(0, means.to_device(x.device).rows)
