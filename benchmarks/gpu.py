"""On a GPU: the default model, Table 2 beside compiled PyG, and photos beside `transformers`."""

import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.loader import DataLoader
from torch_geometric.utils import add_self_loops

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    compare_with_peers,
    format_duration,
    parse_arguments,
    print_comparison,
    print_header,
    print_row,
    run_in_new_process,
    time_runners,
)
from benchmarks.gpu_photos import compare_photos
from benchmarks.pyg_table2 import PygTable2
from vgcn.datasets.samples import TEST
from vgcn.graphs.fingerprint import compute_fingerprint
from vgcn.nn import collate
from vgcn.nn.hardware import choose_hardware
from vgcn.nn.registry import MODELS
from vgcn.settings.plan import CLASSIFICATION, Plan
from vgcn.training.graph_sampler import GraphSampler
from vgcn.training.trainer import Trainer

GRAPH_COUNT = 25_600
BATCH_SIZE = 128
PREDICTION_BATCH_SIZE = 2560
SEED_COUNT = 3


def make_epoch_runner(name, graphs, images=None):
    """Return a runner of one training epoch, with its shuffling, batching and augmentation."""
    spec, hardware = MODELS[name], choose_hardware("cuda")
    architecture, recipe = spec.make_hyperparameters(compute_fingerprint(graphs), "balanced")
    recipe = replace(recipe, batch_size=BATCH_SIZE)
    plan = Plan(task=CLASSIFICATION, model=name, settings=graphs.settings, recipe=recipe)
    network = spec.make_network(graphs.num_features, len(graphs.classes), **architecture)
    network.adapt_to(graphs, np.arange(len(graphs)), 0)
    sampler = GraphSampler(graphs, plan, 0, images, torch.get_num_threads(), hardware.device)
    trainer = Trainer(network.to(hardware.device), sampler, hardware)
    return lambda: int(trainer.run_steps(0)[2])


def make_pyg_batches(pyg_graphs, batch_size):
    return [
        SimpleNamespace(
            **{name: batch[name].cuda() for name in ("x", "edge_index", "batch", "y")},
            num_graphs=batch.num_graphs,
        )
        for batch in DataLoader(pyg_graphs, batch_size)
    ]


def make_pyg_network(graphs, **compile_options):
    network = PygTable2(graphs.num_features, len(graphs.classes)).cuda()
    for conv in network.convs:  # Adding the loops would synchronise, so the batches have them.
        conv.add_self_loops = False
    return torch.compile(network, **compile_options)


def make_pyg_training_runner(network, batches, precision):
    optimiser = torch.optim.Adam(network.parameters(), 0.001, fused=True)

    def run_epoch():
        for batch in batches:
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                loss = cross_entropy(network(batch), batch.y)
            loss.backward()
            optimiser.step()
        torch.cuda.synchronize()
        return GRAPH_COUNT

    return run_epoch


@torch.inference_mode()
def predict_batches(network, batches, *, autocast):
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        return len(torch.cat([network(batch) for batch in batches]).cpu())


def compare_table2(graphs):
    pyg_graphs = [graph.to_pyg() for graph in graphs]
    for graph in pyg_graphs:
        del graph.edge_attr, graph.pos
        graph.edge_index = add_self_loops(graph.edge_index)[0]
    batches = make_pyg_batches(pyg_graphs, BATCH_SIZE)
    # CUDA graphs need one shape. Dropping edges gives that, and can only favour PyG's time.
    edge_count = min(batch.edge_index.shape[1] for batch in batches)
    uniform_batches = [
        SimpleNamespace(**vars(batch) | {"edge_index": batch.edge_index[:, :edge_count].clone()})
        for batch in batches
    ]
    runners = {"Training": make_epoch_runner("vgcn-gat", graphs)}
    peers = {
        f"PyG, compiled, {precision}": make_pyg_training_runner(
            make_pyg_network(graphs, dynamic=True), batches, precision
        )
        for precision in ("fp32", "bf16")
    }
    replayed_peer = "PyG, compiled and replayed, one shape"
    replayed_network = make_pyg_network(graphs, dynamic=False, mode="reduce-overhead")
    replayed_runner = make_pyg_training_runner(replayed_network, uniform_batches, "bf16")
    times = time_runners(runners | peers, 3)
    # This peer runs last, since it frees the cuBLAS workspaces that vgcn's CUDA graphs point to.
    times |= time_runners({replayed_peer: replayed_runner}, 3)
    print_header(*COMPARISON_COLUMNS)
    for peer in min(peers, key=times.get), replayed_peer:
        print_comparison(times, "Training", peer)

    model = vgcn.VGCNClassifier("vgcn-gat", epochs=1, device="cuda").fit(graphs)
    network = make_pyg_network(graphs, dynamic=True).eval()
    peers = {
        f"PyG, compiled, batch {size:,}": partial(
            predict_batches, network, make_pyg_batches(pyg_graphs, size), autocast=True
        )
        for size in (PREDICTION_BATCH_SIZE, GRAPH_COUNT)
    }
    resident_batches = [collate(graphs, np.arange(GRAPH_COUNT)).to(*choose_hardware("cuda"))]
    runners = {
        "Prediction, batches on the GPU": partial(
            predict_batches, model.network_, resident_batches, autocast=False
        ),
        "`predict`, from graphs on the host": lambda: len(model.predict(graphs)),
    }
    compare_with_peers(runners, peers)


def time_default_model(path, seed):
    """Return the seconds from images to model, with CUDA's start-up, and the test accuracy."""
    data = vgcn.load_dataset(path)
    is_test = data.in_split(TEST)
    images, y = data.images[~is_test], data.y[~is_test]
    start = time.perf_counter()
    model = vgcn.VGCNClassifier(device="cuda", random_state=seed).fit(images, y)
    return time.perf_counter() - start, model.score(data.images[is_test], data.y[is_test])


def report_default_model(path):
    print_header("The default model", "From images to model", "Test accuracy")
    for seed in range(SEED_COUNT):
        seconds, accuracy = run_in_new_process(time_default_model, path, seed)
        print_row(f"Seed {seed}", format_duration(seconds), f"{accuracy:.2%}")


def main():
    (path,) = parse_arguments(__doc__, data="Fashion-MNIST, as for `vgcn train`")
    data = vgcn.load_dataset(path)
    images, y = data.images[:GRAPH_COUNT], data.y[:GRAPH_COUNT]
    vgcn.VGCNClassifier(epochs=1, device="cuda").fit(images, y)  # Fills Numba's cache.
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    report_default_model(path)
    compare_table2(vgcn.images_to_graphs(images, y))
    compare_photos()


if __name__ == "__main__":
    main()
