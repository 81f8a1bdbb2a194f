"""The paper's Table 2, written plainly in PyTorch Geometric. Its state dict equals vgcn's."""

from torch import nn
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool


class PygTable2(nn.Module):
    def __init__(self, feature_count, class_count, attention=True):
        super().__init__()
        widths = [(feature_count, 64), (64, 128), (128, 128)]
        self.convs = nn.ModuleList(
            GATConv(a, b // 2, heads=2) if attention else GCNConv(a, b) for a, b in widths
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(b) for _, b in widths)
        self.lin1, self.norm = nn.Linear(128, 32), nn.BatchNorm1d(32)
        self.lin2, self.head = nn.Linear(32, 32), nn.Linear(32, class_count)

    def forward(self, data):
        h, graph_count = data.x, getattr(data, "num_graphs", None)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = norm(conv(h, data.edge_index)).relu_()
        h = self.norm(self.lin1(global_mean_pool(h, data.batch, graph_count))).relu_()
        return self.head(self.lin2(h).relu_())
