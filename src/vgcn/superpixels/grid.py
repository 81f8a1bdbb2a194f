"""A baseline whose regions do not depend on pixel values."""

from dataclasses import replace

import numpy as np

from vgcn.superpixels.request import SegmentationRequest
from vgcn.superpixels.snic import grow_snic


def segment_grid(request: SegmentationRequest) -> np.ndarray:
    """Return rows of rectangles. With a mask or custom seeds, run SNIC on a constant image."""
    height, width = request.shape
    if request.can_move_seeds:
        _, row_starts, row_lengths = np.unique(
            request.seeds // width, return_index=True, return_counts=True
        )
        rows = (2 * np.arange(height) + 1) * len(row_starts) // (2 * height)
        columns = (2 * np.arange(width) + 1) * row_lengths[:, None] // (2 * width)
        labels = (row_starts[:, None] + columns).astype(np.int32)[rows][None]
    else:
        labels = grow_snic(replace(request, pixels=np.zeros_like(request.pixels[:1, :, :, :1])))
    return labels.repeat(len(request.pixels), axis=0)
