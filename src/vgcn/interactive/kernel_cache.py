"""The kernel between a tile's regions and the landmarks, kept from one stroke to the next.

A stroke changes all coefficients, but only a few landmarks. Only their columns are computed.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy import uintp
from torch import Tensor

from vgcn._jit import StaticInt, as_static_int, kernel
from vgcn._simd import broadcast_scalar, load_row, store_row
from vgcn.interactive.tiles import Tile
from vgcn.nn.kernels import laplace
from vgcn.nn.kernels.laplace import evaluate_laplace_kernel

MAX_CACHE_BYTES = 128 * 2**20
BLOCK_SIZE = 48  # Consecutive regions that are computed together, in vector registers.
KERNEL_SCALE = 65535  # The kernel is stored in uint16, as a multiple of one over this.


class KernelExpansion(NamedTuple):
    """Logits as a weighted sum of kernels at L landmarks, in S subspaces of D columns in all."""

    projection: Tensor  # From descriptors to the D columns.
    landmark_ids: np.ndarray  # L nonzero uint64. Equal IDs mean equal landmarks.
    landmarks: np.ndarray  # L x D.
    subspace_offsets: np.ndarray  # S + 1 column indices.
    subspace_weights: np.ndarray
    coefficients: np.ndarray  # L x classes.

    def has_same_kernel(self, other: KernelExpansion) -> bool:
        return self.projection is other.projection and np.array_equal(
            self.subspace_weights, other.subspace_weights
        )


class _TileColumns:
    """One tile's projected regions, and a slot for the kernel column of each landmark.

    The arrays are allocated whole, but only the blocks that have been in view are resident.
    """

    def __init__(self, node_count: int, slot_count: int, expansion: KernelExpansion) -> None:
        block_count = -(-node_count // BLOCK_SIZE)
        point_width = expansion.landmarks.shape[1]
        self.last_expansion = expansion
        self.points = np.empty((block_count, point_width, BLOCK_SIZE), np.float32)
        self.values = np.empty((block_count, slot_count * BLOCK_SIZE), np.uint16)
        self.has_points = np.zeros(block_count, bool)
        self.stored_ids = np.zeros((block_count, slot_count), np.uint64)
        self._slot_ids = np.zeros(slot_count, np.uint64)

    def count_bytes(self, block_count: int) -> int:
        return block_count * (self.points[0].nbytes + self.values[0].nbytes)

    def assign_slots(self, landmark_ids: np.ndarray) -> np.ndarray:
        """Return each landmark's slot. A new landmark takes the first that is no longer needed."""
        slots = {key: slot for slot, key in enumerate(self._slot_ids.tolist())}
        required = dict.fromkeys(keys := landmark_ids.tolist())
        free_slots = (i for i, key in enumerate(self._slot_ids.tolist()) if key not in required)
        slots.update(zip([key for key in required if key not in slots], free_slots, strict=False))
        indices = np.array([slots[key] for key in keys])
        self._slot_ids[indices] = landmark_ids
        return indices


