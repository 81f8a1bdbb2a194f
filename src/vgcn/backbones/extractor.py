"""A backbone's features for any part of an image, by sliding-window inference with blending."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol, Self

import numpy as np
from PIL import Image
from xxhash import xxh3_64_hexdigest

from vgcn._threads import map_in_order
from vgcn.backbones.cache import load_or_compute_features
from vgcn.backbones.fetch import open_backbone
from vgcn.backbones.runtime import Backbone
from vgcn.settings.backbones import BackboneConfig
from vgcn.settings.graphs import GraphSettings
from vgcn.storage.run_length_encoding import RunLengthArray
from vgcn.tiling import Box, TileGrid, compute_blend_weights

WINDOW_OVERLAP = 2  # In patches.
SAMPLED_ROW_COUNT = 16  # The rows of a window that are searched first for a region.
MAX_RETAINED_BYTES = 2**29  # Of one image's window features.
DEVICE_WORKERS_PER_CORE = 4  # The workers that wait for a GPU make up its next batch.
MAX_DEVICE_WORKERS = 64

# The backbones of the models in this process, by name, revision and feature width. A model's
# `settings_` only name its backbone, and this lets them build graphs without a download.
MODEL_BACKBONES: dict[tuple[str | None, str, int], Backbone] = {}


class WindowFeatures(NamedTuple):
    summary: np.ndarray  # The token and the mean patch, as 2xF.
    columns: np.ndarray  # A row for each patch, after any projection.


class WindowRunner(Protocol):
    """A replacement for ONNX Runtime, on another device."""

    max_batch_pixels: int

    def allocate_windows(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an uninitialized uint8 array that the device can read asynchronously."""

    def embed_windows(self, extractor: FeatureExtractor, windows: np.ndarray) -> np.ndarray | None:
        """Implement `FeatureExtractor.embed_windows`, or return None after any failure."""

    def extract_features(
        self, extractor: FeatureExtractor, windows: Sequence[np.ndarray]
    ) -> list[WindowFeatures] | None:
        """Implement `FeatureExtractor.extract_features`, or return None to leave it to the CPU."""


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """A backbone, how it is applied, and the projection of its patches.

    Attributes:
        projection: An affine matrix from a patch to a node's columns, with the bias as its last
            row. It has no columns if only image embeddings are needed. None keeps raw patches.
        uses_cache: Whether the backbone's outputs on the CPU are kept in the disk cache.
        runner: What runs the backbone on a GPU. It is never saved.
    """

    backbone: Backbone
    config: BackboneConfig
    projection: np.ndarray | None = None
    uses_cache: bool = False
    runner: WindowRunner | None = None

    @classmethod
    def from_settings(cls, settings: GraphSettings, *, uses_cache: bool = False) -> Self:
        """Open the backbone that resolved ``settings`` name, with no projection."""
        if not (config := settings.pretrained) or not settings.backbone:
            raise ValueError("The settings have no backbone.")
        backbone = MODEL_BACKBONES.get((settings.backbone, config.revision, config.feature_width))
        backbone = backbone or open_backbone(settings.backbone, config.revision)
        return cls(backbone, config, None, uses_cache)

    def without_columns(self) -> Self:
        """Return an extractor that computes only each image's embedding."""
        return replace(self, projection=np.empty((self.config.feature_width + 1, 0), np.float32))

    def apply_to_settings(self, settings: GraphSettings) -> GraphSettings:
        """Return ``settings`` as the graphs that this extractor fills carry them."""
        return replace(settings, pretrained=self.output_config)

    @cached_property
    def output_config(self) -> BackboneConfig:
        """The configuration of the graphs that this extractor fills."""
        if self.projection is None:
            return self.config.with_columns(self.config.feature_width)
        digest = xxh3_64_hexdigest(self.projection.data) if self.projection.size else ""
        return self.config.with_columns(self.projection.shape[1], digest)

    @property
    def window_patch_count(self) -> int:
        """The patches along a side of a whole image, or at most of a window."""
        side = self.backbone.side or self.config.input_side
        return max(round(side / self.backbone.stride), WINDOW_OVERLAP + 1)

    def extract_features(self, windows: Sequence[np.ndarray], threads: int) -> list[WindowFeatures]:
        """Run the backbone on HxWx3 uint8 ``windows``. This is thread-safe."""
        if self.runner and (results := self.runner.extract_features(self, windows)):
            return results
        extract = partial(_extract_on_cpu, self, threads if len(windows) == 1 else 1)
        return list(map_in_order(extract, windows, threads))

    def embed_windows(self, windows: np.ndarray, threads: int) -> np.ndarray:
        """Return the float16 token and mean patch of NxHxWx3 ``windows``. This is thread-safe."""
        if self.runner and (embeddings := self.runner.embed_windows(self, windows)) is not None:
            return embeddings
        summaries = [result.summary for result in self.extract_features(list(windows), threads)]
        return np.array(summaries, np.float16).reshape(-1, 2 * self.config.feature_width)

    def count_workers(self, threads: int) -> int:
        """Return how many images to process at a time on ``threads`` cores."""
        return (
            max(min(DEVICE_WORKERS_PER_CORE * threads, MAX_DEVICE_WORKERS), threads)
            if self.runner
            else threads
        )


