"""A simulated annotator, who draws one stroke per class and then corrects the map."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from benchmarks.segmentation_data import MIN_CLASS_FRACTION, SCRIBBLE_WIDTH, read_arrays

CROP_SIDE = 544  # In pixels.
MAX_STROKE_LENGTH = 60  # In pixels.
ANGLE_COUNT = 12


class SimulatedStroke(NamedTuple):
    points: np.ndarray  # The (x, y) of both ends.
    label: int


def load_crops(dataset, count):
    """Return ``count`` evenly spaced central crops with two classes or more, and their labels."""
    crops = []
    for image, labels in zip(*read_arrays(dataset, 2 * count), strict=True):
        top, left = np.maximum(np.subtract(labels.shape, CROP_SIDE) // 2, 0)
        index = np.s_[top : top + CROP_SIDE, left : left + CROP_SIDE]
        if len(list_classes(labels[index])) > 1:
            crops.append((np.ascontiguousarray(image[index]), labels[index]))
    return [crops[i] for i in np.unique(np.linspace(0, len(crops) - 1, count).astype(int))]


def list_classes(labels):
    return np.flatnonzero(np.bincount(labels[labels >= 0]) > MIN_CLASS_FRACTION * labels.size)


def simulate_first_strokes(labels):
    """Return a stroke in the largest component of each class."""
    return [
        make_stroke(*find_largest_component(labels == label), label)
        for label in list_classes(labels)
    ]


def simulate_correction(labels, prediction):
    """Return a stroke in the largest wrong component, weighted by its class's area ** -0.5."""
    candidates = []
    for label in list_classes(labels):
        is_member = labels == label
        if (is_wrong := is_member & (prediction != label)).any():
            component, origin = find_largest_component(is_wrong)
            weight = np.count_nonzero(component) / np.sqrt(np.count_nonzero(is_member))
            candidates.append((weight, label, component, origin))
    if not candidates:
        return None
    _, label, component, origin = max(candidates, key=lambda candidate: candidate[0])
    return make_stroke(component, origin, label)


def simulate_stroke_at(labels, x, y):
    """Return a stroke through the pixel nearest to (x, y) that lies well inside a class."""
    is_interior = ndimage.maximum_filter(labels, 3) == ndimage.minimum_filter(labels, 3)
    pixels = np.argwhere(is_interior & np.isin(labels, list_classes(labels)))
    point = pixels[np.hypot(*(pixels + 0.5 - (y, x)).T).argmin()]
    label = labels[*point]
    return _extend_line(np.pad(is_interior & (labels == label), 1), point + 1, (-1, -1), label)


def find_largest_component(mask):
    """Return the largest component of ``mask`` with a margin of one pixel, and its corner."""
    components = ndimage.label(mask)[0]
    is_largest = components == np.bincount(components[mask]).argmax()
    rows, columns = ndimage.find_objects(is_largest.view(np.uint8))[0]
    return np.pad(is_largest[rows, columns], 1), (rows.start - 1, columns.start - 1)


def make_stroke(component, origin, label):
    """Return the longest straight stroke in ``component`` through its deepest point."""
    depth = ndimage.distance_transform_edt(component)
    point = np.array(np.unravel_index(depth.argmax(), depth.shape))
    return _extend_line(depth >= min(SCRIBBLE_WIDTH / 2, depth.max()), point, origin, label)


def _extend_line(is_allowed, point, origin, label):
    angles = np.arange(2 * ANGLE_COUNT) * np.pi / ANGLE_COUNT
    directions = np.c_[np.sin(angles), np.cos(angles)]
    rays = np.rint(point + np.arange(1, MAX_STROKE_LENGTH // 2 + 1)[:, None, None] * directions)
    rays = rays.astype(int).clip(0, np.subtract(is_allowed.shape, 1))
    lengths = np.logical_and.accumulate(is_allowed[rays[..., 0], rays[..., 1]]).sum(axis=0)
    pair = lengths.reshape(2, -1).sum(axis=0).argmax() + np.array([0, ANGLE_COUNT])
    ends = point + lengths[pair, None] * directions[pair] + origin + 0.5
    return SimulatedStroke(ends[:, ::-1], int(label))


def rasterize_stroke(stroke, labels):
    """Write the stroke's label into ``labels``, at the pixels whose centres the brush covers."""
    start, end = stroke.points
    first, last = np.sort(stroke.points, axis=0).astype(int) + SCRIBBLE_WIDTH * np.c_[[-1, 1]]
    (left, top), (right, bottom) = first.clip(0), np.minimum(last + 1, labels.shape[::-1])
    offsets = np.dstack(np.meshgrid(range(left, right), range(top, bottom))) + 0.5 - start
    along = (offsets @ (end - start) / max(np.sum((end - start) ** 2), 1e-9)).clip(0, 1)
    distances = np.linalg.norm(offsets - along[..., None] * (end - start), axis=2)
    labels[top:bottom, left:right][distances <= SCRIBBLE_WIDTH / 2] = stroke.label
