"""The pipeline that builds every graph: pixels, regions, region sums, then features and edges."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vgcn.backbones.extractor import FeatureExtractor, PatchGrid, run_whole_images
from vgcn.features.blocks import get_feature_layout
from vgcn.features.measure import compute_node_features, compute_pair_features
from vgcn.graphs.arrays import NO_LABELS, GraphArrays
from vgcn.graphs.edges import build_edges
from vgcn.graphs.pooling import LabelMap, pool_patches
from vgcn.graphs.region_sums import RegionSums, drop_empty_regions, merge_sums, sum_regions
from vgcn.io.preprocessing import convert_channels
from vgcn.io.quantization import Scaling, as_read_only
from vgcn.io.source import ArraySource, ImageInfo, ImageSource, Window
from vgcn.io.stats import PixelStats
from vgcn.settings.graphs import GraphSettings
from vgcn.storage.run_length_encoding import RunLengthArray
from vgcn.superpixels.downsample import downsample_valid_pixels
from vgcn.superpixels.regions import as_label_map, grow_coarse_regions, grow_regions
from vgcn.tiling import Box


class ImageBatch(NamedTuple):
    """Images of one shape and dtype, which the kernels process in one call."""

    pixels: np.ndarray | ImageSource  # NxHxWxC, or the source of one image too large for memory.
    valid: np.ndarray | None = None  # HxW mask, only if N is 1.
    pixel_size: float | None = None  # Of the first image, in microns.

    @classmethod
    def from_sources(cls, sources: list[ImageSource]) -> ImageBatch:
        if len(sources) > 1:
            return cls(np.stack([source.read().pixels for source in sources]))
        if (source := sources[0]).is_large:
            return cls(source, None, source.pixel_size)
        pixels, valid = source.read()
        return cls(pixels[None], valid, source.pixel_size)

    def apply_label_map(self, labels: ArrayLike) -> tuple[ImageBatch, np.ndarray]:
        """Return this one-image batch masked by ``labels``, and the labels renumbered from 0."""
        label_map = as_label_map(labels, self.pixels.shape[1:], self.valid)
        return self._replace(valid=label_map >= 0 if label_map.min() < 0 else None), label_map

    def compute_stats(self) -> PixelStats:
        if isinstance(self.pixels, ImageSource):
            return PixelStats.from_source(self.pixels)
        return PixelStats.from_batch(self.pixels, self.valid)


def check_seeds(settings: GraphSettings, seeds: object, labels: object) -> None:
    """Raise `ValueError` if ``seeds`` conflicts with ``labels``, the tissue mask or the method."""
    if seeds is not None and (labels is not None or not settings.has_fixed_region_count):
        cause = f"mask={settings.mask!r}" if settings.mask else f"method={settings.method!r}"
        raise ValueError(f"Give either seeds or {cause if labels is None else 'labels'}, not both.")


class BuildResult(NamedTuple):
    """The output of `GraphBuilder.build_graphs` for a batch of N images."""

    pixels: np.ndarray  # NxHxWxC, the segmentation's input. Downsampled for a large image.
    labels: Any  # NxHxW or, for a large image, a list of one `RunLengthArray`.
    arrays: GraphArrays | None  # Without the label maps. Can be None with ``labels_only``.


@dataclass(slots=True)
class GraphBuilder:
    """Builds graphs with settings whose ``pixel_format`` is set."""

    settings: GraphSettings
    threads: int = 1  # Per image.
    labels_only: bool = False
    pixel_transform: Callable[[np.ndarray], np.ndarray] | None = None  # Precedes segmentation.
    extractor: FeatureExtractor | None = None  # Adds a backbone's features.

    @property
    def channels(self) -> int:
        assert self.settings.pixel_format is not None
        return self.settings.pixel_format.channels

    def build_graphs(
        self,
        batch: ImageBatch,
        scaling: Scaling,
        seeds: ArrayLike | None = None,
        labels: np.ndarray | None = None,
    ) -> BuildResult:
        """Build the graphs of ``batch``, which must be one image if the region count can vary."""
        values, valid, pixel_size = batch
        settings = self.settings
        if isinstance(values, ImageSource):
            return self._build_in_strips(values, scaling, pixel_size)
        values = convert_channels(values, self.channels, valid)
        pixels = scaling.quantize_for_segmentation(values)
        if self.pixel_transform:
            pixels = as_read_only(self.pixel_transform(pixels))
            scaling = scaling._replace(feature_range=None)
        shape = pixels.shape[1], pixels.shape[2]
        if settings.mask and labels is None:  # Detect tissue on a downsampled copy, as for a slide.
            image = pixels[0] if self.pixel_transform else values[0]
            source = ArraySource(ImageInfo("", shape), image, valid)
            result = self._build_in_strips(source, scaling, pixel_size)
            return result._replace(pixels=pixels, labels=np.asarray(result.labels[0])[None])
        label_maps, region_count = (
            grow_regions(pixels, settings, valid, seeds, self.threads)
            if labels is None
            else (labels[None], int(labels.max()) + 1)
        )
        if self.labels_only:
            return BuildResult(pixels, label_maps, None)
        feature_pixels = scaling.quantize_for_features(values, pixels)
        sums = sum_regions(feature_pixels, label_maps, region_count, settings, self.threads)
        arrays = self._compute_arrays(sums, label_maps, shape, scaling)
        if self.extractor:
            masked_pixels = pixels if valid is None else pixels * valid[..., None]
            readers = [partial(_crop_image, image) for image in masked_pixels]
            arrays = self._add_backbone_features(arrays, self.extractor, readers, label_maps)
        return BuildResult(pixels, label_maps, arrays)

    def _add_backbone_features(
        self,
        arrays: GraphArrays,
        extractor: FeatureExtractor,
        readers: Sequence[Callable[[Box], np.ndarray]],
        label_maps: np.ndarray | Sequence[LabelMap],
    ) -> GraphArrays:
        """Append each region's mean patch, and set each image's embedding."""
        columns, embeddings = [], []
        grids = [PatchGrid(extractor, label_maps[0].shape, read, self.threads) for read in readers]
        run_whole_images(grids)
        for patches, labels in zip(grids, label_maps, strict=True):
            box, region_count = Box.from_shape(labels.shape), len(arrays.x) // len(readers)
            columns.append(pool_patches(labels, region_count, patches, box))
            embeddings.append(patches.embedding)
            patches.release_windows()
        x = np.hstack([arrays.x, np.concatenate(columns)])
        return arrays._replace(x=x, embeddings=np.stack(embeddings))

    def _build_in_strips(
        self, source: ImageSource, scaling: Scaling, pixel_size: float | None
    ) -> BuildResult:
        """Build one graph in two passes: segment a downsampled copy, then refine and measure.

        If all pixels are valid, the graph equals the one that is built in memory.
        """
        height = source.shape[0]
        read_overview = partial(self.compute_overview, source, scaling)
        coarse = grow_coarse_regions(source.shape, read_overview, self.settings, pixel_size)
        total: RegionSums | None = None

        def generate_label_strips() -> Iterator[np.ndarray]:
            nonlocal total
            for rows in (range(height)[strip] for strip in source.list_strips()):
                # Sums need a halo of one row, and refinement needs `coarse.margin` more.
                halo = range(max(rows.start - 1, 0), min(rows.stop + 1, height))
                read_start = max(halo.start - coarse.margin, 0)
                crop = slice(halo.start - read_start, halo.stop - read_start)
                values, pixels, valid = self.read_box(
                    source, scaling, Box(read_start, 0, halo.stop + coarse.margin, source.shape[1])
                )
                labels = coarse.refine_rows(pixels[0], read_start, halo, self.threads)[None]
                if valid is not None:
                    labels[0][~valid[crop]] = -1
                part = sum_regions(
                    scaling.quantize_for_features(values[:, crop], pixels[:, crop]),
                    labels,
                    coarse.region_count,
                    self.settings,
                    self.threads,
                    rows,
                    halo.start,
                )
                # Integer sums are exact within a strip, but could overflow over the whole image.
                part = part._replace(sums=part.sums.astype(np.float64))
                total = part if total is None else merge_sums([total, part])
                yield labels[0, rows.start - halo.start : rows.stop - halo.start]

        strips = generate_label_strips()
        labels: LabelMap = RunLengthArray(strips) if source.is_large else np.vstack([*strips])
        assert total is not None
        sums, index_map = drop_empty_regions(total)
        if index_map is not None:  # Refinement left a region with only invalid pixels.
            labels = (
                labels.remap_labels(index_map)
                if isinstance(labels, RunLengthArray)
                else index_map[labels]
            )
        arrays = self._compute_arrays(sums, [labels], source.shape[:2], scaling)
        if self.extractor:
            reader = partial(self.read_masked_pixels, source, scaling)
            arrays = self._add_backbone_features(arrays, self.extractor, [reader], [labels])
        return BuildResult(coarse.image[None], [labels], arrays)

    def compute_overview(self, source: ImageSource, scaling: Scaling, halvings: int) -> Window:
        """Downsample the segmentation's input by ``2**halvings``, averaging the valid pixels."""
        parts = [
            downsample_valid_pixels(pixels[0], valid, halvings, self.threads)
            for _, pixels, valid in (
                self.read_box(source, scaling, Box(rows.start, 0, rows.stop, source.shape[1]))
                for rows in source.list_strips()
            )
        ]
        overview = as_read_only(np.concatenate([part.pixels for part in parts]))
        if all(part.valid is None for part in parts):
            return Window(overview)
        masks = [
            np.ones(pixels.shape[:2], bool) if valid is None else valid for pixels, valid in parts
        ]
        return Window(overview, np.concatenate(masks))

    def read_masked_pixels(self, source: ImageSource, scaling: Scaling, box: Box) -> np.ndarray:
        """Return the HxWxC pixels of ``box`` for a backbone, in which invalid pixels are black."""
        return self.read_box(source, scaling, box)[1][0]

    def read_box(
        self, source: ImageSource, scaling: Scaling, box: Box
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the raw values and the segmentation's input, both 1xHxWxC, and the valid mask."""
        values, valid = source.read_ranges(*box.ranges)
        values = convert_channels(values[None], self.channels, valid)
        pixels = values if self.pixel_transform else scaling.quantize_for_segmentation(values)
        return values, pixels if valid is None else as_read_only(pixels * valid[..., None]), valid

    def compute_nodes(
        self,
        sums: np.ndarray,
        shape: tuple[int, ...],
        scaling: Scaling,
        left: int = 0,
        mean_area: float = 0.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ``x`` and ``pos``. The arguments are those of `compute_node_features`."""
        layout = get_feature_layout(self.settings.features, self.channels)
        x, pos = compute_node_features(sums, shape, layout, left, mean_area)
        if scaling.segmentation_range is not None:
            layout.apply_colour_transform(
                x.reshape(*sums.shape[:2], x.shape[1]),
                *scaling.compute_gains_and_offsets(len(sums), layout.channels),
            )
        return x, pos

    def _compute_arrays(
        self,
        region_sums: RegionSums,
        labels: np.ndarray | Sequence[LabelMap],
        shape: tuple[int, ...],
        scaling: Scaling,
    ) -> GraphArrays:
        """Compute the node features, edges and edge features of a batch from its region sums."""
        x, pos = self.compute_nodes(region_sums.sums, shape, scaling)
        pairs, lengths, offsets = build_edges(
            labels, pos, region_sums.pairs, region_sums.lengths, region_sums.offsets, self.settings
        )
        pair_attr = compute_pair_features(x, self.channels, pairs, lengths, offsets)
        sizes = [
            (region_sums.sums.shape[1], stop - start, *shape)
            for start, stop in pairwise(offsets.tolist())
        ]
        return GraphArrays(x, pos, pairs, pair_attr, NO_LABELS, np.array(sizes, np.int64))


def _crop_image(image: np.ndarray, box: Box) -> np.ndarray:
    return image[box.to_slices(Box.from_shape(image.shape))]
