"""A scanline fill of strokes. For a few of them, it takes less time than GDAL's set-up alone."""

from collections.abc import Sequence

import numpy as np

from vgcn._arrays import concatenate_ranges
from vgcn.interactive.strokes import Stroke
from vgcn.tiling import Box


def rasterize_strokes(
    strokes: Sequence[Stroke], box: Box, steps: np.ndarray, origin: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row and the column of each pixel of ``box`` in a stroke, and the stroke's index.

    Pixel (row, column) starts at the full-resolution ``origin + steps * (row, column)``. It belongs
    to the last stroke that contains its centre.
    """
    height, width = box.shape
    edges = (np.concatenate([stroke.edges for stroke in strokes]) - origin) / steps - box[:2]
    edge_strokes = np.arange(len(strokes), dtype=np.int32).repeat([len(s.edges) for s in strokes])
    row_bounds = np.ceil(np.sort(edges[..., 0]) - 0.5).clip(0, height).astype(np.int64)
    rows, counts = concatenate_ranges(*row_bounds.T), np.diff(row_bounds).ravel()
    (y0, x0), (y1, x1) = edges.repeat(counts, axis=0).transpose(1, 2, 0)
    columns = np.floor(x0 + (rows + 0.5 - y0) * (x1 - x0) / (y1 - y0) + 0.5).clip(0, width)
    crossings, indices = rows * width + columns.astype(np.int64), edge_strokes.repeat(counts)
    # A stroke crosses each row an even number of times, so sorted crossings pair up into runs.
    starts, stops = crossings[np.lexsort((crossings, indices))].reshape(-1, 2).T
    pixels, indices = concatenate_ranges(starts, stops), indices[::2].repeat(stops - starts)
    last_indices = np.empty(box.area, np.int32)
    last_indices[pixels] = indices
    is_last = last_indices.take(pixels) == indices
    rows, columns = np.divmod(pixels[is_last], width)
    return rows + box.top, columns + box.left, indices[is_last]
