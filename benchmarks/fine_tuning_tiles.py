"""A classifier's backbone, frozen and fine-tuned, on Kather's tiles with folds by slide."""

import re

import numpy as np

import vgcn
from benchmarks.common import parse_arguments, print_header, print_row
from vgcn.datasets.splits import assign_folds
from vgcn.settings.backbones import DEFAULT_BACKBONE

FOLD_COUNT = 5


def count_correct(directory, fold, fine_tune):
    """Train without ``fold``, and return its counts of correct tiles and of all tiles."""
    data = vgcn.load_dataset(directory)
    paths, y = np.array(data.images, object), np.asarray(data.y)
    slides = np.array([int(re.search(r"CRC-Prim-HE-(\d\d)", str(path))[1]) for path in paths])
    is_test = assign_folds(np.unique(y, return_inverse=True)[1], slides, FOLD_COUNT, 0) == fold
    model = vgcn.VGCNClassifier(backbone=DEFAULT_BACKBONE, fine_tune=fine_tune, random_state=0)
    model.fit(list(paths[~is_test]), y[~is_test], slides[~is_test])
    return np.count_nonzero(model.predict(list(paths[is_test])) == y[is_test]), is_test.sum()


def main():
    (directory,) = parse_arguments(__doc__, data="a directory per class of Kather's tiles")
    print_header("Backbone", "Accuracy")
    for name, fine_tune in {"Frozen": False, "Fine-tuned": True}.items():
        counts = np.sum([count_correct(directory, f, fine_tune) for f in range(FOLD_COUNT)], axis=0)
        print_row(name, f"{counts[0] / counts[1]:.1%}")


if __name__ == "__main__":
    main()
