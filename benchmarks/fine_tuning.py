"""A segmenter's backbone, frozen and fine-tuned, beside a convolutional decoder."""

import argparse
import itertools
import os
import tempfile
import time

import vgcn
from benchmarks.common import print_header, print_row
from benchmarks.conv_decoder import FineTunedDecoder
from benchmarks.segmentation_data import (
    DATASETS,
    compute_mean_iou,
    get_final_training_set,
    load_splits,
    read_arrays,
)
from vgcn.backbones.fetch import open_backbone
from vgcn.settings.backbones import DEFAULT_BACKBONE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=DATASETS)
    parser.add_argument("directory")
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    arguments = parser.parse_args()
    splits, class_count = load_splits(arguments.name, arguments.directory)
    train, val, test = map(read_arrays, splits)
    train = get_final_training_set(arguments.name, train, val)
    clock = time.process_time if arguments.device == "cpu" else time.perf_counter
    open_backbone(arguments.backbone)

    def report_model(name, model, *fit_arguments):
        """Train with an empty cache of features, and return the seconds."""
        with tempfile.TemporaryDirectory() as directory:
            os.environ["VGCN_DATA"], start = directory, clock()
            model.fit(*train, *fit_arguments)
            seconds = clock() - start
            iou = compute_mean_iou(map(model.predict, test.images), test.labels, class_count)
        print_row(name, f"{iou:.1f}%", f"{seconds:.0f} s")
        return seconds

    print_header("Method", "Mean IoU", "Training")
    for name, fine_tune in {"vgcn, frozen": False, "vgcn, fine-tuned": True}.items():
        model = vgcn.VGCNSegmenter(
            backbone=arguments.backbone,
            fine_tune=fine_tune,
            preset=arguments.preset,
            device=arguments.device,
            validation_fraction=0,
            random_state=0,
        )
        seconds = report_model(name, model)
    # The peer gets as much time on a CPU. On a GPU, where time depends on the host, as many steps.
    budget = seconds, clock
    if arguments.device != "cpu":
        budget = model.plan_.fine_tuning.step_count, itertools.count().__next__
    peer = FineTunedDecoder(model.plan_, arguments.device, *budget)
    report_model("Convolutional decoder, fine-tuned", peer, class_count)


if __name__ == "__main__":
    main()
