"""An adapter from a user's PyTorch Geometric model to the `Network` interface."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from vgcn.nn.batch import GraphBatch
from vgcn.nn.models.network import Network


class PyGModelAdapter(Network):
    """Wraps ``factory(features, classes)``, a module that maps a PyG ``Batch`` to logits.

    They have a row per graph, or with ``is_per_node`` per node.
    The module runs in float32, and its logits are also its embedding.
    """

    def __init__(
        self,
        factory: Callable[[int, int], nn.Module],
        features: int,
        classes: int,
        *,
        is_per_node: bool = False,
    ) -> None:
        super().__init__()
        self.module = factory(features, classes)
        self.head = nn.Identity()
        self.classes, self.is_per_node = classes, is_per_node

    def embed(self, batch: GraphBatch) -> Tensor:
        from torch_geometric.data import Batch

        topology = batch.topology
        edges = np.stack([topology.sources, topology.targets])
        arrays: dict[str, np.ndarray | None] = {
            "edge_index": edges[:, edges[0] != edges[1]].astype(np.int64),
            "edge_attr": batch.edge_attr() if batch.edge_attr else None,
            "pos": batch.pos,
            "batch": topology.graph_means.targets.astype(np.int64),
            "ptr": topology.node_offsets,
        }
        tensors = {
            name: torch.from_numpy(array) for name, array in arrays.items() if array is not None
        }
        logits = self.module(Batch(x=batch.x, **tensors).to(batch.x.device))
        row_count = topology.node_count if self.is_per_node else len(topology.node_offsets) - 1
        if logits.shape != (expected_shape := (row_count, self.classes)):
            raise ValueError(
                f"The model must return logits of shape {expected_shape}, not {logits.shape}."
            )
        return logits
