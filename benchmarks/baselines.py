"""Training time of each baseline network on the same graphs: vgcn against plain PyG."""

import torch
from torch_geometric.loader import DataLoader

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    compare_with_peers,
    load_dataset_argument,
    print_header,
)
from benchmarks.pyg_baselines import BASELINES
from benchmarks.pyg_training import convert_to_pyg, train_on_batches

# Per round, chosen so that both sides take about equally long.
VGCN_NODE_COUNT = 2**18
PYG_NODE_COUNT = 2**14


def measure_training(name, dataset):
    model = vgcn.VGCNClassifier(name, epochs=1, validation_fraction=0, device="cpu")
    graph_count = VGCN_NODE_COUNT // model.training_graphs(dataset.images[:9])[0].num_nodes
    graphs = vgcn.images_to_graphs(
        dataset.images[:graph_count],
        dataset.y[:graph_count],
        settings=model.training_settings(dataset),
    )
    plan = model.fit(graphs).plan_
    pyg_graph_count = max(graph_count * PYG_NODE_COUNT // VGCN_NODE_COUNT, plan.recipe.batch_size)
    data_list = convert_to_pyg(graphs[:pyg_graph_count], ["edge_attr"])
    network = BASELINES[name](graphs.num_features, len(graphs.classes), **plan.architecture)
    optimiser = torch.optim.Adam(network.parameters(), plan.recipe.learning_rate, fused=True)

    def train_vgcn():
        model.fit(graphs)
        return len(graphs)

    def train_pyg():
        loader = DataLoader(data_list, plan.recipe.batch_size, shuffle=True)
        train_on_batches(network, optimiser, loader)
        return len(data_list)

    compare_with_peers({f"`{name}`": train_vgcn}, {"PyG": train_pyg}, 3)


def main():
    dataset = load_dataset_argument(__doc__)
    print_header(*COMPARISON_COLUMNS)
    for name in BASELINES:
        measure_training(name, dataset)


if __name__ == "__main__":
    main()
