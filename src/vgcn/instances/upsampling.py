"""Enlarging a label map with smooth outlines."""

from collections.abc import Iterator

import numpy as np

from vgcn._jit import kernel
from vgcn.graphs.pooling import LabelMap
from vgcn.instances.runs import STRIP_AREA
from vgcn.tiling import Box


def iter_upsampled_strips(
    labels: LabelMap, labels_box: Box, box: Box, scales: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the strips of ``box``, in which a pixel has the label of most bilinear weight.

    Args:
        labels: The labels of ``labels_box`` in a downscaled image.
        scales: The height and the width of that image, over those of the image of ``box``.
    """
    for strip in box.iter_strips(STRIP_AREA):
        y, x = (
            ((np.array(span) + 0.5) * scale - 0.5 - start).clip(0, length - 1)
            for span, scale, start, length in zip(
                strip.ranges, scales, labels_box[:2], labels.shape, strict=True
            )
        )
        top = int(y[0])
        yield _interpolate_labels(np.ascontiguousarray(labels[top : int(y[-1]) + 2]), y - top, x)


@kernel
def _interpolate_labels(labels: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    result = np.empty((len(y), len(x)), np.int32)
    for row in range(len(y)):
        top, v = int(y[row]), y[row] % 1
        bottom = min(top + 1, len(labels) - 1)
        for column in range(len(x)):
            left = int(x[column])
            right, u = min(left + 1, labels.shape[1] - 1), x[column] - left
            a, b = labels[top, left], labels[top, right]
            c, d = labels[bottom, left], labels[bottom, right]
            result[row, column], best = a, 0.0
            if a == b == c == d:
                continue
            for label in (a, b, c, d):
                weight = (1 - v) * ((1 - u) * (a == label) + u * (b == label))
                weight += v * ((1 - u) * (c == label) + u * (d == label))
                if weight > best:
                    result[row, column], best = label, weight
    return result
