"""The default network: direction-aware convolutions on a pyramid of pooled graphs."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from vgcn.nn.batch import AnyBatch
from vgcn.nn.kernels.dense import linear
from vgcn.nn.kernels.pool import max_pool
from vgcn.nn.layers.geo_conv import GeoConv
from vgcn.nn.layers.norm_relu import NormReLU
from vgcn.nn.layers.shape_conv import ShapeConv
from vgcn.nn.models.network import Network, PaddableNetwork


def compute_covariance(x: Tensor) -> Tensor:
    """Return the biased covariance of the columns of ``x``, in float64."""
    centred = x.to(torch.float64, copy=True)
    centred -= centred.mean(0)
    return centred.T @ centred / len(x)


def compute_whitening_matrix(x: Tensor, ridge: float) -> Tensor:
    """Return the ZCA matrix W for which ``(x - mean) @ W.T`` has uncorrelated columns."""
    covariance = compute_covariance(x)
    std, (minima, maxima) = covariance.diagonal().sqrt(), x.aminmax(dim=0)
    # Zero the features that are constant in training, whatever their values at inference.
    inverse_std = torch.where(std > 1e-6 * maxima.maximum(-minima), 1 / std, 0)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance * inverse_std.outer(inverse_std))
    return eigenvectors * (eigenvalues + ridge).rsqrt() @ eigenvectors.T * inverse_std


class WhiteningNetwork(Network):
    """A network that whitens its input with the statistics of the training features."""

    centre: Tensor
    whitening: Tensor
    ridge = 0.05  # Added to the correlation eigenvalues, so that whitening does not amplify noise.

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("whitening", torch.eye(features))

    @torch.no_grad()
    def adapt(self, x: Tensor) -> None:
        self.centre.copy_(x.double().mean(0))
        self.whitening.copy_(compute_whitening_matrix(x, self.ridge))

    def whiten_features(self, batch: AnyBatch) -> Tensor:
        return linear(batch.x - self.centre, self.whitening).to(batch.dtype)


class Geo(WhiteningNetwork, PaddableNetwork):
    """The default network: feature whitening, stages of `GeoConv`, and a linear head.

    Max pooling follows the first layer of each stage, and the other layers have skip connections.
    The embedding concatenates the mean and the maximum over the last stage's nodes. The input must
    have ``pos``.

    Args:
        features: The number of input features per node.
        classes: The number of classes.
        stages: The (width, depth) of each stage.
        shape_width: The width of an input layer that derives region shape from ``edge_attr``,
            which is then required. 0 omits the layer.
        dropout: The dropout probability between layers.

    Examples:
        >>> import numpy as np, vgcn
        >>> from vgcn.nn import Geo, collate
        >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
        >>> network = Geo(graphs.num_features, 10)
        >>> network(collate(graphs, np.arange(2))).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        features: int,
        classes: int,
        stages: Sequence[Sequence[int]] = ((48, 3), (96, 2)),
        shape_width: int = 0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(features)
        self.shapes = ShapeConv(features, shape_width) if shape_width else None
        self.dropout = nn.Dropout(dropout)
        widths = [
            shape_width or features,
            *(width for width, depth in stages for _ in range(depth)),
        ]
        self.depths = [depth for _, depth in stages]
        self.pooling_count, self.needs_boundary_lengths = len(stages), bool(shape_width)
        self.convs = nn.ModuleList(
            GeoConv(in_channels, out_channels) for in_channels, out_channels in pairwise(widths)
        )
        self.norms = nn.ModuleList(NormReLU(width) for width in widths[1:])
        self.head = nn.Linear(2 * widths[-1], classes)
        nn.init.zeros_(self.head.weight)

    def embed(self, batch: AnyBatch) -> Tensor:
        level, index = self.get_level(batch), 0
        h = self.whiten_features(batch)
        if self.shapes:
            h = self.shapes(h, batch, level)
        for stage, depth in enumerate(self.depths):
            h = self.dropout(h) if stage else h
            coarser, members = level.pooled
            h, level = max_pool(self.convs[index](h, level), members), coarser
            h = self.norms[index](h, mask=level.topology.node_mask)
            for layer in range(index + 1, index + depth):
                sums = self.convs[layer](self.dropout(h), level)
                h = self.norms[layer](sums, h, mask=level.topology.node_mask)
            index += depth
        means = level.topology.graph_means
        return torch.cat([means.apply(h), max_pool(h, means)], 1).to(self.centre.dtype)
