"""Storage of many graphs in a few flat arrays, without a Python object per graph."""

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vgcn._arrays import concatenate_ranges
from vgcn.graphs.records import NO_RECORDS
from vgcn.storage import mapped

GRAPH_CHUNK_SIZE = 1024  # Graphs that are read before memory-mapped pages are released.
NO_LABELS = np.empty(0, np.int32)
NO_CLASS_FRACTIONS = np.empty((0, 0), np.float32)
NO_EMBEDDINGS = np.empty((0, 0), np.float16)
FRACTION_SUM_TOLERANCE = 1e-4  # Rounding error by which a node's class fractions may exceed 1.
# The key under which each field of `GraphArrays` is stored, in the order of the fields.
ARRAY_KEYS = (
    "x",
    "pos",
    "pairs",
    "pair_attr",
    "labels",
    "sizes",
    "records",
    "shares",
    "embeddings",
)


class GraphArrays(NamedTuple):
    """The arrays of several graphs, each concatenated along its first axis."""

    x: np.ndarray  # float32, nodes x features.
    pos: np.ndarray  # float32, (x, y) per node.
    pairs: np.ndarray  # int32, one row per undirected edge. Node indices are local to their graph.
    pair_attr: np.ndarray  # float32, pairs x 2.
    labels: np.ndarray  # int32, the flattened label maps. Empty without keep_labels.
    sizes: np.ndarray  # int64, per graph: node count, pair count, image height, image width.
    records: np.ndarray = NO_RECORDS  # One per graph. Empty if the source images are unknown.
    # float32, nodes x classes. Empty without annotations.
    class_fractions: np.ndarray = NO_CLASS_FRACTIONS
    embeddings: np.ndarray = NO_EMBEDDINGS  # float16, one row per graph. Empty without a backbone.

    @property
    def signature(self) -> tuple[int, ...]:
        """The column counts and the presence of records, which must match for concatenation."""
        widths = (array.shape[1] for array in (self.x, self.class_fractions, self.embeddings))
        return *widths, bool(len(self.records))

    def compute_offsets(self) -> np.ndarray:
        """Return the offsets of each graph's nodes, pairs and label map, as 3 x (graphs + 1)."""
        node_counts, pair_counts, heights, widths = self.sizes.T
        offsets = np.zeros((3, len(self.sizes) + 1), np.int64)
        pixel_counts = heights * widths if len(self.labels) else np.zeros_like(heights)
        np.cumsum([node_counts, pair_counts, pixel_counts], axis=1, out=offsets[:, 1:])
        return offsets

    def take_graphs(self, offsets: np.ndarray, indices: np.ndarray) -> GraphArrays:
        """Copy the graphs at ``indices`` in chunks, which bounds the memory for a mapped set."""

        def take_chunk(graph_rows: np.ndarray) -> GraphArrays:
            node_rows, pair_rows, pixel_rows = (
                compute_row_indices(starts, graph_rows) for starts in offsets
            )
            chunk = GraphArrays(
                x=self.x.take(node_rows, axis=0),
                pos=self.pos.take(node_rows, axis=0),
                pairs=self.pairs.take(pair_rows, axis=0),
                pair_attr=self.pair_attr.take(pair_rows, axis=0),
                labels=self.labels.take(pixel_rows, axis=0),
                sizes=self.sizes.take(graph_rows, axis=0),
                records=_take_optional_rows(self.records, graph_rows),
                class_fractions=_take_optional_rows(self.class_fractions, node_rows),
                embeddings=_take_optional_rows(self.embeddings, graph_rows),
            )
            mapped.release_pages(*self)
            return chunk

        chunks = np.split(indices, range(GRAPH_CHUNK_SIZE, len(indices), GRAPH_CHUNK_SIZE))
        arrays = concatenate_graph_arrays(map(take_chunk, chunks), len(indices))
        assert arrays is not None
        return arrays

    def check_structure(self) -> None:
        """Validate dtypes, shapes and node indices, because the kernels do not check bounds."""
        offsets = self.compute_offsets()
        node_count, pair_count, pixel_count = offsets[:, -1]
        graph_count = len(self.sizes)
        class_count, embedding_width = self.class_fractions.shape[1], self.embeddings.shape[1]
        expected_layouts = (
            (np.float32, (node_count, self.x.shape[1])),
            (np.float32, (node_count, 2)),
            (np.int32, (pair_count, 2)),
            (np.float32, (pair_count, 2)),
            (np.int32, (pixel_count,)),
            (np.int64, (graph_count, 4)),
            (NO_RECORDS.dtype, (graph_count if len(self.records) else 0,)),
            (np.float32, (node_count if class_count else 0, class_count)),
            (np.float16, (graph_count if embedding_width else 0, embedding_width)),
        )
        for key, array, layout in zip(ARRAY_KEYS, self, expected_layouts, strict=True):
            if (array.dtype, array.shape) != layout:
                raise ValueError(f"{key} has the wrong type or shape: {array.dtype} {array.shape}")
        if ((self.sizes < (1, 0, 1, 1)) | (self.sizes >= 2**31)).any():
            raise ValueError("sizes has a node count, pair count or image side out of range")
        for start in range(0, graph_count, GRAPH_CHUNK_SIZE):
            sizes = self.sizes[start : start + GRAPH_CHUNK_SIZE]
            pairs = self.pairs[offsets[1, start] : offsets[1, start + len(sizes)]]
            limits = sizes[:, 0].astype(np.uint32).repeat(2 * sizes[:, 1])
            if (pairs.view(np.uint32).ravel() >= limits).any():  # Negative indices wrap around.
                raise ValueError("pairs has a node index that is out of range for its graph")
            mapped.release_pages(self.pairs)

    def check_values(self) -> None:
        """Validate that floats are finite, and that class fractions and labels are in range."""
        for key, array in (
            ("x", self.x),
            ("pos", self.pos),
            ("pair_attr", self.pair_attr),
            ("records/peak", self.records["peak"]),
            ("records/pixel_size", self.records["pixel_size"]),
            ("embeddings", self.embeddings),
        ):
            extrema = [(chunk.min(), chunk.max()) for chunk in mapped.iter_chunks(array)]
            if not np.isfinite(extrema).all():
                raise ValueError(f"{key} has numbers that are not finite")
        for chunk in mapped.iter_chunks(self.class_fractions):
            if not (chunk.min() >= 0 and chunk.sum(axis=1).max() <= 1 + FRACTION_SUM_TOLERANCE):
                raise ValueError("shares has a row that is negative, NaN or sums to more than 1")
        if len(self.labels):
            for index, (start, stop) in enumerate(pairwise(self.compute_offsets()[2].tolist())):
                label_map = self.labels[start:stop]
                if label_map.min() < -1 or label_map.max() >= self.sizes[index, 0]:
                    raise ValueError(f"labels has a region index out of range for graph {index}")
                if index % GRAPH_CHUNK_SIZE == 0:
                    mapped.release_pages(self.labels)


def concatenate_graph_arrays(
    parts: Iterable[GraphArrays], expected_graph_count: int
) -> GraphArrays | None:
    """Concatenate ``parts`` incrementally, and return None if there are none.

    Use temporary files if the size extrapolated to ``expected_graph_count`` is too large for RAM.
    """
    buffers: list[mapped.GrowingArray] = []
    graph_count = byte_count = 0
    with ExitStack() as files:
        for part in parts:
            buffers = buffers or [mapped.GrowingArray(array, files) for array in part]
            graph_count += len(part.sizes)
            byte_count += sum(array.nbytes for array in part)
            scale = expected_graph_count / max(graph_count, 1)
            for buffer, array in zip(buffers, part, strict=True):
                buffer.append(array, scale, on_disk=byte_count * scale > mapped.MAX_IN_MEMORY_BYTES)
        return GraphArrays(*(buffer.finish() for buffer in buffers)) if buffers else None


def compute_row_indices(starts: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the concatenation of ``range(starts[i], starts[i + 1])`` for ``i`` in ``indices``."""
    return concatenate_ranges(starts[indices], starts[indices + 1])


def _take_optional_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return array.take(rows if len(array) else rows[:0], axis=0)
