"""The one pass over annotated images, which decodes each once and records what is needed of it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from xxhash import xxh3_64

from vgcn._progress import open_progress_bar
from vgcn._threads import map_in_order
from vgcn.datasets.samples import Dataset
from vgcn.graphs.records import THUMBNAIL_SIDE, make_records
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.images import ImageLike
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.resample import resample_source
from vgcn.io.sizes import sample_image_sizes
from vgcn.io.source import ImageSource, Window
from vgcn.io.stats import PixelStats, count_channels
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.inputs import ReadOptions
from vgcn.training.request import TrainingRequest
from vgcn.training.window_cache import WindowCache

MAX_DECODED_AREA = 4096**2  # In pixels. A larger image is read by windows.
MAX_RETAINED_BYTES = 2**30  # Of decoded pixels. Further images are decoded again when needed.
IDENTITY_WINDOW_SIDE = 64  # In pixels.
OVERVIEW_SIDE = 256  # In pixels. An image that is not decoded gets its thumbnail from this size.
MAX_OVERVIEW_SOURCE_AREA = 2**28  # In pixels. Of a larger level, only windows are sampled.


@dataclass(frozen=True, eq=False)
class LoadedImage:
    """A preprocessed image and its statistics.

    Attributes:
        original: What the user gave.
        settings: How it was read.
        geometry: Its shape, dtype and `ImageInfo`. It has no pixels.
        identity: A hash of the pixels. That of a decoded image is the same for its flips.
        thumbnail: That of `RECORD_DTYPE`, for the detection of near-duplicates.
        retained: Its decoded pixels, if there was room for them.
        window_cache: Where its graphs are kept for cross-validation.
    """

    original: ImageLike
    settings: GraphSettings
    read_options: ReadOptions
    geometry: ImageSource
    stats: PixelStats
    channel_count: int
    identity: int
    thumbnail: np.ndarray
    retained: ImageSource | None
    window_cache: WindowCache | None = None

    def open(self) -> ImageSource:
        return self.retained or _open_image(self.original, self.settings, self.read_options)


def load_images[T: Dataset](dataset: T, request: TrainingRequest) -> T:
    """Return ``dataset`` with a `LoadedImage` in place of each image."""
    settings = GraphSettings(**request.graph_options)
    load = partial(load_image, read_options=request.read_options)
    first = load(dataset.images[0], settings)
    if first.geometry.info.pixel_size and not settings.has_explicit_scale:
        settings = settings.changed(mpp=sample_image_sizes(dataset.images).pixel_size)

    if band_names := first.geometry.info.band_names:
        options = request.read_options._replace(band_names=band_names)
        load = partial(load_image, read_options=options)

    def load_index(index: int) -> LoadedImage:
        is_loaded = index == 0 and settings == first.settings
        return first if is_loaded else load(dataset.images[index], settings)

    images, byte_count = [], 0
    with open_progress_bar("Images", request.verbose) as progress:
        for image in map_in_order(load_index, range(len(dataset)), request.threads):
            if image.retained and not isinstance(image.original, np.ndarray):
                byte_count += image.retained.read().pixels.nbytes
            images.append(
                image if byte_count <= MAX_RETAINED_BYTES else replace(image, retained=None)
            )
            progress(len(images), len(dataset))
    return replace(dataset, images=images)


def hash_diagonal_windows(source: ImageSource) -> int:
    """Hash a few windows along the diagonal of an image, since it may be a slide."""
    digest = xxh3_64(str(source.shape).encode())
    for fifth in range(1, 5):
        starts = (length * fifth // 5 for length in source.shape[:2])
        window = (slice(start, start + IDENTITY_WINDOW_SIDE) for start in starts)
        digest.update(source.read_window(*window).pixels.tobytes())
    return digest.intdigest()


def _open_image(image: ImageLike, settings: GraphSettings, options: ReadOptions) -> ImageSource:
    source = open_preprocessed_image(image, settings, options, channel_axis=-1)
    return source.load_into_memory() if source.area <= MAX_DECODED_AREA else source


def load_image(
    image: ImageLike,
    settings: GraphSettings,
    read_options: ReadOptions,
    retains_pixels: bool = True,
) -> LoadedImage:
    with add_image_name_to_errors(image):
        source = _open_image(image, settings, read_options)
        is_decoded = source.area <= MAX_DECODED_AREA
        window = source.read() if is_decoded else _read_overview(source)
        records = make_records(_convert_to_unsigned(window)[None], None, [0], np.zeros(1))
        seed = 0 if is_decoded else hash_diagonal_windows(source)
        return LoadedImage(
            original=image,
            settings=settings,
            read_options=read_options,
            geometry=ImageSource(source.info, source.shape, source.dtype),
            stats=PixelStats.from_source(source),
            channel_count=count_channels(source),
            identity=_hash_projections(window.pixels, seed),
            thumbnail=records["thumbnail"][0],
            retained=source if is_decoded and retains_pixels else None,
        )


def _hash_projections(pixels: np.ndarray, seed: int) -> int:
    """Hash the sums of the rows and of the columns, so that flips and rotations have no effect."""
    bits = np.ascontiguousarray(pixels).view(f"u{pixels.itemsize}")
    sums = bits.sum(axis=0, dtype=np.uint64).sum(axis=1), bits.sum(axis=(1, 2), dtype=np.uint64)
    parts = sorted(min(values.tobytes(), values[::-1].tobytes()) for values in sums)
    return xxh3_64(b"".join(parts), seed).intdigest()


def _read_overview(source: ImageSource) -> Window:
    """Return a small square version of a large image, without reading all of a huge one."""
    level = source.open_coarsest_level(OVERVIEW_SIDE)
    if level.area <= MAX_OVERVIEW_SOURCE_AREA:
        return resample_source(level, (OVERVIEW_SIDE,) * 2, 1).read()
    side = OVERVIEW_SIDE // THUMBNAIL_SIDE
    centres = np.outer(level.shape[:2], np.arange(THUMBNAIL_SIDE) + 0.5) / THUMBNAIL_SIDE
    rows, columns = (
        [slice(i, i + side) for i in axis]
        for axis in (centres - side / 2).clip(0).astype(int).tolist()
    )
    strips = [np.hstack([level.read_window(y, x).pixels for x in columns]) for y in rows]
    return Window(np.nan_to_num(np.vstack(strips), posinf=0, neginf=0))


def _convert_to_unsigned(window: Window) -> np.ndarray:
    """Return HxWxC uint8 pixels, or else their mean stretched to uint16. Invalid pixels are 0."""
    pixels, valid = window
    if pixels.dtype != np.uint8:
        grey = pixels.mean(axis=2, keepdims=True, dtype=np.float32)
        values = grey if valid is None else grey[valid]
        low, high = (values.min(), values.max()) if values.size else (0, 0)
        pixels = (
            np.nan_to_num((grey - low) / (high - low or 1) * 65535).clip(0, 65535).astype(np.uint16)
        )
    return pixels if valid is None else pixels * valid[..., None]
