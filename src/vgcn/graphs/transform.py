"""An image-to-graph transform for torchvision-style datasets."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from vgcn.features.blocks import POSITION, FeatureLayout
from vgcn.graphs.single_image import build_graph_with_settings
from vgcn.io.images import ImageLike
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.settings.graphs import GraphSettings, resolve_settings
from vgcn.settings.inputs import DEFAULT_READ_OPTIONS

if TYPE_CHECKING:
    from torch_geometric.data import Data


class ToVoronoiGraph:
    """Convert an image to a PyG ``Data``, like PyG's ``ToSLIC`` but with edges.

    ``x`` holds each region's mean colour, and ``pos`` its centroid. As in ``ToSLIC``, and unlike
    `Graph.x`, ``x`` omits the position. Floats keep their scale, so a normalised tensor gives its
    true means. Integers are scaled to [0, 1].

    Args:
        n_segments: Number of regions per image, capped at one per pixel. The default is 64.
        add_seg: Whether to add the label map as ``seg``, 1xHxW.
        add_img: Whether to add the image as ``img``, 1xCxHxW, on the scale of ``x``.
        add_edge_attr: Whether to add `Graph.edge_attr`. Later transforms must then preserve the
            edges.
        settings: Base settings.
        **options: Fields of `GraphSettings` to override.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> transform = vgcn.ToVoronoiGraph(4)
        >>> transform(np.zeros((8, 8, 3), np.uint8)).x.shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        n_segments: int | None = None,
        *,
        add_seg: bool = False,
        add_img: bool = False,
        add_edge_attr: bool = False,
        settings: GraphSettings | None = None,
        **options: object,
    ) -> None:
        self.settings = resolve_settings(settings, n_segments, options)
        self.add_seg, self.add_img, self.add_edge_attr = add_seg, add_img, add_edge_attr

    def __call__(self, image: ImageLike) -> Data:
        graph = build_graph_with_settings(self.settings, image, DEFAULT_READ_OPTIONS, 1)
        pixel_format = graph.settings.pixel_format
        assert pixel_format is not None
        float_range = (
            None
            if self.settings.pixel_format or self.settings.value_range
            else pixel_format.get_value_range("float")
        )
        if float_range and float_range != (0, 1):  # Undo the normalisation, to match ``ToSLIC``.
            low, high = float_range
            gains = np.full((1, pixel_format.channels), high - low)
            graph.layout.apply_colour_transform(graph.x[None], gains, np.full(gains.shape, low))
            graph.pair_attr[:, 1] *= gains[0, 0]
        graph.x = graph.x.take(_get_non_position_columns(graph.layout), axis=1)
        data = graph.to_pyg(add_seg=self.add_seg)
        if not self.add_edge_attr:
            del data.edge_attr
        if self.add_img:
            import torch

            assert graph.image is not None
            pixels = (
                source.read().pixels[..., : pixel_format.channels].astype(np.float32)
                if float_range
                and not (source := open_preprocessed_image(image, self.settings)).is_large
                else graph.image / np.float32(np.iinfo(graph.image.dtype).max)
            )
            data.img = torch.from_numpy(pixels).permute(2, 0, 1)[None]
        return data

    def __repr__(self) -> str:
        """Include every argument, because PyG detects a changed ``pre_transform`` by its repr."""
        flags = (f"{name}={value}" for name, value in vars(self).items() if name != "settings")
        return f"ToVoronoiGraph({', '.join(flags)}, {self.settings})"


@cache
def _get_non_position_columns(layout: FeatureLayout) -> np.ndarray:
    return np.delete(np.arange(len(layout.names)), layout.get_columns(POSITION))
