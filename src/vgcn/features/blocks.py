"""The columns of node features: their names, and how image transforms change them.

A symmetry is an integer from 0 to 7, whose bits select these operations in this order:
`SWAP_AXES`, `MIRROR_X`, `MIRROR_Y`.
"""

from functools import cache, cached_property
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from vgcn.settings.graphs import CUSTOM_FEATURES, GraphSettings

MIRROR_X, MIRROR_Y, SWAP_AXES = 1, 2, 4


class Column(NamedTuple):
    """One feature, and how it changes when the image is transformed."""

    name: str
    gain_exponent: float = 0  # Scaling a channel by g scales the feature by g**gain_exponent.
    negated_by: int = 0  # The bit mask of the mirrors that negate the feature.
    swap_source: str = ""  # The column that replaces this one when x and y are swapped.
    mirror_source: str = ""  # The column that replaces it when exactly one axis is mirrored.
    # The factor after downsampling by 2 and upsampling again, measured on tissue tiles.
    blur_attenuation: float = 1


class Block(NamedTuple):
    """A group of consecutive columns, repeated for each channel if `per_channel`."""

    columns: tuple[Column, ...]
    per_channel: bool = False
    mirror_centre: float = 0  # A mirror maps value v to 2 * mirror_centre - v.


COLOUR = Block((Column("mean", 1),), per_channel=True)
# The centroid, as fractions of the image's width and height.
POSITION = Block(
    (Column("pos_x", 0, MIRROR_X, "pos_y"), Column("pos_y", 0, MIRROR_Y, "pos_x")),
    mirror_centre=0.5,
)
# The square root of the area, the standard deviations of x and y, and their covariance. The unit
# of length is the square root of the image's mean region area.
SHAPE = Block(
    (
        Column("size"),
        Column("spread_x", swap_source="spread_y"),
        Column("spread_y", swap_source="spread_x"),
        Column("slant", negated_by=MIRROR_X | MIRROR_Y),
    )
)
# The mean central differences, followed by the square roots of the standard deviation, of the mean
# absolute differences in four directions, and of half the mean absolute Laplacian. Like a
# logarithm, a square root expands low contrasts, but it rounds identically on every processor.
TEXTURE = Block(
    (
        Column("slope_x", 1, MIRROR_X, "slope_y", blur_attenuation=0.93),
        Column("slope_y", 1, MIRROR_Y, "slope_x", blur_attenuation=0.93),
        Column("deviation", 0.5, blur_attenuation=0.92),
        Column("rough_x", 0.5, swap_source="rough_y", blur_attenuation=0.84),
        Column("rough_y", 0.5, swap_source="rough_x", blur_attenuation=0.84),
        Column("rough_xy", 0.5, mirror_source="rough_yx", blur_attenuation=0.86),
        Column("rough_yx", 0.5, mirror_source="rough_xy", blur_attenuation=0.86),
        Column("curve", 0.5, blur_attenuation=0.71),
    ),
    per_channel=True,
)
BLOCKS = {
    "plain": (COLOUR, POSITION),
    "rich": (COLOUR, POSITION, SHAPE, TEXTURE),
    CUSTOM_FEATURES: (),
}


