"""A segmenter's probabilities for any window of an image."""

from typing import NamedTuple

import numpy as np

from vgcn.graphs.crops import make_network_grid
from vgcn.graphs.pooling import LabelMap, transfer_region_values
from vgcn.graphs.set_builder import ProgressCallback
from vgcn.graphs.windows import TiledImage, WindowGraph
from vgcn.nn.hardware import Hardware
from vgcn.nn.node_inference import infer_nodes
from vgcn.prediction.ood_detection import RegionOODDetector
from vgcn.prediction.smoothing import compute_smoothing_margin, smooth_classes
from vgcn.prediction.trained_model import TrainedModel
from vgcn.tiling import Box

MAX_FINE_REGION_COUNT = 2**21  # An image with more is mapped at one region size only.
BLUR_PER_SIDE = 0.28  # The blur of boundary smoothing, over the side of a region.
MAX_BLUR = 3  # In pixels.
SPECK_AREA_FRACTION = 0.25  # Of a region's area. Smoothing leaves no smaller patch of a class.


class WindowPrediction(NamedTuple):
    labels: LabelMap  # The row of ``probabilities`` for each pixel of the window, or -1.
    probabilities: np.ndarray
    is_outlier: np.ndarray | None  # For each row, if it was requested and the model can tell.
    preview_strips: list[np.ndarray]


def choose_smoothing(region_side: float) -> tuple[int, int]:
    """Return the ``sigma`` and ``max_speck_area`` of `smooth_classes`."""
    blur = min(max(round(BLUR_PER_SIDE * region_side), 1), MAX_BLUR)
    return blur, int(SPECK_AREA_FRACTION * region_side**2)


def predict_window(
    trained: TrainedModel,
    image: TiledImage,
    box: Box,
    hardware: Hardware,
    progress: ProgressCallback | None = None,
    detector: RegionOODDetector | None = None,
) -> WindowPrediction:
    """Classify the regions of ``box``, which get the same probabilities in any other box."""
    recipe, zoom = trained.plan.recipe, 1.0
    # Smaller regions follow thin objects, and two segmentations err in different places.
    if image.source.area / image.region_side**2 <= MAX_FINE_REGION_COUNT * recipe.finer**2:
        zoom = recipe.finer
    blur, speck_area = choose_smoothing(zoom * image.region_side)
    # Every region that smoothing reads lies wholly in these cells.
    context = box.expand(compute_smoothing_margin(blur))
    cells = image.make_cell_grid(zoom).select_tiles(context).bounds
    window, probabilities = _classify_cells(trained, image, cells, zoom, hardware, progress)
    labels, coarse, is_outlier = window.labels, window, None
    if zoom != 1 and len(probabilities):
        coarse, values = _classify_cells(trained, image, cells, 1.0, hardware, progress)
        probabilities += transfer_region_values(labels, len(probabilities), coarse.labels, values)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    if detector and len(probabilities):
        arrays = coarse.graphs.arrays  # The detector was not fitted to the finer regions.
        is_outlier = detector.detect_regions(arrays.x, arrays.pos, image.region_side)
        if zoom != 1:
            flags = np.eye(2, dtype=np.float32)[is_outlier.astype(np.intp)]
            votes = transfer_region_values(labels, len(probabilities), coarse.labels, flags)
            is_outlier = votes[:, 1] > votes[:, 0]
    if recipe.smooth and len(probabilities):
        labels, is_used = smooth_classes(labels, probabilities, blur, speck_area, image.threads)
        probabilities = probabilities[is_used]
        is_outlier = None if is_outlier is None else is_outlier[is_used]
    return WindowPrediction(
        _crop_labels(labels, cells, box), probabilities, is_outlier, window.preview_strips
    )


def _classify_cells(
    trained: TrainedModel,
    image: TiledImage,
    box: Box,
    zoom: float,
    hardware: Hardware,
    progress: ProgressCallback | None,
) -> tuple[WindowGraph, np.ndarray]:
    """Return the label map of ``box``, and probabilities that hold for every region in it."""
    cells = image.make_cell_grid(zoom).select_tiles(box).bounds
    tiles, halo = make_network_grid(image.bounds.shape, max(zoom * image.region_side, 1.0))
    window = image.build_window(tiles.select_tiles(cells).bounds.expand(halo), zoom, progress)
    logits = infer_nodes(
        trained.compute_logits, window.graphs, 0, len(trained.classes), hardware, cells
    )
    labels = _crop_labels(window.labels, window.box, box)
    return window._replace(labels=labels), logits.softmax(1).numpy()


def _crop_labels(labels: LabelMap, parent: Box, box: Box) -> LabelMap:
    return labels if box == parent else np.ascontiguousarray(labels[box.to_slices(parent)])
