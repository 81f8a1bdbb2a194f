"""The segmenter against a U-Net with equal training time and two random forests. No backbone."""

import argparse
from functools import partial

import vgcn
from benchmarks.common import print_header, print_row, time_call
from benchmarks.forests import PixelForest, RegionForest
from benchmarks.segmentation_data import (
    DATASETS,
    compute_mean_iou,
    get_final_training_set,
    load_splits,
    read_arrays,
    tune_options,
)
from benchmarks.unet import UNet

UNET_TRIAL_FRACTION = 1 / 10  # Of the training time, for each trial.
FOREST_VALIDATION_IMAGES = 6
# Each trial applies one change to the best options so far.
UNET_TRIALS = [{}, {"learning_rate": 0.0012}, {"crop_size": 128}, {"width": 48}]
FOREST_TRIALS = [{}, {"use_position": True}, {"balance": 0.8, "min_samples_leaf": 5}]


def measure_method(name, fit, test, class_count):
    """Print the method's row, and return its model and training seconds."""
    model, training_seconds = time_call(fit)
    iou = compute_mean_iou(map(model.predict, test.images), test.labels, class_count)
    print_row(name, f"{iou:.1f}%", f"{training_seconds:.0f} s")
    return model, training_seconds


def format_method(method, options):
    return ", ".join([method, *(f"`{name}={value}`" for name, value in options.items())])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=DATASETS)
    parser.add_argument("directory")
    arguments = parser.parse_args()
    splits, class_count = load_splits(arguments.name, arguments.directory)
    train, val, test = map(read_arrays, splits)
    final_train = get_final_training_set(arguments.name, train, val)
    measure = partial(measure_method, test=test, class_count=class_count)

    def fit_segmenter(**options):
        defaults = {"backbone": "none", "validation_fraction": 0, "random_state": 0}
        return vgcn.VGCNSegmenter(**defaults | options).fit(*final_train)

    # Compile the kernels before timing.
    vgcn.VGCNSegmenter(backbone="none", epochs=1).fit(train.images[0], train.labels[0])
    print_header("Method", "Mean IoU", "Training")
    segmenter, seconds = measure("vgcn", fit_segmenter)
    if DATASETS[arguments.name].has_short_run:
        epochs = int(0.45 * segmenter.recipe_.epochs)
        measure(f"vgcn, `--epochs {epochs}`", partial(fit_segmenter, epochs=epochs))

    symmetries = segmenter.plan_.symmetries
    make_trial_unet = partial(UNet, UNET_TRIAL_FRACTION * seconds, symmetries)
    options = tune_options(make_trial_unet, UNET_TRIALS, train, val, class_count)
    unet = UNet(seconds, symmetries, **options)
    measure(format_method("U-Net", options), partial(unet.fit, *final_train, class_count))

    trial_train, trial_val = [part[::4] for part in train], val.subsample(FOREST_VALIDATION_IMAGES)
    for name, forest_class in (("Pixel forest", PixelForest), ("Region forest", RegionForest)):
        options = tune_options(
            partial(forest_class, tree_count=12), FOREST_TRIALS, trial_train, trial_val, class_count
        )
        forest = forest_class(**options)
        measure(format_method(name, options), partial(forest.fit, *final_train, class_count))


if __name__ == "__main__":
    main()
