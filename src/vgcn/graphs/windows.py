"""The graph of any window of an image, whose regions do not depend on the window.

Regions grow inside the cells of a grid that follows from the image's shape and the region size.
A window is built from whole cells, so a region has the same pixels and features in every window.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from vgcn._threads import map_in_order, map_on_shared_pool
from vgcn.backbones.extractor import FeatureExtractor, PatchGrid
from vgcn.features.measure import compute_pair_features
from vgcn.geometry.adjacency import find_adjacent_pairs
from vgcn.graphs.arrays import NO_LABELS, GraphArrays
from vgcn.graphs.builder import GraphBuilder, ImageBatch
from vgcn.graphs.edges import build_edges
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.pooling import LabelMap, pool_patches
from vgcn.graphs.region_sums import sum_regions
from vgcn.graphs.set_builder import ProgressCallback
from vgcn.io.masks import apply_plane_mask, compute_nearest_indices
from vgcn.io.quantization import Scaling, as_read_only
from vgcn.io.source import ArraySource, ImageSource, Window
from vgcn.settings.graphs import GraphSettings
from vgcn.storage import mapped
from vgcn.storage.run_length_encoding import RunLengthArray
from vgcn.superpixels.regions import count_halvings, grow_regions
from vgcn.superpixels.tissue import DEFAULT_PIXEL_SIZE_MICRONS, find_tissue
from vgcn.tiling import Box, TileGrid

CELL_SIDE = 12  # In regions. A cell is at least this, and under twice this.
CELL_SIDE_RANGE = (256, 2048)  # In pixels. Smaller cells would be too small to downsample.
MAX_WHOLE_IMAGE_REGIONS = 2**23
MAX_TISSUE_PIXELS = 2**24  # Of the overview on which tissue is detected.
MAX_PREVIEW_PIXELS = 2**25
MAX_IN_MEMORY_LABELS = 2**26  # Pixels of a window of a large image. More are kept on disk.


class WindowGraph(NamedTuple):
    """The result of `TiledImage.build_window`."""

    box: Box  # The cells that were built.
    graphs: GraphSet  # One graph with the image's shape, and ``pos`` in image coordinates.
    labels: LabelMap  # The node of each pixel of ``box``, or -1.
    preview_strips: list[np.ndarray]  # The pixels of ``box``, subsampled if the image is large.


class PixelSpectra(NamedTuple):
    """The result of `TiledImage.read_spectra`."""

    values: np.ndarray  # float32, valid pixels x bands, in row-major order.
    valid: np.ndarray
    preview: np.ndarray


class _Band(NamedTuple):
    """The regions of one row of cells, numbered from 0."""

    labels: np.ndarray
    x: np.ndarray
    pos: np.ndarray
    pairs: np.ndarray
    lengths: np.ndarray
    preview: np.ndarray


def make_cell_grid(image_shape: tuple[int, ...], region_side: float) -> TileGrid:
    """Return the disjoint cells in which regions of ``region_side`` pixels grow."""
    side = min(max(CELL_SIDE * region_side, CELL_SIDE_RANGE[0]), CELL_SIDE_RANGE[1])
    return TileGrid.from_counts(image_shape, (max(int(n // side), 1) for n in image_shape[:2]))


# Validating settings takes longer than some stages of a small image's map.
_change_settings = lru_cache(maxsize=32)(GraphSettings.changed)


class TiledImage:
    """An image whose value scaling, tissue mask and backbone windows are resolved once.

    Args:
        source: The preprocessed image.
        uses_cells: Whether regions grow in cells. Otherwise every window is the whole image, with
            the regions that `image_to_graph` gives, up to `MAX_WHOLE_IMAGE_REGIONS` of them.
    """

    def __init__(
        self,
        source: ImageSource,
        settings: GraphSettings,
        scaling: Scaling,
        extractor: FeatureExtractor | None,
        threads: int,
        *,
        uses_cells: bool = True,
    ) -> None:
        self.source, self.bounds = source, Box.from_shape(source.shape)
        self.region_side = settings.compute_region_side(source.area)
        self.settings = extractor.apply_to_settings(settings) if extractor else settings
        self._builder = GraphBuilder(_change_settings(settings, backbone=None), threads)
        self.scaling, self.extractor, self.threads = scaling, extractor, threads
        self._uses_cells = (
            uses_cells or settings.count_regions(source.area) > MAX_WHOLE_IMAGE_REGIONS
        )
        self._patches = extractor and self.make_patch_grid(extractor)

    def make_patch_grid(self, extractor: FeatureExtractor) -> PatchGrid:
        read_pixels = partial(self._builder.read_masked_pixels, self.source, self.scaling)
        return PatchGrid(extractor, self.source.shape, read_pixels, self.threads)

    @property
    def masked_source(self) -> ImageSource:
        """``source``, in which only the tissue is valid if the settings ask for that."""
        return self.source if self._tissue is None else apply_plane_mask(self.source, self._tissue)

    def make_cell_grid(self, zoom: float = 1.0) -> TileGrid:
        """Return the cells in which regions of ``zoom`` times the region size grow."""
        if not self._uses_cells:
            return TileGrid.from_counts(self.bounds.shape, (1, 1))
        return make_cell_grid(self.bounds.shape, zoom * self.region_side)

    def build_window(
        self, box: Box, zoom: float = 1.0, progress: ProgressCallback | None = None
    ) -> WindowGraph:
        """Build the graph of the cells that overlap ``box``. It has no nodes if no pixel is valid.

        Cells are built a row at a time, and large results are kept on disk.
        """
        graph_settings = self.settings
        if zoom != 1 or self._uses_cells:
            side = max(zoom * self.region_side, 1.0)
            graph_settings = _change_settings(self.settings, region_size=side)
        settings = _change_settings(graph_settings, backbone=None)
        if not self._uses_cells:
            return self._build_whole_image(settings, graph_settings)
        cells = self.make_cell_grid(zoom).select_tiles(box)
        cell_settings = _change_settings(settings, mask=None)
        outputs: list[mapped.GrowingArray] = []
        preview_strips = []

        def generate_label_strips(files: ExitStack) -> Iterator[np.ndarray]:
            previous, node_count, byte_count = None, 0, 0
            for index, band in enumerate(self._iter_bands(cells, cell_settings), 1):
                pairs, pair_attr = _connect_band(previous, band, self._builder.channels, settings)
                parts = band.x, band.pos, pairs + np.int32(node_count), pair_attr
                outputs[:] = outputs or [mapped.GrowingArray(part, files) for part in parts]
                growth = len(cells.row_spans) / index
                byte_count += sum(part.nbytes for part in parts)
                on_disk = byte_count * growth > mapped.MAX_IN_MEMORY_BYTES
                for output, part in zip(outputs, parts, strict=True):
                    output.append(part, growth, on_disk=on_disk)
                preview_strips.append(band.preview)
                yield _offset_labels(band.labels, node_count)
                previous, node_count = band, node_count + len(band.x)
                if progress:
                    progress(index, len(cells.row_spans))

        with ExitStack() as files:
            strips = generate_label_strips(files)
            labels = self.stack_label_strips(strips, cells.bounds)
            x, pos, pairs, pair_attr = (output.finish() for output in outputs)
        if len(x) and not settings.connects_adjacent_regions:
            local_pos = pos - np.array([cells.bounds.left, cells.bounds.top], np.float32)
            adjacency = pairs, pair_attr[:, 0].astype(np.int32), np.array([0, len(pairs)])
            pairs, lengths, offsets = build_edges([labels], local_pos, *adjacency, settings)
            pair_attr = compute_pair_features(x, self._builder.channels, pairs, lengths, offsets)
        sizes = np.array([[len(x), len(pairs), *self.bounds.shape]], np.int64)
        graphs = GraphSet(GraphArrays(x, pos, pairs, pair_attr, NO_LABELS, sizes), graph_settings)
        return WindowGraph(cells.bounds, graphs, labels, preview_strips)

    def stack_label_strips(self, strips: Iterator[np.ndarray], box: Box) -> LabelMap:
        """Return the label map of ``box``, which is kept on disk if it is large."""
        is_large = self.source.is_large and box.area > MAX_IN_MEMORY_LABELS
        return RunLengthArray(strips) if is_large else np.vstack([*strips])

    def read_spectra(self, box: Box) -> PixelSpectra:
        """Return the band values of the valid pixels of ``box``, on the scale of node features."""
        values, pixels, valid = self.read_box(box)
        valid = np.ones(box.shape, bool) if valid is None else valid
        spectra = self.scaling.normalize_values(values[0][valid].astype(np.float32))
        return PixelSpectra(spectra, valid, self._subsample_preview(pixels[0], box))

    def read_preview_strips(self) -> list[np.ndarray]:
        boxes = self.bounds.iter_strips(MAX_PREVIEW_PIXELS)
        return [self._subsample_preview(self.read_box(box)[1][0], box) for box in boxes]

    def release_patches(self) -> None:
        if self._patches:
            self._patches.release_windows()

    def read_overview(self, halvings: int) -> Window:
        """Return the segmentation's input, downsampled by up to ``2**halvings``."""
        width = max(self.bounds.right >> halvings, 1)
        level = self.source.open_coarsest_level(width)
        halvings = int(math.log2(level.shape[1] / width))
        return self._builder.compute_overview(level, self.scaling, halvings)

    def read_box(self, box: Box) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return what `GraphBuilder.read_box` does, with only the tissue valid."""
        values, pixels, valid = self._builder.read_box(self.source, self.scaling, box)
        if self._tissue is None:
            return values, pixels, valid
        rows, columns = compute_nearest_indices(*box.ranges, self._tissue.shape, self.bounds.shape)
        is_tissue = self._tissue.take(rows, axis=0).take(columns, axis=1)
        return values, pixels, is_tissue if valid is None else valid & is_tissue

    def _subsample_preview(self, pixels: np.ndarray, box: Box) -> np.ndarray:
        step = math.ceil(math.sqrt(self.source.area / MAX_PREVIEW_PIXELS))
        return pixels[-box.top % step :: step, ::step].copy()

    def _build_whole_image(
        self, settings: GraphSettings, graph_settings: GraphSettings
    ) -> WindowGraph:
        builder = GraphBuilder(settings, self.threads)
        batch = ImageBatch.from_sources([self.source])
        pixels, (labels,), arrays = builder.build_graphs(batch, self.scaling)
        assert arrays is not None
        arrays = arrays._replace(x=self._append_patches(arrays.x, self.bounds, labels))
        return WindowGraph(self.bounds, GraphSet(arrays, graph_settings), labels, [pixels[0]])

    def _append_patches(self, x: np.ndarray, box: Box, labels: LabelMap) -> np.ndarray:
        return (
            np.hstack([x, pool_patches(labels, len(x), self._patches, box)]) if self._patches else x
        )

    def _iter_bands(self, cells: TileGrid, settings: GraphSettings) -> Iterator[_Band]:
        """Build each row of cells, on its own thread if there are enough and they are in memory."""
        rows = list(cells.iter_rows())
        is_by_row = (
            len(rows) >= 2 * self.threads
            and isinstance(self.source, ArraySource)
            and not self.settings.mask
        )
        row_threads, band_threads = (self.threads, 1) if is_by_row else (1, self.threads)
        bands = map_in_order(
            partial(self._build_band, settings=settings, threads=band_threads), rows, row_threads
        )
        for row, band in zip(rows, bands, strict=True):
            yield band._replace(x=self._append_patches(band.x, row.bounds, band.labels))

    def _build_band(self, cells: TileGrid, settings: GraphSettings, threads: int) -> _Band:
        """Grow the regions of one row of cells, and measure them together."""
        box, builder = cells.bounds, self._builder
        # Texture features read one pixel beyond a region.
        padded = box.expand(1).intersect(self.bounds)
        values, pixels, valid = self.read_box(padded)

        def grow_cell(index: tuple[slice, slice]) -> tuple[np.ndarray | int, int]:
            mask = (
                None if valid is None or valid[index].all() else np.ascontiguousarray(valid[index])
            )
            if mask is not None and not mask.any():
                return 0, 0
            return grow_regions(
                as_read_only(pixels[:, *index]), settings, mask, threads=cell_threads
            )

        indices = [cell.to_slices(padded) for cell in cells.iter_tiles()]
        cell_threads = threads if len(indices) == 1 else 1
        results = map_on_shared_pool(grow_cell, indices, min(threads, len(indices)))
        offsets = np.cumsum([0, *(count for _, count in results)], dtype=np.int32)
        count = int(offsets[-1])
        # The padding is one more region, which is measured and then dropped.
        labels = np.full((1, *padded.shape), count, np.int32)
        for index, (cell_labels, _), offset in zip(indices, results, offsets, strict=False):
            np.add(cell_labels, offset, out=labels[:, *index])
        if valid is not None:
            labels[0][~valid] = -1
        feature_pixels = self.scaling.quantize_for_features(values, pixels)
        sums, pairs, lengths, _ = sum_regions(
            feature_pixels, labels, count + 1, settings, threads, box.ranges[0], padded.top
        )
        mean_area = (settings.region_size or 1) ** 2
        x, pos = builder.compute_nodes(
            sums[:, :count], self.bounds.shape, self.scaling, padded.left, mean_area
        )
        labels, is_kept = labels[0][box.to_slices(padded)], pairs[:, 1] < count
        preview = self._subsample_preview(pixels[0][box.to_slices(padded)], box)
        return _Band(labels, x, pos, pairs.compress(is_kept, axis=0), lengths[is_kept], preview)

    @cached_property
    def _tissue(self) -> np.ndarray | None:
        """The tissue mask of the whole image at a low resolution, if the settings ask for one."""
        if not (settings := self._builder.settings).mask:
            return None
        area = self.source.area
        min_halvings = math.ceil(math.log(area / MAX_TISSUE_PIXELS, 4))
        overview, valid = self.read_overview(max(count_halvings(settings, area), min_halvings))
        pixel_size = self.source.pixel_size or settings.pixel_size or DEFAULT_PIXEL_SIZE_MICRONS
        pixel_size *= self.bounds.right / overview.shape[1]
        region_count = settings.count_regions(area)
        return find_tissue(overview, valid, region_count, pixel_size, settings.algorithm_version)


def _offset_labels(labels: np.ndarray, offset: int) -> np.ndarray:
    if not offset or labels.min() >= 0:
        return labels + offset if offset else labels
    return np.add(labels, offset, out=labels.copy(), where=labels >= 0)


def _connect_band(
    previous: _Band | None, band: _Band, channel_count: int, settings: GraphSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of ``band`` and their attributes. Nodes of ``previous`` are negative."""
    x, pairs, lengths, shift = band.x, band.pairs, band.lengths, 0
    if previous:
        shift = len(previous.x)
        seam = np.stack([previous.labels[-1], _offset_labels(band.labels[0], shift)])
        seam_pairs, seam_lengths, _ = find_adjacent_pairs(
            seam[None], seam.shape[1], corners=settings.edges == "voronoi", rows=range(1)
        )
        crosses = seam_pairs[:, 1] >= shift
        x = np.concatenate([previous.x, x])
        pairs = np.concatenate([seam_pairs[crosses], pairs + np.int32(shift)])
        lengths = np.concatenate([seam_lengths[crosses], lengths])
    pair_attr = compute_pair_features(x, channel_count, pairs, lengths, np.array([0, len(pairs)]))
    return pairs - np.int32(shift), pair_attr