class PatchGrid:
    """The patch features of one image, computed window by window when they are first needed.

    The windows depend only on the image's shape, so a patch has the same features in any request.

    Args:
        read_pixels: Returns the HxWxC uint8 or uint16 pixels of a box of the image.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        image_shape: tuple[int, ...],
        read_pixels: Callable[[Box], np.ndarray],
        threads: int,
    ) -> None:
        self._extractor, self._read_pixels, self._threads = extractor, read_pixels, threads
        self.image_shape = image_shape[:2]
        axes = (_place_windows(length, extractor) for length in self.image_shape)
        self.shape, self._window_shape, starts = zip(*axes, strict=True)
        self.windows = TileGrid.from_starts(starts, self._window_shape)
        self._patch_shape = np.divide(self.image_shape, self.shape)  # In image pixels.
        self._columns: dict[Box, np.ndarray] = {}
        self._embeddings: list[np.ndarray] = []

    @property
    def embedding(self) -> np.ndarray:
        """The mean token and then the mean patch of the windows so far, in float16."""
        return np.mean(self._embeddings, axis=0).astype(np.float16).ravel()

    def release_windows(self) -> None:
        self._columns.clear()

    def compute_patches(self, box: Box, labels: np.ndarray | RunLengthArray) -> np.ndarray:
        """Return the HxWxD columns of the patches that the pixels of ``box`` touch.

        ``labels`` is the label map of ``box``. Windows that contain no region are skipped.
        """
        patches = self.get_patch_box(box)
        sums = np.zeros((*patches.shape, self._extractor.output_config.column_count), np.float32)
        weight_sums = np.zeros((*patches.shape, 1), np.float32)
        weights = compute_blend_weights(self._window_shape, WINDOW_OVERLAP)[..., None]
        for row in self.windows.select_tiles(patches).iter_rows():
            windows = self._filter_occupied(list(row.iter_tiles()), box, labels)
            self._run_windows([window for window in windows if window not in self._columns])
            for window in windows:
                shared = window.intersect(patches)
                source, target = shared.to_slices(window), shared.to_slices(patches)
                sums[target] += weights[source] * self._columns[window][source]
                weight_sums[target] += weights[source]
            while len(self._columns) * weights.nbytes * sums.shape[2] > MAX_RETAINED_BYTES:
                del self._columns[next(iter(self._columns))]
        sums /= np.maximum(weight_sums, 1)
        return sums

    def _get_extent(self, window: Box) -> np.ndarray:
        """Return the fractional image coordinates of a window's two corners, as rows of (y, x)."""
        return np.minimum(np.reshape(window, (2, 2)) * self._patch_shape, self.image_shape)

    def get_patch_box(self, box: Box) -> Box:
        """Return the patches that a box of the image's pixels touches."""
        first = np.multiply(box[:2], self.shape) // self.image_shape
        stop = -(-np.multiply(box[2:], self.shape) // self.image_shape)
        return Box(*first.tolist(), *stop.tolist())

    def get_pixel_box(self, window: Box) -> Box:
        """Return the pixels of the image that a box of patches touches."""
        start, stop = self._get_extent(window)
        return Box(*map(int, start), *map(math.ceil, stop))

    def _filter_occupied(
        self, windows: list[Box], box: Box, labels: np.ndarray | RunLengthArray
    ) -> list[Box]:
        """Return those of one row of ``windows`` that contain a region of ``labels``."""
        indices = [self.get_pixel_box(window).intersect(box).to_slices(box) for window in windows]
        rows = indices[0][0]
        step = max((rows.stop - rows.start) // SAMPLED_ROW_COUNT, 1)
        for sampled_rows in (slice(rows.start, rows.stop, step), rows):
            has_region = (labels[sampled_rows] >= 0).any(axis=0)
            if all(is_occupied := [has_region[columns].any() for _, columns in indices]):
                break
        return [window for window, keep in zip(windows, is_occupied, strict=True) if keep]

    def read_window(self, window: Box) -> np.ndarray:
        """Return the HxWx3 uint8 input of the backbone for one of `windows`."""
        box = self.get_pixel_box(window)
        return self._resize_window(self._read_pixels(box), box, window)

    def _run_windows(self, windows: list[Box]) -> None:
        """Run the backbone on some windows of one row, and retain their results."""
        if not windows:
            return
        strip = self.get_pixel_box(Box(*windows[0][:2], *windows[-1][2:]))
        resize_window = partial(self._resize_window, self._read_pixels(strip), strip)
        inputs = list(map_in_order(resize_window, windows, self._threads))
        results = self._extractor.extract_features(inputs, self._threads)
        for window, features in zip(windows, results, strict=True):
            self._retain_window(window, features)

    def _retain_window(self, window: Box, features: WindowFeatures) -> None:
        self._columns[window] = features.columns.reshape(*window.shape, features.columns.shape[1])
        self._embeddings.append(features.summary)

    def _resize_window(self, strip_pixels: np.ndarray, strip: Box, window: Box) -> np.ndarray:
        extractor, box = self._extractor, self.get_pixel_box(window)
        pixels = to_rgb_pixels(strip_pixels[box.to_slices(strip)], extractor.config.rgb_channels)
        (top, left), (bottom, right) = (self._get_extent(window) - box[:2]).tolist()
        height, width = (count * extractor.backbone.stride for count in window.shape)
        resized = Image.fromarray(pixels).resize(
            (width, height), Image.Resampling.BICUBIC, (left, top, right, bottom), reducing_gap=2.0
        )
        return np.asarray(resized)


def run_whole_images(grids: Sequence[PatchGrid]) -> None:
    """Run the backbone on several images as one batch, if it sees each of them in one window."""
    if (extractor := grids[0]._extractor).config.scale is None:
        inputs = [grid.read_window(grid.windows.bounds) for grid in grids]
        results = extractor.extract_features(inputs, grids[0]._threads)
        for grid, features in zip(grids, results, strict=True):
            grid._retain_window(grid.windows.bounds, features)


def _place_windows(length: int, extractor: FeatureExtractor) -> tuple[int, int, list[int]]:
    """Return, in patches along an axis of ``length`` pixels: its size, a window's, and the starts.

    Sizes are even, since each new window shape costs as much as several windows.
    """
    config = extractor.config
    stride = extractor.backbone.stride
    fixed_side = extractor.backbone.side
    max_size = extractor.window_patch_count
    if config.scale is None:
        return max_size, max_size, [0]
    total = max(2 * round(length * config.scale / stride / 2), max_size if fixed_side else 2)
    count = max(math.ceil((total - WINDOW_OVERLAP) / (max_size - WINDOW_OVERLAP)), 1)
    even_size = 2 * math.ceil((total + WINDOW_OVERLAP * (count - 1)) / count / 2)
    size = max_size if fixed_side else even_size
    return total, size, np.linspace(0, total - size, count).round().astype(int).tolist()


def to_rgb_pixels(pixels: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    """Return the ``channels`` of HxWxC uint8 or uint16 ``pixels``, as contiguous uint8."""
    if channels != (0, 1, 2) or pixels.shape[2] != 3:
        pixels = pixels.take(channels, axis=2)
    return np.ascontiguousarray(pixels >> 8 if pixels.itemsize == 2 else pixels, np.uint8)


def _extract_on_cpu(
    extractor: FeatureExtractor, threads: int, pixels: np.ndarray
) -> WindowFeatures:
    rows = _run_backbone(extractor, pixels, threads)
    if not extractor.output_config.column_count:
        patch_count = pixels[..., 0].size // extractor.backbone.stride**2
        return WindowFeatures(_summarise_rows(rows), np.empty((patch_count, 0), np.float32))
    projection = extractor.projection
    columns = rows[1:] if projection is None else apply_affine(rows[1:], projection)
    return WindowFeatures(_summarise_rows(rows), columns)


def _run_backbone(extractor: FeatureExtractor, pixels: np.ndarray, threads: int) -> np.ndarray:
    """Return the token and the patches, or only their mean if no node needs them."""
    config = extractor.output_config
    is_dense = bool(config.column_count or config.scale)

    def compute_rows() -> np.ndarray:
        rows = extractor.backbone.run(pixels, threads)[:, : config.feature_width]
        return rows if is_dense else _summarise_rows(rows).astype(np.float16)

    key = f"{extractor.backbone.digest} {config.feature_width} {is_dense}"
    rows = (
        load_or_compute_features(pixels, key, compute_rows)
        if extractor.uses_cache
        else compute_rows()
    )
    return rows.astype(np.float32)


def _summarise_rows(rows: np.ndarray) -> np.ndarray:
    """Return the token and the mean patch, rounded to float16 as the cache stores them."""
    mean_patch = rows[1:].mean(axis=0, dtype=np.float32).astype(np.float16)
    return np.stack([rows[0], mean_patch], dtype=np.float32)


def apply_affine(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return ``rows @ matrix[:-1] + matrix[-1]`` without BLAS, whose idle threads would spin."""
    return np.einsum("ij,jk->ik", rows.astype(np.float32, copy=False), matrix[:-1]) + matrix[-1]
