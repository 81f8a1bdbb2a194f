"""Mapping a large image with a backbone, against a linear probe on all of its patches."""

import argparse
import time

import numpy as np
import torch

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    make_call_runner,
    print_comparison,
    print_header,
    print_row,
    tile_image,
    time_runners,
)
from benchmarks.pretrained import PatchLinearProbe
from benchmarks.segmentation_data import (
    DATASETS,
    LabelledImages,
    compute_mean_iou,
    load_splits,
    read_arrays,
)
from vgcn.graphs.backbone_features import WINDOW_SIDE

PROBE_SCALES = 0.5, 0.7, 1.0, 1.4
TRIAL_IMAGE_COUNT = 24
TRIAL_CROP_SIDE = 510  # In pixels.


def crop_trial_images(dataset):
    def crop_centre(array):
        top, left = np.maximum(np.subtract(array.shape[:2], TRIAL_CROP_SIDE) // 2, 0)
        return array[top : top + TRIAL_CROP_SIDE, left : left + TRIAL_CROP_SIDE]

    arrays = read_arrays(dataset, TRIAL_IMAGE_COUNT)
    return LabelledImages(*([*map(crop_centre, part)] for part in arrays))


def tune_probe(train, val, class_count, scales):
    """Return the probe whose scale is the most accurate on ``val``."""
    print_header("The probe's scale", "Validation mean IoU")
    scores = {}
    for scale in scales:
        probe = PatchLinearProbe(scale=scale, window_side=WINDOW_SIDE).fit(*train, class_count)
        scores[probe] = compute_mean_iou(map(probe.predict, val.images), val.labels, class_count)
        print_row(scale, f"{scores[probe]:.1f}%")
    return max(scores, key=scores.get)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=DATASETS)
    parser.add_argument("directory")
    parser.add_argument("runs", nargs="*", help="segmenters with a backbone, trained on that data")
    parser.add_argument("--side", type=int, default=4096, help="of the image, in pixels")
    parser.add_argument("--scales", type=float, nargs="+", default=PROBE_SCALES)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    (train, val, test), class_count = load_splits(arguments.name, arguments.directory)
    probe = tune_probe(*map(crop_trial_images, (train, val)), class_count, arguments.scales)
    largest = max(read_arrays(test).images, key=np.size)
    image = tile_image(largest, arguments.side, arguments.side)

    def run_probe(dtype, pixels):
        probe.dtype = dtype
        probe.predict(pixels.copy())  # The probe caches the patches of its last array.

    corner = image[:WINDOW_SIDE, :WINDOW_SIDE]
    trials = {d: make_call_runner(run_probe, d, corner) for d in (torch.float32, torch.bfloat16)}
    timings = time_runners(trials, 1, clock)
    dtype = min(timings, key=timings.get)
    peer = f"Linear probe at scale {probe.scale}, {dtype}"
    models = {run: vgcn.load_model(run, n_jobs=torch.get_num_threads()) for run in arguments.runs}
    runners = {run: make_call_runner(model.predict, image) for run, model in models.items()}
    timings = time_runners(runners | {peer: make_call_runner(run_probe, dtype, image)}, 1, clock)
    print_header(*COMPARISON_COLUMNS)
    for run in models:
        print_comparison(timings, run, peer)


if __name__ == "__main__":
    main()
