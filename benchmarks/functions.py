"""The remaining public functions on one thread, against a peer where there is one."""

import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from skimage.graph import rag_mean_color
from skimage.segmentation import slic
from sklearn.datasets import load_sample_image
from torch_geometric.data import InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_networkx

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    compare_with_peers,
    format_duration,
    make_call_runner,
    make_loop_runner,
    parse_arguments,
    print_header,
    print_row,
    print_timings,
    time_runners,
)
from benchmarks.pyg_training import convert_to_pyg

GRAPH_COUNT = 5000


def iterate_loader(dataset):
    return sum(len(batch) for batch in DataLoader(dataset, 128))


def compare_functions(dataset, photo, directory):
    graphs = vgcn.images_to_graphs(dataset.images[:GRAPH_COUNT], dataset.y[:GRAPH_COUNT])
    data_list, pyg_dataset = convert_to_pyg(graphs), InMemoryDataset()
    vgcn_path, pyg_path = directory / "set.safetensors", str(directory / "set.pt")
    convert_to_networkx = partial(
        to_networkx, node_attrs=["x", "pos"], edge_attrs=["edge_attr"], to_undirected=True
    )

    def iterate_first_epoch():
        pyg_dataset._data_list = None  # Clear PyG's cache, which keeps a copy of every graph.
        return iterate_loader(pyg_dataset)

    def build_adjacency_graph():
        return rag_mean_color(photo, slic(photo, 400, 12.5))

    print_header(*COMPARISON_COLUMNS)
    peer = "PyG `InMemoryDataset`"
    compare_with_peers(
        {f"`GraphSet.save`, {GRAPH_COUNT:,} graphs": make_call_runner(graphs.save, vgcn_path)},
        {peer: make_call_runner(InMemoryDataset.save, data_list, pyg_path)},
        3,
    )
    compare_with_peers(
        {"`load_graphs`, the same": make_call_runner(vgcn.load_graphs, vgcn_path)},
        {peer: make_call_runner(pyg_dataset.load, pyg_path)},
        3,
    )
    runner = partial(iterate_loader, graphs.to_pyg())
    compare_with_peers(
        {"`GraphSet.to_pyg` in a `DataLoader`, per graph": runner}, {peer: iterate_first_epoch}, 3
    )
    compare_with_peers(
        {"`Graph.to_networkx`": make_loop_runner(vgcn.Graph.to_networkx, list(graphs[:200]))},
        {"PyG": make_loop_runner(convert_to_networkx, data_list[:200])},
        3,
    )
    runner = make_call_runner(vgcn.image_to_graph, photo, 400, n_jobs=1)
    compare_with_peers(
        {"`image_to_graph`, 640x427, 400 regions": runner},
        {"scikit-image `slic` + `rag_mean_color`": make_call_runner(build_adjacency_graph)},
        1,
    )


def plot_graph(image):
    figure = vgcn.image_to_graph(image, n_jobs=1).plot().figure
    figure.canvas.draw()
    plt.close(figure)


def time_model_methods(images, directory):
    model = vgcn.VGCNClassifier(epochs=1, backbone="none", n_jobs=1, random_state=0)
    y, frames = np.arange(len(images)) % 2, images[:10]
    mosaic = np.tile(images[0], (6, 6, 1))

    def fit_model():
        model.fit(images, y)
        return len(images)

    runners = {
        "`VGCNClassifier.fit`, per image and epoch": fit_model,
        "`predict` and `score`, per image": lambda: len(model.predict(images)),
        "`transform`, per image": lambda: len(model.transform(images)),
        "`predict`, one image per call": make_loop_runner(model.predict, frames[:, None]),
        "`stream`, per frame": lambda: len(list(model.stream(frames))),
        "`explain`": make_loop_runner(model.explain, images[:3]),
        "`map`, of 6x6 tiles": make_call_runner(model.map, mosaic, level=0),
        "`save`": make_call_runner(model.save, directory),
        "`load_model`": make_call_runner(vgcn.load_model, directory),
        "`RegionTracker`, per frame": make_loop_runner(vgcn.RegionTracker(n_jobs=1), frames),
        "`Graph.plot`": make_call_runner(plot_graph, images[0]),
    }
    return time_runners(runners, 3)


def main():
    torch.set_num_threads(1)
    plt.switch_backend("agg")
    (source,) = parse_arguments(__doc__, data="a dataset of 28x28 grey images")
    dataset, photo = vgcn.load_dataset(source), load_sample_image("china.jpg")
    tiles = np.stack(
        [photo[y : y + 224, x : x + 224] for y in range(0, 200, 20) for x in range(0, 400, 40)]
    )
    with tempfile.TemporaryDirectory() as name:
        compare_functions(dataset, photo, directory := Path(name))
        columns = {
            "28x28 grey": time_model_methods(dataset.images[:1000], directory),
            "224x224 RGB": time_model_methods(tiles, directory),
        }
    print_timings("With the default model", columns)
    (seconds,) = time_runners({"load": make_call_runner(vgcn.load_dataset, source)}, 1).values()
    print_row(f"`load_dataset`, {len(dataset):,} images", format_duration(seconds), "")


if __name__ == "__main__":
    main()
