"""Matrix products that leave no BLAS threads spinning on the cores that a network needs."""

from threading import Lock

import numpy as np

from vgcn._threads import limit_blas_threads

MIN_BLAS_SIZE = 2**16  # Of the left matrix. A smaller one takes less time than limiting BLAS.
_limit_lock = Lock()  # The limit is global, so overlapping contexts would restore the wrong one.


def multiply_matrices(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``a @ b``, computed on one thread."""
    if a.size < MIN_BLAS_SIZE:
        return np.einsum("ij,jk->ik", a, b)
    with _limit_lock, limit_blas_threads():
        return a @ b
