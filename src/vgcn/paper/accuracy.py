"""The experiments that measure accuracy."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from vgcn.loading import load_model
from vgcn.paper.context import DATASET_TITLES, ExperimentContext, Run
from vgcn.paper.report import Section, create_subplots, save_figure, style_axes
from vgcn.runs.evaluate import evaluate_classifier

# The paper's Table 3: accuracy in percent, in the order of DATASET_TITLES, as reported by each
# method's authors and as measured in the paper.
AUTHOR_ACCURACIES = {
    "hgnn": (96.19, 83.07, 45.93),
    "sgcn-grid": (99.61, None, None),
    "sgcn": (95.95, None, None),
    "gcn4": (90.0, None, 54.2),
    "togl": (95.5, None, 61.7),
}
PAPER_ACCURACIES = {
    "hgnn": (96.22, 82.95, 66.08),
    "sgcn-grid": (None, None, 49.27),
    "sgcn": (93.07, None, None),
    "gcn4": (77.25, 64.31, 47.38),
    "togl": (90.60, 76.95, 37.41),
    "vgcn-gat": (95.5, 81.4, 45),
}
TABLE3_ROWS = [  # (model, split)
    *((model, "auto") for model in (*AUTHOR_ACCURACIES, "wavemesh", "vgcn-gcn", "vgcn-gat")),
    ("vgcn-gat", "paper"),
    ("vgcn-geo", "auto"),
]
TABLE3_OPTIONS: dict[str, dict[str, Any]] = {
    model: {"preset": "best"} for model in ("sgcn", "sgcn-grid", "gcn4", "togl")
}
REGION_COUNTS = (16, 36, 64, 100, 150)
NOISE_SPECS = ("gaussian:0.1", "gaussian:0.12", "salt-pepper:0.02")
# Ablations use a fixed number of epochs, regardless of each variant's training time.
ABLATION_MODELS: dict[str, dict[str, Any]] = {
    "vgcn-gat": {"epochs": 5},
    "vgcn-geo": {"preset": "fast", "epochs": 3},
}
ABLATION_CAPTION = (
    "Test accuracy in percent, one seed: vgcn-gat for 5 epochs, vgcn-geo's fast preset for 3."
)


def _get_published_accuracy(
    table: Mapping[str, tuple[float | None, ...]], model: str, name: str
) -> float | None:
    return dict(zip(DATASET_TITLES, table.get(model, ()), strict=False)).get(name)


def compare_networks(context: ExperimentContext) -> Section:
    columns = [
        (name, source)
        for name in ("digits", *DATASET_TITLES)
        for source in ("ours", "authors", "paper")
        if name in (context.dataset_names if source == "ours" else DATASET_TITLES)
    ]
    table = [
        ["Network", *(f"{DATASET_TITLES.get(name, name)}: {source}" for name, source in columns)]
    ]
    figure, subplots = create_subplots(len(TABLE3_ROWS), len(TABLE3_ROWS) // 2, inches=2.7)
    results = []
    for (model, split), axes in zip(TABLE3_ROWS, subplots, strict=True):
        options = TABLE3_OPTIONS.get(model, {})
        label = ", ".join([model, *options.values()])
        if split == "paper":
            label += ", the paper's split"
        runs = {
            name: context.train_model(name, model, split, **options)
            for name in context.dataset_names
        }
        cells = {(name, "ours"): str(run) for name, run in runs.items()}
        for source, accuracy_table in ("authors", AUTHOR_ACCURACIES), ("paper", PAPER_ACCURACIES):
            cells |= {
                (name, source): str(_get_published_accuracy(accuracy_table, model, name) or "")
                for name in DATASET_TITLES
            }
        table.append([label, *(cells[column] for column in columns)])
        _draw_validation_curves(axes, label, model, runs)
        results += [
            {"model": model, "data": name, "split": split, "cut_from": run.planned_epochs}
            | {key: run.metrics[key] for key in ("test_accuracy", "epochs", "seconds")}
            for name, run in runs.items()
        ]
    legend_entries = subplots[0].get_legend_handles_labels()
    figure.legend(
        *legend_entries, loc="outside upper center", ncols=len(legend_entries[0]), frameon=False
    )
    figure.supylabel("validation accuracy, %", size="medium")
    text = (
        f"Test accuracy in percent, with about {context.minutes:g} minutes of training at most; "
        "a cell says if that cut its schedule short. The authors' figures are from their own "
        "superpixels."
    )
    return Section(
        "Table 3: the networks",
        text,
        table,
        [save_figure(figure, context.output_directory, "table3.png")],
        results,
    )


def _draw_validation_curves(axes: Axes, title: str, model: str, runs: dict[str, Run]) -> None:
    for name, run in runs.items():
        points = [
            (log["epoch"], 100 * log["val_accuracy"])
            for log in run.metrics["history"]
            if log["val_accuracy"] is not None
        ]
        label = DATASET_TITLES.get(name, name)
        (curve,) = axes.plot(*zip(*points, strict=True), ".-", label=label, markersize=4)
        if published_accuracy := _get_published_accuracy(AUTHOR_ACCURACIES, model, name):
            axes.axhline(
                published_accuracy, color=curve.get_color(), ls=":", label=f"{label}: authors"
            )
    axes.set(xlim=(0, None), ylim=(10, 101))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    style_axes(axes, title, "epoch", "")


def compare_region_counts(context: ExperimentContext) -> Section:
    table: list[list[str | float]] = [["Data", "Network", *REGION_COUNTS]]
    figure, subplots = create_subplots(len(context.dataset_names))
    results = []
    for name, axes in zip(context.dataset_names, subplots, strict=True):
        for model, options in ABLATION_MODELS.items():
            runs = [
                context.train_model(name, model, n_segments=count, **options)
                for count in REGION_COUNTS
            ]
            accuracies = [run.metrics["test_accuracy"] for run in runs]
            table.append([DATASET_TITLES.get(name, name), model, *map(str, runs)])
            results.append(
                {"model": model, "data": name, "regions": REGION_COUNTS, "accuracy": accuracies}
            )
            axes.plot(REGION_COUNTS, 100 * np.array(accuracies), ".-", label=model)
        if published_accuracy := _get_published_accuracy(PAPER_ACCURACIES, "vgcn-gat", name):
            axes.plot(150 if name == "cifar10" else 64, published_accuracy, "k*", label="the paper")
        style_axes(
            axes, DATASET_TITLES.get(name, name), "regions", "test accuracy, %", REGION_COUNTS
        )
    subplots[0].legend(frameon=False)
    text = f"The paper uses 64 regions, and 150 for CIFAR-10. {ABLATION_CAPTION}"
    return Section(
        "Table 4: regions",
        text,
        table,
        [save_figure(figure, context.output_directory, "table4.png")],
        results,
    )


def run_cross_validation(context: ExperimentContext) -> Section:
    table: list[list[str | float]] = [
        ["Data", "Mean", "Deviation", "Folds", "The paper's test accuracy"]
    ]
    results = {}
    for name in context.dataset_names:
        run = context.train_model(
            name, "vgcn-gat", folds=2 if context.quick else 5, **ABLATION_MODELS["vgcn-gat"]
        )
        results[name] = run.metrics["fold_accuracies"]
        fold_accuracies = 100 * np.array(results[name])
        summary = [
            f"{fold_accuracies.mean():.2f}",
            f"{fold_accuracies.std(ddof=1):.2f}",
            ", ".join(f"{accuracy:.1f}" for accuracy in fold_accuracies),
        ]
        table.append(
            [
                DATASET_TITLES.get(name, name),
                *summary,
                _get_published_accuracy(PAPER_ACCURACIES, "vgcn-gat", name) or "",
            ]
        )
    text = "vgcn-gat for 5 epochs on folds of the training images, in percent."
    return Section("Cross-validation", text, table, numbers=results)


def evaluate_noise_robustness(context: ExperimentContext) -> Section:
    table: list[list[str | float]] = [["Data", "Network", "Clean", *NOISE_SPECS]]
    results = []

    def evaluate_noisy(name: str, run_directory: Path) -> list[float]:
        model = load_model(run_directory, device=context.device)
        return [
            evaluate_classifier(model, context.get_dataset(name), noise_spec)["accuracy"]
            for noise_spec in NOISE_SPECS
        ]

    for name in context.dataset_names:
        for model in ABLATION_MODELS:
            run = context.train_model(name, model)
            accuracies = context.load_or_compute(
                "noise", name, run.directory.name, partial(evaluate_noisy, name, run.directory)
            )
            table.append(
                [
                    DATASET_TITLES.get(name, name),
                    model,
                    str(run),
                    *(f"{100 * accuracy:.2f}" for accuracy in accuracies),
                ]
            )
            results.append(
                {"model": model, "data": name} | dict(zip(NOISE_SPECS, accuracies, strict=True))
            )
    text = "Table 3's models on noisy test images, in percent. Only vgcn-geo trains with noise."
    return Section("Noise", text, table, numbers=results)


def run_ablation(title: str, variants: list[dict[str, Any]], context: ExperimentContext) -> Section:
    """Train each of ABLATION_MODELS with each of the graph settings in ``variants``."""
    name = context.primary_dataset
    table: list[list[str | float]] = [["Graphs", "Regions", "Mean degree", *ABLATION_MODELS]]
    results = []

    def compute_graph_stats(run_directory: Path) -> list[float]:
        sizes = (
            load_model(run_directory).graphs(context.get_dataset(name).images[:500]).arrays.sizes
        )
        return [sizes[:, 0].mean(), 2 * sizes[:, 1].sum() / sizes[:, 0].sum()]

    for variant in variants:
        runs = [
            context.train_model(name, model, **options, **variant)
            for model, options in ABLATION_MODELS.items()
        ]
        mean_node_count, mean_degree = context.load_or_compute(
            "shape",
            name,
            variant,
            partial(compute_graph_stats, runs[0].directory),
        )
        label = ", ".join(f"{key}={value}" for key, value in variant.items())
        table.append([label, f"{mean_node_count:.0f}", f"{mean_degree:.2f}", *map(str, runs)])
        results.append(
            variant
            | {"regions": mean_node_count, "degree": mean_degree}
            | {
                model: run.metrics["test_accuracy"]
                for model, run in zip(ABLATION_MODELS, runs, strict=True)
            }
        )
    return Section(
        title,
        f"{DATASET_TITLES.get(name, name)}. {ABLATION_CAPTION}",
        table,
        numbers=results,
    )
