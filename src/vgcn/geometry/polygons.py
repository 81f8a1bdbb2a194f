"""Conversion of a diagram's boundaries to one Shapely geometry per region."""

from typing import TYPE_CHECKING

import numpy as np
from numpy import uintp as at
from numpy.typing import NDArray

from vgcn._jit import inline, kernel
from vgcn.geometry.boundaries import OUTSIDE

if TYPE_CHECKING:
    from shapely import MultiPolygon, Polygon


def build_polygons(
    vertices: NDArray[np.float64],
    edges: NDArray[np.int32],
    edge_offsets: NDArray[np.int64],
    sides: NDArray[np.int32],
    vertex_half_edges: NDArray[np.int32],
) -> list[Polygon | MultiPolygon]:
    """Return the polygons of a diagram, indexed by region.

    Boundary ``b`` is the path ``edges[edge_offsets[b] : edge_offsets[b + 1]]``. ``sides`` and
    ``vertex_half_edges`` are the fields of ``Boundaries``.
    """
    import shapely

    ring_vertices, offsets, regions, is_shell = _trace_rings(
        vertices, edges, edge_offsets, sides, vertex_half_edges
    )
    n_shells = np.count_nonzero(is_shell)
    n_parts = np.bincount(np.minimum(regions[is_shell], n_shells))
    if not n_parts.all():
        raise ValueError(
            "labels must number the regions from 0 with no gap, but there are "
            f"{len(np.unique(regions))} regions and the highest label is {regions.max()}"
        )

    def assemble_polygons(ring_indices: NDArray, parts: NDArray) -> NDArray:
        """Build polygons in which ring ``ring_indices[i]`` belongs to polygon ``parts[i]``."""
        points, *starts = _pack_rings(
            vertices, ring_vertices, offsets, is_shell, ring_indices, parts
        )
        return shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, starts)

    all_rings = np.arange(len(regions))
    if len(n_parts) == n_shells:
        return assemble_polygons(all_rings, regions).tolist()

    shells, first_part = np.flatnonzero(is_shell), np.cumsum(n_parts) - n_parts
    shells = shells[np.argsort(regions[shells], kind="stable")]
    ring_parts = first_part[regions]
    ring_parts[shells] = np.arange(n_shells)
    if len(holes := np.flatnonzero(~is_shell & (n_parts[regions] > 1))):
        # Rings touch only at corners, so the midpoint of an edge is strictly inside or outside.
        a, b = (vertices[ring_vertices[offsets[holes] + step]] for step in (0, 1))
        filled_shells = assemble_polygons(shells, np.arange(n_shells))
        ring_parts[holes] = _find_innermost_shells(
            filled_shells, regions[shells], shapely.points((a + b) / 2), regions[holes]
        )
    parts, is_multipart = assemble_polygons(all_rings, ring_parts), n_parts[regions[shells]] > 1
    geometries = parts[first_part]
    shapely.multipolygons(
        parts[is_multipart], indices=regions[shells][is_multipart], out=geometries
    )
    return geometries.tolist()


def _find_innermost_shells(
    shells: NDArray, shell_regions: NDArray, probes: NDArray, probe_regions: NDArray
) -> NDArray[np.intp]:
    """Return, for each probe point, the index of the smallest enclosing shell of its region."""
    import shapely

    shell, probe = shapely.STRtree(probes).query(shells, predicate="contains")
    is_same_region = shell_regions[shell] == probe_regions[probe]
    shell, probe = shell[is_same_region], probe[is_same_region]
    order = np.lexsort((shapely.area(shells)[shell], probe))
    return shell[order][np.searchsorted(probe[order], np.arange(len(probes)))]


