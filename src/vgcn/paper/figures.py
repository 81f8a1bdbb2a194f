"""The paper's Figures 2 to 6."""

from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

from vgcn.graphs.single_image import image_to_graph
from vgcn.io.images import ImageLike, as_image
from vgcn.loading import load_model
from vgcn.paper.context import ExperimentContext
from vgcn.paper.report import Section, create_subplots, save_figure
from vgcn.viz.overlay import draw_graph, to_rgb

EXAMPLES_PER_ROW = 5


def draw_figures(context: ExperimentContext) -> Section:
    digits = context.get_dataset(context.dataset_names[0]).images
    photo_dataset = "cifar100" if "cifar100" in context.sources else context.dataset_names[-1]
    large_image = context.sources.get("large") or load_sample_image("china.jpg")
    figures = {
        2: _draw_flood_fill(),
        3: _draw_attention(context, digits[0]),
        4: _draw_examples([digits[0]], 64, inches=5),
        5: _draw_size_extremes(large_image),
        6: _draw_examples(
            [
                *digits[:EXAMPLES_PER_ROW],
                *context.get_dataset(photo_dataset).images[-EXAMPLES_PER_ROW:],
            ],
            81,
            inches=2.4,
        ),
    }
    text = (
        "2: a Voronoi diagram by flooding, and its Delaunay graph. 3: each head's attention in the "
        "first layer of Table 3's vgcn-gat, on the half of each edge that leads into a node. "
        "4: the graph of one image. 5: one region per pixel, with the degrees; and a large image's "
        "graph, with and without it. 6: 81 generators, on "
        f"{context.dataset_names[0]} and {photo_dataset}."
    )
    file_names = [
        save_figure(figure, context.output_directory, f"figure{number}.png")
        for number, figure in figures.items()
    ]
    return Section("Figures 2 to 6", text, pictures=file_names)


def _draw_flood_fill() -> Figure:
    rng = np.random.default_rng(3)
    seeds = 120 * np.mgrid[:4, :4].reshape(2, -1).T + rng.integers(15, 105, (16, 2))
    graph = image_to_graph(np.zeros((480, 480), np.uint8), seeds=seeds, coarse=False)
    figure, (axes,) = create_subplots(1, inches=5)
    colours = colormaps["Pastel1"](np.arange(16) % 9, bytes=True)[:, :3][graph.labels]
    draw_graph(colours, graph.pos, graph.pairs, graph.voronoi, ax=axes)
    return figure


def _draw_attention(context: ExperimentContext, image: ImageLike) -> Figure:
    model = load_model(context.train_model(context.dataset_names[0], "vgcn-gat").directory)
    graph = image_to_graph(image, settings=model.settings_)
    network: Any = model.network_
    with torch.no_grad():
        attention = network.convs[0].attention(
            torch.tensor(graph.x), torch.tensor(graph.edge_index)
        )
    sources, targets, weights = (tensor.numpy() for tensor in attention)
    mappable = ScalarMappable(Normalize(0, weights.max()), "plasma")
    height, width = graph.shape
    figure, head_axes = create_subplots(weights.shape[1], inches=5)
    for head, (axes, head_weights) in enumerate(zip(head_axes, weights.T, strict=True)):
        axes.imshow(128 + to_rgb(graph.image, (width, height)) // 2, extent=(0, width, height, 0))
        for source, target, weight in zip(
            graph.pos[sources], graph.pos[targets], head_weights, strict=True
        ):
            half_edge = np.array([target, (source + target) / 2]).T
            axes.plot(
                *half_edge,
                color=mappable.to_rgba(weight),
                lw=0.5 + 5 * weight / weights.max(),
                marker="o" if (source == target).all() else "",
            )
        axes.set_title(f"Head {head + 1}")
        axes.set_axis_off()
    figure.colorbar(mappable, ax=head_axes, label="attention; a dot is the node's own", shrink=0.8)
    return figure


def _draw_examples(images: list[ImageLike], region_count: int, inches: float) -> Figure:
    figure, subplots = create_subplots(len(images), min(len(images), EXAMPLES_PER_ROW), inches)
    for axes, image in zip(subplots, images, strict=True):
        height, width, _ = as_image(image).shape
        image_to_graph(image, min(region_count, height * width)).plot(ax=axes)
    return figure


def _draw_size_extremes(large_image: ImageLike) -> Figure:
    figure, (pixel_axes, overlay_axes, graph_axes) = create_subplots(3, inches=5)
    graph = image_to_graph(np.full((8, 8), 255, np.uint8), 64)
    graph.plot(ax=pixel_axes)
    for (x, y), degree in zip(graph.pos, np.bincount(graph.edge_index[0]), strict=True):
        pixel_axes.text(
            x, y, str(degree), ha="center", va="center", bbox={"boxstyle": "circle", "fc": "w"}
        )
    graph = image_to_graph(large_image, 1024, compactness=40)
    graph.plot(ax=overlay_axes)
    draw_graph(None, graph.pos, graph.pairs, graph.outlines, ax=graph_axes)
    return figure
