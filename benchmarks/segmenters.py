"""The segmenter with different options, and a linear probe on the same backbone."""

import argparse
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np

import vgcn
from benchmarks.common import print_header, print_row, time_call
from benchmarks.pretrained import PatchLinearProbe
from benchmarks.segmentation_data import (
    DATASETS,
    compute_mean_iou,
    get_final_training_set,
    load_splits,
    read_arrays,
    tune_options,
)
from vgcn.graphs import builder, windows

FAST_OPTIONS = {"backbone": "none", "preset": "fast"}
VARIANTS = {
    "default": {},
    "best": {"preset": "best"},
    "none": {"backbone": "none"},
    "none-best": {"backbone": "none", "preset": "best"},
    "snic": FAST_OPTIONS,
    "grid": FAST_OPTIONS | {"method": "grid"},
    "no-edges": FAST_OPTIONS,
    "head": None,  # The linear probe.
}
PROBE_TRIALS = [{}, {"inverse_penalty": 0.001}]
PROBE_TRIAL_IMAGES = 6


def build_no_edges(labels, *_):
    return np.empty((0, 2), np.int32), np.empty(0, np.int32), np.zeros(len(labels) + 1, np.int64)


@contextmanager
def disable_edges():
    """Build graphs without edges. A window applies an edge rule only if it is not adjacency."""
    with (
        patch.object(vgcn.GraphSettings, "connects_adjacent_regions", False),
        patch.object(builder, "build_edges", build_no_edges),
        patch.object(windows, "build_edges", build_no_edges),
    ):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=DATASETS)
    parser.add_argument("directory")
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    arguments = parser.parse_args()
    splits, class_count = load_splits(arguments.name, arguments.directory)
    train, val, test = map(read_arrays, splits)
    final_train = get_final_training_set(arguments.name, train, val)
    print_header("Variant", "Backbone", "Mean IoU", "Training")
    for variant in arguments.variants:
        with disable_edges() if variant == "no-edges" else nullcontext():
            if (options := VARIANTS[variant]) is None:
                subsets = (split.subsample(PROBE_TRIAL_IMAGES) for split in (train, val))
                options = tune_options(PatchLinearProbe, PROBE_TRIALS, *subsets, class_count)
                model, seconds = time_call(
                    PatchLinearProbe(**options).fit, *final_train, class_count
                )
                backbone = "DINOv2-small"
            else:
                segmenter = vgcn.VGCNSegmenter(validation_fraction=0, random_state=0, **options)
                model, seconds = time_call(segmenter.fit, *final_train)
                backbone = model.backbone_
            iou = compute_mean_iou(map(model.predict, test.images), test.labels, class_count)
        print_row(variant, backbone or "none", f"{iou:.1f}%", f"{seconds:.0f} s")


if __name__ == "__main__":
    main()
