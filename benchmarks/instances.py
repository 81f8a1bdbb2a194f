"""Object F1, counts and speed on nuclei, against a U-Net with a watershed and the same time."""

import argparse
import itertools
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image

import vgcn
from benchmarks.common import (
    format_duration,
    get_peak_memory,
    make_loop_runner,
    print_header,
    print_row,
    run_in_new_process,
    time_runners,
)
from benchmarks.watershed_unet import WatershedUNet
from vgcn.planning.segmentation import make_segmentation_data
from vgcn.training.instance_sampler import InstanceSampler
from vgcn.training.loaded_images import load_images

VALIDATION_STEPS = {3: 3, 2: 5}  # By an image's axes: every third in colour, every fifth in grey.
FEW_IMAGE_COUNT = 5
TUNING_IMAGE_COUNT = 60
SEED_THRESHOLDS = 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9
MIN_AREAS = 15, 25, 35, 50
MOSAIC_TILE_SIDE = 256
MOSAIC_SIDES = 7680, 30_720


def read_pairs(directory, split):
    masks = {path.stem: path for path in (directory / "masks" / split).iterdir()}
    paths = sorted((directory / "images" / split).iterdir())
    return [(np.array(Image.open(p)), np.array(Image.open(masks[p.stem]))) for p in paths]


def split_validation(pairs):
    """Return training and validation pairs. The latter have enough stained and crowded images."""
    order = sorted(range(len(pairs)), key=lambda index: -len(np.unique(pairs[index][1])))
    indices = [
        index
        for ndim, step in VALIDATION_STEPS.items()
        for index in [index for index in order if pairs[index][0].ndim == ndim][::step]
    ]
    return [p for i, p in enumerate(pairs) if i not in indices], [pairs[i] for i in indices]


def compute_scores(label_maps, pairs):
    """Return the F1 at IoU 0.5 and 0.75 over all objects, and the count over the true count."""
    totals = np.zeros(4)
    for label_map, (_, mask) in zip(label_maps, pairs, strict=True):
        rows, columns = (np.unique(a, return_inverse=True)[1] for a in (label_map, mask))
        overlaps = np.zeros((rows.max() + 1, columns.max() + 1))
        np.add.at(overlaps, (rows, columns), 1)
        iou = (overlaps / (overlaps.sum(1)[:, None] + overlaps.sum(0) - overlaps))[1:, 1:]
        totals += np.sum(iou > 0.5), np.sum(iou > 0.75), *iou.shape
    return *(2 * totals[:2] / totals[2:].sum()), totals[2] / totals[3]


def fit_peer(model, train, seconds, options):
    """Train on the crops of ``model``'s plan, and tune the watershed on the training images."""
    request = model._make_request()
    dataset = load_images(model._as_dataset(*map(list, zip(*train, strict=True)), None), request)
    data = make_segmentation_data(replace(dataset, splits=np.zeros(len(train), np.int8)), request)
    sampler = InstanceSampler(
        data.list_windows(model.plan_, data.graphs), data.graphs, model.plan_, 0
    )
    peer = WatershedUNet(seconds, None, clock=time.process_time, **options).fit(sampler)
    sample = train[:TUNING_IMAGE_COUNT]
    probabilities = [peer.predict_probabilities(image) for image, _ in sample]

    def score_settings(settings):
        peer.seed_threshold, peer.min_area = settings
        return sum(compute_scores(map(peer.separate_objects, probabilities), sample)[:2])

    score_settings(max(itertools.product(SEED_THRESHOLDS, MIN_AREAS), key=score_settings))
    return peer


def compare_models(name, train, test, options, peer_options):
    model = vgcn.VGCNSegmenter(task="instance", random_state=0, n_jobs=1, **options)
    start = time.process_time()
    model.fit(*map(list, zip(*train, strict=True)))
    seconds = time.process_time() - start
    images = [image for image, _ in test]
    label_maps = {name: [model.predict_instances(image).label_map for image in images]}
    runners = {name: make_loop_runner(lambda image: model.predict_instances(image).table, images)}
    for each in peer_options:
        peer = fit_peer(model, train, seconds, each)
        peer_name = "U-Net, stride {stride}, width {width}".format(**each)
        label_maps[peer_name] = [
            peer.separate_objects(peer.predict_probabilities(image)) for image in images
        ]
        runners[peer_name] = make_loop_runner(peer.measure_objects, images)
    for method, duration in time_runners(runners, 3, time.process_time).items():
        loose, strict, count = compute_scores(label_maps[method], test)
        cells = f"{loose:.3f}", f"{strict:.3f}", f"{count - 1:+.1%}", f"{seconds:.0f} s"
        print_row(method, *cells, format_duration(duration))
    return model


def measure_mosaic(model_directory, path):
    torch.set_num_threads(1)
    model, start = vgcn.load_model(model_directory, n_jobs=1), time.process_time()
    objects = model.predict_instances(path)
    objects.save(path.with_suffix(".csv"))
    return len(objects), time.process_time() - start, get_peak_memory()


def print_mosaics(model, test):
    """Time mosaics of the grey test image that has the most objects."""
    side = MOSAIC_TILE_SIDE
    grey = [(image, mask) for image, mask in test if image.ndim == 2]
    image, _ = max(grey, key=lambda pair: len(np.unique(pair[1][:side, :side])))
    print_header("Mosaic", "Objects", "To a table", "ns per pixel", "Peak memory")
    with tempfile.TemporaryDirectory() as directory:
        model.save(directory)
        for size in MOSAIC_SIDES:
            path, shape = Path(directory) / "mosaic.tif", (size, size)
            tiles = itertools.repeat(image[:side, :side].copy(), (size // side) ** 2)
            tifffile.imwrite(path, tiles, shape=shape, dtype="u1", tile=(side, side))
            count, seconds, peak_bytes = run_in_new_process(measure_mosaic, directory, path)
            cells = f"{count:,}", format_duration(seconds), f"{1e9 * seconds / size**2:.0f}"
            print_row(f"{size:,}x{size:,}", *cells, f"{peak_bytes / 2**30:.2f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="images/ and masks/, each with train/ and test/")
    parser.add_argument("rows", nargs="+", choices=["few", "fast", "balanced", "best", "mosaic"])
    parser.add_argument("--validation", action="store_true", help="leave the test images alone")
    parser.add_argument("--peers", nargs="*", default=["2x32"], metavar="STRIDExWIDTH")
    parser.add_argument("--save", type=Path, help="a directory for the last row's model")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # CPU time then compares the methods fairly on a busy machine too.
    train, test = read_pairs(arguments.data, "train"), read_pairs(arguments.data, "test")
    if arguments.validation:
        train, test = split_validation(train)
    peers = [
        dict(zip(["stride", "width"], map(int, text.split("x")), strict=True))
        for text in arguments.peers
    ]
    print_header("Method", "F1 at 0.5", "F1 at 0.75", "Count", "Training", "Image to table")
    for row in arguments.rows:
        if row == "few":
            name = f"vgcn, {FEW_IMAGE_COUNT} images"
            model = compare_models(name, train[:FEW_IMAGE_COUNT], test, {}, peers)
        elif row == "mosaic":  # With the model of the row before.
            print_mosaics(model, test)
        else:
            row_peers = [] if row == "best" else peers
            model = compare_models(f"vgcn, {row}", train, test, {"preset": row}, row_peers)
    if arguments.save:
        model.save(arguments.save)


if __name__ == "__main__":
    main()
