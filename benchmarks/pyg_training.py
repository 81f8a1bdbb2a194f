"""The training loop of the PyTorch Geometric peers."""

from contextlib import nullcontext

import torch
from torch.nn.functional import cross_entropy


def convert_to_pyg(graphs, unused_keys=()):
    """Return a list of PyG ``Data`` without ``unused_keys``, so that PyG does not collate them."""
    data_list = [graph.to_pyg() for graph in graphs]
    for data in data_list:
        for key in unused_keys:
            del data[key]
    return data_list


def train_on_batches(network, optimiser, batches, *, use_bf16=False):
    network.train()
    for batch in batches:
        optimiser.zero_grad()
        with torch.autocast("cpu") if use_bf16 else nullcontext():
            loss = cross_entropy(network(batch), batch.y)
        loss.backward()
        optimiser.step()