@kernel
def _pack_rings(
    vertices: NDArray,
    ring_vertices: NDArray,
    offsets: NDArray,
    is_shell: NDArray,
    ring_indices: NDArray,
    parts: NDArray,
) -> tuple[NDArray, NDArray, NDArray]:
    """Return closed rings in Shapely's ragged format: points, ring offsets and polygon offsets."""
    n_parts, part_offsets = 0, np.zeros(len(ring_indices) + 1, np.int64)
    for i in range(len(ring_indices)):
        part_offsets[parts[i] + 1] += 1
        n_parts += is_shell[ring_indices[i]]
    hole_counts, order = np.zeros(n_parts, np.int64), np.empty(len(ring_indices), np.int64)
    for part in range(n_parts):
        part_offsets[part + 1] += part_offsets[part]
    for i in range(len(ring_indices)):  # Each shell comes before its holes.
        is_hole = not is_shell[ring_indices[i]]
        hole_counts[parts[i]] += is_hole
        order[part_offsets[parts[i]] + hole_counts[parts[i]] * is_hole] = ring_indices[i]

    points, ring_offsets = (
        np.empty((len(ring_vertices) + len(order), 2)),
        np.zeros(len(order) + 1, np.int64),
    )
    for i, ring in enumerate(order):
        length = offsets[ring + 1] - offsets[ring]
        ring_offsets[i + 1] = ring_offsets[i] + length + 1
        for step in range(length + 1):
            vertex, point = (
                at(ring_vertices[at(offsets[ring] + step * (step < length))]),
                at(ring_offsets[i] + step),
            )
            points[point, 0], points[point, 1] = vertices[vertex, 0], vertices[vertex, 1]
    return points[: ring_offsets[-1]], ring_offsets, part_offsets[: n_parts + 1]


@inline
def _is_shell(vertices: NDArray, ring: NDArray) -> bool:
    """Return whether the signed area of ``ring`` is positive. That of a hole is negative."""
    x, y = vertices[ring[0], 0], vertices[ring[0], 1]
    area = 0.0
    for step in range(2, len(ring)):
        a, b = at(ring[step - 1]), at(ring[step])
        area += (vertices[a, 0] - x) * (vertices[b, 1] - y)
        area -= (vertices[a, 1] - y) * (vertices[b, 0] - x)
    return area > 0


@inline
def _get_next_half_edge(vertex_half_edges: NDArray, vertex: int, half_edge: int) -> int:
    """Return the successor of ``half_edge``: the sharpest right turn at its end, ``vertex``."""
    direction = 0
    while vertex_half_edges[vertex, direction] != half_edge ^ 1:
        direction += 1
    direction = (direction - 1) & 3
    while vertex_half_edges[vertex, direction] < 0:
        direction = (direction - 1) & 3
    return vertex_half_edges[vertex, direction]


@kernel
def _trace_rings(
    vertices: NDArray,
    edges: NDArray,
    edge_offsets: NDArray,
    sides: NDArray,
    vertex_half_edges: NDArray,
) -> tuple[NDArray, ...]:
    """Trace every region. Return the rings' vertex indices, offsets, regions and shell flags.

    Always turning right keeps the path on one 4-connected component. When the path revisits a
    vertex, the loop is emitted as a ring, so no ring touches itself.
    """
    ring_vertices = np.empty(2 * len(edges), np.int32)
    offsets = np.zeros(2 * len(sides) + 1, np.int64)
    regions = np.empty(2 * len(sides), np.int64)
    is_shell = np.empty(2 * len(sides), np.bool_)
    n_rings = 0
    visited = np.zeros(2 * len(sides), np.uint8)
    path = np.empty(len(vertices), np.int32)
    on_path = np.zeros(len(vertices), np.uint8)
    length = 0

    for start in range(2 * len(sides)):
        half_edge, region = start, sides[start >> 1, start & 1]
        while region != OUTSIDE and not visited[half_edge]:
            visited[half_edge] = 1
            low, high, backwards = (
                edge_offsets[half_edge >> 1],
                edge_offsets[(half_edge >> 1) + 1],
                half_edge & 1,
            )
            for step in range(high - low):
                edge = high - 1 - step if backwards else low + step
                path[length], vertex = edges[edge, backwards], edges[edge, backwards ^ 1]
                on_path[path[length]] = 1
                length += 1
            if on_path[vertex]:
                end = length
                while on_path[vertex]:
                    length -= 1
                    on_path[path[length]] = 0
                for step in range(end - length):
                    ring_vertices[offsets[n_rings] + step] = path[length + step]
                regions[n_rings], is_shell[n_rings] = region, _is_shell(vertices, path[length:end])
                offsets[n_rings + 1] = offsets[n_rings] + end - length
                n_rings += 1
            half_edge = _get_next_half_edge(vertex_half_edges, vertex, half_edge)
    return (
        ring_vertices[: offsets[n_rings]],
        offsets[: n_rings + 1],
        regions[:n_rings],
        is_shell[:n_rings],
    )
