"""The regions and descriptors of one tile of an image. They do not depend on the strokes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vgcn.graphs.crops import Crop, gather_crops
from vgcn.graphs.pooling import build_index_map
from vgcn.graphs.set_builder import ProgressCallback
from vgcn.graphs.windows import CELL_SIDE, TiledImage, make_cell_grid
from vgcn.nn.affinity import build_affinity_matrix
from vgcn.nn.batch import collate
from vgcn.nn.hardware import choose_hardware
from vgcn.nn.kernels.sparse import SparseAggregation
from vgcn.nn.models.corrected import compute_prior_logits
from vgcn.nn.models.multi_hop import SCORE_HOPS, propagate_features
from vgcn.nn.node_inference import infer_nodes
from vgcn.prediction.region_map import choose_smoothing
from vgcn.prediction.smoothing import compute_smoothing_margin
from vgcn.prediction.trained_model import TrainedModel
from vgcn.tiling import Box, TileGrid
from vgcn.training.kernel_ridge import count_propagated_features

TILE_SIDE = 80  # In regions, rounded up to whole cells.
SAMPLE_SIDE = 32  # The points along each side of a tile's sample.


class TileKey(NamedTuple):
    image_index: int
    box: Box  # In the pixels of the preprocessed image, as are all boxes in this module.


class NodeTable(NamedTuple):
    """A row for each of some regions."""

    base: Tensor  # The descriptor without backbone features.
    backbone: Tensor  # It has no columns until those are computed.
    prior: Tensor  # The logits of the model that is being corrected. No columns without one.
    pos: Tensor

    @classmethod
    def concatenate(cls, tables: list[NodeTable], uses_backbone: bool) -> NodeTable:
        tables = [t if uses_backbone else t._replace(backbone=t.backbone[:, :0]) for t in tables]
        return cls._make(map(torch.cat, zip(*tables, strict=True)))

    def take_rows(self, rows: np.ndarray) -> NodeTable:
        indices = torch.from_numpy(rows).long()
        return NodeTable._make(part.index_select(0, indices) for part in self)

    def join_descriptors(self, base_feature_count: int, uses_backbone: bool) -> Tensor:
        """Return the descriptors in the column order of `MultiHopKernelClassifier`."""
        if not uses_backbone:
            return self.base
        features, hops = self.base.tensor_split([base_feature_count], dim=1)
        return torch.cat([features, self.backbone, hops], 1)


@dataclass(frozen=True, eq=False)
class Tile:
    """The regions of a tile with their surroundings, or a sample of them on a regular grid.

    Attributes:
        box: The pixels that ``labels`` covers. A sample covers them at a lower resolution.
        labels: The row of ``nodes`` for each pixel or grid point, or -1.
        propagation: The affinity matrix. A sample has none.
    """

    box: Box
    labels: np.ndarray
    nodes: NodeTable
    region_side: float
    has_backbone: bool
    propagation: SparseAggregation | None = None

    @cached_property
    def byte_count(self) -> int:
        edge_count = len(self.propagation.weights) if self.propagation else 0
        return self.labels.nbytes + sum(part.nbytes for part in self.nodes) + 24 * edge_count

    def make_sample(self, box: Box) -> Tile:
        rows, columns = (
            (2 * np.arange(count := min(length, SAMPLE_SIDE)) + 1) * length // (2 * count)
            for length in box.shape
        )
        grid = self.labels[box.to_slices(self.box)][np.ix_(rows, columns)]
        nodes = np.unique(grid[grid >= 0])
        labels = np.where(grid < 0, -1, nodes.searchsorted(grid)).astype(np.int16)
        return replace(
            self, box=box, labels=labels, nodes=self.nodes.take_rows(nodes), propagation=None
        )


def make_tile_grid(image_shape: tuple[int, ...], region_side: float) -> TileGrid:
    """Return disjoint tiles of whole cells, so that each region lies in one tile."""
    axes = []
    for spans in make_cell_grid(image_shape, region_side):
        cells_per_tile = math.ceil(TILE_SIDE * region_side / (spans[0][1] - spans[0][0]))
        groups = np.array_split(spans, math.ceil(len(spans) / cells_per_tile))
        axes.append([(int(group[0, 0]), int(group[-1, 1])) for group in groups])
    return TileGrid._make(axes)


def compute_context_margins(region_side: float) -> tuple[int, int]:
    """Return how many pixels away the labels, and the centroids of scored regions, matter."""
    margin = compute_smoothing_margin(choose_smoothing(region_side)[0])
    return margin, margin + math.ceil(SCORE_HOPS * region_side)


@torch.no_grad()
def build_tile(
    image: TiledImage,
    box: Box,
    contrast: float,
    prior: TrainedModel | None,
    progress: ProgressCallback,
) -> Tile:
    label_margin, node_margin = compute_context_margins(side := image.region_side)
    # Under 0.1% of a descriptor comes from beyond the surrounding cells.
    window = image.build_window(box.expand(max(int(CELL_SIDE * side), label_margin)), 1, progress)
    graphs, layout, first = window.graphs, window.graphs.layout, np.zeros(1, np.int64)
    label_box = box.expand(label_margin).intersect(image.bounds)
    labels = np.asarray(window.labels)[label_box.to_slices(window.box)]
    has_backbone = bool(graphs.settings.pretrained)
    crop = Crop.from_graph(graphs, 0, box.expand(node_margin).intersect(image.bounds))
    if not len(crop.node_rows):
        empty = NodeTable._make(torch.empty(0, 0) for _ in NodeTable._fields)
        return Tile(label_box, np.broadcast_to(np.int16(-1), labels.shape), empty, side, True)
    batch = collate(graphs, first)
    x, backbone = batch.x.tensor_split([layout.base_feature_count], dim=1)
    hops = propagate_features(
        x[:, : count_propagated_features(layout)],
        build_affinity_matrix(batch, layout.channels, contrast),
    )
    logits = x[:, :0]
    if prior:
        hardware, class_count = choose_hardware("cpu", "auto"), len(prior.classes)
        logits = compute_prior_logits(
            infer_nodes(prior.compute_logits, graphs, 0, class_count, hardware, crop.box)
        )
    nodes = NodeTable(torch.cat([x, *hops], 1), backbone, logits, torch.tensor(graphs.arrays.pos))
    is_kept = np.zeros(len(x), bool)
    is_kept[crop.node_rows] = True
    dtype = np.int16 if len(crop.node_rows) < 2**15 else np.int32
    subgraph = collate(gather_crops(graphs, [crop]), first)
    return Tile(
        label_box,
        build_index_map(is_kept).astype(dtype)[labels],
        nodes.take_rows(crop.node_rows),
        side,
        has_backbone,
        build_affinity_matrix(subgraph, layout.channels, contrast),
    )
