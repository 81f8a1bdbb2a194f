"""Label-error detection: corrupt random labels, cross-validate, and check the listed suspects."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import vgcn
from benchmarks.common import load_dataset_argument
from vgcn.runs.classification import run_classification

CORRUPTED_FRACTION = 0.05
FOLD_COUNT = 5


def main():
    dataset, rng = load_dataset_argument(__doc__), np.random.default_rng(0)
    y, class_count = dataset.y.copy(), len(dataset.classes)
    corrupted_count = round(CORRUPTED_FRACTION * len(y))
    indices = rng.permutation(len(y))[:corrupted_count]
    y[indices] = (y[indices] + rng.integers(1, class_count, corrupted_count)) % class_count
    with TemporaryDirectory() as run:
        run_classification(
            vgcn.VGCNClassifier(backbone="none"), replace(dataset, y=y), Path(run), folds=FOLD_COUNT
        )
        suspects = json.loads((Path(run) / "metrics.json").read_bytes())["suspects"]
    is_corrupted = np.isin([suspect["index"] for suspect in suspects], indices)
    top_count = is_corrupted[:corrupted_count].sum()
    print(
        f"\nOf {corrupted_count} corrupted labels, {top_count} ({top_count / corrupted_count:.1%}) "
        f"are among the first {corrupted_count} suspects, and {is_corrupted.sum()} among all "
        f"{len(suspects)}."
    )


if __name__ == "__main__":
    main()
