"""Calibrating logits, so that a confidence is the probability of being right."""

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

BIN_COUNT = 15
# The Gaussian prior on the weight of each of two calibrated models.
PRIOR_WEIGHT = 0.6
PRIOR_STD = 0.25


def fit_temperature(logits: np.ndarray, y: np.ndarray) -> float:
    """Return the divisor of ``logits`` that makes the labels ``y`` most likely.

    As in Platt scaling, each label is smoothed by 1 / (n + 2), so that a few validation images
    which are all right do not call for certainty.
    """
    row_count, class_count = logits.shape
    targets = np.full(logits.shape, 1 / ((row_count + 2) * (class_count - 1)))
    targets[np.arange(row_count), y] = (row_count + 1) / (row_count + 2)

    def compute_loss(log_temperature: float) -> float:
        return -(targets * log_softmax(logits / np.exp(log_temperature), axis=1)).sum()

    return float(np.exp(minimize_scalar(compute_loss, bounds=(-3, 3), method="bounded").x))


def fit_ensemble_weights(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a weight for each model in the MxNxK ``logits``, nearly equal with few labels."""

    def compute_loss(weights: np.ndarray) -> float:
        log_likelihoods = log_softmax(np.tensordot(weights, logits, 1), axis=1)[
            np.arange(len(y)), y
        ]
        return ((weights - PRIOR_WEIGHT) ** 2).sum() / (2 * PRIOR_STD**2) - log_likelihoods.sum()

    start = np.full(len(logits), PRIOR_WEIGHT)
    return minimize(compute_loss, start, bounds=[(0, 2)] * len(logits)).x


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected gap between confidence and accuracy, over `BIN_COUNT` equal bins."""
    bins = np.minimum((confidences * BIN_COUNT).astype(np.int64), BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(is_correct))
