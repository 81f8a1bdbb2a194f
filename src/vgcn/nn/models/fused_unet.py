"""A trained graph U-Net as fused layers on NumPy arrays, for inference on a CPU."""

from typing import NamedTuple

import numpy as np

from vgcn.nn.kernels.fused_layer import NO_SKIP, FusedLayer, add_parent_rows, pad_columns, pool_rows
from vgcn.nn.pyramid import GraphLevel


class FusedBlock(NamedTuple):
    layer: FusedLayer
    is_residual: bool

    def apply(self, h: np.ndarray, level: GraphLevel) -> np.ndarray:
        return self.layer.apply(h, level.weighted_edges, h if self.is_residual else NO_SKIP)


class FusedLevel(NamedTuple):
    widening: FusedBlock
    encoder: FusedBlock
    reduction: FusedLayer
    decoder: FusedBlock


class FusedUNet(NamedTuple):
    """The layers of a `GraphUNet`.

    Attributes:
        backbone_layers: The terms that backbone features add to the stem's output and the logits.
    """

    centre: np.ndarray
    whitening: FusedLayer
    stem: FusedBlock
    levels: list[FusedLevel]
    head: FusedLayer
    backbone_layers: list[FusedLayer]
    class_count: int

    def compute_logits(self, x: np.ndarray, level: GraphLevel) -> np.ndarray:
        base_count, logits, skips = len(self.centre), NO_SKIP, []
        h = self.whitening.apply(pad_columns(x[:, :base_count] - self.centre))
        h = self.stem.apply(h, level)
        if self.backbone_layers:
            patches = pad_columns(x[:, base_count:])
            h = self.backbone_layers[0].apply(patches, skip=h)
            logits = self.backbone_layers[1].apply(patches)
        for layers in self.levels:
            coarser, members = level.pooled
            skips.append((h, level, members.targets))
            h, level = pool_rows(h, members.targets, len(coarser.pos)), coarser
            h = layers.encoder.apply(layers.widening.apply(h, level), level)
        for layers in reversed(self.levels):
            skip, level, parents = skips.pop()
            add_parent_rows(skip, parents, layers.reduction.apply(h))
            h = layers.decoder.apply(skip, level)
        return self.head.apply(h, skip=logits)[:, : self.class_count].copy()
