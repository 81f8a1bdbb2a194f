"""A spectral classifier's probabilities for any window of an image.

A row of probabilities for each pixel of a scene would not fit in memory. So pixels with the same
two most probable classes, and about the same odds between those, form one region of the map.
"""

from collections.abc import Iterator

import numpy as np
import torch

from vgcn.graphs.set_builder import ProgressCallback
from vgcn.graphs.windows import TiledImage
from vgcn.nn.hardware import Hardware
from vgcn.nn.models.multi_hop import MultiHopKernelClassifier
from vgcn.prediction.ood_detection import RegionOODDetector
from vgcn.prediction.region_map import WindowPrediction
from vgcn.prediction.smoothing import renumber_regions
from vgcn.prediction.trained_model import TrainedModel
from vgcn.tiling import Box

STRIP_SIZE = 2**22  # In pixels times bands.
LEVEL_COUNT = 25  # Of the first class's probability, between one half and one.


@torch.inference_mode()
def predict_pixels(
    trained: TrainedModel,
    image: TiledImage,
    box: Box,
    hardware: Hardware,
    progress: ProgressCallback | None = None,
    detector: RegionOODDetector | None = None,
) -> WindowPrediction:
    """Classify each pixel of ``box`` by its band values alone."""
    network, class_count, preview_strips = trained.model.encoder, len(trained.classes), []
    assert isinstance(network, MultiHopKernelClassifier)
    code_shape = class_count, class_count, LEVEL_COUNT, 2
    is_used = np.zeros(np.prod(code_shape), bool)

    def generate_label_strips() -> Iterator[np.ndarray]:
        for strip in box.iter_strips(STRIP_SIZE // network.channel_count):
            spectra, valid, preview = image.read_spectra(strip)
            labels = np.full(strip.shape, -1, np.int32)
            if len(spectra):
                x = torch.from_numpy(np.pad(spectra, [(0, 0), (0, 2)]))  # Position is not used.
                logits, classes = network.classify_descriptors(x.to(hardware.device)).cpu().topk(2)
                levels = (2 * logits.softmax(1)[:, 0] - 1) * LEVEL_COUNT
                is_outlier = np.zeros(len(spectra), bool)
                if detector:
                    is_outlier = detector.detect_regions(spectra, np.argwhere(valid), 1)
                parts = *classes.numpy().T, levels.long().numpy(), is_outlier
                labels[valid] = codes = np.ravel_multi_index(parts, code_shape, mode="clip")
                is_used[codes] = True
            preview_strips.append(preview)
            yield labels
            if progress:
                progress(strip.bottom - box.top, box.shape[0])

    labels = image.stack_label_strips(generate_label_strips(), box)
    first, second, levels, is_outlier = np.unravel_index(np.flatnonzero(is_used), code_shape)
    probabilities, rows = np.zeros((len(first), class_count), np.float32), np.arange(len(first))
    probabilities[rows, first] = 0.5 + (levels + 0.5) / (2 * LEVEL_COUNT)
    probabilities[rows, second] = 1 - probabilities[rows, first]
    flags = is_outlier.astype(bool) if detector else None
    return WindowPrediction(renumber_regions(labels, is_used), probabilities, flags, preview_strips)
