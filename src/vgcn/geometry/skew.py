"""Line 9 of Algorithm 1: test whether a Delaunay edge is perpendicular to its Voronoi edge."""

import numpy as np
from numpy.typing import NDArray

from vgcn.geometry.adjacency import encode_pairs
from vgcn.geometry.boundaries import OUTSIDE, trace_boundaries

_TOLERANCE_DEGREES = 1e-9  # Ensures that an angle of exactly max_skew passes.


def is_within_max_skew(
    labels: NDArray[np.integer],
    pos: NDArray[np.floating],
    pairs: NDArray[np.integer],
    max_skew: float,
) -> NDArray[np.bool_]:
    """Return which pairs of regions meet within ``max_skew`` degrees of a right angle.

    The angle lies between the line through the two generators and the chord that joins the end
    vertices of a boundary between the two regions. One passing boundary is enough. A closed
    boundary or coincident generators leave no angle to measure, and pass. Regions that share no
    boundary, such as those that touch only at a corner, fail.

    Args:
        labels: H x W label map, -1 outside the mask.
        pos: K x 2 generators, as (x, y).
        pairs: E x 2 region indices.
        max_skew: The tolerance in degrees, from 0 to 90.

    Returns:
        A boolean mask of length E.
    """
    if not 0 <= max_skew <= 90:
        raise ValueError(f"max_skew must be from 0 to 90 degrees, got {max_skew}")
    points, offsets, _, sides, _ = trace_boundaries(labels)
    pos, pairs = np.asarray(pos, dtype=np.float64), np.asarray(pairs)
    if pos.shape[1:] != (2,) or len(pos) <= sides.max():
        raise ValueError(
            f"pos must have an (x, y) for each of {sides.max() + 1} regions, got shape {pos.shape}"
        )
    if pairs.shape[1:] != (2,):
        raise ValueError(f"pairs must be an E x 2 array, got shape {pairs.shape}")

    interior = np.flatnonzero((sides[:, 0] != OUTSIDE) & (sides[:, 1] != OUTSIDE))
    sides = sides[interior]
    chord_x, chord_y = (points[offsets[interior + 1] - 1] - points[offsets[interior]]).T
    edge_x, edge_y = (pos[sides[:, 1]] - pos[sides[:, 0]]).T
    dot = np.abs(chord_x * edge_x + chord_y * edge_y)
    cross = np.abs(chord_x * edge_y - chord_y * edge_x)
    skew = np.degrees(np.arctan2(dot, cross))  # 0 if either line has zero length.
    return np.isin(encode_pairs(pairs), encode_pairs(sides[skew <= max_skew + _TOLERANCE_DEGREES]))
