"""Picture the objects that a model missed, merged or split."""

import numpy as np
from PIL import Image
from scipy.ndimage import maximum_filter, minimum_filter

from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.io.images import open_source
from vgcn.io.resample import compute_nearest_indices
from vgcn.prediction.instance_metrics import ERROR_KINDS, ErrorExample, InstanceMetrics
from vgcn.reports.annotation_preview import read_rgb
from vgcn.reports.figures import encode_png

PANEL_SIDE = 160  # Pixels along the longer side.
TRUE_COLOUR = 0, 230, 90
PREDICTED_COLOUR = 255, 220, 0
DOT_COLOUR = 255, 0, 0
DOT_RADIUS = 3  # In panel pixels.
UNLABELLED_OPACITY = 0.5  # Of the grey over unlabelled pixels.


def draw_error_examples(
    metrics: InstanceMetrics, data: AnnotatedDataset, bands: tuple[int, ...] | None
) -> dict[str, list[dict[str, object]]]:
    """Return the figures of each kind of error that occurs. ``bands`` start at 1."""
    return {
        kind: [_draw_example(example, data, bands) for example in examples]
        for kind, examples in zip(ERROR_KINDS, metrics.examples, strict=True)
        if examples
    }


def _draw_example(
    example: ErrorExample, data: AnnotatedDataset, bands: tuple[int, ...] | None
) -> dict[str, object]:
    source, box = open_source(data.images[example.image], -1), example.box
    raster = data.annotations[example.image].rasterize_window(source, *box.ranges)
    shape = tuple(max(side * PANEL_SIDE // max(box.shape), 1) for side in box.shape)
    index = np.ix_(*compute_nearest_indices(range(shape[0]), range(shape[1]), box.shape, shape))
    pixels = read_rgb(source.with_bands(bands) if bands else source, *box.ranges)[index]
    pixels = pixels * (255 / max(int(pixels.max()), 1))  # Fluorescence images are often dim.
    dimmed = pixels + (raster.labels[index] < 0)[..., None] * UNLABELLED_OPACITY * (128 - pixels)
    panels = (
        _draw_outlines(dimmed, np.asarray(raster.object_ids)[index], TRUE_COLOUR),
        _draw_outlines(pixels, example.predicted_ids[index], PREDICTED_COLOUR),
    )
    centre = (np.flip(example.position) + 0.5 - box[:2]) * shape / box.shape
    y, x = centre.astype(int).tolist()
    for panel in panels:
        panel[max(y - DOT_RADIUS, 0) : y + DOT_RADIUS, max(x - DOT_RADIUS, 0) : x + DOT_RADIUS] = (
            DOT_COLOUR
        )
    return {
        "image": data.paths[example.image] if data.paths else example.image,
        "position": example.position,
        "panels": [encode_png(Image.fromarray(panel)) for panel in panels],
    }


def _draw_outlines(pixels: np.ndarray, ids: np.ndarray, colour: tuple[int, ...]) -> np.ndarray:
    is_outline = minimum_filter(ids, 3) != maximum_filter(ids, 3)
    return np.where(is_outline[..., None], colour, pixels).astype(np.uint8)
