"""Feed graphs to a custom PyTorch Geometric training loop."""

import torch
from torch_geometric.loader import DataLoader

import vgcn
from vgcn.nn import Geo

if __name__ == "__main__":  # Spawned DataLoader workers import this file.
    digits = vgcn.load_dataset("digits")
    graphs = vgcn.images_to_graphs(digits.images, digits.y, n_segments=64)
    graphs.save("digits.safetensors")
    dataset = vgcn.load_graphs("digits.safetensors").to_pyg()

    torch.manual_seed(0)
    network = Geo(dataset.num_features, dataset.num_classes, stages=[(64, 3), (128, 2)])
    optimiser = torch.optim.Adam(network.parameters(), 0.003)
    loader = DataLoader(dataset[:1400], 32, shuffle=True, num_workers=1, persistent_workers=True)
    for _ in range(3):
        for batch in loader:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(network(batch), batch.y).backward()
            optimiser.step()

    (test,) = DataLoader(dataset[1400:], batch_size=400)
    print(f"accuracy {(network.eval()(test).argmax(1) == test.y).float().mean():.3f}")
