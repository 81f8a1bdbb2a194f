"""Topology-preserving Douglas-Peucker simplification of all boundaries of a label map.

A *chord* joins two consecutive retained points and replaces the *chain* of dropped points between
them. The standard algorithm splits a chord at the farthest point of its chain until no point is
farther than ``alpha``. This module continues to split, in the same way, until

1. no two chords have the same endpoints, and
2. no chord is *blocked*: no other retained point lies on it, or between it and its chain.

These conditions preserve the topology. Chains do not cross, so if two chords crossed, an endpoint
of one would lie between the other and its chain. So would a point of any boundary that had ended
up on the other side of a chord.

"Between" is defined by the even-odd rule, evaluated exactly on bitmaps of the pixel corners.
"""

import math

import numpy as np
from numpy.typing import NDArray

from vgcn._jit import inline, kernel
from vgcn.geometry.boundaries import OUTSIDE, Boundaries

# A comb or a spiral makes Douglas-Peucker split off one point at a time, which takes quadratic
# time. Beyond this recursion depth, a chain is split at its middle index instead.
_MAX_DEPTH = 64

# A restored point can block another chord. After this many rounds, dropped points also count as
# obstacles, so one final round resolves every chord.
_MAX_ROUNDS = 16


def simplify_boundaries(
    boundaries: Boundaries, shape: tuple[int, int], alpha: float
) -> NDArray[np.uint8]:
    """Return each point's recursion depth, starting at 1, or 0 if the point is dropped.

    ``boundaries`` is the result of ``trace_boundaries`` for a label map of this ``shape``.
    Boundaries with the outside retain all their points.
    """
    return _simplify_boundaries(*boundaries, *shape, alpha * alpha, _MAX_ROUNDS)


