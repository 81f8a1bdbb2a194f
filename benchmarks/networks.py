"""The paper's Table 2 network on the same graphs: vgcn against PyG, in training and prediction."""

from functools import partial

import torch
from torch_geometric.loader import DataLoader

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    compare_with_peers,
    load_dataset_argument,
    make_loop_runner,
    print_header,
)
from benchmarks.pyg_table2 import PygTable2
from benchmarks.pyg_training import convert_to_pyg, train_on_batches
from vgcn.nn.hardware import choose_hardware

# Per round, chosen so that both sides take about equally long.
VGCN_GRAPH_COUNT = 12_800
PYG_GRAPH_COUNT = 2_560
SINGLE_GRAPH_COUNT = 200


def main():
    dataset = load_dataset_argument(__doc__)
    graphs = vgcn.images_to_graphs(dataset.images[:VGCN_GRAPH_COUNT], dataset.y[:VGCN_GRAPH_COUNT])
    data_list = convert_to_pyg(graphs[:PYG_GRAPH_COUNT], ["edge_attr", "pos"])

    precisions = ["bf16", "fp32"] if choose_hardware("cpu").dtype is torch.bfloat16 else ["fp32"]
    options = {"epochs": 1, "validation_fraction": 0, "device": "cpu"}
    models = {p: vgcn.VGCNClassifier("vgcn-gat", precision=p, **options) for p in precisions}
    network = PygTable2(graphs.num_features, len(graphs.classes))
    optimiser = torch.optim.Adam(network.parameters(), 0.001, fused=True)

    def train_vgcn(precision):
        models[precision].fit(graphs)
        return len(graphs)

    def train_pyg(precision):
        loader = DataLoader(data_list, 128, shuffle=True)
        train_on_batches(network, optimiser, loader, use_bf16=precision == "bf16")
        return len(data_list)

    def predict_vgcn(precision):
        return len(models[precision].predict(graphs))

    def predict_pyg(batch_size, precision):
        network.eval()
        with torch.inference_mode(), torch.autocast("cpu", enabled=precision == "bf16"):
            return len(torch.cat([network(batch) for batch in DataLoader(data_list, batch_size)]))

    print_header(*COMPARISON_COLUMNS)
    compare_with_peers(
        {f"Training, batch 128, {p}": partial(train_vgcn, p) for p in precisions},
        {f"PyG, {p}": partial(train_pyg, p) for p in precisions},
        3,
    )
    compare_with_peers(
        {f"Prediction in batches, {p}": partial(predict_vgcn, p) for p in precisions},
        {
            f"PyG, batch {batch_size}, {p}": partial(predict_pyg, batch_size, p)
            for batch_size in (64, 128, 256)
            for p in precisions
        },
        3,
    )
    single_graphs = [graphs[i : i + 1] for i in range(SINGLE_GRAPH_COUNT)]
    runner = make_loop_runner(models["fp32"].predict, single_graphs)
    peer_runner = make_loop_runner(network, data_list[:SINGLE_GRAPH_COUNT])
    with torch.inference_mode():
        compare_with_peers({"Prediction of one graph, fp32": runner}, {"PyG, fp32": peer_runner})


if __name__ == "__main__":
    main()
