"""The targets of an instance network, as one row of floats per node, and its loss.

A row also holds the local masks of its region, and one edge of its graph. A batch can then be
split or padded with rows of zeros like any other.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from vgcn._jit import kernel
from vgcn.graphs.graphset import GraphSet
from vgcn.instances.local_masks import Disc, compute_contrasts
from vgcn.nn.models.instance_unet import (
    GEOMETRY_WIDTH,
    InstanceOutputs,
    compute_edge_logits,
    compute_mask_logits,
)

UNDRAWN = -2  # An unlabelled pixel that is in none of the drawn objects.
EDGE_WIDTH = 6  # Both nodes relative to the row, their offset in x and y, the label, the weight.
BOUNDARY_EDGE_WEIGHT = 2.0  # Edges between two objects are rare.
SIZE_WEIGHT_RANGE = (0.3, 2.0)  # A node's weight is inversely proportional to its object's radius.
UNIT_WEIGHT_RADIUS = 3  # In region sides.
CLASS_LOSS_WEIGHT = 0.5
GEOMETRY_LOSS_WEIGHT = 3.0
MASK_LOSS_WEIGHT = 6.0
EDGE_LOSS_WEIGHT = 3.0


class ObjectCrops(NamedTuple):
    """A batch of N crops with their objects."""

    pixels: np.ndarray  # NxHxWxC uint16.
    objects: np.ndarray  # NxHxW int32: negative is unlabelled, 0 is background, and objects follow.
    classes: list[np.ndarray]  # For each crop, the class index of each value of ``objects``.
    transforms: np.ndarray  # Nx2x3: the affine map from a crop's (x, y) to its window's.


def compute_instance_targets(
    crops: ObjectCrops,
    graphs: GraphSet,
    regions: np.ndarray,
    class_count: int,
    disc: Disc,
    channel_weights: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Return the targets of ``graphs``, which have the NxHxW ``regions`` of ``crops``."""
    arrays, side = graphs.arrays, graphs.settings.compute_region_side(regions[0].size)
    node_offsets, pair_offsets = graphs.offsets[:2]
    stops = np.cumsum(_list_widths(class_count, len(disc.offsets)))
    targets = np.zeros((len(arrays.x), stops[-1]), np.float32)
    rng = np.random.default_rng(seed)
    for n, (objects, classes) in enumerate(zip(crops.objects, crops.classes, strict=True)):
        rows = slice(*node_offsets[n : n + 2])
        pos, pairs = arrays.pos[rows], arrays.pairs[slice(*pair_offsets[n : n + 2])]
        areas, geometry, edges, contrasts, *masks = np.hsplit(targets[rows], stops[:-1])
        owners, purities = _describe_nodes(regions[n], objects, classes, pos, side, areas, geometry)
        _sample_edges(pairs, owners, pos / side, geometry[:, -1], edges, rng)
        contrasts[:] = compute_contrasts(crops.pixels[n], channel_weights, pos, disc.offsets)
        _fill_masks(objects, owners, purities, pos, *disc, *masks)
    return targets


def _list_widths(class_count: int, disc_area: int) -> list[int]:
    """Return the widths of the areas, weighted geometry, edge, contrasts and both local masks."""
    return [class_count, GEOMETRY_WIDTH + 1, EDGE_WIDTH, disc_area, disc_area, disc_area]


