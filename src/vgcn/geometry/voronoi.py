"""Line 3 of Algorithm 1: the Voronoi diagram of a label map."""

from __future__ import annotations

import copy
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vgcn._jit import kernel
from vgcn.geometry.boundaries import trace_boundaries
from vgcn.geometry.polygons import build_polygons
from vgcn.geometry.simplify import simplify_boundaries

if TYPE_CHECKING:
    from shapely import MultiPolygon, Polygon


class VoronoiDiagram:
    """The boundaries between the regions of a label map, simplified by Douglas-Peucker.

    The Voronoi vertices are the pixel corners where three or more regions meet (the outside counts
    as one) or where a region touches itself diagonally, and the unmasked corners of the image. Each
    boundary between two vertices is simplified once, for both adjacent regions. The simplification
    preserves topology: points are restored wherever an edge would cross, touch or pass over
    another. The image border and the mask outline stay exact, so for every ``alpha`` the regions
    tile the image or mask.

    Args:
        labels: H x W integers: region indices from 0 to K - 1, and -1 outside the mask.
        alpha: The maximum distance, in pixels, between an edge and the boundary that it replaces.

    Attributes:
        shape: (H, W).
        alpha: The simplification tolerance, in pixels.
        vertices: V x 2 float64, as (x, y): the Voronoi vertices, then the other retained points.
            Pixel (row r, column c) covers [c, c + 1] x [r, r + 1].
        edges: E x 2 int32: the vertex indices of each straight edge.
        edge_regions: E x 2 int32: the regions on the right and on the left of each edge, with y
            pointing down; -1 is the outside.

    Raises:
        ValueError: If ``alpha`` is not a non-negative number, or if ``labels`` is not a 2-D integer
            array with at least one region and all values from -1 to 2**31 - 1.

    Examples:
        >>> import numpy as np
        >>> from vgcn import VoronoiDiagram
        >>> VoronoiDiagram(np.array([[0, 1], [2, 1]]))
        VoronoiDiagram(shape=(2, 2), alpha=1, vertices=8, edges=10)
    """

    shape: tuple[int, int]
    alpha: float
    vertices: NDArray[np.float64]
    edges: NDArray[np.int32]
    edge_regions: NDArray[np.int32]
    _edge_offsets: NDArray[np.int64]
    _sides: NDArray[np.int32]
    _vertex_half_edges: NDArray[np.int32]

    def __init__(self, labels: NDArray[np.integer], alpha: float = 1.0) -> None:
        if not (isinstance(alpha, (float, Real)) and float(alpha) >= 0):
            raise ValueError(f"alpha must be a distance of 0 or more pixels, got {alpha!r}")
        boundaries = trace_boundaries(labels)
        height, width = np.asarray(labels).shape
        self.shape = height, width
        self.alpha = float(alpha)
        depths = simplify_boundaries(boundaries, self.shape, self.alpha)
        self.vertices, self.edges, self.edge_regions, self._edge_offsets = _join_retained_points(
            *boundaries, depths
        )
        self._sides, self._vertex_half_edges = boundaries.sides, boundaries.vertex_half_edges

    def polygons(self) -> list[Polygon | MultiPolygon]:
        """Return one valid Shapely geometry per region, in pixel coordinates.

        Returns:
            A list indexed by region. A region with several 4-connected components is a
            ``MultiPolygon``, and any other is a ``Polygon``. An outline that touches itself
            becomes a shell and a hole.

        Raises:
            ValueError: If the region indices are not consecutive from 0.

        Examples:
            >>> import numpy as np
            >>> from vgcn import VoronoiDiagram
            >>> diagram = VoronoiDiagram(np.array([[0, 1], [2, 1]]))
            >>> [polygon.area for polygon in diagram.polygons()]
            [1.0, 2.0, 1.0]
        """
        return build_polygons(
            self.vertices, self.edges, self._edge_offsets, self._sides, self._vertex_half_edges
        )

    def scale_to_shape(self, steps: ArrayLike, shape: tuple[int, int]) -> VoronoiDiagram:
        """Return a copy scaled by ``steps`` (rows, columns) and clipped to ``shape``."""
        diagram = copy.copy(self)
        diagram.vertices = np.minimum(self.vertices * np.flip(steps), shape[::-1])
        diagram.shape = shape
        return diagram

    def __repr__(self) -> str:
        return (
            f"VoronoiDiagram(shape={self.shape}, alpha={self.alpha:g}, "
            f"vertices={len(self.vertices)}, edges={len(self.edges)})"
        )


@kernel
def _join_retained_points(
    points: NDArray,
    offsets: NDArray,
    ends: NDArray,
    sides: NDArray,
    vertex_half_edges: NDArray,
    depths: NDArray,
) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return the vertices, the edges, their regions and each boundary's edge offset."""
    n_edges = -len(ends)
    for depth in depths:
        n_edges += depth > 0
    vertices = np.empty((len(vertex_half_edges) + n_edges - len(ends), 2), np.float64)
    edges = np.empty((n_edges, 2), np.int32)
    edge_regions = np.empty((n_edges, 2), np.int32)
    edge_offsets = np.empty(len(ends) + 1, np.int64)

    n_vertices = len(vertex_half_edges)
    edge = edge_offsets[0] = 0
    for b in range(len(ends)):
        first, last = offsets[b], offsets[b + 1] - 1
        tail = ends[b, 0]
        vertices[tail, 0], vertices[tail, 1] = points[first, 0], points[first, 1]
        for point in range(first + 1, last + 1):
            if not depths[point]:
                continue
            head = ends[b, 1] if point == last else n_vertices
            n_vertices += point != last
            vertices[head, 0], vertices[head, 1] = points[point, 0], points[point, 1]
            edges[edge, 0], edges[edge, 1] = tail, head
            edge_regions[edge, 0], edge_regions[edge, 1] = sides[b, 0], sides[b, 1]
            edge += 1
            tail = head
        edge_offsets[b + 1] = edge
    return vertices, edges, edge_regions, edge_offsets
