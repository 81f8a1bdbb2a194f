"""The base class of all networks."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from vgcn.graphs.graphset import GraphSet
from vgcn.nn.batch import AnyBatch, GraphBatch, as_batch
from vgcn.nn.padded import PaddedBatch
from vgcn.nn.pyramid import AnyLevel, GraphLevel

if TYPE_CHECKING:
    from torch_geometric.data import Data


class Network(nn.Module):
    """A graph classifier. Subclasses define `embed` and a ``head`` from embeddings to logits."""

    head: nn.Module

    def forward(self, data: GraphBatch | Data) -> Tensor:
        """Return the logits of each graph.

        Args:
            data: A `GraphBatch`, or a PyG ``Data`` or ``Batch``.

        Returns:
            Logits, of shape (graphs, classes).

        Raises:
            ValueError: If ``data`` has invalid edges or lacks an attribute that the network needs.

        Examples:
            >>> import numpy as np, vgcn
            >>> from vgcn.nn import Geo, collate
            >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
            >>> network = Geo(graphs.num_features, 10)
            >>> network(collate(graphs, np.arange(2))).shape
            torch.Size([2, 10])
        """
        return self.head(self.embed(as_batch(data)))

    def embed(self, batch: GraphBatch) -> Tensor:
        """Return the embedding of each graph, which is the input of ``head``.

        Args:
            batch: The graphs, on the network's device.

        Returns:
            Embeddings, of shape (graphs, embedding size).

        Examples:
            >>> import numpy as np, vgcn
            >>> from vgcn.nn import Table2, collate
            >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
            >>> network = Table2(graphs.num_features, 10)
            >>> network.embed(collate(graphs, np.arange(2))).shape
            torch.Size([2, 32])
        """
        raise NotImplementedError

    def adapt_to(self, graphs: GraphSet, train: np.ndarray, seed: int) -> None:
        """Fit the input normalisation to the graphs at the indices ``train``, before training."""
        self.adapt(torch.from_numpy(graphs.arrays.x.take(graphs.sample_nodes(train, seed), axis=0)))

    @torch.no_grad()
    def adapt(self, x: Tensor) -> None:
        """Fit the input normalisation, if any, to a sample ``x`` of training node features."""


class PaddableNetwork(Network):
    """A network that also accepts a `PaddedBatch`, so that its step can be compiled and replayed.

    Its geometry must not depend on its weights or on the node features.
    """

    is_paddable = True
    pooling_count = 0  # The number of coarser levels that the network reads.
    needs_boundary_lengths = False
    has_random_pooling = False  # If so, a graph's pyramid cannot be reused between steps.

    def forward(self, data: AnyBatch | Data) -> Tensor:
        return self.head(self.embed(data if isinstance(data, PaddedBatch) else as_batch(data)))

    def embed(self, batch: AnyBatch) -> Tensor:
        raise NotImplementedError

    def build_level(self, batch: GraphBatch) -> GraphLevel:
        """Return the finest level of the pyramid of ``batch``, on the host."""
        return GraphLevel.from_batch(batch)

    def get_level(self, batch: AnyBatch) -> AnyLevel:
        return batch.topology if isinstance(batch, PaddedBatch) else self.build_level(batch)
