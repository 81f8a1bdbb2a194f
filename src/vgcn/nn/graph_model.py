"""The module that holds all of a model's weights."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from vgcn.nn.batch import GraphBatch, as_batch
from vgcn.nn.models.network import Network

if TYPE_CHECKING:
    from torch_geometric.data import Data

    from vgcn.backbones.extractor import FeatureExtractor


class AffineLayer(nn.Module):
    """A linear layer from a matrix whose last row is the bias."""

    def __init__(self, matrix: np.ndarray) -> None:
        super().__init__()
        self.matrix = nn.Parameter(torch.tensor(matrix))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.addmm(self.matrix[-1], rows, self.matrix[:-1])


class FrozenBackbone(nn.Module):
    """A pretrained network in ONNX Runtime, and the projection of its patches to node columns.

    Graph builders run ``extractor``, which projects patches before it pools them into regions.
    `forward` projects patches that were pooled first. Both are linear, so the results are equal.
    """

    def __init__(self, extractor: FeatureExtractor) -> None:
        super().__init__()
        assert extractor.projection is not None
        self.extractor = replace(extractor, uses_cache=False, runner=None)
        self.projection = AffineLayer(extractor.projection).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        """Replace the raw patch columns at the end of ``x`` with their projection."""
        base, patches = x.tensor_split([-self.extractor.config.feature_width], dim=1)
        return torch.cat([base, self.projection(patches)], 1)


class GraphModel(nn.Module):
    """Backbone, projection, encoder and linear probe. A model may lack any of them.

    The logits are ``encoder_weight * encoder(graph) + probe(embedding)``. The encoder is a graph
    network that ends in its own head, for graphs or for nodes.
    """

    encoder_weight: Tensor

    def __init__(
        self,
        encoder: Network | None,
        extractor: FeatureExtractor | None = None,
        probe_matrix: np.ndarray | None = None,
        encoder_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.backbone = FrozenBackbone(extractor) if extractor else None
        self.encoder = encoder
        self.probe = None if probe_matrix is None else AffineLayer(probe_matrix)
        self.register_buffer("encoder_weight", torch.tensor(encoder_weight, dtype=torch.float32))

    def forward(self, data: GraphBatch | Data) -> Tensor:
        """Return the logits of graphs that were built with the model's ``settings_``."""
        batch = as_batch(data)
        return self.compute_logits(
            replace(batch, x=self.backbone(batch.x)) if self.backbone else batch
        )

    def compute_logits(self, batch: GraphBatch) -> Tensor:
        """Return the logits of a batch whose backbone columns are already projected."""
        if self.encoder and self.probe:
            return self.encoder_weight * self.encoder(batch) + self.probe(batch.embeddings)
        return self.probe(batch.embeddings) if self.probe else self.get_submodule("encoder")(batch)
