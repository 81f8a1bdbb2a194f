"""The exact boundaries of a label map, split at the Voronoi vertices.

A *crack* (crack edge) is a pixel side between two different labels. Pixels outside the image have
label -1, like masked pixels. A *vertex* is a pixel corner where three or four cracks meet, or a
corner of the image. A *boundary* is a path of cracks from one vertex to the next. A *turn* is a
pixel corner where a boundary changes direction, and a *bend* is a turn or a vertex.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vgcn._jit import inline, kernel

OUTSIDE = -1

# Directions, clockwise with y pointing down. A corner's crack mask has one bit per direction.
_EAST, _SOUTH, _WEST, _NORTH = range(4)
_TOP_LEFT = 1 << _EAST | 1 << _SOUTH


class Boundaries(NamedTuple):
    """B boundaries between V vertices, as a half-edge structure.

    Boundary ``b`` has two half-edges: ``2 * b`` runs forwards and ``2 * b + 1`` backwards.
    Half-edge ``h`` starts at vertex ``ends.flat[h]`` and has region ``sides.flat[h]`` on its right,
    with y pointing down. An isolated closed boundary gets a vertex at its top-left corner.
    """

    points: NDArray[np.int32]
    """P x 2, as (x, y): each boundary's first vertex, its turns and its last vertex."""
    offsets: NDArray[np.int64]
    """B + 1: boundary ``b`` is ``points[offsets[b] : offsets[b + 1]]``."""
    ends: NDArray[np.int32]
    """B x 2: the first and the last vertex."""
    sides: NDArray[np.int32]
    """B x 2: the regions on the right and on the left."""
    vertex_half_edges: NDArray[np.int32]
    """V x 4: the half-edge that leaves each vertex to the east, south, west and north, or -1."""


def trace_boundaries(labels: NDArray[np.integer]) -> Boundaries:
    """Trace each boundary of the H x W ``labels`` once, with one scratch bit per pixel."""
    labels = np.asarray(labels)
    if labels.ndim != 2 or labels.size == 0 or labels.dtype.kind not in "iu":
        raise ValueError(
            f"labels must be a non-empty H x W array of integers, got {labels.dtype} "
            f"with shape {labels.shape}"
        )
    if labels.dtype != np.int32:
        _check_label_range(int(labels.min()), int(labels.max()))
    min_label, arrays = _trace_boundaries(np.ascontiguousarray(labels, dtype=np.int32))
    boundaries = Boundaries(*arrays)
    if not len(boundaries.sides):
        raise ValueError("labels has no region: every pixel is -1")
    _check_label_range(min_label, 0)
    return boundaries


def _check_label_range(min_label: int, max_label: int) -> None:
    if min_label < OUTSIDE or max_label >= 2**31:
        invalid_label = min_label if min_label < OUTSIDE else max_label
        raise ValueError(
            f"labels must be int32 region indices, or -1 for no region, got {invalid_label}"
        )


@inline
def _get_label(labels: NDArray[np.int32], x: int, y: int) -> int:
    # The unsigned comparison also rejects negative coordinates.
    row, column = np.uint64(y), np.uint64(x)
    inside = row < np.uint64(labels.shape[0]) and column < np.uint64(labels.shape[1])
    return labels[row, column] if inside else OUTSIDE


@inline
def _get_corner_labels(labels: NDArray[np.int32], x: int, y: int) -> tuple[int, int, int, int]:
    """Return the four labels at corner (x, y). Item ``d`` is on the right of direction ``d``."""
    return (
        _get_label(labels, x, y),
        _get_label(labels, x - 1, y),
        _get_label(labels, x - 1, y - 1),
        _get_label(labels, x, y - 1),
    )


@inline
def _get_crack_mask(corner_labels: tuple[int, int, int, int]) -> int:
    se, sw, nw, ne = corner_labels
    return (ne != se) << _EAST | (se != sw) << _SOUTH | (sw != nw) << _WEST | (nw != ne) << _NORTH