class FeatureLayout:
    """The names and order of the columns of a graph's node features.

    Get one from `Graph.layout` or `GraphSet.layout`; its `names` lists the columns. The base
    features, which `blocks` defines, come first. Backbone features follow, and augmentation leaves
    them unchanged.

    Args:
        blocks: The groups of base features, in column order. Empty for custom features.
        channels: The number of image channels.
        pretrained: The number of backbone features.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> graph = vgcn.image_to_graph(np.zeros((8, 8, 3), np.uint8), 4, features="plain")
        >>> graph.layout.names
        ['mean_1', 'mean_2', 'mean_3', 'pos_x', 'pos_y']
    """

    def __init__(self, blocks: tuple[Block, ...], channels: int, pretrained: int = 0) -> None:
        self.blocks, self.channels = blocks, channels
        self.has_texture = TEXTURE in blocks
        self.is_plain = blocks == BLOCKS["plain"]
        self._entries = [
            (block, channel, column)
            for block in blocks
            for channel in range(channels if block.per_channel else 1)
            for column in block.columns
        ]
        self.base_feature_count = len(self._entries)
        self.names = [
            f"{column.name}_{channel + 1}" if block.per_channel else column.name
            for block, channel, column in self._entries
        ] + [f"backbone_{i + 1}" for i in range(pretrained)]
        widths = [len(block.columns) * (channels if block.per_channel else 1) for block in blocks]
        self._slices = {
            block: slice(stop - width, stop)
            for block, width, stop in zip(blocks, widths, accumulate(widths), strict=True)
        }
        columns = [column for *_, column in self._entries]
        self.directional_columns = [i for i, column in enumerate(columns) if column.negated_by]
        self.blur_attenuation = np.array(
            [column.blur_attenuation for column in columns], np.float32
        )

    def get_columns(self, block: Block) -> slice:
        return self._slices[block]

    def compute_colour_transform(
        self, gains: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor for each base feature, and the offset for each `COLOUR` column.

        `gains` and `offsets` are NxC, and map each channel's value v to `gain * v + offset`.
        """
        channels = [channel for _, channel, _ in self._entries]
        exponents = [column.gain_exponent for *_, column in self._entries]
        return (gains[:, channels] ** exponents).astype(np.float32), offsets.astype(np.float32)

    def apply_colour_transform(self, x: np.ndarray, gains: np.ndarray, offsets: np.ndarray) -> None:
        """Apply `compute_colour_transform` in place to `x`: N graphs x K nodes x F features."""
        factors, offsets = self.compute_colour_transform(gains, offsets)
        x[..., : self.base_feature_count] *= factors[:, None]
        x[..., self.get_columns(COLOUR)] += offsets[:, None]

    @cached_property
    def dihedral_transforms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The arrays (sources, signs, offsets), each with a row for each of the 8 symmetries.

        Symmetry s maps feature i to `offsets[s, i] + signs[s, i] * x[sources[s, i]]`.
        """
        indices = {
            (column.name, channel): i for i, (_, channel, column) in enumerate(self._entries)
        }
        sources = np.empty((8, len(indices)), np.uint32)
        signs = np.empty((8, len(indices)), np.float32)
        for symmetry, (i, (_, channel, column)) in product(range(8), enumerate(self._entries)):
            source_name = (
                (symmetry & SWAP_AXES and column.swap_source)
                or ((symmetry & ~SWAP_AXES).bit_count() == 1 and column.mirror_source)
                or column.name
            )
            sources[symmetry, i] = indices[source_name, channel]
            signs[symmetry, i] = (-1) ** (symmetry & column.negated_by).bit_count()
        centres = np.array([block.mirror_centre for block, *_ in self._entries], np.float32)
        return sources, signs, (1 - signs) * centres

    def average_over_symmetries(self, features: np.ndarray, symmetries: list[int]) -> np.ndarray:
        """Return the mean of one node's `features` over `symmetries`, invariant to all of them."""
        sources, signs, offsets = self.dihedral_transforms
        base_features = (offsets + signs * features[sources])[symmetries].mean(axis=0)
        return np.append(base_features, features[self.base_feature_count :])


@cache
def get_feature_layout(features: str, channels: int, pretrained: int = 0) -> FeatureLayout:
    return FeatureLayout(BLOCKS[features], channels, pretrained)


def get_layout_from_settings(settings: GraphSettings) -> FeatureLayout:
    """Return the `FeatureLayout` of graphs built with `settings`."""
    assert settings.pixel_format is not None
    config = settings.pretrained
    backbone_feature_count = config.column_count + config.logit_column_count if config else 0
    return get_feature_layout(
        settings.features, settings.pixel_format.channels, backbone_feature_count
    )
