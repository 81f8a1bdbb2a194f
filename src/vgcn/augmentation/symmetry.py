"""Dihedral transforms, translation, colour jitter and blur, applied directly to graph features."""

from copy import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vgcn._jit import kernel
from vgcn.features.blocks import COLOUR, MIRROR_X, MIRROR_Y, POSITION, SWAP_AXES, FeatureLayout
from vgcn.nn.batch import GraphBatch
from vgcn.nn.kernels.memory import can_use_kernels, copy_to_device

# The symmetry bits that each value of the ``flips`` option allows, except "auto".
FLIP_BITS = {"none": 0, "horizontal": MIRROR_X, "all": MIRROR_X | MIRROR_Y | SWAP_AXES}


def transform_image(image: np.ndarray, symmetry: int, *, inverse: bool = False) -> np.ndarray:
    """Return a view of an HxW or HxWxC ``image`` under ``symmetry``, or under its inverse."""
    mirror = np.s_[:: -1 if symmetry & MIRROR_Y else 1, :: -1 if symmetry & MIRROR_X else 1]
    axis = 1 if symmetry & SWAP_AXES else 0
    return image[mirror].swapaxes(0, axis) if inverse else image.swapaxes(0, axis)[mirror]


def apply_dihedral_transform(
    batch: GraphBatch, layout: FeatureLayout, symmetries: np.ndarray
) -> None:
    """Transform graph i in place as if its image were flipped or rotated by ``symmetries[i]``."""
    columns, signs, offsets = layout.dihedral_transforms
    if (
        batch.x.shape[1] != len(layout.names)
        or len(symmetries) != len(batch.topology.node_offsets) - 1
    ):
        raise ValueError(
            f"The batch has {batch.x.shape[1]} features and {len(batch.topology.node_offsets) - 1} "
            f"graphs, but expected {len(layout.names)} and {len(symmetries)}. Rebuild the graphs "
            "so that their features match their settings."
        )
    _transform_positions(symmetries, batch.topology.node_offsets, batch.pos, batch.extents)
    if can_use_kernels(batch.x) and not batch.x.requires_grad:
        _transform_features(
            symmetries, batch.topology.node_offsets, columns, signs, offsets, batch.x.numpy()
        )
    else:
        sources = batch.x.gather(
            1, _broadcast_to_nodes(batch, columns[symmetries].astype(np.int64))
        )
        base_features = sources * _broadcast_to_nodes(
            batch, signs[symmetries]
        ) + _broadcast_to_nodes(batch, offsets[symmetries])
        batch.x = torch.cat([base_features, batch.x[:, layout.base_feature_count :]], 1)


def get_transformed_batch(batch: GraphBatch, layout: FeatureLayout, symmetry: int) -> GraphBatch:
    """Return a transformed copy of ``batch``, or ``batch`` itself if ``symmetry`` is 0."""
    if symmetry:
        batch = replace(batch, x=batch.x.clone(), pos=copy(batch.pos), extents=copy(batch.extents))
        apply_dihedral_transform(
            batch, layout, np.full(len(batch.topology.node_offsets) - 1, symmetry)
        )
    return batch


def apply_translation(batch: GraphBatch, layout: FeatureLayout, fractions: np.ndarray) -> None:
    """Translate graph i in place by ``fractions[i]`` of its image's (width, height)."""
    assert batch.pos is not None
    batch.x[:, layout.get_columns(POSITION)] += _broadcast_to_nodes(batch, fractions)
    batch.pos += (fractions * batch.extents).repeat(np.diff(batch.topology.node_offsets), axis=0)


def apply_colour_jitter(
    batch: GraphBatch, layout: FeatureLayout, gains: np.ndarray, offsets: np.ndarray
) -> None:
    """Update the features in place as if each pixel value v were ``gains * v + offsets``."""
    factors, colour_offsets = layout.compute_colour_transform(gains, offsets)
    batch.x[:, : layout.base_feature_count] *= _broadcast_to_nodes(batch, factors)
    batch.x[:, layout.get_columns(COLOUR)] += _broadcast_to_nodes(batch, colour_offsets)


def apply_blur(batch: GraphBatch, layout: FeatureLayout, blur_amounts: np.ndarray) -> None:
    """Attenuate the texture features to approximate a blur. An amount of 1 halves resolution."""
    factors = compute_blur_factors(layout, blur_amounts)
    batch.x[:, : layout.base_feature_count] *= _broadcast_to_nodes(batch, factors)


def compute_blur_factors(layout: FeatureLayout, blur_amounts: np.ndarray) -> np.ndarray:
    return layout.blur_attenuation ** blur_amounts.astype(np.float32)[:, None]


def _broadcast_to_nodes(batch: GraphBatch, rows: np.ndarray) -> Tensor:
    """Repeat each graph's row of ``rows`` for its nodes, on the device of ``batch.x``."""
    device = batch.x.device
    return copy_to_device(rows, device).index_select(
        0, batch.topology.graph_means.to_device(device).rows
    )


def list_symmetries(allowed_bits: int) -> list[int]:
    """Return the symmetries that use only ``allowed_bits``, starting with the identity."""
    return [symmetry for symmetry in range(8) if symmetry | allowed_bits == allowed_bits]


def describe_symmetries(symmetries: list[int]) -> str:
    names = {
        0: "none",
        MIRROR_X: "horizontal",
        MIRROR_Y: "vertical",
        MIRROR_X | MIRROR_Y: "horizontal and vertical",
    }
    return names.get(max(symmetries), "all, and quarter turns")


@kernel
def _transform_features(
    symmetries: np.ndarray,
    node_offsets: np.ndarray,
    columns: np.ndarray,
    signs: np.ndarray,
    offsets: np.ndarray,
    x: np.ndarray,
) -> None:
    row = np.empty(columns.shape[1], np.float32)
    for graph, symmetry in enumerate(symmetries):
        for i in range(np.uintp(node_offsets[graph]), np.uintp(node_offsets[graph + 1])):
            for c in range(len(row)):
                row[c] = x[i, c]
            for c in range(len(row)):
                x[i, c] = offsets[symmetry, c] + signs[symmetry, c] * row[columns[symmetry, c]]


@kernel
def _transform_positions(
    symmetries: np.ndarray, node_offsets: np.ndarray, pos: np.ndarray, extents: np.ndarray
) -> None:
    for graph, symmetry in enumerate(symmetries):
        if symmetry & SWAP_AXES:
            extents[graph, 0], extents[graph, 1] = extents[graph, 1], extents[graph, 0]
        for i in range(np.uintp(node_offsets[graph]), np.uintp(node_offsets[graph + 1])):
            pos_x, pos_y = (
                (pos[i, 1], pos[i, 0]) if symmetry & SWAP_AXES else (pos[i, 0], pos[i, 1])
            )
            pos[i, 0] = extents[graph, 0] - pos_x if symmetry & MIRROR_X else pos_x
            pos[i, 1] = extents[graph, 1] - pos_y if symmetry & MIRROR_Y else pos_y
