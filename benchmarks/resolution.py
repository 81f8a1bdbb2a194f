"""Accuracy on a run's test tiles at their own resolution, at half of it and at twice it."""

from PIL import Image

import vgcn
from benchmarks.common import parse_arguments, read_split


def resize_image(image, factor):
    return image.resize([round(factor * side) for side in image.size], Image.Resampling.BICUBIC)


def main():
    (run,) = parse_arguments(__doc__, run="trained on a directory of 8-bit images")
    rows = [row for row in read_split(run) if row["split"] == "test"]
    images, y = [Image.open(row["image"]).copy() for row in rows], [row["label"] for row in rows]
    model = vgcn.load_model(run)
    scores = [
        model.score([resize_image(image, factor) for image in images], y) for factor in (1, 0.5, 2)
    ]
    print("\nOriginal size: {:.1%}. Halved: {:.1%}. Doubled: {:.1%}.".format(*scores))


if __name__ == "__main__":
    main()
