"""The experiments that measure time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.datasets import load_sample_image

from vgcn.classifier import VGCNClassifier
from vgcn.graphs.build import images_to_graphs
from vgcn.graphs.single_image import image_to_graph
from vgcn.paper.context import DATASET_TITLES, ExperimentContext, measure_seconds, sample_dataset
from vgcn.paper.report import Section, create_subplots, save_figure, style_axes

TIMED_IMAGE_COUNT = 12_800
IMAGE_SIDES = (32, 64, 128, 256, 512, 1024, 2048, 4096)  # Pixels.
REGION_SIZE = 16  # Pixels per side.
PAPER_MILLISECONDS_PER_IMAGE = 23
PAPER_MEAN_DEGREE = 6.25


def measure_epoch_times(context: ExperimentContext) -> Section:
    graph_variants: dict[str, dict[str, Any]] = {
        "our graphs": {},
        "SLIC, 8 nearest": {"method": "slic", "edges": "knn"},
    }

    def time_training(name: str) -> dict[str, float]:
        dataset = sample_dataset(context.get_dataset(name), TIMED_IMAGE_COUNT)
        epoch_seconds = {}
        for variant, options in graph_variants.items():
            graphs = VGCNClassifier("vgcn-gat", **options).training_graphs(dataset.images)
            for model in ("vgcn-gcn", "vgcn-gat"):
                classifier = VGCNClassifier(
                    model, epochs=1, validation_fraction=0, device=context.device
                )
                seconds = measure_seconds(partial(classifier.fit, graphs, dataset.y))
                epoch_seconds[f"{model}, {variant}"] = seconds * 50_000 / len(graphs)
        return epoch_seconds

    results = {
        name: context.load_or_compute("epochs", name, "", partial(time_training, name))
        for name in context.dataset_names
    }
    table = [
        ["Network and graphs", *(DATASET_TITLES.get(name, name) for name in results)],
        *(
            [row, *(f"{times[row]:.1f}" for times in results.values())]
            for row in results[context.primary_dataset]
        ),
    ]
    text = "Seconds per 50,000 graphs. The paper gives no numbers, and says that VGCN is quickest."
    return Section("Table 5: time per epoch", text, table, numbers=results)


def measure_graph_build_times(context: ExperimentContext) -> Section:
    def time_graph_building(name: str) -> dict[str, float]:
        images = sample_dataset(context.get_dataset(name), TIMED_IMAGE_COUNT).images
        settings = VGCNClassifier("vgcn-gat").training_settings(images)
        build_graphs = partial(images_to_graphs, images, settings=settings, n_jobs=1)
        node_count, edge_count = build_graphs().arrays.sizes[:, :2].sum(axis=0).tolist()
        return {
            "milliseconds": 1e3 * measure_seconds(build_graphs, 1) / len(images),
            "degree": 2 * edge_count / node_count,
        }

    sides = IMAGE_SIDES[:4] if context.quick else IMAGE_SIDES

    def time_image_sizes() -> dict[str, list[float]]:
        photo = load_sample_image("china.jpg")
        tiled_photo = np.pad(photo, [(0, sides[-1]), (0, sides[-1]), (0, 0)], "symmetric")
        crops = [np.ascontiguousarray(tiled_photo[-side:, -side:]) for side in sides]
        build_graphs = partial(image_to_graph, region_size=REGION_SIZE, n_jobs=1)
        return {
            f"coarse={coarse}": [
                measure_seconds(partial(build_graphs, crop, coarse=coarse)) for crop in crops
            ]
            for coarse in (True, False)
        }

    results = {
        name: context.load_or_compute("graphs", name, "", partial(time_graph_building, name))
        for name in context.dataset_names
    }
    table: list[Sequence[str | float]] = [
        ["Data", "Milliseconds per image", "Mean degree"],
        *(
            [
                DATASET_TITLES.get(name, name),
                f"{stats['milliseconds']:.3f}",
                f"{stats['degree']:.2f}",
            ]
            for name, stats in results.items()
        ),
        ["The paper, on its own machine", PAPER_MILLISECONDS_PER_IMAGE, PAPER_MEAN_DEGREE],
    ]

    times = context.load_or_compute("scaling", "photo", sides, time_image_sizes)
    pixel_counts = np.square(sides)
    figure, (axes,) = create_subplots(1, inches=4.4)
    for label, seconds in times.items():
        slope = np.polyfit(np.log(pixel_counts), np.log(seconds), 1)[0]
        axes.loglog(pixel_counts, seconds, ".-", label=f"{label}: slope {slope:.2f}")
    axes.loglog(pixel_counts, pixel_counts * seconds[-1] / pixel_counts[-1], "k:", label="O(n)")
    axes.legend(frameon=False)
    style_axes(axes, f"Regions of {REGION_SIZE}x{REGION_SIZE} pixels", "pixels", "seconds")
    return Section(
        "Time per image",
        "From image to graph, on one thread.",
        table,
        [save_figure(figure, context.output_directory, "scaling.png")],
        results | {"scaling": {"pixels": pixel_counts.tolist()} | times},
    )
