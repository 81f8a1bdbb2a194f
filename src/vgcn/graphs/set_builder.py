"""Construction of the graphs of many images, in batches on a thread pool."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from os import fspath
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vgcn._threads import map_in_order
from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.graphs.arrays import GraphArrays, concatenate_graph_arrays
from vgcn.graphs.backbone_features import resolve_backbone
from vgcn.graphs.builder import GraphBuilder, ImageBatch
from vgcn.graphs.pooling import LabelMap, compute_strip_fractions
from vgcn.graphs.records import make_records
from vgcn.graphs.source_cache import ACTIVE_CACHE, SourceCache
from vgcn.io.errors import PixelError, UnreadableFileError, get_image_name
from vgcn.io.images import ImageLike
from vgcn.io.preprocessing import PixelFormatMismatchError, open_preprocessed_image
from vgcn.io.scaling import choose_scaling
from vgcn.io.source import ImageInfo, ImageSource
from vgcn.io.stats import PixelStats, count_channels
from vgcn.io.value_ranges import choose_pixel_format
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.inputs import DEFAULT_READ_OPTIONS, INPUT_KEYS, ReadOptions
from vgcn.storage import mapped
from vgcn.storage.files import is_path

ProgressCallback = Callable[[int, int], None]  # Called with the completed count and the total.
type ImageSequence = np.ndarray | Sequence[ImageLike]  # NxHxWxC, or HxWxC arrays and files.
MAX_BATCH_VALUES = 2**18  # Amortises the overhead of a kernel call, and fits in the CPU cache.
FORMAT_SAMPLE_SIZE = 64  # Images from which the pixel format is inferred.
MAX_RASTERIZED_PIXELS = 2**24  # Annotation pixels that are in memory at a time.


class UnsampledFormatError(Exception):
    """The image at index ``args[0]`` has a channel count or dtype that the sample lacked."""


class IndexedBatch(NamedTuple):
    """Consecutive images that are built in one call. An annotated image has its own batch."""

    start: int  # The index of the first image.
    images: ImageBatch
    pixel_sizes: list[float]
    first_source: ImageSource | None = None


@dataclass
class SetBuilder:
    """Builds the graphs of a set or a shard, and collects the errors of invalid images."""

    images: ImageSequence
    settings: GraphSettings
    masks: Sequence[object] | None = None  # One per image. A shared mask is in ``read_options``.
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    keep_labels: bool = False
    keeps_records: bool = True
    is_format_inferred: bool = False  # Whether `infer_pixel_format` chose a provisional format.
    # Called before segmentation with a batch's pixels and the index of its first image.
    pixel_transform: Callable[[np.ndarray, int], np.ndarray] | None = None
    index_offset: int = 0  # The index of the first image in the whole set.
    annotated_dataset: AnnotatedDataset | None = None  # The source of the class fractions.
    labels: np.ndarray | Sequence[ArrayLike] | None = None  # One user label map per image.
    seeds: np.ndarray | Sequence[ArrayLike] | None = None  # One array of seeds per image.
    extractor: FeatureExtractor | None = None  # By default, `open_backbone` makes one.
    source_cache: SourceCache | None = field(default_factory=ACTIVE_CACHE.get)
    errors: dict[int, str] = field(default_factory=dict)  # Messages by index in the whole set.
    # The index and source of the first image that was opened, cached to avoid decoding it again.
    _first_opened: tuple[int, ImageSource] | None = field(default=None, init=False)

    def infer_pixel_format(
        self, train_indices: np.ndarray, outlier_indices: list[int], threads: int
    ) -> None:
        """Infer the pixel format from a sample of ``train_indices``, plus ``outlier_indices``.

        Reading every file would double the decoding time. Instead, `build_arrays` raises
        `UnsampledFormatError` for an image that does not match, and the caller adds it as an
        outlier.
        """
        if self.is_format_inferred and self.settings.pretrained:
            # The backbone's bands may have been chosen for a greyscale format.
            self.settings, self.extractor = replace(self.settings, pretrained=None), None
        self.settings = self.settings.with_pixel_format(None)
        self.is_format_inferred = True
        sample = train_indices[:: math.ceil(len(train_indices) / FORMAT_SAMPLE_SIZE) or 1].tolist()
        name_by_channel_count: dict[int, str] = {}
        observations: list[tuple[PixelStats, ImageInfo]] = []
        for index, source in self._open_images(dict.fromkeys(sample + outlier_indices), threads):
            with self._record_errors(index):
                stats = PixelStats.from_source(source)
                name_by_channel_count.setdefault(count_channels(source), self._get_name(index))
                # An outlier can be a test image, so it only sets the range of a new dtype family.
                if index in sample or all(
                    stats.dtype_family != other.dtype_family for other, _ in observations
                ):
                    observations.append((stats, source.info))
                if stats.dtype_family == "uint8" and not outlier_indices:
                    break  # The value range of uint8 is fixed.
        self.settings = self.settings.with_pixel_format(
            choose_pixel_format(
                choose_channel_count(name_by_channel_count), observations, self.settings.value_range
            )
        )

    def open_backbone(self, threads: int) -> None:
        """Configure the backbone of the settings, if any, for the first valid image."""
        if (
            self.settings.backbone
            and not self.extractor
            and (first := next(self._open_images(range(len(self.images)), threads), None))
        ):
            self.settings = resolve_backbone(self.settings, first[1])
            self.extractor = FeatureExtractor.from_settings(self.settings)

    def build_arrays(
        self, threads: int, progress: ProgressCallback | None = None
    ) -> GraphArrays | None:
        """Build the graph of every valid image. Return None if there is none."""
        count = len(self.images)
        self.errors.clear()
        if (first := next(self._open_images(range(count), threads), None)) is None:
            return None
        step = min(_compute_batch_size(first[1]), math.ceil(count / threads))
        chunks = [range(start, min(start + step, count)) for start in range(0, count, step)]
        # Large images are processed sequentially, which bounds the memory.
        max_workers = self.extractor.count_workers(threads) if self.extractor else threads
        worker_count = 1 if first[1].is_large else min(max_workers, len(chunks))
        worker_threads = max(threads // worker_count, 1)

        def build_chunk(chunk: range) -> list[GraphArrays]:
            parts = [
                part
                for batch in self._generate_batches(chunk, worker_threads)
                for part in self._try_build_batch(batch, worker_threads)
            ]
            if isinstance(self.images, np.ndarray):
                mapped.release_pages(self.images)
            return parts

        def generate_parts() -> Iterator[GraphArrays]:
            for chunk, parts in zip(
                chunks, map_in_order(build_chunk, chunks, worker_count), strict=True
            ):
                yield from parts
                if progress:
                    progress(chunk.stop, count)

        return concatenate_graph_arrays(generate_parts(), count)

    def _try_build_batch(self, batch: IndexedBatch, threads: int) -> list[GraphArrays]:
        """Build ``batch``. On a `PixelError`, retry each image to identify the invalid ones."""
        start, (pixels, _, _), pixel_sizes, _ = batch
        with self._record_errors(start) if len(pixel_sizes) == 1 else suppress(PixelError):
            return [self._build_batch(batch, threads)]
        if len(pixel_sizes) == 1 or isinstance(pixels, ImageSource):
            return []
        return [
            part
            for i, pixel_size in enumerate(pixel_sizes)
            for part in self._try_build_batch(
                IndexedBatch(start + i, ImageBatch(pixels[i : i + 1]), [pixel_size]), threads
            )
        ]

    def _build_batch(self, batch: IndexedBatch, threads: int) -> GraphArrays:
        start, images, pixel_sizes, source = batch
        images, user_labels = (
            (images, None) if self.labels is None else images.apply_label_map(self.labels[start])
        )
        stats = images.compute_stats()
        if (
            self.is_format_inferred
            and self.settings.pixel_format
            and not self.settings.pixel_format.get_value_range(stats.dtype_family)
        ):
            raise PixelFormatMismatchError
        builder = GraphBuilder(self.settings, threads, extractor=self.extractor)
        if transform := self.pixel_transform:
            builder.pixel_transform = lambda pixels: transform(pixels, start)
        scaling = choose_scaling(stats, self.settings, self.read_options.value_range)
        pixels, labels, arrays = builder.build_graphs(
            images, scaling, None if self.seeds is None else self.seeds[start], user_labels
        )
        assert arrays is not None
        if self.keeps_records:
            peaks = scaling.compute_peaks(stats.extents)
            records = make_records(pixels, images.valid, pixel_sizes, peaks)
            arrays = arrays._replace(records=records)
        if self.annotated_dataset and source:
            arrays = arrays._replace(
                class_fractions=_compute_annotation_fractions(
                    self.annotated_dataset, start, source, labels[0], len(arrays.x)
                )
            )
        if self.keep_labels:
            return arrays._replace(labels=np.ravel(labels[0] if len(labels) == 1 else labels))
        return arrays

    def _generate_batches(self, chunk: range, threads: int) -> Iterator[IndexedBatch]:
        """Group the images of ``chunk`` into runs of equal shape and dtype without masks."""
        can_batch = self.settings.has_fixed_region_count and all(
            per_image is None
            for per_image in (self.masks, self.annotated_dataset, self.labels, self.seeds)
        )
        if can_batch and isinstance(self.images, np.ndarray) and self._is_unchanged(self.images):
            pixel_sizes = [self.read_options.mpp or 0.0] * len(chunk)
            pixels = self.images[chunk.start : chunk.stop]
            yield IndexedBatch(chunk.start, ImageBatch(pixels), pixel_sizes)
            return

        def get_batch_key(item: tuple[int, tuple[int, ImageSource]]) -> Hashable:
            position, (index, source) = item
            if can_batch and not source.is_large and source.read().valid is None:
                # index - position changes after a skipped image, which keeps a batch consecutive.
                return index - position, source.shape, source.dtype
            return index

        for _, group in groupby(enumerate(self._open_images(chunk, threads)), get_batch_key):
            opened_images = (indexed_source for _, indexed_source in group)
            for start, first in opened_images:
                remainder = islice(opened_images, _compute_batch_size(first) - 1)
                sources = [first, *(source for _, source in remainder)]
                pixel_sizes = [source.pixel_size or 0 for source in sources]
                yield IndexedBatch(start, ImageBatch.from_sources(sources), pixel_sizes, first)

    def _is_unchanged(self, images: np.ndarray) -> bool:
        """Return whether preprocessing left the first image as an unmasked view of ``images``."""
        if not self._first_opened or self._first_opened[1].is_large:
            return False
        pixels, valid = self._first_opened[1].read()
        return valid is None and np.may_share_memory(pixels, images)

    def _open_images(
        self, indices: Iterable[int], threads: int
    ) -> Iterator[tuple[int, ImageSource]]:
        """Yield (index, preprocessed source), recording and skipping the invalid images."""
        for index in indices:
            if self._first_opened and self._first_opened[0] == index:
                yield self._first_opened
                continue
            with self._record_errors(index):
                source = self._open_image(index, threads)
                self._first_opened = self._first_opened or (index, source)
                yield index, source

    def _open_image(self, index: int, threads: int) -> ImageSource:
        image, options, cache = self.images[index], self.read_options, self.source_cache
        options = options if self.masks is None else options._replace(mask=self.masks[index])
        key = None
        if cache and is_path(image) and options.mask is None:
            key = fspath(image), options, *(getattr(self.settings, name) for name in INPUT_KEYS)
            if key in cache.sources:
                return cache.sources[key]
        source = open_preprocessed_image(image, self.settings, options, threads, -1)
        if self.pixel_transform or self.settings.own_regions or not source.is_large:
            source = source.load_into_memory()
        if cache and key:
            cache.add_source(key, source)
        return source

    @contextmanager
    def _record_errors(self, index: int) -> Iterator[None]:
        """Suppress a `ValueError` for the image at ``index``, and store its message in `errors`."""
        try:
            yield
        except UnreadableFileError as error:
            prefix = "" if is_path(self.images[index]) else f"{self._get_name(index)}: "
            self.errors[self.index_offset + index] = f"{prefix}{error}"
        except ValueError as error:
            if self.is_format_inferred and isinstance(error, PixelFormatMismatchError):
                raise UnsampledFormatError(self.index_offset + index) from None
            separator = " " if isinstance(error, PixelError) else ": "
            self.errors[self.index_offset + index] = f"{self._get_name(index)}{separator}{error}"

    def _get_name(self, index: int) -> str:
        return get_image_name(self.images[index], self.index_offset + index)


def choose_channel_count(name_by_channel_count: dict[int, str]) -> int:
    """Return the channel count of a set, given the name of an image with each count."""
    if len(name_by_channel_count) > 1 and name_by_channel_count.keys() != {1, 3}:
        examples = ", ".join(
            f"{name} has {count}" for count, name in sorted(name_by_channel_count.items())
        )
        raise ValueError(
            f"The images differ in their number of channels: {examples}. Only greyscale and "
            "RGB can be mixed, so convert or remove the others."
        )
    return max(name_by_channel_count, default=1)


def _compute_annotation_fractions(
    dataset: AnnotatedDataset, index: int, source: ImageSource, regions: LabelMap, region_count: int
) -> np.ndarray:
    """Rasterise annotation ``index`` in strips, and return the class fractions of ``regions``."""
    height, width, _ = source.shape
    rasterize_window = dataset.annotations[index].rasterize_window
    step = max(MAX_RASTERIZED_PIXELS // width, 1)
    strips = (
        (regions[rows], rasterize_window(source, range(height)[rows], range(width)).labels)
        for rows in (slice(top, top + step) for top in range(0, height, step))
    )
    return compute_strip_fractions(strips, region_count, len(dataset.legend.classes))


def _compute_batch_size(source: ImageSource) -> int:
    return max(1, MAX_BATCH_VALUES // math.prod(source.shape))
