"""A backbone's embeddings of whole images, which need no regions."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import batched
from os import fspath
from os.path import dirname
from typing import NamedTuple

import numpy as np

from vgcn._threads import map_in_order, map_on_shared_pool
from vgcn.backbones.extractor import FeatureExtractor, PatchGrid, to_rgb_pixels
from vgcn.datasets.samples import Dataset
from vgcn.graphs.build import ErrorCallback, report_image_errors
from vgcn.graphs.builder import GraphBuilder, ImageBatch
from vgcn.graphs.set_builder import ProgressCallback, SetBuilder
from vgcn.io.files import ImageFile
from vgcn.io.scaling import choose_scaling
from vgcn.io.sizes import compute_resize_factor
from vgcn.io.thumbnails import read_reduced_jpeg, resize_rgb
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.inputs import DEFAULT_READ_OPTIONS, ReadOptions
from vgcn.storage.files import is_path
from vgcn.storage.sidecars import may_contain_sidecars
from vgcn.tiling import Box

BATCHES_IN_FLIGHT = 3  # Threads decode one while a device runs another, and the third waits.
MIN_DECODED_FRACTION = 0.8  # Of the backbone's input side, for each side of a reduced JPEG.
JPEG_SUFFIXES = (".jpg", ".jpeg", ".JPG", ".JPEG")
CHROMA_SAMPLE_STEP = 7  # In backbone pixels.
MAX_GREY_CHROMA = 1e-3


class ImageEmbeddings(NamedTuple):
    embeddings: np.ndarray  # As in `GraphArrays`.
    is_grey: np.ndarray  # Whether each image has three channels, and they are equal.
    is_halved: np.ndarray  # Whether the embedding is of the window at half its resolution.


# From the embeddings of halved windows, to whether each of them suffices.
type AcceptCallback = Callable[[ImageEmbeddings], np.ndarray | bool]


def can_embed_without_regions(settings: GraphSettings) -> bool:
    """Return whether a backbone sees each image in one window, whatever its regions are."""
    return bool(settings.pretrained and settings.pretrained.scale is None) and not (
        settings.mask or settings.own_regions or settings.has_custom_features
    )


def embed_images(
    dataset: Dataset,
    settings: GraphSettings,
    read_options: ReadOptions,
    extractor: FeatureExtractor | None,
    threads: int,
    progress: ProgressCallback,
    on_error: ErrorCallback = None,
    accept_halved: AcceptCallback | None = None,
) -> ImageEmbeddings:
    """Embed the valid images, and report the others as `build_graph_set` does.

    With ``accept_halved``, only the images that it rejects are embedded at full resolution.
    """
    builder = _EmbeddingBuilder(
        dataset.images, settings, read_options=read_options, extractor=extractor
    )
    builder.accept_halved = accept_halved
    embeddings = builder.build_embeddings(threads, progress)
    report_image_errors(builder, dataset, on_error)
    return embeddings


class _EmbeddingBuilder(SetBuilder):
    """Computes the embeddings of graphs whose settings pass `can_embed_without_regions`.

    On a CPU they equal those of `build_arrays`. A device would wait for Pillow, so there each image
    is resized by a kernel, and a plain JPEG is decoded at a reduced scale and resized only once.
    """

    extractor: FeatureExtractor
    accept_halved: AcceptCallback | None

    def build_embeddings(self, threads: int, progress: ProgressCallback) -> ImageEmbeddings:
        """Return the results for the valid images, and record the `errors` of the others."""
        count, runner = len(self.images), self.extractor.runner
        batch_size = max(runner.max_batch_pixels // self._side**2, 1) if runner else 1
        batches = list(batched(range(count), batch_size, strict=False))
        worker_count = min(BATCHES_IN_FLIGHT if runner else threads, len(batches))
        embed_batch = partial(self._embed_batch, threads if runner else threads // worker_count)
        self._may_contain_sidecars, parts = cache(may_contain_sidecars), []
        for batch, part in zip(
            batches, map_in_order(embed_batch, batches, worker_count), strict=True
        ):
            parts.append(part)
            progress(batch[-1] + 1, count)
        return ImageEmbeddings(*map(np.concatenate, zip(*parts, strict=True)))

    @cached_property
    def _side(self) -> int:
        return self.extractor.window_patch_count * self.extractor.backbone.stride

    @cached_property
    def _takes_plain_rgb(self) -> bool:
        """Whether preprocessing does nothing to an 8-bit photo but resize it."""
        settings, pixel_format = self.settings, self.settings.pixel_format
        return (
            self.read_options.mask is None
            and self.read_options == DEFAULT_READ_OPTIONS
            and not (settings.bands or settings.level or settings.nodata is not None)
            and pixel_format is not None
            and (pixel_format.channels, pixel_format.needs_mask) == (3, False)
            and pixel_format.value_ranges == (("uint8", 0, 255),)
            and self.extractor.config.rgb_channels == (0, 1, 2)
        )

    def _embed_batch(self, threads: int, indices: tuple[int, ...]) -> ImageEmbeddings:
        extractor, shape = self.extractor, (len(indices), self._side, self._side, 3)
        runner = extractor.runner
        windows = runner.allocate_windows(shape) if runner else np.empty(shape, np.uint8)
        is_valid = map_on_shared_pool(
            lambda row: self._read_window(indices[row], windows[row]),
            range(len(indices)),
            min(threads, len(indices)),
        )
        windows = windows if all(is_valid) else windows[is_valid]
        is_rgb = GraphBuilder(self.settings).channels == 3
        is_grey = is_rgb & (_measure_chromas(windows) < MAX_GREY_CHROMA)
        first_windows = _halve_windows(windows) if self.accept_halved else windows
        is_halved = np.zeros(len(windows), bool)
        result = ImageEmbeddings(
            extractor.embed_windows(first_windows, threads), is_grey, is_halved
        )
        if self.accept_halved:
            is_halved[:] = self.accept_halved(result)
            result.embeddings[~is_halved] = extractor.embed_windows(windows[~is_halved], threads)
        return result

    def _read_window(self, index: int, window: np.ndarray) -> bool:
        """Fill ``window`` with the backbone's input, and return whether the image is valid."""
        extractor = self.extractor
        if extractor.runner and (pixels := self._read_jpeg(self.images[index])) is not None:
            resize_rgb(pixels, window)
            return True
        for _, source in self._open_images([index], 1):
            with self._record_errors(index):
                stats = ImageBatch.from_sources([source]).compute_stats()
                scaling = choose_scaling(stats, self.settings, self.read_options.value_range)
                read_box = partial(GraphBuilder(self.settings).read_masked_pixels, source, scaling)
                if extractor.runner:
                    pixels = read_box(Box.from_shape(source.shape))
                    resize_rgb(to_rgb_pixels(pixels, extractor.config.rgb_channels), window)
                else:
                    patches = PatchGrid(extractor, source.shape, read_box, 1)
                    window[:] = patches.read_window(patches.windows.bounds)
                return True
        return False

    def _read_jpeg(self, image: object) -> np.ndarray | None:
        """Return the pixels of a JPEG file that needs no preprocessing, or None."""
        if not (self._takes_plain_rgb and is_path(image)):
            return None
        if (path := fspath(image)).endswith(JPEG_SUFFIXES):
            with suppress(ValueError):  # The general reader reports an invalid sidecar.
                if not (
                    self._may_contain_sidecars(dirname(path))  # noqa: PTH120 - Faster than `Path`.
                    and ImageFile(path).has_sidecar()
                ):
                    min_side = MIN_DECODED_FRACTION * self._side
                    return read_reduced_jpeg(path, min_side, self._is_detail_kept)
        return None

    def _is_detail_kept(self, height: int, width: int) -> bool:
        """Return whether resizing to the working size removes no detail that the backbone sees."""
        factor = compute_resize_factor(height * width, self.settings)
        return factor >= 1 or factor * min(height, width) >= MIN_DECODED_FRACTION * self._side


def _halve_windows(windows: np.ndarray) -> np.ndarray:
    """Return the rounded means of the 2x2 blocks of NxHxWx3 ``windows``, whose sides are even."""
    rows = np.add(windows[:, ::2], windows[:, 1::2], dtype=np.uint16)
    return ((rows[:, :, ::2] + rows[:, :, 1::2] + 2) >> 2).astype(np.uint8)


def _measure_chromas(windows: np.ndarray) -> np.ndarray:
    """Return each window's RMS length of (R - G, B - G), for values in 0..1."""
    samples = windows[:, ::CHROMA_SAMPLE_STEP, ::CHROMA_SAMPLE_STEP]
    red, blue = (np.subtract(samples[..., i], samples[..., 1], dtype=np.float32) for i in (0, 2))
    return np.sqrt((red * red + blue * blue).mean(axis=(1, 2))) / 255
