"""How well superpixels match ground-truth segmentations."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.segmentation import find_boundaries

from benchmarks.segmentation_data import load_splits, read_arrays

BOUNDARY_TOLERANCE = 2  # In pixels.
MAX_TEST_IMAGES = 12
CROP_SIDE = 448


class SuperpixelScores(NamedTuple):
    boundary_recall: float
    achievable_accuracy: float  # Of the best labelling of the regions.
    boundary_density: float  # The fraction of pixels on a boundary.


def score_superpixels(labels, ground_truth):
    """Score ``labels`` against the ``"boundaries"`` and ``"segmentations"`` of ``ground_truth``."""
    boundaries = find_boundaries(labels)
    is_near = ndimage.distance_transform_edt(~boundaries) <= BOUNDARY_TOLERANCE
    recall = np.mean([is_near[expected > 0].mean() for expected in ground_truth["boundaries"]])
    accuracies = []
    for segments in ground_truth["segmentations"]:
        overlaps = np.zeros((labels.max() + 1, segments.max() + 1))
        np.add.at(overlaps, (labels, segments), 1)
        accuracies.append(overlaps.max(1).sum() / labels.size)
    return SuperpixelScores(recall, np.mean(accuracies), boundaries.mean())


def iter_test_crops(name, directory):
    """Yield top-left crops of test images with their ground truth. Nothing was tuned on them."""
    (_, _, test), _ = load_splits(name, directory)
    for image, labels in zip(*read_arrays(test, MAX_TEST_IMAGES), strict=True):
        if np.ptp(mask := labels[:CROP_SIDE, :CROP_SIDE] + 1):
            ground_truth = {"segmentations": [mask], "boundaries": [find_boundaries(mask)]}
            yield image[:CROP_SIDE, :CROP_SIDE].copy(), ground_truth