@kernel
def _simplify_boundaries(
    points: NDArray,
    offsets: NDArray,
    ends: NDArray,
    sides: NDArray,
    vertex_half_edges: NDArray,
    height: int,
    width: int,
    squared_tolerance: float,
    max_rounds: int,
) -> NDArray[np.uint8]:
    depth = np.zeros(len(points), np.uint8)
    _retain_ends_and_outline(offsets, sides, depth)
    _run_douglas_peucker(points, depth, squared_tolerance)
    _split_duplicate_chords(points, offsets, ends, vertex_half_edges, depth)
    bitmaps = np.zeros((2, height + 1, width // 64 + 1), np.int64)
    for round_index in range(max_rounds + 1):
        if not _split_blocked_chords(
            points, depth, squared_tolerance, bitmaps[0], bitmaps[1], round_index == max_rounds
        ):
            break
    return depth


@inline
def _retain_ends_and_outline(offsets: NDArray, sides: NDArray, depth: NDArray) -> None:
    for b in range(len(sides)):
        depth[offsets[b]] = depth[offsets[b + 1] - 1] = 1
        if sides[b, 0] == OUTSIDE or sides[b, 1] == OUTSIDE:
            for point in range(offsets[b], offsets[b + 1]):
                depth[point] = 1


@inline
def _find_next_retained(depth: NDArray, point: int) -> int:
    point += 1
    while not depth[point]:
        point += 1
    return point


@inline
def _find_farthest_point(points: NDArray, first: int, last: int) -> tuple[int, float]:
    """Return the index of the chain point farthest from its chord, and the squared distance.

    The distance is negative if the chain is empty, and infinite if the chord has zero length.
    """
    x0, y0 = float(points[first, 0]), float(points[first, 1])
    dx, dy = points[last, 0] - x0, points[last, 1] - y0
    squared_length = dx * dx + dy * dy
    farthest, max_scaled_distance = first, -1.0
    for point in range(first + 1, last):
        x, y = points[point, 0] - x0, points[point, 1] - y0
        dot, cross = x * dx + y * dy, x * dy - y * dx
        overshoot = max(0.0, max(-dot, dot - squared_length))
        scaled_distance = cross * cross + overshoot * overshoot if squared_length else x * x + y * y
        if scaled_distance > max_scaled_distance:
            farthest, max_scaled_distance = point, scaled_distance
    return farthest, max_scaled_distance / squared_length


@inline
def _split_chord(depth: NDArray, first: int, last: int, farthest: int) -> int:
    """Retain one point between ``first`` and ``last``, and return its index."""
    parent_depth = max(depth[first], depth[last])
    point = farthest if parent_depth < _MAX_DEPTH else (first + last) >> 1
    depth[point] = parent_depth + 1
    return point


@inline
def _run_douglas_peucker(points: NDArray, depth: NDArray, squared_tolerance: float) -> None:
    # Every chord before `first` is final. The step from one boundary to the next has no chain.
    first = 0
    while first < len(points) - 1:
        last = _find_next_retained(depth, first)
        if last > first + 1:
            farthest, squared_distance = _find_farthest_point(points, first, last)
            if squared_distance > squared_tolerance or squared_distance == math.inf:
                _split_chord(depth, first, last, farthest)
                continue
        first = last


@inline
def _split_worse_chord(
    points: NDArray, depth: NDArray, a: tuple[int, int], b: tuple[int, int]
) -> None:
    """Split whichever of chords ``a`` and ``b`` deviates more from its chain."""
    farthest_a, distance_a = _find_farthest_point(points, a[0], a[1])
    farthest_b, distance_b = _find_farthest_point(points, b[0], b[1])
    if distance_a >= distance_b:
        _split_chord(depth, a[0], a[1], farthest_a)
    else:
        _split_chord(depth, b[0], b[1], farthest_b)


@inline
def _split_duplicate_chords(
    points: NDArray, offsets: NDArray, ends: NDArray, vertex_half_edges: NDArray, depth: NDArray
) -> None:
    """Split one chord of each ring that has collapsed to two chords with the same endpoints."""
    for b in range(len(ends)):
        first, last = offsets[b], offsets[b + 1] - 1
        if ends[b, 0] == ends[b, 1]:
            middle = _find_next_retained(depth, first)
            if _find_next_retained(depth, middle) == last:
                _split_worse_chord(points, depth, (first, middle), (middle, last))
            continue
        for direction in range(4):
            half_edge = vertex_half_edges[ends[b, 0], direction]
            other = half_edge >> 1
            if other > b and ends[other, (half_edge & 1) ^ 1] == ends[b, 1]:
                other_chord = offsets[other], offsets[other + 1] - 1
                if (
                    _find_next_retained(depth, first) == last
                    and _find_next_retained(depth, other_chord[0]) == other_chord[1]
                ):
                    _split_worse_chord(points, depth, (first, last), other_chord)


@inline
def _get_bit_mask(x: int) -> int:
    return 1 << (x & 63)


@inline
def _toggle_bit(bitmap: NDArray, x: int, y: int) -> None:
    bitmap[y, x >> 6] ^= _get_bit_mask(x)


@inline
def _has_obstacle_on_chord(points: NDArray, first: int, last: int, obstacles: NDArray) -> bool:
    """Return whether an obstacle lies on the chord, excluding its endpoints."""
    x, y = points[first, 0], points[first, 1]
    dx, dy = points[last, 0] - x, points[last, 1] - y
    n_steps = math.gcd(dx, dy)
    touched = False
    for _ in range(n_steps - 1):
        x, y = x + dx // n_steps, y + dy // n_steps
        touched |= obstacles[y, x >> 6] & _get_bit_mask(x) != 0
    return touched


@inline
def _has_enclosed_obstacle(
    points: NDArray, first: int, last: int, obstacles: NDArray, crossings: NDArray, spans: NDArray
) -> bool:
    """Return whether an obstacle lies inside the loop formed by a chain and its chord.

    The loop is filled by scan lines. ``crossings`` is scratch space that is all zero before and
    after; ``spans`` is scratch space for the first and last word that it uses in each row.
    """
    top = bottom = points[first, 1]
    for point in range(first + 1, last + 1):
        top, bottom = min(top, points[point, 1]), max(bottom, points[point, 1])
    for y in range(top, bottom):
        spans[y, 0], spans[y, 1] = crossings.shape[1], -1

    # In each row that a loop edge crosses, toggle the first corner that is not to its left.
    x0, y0 = points[last, 0], points[last, 1]
    for point in range(first, last + 1):
        x1, y1 = points[point, 0], points[point, 1]
        for y in range(min(y0, y1), max(y0, y1)):
            x = x0 if x0 == x1 else x0 - (x0 - x1) * (y - y0) // (y1 - y0)
            _toggle_bit(crossings, x, y)
            spans[y, 0], spans[y, 1] = min(spans[y, 0], x >> 6), max(spans[y, 1], x >> 6)
        x0, y0 = x1, y1

    # A corner is inside if the toggles up to it are odd in number: a running XOR along the row.
    enclosed = 0
    for y in range(top, bottom):
        inside = 0
        for word in range(spans[y, 0], spans[y, 1] + 1):
            parity = crossings[y, word]
            crossings[y, word] = 0
            for step in range(6):
                parity ^= parity << (1 << step)
            inside = parity ^ (inside >> 63)
            enclosed |= inside & obstacles[y, word]
    return enclosed != 0


@inline
def _split_blocked_chords(
    points: NDArray,
    depth: NDArray,
    squared_tolerance: float,
    obstacles: NDArray,
    crossings: NDArray,
    dropped_points_block: bool,
) -> bool:
    """Split every chord that is blocked or exceeds the tolerance. Return whether any was split."""
    for point in range(len(points)):
        x, y = points[point, 0], points[point, 1]
        obstacles[y, x >> 6] |= _get_bit_mask(x) * ((depth[point] > 0) | dropped_points_block)
    spans = np.empty((len(obstacles), 2), np.int32)
    changed = False
    first = 0
    while first < len(points) - 1:
        last = _find_next_retained(depth, first)
        if last > first + 1:
            # A chord is not blocked by its own points, so clear their bits during the test.
            chord_points = range(first, last + 1, 1 if dropped_points_block else last - first)
            for point in chord_points:
                _toggle_bit(obstacles, points[point, 0], points[point, 1])
            blocked = _has_obstacle_on_chord(
                points, first, last, obstacles
            ) | _has_enclosed_obstacle(points, first, last, obstacles, crossings, spans)
            for point in chord_points:
                _toggle_bit(obstacles, points[point, 0], points[point, 1])
            farthest, squared_distance = _find_farthest_point(points, first, last)
            if blocked or squared_distance > squared_tolerance:
                point = _split_chord(depth, first, last, farthest)
                obstacles[points[point, 1], points[point, 0] >> 6] |= _get_bit_mask(
                    points[point, 0]
                )
                changed = True
                continue
        first = last
    return changed
