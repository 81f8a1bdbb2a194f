"""Nearest-neighbour search on a uniform grid, which suits the evenly spread generators.

For one small image, building SciPy's k-d tree takes ten times as long as the rest of the graph.
"""

import numpy as np
from numpy import uintp as at

from vgcn._jit import inline, kernel

POINTS_PER_CELL = 3


def find_nearest_neighbours(points: np.ndarray, k: int) -> np.ndarray:
    """Return the N x K x k indices of each point's nearest neighbours within its set.

    ``points`` is N x K x 2, and ``k`` must be less than K. Ties go to the lower index.
    """
    origins = points.min(axis=1)
    neighbours = np.empty((*points.shape[:2], k), np.int64)
    _search_grid(points, origins, points.max(axis=1) - origins, neighbours)
    return neighbours


@inline
def _insert_neighbour(
    distances: np.ndarray, neighbours: np.ndarray, distance: float, point: int
) -> None:
    """Insert ``point`` into ``neighbours``, which is sorted by distance, then by index."""
    slot = len(neighbours)
    while slot and (distance, point) < (distances[at(slot - 1)], neighbours[at(slot - 1)]):
        if slot < len(neighbours):
            distances[at(slot)], neighbours[at(slot)] = (
                distances[at(slot - 1)],
                neighbours[at(slot - 1)],
            )
        slot -= 1
    if slot < len(neighbours):
        distances[at(slot)], neighbours[at(slot)] = distance, point


@inline
def _sort_into_cells(
    points: np.ndarray, origin: np.ndarray, cell_size: float, rows: int, columns: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each point's cell, each cell's offset, and the point indices sorted by cell."""
    cells, members = np.empty(len(points), np.int64), np.empty(len(points), np.int64)
    starts = np.zeros(rows * columns + 2, np.int64)
    for i in range(len(points)):
        grid_x, grid_y = (
            (points[i, 0] - origin[0]) / cell_size,
            (points[i, 1] - origin[1]) / cell_size,
        )
        cells[i] = int(grid_y) * columns + int(grid_x)
        starts[cells[i] + 2] += 1
    for cell in range(2, len(starts)):
        starts[cell] += starts[cell - 1]
    for i in range(len(points)):
        members[starts[cells[i] + 1]] = i
        starts[cells[i] + 1] += 1
    return cells, starts, members


@kernel
def _search_grid(
    point_sets: np.ndarray, origins: np.ndarray, extents: np.ndarray, neighbours: np.ndarray
) -> None:
    cell_fraction, distances = POINTS_PER_CELL / point_sets.shape[1], np.empty(neighbours.shape[2])
    for set_index in range(len(point_sets)):
        points, width, height = point_sets[set_index], extents[set_index, 0], extents[set_index, 1]
        cell_size = max(
            np.sqrt(width * height * cell_fraction), max(width, height) * cell_fraction, 1e-100
        )
        rows, columns = int(height / cell_size) + 1, int(width / cell_size) + 1
        cells, starts, members = _sort_into_cells(
            points, origins[set_index], cell_size, rows, columns
        )
        for i in range(len(points)):
            row, column, point_neighbours, ring = (
                cells[i] // columns,
                cells[i] % columns,
                neighbours[set_index, i],
                0,
            )
            distances.fill(np.inf)
            point_neighbours.fill(len(points))
            # Points in ring r are at least (r - 1) * cell_size away; 0.001 allows for rounding.
            while ring < max(rows, columns) and (ring - 1.001) * cell_size <= np.sqrt(
                distances[-1]
            ):
                for y in range(max(row - ring, 0), min(row + ring + 1, rows)):
                    step = 1 if abs(y - row) == ring else 2 * ring
                    for x in range(column - ring, column + ring + 1, step):
                        if not 0 <= x < columns:
                            continue
                        for m in range(starts[y * columns + x], starts[y * columns + x + 1]):
                            j = members[at(m)]
                            dx, dy = (
                                points[at(j), 0] - points[i, 0],
                                points[at(j), 1] - points[i, 1],
                            )
                            if j != i and dx * dx + dy * dy <= distances[-1]:
                                _insert_neighbour(distances, point_neighbours, dx * dx + dy * dy, j)
                            if distances[-1] == 0:  # Later members can only lose a tie.
                                break
                ring += 1
