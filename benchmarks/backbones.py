"""Photos: the classifier against a tuned linear probe on the same backbone in `transformers`."""

import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold, train_test_split

import vgcn
from benchmarks.common import (
    format_duration,
    load_dataset_argument,
    print_header,
    print_row,
    time_call,
    time_runners,
)
from benchmarks.pretrained import compute_embeddings, fit_linear_probe, load_backbone
from vgcn.backbones import cache

FOLD_COUNT = 5
FEW_SHOT_COUNT = 50  # Training images.
TIMED_IMAGE_STEP = 2
PRESETS = {"vgcn, balanced": "balanced", "vgcn, fast": "fast"}
PEER_DTYPES = {"`transformers`, fp32": torch.float32, "`transformers`, bf16": torch.bfloat16}


def fit_classifier(preset, paths, y):
    return vgcn.VGCNClassifier(preset=preset, random_state=0).fit(list(paths), y)


def cross_validate(paths, y, embeddings):
    """Return each method's accuracies per fold: from all training images, and from a few.

    Also return runners that predict held-out files, since a first pass is surer of the others.
    """
    accuracies, runners = defaultdict(list), {}
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0).split(y, y)
    for fold, (train, test) in enumerate(folds):
        few_shot, _ = train_test_split(
            train, train_size=FEW_SHOT_COUNT, stratify=y[train], random_state=fold
        )
        timed_paths = list(paths[test[::TIMED_IMAGE_STEP]])
        for name, preset in PRESETS.items():
            models = [fit_classifier(preset, paths[i], y[i]) for i in (train, few_shot)]
            accuracies[name].append([model.score(list(paths[test]), y[test]) for model in models])
            runners[name] = partial(predict_with_vgcn, models[0], timed_paths)
        for name, x in embeddings.items():
            probes = [fit_linear_probe(x[i], y[i]) for i in (train, few_shot)]
            accuracies[name].append([probe.score(x[test], y[test]) for probe in probes])
            runners[name] = partial(predict_with_peer, probes[0], timed_paths, PEER_DTYPES[name])
    return accuracies, runners


def predict_with_vgcn(model, paths):
    return len(model.predict(paths))


def predict_with_peer(probe, paths, dtype):
    return len(probe.predict(compute_embeddings(paths, dtype)))


def main():
    dataset = load_dataset_argument(__doc__)
    paths, y = np.array(dataset.images), np.asarray(dataset.y)
    fit_classifier("balanced", paths[::25], y[::25]).predict(list(paths[:2]))  # Warm-up.
    training_seconds, embeddings = {}, {}
    # Start with an empty feature cache, so that the timed training reads the files.
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(cache, "get_cache_directory", partial(Path, directory)),
    ):
        for name, preset in PRESETS.items():
            _, training_seconds[name] = time_call(fit_classifier, preset, paths, y)
        for name, dtype in PEER_DTYPES.items():
            load_backbone(dtype)
            start = time.perf_counter()
            embeddings[name] = compute_embeddings(paths, dtype)
            fit_linear_probe(embeddings[name], y)
            training_seconds[name] = time.perf_counter() - start
        accuracies, runners = cross_validate(paths, y, embeddings)

    prediction_seconds = time_runners(runners, 3)
    print_header(
        "Method",
        f"From {len(y) - len(y) // FOLD_COUNT} images",
        f"From {FEW_SHOT_COUNT}",
        f"Training on {len(y)} files",
        "Prediction per file",
    )
    for name, seconds in training_seconds.items():
        scores = (f"{score:.1%}" for score in np.mean(accuracies[name], axis=0))
        print_row(name, *scores, *map(format_duration, (seconds, prediction_seconds[name])))


if __name__ == "__main__":
    main()
