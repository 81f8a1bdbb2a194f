"""Large tissue images whose label concerns the whole image, against a probe on 3x3 windows."""

import argparse
import re
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import vgcn
from benchmarks.common import print_header, print_row, time_cold_fit
from benchmarks.pretrained import CROP_SIDE, compute_tokens, fit_linear_probe, load_backbone
from vgcn.nn.hardware import choose_hardware

CLASSES = "tumor", "stroma", "complex", "debris"  # Substrings of Kather's class names.
TEST_SLIDES = 1, 4, 7
IMAGE_COUNTS = {"train": 240, "test": 80}
TILE_SIDE = 256  # In pixels.
MOSAIC_SIDE = 6  # In tiles.
CLASS_TILE_COUNT = 3  # Distinct tiles of an image's class, which repeat with random flips.
CLASS_AREA_FRACTION = 2 / 3  # The remainder is any tissue of the same slide.
WINDOWS_PER_SIDE = 3


def write_images(source, directory):
    """Return each split's paths, labels and slides. An image is a mosaic of one slide's tiles."""
    dataset, rng, splits = vgcn.load_dataset(source), np.random.default_rng(0), {}
    slides = np.array([int(re.search(r"HE-(\d\d)", str(path))[1]) for path in dataset.images])
    names = np.char.lower(dataset.classes)[dataset.y]
    for split, count in IMAGE_COUNTS.items():
        paths = [directory / f"{split}-{index}.jpg" for index in range(count)]
        y, groups = np.arange(count) % len(CLASSES), []
        for path, label in zip(paths, y, strict=True):
            is_member = np.char.find(names, CLASSES[label]) >= 0
            in_split = np.isin(slides, TEST_SLIDES) == (split == "test")
            groups.append(rng.choice(slides[is_member & in_split]))
            in_slide, tile_count = slides == groups[-1], MOSAIC_SIDE**2
            members = rng.choice(np.flatnonzero(in_slide & is_member), CLASS_TILE_COUNT)
            indices = np.where(
                rng.random(tile_count) < CLASS_AREA_FRACTION,
                rng.choice(members, tile_count),
                rng.choice(np.flatnonzero(in_slide), tile_count),
            )
            flips = rng.integers(len(Image.Transpose), size=tile_count).tolist()
            if not path.exists():
                write_mosaic(path, [dataset.images[index] for index in indices], flips)
        splits[split] = paths, y, np.array(groups)
    return splits


def write_mosaic(path, tile_paths, flips):
    mosaic = Image.new("RGB", (TILE_SIDE * MOSAIC_SIDE,) * 2)
    for index, (tile_path, flip) in enumerate(zip(tile_paths, flips, strict=True)):
        tile = Image.open(tile_path).transpose(flip).resize((TILE_SIDE, TILE_SIDE))
        mosaic.paste(tile, tuple(TILE_SIDE * cell for cell in divmod(index, MOSAIC_SIDE)))
    mosaic.save(path, quality=90)


class WindowProbe:
    """A tuned logistic regression on the token and the mean patch, averaged over the windows."""

    def __init__(self):
        self.dtype = choose_hardware("cpu").dtype
        load_backbone(self.dtype)

    def compute_embedding(self, path):
        size = (WINDOWS_PER_SIDE * CROP_SIDE,) * 2
        image = Image.open(path)
        image.draft("RGB", size)
        rows = np.vsplit(np.asarray(image.resize(size)), WINDOWS_PER_SIDE)
        windows = [window for row in rows for window in np.hsplit(row, WINDOWS_PER_SIDE)]
        tokens = compute_tokens(windows, self.dtype)
        return torch.cat([tokens[:, 0].mean(0), tokens[:, 1:].mean((0, 1))]).numpy()

    def fit(self, paths, y, groups):
        self.probe = fit_linear_probe(np.array([*map(self.compute_embedding, paths)]), y, groups)

    def score(self, paths, y):
        return self.probe.score(np.array([*map(self.compute_embedding, paths)]), y)


METHODS = {"vgcn": partial(vgcn.VGCNClassifier, random_state=0), "windows": WindowProbe}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a directory per class of Kather's tiles")
    parser.add_argument("--directory", type=Path, default=Path("vgcn-runs/large-images"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    splits = write_images(arguments.source, arguments.directory)
    print_header("Method", "Plan", "Accuracy", "Training", "CPU time")
    for name in arguments.methods:
        model = METHODS[name]()
        seconds, cpu_seconds = time_cold_fit(model, *splits["train"])
        plan = model.plan_.model if name == "vgcn" else "3x3 windows in `transformers`"
        accuracy = model.score(*splits["test"][:2])
        print_row(name, plan, f"{accuracy:.1%}", f"{seconds:.0f} s", f"{cpu_seconds:.0f} s")


if __name__ == "__main__":
    main()
