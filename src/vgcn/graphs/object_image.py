"""An image at the scale and contrast at which an instance model sees it, and its graphs."""

import numpy as np

from vgcn.backbones.extractor import FeatureExtractor, PatchGrid
from vgcn.graphs.builder import GraphBuilder, ImageBatch
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.windows import TiledImage
from vgcn.io.quantization import UINT16_MAX, Scaling, as_read_only
from vgcn.io.resample import resample_source
from vgcn.io.source import Window
from vgcn.io.stats import PixelStats, Quantiles
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.plan import ObjectSettings
from vgcn.tiling import Box

HEADROOM = 0.1  # Of the uint16 range, at each end, for values outside the measured range.
MAX_WHOLE_SAMPLE_AREA = 2**22  # In pixels. A larger image is sampled in a grid of windows.
SAMPLE_GRID_SIZE = 12
SAMPLE_WINDOW_SIDE = 64  # In pixels.
UINT16_SCALING = Scaling((0.0, float(UINT16_MAX)))


class ObjectImage:
    """Reads windows of an image that is downscaled and stretched as ``settings`` says."""

    def __init__(self, image: TiledImage, settings: ObjectSettings) -> None:
        low, high = measure_value_range(image)
        # An image with less contrast than any training image, such as an empty one, is not
        # amplified further. A dark image gains range above its values, and a bright one below.
        contrast = np.maximum(high - low, settings.min_contrast)
        low = low - (contrast - (high - low)) * (low / np.maximum(1 - (high - low), 1e-6)).clip(
            0, 1
        )
        extent = contrast / (1 - 2 * HEADROOM)
        black, white = image.scaling.value_range
        bounds = black + (white - black) * (low + np.outer([-HEADROOM, 1 - HEADROOM], extent))
        self._stretch = Scaling(image.scaling.value_range, bounds[:, None].copy())
        height, width = (max(round(side * settings.scale), 1) for side in image.bounds.shape)
        self.source = resample_source(image.source, (height, width), image.threads)
        self._original_shape = image.bounds.shape
        self._image = image
        if self.source is not image.source:
            self._image = TiledImage(
                self.source, image.settings, image.scaling, None, image.threads
            )

    def scale_box(self, box: Box) -> Box:
        """Return the smallest box of `source` that covers ``box`` of the original image."""
        sizes, original_sizes = self.source.shape[:2], self._original_shape
        starts = np.multiply(box[:2], sizes) // original_sizes
        stops = -(-np.multiply(box[2:], sizes) // original_sizes)
        return Box(*starts.tolist(), *stops.tolist())

    def read_window(self, box: Box) -> Window:
        """Return the uint16 pixels of ``box``, in which invalid pixels are 0."""
        values, _, valid = self._image.read_box(box)
        pixels = self._stretch.quantize_for_segmentation(values)[0]
        if valid is None or valid.all():
            return Window(pixels)
        return Window(pixels * valid[..., None], np.ascontiguousarray(valid))


def measure_value_range(image: TiledImage) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's normalized limits without outliers. Three channels share theirs."""
    boxes = [image.bounds]
    if image.bounds.area > MAX_WHOLE_SAMPLE_AREA:
        tops, lefts = (
            np.linspace(0, max(side - SAMPLE_WINDOW_SIDE, 0), SAMPLE_GRID_SIZE, dtype=int).tolist()
            for side in image.bounds.shape
        )
        boxes = [
            Box(y, x, y + SAMPLE_WINDOW_SIDE, x + SAMPLE_WINDOW_SIDE).intersect(image.bounds)
            for y in tops
            for x in lefts
        ]
    samples = [
        PixelStats.from_batch(values, valid).sample(0)
        for values, _, valid in map(image.read_box, boxes)
        if valid is None or valid.any()
    ]
    if not samples:
        channel_count = image.read_box(boxes[0])[0].shape[3]
        return np.zeros(channel_count), np.ones(channel_count)
    quantiles = Quantiles.from_sample(np.concatenate(samples))
    low, high = image.scaling.normalize_values(np.array([quantiles.low, quantiles.high], float))
    return (np.full(3, low.min()), np.full(3, high.max())) if len(low) == 3 else (low, high)


def build_object_graphs(
    pixels: np.ndarray, valid: np.ndarray | None, settings: GraphSettings, threads: int = 1
) -> tuple[GraphSet, np.ndarray]:
    """Return the graphs and the NxHxW regions of NxHxWxC ``pixels`` from `ObjectImage`.

    The graphs have no backbone features.
    """
    builder = GraphBuilder(settings.changed(mask=None, backbone=None), threads)
    _, regions, arrays = builder.build_graphs(
        ImageBatch(as_read_only(pixels), valid), UINT16_SCALING
    )
    assert arrays is not None
    return GraphSet(arrays, builder.settings), regions


def make_patch_grid(pixels: np.ndarray, extractor: FeatureExtractor, threads: int) -> PatchGrid:
    """Return the backbone's patches of HxWxC ``pixels`` from `ObjectImage`."""
    bounds = Box.from_shape(pixels.shape)
    return PatchGrid(extractor, pixels.shape, lambda box: pixels[box.to_slices(bounds)], threads)