class KernelCache:
    """Holds up to ``slot_count`` columns for each recently scored tile. It is not thread-safe."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._columns: WeakKeyDictionary[Tile, _TileColumns] = WeakKeyDictionary()

    def compute_logits(
        self,
        tile: Tile,
        rows: np.ndarray,
        expansion: KernelExpansion,
        project_rows: Callable[[np.ndarray], Tensor],
    ) -> np.ndarray | None:
        """Return the logits of the nodes ``rows`` of ``tile``, or None if the cache is full."""
        node_count, columns = len(tile.nodes.pos), self._columns.pop(tile, None)
        if not columns or not expansion.has_same_kernel(columns.last_expansion):
            columns = _TileColumns(node_count, self._slot_count, expansion)
        columns.last_expansion = expansion
        blocks = np.flatnonzero(np.bincount(rows // BLOCK_SIZE))
        new_blocks = blocks[~columns.has_points[blocks]]
        self._columns[tile] = columns
        if len(new_blocks):
            if not self._reserve_bytes(columns.count_bytes(len(new_blocks)), expansion):
                return None
            nodes = (new_blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()
            points = project_rows(np.minimum(nodes, node_count - 1)).numpy()
            columns.points[new_blocks] = points.reshape(len(new_blocks), BLOCK_SIZE, -1).mT
            columns.has_points[new_blocks] = True
        slots = columns.assign_slots(expansion.landmark_ids)
        class_count = expansion.coefficients.shape[1]
        coefficients = np.zeros((class_count, slots.max() + 1), np.float32)
        np.add.at(coefficients.T, slots, expansion.coefficients / KERNEL_SCALE)
        logits = np.empty((len(columns.points), BLOCK_SIZE, class_count), np.float32)
        lanes = as_static_int(BLOCK_SIZE)
        _update_columns(
            blocks,
            columns.points,
            expansion.landmarks,
            expansion.subspace_offsets,
            expansion.subspace_weights * np.float32(KERNEL_SCALE),
            expansion.landmark_ids,
            slots,
            lanes,
            columns.stored_ids,
            columns.values,
        )
        _sum_columns(blocks, columns.values, coefficients, lanes, logits)
        return logits.reshape(-1, class_count).take(rows, axis=0)

    def _reserve_bytes(self, byte_count: int, expansion: KernelExpansion) -> bool:
        """Evict the oldest tiles until ``byte_count`` fits, and return whether it does.

        Tiles that ``expansion`` has used stay, so that a view of too many tiles does not thrash.
        """
        sizes = {tile: c.count_bytes(c.has_points.sum()) for tile, c in self._columns.items()}
        excess = sum(sizes.values()) + byte_count - MAX_CACHE_BYTES
        for tile, size in sizes.items():
            if excess > 0 and self._columns[tile].last_expansion is not expansion:
                del self._columns[tile]
                excess -= size
        return excess <= 0


def hash_rows(matrix: np.ndarray) -> np.ndarray:
    """Return a nonzero uint64 for each row of a float32 ``matrix``."""
    factors = np.random.default_rng(0).integers(2**64, size=matrix.shape[1], dtype=np.uint64)
    return matrix.view(np.uint32) @ factors | np.uint64(1)


def _update_columns(
    blocks: np.ndarray,
    points: np.ndarray,
    landmarks: np.ndarray,
    subspace_offsets: np.ndarray,
    subspace_weights: np.ndarray,
    landmark_ids: np.ndarray,
    slots: np.ndarray,
    lanes: StaticInt,
    stored_ids: np.ndarray,
    values: np.ndarray,
) -> None:
    """In each of ``blocks``, fill the slots whose ``stored_ids`` are not those of the landmarks."""
    subspace_count = len(subspace_weights)
    scratch = np.empty((subspace_count, len(lanes)), np.float32)
    flat_scratch = scratch.reshape(-1)
    for block in blocks:
        block_points = points[block]
        for landmark, slot in enumerate(slots):
            if stored_ids[block, slot] == landmark_ids[landmark]:
                continue
            stored_ids[block, slot] = landmark_ids[landmark]
            for subspace in range(subspace_count):
                total = broadcast_scalar(lanes, 0)
                for column in range(subspace_offsets[subspace], subspace_offsets[subspace + 1]):
                    delta = load_row(block_points, column, lanes) - landmarks[landmark, column]
                    total += delta * delta
                store_row(scratch, subspace, total)
            for i in range(len(flat_scratch)):
                flat_scratch[i] = evaluate_laplace_kernel(flat_scratch[i])
            total = broadcast_scalar(lanes, 0.5)  # The conversion to integers truncates.
            for subspace in range(subspace_count):
                total += subspace_weights[subspace] * load_row(scratch, subspace, lanes)
            store_row(scratch, 0, total)
            for i in range(len(lanes)):
                values[block, uintp(slot * len(lanes) + i)] = np.int32(flat_scratch[i])


_update_columns = kernel(_update_columns, Path(laplace.__file__))


@kernel
def _sum_columns(
    blocks: np.ndarray,
    values: np.ndarray,
    coefficients: np.ndarray,
    lanes: StaticInt,
    logits: np.ndarray,
) -> None:
    """Write the logits of ``blocks``. ``coefficients`` is classes x slots, and 0 in free slots."""
    class_count, slot_count = coefficients.shape
    decoded = np.empty((slot_count, len(lanes)), np.float32)
    flat_decoded, sums = decoded.reshape(-1), np.empty((1, len(lanes)), np.float32)
    for block in blocks:
        source = values[block]
        for i in range(len(flat_decoded)):
            flat_decoded[i] = source[i]
        for class_index in range(class_count):
            total = broadcast_scalar(lanes, 0)
            for slot in range(slot_count):
                total += coefficients[class_index, slot] * load_row(decoded, slot, lanes)
            store_row(sums, 0, total)
            for i in range(len(lanes)):
                logits[block, i, class_index] = sums[0, i]
