"""Datasets, simulated scribbles, tuning and the mean IoU for the segmentation benchmarks."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

import vgcn
from benchmarks.common import subsample
from vgcn.annotations.load import load_annotated_dataset
from vgcn.datasets.samples import TEST, TRAIN, VAL
from vgcn.datasets.splits import select_holdout
from vgcn.io.images import open_source
from vgcn.training.annotation_groups import Grouping
from vgcn.training.annotation_splits import complete_image_splits
from vgcn.training.loaded_images import load_images

SCRIBBLE_FRACTION = 0.005  # Of the image's area, for all scribbles together.
MIN_CLASS_FRACTION = 0.005  # Of the image's area. A smaller class gets no scribble.
SCRIBBLE_WIDTH = 3  # In pixels.
MAX_SCRIBBLE_LENGTH = 0.15  # As a fraction of the image's side.


class DatasetSpec(NamedTuple):
    """How to read a public dataset from its directory."""

    images: str
    masks: str | None = None
    load_options: dict = {}  # noqa: RUF012
    has_validation_split: bool = False
    has_short_run: bool = False  # Whether the segmenter is also trained for half as long.
    max_train_images: int | None = None


DATASETS = {
    "camvid": DatasetSpec("images", "masks", has_validation_split=True, has_short_run=True),
    "camvid-10": DatasetSpec("images", "masks", has_validation_split=True, max_train_images=10),
    "dubai": DatasetSpec(
        "split.csv", load_options={"ignore": ["#9B9B9B", "#000000"]}, has_short_run=True
    ),
    "glands": DatasetSpec("images", "masks", {"group": "^([^-]+)-"}),
}


class LabelledImages(NamedTuple):
    images: list[np.ndarray]
    labels: list[np.ndarray]  # A class index per pixel, or -1 where it is unlabelled.

    def subsample(self, max_count):
        return LabelledImages(subsample(self.images, max_count), subsample(self.labels, max_count))


def load_splits(name, directory):
    """Return the training, validation and test datasets, and the class count."""
    spec, directory = DATASETS[name], Path(directory)
    masks = spec.masks and directory / spec.masks
    dataset = load_annotated_dataset(directory / spec.images, masks, **spec.load_options)
    decoded = load_images(dataset, vgcn.VGCNSegmenter()._make_request(seed=0))
    grouping = Grouping(decoded, 1)
    splits = complete_image_splits(decoded, grouping, 0, 0, 0).splits
    for split in (split for split in (TEST, VAL) if split not in splits):
        rest = np.flatnonzero(splits == TRAIN)
        is_held_out = select_holdout(np.zeros_like(rest), grouping.image_group_ids[rest], 0.2, 0)
        splits[rest[is_held_out]] = split
    dataset = replace(dataset, splits=splits)
    train, val, test = (dataset.select(dataset.in_split(s)) for s in (TRAIN, VAL, TEST))
    if spec.max_train_images:
        indices = np.linspace(0, len(train) - 1, spec.max_train_images).astype(int)
        train = train.select(np.isin(range(len(train)), indices))
    return (train, val, test), len(dataset.legend.classes)


def read_arrays(dataset, max_count=None):
    """Read the pixels and labels of ``dataset``, or of up to ``max_count`` evenly spaced images."""
    indices = subsample(range(len(dataset)), max_count or len(dataset))
    arrays = LabelledImages([], [])
    for index in indices:
        source = open_source(dataset.images[index], -1)
        raster = dataset.annotations[index].rasterize_window(source, *map(range, source.shape[:2]))
        arrays.images.append(source.read().pixels)
        arrays.labels.append(raster.labels)
    return arrays


def get_final_training_set(name, train, val):
    """Merge ``val`` back into ``train``, unless it is the dataset's own validation split."""
    if DATASETS[name].has_validation_split:
        return train
    return LabelledImages(train.images + val.images, train.labels + val.labels)


def tune_options(make_model, changes, train, val, class_count):
    """Return options by greedy search: keep each of ``changes`` that raises the IoU on ``val``."""
    best_score, best_options = -1, {}
    for change in changes:
        model = make_model(**best_options | change).fit(*train, class_count)
        score = compute_mean_iou(map(model.predict, val.images), val.labels, class_count)
        if score > best_score:
            best_score, best_options = score, best_options | change
    return best_options


def compute_mean_iou(predictions, labels, class_count):
    """Return the mean IoU in percent, over the labelled pixels of all the images together."""
    confusion = sum(
        np.bincount(
            (target * np.int32(class_count) + prediction)[target >= 0], minlength=class_count**2
        )
        for prediction, target in zip(predictions, labels, strict=True)
    ).reshape(class_count, class_count)
    intersection, support = confusion.diagonal(), confusion.sum(axis=1)
    union = support + confusion.sum(axis=0) - intersection
    return 100 * np.mean(intersection[support > 0] / union[support > 0])


def simulate_scribbles(labels, seed=0):
    """Return straight scribbles, whose area in each class grows with the root of its area."""
    rng, scribbles = np.random.default_rng(seed), np.full_like(labels, -1)
    fractions = np.bincount(labels[labels >= 0]) / labels.size
    weights = np.sqrt(fractions) * (fractions >= MIN_CLASS_FRACTION)
    brush = np.ones((SCRIBBLE_WIDTH, SCRIBBLE_WIDTH))
    max_length = MAX_SCRIBBLE_LENGTH * np.sqrt(labels.size)
    for label in np.flatnonzero(weights):
        interior = np.pad(ndimage.binary_erosion(labels == label, brush), 1)
        starts = np.argwhere(interior)
        remaining_area = SCRIBBLE_FRACTION * labels.size * weights[label] / weights.sum()
        while remaining_area >= brush.size and len(starts):
            angle = rng.uniform(0, 2 * np.pi)
            distances = np.arange(min(max_length, remaining_area / (SCRIBBLE_WIDTH + 1)))
            offsets = distances[:, None] * (np.sin(angle), np.cos(angle))
            line = np.rint(rng.choice(starts) + offsets).astype(int)
            line = line.clip(0, np.subtract(interior.shape, 1))
            line = line[np.logical_and.accumulate(interior[*line.T])] - 1 - SCRIBBLE_WIDTH // 2
            pixels = np.unique(np.vstack([line + step for step in np.ndindex(brush.shape)]), axis=0)
            scribbles[*pixels.T] = label
            remaining_area -= len(pixels)
    return scribbles
