"""A graph U-Net with a node head, a mask head and an edge head, which separates objects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vgcn.instances.local_masks import make_disc
from vgcn.nn.batch import AnyBatch
from vgcn.nn.models.graph_unet import GraphUNet
from vgcn.nn.models.network import PaddableNetwork

GEOMETRY_WIDTH = 3
EDGE_HIDDEN_WIDTH = 16
HEAD_WIDTH_FACTOR = 2  # The heads' shared hidden layer, over the width at the regions.


class InstanceOutputs(NamedTuple):
    """The columns of the output of `InstanceUNet`, with a row per node.

    Attributes:
        class_logits: The background is class 0.
        geometry: The offset to the object's centroid over its radius, and the log of that radius
            over twice the region side.
        pixel_terms: The input of `compute_mask_logits`.
        edge_terms: The node's contribution to the edge head's hidden layer.
    """

    class_logits: Tensor
    geometry: Tensor
    pixel_terms: Tensor
    edge_terms: Tensor

    @classmethod
    def from_rows(cls, rows: Tensor, class_count: int) -> InstanceOutputs:
        # The gradient of `tensor_split` would fill a whole matrix for each part.
        pixel_width = rows.shape[1] - _count_outputs(class_count, 0)
        widths = [class_count, GEOMETRY_WIDTH, pixel_width, 3 * EDGE_HIDDEN_WIDTH]
        return cls(*rows.split(widths, dim=1))


class InstanceUNet(PaddableNetwork):
    """A `GraphUNet` and a hidden layer, whose rows are those of `InstanceOutputs`.

    Args:
        mask_radius: The radius of each region's local masks, in pixels.
    """

    def __init__(
        self,
        feature_count: int,
        class_count: int,
        widths: Sequence[int],
        mask_radius: float,
        backbone_width: int = 0,
    ) -> None:
        super().__init__()
        hidden_width, self.disc = HEAD_WIDTH_FACTOR * widths[0], make_disc(mask_radius)
        self.body = GraphUNet(feature_count, hidden_width, widths, backbone_width)
        self.pooling_count = self.body.pooling_count
        output_width = _count_outputs(class_count, 1 + 2 * len(self.disc.offsets))
        self.head = nn.Linear(hidden_width, output_width)

    def adapt(self, x: Tensor) -> None:
        self.body.adapt(x)

    def embed(self, batch: AnyBatch) -> Tensor:
        return self.body(batch).relu_()


def make_instance_network(
    feature_count: int, class_count: int, **architecture: Any
) -> PaddableNetwork:
    """Return an `InstanceUNet`, or the network of a saved model that has a linear pixel head.

    The ``pixel_terms`` of such a model are the weights of `compute_pixel_features`.
    """
    if pixel_feature_count := architecture.pop("pixel_feature_count", 0):
        output_width = _count_outputs(class_count, pixel_feature_count)
        return GraphUNet(feature_count, output_width, **architecture)
    return InstanceUNet(feature_count, class_count, **architecture)


def _count_outputs(class_count: int, pixel_term_count: int) -> int:
    return class_count + GEOMETRY_WIDTH + pixel_term_count + 3 * EDGE_HIDDEN_WIDTH


def compute_mask_logits(terms: Tensor, contrasts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits that each pixel of a node's disc is in any object, and then in the node's.

    The first add a multiple of the pixels' ``contrasts``, so that outlines follow the image.
    """
    gains, foreground, membership = terms.split([1, contrasts.shape[1], contrasts.shape[1]], dim=1)
    return torch.addcmul(foreground, gains, contrasts), membership


def compute_centroid_distances(
    geometry: Tensor, first: Tensor, second: Tensor, offsets: Tensor
) -> Tensor:
    """Return how far apart two nodes predict their objects' centroids, over the objects' radius."""
    first_rows, second_rows = geometry.index_select(0, first), geometry.index_select(0, second)
    first_radii, second_radii = 2 * first_rows[:, 2:].exp(), 2 * second_rows[:, 2:].exp()
    deltas = offsets + second_rows[:, :2] * second_radii - first_rows[:, :2] * first_radii
    return (deltas.square().sum(1) / (first_radii * second_radii)[:, 0]).sqrt()


def compute_edge_logits(terms: Tensor, first: Tensor, second: Tensor, offsets: Tensor) -> Tensor:
    """Return the logit that the nodes ``first`` and ``second`` of each edge are in one object.

    This is a two-layer perceptron, which is symmetric in the two nodes::

        hidden = relu(a_i + a_j + dx * (u_i - u_j) + dy * (v_i - v_j))

    Its first layer is in ``terms``, whose rows are (a, u, v). Since ReLU is homogeneous, the
    second layer needs only fixed signs. ``offsets`` are the (dx, dy) from i to j in region sides.
    """
    first_terms, second_terms = (
        terms.index_select(0, nodes).unflatten(1, (3, EDGE_HIDDEN_WIDTH)).unbind(1)
        for nodes in (first, second)
    )
    dx, dy = offsets.split(1, dim=1)
    hidden = (
        first_terms[0]
        + second_terms[0]
        + dx * (first_terms[1] - second_terms[1])
        + dy * (first_terms[2] - second_terms[2])
    )
    positive, negative = hidden.relu().chunk(2, dim=1)
    return (positive - negative).sum(1)
