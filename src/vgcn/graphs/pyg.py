"""Conversion of graphs to PyTorch Geometric objects. Importing this module imports torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, Dataset


def as_data(arrays: dict[str, np.ndarray]) -> Data:
    """Return ``Data(**tensors)``. Bypass its setters, which take as long as segmenting a digit."""
    data = Data()
    tensors = zip(arrays, map(torch.from_numpy, arrays.values()), strict=True)
    try:
        data._store._mapping.update(tensors)
    except AttributeError:  # Another PyG version may rename these private attributes.
        return Data(**dict(tensors))
    return data


class GraphDataset(Dataset):
    """A PyG ``Dataset`` that creates each ``Data`` on access, from a set's flat arrays.

    Args:
        graphs: A `GraphSet`.
        transform: A PyG transform that is applied to each graph on access.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> graphs = vgcn.images_to_graphs(np.zeros((3, 8, 8), np.uint8), ["a", "b", "a"], 4)
        >>> dataset = vgcn.GraphDataset(graphs)
        >>> len(dataset), dataset.num_classes
        (3, 2)
    """

    def __init__(self, graphs: Any, transform: Callable[[Data], Data] | None = None) -> None:
        super().__init__(transform=transform)
        self.graphs = graphs

    def len(self) -> int:
        return len(self.graphs)

    def get(self, idx: int) -> Data:
        return self.graphs[int(idx)].to_pyg()

    @property
    def num_classes(self) -> int:
        if self.graphs.node_classes:
            return len(self.graphs.node_classes)
        if self.graphs.y is None or not (classes := self.graphs.classes):
            return 0
        return len(classes) if isinstance(classes[0], str) else int(max(classes)) + 1
