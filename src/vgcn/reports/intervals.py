"""Confidence intervals of an accuracy."""

import numpy as np
from scipy.special import ndtri, stdtrit

UPPER_QUANTILE = 0.975  # For a two-sided 95% interval.


def compute_accuracy_interval(
    is_correct: np.ndarray, group_ids: np.ndarray | None = None
) -> list[float]:
    """Return the 95% Wilson score interval. ``group_ids`` are consecutive integers from 0."""
    accuracy, z = is_correct.mean(), ndtri(UPPER_QUANTILE)
    n = len(is_correct) if group_ids is None else _estimate_effective_size(is_correct, group_ids)
    centre = accuracy + z**2 / (2 * n)
    half_width = z * np.sqrt(accuracy * (1 - accuracy) / n + z**2 / (4 * n**2))
    low, high = np.array([centre - half_width, centre + half_width]) / (1 + z**2 / n)
    return [float(np.clip(low, 0, accuracy)), float(np.clip(high, accuracy, 1))]


def _estimate_effective_size(is_correct: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the effective sample size of grouped images, after Korn and Graubard.

    It follows from the between-group variance, with a Student's t correction because few groups
    estimate that variance poorly. (A bootstrap of three groups never leaves their range.) The lower
    bound treats each group as one image, and also applies if the variance cannot be estimated.
    """
    group_sizes, accuracy, n = np.bincount(group_ids), is_correct.mean(), len(is_correct)
    group_count, min_size = len(group_sizes), n**2 / (group_sizes**2).sum()
    if group_count == 1 or accuracy in (0, 1):
        return min_size
    residuals = np.bincount(group_ids, is_correct - accuracy)
    variance = group_count / (group_count - 1) * (residuals**2).sum() / n**2
    binomial_variance = accuracy * (1 - accuracy) / n
    correction = (ndtri(UPPER_QUANTILE) / stdtrit(group_count - 1, UPPER_QUANTILE)) ** 2
    return max(min_size, correction * n * binomial_variance / max(variance, binomial_variance))
