"""Run-length encoding of the objects in a strip of a label map."""

import numpy as np

from vgcn._jit import kernel
from vgcn._scan import SCAN_WIDTH, compare_labels, pop_lowest_bit

STRIP_AREA = 2**22  # In pixels.


@kernel
def find_runs(labels: np.ndarray) -> np.ndarray:
    """Return the runs of non-negative, C-contiguous int32 ``labels``, in raster order.

    Each row of the result is (label, y, start, stop), with ``stop`` exclusive.
    """
    (height, width), flat = labels.shape, labels.reshape(-1)
    capacity = height
    for index in range(len(flat) - 1):
        capacity += flat[index] != flat[index + 1]
    runs, count = np.empty((capacity, 4), np.int32), 0
    for y in range(height):
        start = 0
        for x in range(1, width + 1, SCAN_WIDTH):
            stops = compare_labels(flat, y * width + x, y * width + x - 1, width - x)
            if width - x < SCAN_WIDTH:
                stops |= 1 << (width - x)
            while stops:
                offset, stops = pop_lowest_bit(stops)
                runs[count, 0], runs[count, 1] = labels[y, start], y
                runs[count, 2], runs[count, 3] = start, x + offset
                count += labels[y, start] >= 0
                start = x + offset
    return runs[:count]
