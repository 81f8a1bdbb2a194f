"""A set of graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from itertools import pairwise
from numbers import Integral
from operator import length_hint
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike

from vgcn.datasets.duplicates import NO_DUPLICATES, Copies, find_duplicates
from vgcn.datasets.samples import Samples
from vgcn.features.blocks import FeatureLayout, get_layout_from_settings
from vgcn.graphs.arrays import (
    GRAPH_CHUNK_SIZE,
    NO_EMBEDDINGS,
    GraphArrays,
    compute_row_indices,
    concatenate_graph_arrays,
)
from vgcn.graphs.graph import Graph, to_graph_arrays
from vgcn.graphs.storage import read_graph_set, write_graph_set
from vgcn.settings.graphs import CUSTOM_FEATURES, GraphSettings
from vgcn.storage import mapped
from vgcn.storage.files import PathLike

if TYPE_CHECKING:
    from vgcn.graphs.pyg import Data, GraphDataset

NODE_SAMPLE_SIZE = 2**16  # Approximate number of rows that `GraphSet.sample_nodes` returns.
MIN_SAMPLED_GRAPHS = 64


@dataclass(eq=False, repr=False)
class GraphSet(Samples):
    """Graphs that were built with the same settings, from `images_to_graphs` or `load_graphs`.

    An integer index returns a `Graph`. A slice, a list of indices or a boolean mask returns a
    set. The labels, splits and groups are the columns of `Samples`.

    Attributes:
        arrays: The graphs, concatenated into flat arrays.
        settings: The settings with which the graphs were built.
        node_classes: The class of each column of `Graph.shares`. None without annotations.
        weights: The sample weight of each graph in one call of ``fit``. They are not saved.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> graphs = vgcn.images_to_graphs(np.zeros((3, 8, 8), np.uint8), n_segments=4)
        >>> graphs[0].num_nodes, len(graphs[1:])
        (4, 2)
    """

    arrays: GraphArrays
    settings: GraphSettings
    node_classes: list[Any] | None = field(default=None, kw_only=True)
    weights: np.ndarray | None = field(default=None, kw_only=True)
    # A field and not a cached property, so that the cache survives `dataclasses.replace`.
    _copies: Copies | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, graph: Graph) -> GraphSet:
        """Create a set of one graph, with only the arrays that a network reads.

        Args:
            graph: The graph. Its label, label map and class fractions are omitted.

        Returns:
            A set of length 1.

        Raises:
            ValueError: If the graph's arrays have inconsistent shapes or dtypes.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> vgcn.GraphSet.of(vgcn.image_to_graph(np.zeros((8, 8)), 4))
            GraphSet(graphs=1, nodes=4, features=3)
        """
        return cls(to_graph_arrays(graph), graph.settings)

    @classmethod
    def from_graphs(
        cls, graphs: Iterable[Graph], y: ArrayLike | None = None, *, keep_labels: bool = False
    ) -> GraphSet:
        """Create a set from graphs that were built separately with the same settings.

        Args:
            graphs: Graphs from `image_to_graph`, or from other sets.
            y: One label per graph, all strings or all numbers. The default is `Graph.y`, if every
                graph has one.
            keep_labels: Whether to store the label maps.

        Returns:
            A set with copies of the graphs, in the same order.

        Raises:
            ValueError: If ``graphs`` is empty, or its items are not compatible graphs.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> graph = vgcn.image_to_graph(np.zeros((8, 8)), 4)
            >>> vgcn.GraphSet.from_graphs([graph, graph], ["a", "b"])
            GraphSet(graphs=2, nodes=8, features=3, classes=2)
        """
        graph_labels: list[Any] = []
        variants: list[tuple[GraphSettings, tuple[int, ...]]] = []  # (settings, array signature)

        def generate_parts() -> Iterator[GraphArrays]:
            for index, graph in enumerate(graphs):
                if not isinstance(graph, Graph):
                    raise ValueError(f"Item {index} is a {type(graph).__name__}, not a Graph.")
                part = to_graph_arrays(graph, keep_metadata=True, keep_labels=keep_labels)
                if (variant := (graph.settings, part.signature)) not in variants:
                    variants.append(variant)
                    _check_compatibility(index, *variants[0], *variant)
                graph_labels.append(graph.y)
                yield part

        if (arrays := concatenate_graph_arrays(generate_parts(), length_hint(graphs))) is None:
            raise ValueError("graphs is empty. A set needs at least one graph.")
        graph_set = cls(
            arrays,
            variants[0][0].with_custom_regions(any(item.own_regions for item, _ in variants)),
            node_classes=list(range(arrays.class_fractions.shape[1])) or None,
        )
        y = graph_labels if y is None and all(label is not None for label in graph_labels) else y
        return graph_set if y is None else graph_set.labelled(y)

    @property
    def shape(self) -> tuple[int]:
        """The tuple ``(len(self),)``, which lets scikit-learn split a set like an array."""
        return (len(self),)

    @cached_property
    def offsets(self) -> np.ndarray:
        return self.arrays.compute_offsets()

    @property
    def num_features(self) -> int:
        return self.arrays.x.shape[1]

    @cached_property
    def max_image_area(self) -> int:
        """The area of the largest image, in pixels."""
        return int(self.arrays.sizes[:, 2:].prod(axis=1).max(initial=1))

    @property
    def layout(self) -> FeatureLayout:
        return get_layout_from_settings(self.settings)

    @cached_property
    def identities(self) -> np.ndarray:
        """A uint64 hash of each image's pixels, or of its features if the set has no records."""
        if len(self.arrays.records):
            return np.ascontiguousarray(self.arrays.records["identity"])
        return self.compute_feature_hashes()

    @cached_property
    def split_group_ids(self) -> np.ndarray:
        """An integer per image. Images with equal values must be in the same split."""
        from vgcn.datasets.leakage import compute_split_units, filter_duplicate_pairs

        return compute_split_units(self.identities, self.groups, pairs=filter_duplicate_pairs(self))

    @property
    def copies(self) -> Copies:
        """The near-duplicate images: re-encoded, resized, flipped or rotated."""
        if self._copies is None:
            records = self.arrays.records
            ranks = np.zeros(len(self), np.int8) if self.splits is None else self.splits
            self._copies = (
                find_duplicates(records["thumbnail"], ranks) if len(records) else NO_DUPLICATES
            )
        return self._copies

    def sample_nodes(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """Sample row indices of ``x`` from at least `MIN_SAMPLED_GRAPHS` graphs of ``indices``."""
        rng = np.random.default_rng(seed)
        graph_count = max(
            1 + int(NODE_SAMPLE_SIZE / self.arrays.sizes[indices, 0].mean()), MIN_SAMPLED_GRAPHS
        )
        rows = compute_row_indices(self.offsets[0], rng.permutation(indices)[:graph_count])
        return rows[:: max(len(rows) // NODE_SAMPLE_SIZE, 1)]

    def estimate_feature_means(self, indices: np.ndarray, seed: int) -> np.ndarray:
        rows = self.arrays.x.take(self.sample_nodes(indices, seed), axis=0)
        return rows.mean(axis=0, dtype=np.float64).astype(np.float32)

    def match_identities(self, identities: np.ndarray) -> np.ndarray:
        """Return a mask of the images whose pixel hash or feature hash is in ``identities``."""
        return np.isin(self.identities, identities) | np.isin(
            self.compute_feature_hashes(), identities
        )

    def compute_feature_hashes(self) -> np.ndarray:
        """Return a uint64 hash of each graph's ``x``, which is its identity in formats 1 and 2."""
        digests = bytearray()
        for index, (start, stop) in enumerate(pairwise(self.offsets[0].tolist())):
            digests += blake2b(self.arrays.x[start:stop].data, digest_size=8).digest()
            if index % GRAPH_CHUNK_SIZE == 0:
                mapped.release_pages(self.arrays.x)
        return np.frombuffer(digests, "<u8")

    def __len__(self) -> int:
        return len(self.arrays.sizes)

    def __iter__(self) -> Iterator[Graph]:
        return map(self._get_graph, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Graph: ...
    @overload
    def __getitem__(self, index: slice | list[int] | np.ndarray) -> GraphSet: ...
    def __getitem__(self, index: Any) -> Graph | GraphSet:
        if isinstance(index, tuple) and len(index) == 2 and index[1] is ...:  # From scikit-learn.
            index = index[0]
        if isinstance(index, Integral):
            if not -len(self) <= int(index) < len(self):
                raise IndexError(f"There is no graph {index} in a set of {len(self)}.")
            return self._get_graph(int(index) % len(self))
        indices = np.arange(len(self))[index]
        return GraphSet(
            self.arrays.take_graphs(self.offsets, indices),
            self.settings,
            node_classes=self.node_classes,
            **self.get_columns(indices),
        )

    def select(self, chosen: np.ndarray) -> GraphSet:
        """Select graphs with a boolean mask, as `Dataset.select` selects images.

        Args:
            chosen: A boolean array with one entry per graph.

        Returns:
            A set with copies of the selected graphs.

        Raises:
            IndexError: If the length of ``chosen`` differs from that of the set.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> graphs = vgcn.images_to_graphs(np.zeros((3, 8, 8), np.uint8), n_segments=4)
            >>> len(graphs.select(np.array([True, False, True])))
            2
        """
        return self[chosen]

    def _get_graph(self, index: int) -> Graph:
        nodes, pairs, pixels = (slice(*row) for row in self.offsets[:, index : index + 2].tolist())
        arrays = self.arrays
        height, width = arrays.sizes[index, 2:].tolist()
        return Graph(
            arrays.x[nodes].copy(),
            arrays.pos[nodes].copy(),
            arrays.pairs[pairs].copy(),
            arrays.pair_attr[pairs].copy(),
            (height, width),
            self.settings,
            labels=arrays.labels[pixels].reshape(height, width) if len(arrays.labels) else None,
            y=None if self.y is None else self.y[index],
            shares=arrays.class_fractions[nodes].copy() if len(arrays.class_fractions) else None,
            embedding=(
                arrays.embeddings[index].astype(np.float32) if len(arrays.embeddings) else None
            ),
        )

    def with_features(self, x: ArrayLike) -> GraphSet:
        """Replace the node features with custom ones.

        A model that is trained on the result accepts only such graphs, because it cannot compute
        the features from an image.

        Args:
            x: A list with one nodes x features matrix per graph, or one matrix for all nodes.

        Returns:
            A set with the same graphs, ``x`` as float32, and ``settings.features == "custom"``.

        Raises:
            ValueError: If ``x`` does not have one row of finite numbers per node.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> graphs = vgcn.images_to_graphs(np.zeros((3, 8, 8), np.uint8), n_segments=4)
            >>> graphs.with_features(np.ones((12, 5))).num_features
            5
        """
        node_counts = self.arrays.sizes[:, 0]
        if isinstance(x, list | tuple):
            if [len(matrix) for matrix in x] != node_counts.tolist():
                raise ValueError("x must have a matrix for each graph, with a row for each node.")
            x = np.concatenate(x)
        x = np.ascontiguousarray(x, np.float32)
        if x.ndim != 2 or len(x) != node_counts.sum() or not x.size or not np.isfinite(x).all():
            raise ValueError(
                f"x must have a row of finite numbers for each of {node_counts.sum()} nodes."
            )
        settings = replace(self.settings, features=CUSTOM_FEATURES, backbone=None, pretrained=None)
        arrays = self.arrays._replace(x=x, embeddings=NO_EMBEDDINGS)
        return replace(self, arrays=arrays, settings=settings)

    def to_pyg(self, transform: Callable[[Data], Data] | None = None) -> GraphDataset:
        """Wrap the set in a PyG ``Dataset``, for use with PyG's ``DataLoader``.

        Args:
            transform: A PyG transform that is applied to each graph on access.

        Returns:
            A dataset that converts the graphs lazily with `Graph.to_pyg`.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> graphs = vgcn.images_to_graphs(np.zeros((3, 8, 8), np.uint8), n_segments=4)
            >>> graphs.to_pyg()[0].num_nodes
            4
        """
        from vgcn.graphs.pyg import GraphDataset

        return GraphDataset(self, transform)

    def save(self, path: PathLike) -> None:
        """Write the set to one safetensors file, which `load_graphs` reads.

        Args:
            path: The output file. An existing file is replaced atomically.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> graphs = vgcn.images_to_graphs(np.zeros((3, 8, 8), np.uint8), n_segments=4)
            >>> graphs.save("graphs.safetensors")
        """
        write_graph_set(path, vars(self))

    def __repr__(self) -> str:
        classes = f", classes={len(self.classes)}" if self.classes else ""
        node_classes = f", node_classes={len(self.node_classes)}" if self.node_classes else ""
        return (
            f"GraphSet(graphs={len(self)}, nodes={len(self.arrays.x)}, "
            f"features={self.num_features}{classes}{node_classes})"
        )


def _check_compatibility(
    index: int,
    first_settings: GraphSettings,
    first_signature: tuple[int, ...],
    settings: GraphSettings,
    signature: tuple[int, ...],
) -> None:
    """Raise `ValueError` if the graph at ``index`` cannot be in one set with the first graph."""
    if differences := first_settings.list_differences(settings):
        raise ValueError(
            f"Graph {index} was built with {', '.join(differences)}, unlike the first. "
            "Build all with settings=first.settings."
        )
    if signature != first_signature:
        raise ValueError(
            f"Graph {index} has other features than the first, or only one of them has an image "
            "or shares. Build all graphs with the same function and arguments."
        )


def convert_graph_list(value: Any) -> Any:
    """Convert a list or tuple of graphs to a `GraphSet`, and return other values unchanged."""
    is_graph_list = isinstance(value, list | tuple) and value and isinstance(value[0], Graph)
    return GraphSet.from_graphs(value) if is_graph_list else value


def load_graphs(path: PathLike) -> GraphSet:
    """Load a saved set of graphs.

    Args:
        path: A file from `GraphSet.save`, or a directory from `build_shards`.

    Returns:
        The set. The arrays of a large set are memory-mapped.

    Raises:
        ValueError: If the file is missing, corrupt or from a newer release, or if the shards are
            incomplete.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> graphs = vgcn.images_to_graphs(np.zeros((3, 8, 8), np.uint8), n_segments=4)
        >>> graphs.save("graphs.safetensors")
        >>> vgcn.load_graphs("graphs.safetensors")
        GraphSet(graphs=3, nodes=12, features=3)
    """
    return GraphSet(**read_graph_set(path))
