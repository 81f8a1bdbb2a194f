"""The graph of one image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from vgcn.datasets.samples import Dataset
from vgcn.features.blocks import FeatureLayout, get_layout_from_settings
from vgcn.geometry.voronoi import VoronoiDiagram
from vgcn.graphs import pooling
from vgcn.graphs.arrays import NO_LABELS, GraphArrays
from vgcn.graphs.edges import to_directed_edges
from vgcn.graphs.export import write_geojson, write_graphml
from vgcn.graphs.records import make_records
from vgcn.graphs.storage import write_graph_set
from vgcn.io.source import ImageInfo
from vgcn.settings.graphs import GraphSettings
from vgcn.storage.files import PathLike, validate_suffix, write_atomically
from vgcn.viz.overlay import draw_graph, render_png, save_graph
from vgcn.viz.values import draw_values

if TYPE_CHECKING:
    import networkx
    from matplotlib.axes import Axes
    from torch_geometric.data import Data

MAX_OUTLINE_SIDE_PIXELS = 4800  # A label map on disk is subsampled to this size for drawing.
SAVE_SUFFIXES = (".png", ".svg", ".geojson", ".graphml", ".safetensors")


@cache
def _import_pyg() -> ModuleType:
    """Import `vgcn.graphs.pyg` lazily, because it imports torch."""
    return import_module("vgcn.graphs.pyg")


@dataclass(eq=False, repr=False)
class Graph:
    """The graph of an image: one node per region, and edges between neighbouring regions.

    Attributes:
        x: Node features, float32, one row per region.
        pos: Region centroids, which are the Voronoi generators, as float32 (x, y) in pixels.
        pairs: Undirected edges, as int32 rows of two node indices. See also `edge_index`.
        pair_attr: The attributes of each pair, float32. See `edge_attr`.
        shape: The image's height and width.
        settings: The settings with which the graph was built.
        labels: The HxW int32 label map, -1 outside the mask. None in a set built without
            ``keep_labels``. For a slide too large for memory, a sliceable array on disk.
        image: The HxWxC pixels as uint8 or uint16, downsampled for such a slide. None in a set.
        y: The graph's entry in its set's ``y``, if any.
        info: The image's name, full size, pixel size and georeference. None in a set.
        shares: Nodes x classes, float32: the fraction of each region that each class covers. None
            unless the graph is from a set that was built with annotations.
        embedding: The backbone's embedding of the whole image: the class token, concatenated with
            the mean patch token. None without a backbone.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> graph = vgcn.image_to_graph(np.zeros((2, 2)), labels=[[0, 1], [0, 1]])
        >>> graph.edge_index.tolist()
        [[0, 1], [1, 0]]
    """

    x: np.ndarray
    pos: np.ndarray
    pairs: np.ndarray
    pair_attr: np.ndarray
    shape: tuple[int, int]
    settings: GraphSettings
    labels: np.ndarray | None = None
    image: np.ndarray | None = None
    y: ArrayLike | None = None
    info: ImageInfo | None = None
    shares: np.ndarray | None = None
    embedding: np.ndarray | None = None

    @property
    def num_nodes(self) -> int:
        return len(self.x)

    @property
    def layout(self) -> FeatureLayout:
        return get_layout_from_settings(self.settings)

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of ``x``. A numeric suffix is the 1-based channel number."""
        return list(self.layout.names) or [f"f{i}" for i in range(self.x.shape[1])]

    @property
    def full_pos(self) -> np.ndarray:
        """``pos`` in full-resolution pixels, which differ if the image was resampled."""
        full_shape = self.info.full_shape if self.info else self.shape
        return self.pos * np.divide(full_shape, self.shape)[::-1]

    @property
    def num_edges(self) -> int:
        """The number of directed edges, as in PyG."""
        return 2 * len(self.pairs)

    @property
    def edge_index(self) -> np.ndarray:
        """Sources and targets, 2xE int64: both directions, sorted, and without self-loops."""
        return self._directed_edges[0]

    @property
    def edge_attr(self) -> np.ndarray:
        """Ex2 float32: the shared boundary's length (0 at a corner) and the colour distance."""
        return self._directed_edges[1]

    @cached_property
    def _directed_edges(self) -> tuple[np.ndarray, np.ndarray]:
        pairs = np.ascontiguousarray(self.pairs, np.int32)
        attributes = np.ascontiguousarray(self.pair_attr, np.float32)
        if pairs.shape != (len(attributes), 2):
            raise ValueError(
                f"pairs must have two node indices for each of the {len(attributes)} rows of "
                f"pair_attr, not shape {pairs.shape}."
            )
        return to_directed_edges(pairs, attributes, len(self.x))

    @cached_property
    def voronoi(self) -> VoronoiDiagram:
        """The region boundaries as straight segments, computed on first access."""
        labels = np.asarray(self._require_labels("The Voronoi diagram"))
        return VoronoiDiagram(labels, self.settings.alpha)

    @cached_property
    def outlines(self) -> VoronoiDiagram:
        """`voronoi` for drawing. For a slide on disk, it is built from a subsampled label map."""
        if self.labels is None or isinstance(self.labels, np.ndarray):
            return self.voronoi
        step = -(-max(self.shape) // MAX_OUTLINE_SIDE_PIXELS)
        return VoronoiDiagram(self.labels[::step, ::step]).scale_to_shape((step, step), self.shape)

    def pool(self, array: ArrayLike) -> np.ndarray:
        """Average an array over each region.

        Args:
            array: HxW or HxWxD numbers that cover the image at any resolution. Each pixel is
                weighted by its area of overlap with the region. Masked values are ignored.

        Returns:
            A float32 array of shape (nodes,) or (nodes, D). A fully masked region gets NaN.

        Raises:
            ValueError: If ``array`` has another shape or dtype, or the graph has no label map.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> graph = vgcn.image_to_graph(np.zeros((2, 2)), labels=[[0, 1], [0, 1]])
            >>> graph.pool([[1, 10], [3, 20]]).tolist()
            [2.0, 15.0]
        """
        return pooling.pool_regions(self._require_labels("pool"), self.num_nodes, array)

    def targets(self, mask: ArrayLike, classes: int | Sequence[int] | None = None) -> np.ndarray:
        """Compute the fraction of each region that each class covers.

        Args:
            mask: HxW integers that cover the image at any resolution. Negative values are
                unlabelled.
            classes: The number of classes, numbered from 0; by default, ``mask.max() + 1``. Or the
                mask value of each output column, in which case other values are unlabelled.

        Returns:
            A float32 array of nodes x classes. A row with unlabelled pixels sums to less than 1.

        Raises:
            ValueError: If ``mask`` is not HxW integers or exceeds the number of classes, or the
                graph has no label map.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> graph = vgcn.image_to_graph(np.zeros((2, 2)), labels=[[0, 1], [0, 1]])
            >>> graph.targets([[0, 1], [0, -1]]).tolist()
            [[1.0, 0.0], [0.0, 0.5]]
        """
        labels = self._require_labels("targets")
        return pooling.compute_class_fractions(labels, self.num_nodes, mask, classes)

    def paint(self, values: ArrayLike, *, outside: ArrayLike | None = None) -> np.ndarray:
        """Broadcast per-region values to the pixels of each region.

        Args:
            values: An array with one row per node.
            outside: The fill value for pixels in no region. The default is NaN for floats, -1 for
                signed integers, and otherwise zero, False or the empty string.

        Returns:
            An array of shape ``self.shape + values.shape[1:]``, with the dtype of ``values``.

        Raises:
            ValueError: If ``values`` does not have one row per node, or the graph has no label map.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> graph = vgcn.image_to_graph(np.zeros((2, 2)), labels=[[0, 1], [0, -1]])
            >>> graph.paint([5, 7]).tolist()
            [[5, 7], [5, -1]]
        """
        labels = np.asarray(self._require_labels("paint"))
        return pooling.paint_regions(labels, self.num_nodes, values, outside)

    def to_pyg(self, *, add_seg: bool = False) -> Data:
        """Convert the graph to a PyG ``Data`` that shares its memory.

        If the graph has `shares`, ``y`` is each node's majority class, or -1 for an unlabelled
        node, and the graph's label is ``graph_y``.

        Args:
            add_seg: Whether to add the label map as ``seg``, 1xHxW int64.

        Returns:
            A ``Data`` with ``x``, ``edge_index``, ``edge_attr`` and ``pos``, and with ``y``,
            ``shares`` and ``embedding`` if the graph has them.

        Raises:
            ValueError: If ``add_seg`` is true and the graph has no label map.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> vgcn.image_to_graph(np.zeros((8, 8)), 4).to_pyg().num_nodes
            4
        """
        edge_index, edge_attr = self._directed_edges
        arrays = {"x": self.x, "edge_index": edge_index, "edge_attr": edge_attr}
        if self.y is not None:
            arrays["y" if self.shares is None else "graph_y"] = np.array([self.y])
        if self.shares is not None:
            arrays["y"] = np.where(self.shares.any(axis=1), self.shares.argmax(axis=1), -1)
            arrays["shares"] = self.shares
        if self.embedding is not None:
            arrays["embedding"] = self.embedding[None]
        arrays["pos"] = self.pos
        if add_seg:
            arrays["seg"] = np.asarray(self._require_labels("add_seg"))[None].astype(np.int64)
        return _import_pyg().as_data(arrays)

    def to_networkx(self) -> networkx.Graph:
        """Convert the graph to NetworkX.

        Returns:
            An undirected graph whose nodes have the attributes ``x`` and ``pos``, and whose edges
            have ``length`` and ``contrast``.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> graph = vgcn.image_to_graph(np.zeros((2, 2)), labels=[[0, 1], [0, 1]])
            >>> graph.to_networkx().edges[0, 1]
            {'length': 2.0, 'contrast': 0.0}
        """
        import networkx

        graph = networkx.Graph(height=self.shape[0], width=self.shape[1])
        nodes = zip(self.x.tolist(), self.pos.tolist(), strict=True)
        graph.add_nodes_from((i, {"x": x, "pos": tuple(pos)}) for i, (x, pos) in enumerate(nodes))
        edges = zip(self.pairs.tolist(), self.pair_attr.tolist(), strict=True)
        graph.add_edges_from(
            (source, target, {"length": length, "contrast": contrast})
            for (source, target), (length, contrast) in edges
        )
        return graph

    def plot(self, values: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
        """Draw the Voronoi diagram in blue and the graph in green, over `image` if there is one.

        Args:
            values: A number, a name or an RGB triple per region. If passed, the regions are
                coloured by it instead, with a colour bar or a legend.
            ax: The Matplotlib axes to draw on. By default, a new figure is created.

        Returns:
            The axes.

        Raises:
            ValueError: If ``values`` does not have one row per node, or the graph has no label map.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> from matplotlib.figure import Figure
            >>> ax = Figure().subplots()
            >>> vgcn.image_to_graph(np.zeros((8, 8)), 4).plot(ax=ax) is ax
            True
        """
        if values is None:
            return draw_graph(self.image, self.pos, self.pairs, self.outlines, ax=ax)
        return draw_values(
            self.image, self._require_labels("plot"), self.outlines, self.num_nodes, values, ax
        )

    def save(self, path: PathLike) -> None:
        """Write the graph in the format that the suffix of ``path`` selects.

        Args:
            path: A .png or .svg file for a drawing, .geojson for the region polygons, .graphml for
                the graph, or .safetensors for a one-graph set that `load_graphs` reads.

        Raises:
            ValueError: If the suffix is unsupported, or if the format needs the label map and the
                graph has none.

        Examples:
            >>> import numpy as np
            >>> import vgcn
            >>> vgcn.image_to_graph(np.zeros((8, 8)), 4).save("graph.safetensors")
            >>> vgcn.load_graphs("graph.safetensors")
            GraphSet(graphs=1, nodes=4, features=3)
        """
        file_format = validate_suffix(path, SAVE_SUFFIXES)[1:]
        if file_format == "safetensors":
            keep_labels = isinstance(self.labels, np.ndarray)
            arrays = to_graph_arrays(self, keep_metadata=True, keep_labels=keep_labels)
            fields = Dataset([None]).get_columns() | {
                "arrays": arrays,
                "settings": self.settings,
                "node_classes": list(range(arrays.class_fractions.shape[1])),
            }
            return write_graph_set(path, fields)
        with write_atomically(path) as temporary_path:
            if file_format == "geojson":
                write_geojson(self, temporary_path)
            elif file_format == "graphml":
                write_graphml(self, temporary_path)
            else:
                self._save_figure(temporary_path, file_format)

    def _save_figure(self, file: Path | IO[bytes], file_format: str) -> None:
        save_graph(file, self.image, self.pos, self.pairs, self.outlines, format=file_format)

    def _repr_png_(self) -> bytes | None:
        return None if self.labels is None else render_png(self._save_figure)

    def _require_labels(self, operation: str) -> np.ndarray:
        """Return the label map, which may be on disk. ``operation`` is for the error message."""
        if self.labels is None:
            raise ValueError(
                f"{operation} needs the label map. Build the set with keep_labels=True."
            )
        return self.labels

    def __repr__(self) -> str:
        return (
            f"Graph(nodes={self.num_nodes}, edges={self.num_edges}, "
            f"features={self.x.shape[1]}, image={self.shape[0]}x{self.shape[1]})"
        )


def to_graph_arrays(
    graph: Graph, *, keep_metadata: bool = False, keep_labels: bool = False
) -> GraphArrays:
    """Return validated arrays. ``keep_metadata`` adds the class fractions and the image record."""
    sizes = np.array([[graph.num_nodes, len(graph.pairs), *graph.shape]], np.int64)
    labels = np.asarray(graph._require_labels("keep_labels")).ravel() if keep_labels else NO_LABELS
    arrays = GraphArrays(graph.x, graph.pos, graph.pairs, graph.pair_attr, labels, sizes)
    if graph.embedding is not None:
        arrays = arrays._replace(embeddings=graph.embedding[None].astype(np.float16))
    if keep_metadata and graph.shares is not None:
        arrays = arrays._replace(class_fractions=graph.shares)
    if keep_metadata and graph.image is not None:
        valid = (
            graph.labels >= 0
            if isinstance(graph.labels, np.ndarray) and graph.labels.shape == graph.image.shape[:2]
            else None
        )
        pixel_size = (
            graph.info.pixel_size * (graph.info.full_shape[1] / graph.shape[1])
            if graph.info and graph.info.pixel_size
            else 0.0
        )
        arrays = arrays._replace(records=make_records(graph.image[None], valid, [pixel_size], None))
    arrays.check_structure()
    return arrays
