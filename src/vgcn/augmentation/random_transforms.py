"""Random graph-level augmentation of a training batch, independent of its labels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vgcn.augmentation.symmetry import (
    apply_blur,
    apply_colour_jitter,
    apply_dihedral_transform,
    apply_translation,
    compute_blur_factors,
)
from vgcn.features.blocks import (
    COLOUR,
    MIRROR_X,
    MIRROR_Y,
    POSITION,
    SWAP_AXES,
    FeatureLayout,
    get_layout_from_settings,
)
from vgcn.nn.batch import GraphBatch
from vgcn.nn.padded import PaddedLevel
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.training import Recipe

MAX_BLUR_AMOUNT = 1.3  # An amount of 1 halves the resolution.


class Augmentation(NamedTuple):
    """The parameters of a batch's augmentation, with a row per graph. None omits a transform."""

    shifts: np.ndarray | None = None
    colour_gains: np.ndarray | None = None
    colour_offsets: np.ndarray | None = None
    blur_amounts: np.ndarray | None = None
    symmetries: np.ndarray | None = None

    @classmethod
    def sample_parameters(
        cls,
        graph_count: int,
        settings: GraphSettings,
        recipe: Recipe,
        symmetries: list[int],
        rng: np.random.Generator,
        *,
        max_shift: float = 0.0,
    ) -> Augmentation:
        """Draw a translation, colour jitter, blur and one of ``symmetries`` for each graph."""
        shifts = gains = offsets = blur_amounts = None
        if max_shift:
            shifts = rng.uniform(-max_shift, max_shift, (graph_count, 2)).astype(np.float32)
        if recipe.colour:
            gains, offsets = _sample_colour_jitter(graph_count, settings, recipe.colour, rng)
        if recipe.blur:
            blur_selector, amounts = rng.random((2, graph_count))
            blur_amounts = MAX_BLUR_AMOUNT * amounts * (blur_selector < recipe.blur)
        drawn_symmetries = rng.choice(symmetries, graph_count) if len(symmetries) > 1 else None
        return cls(shifts, gains, offsets, blur_amounts, drawn_symmetries)

    def transform_batch(self, batch: GraphBatch, layout: FeatureLayout) -> None:
        """Apply the transforms to ``batch`` in place."""
        if self.shifts is not None:
            apply_translation(batch, layout, self.shifts)
        if self.colour_gains is not None and self.colour_offsets is not None:
            apply_colour_jitter(batch, layout, self.colour_gains, self.colour_offsets)
        if self.blur_amounts is not None:
            apply_blur(batch, layout, self.blur_amounts)
        if self.symmetries is not None:
            apply_dihedral_transform(batch, layout, self.symmetries)

    def compose_transforms(self, layout: FeatureLayout) -> dict[str, np.ndarray]:
        """Return the per-graph arrays with which `augment_padded` equals `transform_batch`."""
        if not (parameters := [rows for rows in self if rows is not None]):
            return {}
        shape = len(parameters[0]), layout.base_feature_count
        scales, offsets = np.ones(shape, np.float32), np.zeros(shape, np.float32)
        if self.shifts is not None:
            offsets[:, layout.get_columns(POSITION)] = self.shifts
        if self.colour_gains is not None and self.colour_offsets is not None:
            scales, offsets[:, layout.get_columns(COLOUR)] = layout.compute_colour_transform(
                self.colour_gains, self.colour_offsets
            )
        if self.blur_amounts is not None:
            factors = compute_blur_factors(layout, self.blur_amounts)
            scales, offsets = scales * factors, offsets * factors
        if self.symmetries is None:
            return {"feature_scales": scales, "feature_offsets": offsets}
        columns, signs, constants = (rows[self.symmetries] for rows in layout.dihedral_transforms)
        bits = self.symmetries[:, None]
        return {
            "feature_columns": columns.astype(np.int64),
            "feature_scales": signs * np.take_along_axis(scales, columns, 1),
            "feature_offsets": signs * np.take_along_axis(offsets, columns, 1) + constants,
            "pos_columns": np.where(bits & SWAP_AXES, [1, 0], [0, 1]),
            "pos_signs": np.where(bits & [MIRROR_X, MIRROR_Y], -1, 1).astype(np.float32),
        }


def augment_batch(
    batch: GraphBatch,
    settings: GraphSettings,
    recipe: Recipe,
    symmetries: list[int],
    rng: np.random.Generator,
) -> None:
    """Apply random colour jitter, blur and one of ``symmetries`` to each graph, in place."""
    augmentation = Augmentation.sample_parameters(
        batch.graph_count, settings, recipe, symmetries, rng
    )
    augmentation.transform_batch(batch, get_layout_from_settings(settings))


def augment_padded(
    x: Tensor, levels: Sequence[PaddedLevel], transforms: Mapping[str, Tensor]
) -> Tensor:
    """Return the transformed ``x``, and flip the positions of ``levels`` in place.

    ``transforms`` is from `Augmentation.compose_transforms`. The clusters of the pyramid move with
    their nodes, whereas the CPU clusters the nodes after moving them.
    """
    if "feature_scales" not in transforms:
        return x

    def get_node_rows(name: str, level: PaddedLevel = levels[0]) -> Tensor:
        return transforms[name].index_select(0, level.graph_indices)

    base, backbone = x.tensor_split([transforms["feature_scales"].shape[1]], 1)
    if "feature_columns" in transforms:
        base = base.gather(1, get_node_rows("feature_columns"))
        for level in levels:
            swapped = level.pos.gather(1, get_node_rows("pos_columns", level))
            level.pos = swapped * get_node_rows("pos_signs", level)
    base = torch.addcmul(get_node_rows("feature_offsets"), base, get_node_rows("feature_scales"))
    return torch.cat([base, backbone], 1) if backbone.shape[1] else base


def _sample_colour_jitter(
    graph_count: int, settings: GraphSettings, max_shift: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return per-graph, per-channel gains and offsets that shift the black and white points."""
    pixel_format = settings.pixel_format
    assert pixel_format is not None
    shared_shift = rng.uniform(-max_shift, max_shift, (2, graph_count, 1))
    black, white = (
        shared_shift
        + rng.uniform(-max_shift, max_shift, (2, graph_count, pixel_format.channels)) / 2
    )
    # The feature values of black and white.
    low, high = np.array(pixel_format.stretch_ranges or [(0, 1)]).T
    return 1 + white - black, black * (high - low) - (white - black) * low
