"""Default training on 24,000 tissue tiles of 64x64 pixels, for which a backbone adds little."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import vgcn
from benchmarks.common import print_header, print_row, time_cold_fit

CLASSES = "tumor", "stroma", "lympho", "mucosa", "adipose", "empty"  # Substrings of Kather's names.
TILE_COUNTS = {"train": 24_000, "test": 3000}
TILE_SIDE = 64  # In pixels.
TEST_FRACTION = 0.15  # Of the source images.


def write_tiles(source, directory):
    """Return each split's paths, labels and source images. A tile is a random crop."""
    dataset, rng, splits = vgcn.load_dataset(source), np.random.default_rng(0), {}
    is_used = np.array([any(part in name.lower() for part in CLASSES) for name in dataset.classes])
    is_test = rng.random(len(dataset)) < TEST_FRACTION
    for split, count in TILE_COUNTS.items():
        indices = np.flatnonzero(is_used[dataset.y] & (is_test == (split == "test")))
        indices = np.sort(np.resize(rng.permutation(indices), count))
        paths = [directory / f"{split}-{number}.jpg" for number in range(count)]
        for path, index, position in zip(paths, indices, rng.random((count, 2)), strict=True):
            if not path.exists():
                image = Image.open(dataset.images[index])
                corner = (position * np.subtract(image.size, TILE_SIDE)).round()
                image.crop((*corner, *corner + TILE_SIDE)).save(path, quality=95)
        splits[split] = paths, dataset.y[indices], indices
    return splits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a directory per class of Kather's tiles")
    parser.add_argument("--directory", type=Path, default=Path("vgcn-runs/small-tiles"))
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    splits = write_tiles(arguments.source, arguments.directory)
    model = vgcn.VGCNClassifier(random_state=0)
    seconds, cpu_seconds = time_cold_fit(model, *splits["train"])
    accuracy = f"{model.score(*splits['test'][:2]):.1%}"
    print_header("Backbone used", "Accuracy", "Training", "CPU time")
    print_row(model.backbone_ or "none", accuracy, f"{seconds:.0f} s", f"{cpu_seconds:.0f} s")
    print(f"\n{model.plan_.reasons['backbone']}")


if __name__ == "__main__":
    main()