@inline
def _count_bits(cracks: int) -> int:
    return (cracks & 1) + (cracks >> 1 & 1) + (cracks >> 2 & 1) + (cracks >> 3)


@inline
def _is_bend(corner_labels: tuple[int, int, int, int]) -> bool:
    """Return whether a corner has both a horizontal and a vertical crack."""
    se, sw, nw, ne = corner_labels
    return ((ne != se) | (sw != nw)) & ((se != sw) | (nw != ne))


@inline
def _is_vertex(cracks: int, x: int, y: int, shape: tuple[int, ...]) -> bool:
    """Return whether the bend at (x, y) is a vertex rather than a turn."""
    return (_count_bits(cracks) > 2) | (((x == 0) | (x == shape[1])) & ((y == 0) | (y == shape[0])))


@inline
def _pad_row(labels: NDArray[np.int32], y: int, row: NDArray[np.int32]) -> None:
    row.fill(OUTSIDE)
    if 0 <= y < len(labels):
        for x in range(labels.shape[1]):
            row[x + 1] = labels[y, x]


@inline
def _mark_bends(above: NDArray, below: NDArray, bends: NDArray) -> None:
    """Flag the bends between two padded rows.

    This is the only per-pixel loop. It is branch-free so that the compiler vectorises it.
    """
    for x in range(len(below) - 1):
        bends[x] = _is_bend((below[x + 1], below[x], above[x], above[x + 1]))


