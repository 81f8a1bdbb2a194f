"""Use a custom PyTorch Geometric model with vgcn's graphs, training, saving and explanations."""

import torch
from torch_geometric.nn import BatchNorm, GINEConv, global_max_pool

import vgcn


class CustomNetwork(torch.nn.Module):
    def __init__(self, feature_count, class_count):
        super().__init__()
        self.embed = torch.nn.Linear(feature_count, 64)
        self.conv = GINEConv(torch.nn.Linear(64, 64), edge_dim=2)
        self.norm = BatchNorm(64)
        self.head = torch.nn.Linear(64, class_count)

    def forward(self, data):
        h = self.conv(self.embed(data.x).relu(), data.edge_index, data.edge_attr / 10)
        return self.head(global_max_pool(self.norm(h).relu(), data.batch))


digits = vgcn.load_dataset("digits")
images, y = digits.images[digits.y < 3], digits.y[digits.y < 3]
options = {"n_segments": 25, "epochs": 15, "batch_size": 32, "learning_rate": 0.01}
model = vgcn.VGCNClassifier(CustomNetwork, random_state=0, **options)
model.fit(images[:400], y[:400]).save("custom")

model = vgcn.load_model("custom", model=CustomNetwork)  # The file holds weights, never code.
print(model.explain(images[400]))
print(f"accuracy {model.score(images[400:], y[400:]):.3f}")
