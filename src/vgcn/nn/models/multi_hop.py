"""A kernel classifier for scribbles, on which a deep network would overfit to their positions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vgcn.nn.affinity import build_affinity_matrix
from vgcn.nn.batch import GraphBatch
from vgcn.nn.kernels.laplace import add_laplace_kernel
from vgcn.nn.kernels.sparse import SparseAggregation
from vgcn.nn.models.network import Network

FEATURE_HOPS = (1, 4, 16)  # The propagation steps after which the features join the descriptor.
SCORE_HOPS = 6  # The propagation steps that smooth the class scores.
LOGIT_SCALE = 6.0  # Converts fitted class fractions to logits.
NODE_CHUNK_SIZE = 512


def propagate_features(x: Tensor, propagation: SparseAggregation) -> list[Tensor]:
    """Return ``x`` after each of `FEATURE_HOPS` propagation steps."""
    parts = []
    for hop in range(1, FEATURE_HOPS[-1] + 1):
        x = propagation.apply(x)
        if hop in FEATURE_HOPS:
            parts.append(x)
    return parts


class MultiHopKernelClassifier(Network):
    """Compare each region and its surroundings with some labelled regions, the landmarks.

    A propagation step averages a node with its neighbours, weighted by their affinity in colour.
    A region's descriptor is its features and their averages after `FEATURE_HOPS` steps. Each
    subspace is a linear map of the descriptor, with a kernel that decays exponentially with
    distance. The scores are linear in the weighted sum of those kernels at the landmarks.

    Args:
        channel_count: The number of first features that are colours.
        propagated_count: The number of first features that are propagated.
        subspace_widths: The width of each subspace.
    """

    contrast: Tensor  # The colour difference at which an edge's weight is 1/e.
    mean: Tensor
    projection: Tensor
    landmarks: Tensor
    subspace_weights: Tensor

    def __init__(
        self,
        feature_count: int,
        class_count: int,
        channel_count: int,
        propagated_count: int,
        subspace_widths: Sequence[int],
        landmark_count: int,
    ) -> None:
        super().__init__()
        self.channel_count, self.propagated_count = channel_count, propagated_count
        self.subspace_widths = widths = list(subspace_widths)
        descriptor_width = feature_count + len(FEATURE_HOPS) * propagated_count
        self.register_buffer("contrast", torch.ones(()))
        self.register_buffer("mean", torch.zeros(descriptor_width))
        self.register_buffer("projection", torch.zeros(descriptor_width, sum(widths)))
        self.register_buffer("landmarks", torch.zeros(landmark_count, sum(widths)))
        self.register_buffer("subspace_weights", torch.full((len(widths),), 1 / len(widths)))
        self.head = nn.Linear(landmark_count, class_count, bias=False)

    def build_propagation(self, batch: GraphBatch) -> SparseAggregation:
        return build_affinity_matrix(batch, self.channel_count, self.contrast.item())

    def compute_descriptors(self, x: Tensor, propagation: SparseAggregation) -> Tensor:
        if not self.propagated_count:
            return x
        return torch.cat([x, *propagate_features(x[:, : self.propagated_count], propagation)], 1)

    def project_descriptors(self, descriptors: Tensor) -> Tensor:
        return (descriptors - self.mean) @ self.projection

    def compute_kernel(self, points: Tensor) -> Tensor:
        """Return the kernel between ``points`` and the landmarks, from 0 to 1."""
        total, widths = points.new_zeros(len(points), len(self.landmarks)), self.subspace_widths
        for part, landmarks, weight in zip(
            points.split(widths, 1),
            self.landmarks.split(widths, 1),
            self.subspace_weights,
            strict=True,
        ):
            total = add_laplace_kernel(total, part, landmarks, weight)
        return total

    def classify_descriptors(self, descriptors: Tensor) -> Tensor:
        """Return the logits of each row of ``descriptors``, before they are propagated."""
        chunks = self.project_descriptors(descriptors).split(NODE_CHUNK_SIZE)
        return LOGIT_SCALE * torch.cat([self.head(self.compute_kernel(chunk)) for chunk in chunks])

    def forward(self, data: GraphBatch) -> Tensor:
        propagation = self.build_propagation(data)
        logits = self.classify_descriptors(self.compute_descriptors(data.x, propagation))
        for _ in range(SCORE_HOPS):
            logits = propagation.apply(logits)
        return logits