@inline
def _scan_corners(labels: NDArray[np.int32]) -> tuple[NDArray, NDArray, NDArray, int, int]:
    """Find the start points of the boundaries and the sizes of the output arrays.

    Return the x of each vertex in raster order, the number of vertices above each row of
    corners, a bitmap of the top-left turns, the number of turns and the number of half-edges.
    """
    height, width = labels.shape
    vertex_x = []
    row_starts = np.empty(height + 2, np.int64)
    top_left_turns = np.zeros((height + 1, width // 8 + 1), np.uint8)
    above, below = np.empty(width + 2, np.int32), np.empty(width + 2, np.int32)
    _pad_row(labels, np.int64(-1), below)
    bends = np.zeros(8 * top_left_turns.shape[1], np.uint8)
    bend_words = bends.view(np.uint64)  # Bends are rare, so skip eight corners at a time.
    n_turns = n_half_edges = row_starts[0] = 0
    for y in range(height + 1):
        above, below = below, above
        _pad_row(labels, y, below)
        _mark_bends(above, below, bends)
        for byte, word in enumerate(bend_words):
            for x in range(8 * byte, 8 * byte + 8 if word else 0):
                if not bends[x]:
                    continue
                cracks = _get_crack_mask(_get_corner_labels(labels, x, y))
                if _is_vertex(cracks, x, y, labels.shape):
                    vertex_x.append(x)
                    n_half_edges += _count_bits(cracks)
                else:
                    top_left_turns[y, byte] |= (cracks == _TOP_LEFT) << (x & 7)
                    n_turns += 1
        row_starts[y + 1] = len(vertex_x)
    return np.array(vertex_x), row_starts, top_left_turns, n_turns, n_half_edges


@inline
def _find_vertex(vertex_x: NDArray, row_starts: NDArray, x: int, y: int) -> int:
    """Return the index of the vertex at (x, y), by binary search in row ``y``."""
    low, high = row_starts[y], row_starts[y + 1] - 1
    while low < high:
        middle = (low + high) >> 1
        if vertex_x[middle] < x:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _follow_boundary(
    labels: NDArray[np.int32],
    x: int,
    y: int,
    direction: int,
    top_left_turns: NDArray,
    points: NDArray,
    n_points: int,
) -> tuple[int, int]:
    """Follow the cracks from (x, y) to a vertex or back to the start.

    Append the boundary to ``points[:n_points]`` and clear its turns in ``top_left_turns``. Return
    the new point count and the direction that leads from the end back along the boundary.
    """
    start_x, start_y = points[n_points, 0], points[n_points, 1] = x, y
    n_points += 1
    while True:
        x += (direction == _EAST) - (direction == _WEST)
        y += (direction == _SOUTH) - (direction == _NORTH)
        corner_labels = _get_corner_labels(labels, x, y)
        if not _is_bend(corner_labels):
            continue
        cracks = _get_crack_mask(corner_labels)
        points[n_points, 0], points[n_points, 1] = x, y
        n_points += 1
        top_left_turns[y, x >> 3] &= ~(1 << (x & 7))
        reverse_direction = direction ^ 2
        if _is_vertex(cracks, x, y, labels.shape) or (x == start_x and y == start_y):
            return n_points, reverse_direction
        # A turn has two cracks: continue along the one that does not lead back.
        direction = _count_bits((cracks ^ 1 << reverse_direction) - 1)


@kernel
def _trace_boundaries(labels: NDArray[np.int32]) -> tuple[int, tuple]:
    """Return the minimum label (at most 0) and the fields of `Boundaries`."""
    vertex_x, row_starts, top_left_turns, n_turns, n_half_edges = _scan_corners(labels)
    max_loops = n_turns // 4
    max_boundaries = n_half_edges // 2 + max_loops
    points = np.empty((n_turns + n_half_edges + max_loops, 2), np.int32)
    offsets = np.empty(max_boundaries + 1, np.int64)
    ends = np.empty((max_boundaries, 2), np.int32)
    sides = np.empty((max_boundaries, 2), np.int32)
    vertex_half_edges = np.empty((len(vertex_x) + max_loops, 4), np.int32)
    n_vertices = len(vertex_x)
    vertex_half_edges[:n_vertices] = -1
    b = offsets[0] = 0

    for y in range(len(top_left_turns)):
        for vertex in range(row_starts[y], row_starts[y + 1]):
            x = vertex_x[vertex]
            corner_labels = _get_corner_labels(labels, x, y)
            for direction in range(4):
                right, left = corner_labels[direction], corner_labels[(direction - 1) & 3]
                if right == left or vertex_half_edges[vertex, direction] >= 0:
                    continue
                n_points, reverse_direction = _follow_boundary(
                    labels, x, y, direction, top_left_turns, points, offsets[b]
                )
                end = _find_vertex(
                    vertex_x, row_starts, points[n_points - 1, 0], points[n_points - 1, 1]
                )
                ends[b, 0], ends[b, 1] = vertex, end
                sides[b, 0], sides[b, 1] = right, left
                vertex_half_edges[vertex, direction], vertex_half_edges[end, reverse_direction] = (
                    2 * b,
                    2 * b + 1,
                )
                b += 1
                offsets[b] = n_points

    # An unvisited turn is on an isolated closed boundary, which always has a top-left turn.
    for y in range(len(top_left_turns)):
        for byte in range(top_left_turns.shape[1]):
            x = 8 * byte
            while top_left_turns[y, byte]:
                while not top_left_turns[y, byte] >> (x & 7) & 1:
                    x += 1
                n_points, _ = _follow_boundary(
                    labels, x, y, np.int64(_EAST), top_left_turns, points, offsets[b]
                )
                ends[b, 0] = ends[b, 1] = n_vertices
                sides[b, 0], sides[b, 1] = _get_label(labels, x, y), _get_label(labels, x, y - 1)
                vertex_half_edges[n_vertices, _EAST], vertex_half_edges[n_vertices, _SOUTH] = (
                    2 * b,
                    2 * b + 1,
                )
                vertex_half_edges[n_vertices, _WEST] = vertex_half_edges[n_vertices, _NORTH] = -1
                n_vertices += 1
                b += 1
                offsets[b] = n_points

    min_label = 0
    for i in range(b):  # Every label is on the side of some boundary.
        min_label = min(min_label, min(sides[i, 0], sides[i, 1]))
    return min_label, (
        points[: offsets[b]],
        offsets[: b + 1],
        ends[:b],
        sides[:b],
        vertex_half_edges[:n_vertices],
    )
