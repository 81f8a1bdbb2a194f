"""Principal components of a backbone's patches, so that a network on many regions stays fast."""

import numpy as np

from vgcn._threads import limit_blas_threads
from vgcn.graphs.graphset import GraphSet

WHITENING_EXPONENT = 0.25  # A component is divided by its variance to this power. 0.5 would whiten.


@limit_blas_threads()
def fit_pca_projection(graphs: GraphSet, width: int) -> np.ndarray:
    """Return the affine matrix from the raw patches of ``graphs`` to ``width`` components."""
    rows = graphs.sample_nodes(np.arange(len(graphs)), 0)
    x = graphs.arrays.x[rows, graphs.layout.base_feature_count :]
    mean = x.mean(axis=0)
    x -= mean
    variances, axes = (part[..., ::-1][..., :width] for part in np.linalg.eigh(x.T @ x / len(x)))
    variances = np.maximum(variances, 1e-6 * variances[0] + 1e-12)
    scale = np.sqrt(np.mean(variances ** (1 - 2 * WHITENING_EXPONENT)))
    axes = axes * variances**-WHITENING_EXPONENT / scale
    return np.vstack([axes, -mean @ axes]).astype(np.float32, order="C")
