"""Duplicates that are detected in public datasets, and the recall on synthetic duplicates."""

import io
import math
from dataclasses import replace

import numpy as np
from PIL import Image

import vgcn
from benchmarks.common import parse_arguments, print_header, print_row
from vgcn.datasets.leakage import describe_leaks
from vgcn.datasets.samples import TEST, TRAIN
from vgcn.datasets.splits import complete_splits
from vgcn.io.images import read_image

DUPLICATES_PER_TRANSFORM = 100
GRAPH_OPTIONS = {"n_segments": 4, "method": "grid"}


def recompress_jpeg(image, quality=60):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def simulate_next_frame(image):
    """Shift ``image`` by 1% of its width, brighten it by 3%, and add Gaussian noise."""
    shifted = image.rotate(0, Image.Resampling.BILINEAR, translate=(image.width / 100, 0))
    pixels, margin = np.array(shifted), math.ceil(image.width / 100)
    pixels[:, :margin] = np.asarray(image)[:, :margin]
    noise = np.random.default_rng(0).normal(0, 3, pixels.shape)
    return Image.fromarray((1.03 * pixels + noise).clip(0, 255).astype(np.uint8))


TRANSFORMS = {
    "JPEG 60": recompress_jpeg,
    "Upscaled": lambda image: image.resize([round(1.3 * side) for side in image.size]),
    "Halved": lambda image: image.resize([side // 2 for side in image.size]),
    "Mirrored": lambda image: recompress_jpeg(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 85),
    "Rotated": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "Next frame": simulate_next_frame,
}


def count_duplicates(dataset):
    graphs = vgcn.images_to_graphs(dataset, **GRAPH_OPTIONS)
    train_count = graphs.in_split(TRAIN).sum()
    leaks = describe_leaks(replace(graphs, splits=complete_splits(graphs, {TEST: 0.2}, 0)))
    excluded = f"{leaks.copies:,} ({leaks.copies / train_count:.2%})"
    has_own_splits = dataset.splits is not None
    return f"{leaks.kept_together:,}", excluded if has_own_splits else "", len(leaks.conflicts)


def measure_recalls(dataset):
    """Return for each transform the fraction of duplicates that are grouped with their original."""
    transforms = np.repeat(list(TRANSFORMS.values()), DUPLICATES_PER_TRANSFORM)
    indices = np.random.default_rng(1).permutation(len(dataset))[: len(transforms)]
    duplicates = [
        transform(Image.fromarray(read_image(dataset.images[index]).squeeze()))
        for transform, index in zip(transforms, indices, strict=True)
    ]
    graphs = vgcn.images_to_graphs([*dataset.images, *duplicates], **GRAPH_OPTIONS)
    is_detected = graphs.split_group_ids[indices] == graphs.split_group_ids[len(dataset) :]
    return is_detected.reshape(len(TRANSFORMS), -1).mean(axis=1)


def main():
    names = {"mnist": "MNIST", "fashion": "Fashion-MNIST", "cifar": "CIFAR-10", "kather": "Kather"}
    sources = parse_arguments(__doc__, **names)
    print_header(
        "Data", "Have a near-duplicate", "Excluded from training", "Label conflicts", *TRANSFORMS
    )
    for name, dataset in zip(names.values(), map(vgcn.load_dataset, sources), strict=True):
        print_row(name, *count_duplicates(dataset), *(f"{r:.0%}" for r in measure_recalls(dataset)))


if __name__ == "__main__":
    main()
