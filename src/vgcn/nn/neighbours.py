"""Adjacency lists that stay valid when a graph is moved to other rows of a batch."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class NeighbourLists[Array: (np.ndarray, Tensor)](NamedTuple):
    """The sources of each node's incoming edges, including its self-loop. All arrays are int32.

    Edge k of node i, for k below ``degrees[i]``, is from node ``i + deltas[first_edges[i] + k]``.
    A batch therefore gathers only the per-node arrays, and shares ``deltas`` with the whole set.
    """

    first_edges: Array
    degrees: Array
    deltas: Array
