"""Graphs and their pyramids in flat arrays, and gathering a `PaddedBatch` from those on a device.

The host only does arithmetic on the graphs' sizes. A row range is the nodes or the edges of one
pyramid level: range ``2 * level`` has its nodes, and range ``2 * level + 1`` its edges.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vgcn.nn.batch import GraphBatch
from vgcn.nn.kernels.memory import copy_to_device
from vgcn.nn.models.network import PaddableNetwork
from vgcn.nn.neighbours import NeighbourLists
from vgcn.nn.padded import MIN_PADDING_ROWS, PaddedLevel, RowSelection, fill_padding_indices

ROW_ALIGNMENT = 64
INITIAL_HEADROOM = 1 / 32  # The spare fraction of the first shape. It doubles with each new one.
MAX_HEADROOM = 1.0
# For an array of indices: the row range that it indexes, minus its own.
INDEXED_RANGE_DISTANCES = {"first_edges": 1, "parents": 2}


class PackedGraphs[Array: (np.ndarray, Tensor)](NamedTuple):
    """Graphs with their pyramids. Indices are global to the pack, within each row range."""

    offsets: np.ndarray  # int64, (row ranges, graphs + 1)
    arrays: dict[str, Array]  # By name and level, such as "pos.0".


class PaddedShape(NamedTuple):
    graph_count: int
    row_counts: tuple[int, ...]  # One for each row range.


def get_row_range(key: str) -> int:
    """Return the row range of the array ``key`` of `PackedGraphs`."""
    name, level = key.split(".")
    return 2 * int(level) + (name in ("deltas", "boundary_lengths"))


def pack_graphs(batch: GraphBatch, network: PaddableNetwork) -> PackedGraphs[np.ndarray]:
    """Build the pyramid that ``network`` needs for a ``batch`` that `collate` made on the host."""
    level, offsets = network.build_level(batch), []
    arrays = {"x.0": batch.x.numpy()}
    if network.needs_boundary_lengths:
        arrays["boundary_lengths.0"] = batch.read_boundary_lengths()
    for index in range(network.pooling_count + 1):
        topology = level.topology
        offsets += [topology.node_offsets, topology.csr_by_target[1][topology.node_offsets]]
        for name, array in {"pos": level.pos, **topology.neighbour_lists._asdict()}.items():
            arrays[f"{name}.{index}"] = array
        if index < network.pooling_count:
            level, members = level.pooled
            arrays[f"parents.{index}"] = members.targets
    return PackedGraphs(np.stack(offsets), arrays)


def upload_packs(
    packs: Iterable[PackedGraphs[np.ndarray]], device: torch.device
) -> PackedGraphs[Tensor]:
    """Concatenate ``packs`` on ``device``. Their total edge count must be below 2**31."""
    counts: list[np.ndarray] = []
    parts: dict[str, list[Tensor]] = {}
    first_rows: Counter[int] = Counter()
    for offsets, arrays in packs:
        for key, array in arrays.items():
            tensor = copy_to_device(array, device)
            if distance := INDEXED_RANGE_DISTANCES.get(key.partition(".")[0]):
                tensor = tensor + first_rows[get_row_range(key) + distance]
            parts.setdefault(key, []).append(tensor)
        first_rows.update(dict(enumerate(offsets[:, -1].tolist())))
        counts.append(np.diff(offsets))
    offsets = np.pad(np.hstack(counts).cumsum(axis=1), ((0, 0), (1, 0)))
    return PackedGraphs(offsets, {key: torch.cat(parts.pop(key)) for key in list(parts)})


@dataclass
class ShapeBuckets:
    """The padded shapes of one run. Each is larger than the last, so their number stays small."""

    shapes: list[PaddedShape] = field(default_factory=list)
    _lock: Lock = field(default_factory=Lock)

    def select_shape(self, graph_count: int, row_counts: np.ndarray) -> PaddedShape:
        """Return the first shape with room for these counts and for padding, or add one."""
        required = np.append(graph_count + 1, row_counts + MIN_PADDING_ROWS)
        with self._lock:
            previous = np.zeros_like(required)
            for shape in self.shapes:
                previous = np.array([shape.graph_count, *shape.row_counts])
                if (required <= previous).all():
                    return shape
            factor = 1 + min(INITIAL_HEADROOM * 2 ** len(self.shapes), MAX_HEADROOM)
            sizes = np.ceil(factor * required[1:] / ROW_ALIGNMENT).astype(int) * ROW_ALIGNMENT
            self.shapes.append(
                PaddedShape(
                    max(math.ceil(factor * required[0]), int(previous[0])),
                    tuple(np.maximum(sizes, previous[1:]).tolist()),
                )
            )
            return self.shapes[-1]


def build_gather_table(
    offsets: np.ndarray, indices: np.ndarray, buckets: ShapeBuckets
) -> tuple[np.ndarray, PaddedShape]:
    """Return the table with which `gather_padded` selects the graphs at ``indices``, and its shape.

    The table is (2, levels, graphs). It holds each graph's node count, and the difference between
    its rows in the pack and in the batch.
    """
    stops = offsets[:, indices + 1]
    counts = stops - offsets[:, indices]
    shape = buckets.select_shape(len(indices), counts.sum(axis=1))
    table = np.zeros((2, len(offsets) // 2, shape.graph_count), np.int64)
    table[0, :, : len(indices)] = counts[::2]
    table[1, :, : len(indices)] = stops[::2] - counts[::2].cumsum(axis=1)
    return table, shape


def gather_padded(
    arrays: Mapping[str, Tensor], table: Tensor, shape: PaddedShape
) -> tuple[Tensor, list[PaddedLevel]]:
    """Return the node features and the levels, finest first, of the graphs in ``table``."""
    counts, shifts = table.unbind()
    selections = [
        RowSelection.from_ranges(counts[index].cumsum(0), shifts[index], node_count)
        for index, node_count in enumerate(shape.row_counts[::2])
    ]

    def gather_rows(name: str, index: int) -> Tensor:
        return arrays[f"{name}.{index}"].index_select(0, selections[index].pack_rows)

    levels = [
        PaddedLevel(
            pos=gather_rows("pos", index),
            graph_indices=nodes.range_indices,
            node_mask=nodes.mask,
            node_counts=counts[index],
            neighbours=NeighbourLists(
                gather_rows("first_edges", index),
                gather_rows("degrees", index) * nodes.mask,
                arrays[f"deltas.{index}"],
            ),
            edge_count=shape.row_counts[2 * index + 1],
            pack_boundary_lengths=arrays.get(f"boundary_lengths.{index}"),
        )
        for index, nodes in enumerate(selections)
    ]
    for index, level in enumerate(levels[:-1]):
        level.coarser = coarser = levels[index + 1]
        parent_shifts = shifts[index + 1].index_select(0, level.graph_indices)
        parents = gather_rows("parents", index) - parent_shifts
        level.parents = fill_padding_indices(parents, level.node_mask, coarser.node_count)
    return gather_rows("x", 0), levels
