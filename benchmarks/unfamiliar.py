"""The fraction of each kind of image that default models flag as out-of-distribution."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import vgcn
from benchmarks.common import parse_arguments, print_header, print_row
from vgcn.datasets.directories import find_images
from vgcn.datasets.samples import TEST
from vgcn.datasets.splits import complete_splits

SLIDE_PATTERN = r"CRC-Prim-HE-(\d\d)"
IMAGE_SHAPE = 150, 150, 3


def measure_flagged_fractions(dataset, ood_sets):
    """Train on ``dataset``, and assess its test images, ``ood_sets`` and grey test images."""
    model = vgcn.VGCNClassifier(backbone="none", random_state=0)
    graphs = model.training_graphs(dataset)
    graphs = replace(graphs, splits=complete_splits(graphs, {TEST: 0.2}, 0))
    model.fit(graphs, images=dataset.images)
    test_paths = dataset.select(graphs.in_split(TEST)).images
    image_sets = {
        "Its own test images": test_paths,
        **ood_sets,
        "Its test images in grey": [Image.open(path).convert("L") for path in test_paths],
    }
    return {name: model.assess(images).unfamiliar.mean() for name, images in image_sets.items()}


def main():
    kather, flowers, bsds = parse_arguments(
        __doc__, kather="tiles", flowers="photos", bsds="photos"
    )
    tiles, photos = map(vgcn.load_dataset, (kather, flowers))
    rng = np.random.default_rng(0)
    colours = [(0, 0, 0), (255, 255, 255), *rng.integers(256, size=(98, 3))]
    noise = [rng.normal(128, sigma, IMAGE_SHAPE).clip(0, 255) for sigma in range(10, 100, 2)]
    ood_sets = {
        "BSDS photos": find_images(Path(bsds)),
        "Solid colours": [np.full(IMAGE_SHAPE, colour, np.uint8) for colour in colours],
        "Noise": np.uint8([*noise, *rng.integers(256, size=(45, *IMAGE_SHAPE))]),
    }
    cases = {  # The training data, and the images of the other dataset.
        "Kather": (tiles, photos.images),
        "Kather, tested on unseen slides": (
            vgcn.load_dataset(kather, group=SLIDE_PATTERN),
            photos.images,
        ),
        "Flowers": (photos, tiles.images[::5]),
    }
    columns = [
        measure_flagged_fractions(dataset, ood_sets | {"Flowers, or for their model, tissue": ood})
        for dataset, ood in cases.values()
    ]
    print_header("Flagged as out-of-distribution by a model of", *cases)
    for name in columns[0]:
        print_row(name, *(f"{fractions[name]:.1%}" for fractions in columns))


if __name__ == "__main__":
    main()
