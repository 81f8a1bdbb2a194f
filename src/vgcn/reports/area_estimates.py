"""Error-adjusted areas and accuracies from a probability sample of points.

These are the stratified estimators of Olofsson et al. (2014), "Good practices for estimating area
and assessing accuracy of land change", with the map's classes as the strata.
"""

import numpy as np
from scipy.special import ndtri

from vgcn.reports.intervals import UPPER_QUANTILE

MIN_STRATUM_POINTS = 2  # With fewer, the variance of a stratum cannot be estimated.


def estimate_areas(confusion: np.ndarray, mapped_areas: np.ndarray) -> dict[str, np.ndarray]:
    """Return each estimate with the half-width of its 95% interval, along a last axis of length 2.

    Args:
        confusion: The numbers of points, with a row per true class and a column per mapped class.
            A class with a mapped area needs `MIN_STRATUM_POINTS` in its column.
        mapped_areas: The area of each class in the map, in the unit of the result.
    """
    weights, point_counts = mapped_areas / mapped_areas.sum(), confusion.sum(axis=0)
    fractions = confusion / np.maximum(point_counts, 1)
    fraction_variances = fractions * (1 - fractions) / np.maximum(point_counts - 1, 1)
    cells, variances = weights * fractions, weights**2 * fraction_variances
    proportions, proportion_variances = cells.sum(axis=1), variances.sum(axis=1)
    with np.errstate(invalid="ignore"):
        recall = cells.diagonal() / proportions
        omission_variances = proportion_variances - variances.diagonal()
        recall_variances = (
            (1 - recall) ** 2 * variances.diagonal() + recall**2 * omission_variances
        ) / proportions**2
    total = mapped_areas.sum()
    estimates = {
        "area": (total * proportions, total**2 * proportion_variances),
        "precision": (
            np.where(weights, fractions.diagonal(), np.nan),
            fraction_variances.diagonal(),
        ),
        "recall": (recall, recall_variances),
        "accuracy": (cells.trace(), variances.trace()),
    }
    return {
        name: np.stack([value, ndtri(UPPER_QUANTILE) * np.sqrt(variance)], axis=-1)
        for name, (value, variance) in estimates.items()
    }