def _sample_edges(
    pairs: np.ndarray,
    owners: np.ndarray,
    pos: np.ndarray,
    node_weights: np.ndarray,
    edges: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Fill ``edges`` with the pairs that join a drawn object to any object, or with a sample."""
    first, second = pairs.T
    ends = owners.take(first), owners.take(second)
    used = np.flatnonzero((np.maximum(*ends) > 0) & (ends[0] != 0) & (ends[1] != 0))
    node_weights = np.where(owners == UNDRAWN, 1, node_weights)
    count = min(len(used), len(edges))
    first, second = pairs[rng.permutation(used)[:count]].T
    is_joined, rows = owners[first] == owners[second], np.arange(count)
    weights = np.sqrt(node_weights[first] * node_weights[second]) * len(used) / max(count, 1)
    weights[~is_joined] *= BOUNDARY_EDGE_WEIGHT
    columns = first - rows, second - rows, pos[second] - pos[first], is_joined, weights
    edges[:count] = np.column_stack(columns)


@kernel
def _describe_nodes(
    regions: np.ndarray,
    objects: np.ndarray,
    classes: np.ndarray,
    pos: np.ndarray,
    side: float,
    areas: np.ndarray,
    geometry: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill ``areas`` and ``geometry``. Return each node's main object, and its purity."""
    height, width = regions.shape
    owners, margins = np.zeros(len(pos), np.int32), np.zeros(len(pos), np.int32)
    purities, moments = np.zeros(len(pos), np.float32), np.zeros((len(classes), 3))
    for y in range(height):
        for x in range(width):
            node, owner = regions[y, x], objects[y, x]
            if owner >= 0:
                areas[node, classes[owner]] += 1 / side**2
            elif owner == UNDRAWN and owners[node] == 0:
                owners[node] = UNDRAWN
            if owner > 0:
                moments[owner, 0] += 1
                moments[owner, 1] += x + 0.5
                moments[owner, 2] += y + 0.5
                if margins[node] == 0:  # Boyer and Moore's majority vote.
                    owners[node] = owner
                margins[node] += 1 if owners[node] == owner else -1
    for node, owner in enumerate(owners):
        if owner > 0:
            area = moments[owner, 0]
            radius = math.sqrt(area / math.pi) + 1
            for axis in range(2):
                geometry[node, axis] = (moments[owner, 1 + axis] / area - pos[node, axis]) / radius
            geometry[node, 2] = math.log(radius / (2 * side))
            size_weight = max(UNIT_WEIGHT_RADIUS * side / radius, SIZE_WEIGHT_RANGE[0])
            purities[node] = min(2 * margins[node] / side**2, 1)
            geometry[node, 3] = purities[node] * min(size_weight, SIZE_WEIGHT_RANGE[1])
    return owners, purities


@kernel
def _fill_masks(
    objects: np.ndarray,
    owners: np.ndarray,
    purities: np.ndarray,
    pos: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    foreground: np.ndarray,
    membership: np.ndarray,
) -> None:
    """Fill both local masks with each pixel's weight, which is negated where the mask is false."""
    height, width = objects.shape
    for node in range(len(pos)):
        owner, purity = owners[node], purities[node]
        for k in range(len(offsets)):
            y = np.uintp(int(pos[node, 1]) + offsets[k, 0])
            x = np.uintp(int(pos[node, 0]) + offsets[k, 1])
            if y < np.uintp(height) and x < np.uintp(width):
                if objects[y, x] == 0:
                    foreground[node, k] = -weights[k]
                elif objects[y, x] > 0:
                    foreground[node, k] = weights[k]
                    membership[node, k] = weights[k] * (
                        purity if objects[y, x] == owner else -purity
                    )


def compute_instance_loss(
    rows: Tensor, targets: Tensor, class_weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the area that has the correct class, and the labelled area."""
    class_count = len(class_weights)
    outputs = InstanceOutputs.from_rows(rows, class_count)
    widths = _list_widths(class_count, outputs.pixel_terms.shape[1] // 2)
    areas, geometry, edges, contrasts, *masks = targets.split(widths, dim=1)
    total = areas.sum().clamp(min=1e-6)
    log_probabilities = outputs.class_logits.T.contiguous().log_softmax(0)
    class_loss = -class_weights @ (log_probabilities * areas.T).sum(1) / total

    mask_logits = compute_mask_logits(outputs.pixel_terms, contrasts)
    mask_loss = sum(map(_compute_mask_loss, mask_logits, masks, strict=True))

    geometry, node_weights = geometry.split([GEOMETRY_WIDTH, 1], dim=1)
    geometry_errors = (outputs.geometry - geometry).abs() * node_weights
    geometry_loss = geometry_errors.sum() / (node_weights.sum() + 1)

    first, second = edges[:, :2].long().T + torch.arange(len(rows), device=rows.device)
    edge_logits = compute_edge_logits(outputs.edge_terms, first, second, edges[:, 2:4])
    edge_loss = binary_cross_entropy_with_logits(
        edge_logits, edges[:, 4], edges[:, 5] / (edges[:, 5].sum() + 1), reduction="sum"
    )
    loss = CLASS_LOSS_WEIGHT * class_loss + GEOMETRY_LOSS_WEIGHT * geometry_loss
    loss = loss + MASK_LOSS_WEIGHT * mask_loss + EDGE_LOSS_WEIGHT * edge_loss
    correct = areas.gather(1, outputs.class_logits.argmax(1, keepdim=True)).sum()
    return loss, correct, total


def _compute_mask_loss(logits: Tensor, signed_weights: Tensor) -> Tensor:
    """Return the weighted mean of the binary cross-entropy."""
    weights = signed_weights.abs()
    losses = softplus(logits * signed_weights.sign(), beta=-1)
    return -(losses * weights).sum() / (weights.sum() + 1)
