"""Segmentation from scribbles on one image, and from polygons on a scene: vgcn against peers."""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import vgcn
from benchmarks.common import print_header, print_row
from benchmarks.forests import PixelForest, RegionForest
from benchmarks.pretrained import PatchLinearProbe
from benchmarks.segmentation_data import (
    compute_mean_iou,
    load_splits,
    read_arrays,
    simulate_scribbles,
)
from vgcn.annotations.load import load_annotated_dataset
from vgcn.io.images import open_source
from vgcn.settings.backbones import DEFAULT_BACKBONE

MAX_TEST_IMAGES = 24
MAX_VALIDATION_IMAGES = 3
PROBE_TRIALS = [{"inverse_penalty": 0.001}, {"inverse_penalty": 0.03}]
FOLD_COUNT = 5
PIXEL_TRIALS = [
    *({"sigma_max": sigma} for sigma in (16, 4, 0)),
    {"sigma_max": 0, "balance": 1, "min_samples_leaf": 5},
    {"sigma_max": 16, "use_position": True},
]
REGION_TRIALS = [
    *({"region_size": size} for size in (3, 5, 8, 16)),
    {"region_size": 8, "use_position": True},
]


class Case(NamedTuple):
    image: np.ndarray
    train_labels: np.ndarray
    test_labels: np.ndarray


class SegmenterAdapter:
    """`VGCNSegmenter` with the ``fit`` signature of the peers."""

    def __init__(self, backbone):
        self.model = vgcn.VGCNSegmenter(backbone=backbone, random_state=0)

    def fit(self, images, labels, class_count):
        return self.model.fit(images, labels)


def evaluate_method(make_model, cases, class_count):
    """Return the mean IoU, and the median and maximum seconds to fit and predict a case."""
    predictions, timings = [], []
    for image, train_labels, _ in cases:
        start = time.perf_counter()
        predictions.append(make_model().fit([image], [train_labels], class_count).predict(image))
        timings.append(time.perf_counter() - start)
    iou = compute_mean_iou(predictions, [case.test_labels for case in cases], class_count)
    return iou, np.median(timings), max(timings)


def make_scribble_cases(images, labels):
    """Return a case for each image that gets scribbles of two or more classes."""
    cases = []
    for seed, (image, target) in enumerate(zip(images, labels, strict=True)):
        scribbles = simulate_scribbles(target, seed)
        if len(np.unique(scribbles)) > 2:
            cases.append(Case(image, scribbles, np.where(scribbles < 0, target, -1)))
    return cases


def load_polygon_cases(directory, seeds):
    """Return each seed's folds of polygons, and the class count. The second date is too cloudy."""
    path = min(Path(directory).glob("LE7*"))
    dataset = load_annotated_dataset(path, path.with_name("training_data.shp"))
    source = open_source(path)
    rows, columns = map(range, source.shape[:2])
    labels, shape_ids, _ = dataset.annotations[0].rasterize_window(source, rows, columns)
    class_count, cases = len(dataset.legend.classes), []
    for rng in map(np.random.default_rng, seeds):
        # Dealing the polygons out class by class stratifies the folds.
        order = [rng.permutation(np.unique(shape_ids[labels == k])) for k in range(class_count)]
        for fold in range(FOLD_COUNT):
            mask = np.isin(shape_ids, np.concatenate(order)[fold::FOLD_COUNT])
            split_labels = np.where(mask, -1, labels), np.where(mask, labels, -1)
            cases.append(Case(source.read().pixels, *split_labels))
    return cases, class_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["dubai", "camvid", "landsat"])
    parser.add_argument("directory")
    arguments = parser.parse_args()
    if arguments.name == "landsat":  # Labels are scarce, so other folds of them choose settings.
        validation_cases, _ = load_polygon_cases(arguments.directory, range(5))
        test_cases, class_count = load_polygon_cases(arguments.directory, range(10, 15))
    else:
        (_, val, test), class_count = load_splits(arguments.name, arguments.directory)
        validation_cases = make_scribble_cases(*read_arrays(val, MAX_VALIDATION_IMAGES))
        test_cases = make_scribble_cases(*read_arrays(test, MAX_TEST_IMAGES))

    def tune_peer(peer_class, trials, **trial_options):
        def compute_score(options):
            make_model = partial(peer_class, **trial_options, **options)
            return evaluate_method(make_model, validation_cases, class_count)[0]

        return partial(peer_class, **max(trials, key=compute_score))

    methods = {"vgcn, no backbone": partial(SegmenterAdapter, "none")}
    if arguments.name != "landsat":
        methods["vgcn, always a backbone"] = partial(SegmenterAdapter, DEFAULT_BACKBONE)
        methods["vgcn"] = partial(SegmenterAdapter, "auto")
        methods["Linear probe on DINOv2"] = tune_peer(PatchLinearProbe, PROBE_TRIALS)
    methods["Pixel forest"] = tune_peer(PixelForest, PIXEL_TRIALS, tree_count=12)
    methods["Region forest"] = tune_peer(RegionForest, REGION_TRIALS, tree_count=12)
    print_header("Method", "Mean IoU", "Training and prediction, median", "Maximum")
    for name, make_model in methods.items():
        evaluate_method(make_model, test_cases[:1], class_count)  # Warm-up.
        iou, median, maximum = evaluate_method(make_model, test_cases, class_count)
        print_row(name, f"{iou:.1f}%", f"{median:.2f} s", f"{maximum:.2f} s")


if __name__ == "__main__":
    main()
