"""The backbone's inputs for fine-tuning, and graphs that say which of them they came from.

The graphs carry indices where they would carry the backbone's features. So any sampler can crop,
augment and batch them, and the network in training then looks up the pixels.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from vgcn._threads import map_in_order
from vgcn.backbones.extractor import FeatureExtractor, PatchGrid
from vgcn.datasets.samples import TEST, TRAIN
from vgcn.graphs.arrays import GraphArrays, concatenate_graph_arrays
from vgcn.graphs.crops import Crop, gather_crops
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.object_image import make_patch_grid
from vgcn.graphs.pooling import compute_pooling_matrix
from vgcn.graphs.windows import TiledImage
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.scaling import choose_scaling
from vgcn.io.stats import PixelStats
from vgcn.settings.graphs import GraphSettings
from vgcn.tiling import Box
from vgcn.training.annotated_images import AnnotatedImages, open_tiled_image
from vgcn.training.data import TrainingData
from vgcn.training.object_windows import ObjectWindow

INDEX_COLUMN_COUNT = 2  # A node's window, and its row in that window's pooling matrix.


class BackboneWindow(NamedTuple):
    read_pixels: Callable[[], np.ndarray]  # Returns the HxWx3 uint8 input. It is thread-safe.
    pooling: sparse.csr_array  # Nodes x patches. Each row sums to 1.


def build_window_graphs(
    data: AnnotatedImages, extractor: FeatureExtractor
) -> tuple[GraphSet, list[BackboneWindow]]:
    """Return a graph for each of the backbone's windows that has training labels, and the window.

    The last `INDEX_COLUMN_COUNT` features of a node are its indices.
    """
    windows: list[BackboneWindow] = []

    def cut_image(index: int) -> list[tuple[GraphArrays, BackboneWindow]]:
        with add_image_name_to_errors(data.dataset.images[index].original):
            return list(_cut_windows(data, extractor, index))

    def generate_parts() -> Iterator[GraphArrays]:
        for pairs in map_in_order(cut_image, image_indices, data.request.threads):
            for arrays, window in pairs:
                indices = _make_index_columns(len(windows), len(arrays.x))
                windows.append(window)
                yield arrays._replace(x=np.hstack([arrays.x, indices], dtype=np.float32))

    image_indices = np.flatnonzero(data.dataset.in_split(TRAIN)).tolist()
    arrays = concatenate_graph_arrays(generate_parts(), len(image_indices))
    assert arrays is not None
    settings = _make_index_settings(data.settings, extractor)
    splits = np.full(len(windows), TRAIN, np.int8)
    return GraphSet(arrays, settings, node_classes=data.graphs.node_classes, splits=splits), windows


def cut_object_windows(
    object_windows: list[ObjectWindow], graphs: GraphSet, extractor: FeatureExtractor
) -> tuple[list[ObjectWindow], GraphSet, list[BackboneWindow]]:
    """Cut an instance model's training windows, which have ``graphs``, into the backbone's.

    Return the parts with indices as their backbone columns, their graphs, and the backbone's input.
    """
    parts, crops, windows = [], [], list[BackboneWindow]()
    for index in np.flatnonzero(graphs.in_split(TRAIN)).tolist():
        whole, node_count = object_windows[index], int(graphs.arrays.sizes[index, 0])
        grid = make_patch_grid(whole.pixels, extractor, 1)
        bounds = Box.from_shape(whole.regions.shape)
        for window in grid.windows.iter_tiles():
            if part := whole.cut_box(box := grid.get_pixel_box(window)):
                nodes, regions = np.unique(part.regions, return_inverse=True)
                matrix = compute_pooling_matrix(whole.regions, node_count, bounds, grid, window)
                columns = _make_index_columns(len(windows), len(nodes))
                parts.append(part._replace(regions=regions, backbone_columns=columns))
                crops.append(Crop.from_graph(graphs, index, box))
                windows.append(BackboneWindow(partial(grid.read_window, window), matrix[nodes]))
    part_graphs = GraphSet(
        gather_crops(graphs, crops).arrays,
        _make_index_settings(graphs.settings, extractor),
        node_classes=graphs.node_classes,
        splits=np.full(len(parts), TRAIN, np.int8),
    )
    return parts, part_graphs, windows


def _make_index_columns(window_index: int, node_count: int) -> np.ndarray:
    return np.column_stack([[window_index] * node_count, range(node_count)]).astype(np.float32)


def _make_index_settings(settings: GraphSettings, extractor: FeatureExtractor) -> GraphSettings:
    return replace(
        settings.changed(backbone=extractor.backbone.name),
        pretrained=extractor.config.with_columns(INDEX_COLUMN_COUNT),
    )


def _cut_windows(
    data: AnnotatedImages, extractor: FeatureExtractor, index: int
) -> Iterator[tuple[GraphArrays, BackboneWindow]]:
    def open_grid() -> PatchGrid:
        tiled = open_tiled_image(data.dataset.images[index], data.settings, None, 1)
        return tiled.make_patch_grid(extractor)

    def read_pixels(window: Box) -> np.ndarray:
        return open_grid().read_window(window)

    image = open_tiled_image(data.dataset.images[index], data.settings, None, 1)
    grid = image.make_patch_grid(extractor)
    for box, graphs in data.iter_labelled_graphs(image, index):
        cells = image.build_window(box)
        regions = Crop.from_graph(cells.graphs, 0, box).node_rows  # The region of each node.
        for window in grid.windows.select_tiles(grid.get_patch_box(box)).iter_tiles():
            shared = grid.get_pixel_box(window).intersect(box)
            crop = Crop.from_graph(graphs, 0, Box(*np.subtract(shared, box[:2] * 2).tolist()))
            if graphs.arrays.class_fractions[crop.node_rows].any():
                matrix = compute_pooling_matrix(
                    cells.labels, len(cells.graphs.arrays.x), cells.box, grid, window
                )
                yield (
                    gather_crops(graphs, [crop]).arrays,
                    BackboneWindow(partial(read_pixels, window), matrix[regions[crop.node_rows]]),
                )


def select_indexed_graphs(graphs: GraphSet, max_count: int, seed: int) -> GraphSet:
    """Return ``graphs`` with their indices as their embeddings, and a limited training split."""
    train = np.random.default_rng(seed).permutation(np.flatnonzero(graphs.in_split(TRAIN)))
    class_firsts = np.unique(graphs.class_indices()[1][train], return_index=True)[1]
    splits = np.full(len(graphs), TEST, np.int8)
    splits[train[:max_count]] = splits[train[class_firsts]] = TRAIN
    indices = np.arange(len(graphs), dtype=np.float32)[:, None]
    return replace(graphs, arrays=graphs.arrays._replace(embeddings=indices), splits=splits)


def read_whole_image(
    data: TrainingData, settings: GraphSettings, extractor: FeatureExtractor, index: int
) -> np.ndarray:
    """Return the input of a backbone that sees image ``index`` in one window."""
    assert data.images is not None
    options = data.request.read_options
    source = open_preprocessed_image(data.images[index], settings, options, channel_axis=-1)
    source = source if source.is_large else source.load_into_memory()
    scaling = choose_scaling(PixelStats.from_source(source), settings, options.value_range)
    grid = TiledImage(source, settings, scaling, None, 1).make_patch_grid(extractor)
    return grid.read_window(grid.windows.bounds)
