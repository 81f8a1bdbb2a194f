"""Edges that depend only on the generator positions: Delaunay and k-nearest-neighbour graphs.

Both functions return a sorted E x 2 int32 array that lists each edge once, lower index first.
"""

from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from vgcn.geometry.adjacency import encode_pairs
from vgcn.geometry.nearest import find_nearest_neighbours

# Relative to the largest coordinate. Generators are float32, so collinear ones deviate this much.
_COLLINEARITY_TOLERANCE = 4 * float(np.finfo(np.float32).eps)


def compute_delaunay_pairs(pos: NDArray[np.floating]) -> NDArray[np.int32]:
    """Return the Delaunay edges of the K x 2 points ``pos``. The graph is always connected.

    Collinear points are joined in order along their line. Among coincident points, the first is
    triangulated and the others are joined to it. The time is O(K log K), except that Qhull slows
    down when thousands of points on the convex hull are exactly collinear.
    """
    points = _as_points(pos)
    keys = points[:, 1] + 1j * points[:, 0]  # Complex numbers sort faster than rows.
    _, sites, site_indices = np.unique(keys, return_index=True, return_inverse=True)
    duplicates = np.delete(np.arange(len(points)), sites)
    duplicate_edges = np.column_stack([duplicates, sites[site_indices[duplicates]]])
    return _deduplicate_edges(
        np.concatenate([sites[_triangulate_sites(points[sites])], duplicate_edges])
    )


def compute_knn_pairs(pos: NDArray[np.floating], k: int, set_count: int = 1) -> NDArray[np.int32]:
    """Join each of the K x 2 points ``pos`` to its ``k`` nearest neighbours, or to all if fewer.

    An edge exists if either end selects the other, and ties go to the lower index. ``pos`` may
    concatenate ``set_count`` sets of equal size, with no edges between the sets.
    """
    if not isinstance(k, Integral) or k < 1:
        raise ValueError(f"k must be a positive integer, got {k!r}")
    points = _as_points(pos)
    set_size = len(points) // set_count
    if (k := min(int(k), set_size - 1)) < 1:
        return np.empty((0, 2), np.int32)
    neighbours = (
        find_nearest_neighbours(points.reshape(set_count, set_size, 2), k)
        + np.arange(0, len(points), set_size)[:, None, None]
    )
    return _deduplicate_edges(
        np.column_stack([np.arange(len(points)).repeat(k), neighbours.ravel()])
    )


def _as_points(pos: NDArray[np.floating]) -> NDArray[np.float64]:
    points = np.ascontiguousarray(pos, np.float64)
    if points.shape[1:] != (2,):
        raise ValueError(f"pos must be a K x 2 array, got shape {points.shape}")
    if not np.isfinite(points).all():
        raise ValueError("pos has NaN or infinite coordinates")
    return points


def _triangulate_sites(sites: NDArray[np.float64]) -> NDArray[np.integer]:
    """Return the Delaunay edges of distinct ``sites``, unsorted and possibly with duplicates."""
    from scipy.spatial import Delaunay

    if len(sites) < 2:
        return np.empty((0, 2), np.intp)
    centred = sites - sites.mean(axis=0)
    _, axes = np.linalg.eigh(centred.T @ centred)
    minor_coordinates, major_coordinates = (centred @ axes).T
    if np.abs(minor_coordinates).max() <= _COLLINEARITY_TOLERANCE * np.abs(sites).max():
        chain = np.argsort(major_coordinates, kind="stable")
        return np.column_stack([chain[:-1], chain[1:]])

    triangulation = Delaunay(centred)
    triangle_edges = triangulation.simplices[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    # Qhull omits nearly coincident points, and lists each in `coplanar` with its nearest vertex.
    edges = np.concatenate([triangle_edges, triangulation.coplanar[:, [0, 2]]])
    return edges[edges.max(axis=1) < len(sites)]  # Exclude Qhull's point at infinity.


def _deduplicate_edges(edges: NDArray[np.integer]) -> NDArray[np.int32]:
    keys = np.sort(encode_pairs(edges))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return np.column_stack([keys >> 32, keys & 0xFFFFFFFF]).astype(np.int32)
