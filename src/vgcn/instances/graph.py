"""The graph whose nodes are objects, such as the cell graph of a slide."""

import math

import numpy as np

from vgcn.geometry.proximity import compute_delaunay_pairs
from vgcn.graphs.edges import to_directed_edges
from vgcn.instances.table import (
    Table,
    choose_length_unit,
    compute_pixel_axes,
    make_band_column_names,
    make_size_column_names,
    measure_pixel_sides,
)
from vgcn.io.source import ImageSource
from vgcn.settings.checks import check_number
from vgcn.settings.units import MICRONS_PER_UNIT, parse_length


def list_feature_names(source: ImageSource) -> list[str]:
    """Return the table columns that are node features. Position and orientation are not."""
    sizes = make_size_column_names(choose_length_unit(source.info))
    return [*sizes, "eccentricity", "solidity", *make_band_column_names(source)]


def build_object_graph(
    table: Table, source: ImageSource, max_edge_length: float | str | None
) -> dict[str, np.ndarray]:
    """Return the ``x``, ``pos``, ``edge_index`` and ``edge_attr`` of `InstanceMap.to_pyg`."""
    info, unit = source.info, choose_length_unit(source.info)
    pos = points = np.column_stack([table["centroid_x"], table["centroid_y"]])
    microns_per_unit, max_length, max_pixel_length = MICRONS_PER_UNIT.get(unit, 1), np.inf, np.inf
    if isinstance(max_edge_length, str):
        max_length = parse_length("max_edge_length", max_edge_length) / microns_per_unit
        if unit == "px":
            raise ValueError(
                f"{info.name} states no pixel size, so max_edge_length cannot be "
                f"{max_edge_length!r}. Give a number of pixels, or the pixel size with mpp=."
            )
    elif max_edge_length is not None:
        max_pixel_length = check_number("max_edge_length", max_edge_length, 0, math.inf)
    if unit != "px":  # Pixels need not be square.
        sides = measure_pixel_sides(info, np.array([info.full_shape[::-1]]) / 2)
        a, b, c = compute_pixel_axes(sides[:, 0] / microns_per_unit)
        points = pos @ np.array([[a, 0], [b, c]])
    pairs = compute_delaunay_pairs(points)
    lengths, pixel_lengths = (
        np.hypot(*(xy[pairs[:, 0]] - xy[pairs[:, 1]]).T) for xy in (points, pos)
    )
    is_kept = (lengths <= max_length) & (pixel_lengths <= max_pixel_length)
    edge_index, edge_attr = to_directed_edges(
        pairs[is_kept], lengths[is_kept, None].astype(np.float32), len(pos)
    )
    return {
        "x": np.stack([table[name] for name in list_feature_names(source)], 1, dtype=np.float32),
        "pos": pos.astype(np.float32),
        "edge_index": edge_index,
        "edge_attr": edge_attr,
    }
