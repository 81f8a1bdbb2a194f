"""Logistic regression on one row of features per image."""

import warnings

import numpy as np

from vgcn._threads import limit_blas_threads

MAX_ITERATIONS = 100
MEAN_PATCH_WEIGHT = 0.5  # Relative to the token, which says more of a photo when there are few.
INVERSE_PENALTY = 60.0  # Divided by the number of columns.


@limit_blas_threads()
def fit_linear_probe(
    x: np.ndarray,
    y: np.ndarray,
    group_ids: np.ndarray,
    class_count: int,
    *,
    is_embedding: bool,
    sample_weight: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Return a float32 matrix from the rows of ``x`` to logits, with the bias as its last row.

    Images of one class from one group, such as a slide, are correlated. So n of them count as the
    square root of n, and a class counts by the square root of its size too.

    Args:
        is_embedding: Whether ``x`` is a backbone's token and mean patch. Each half is then scaled
            as a whole, since the backbone has learned how much each column should count.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    x = x.astype(np.float32)
    mean, scale = x.mean(axis=0), x.std(axis=0)
    if is_embedding:
        half_scales = np.sqrt((scale.reshape(2, -1) ** 2).mean(axis=1)) / (1, MEAN_PATCH_WEIGHT)
        scale = half_scales.repeat(len(scale) // 2).astype(np.float32)
    scale = np.maximum(scale, 1e-6)
    keys = group_ids * class_count + y
    _, cells, cell_sizes = np.unique(keys, return_inverse=True, return_counts=True)
    class_sizes = np.bincount(y, weights := cell_sizes[cells] ** -0.5)
    weights = sample_weight * weights * (class_sizes.mean() / class_sizes[y]) ** 0.5
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression(alpha=x.shape[1] / INVERSE_PENALTY, max_iter=MAX_ITERATIONS)
        model.fit((x - mean) / scale, y, weights)
    slopes = model.coef_.T / scale[:, None]
    columns = np.vstack([slopes, model.intercept_ - mean @ slopes])
    matrix = np.zeros((x.shape[1] + 1, class_count), np.float32)
    matrix[:, model.classes_] = columns if columns.shape[1] > 1 else columns * (-0.5, 0.5)
    return matrix
