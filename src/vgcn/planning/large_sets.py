"""Whether a backbone's gain on a large set is worth running it on every image.

A trial on a few hundred images overstates that gain, since a network gains more from further
images than a linear probe does.
"""

import math
from dataclasses import replace

import numpy as np

from vgcn.datasets.samples import TEST, TRAIN
from vgcn.datasets.splits import select_holdout
from vgcn.nn.defaults import LARGE_DATASET_SIZE
from vgcn.nn.inference import infer_graphs
from vgcn.planning.backbone_selection import BackboneSelection
from vgcn.planning.evaluation import MAX_FOLD_COUNT, CandidateEvaluator
from vgcn.planning.hyperparameters import Candidate, complete_classification_plan
from vgcn.settings.models import DEFAULT_MODEL
from vgcn.training.data import TrainingData
from vgcn.training.fitting import fit_plan

MIN_ERROR_REDUCTION = 0.01  # As a fraction of all images.
HOLDOUT_FRACTION = 0.15
# The errors of the balanced preset over those of the fast one. The ratio is 0.45 on MNIST, 0.60 on
# CIFAR-10, 0.73 on Kather's tiles and 0.76 on Fashion-MNIST.
FULL_RUN_ERROR_FACTOR = 0.65
PROBE_CURVE_EXPONENT = -0.25  # A linear probe's error is proportional to the image count ** this.


def check_backbone_cost(
    candidate: Candidate, evaluator: CandidateEvaluator, backbone: BackboneSelection
) -> None:
    """Decline ``backbone`` if the set is large, and a network alone would be almost as accurate.

    The cost does not count on a GPU, or under the preset best.
    """
    data, request = evaluator.data, evaluator.data.request
    image_count = int(data.graphs.in_split(TRAIN).sum())
    if (
        image_count < LARGE_DATASET_SIZE
        or request.preset == "best"
        or request.hardware.device.type != "cpu"
        or (network_error := _measure_fast_run_error(data)) is None
    ):
        return
    network_error *= 1 if request.preset == "fast" else FULL_RUN_ERROR_FACTOR
    trial_image_count = len(evaluator.indices) * (1 - 1 / MAX_FOLD_COUNT)
    probe_error = evaluator.evaluate(candidate).error
    probe_error *= (image_count / trial_image_count) ** PROBE_CURVE_EXPONENT
    ensemble_error = estimate_ensemble_error(network_error, probe_error)
    expectation = (
        f"From {image_count:,} images, a network is expected to have {network_error:.1%} errors "
        f"alone, and {ensemble_error:.1%} with a backbone."
    )
    if network_error - ensemble_error < MIN_ERROR_REDUCTION:
        backbone.decline(f"{expectation} That gain is not worth running one on every image.")
    else:
        backbone.reason += f" {expectation}"


def estimate_ensemble_error(first: float, second: float) -> float:
    """Return an empirical estimate, which is between 0.7 and 1 times the lower of two errors."""
    return first * second / (math.hypot(first, second) or 1)


def _measure_fast_run_error(data: TrainingData) -> float | None:
    """Return the error of the fast preset on held-out training images, if there are any."""
    indices = np.flatnonzero(data.graphs.in_split(TRAIN))
    y = data.graphs.class_indices()[1][indices]
    is_test = select_holdout(y, data.graphs.split_group_ids[indices], HOLDOUT_FRACTION, 0)
    if not is_test.any():
        return None
    flips = {key: value for key, value in data.request.recipe_options.items() if key == "flips"}
    request = replace(data.request, preset="fast", recipe_options=flips, seed=0)
    settings = data.graphs.settings
    if not data.has_given_size:
        spec = request.get_model_spec(DEFAULT_MODEL)
        fast_settings = spec.make_settings(round(data.median_image_area), request.preset)
        settings = settings.changed(n_segments=fast_settings.n_segments)
    splits = np.where(is_test, TEST, TRAIN).astype(np.int8)
    graphs = replace(data.build_sample(settings, None, indices), splits=splits)
    trial = TrainingData(graphs, request)
    plan = complete_classification_plan(Candidate(DEFAULT_MODEL, settings), trial, {})
    compute_logits = fit_plan(plan, trial).compute_logits
    logits = infer_graphs(compute_logits, graphs, request.hardware, np.flatnonzero(is_test))
    return float(np.mean(logits.argmax(1).numpy() != y[is_test]))
