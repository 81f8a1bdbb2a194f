"""Multiple-instance learning (MIL), for a large image whose label a few regions decide."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vgcn.graphs.graphset import MIN_SAMPLED_GRAPHS, NODE_SAMPLE_SIZE, GraphSet
from vgcn.nn.affinity import build_device_affinity, estimate_contrast
from vgcn.nn.batch import GraphBatch, as_batch, collate
from vgcn.nn.kernels.dense import linear
from vgcn.nn.kernels.memory import copy_to_device
from vgcn.nn.models.geo import WhiteningNetwork

if TYPE_CHECKING:
    from torch_geometric.data import Data

SUBSAMPLING_FACTOR = 8  # A training step sees one in this many regions.
ENSEMBLE_SIZE = 4
BACKBONE_NOISE_STD = 1.0  # Added in training, since no augmentation alters backbone features.


class TopKMILNetwork(WhiteningNetwork):
    """Score each region for each class. A class's logit is the mean of its ``top_k`` scores.

    One hidden layer reads a region's base features, their mean over its neighbours of similar
    colour, and the last ``backbone_width`` features, which are a backbone's. The logits are the
    mean over an ensemble of such scorers. A member that never finds the cause stays near zero.

    Training samples other regions at each step, so that no single region can identify an image.
    `forward` then returns graphs x members x classes x statistics, where the statistics are the
    top scores, the log of the mean exponential of all scores, and their mean softplus.
    """

    contrast: Tensor
    head: nn.Linear
    ridge = 0.01

    def __init__(
        self,
        feature_count: int,
        class_count: int,
        channel_count: int,
        backbone_width: int,
        width: int,
        top_k: int,
    ) -> None:
        self.base_count = feature_count - backbone_width
        self.channel_count, self.top_k = channel_count, top_k
        super().__init__(2 * self.base_count)
        self.register_buffer("contrast", torch.ones(()))
        self.hidden = nn.Linear(feature_count + self.base_count, ENSEMBLE_SIZE * width)
        self.head = nn.Linear(width, ENSEMBLE_SIZE * class_count)
        nn.init.zeros_(self.hidden.weight[:, 2 * self.base_count :])
        nn.init.zeros_(self.head.weight)

    @torch.no_grad()
    def adapt_to(self, graphs: GraphSet, train: np.ndarray, seed: int) -> None:
        self.contrast.fill_(estimate_contrast(graphs))
        indices, parts = np.random.default_rng(seed).permutation(train)[:MIN_SAMPLED_GRAPHS], []
        for batch in (collate(graphs, index) for index in indices[:, None]):
            step = len(batch.x) * len(indices) // NODE_SAMPLE_SIZE + 1
            parts.append(self._compute_inputs(batch, np.arange(len(batch.x)) % step == 0)[0])
        x = torch.cat(parts)
        # Whitening ignores constant columns. Positions and directions would only help to overfit.
        x.view(-1, 2, self.base_count)[..., graphs.layout.directional_columns] = 0
        self.adapt(x)

    @torch.no_grad()
    def initialize_from_exemplars(self, label: int, directions: Tensor, thresholds: Tensor) -> None:
        """Make each member score class ``label`` by one of ``directions`` in backbone space."""
        width, members = self.head.in_features, torch.arange(ENSEMBLE_SIZE)
        units, rows = members * width + label % width, members % len(directions)
        weights = functional.pad(directions[rows], (2 * self.base_count, 0))
        self.hidden.weight[units] = weights.to(self.hidden.weight)
        self.hidden.bias[units] = -thresholds[rows].to(self.hidden.bias)
        self.head.weight.view(ENSEMBLE_SIZE, -1, width)[:, label, label % width] = 1

    def _compute_inputs(self, batch: GraphBatch, mask: np.ndarray | None) -> tuple[Tensor, Tensor]:
        """Return the base features with their neighbourhood means, and the backbone features."""
        x, count = batch.x, self.base_count
        affinity = build_device_affinity(batch, self.channel_count, self.contrast, mask)
        means = affinity.apply(x[:, :count])
        if mask is not None:
            x = x.index_select(0, copy_to_device(np.flatnonzero(mask), x.device))
        return torch.cat([x[:, :count], means], 1), x[:, count:]

    def _compute_hidden(self, batch: GraphBatch) -> tuple[Tensor, list[int]]:
        """Return the hidden layer, and the number of its rows in each graph."""
        offsets, mask = batch.topology.node_offsets, None
        if self.training:
            mask = torch.rand(len(batch.x)).numpy() < 1 / SUBSAMPLING_FACTOR
            mask[offsets[:-1]] = True
            offsets = np.flatnonzero(mask).searchsorted(offsets)
        base, backbone = self._compute_inputs(batch, mask)
        if self.training:
            backbone = backbone + BACKBONE_NOISE_STD * torch.randn_like(backbone)
        x = torch.cat([self.whiten_features(replace(batch, x=base)), backbone.to(batch.dtype)], 1)
        hidden = linear(x, self.hidden.weight) + self.hidden.bias.to(x.dtype)
        return hidden.relu(), np.diff(offsets).tolist()

    def _compute_scores(self, hidden: Tensor) -> Tensor:
        """Return a row for each member and class, and a column for each node."""
        weight = torch.block_diag(*self.head.weight.chunk(ENSEMBLE_SIZE))
        return linear(hidden, weight).T.float().contiguous() + self.head.bias[:, None]

    def _select_top_nodes(self, scores: Tensor) -> Tensor:
        """Return the top nodes of one graph for each row of ``scores``, repeated if too few."""
        count = self.top_k // (SUBSAMPLING_FACTOR if self.training else 1)
        indices = scores.detach().topk(min(count, scores.shape[1])).indices
        return indices[:, torch.arange(count, device=indices.device) % scores.shape[1]]

    def embed(self, batch: GraphBatch) -> Tensor:
        """Return the mean hidden row over the top regions of all classes."""
        hidden, sizes = self._compute_hidden(batch)
        tops = (h[self._select_top_nodes(self._compute_scores(h))] for h in hidden.split(sizes))
        return torch.stack([rows.float().mean(dim=(0, 1)) for rows in tops])

    def compute_node_logits(self, batch: GraphBatch) -> Tensor:
        """Return what each node of one graph adds to its logits, as nodes x classes."""
        scores = self._compute_scores(self._compute_hidden(batch)[0])
        indices = self._select_top_nodes(scores)
        parts = torch.zeros_like(scores).scatter_add_(1, indices, scores.gather(1, indices))
        return parts.unflatten(0, (ENSEMBLE_SIZE, -1)).mean(0).T / self.top_k

    def forward(self, data: GraphBatch | Data) -> Tensor:
        (hidden, sizes), rows = self._compute_hidden(as_batch(data)), []
        for scores in self._compute_scores(hidden).split(sizes, 1):
            top_scores = scores.gather(1, self._select_top_nodes(scores))
            if self.training:
                soft_maximum = scores.logsumexp(1) - math.log(scores.shape[1])
                activation = functional.softplus(scores).mean(1)
                rows.append(torch.column_stack([top_scores, soft_maximum, activation]))
            else:
                rows.append(top_scores.mean(1))
        outputs = torch.stack(rows).unflatten(1, (ENSEMBLE_SIZE, -1))
        return outputs if self.training else outputs.mean(1)
