"""The fraction of a default `fit` that goes on trials whose work the model does not reuse.

Each case is planned, and then fitted again with that plan given. The difference in CPU time on one
thread, up to the plan's finished graphs, is the cost of the trials. Two shortcuts keep this quick:
the first epoch stands for all, and each distinct input of the backbone costs the mean of a few
timed calls, whether the feature cache has it or not.
"""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import numpy as np
import torch

import vgcn
from benchmarks import large_images, mosaics, small_tiles, strokes
from benchmarks.common import print_header, print_row
from benchmarks.segmentation_data import DATASETS, get_final_training_set, load_splits, read_arrays
from vgcn.backbones import extractor
from vgcn.planning.selection import select_plan
from vgcn.settings.backbones import DEFAULT_BACKBONE
from vgcn.settings.models import SPECTRAL_MODEL
from vgcn.training.trainer import Trainer

TIMED_CALL_COUNT = 8  # Per shape of the backbone's input.
SCRIBBLED_IMAGE_COUNT = 6
STAND_INS = {
    "small-tiles": small_tiles.write_tiles,
    "large-images": large_images.write_images,
    "mosaics-kather": lambda *paths: mosaics.write_mosaics(*paths, mosaics.SPECS["kather"]),
    "mosaics-flowers": lambda *paths: mosaics.write_mosaics(*paths, mosaics.SPECS["flowers"]),
}


class PlanningFinishedError(Exception):
    """Stops a run that only has to plan."""


class RunTimer:
    """The CPU time of one `fit`, with the module's two shortcuts. A ``plan`` replaces planning."""

    def __init__(self, call_seconds, plan=None):
        self.call_seconds, self.plan, self.is_planning = call_seconds, plan, plan is None
        self.backbone_inputs, self.correction = set(), -time.process_time()
        self.preparation, self.options = None, {}

    def get_elapsed(self):
        """Return the seconds so far, without those of the backbone."""
        return time.process_time() + self.correction

    def select_plan(self, data, checkpoint_path):
        plan = self.plan = self.plan or select_plan(data, checkpoint_path)
        if plan.model != SPECTRAL_MODEL:
            features = data.make_extractor(plan.settings, plan.projection_width)
            data.build_graphs(plan.settings, features, plan.zooms)
        self.preparation = self.get_elapsed()
        if self.is_planning:
            if plan.task == "segmentation":  # The size of its regions has trials too.
                self.options = {"region_size": data.settings.region_size}
            raise PlanningFinishedError
        return plan

    def load_features(self, pixels, key, compute, load=extractor.load_or_compute_features):
        kind = key, pixels.shape

        def compute_and_time():
            start, features = time.process_time(), compute()
            self.call_seconds[kind].append(seconds := time.process_time() - start)
            self.correction -= seconds
            return features

        while len(self.call_seconds[kind]) <= TIMED_CALL_COUNT:
            compute_and_time()
        self.backbone_inputs.add((kind, hash(pixels.tobytes())))
        return load(pixels, key, compute_and_time)

    def train_epoch(self, trainer, epoch, train=Trainer._train_epoch):
        start, log = time.process_time(), train(trainer, epoch)
        self.correction += (trainer.recipe.epochs - 1) * (time.process_time() - start)
        return log

    def run(self, model, arguments):
        replacements = {
            "vgcn.planning.selection.select_plan": self.select_plan,
            "vgcn.segmenter.select_plan": self.select_plan,
            "vgcn.backbones.extractor.load_or_compute_features": self.load_features,
        }
        if not self.is_planning:
            replacements |= {
                "vgcn.training.trainer.Trainer._train_epoch": lambda *args: self.train_epoch(*args),
                "vgcn.training.trainer.Trainer._should_stop": lambda _, history: bool(history),
            }
        with ExitStack() as stack, suppress(PlanningFinishedError):
            for target, replacement in replacements.items():
                stack.enter_context(patch(target, replacement))
            model.fit(*arguments)
        return self


def measure_fit(estimator_class, arguments, call_seconds):
    """Return the plan, the seconds of the discarded trials, and those of the whole run."""

    def add_backbone(seconds, inputs):
        # The first call of a shape also creates its session.
        return seconds + sum(mean(call_seconds[kind][1:]) for kind, _ in inputs)

    model = estimator_class(random_state=0, n_jobs=1, device="cpu")
    planned = RunTimer(call_seconds).run(model, arguments)
    given = RunTimer(call_seconds, planned.plan).run(model.set_params(**planned.options), arguments)
    discarded_inputs = planned.backbone_inputs - given.backbone_inputs
    trial_seconds = add_backbone(planned.preparation - given.preparation, discarded_inputs)
    given_seconds = add_backbone(given.get_elapsed(), given.backbone_inputs)
    return planned.plan, trial_seconds, trial_seconds + given_seconds


def load_case(name, source, directory):
    """Return the estimator's class, and the arguments of each `fit`."""
    if name in STAND_INS:
        (directory / name).mkdir(parents=True, exist_ok=True)
        arguments = STAND_INS[name](source, directory / name)["train"]
        return vgcn.VGCNClassifier, [arguments[:2] if "mosaics" in name else arguments]
    if name in DATASETS:
        train, val, _ = load_splits(name, source)[0]
        train = get_final_training_set(name, read_arrays(train), read_arrays(val))
        return vgcn.VGCNSegmenter, [train]
    if name == "landsat":
        cases = strokes.load_polygon_cases(source, [0])[0]
    elif name == "strokes":
        val = load_splits("dubai", source)[0][1]
        cases = strokes.make_scribble_cases(*read_arrays(val, SCRIBBLED_IMAGE_COUNT))
    else:
        return vgcn.VGCNClassifier, [(vgcn.load_dataset(source),)]
    return vgcn.VGCNSegmenter, [([case.image], [case.train_labels]) for case in cases]


def warm_up():
    """Import the libraries and load the kernels, which would count as a trial."""
    images = np.random.default_rng(0).integers(0, 256, (8, 96, 96, 3), np.uint8)
    vgcn.VGCNClassifier(epochs=1, backbone=DEFAULT_BACKBONE).fit(images, np.arange(8) % 2)
    vgcn.VGCNSegmenter(model="vgcn-hops").fit(images[0], np.indices((96, 96))[0] // 48)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join([*STAND_INS, *DATASETS, "landsat", "strokes (on Dubai)"])
    parser.add_argument(
        "cases", nargs="+", help=f"pairs of a name and its data: {names}, or any classifier's"
    )
    parser.add_argument("--directory", type=Path, default=Path("vgcn-runs"))
    arguments, call_seconds = parser.parse_args(), defaultdict(list)
    torch.set_num_threads(1)
    warm_up()
    print_header("Data", "Plan", "CPU time of `fit`", "Discarded trials", "Fraction")
    for name, source in zip(arguments.cases[::2], arguments.cases[1::2], strict=True):
        estimator_class, fits = load_case(name, source, arguments.directory)
        if len(fits) > 1:  # These take seconds, so loading their kernels would show.
            measure_fit(estimator_class, fits[0], call_seconds)
        results = [measure_fit(estimator_class, fit, call_seconds) for fit in fits]
        plans, *seconds = zip(*results, strict=True)
        trial, total = map(mean, seconds)
        models = {
            plan.model + (" with a backbone" if plan.settings.backbone else "") for plan in plans
        }
        durations = f"{total:,.1f} s", f"{trial:,.1f} s"
        print_row(name, ", ".join(sorted(models)), *durations, f"{trial / total:.0%}")


if __name__ == "__main__":
    main()
