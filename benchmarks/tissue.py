"""Tissue tiles: a linear probe on the backbone in `transformers`, on the splits of two runs."""

import numpy as np
import torch

from benchmarks.common import parse_arguments, print_header, print_row, read_split
from benchmarks.pretrained import compute_embeddings, fit_linear_probe
from vgcn.nn.hardware import choose_hardware


def main():
    runs = parse_arguments(
        __doc__, random="a run of `vgcn train`", folds="a run with --group and --folds"
    )
    random_rows, fold_rows = map(read_split, runs)
    dtype = choose_hardware("cpu").dtype
    x = compute_embeddings([row["image"] for row in random_rows], dtype)
    y, splits = (np.array([row[name] for row in random_rows]) for name in ("label", "split"))
    folds = np.array([row["fold"] for row in fold_rows])

    def evaluate_probe(is_test):
        return fit_linear_probe(x[~is_test], y[~is_test]).predict(x[is_test]) == y[is_test]

    is_correct = np.concatenate([evaluate_probe(folds == f) for f in np.unique(folds[folds != ""])])
    print_header("Method", "Random split", "Split by slide")
    name = f"`transformers`, {'bf16' if dtype is torch.bfloat16 else 'fp32'}"
    print_row(name, f"{evaluate_probe(splits == 'test').mean():.1%}", f"{is_correct.mean():.1%}")


if __name__ == "__main__":
    main()
