"""The registry of experiments, and the function that runs them."""

from collections.abc import Callable, Sequence
from functools import partial

from vgcn.paper import accuracy, figures, speed
from vgcn.paper.context import QUICK_EPOCHS, QUICK_IMAGE_COUNT, ExperimentContext
from vgcn.paper.ownership import list_unmanaged_outputs
from vgcn.paper.report import Section, read_sections, write_sections
from vgcn.settings.checks import check_choice
from vgcn.settings.graphs import EDGE_RULES, METHODS, METRICS
from vgcn.storage.outputs import check_outputs

MAX_SKEW_VALUES = (60, 45, 30, 15)
EXPERIMENTS: dict[str, Callable[[ExperimentContext], Section]] = {
    "table3": accuracy.compare_networks,
    "table4": accuracy.compare_region_counts,
    "table5": speed.measure_epoch_times,
    "folds": accuracy.run_cross_validation,
    "noise": accuracy.evaluate_noise_robustness,
    "speed": speed.measure_graph_build_times,
    "figures": figures.draw_figures,
    "methods": partial(
        accuracy.run_ablation, "Superpixel methods", [{"method": method} for method in METHODS]
    ),
    "distances": partial(
        accuracy.run_ablation, "Distances", [{"metric": metric} for metric in METRICS]
    ),
    "edges": partial(
        accuracy.run_ablation,
        "Edges",
        [{"edges": rule} for rule in EDGE_RULES]
        + [{"max_skew": degrees} for degrees in MAX_SKEW_VALUES],
    ),
}
FIGURE_FILES = {
    "table3": ["table3.png"],
    "table4": ["table4.png"],
    "speed": ["scaling.png"],
    "figures": [f"figure{number}.png" for number in range(2, 7)],
}
# Prepended to the text of a section. It also identifies quick runs in saved results.
QUICK_RUN_NOTICE = (
    f"**A quick run, whatever follows: {QUICK_IMAGE_COUNT} images and {QUICK_EPOCHS} epochs.** "
)


def run_experiments(
    context: ExperimentContext, names: Sequence[str], *, overwrite: bool = False
) -> dict[str, Section]:
    """Run the experiments in ``names``, or all if it is empty. Save the results after each."""
    names = [check_choice("The experiment", name, EXPERIMENTS) for name in names or EXPERIMENTS]
    sections = read_sections(context.output_directory)
    figure_names = [file_name for name in names for file_name in FIGURE_FILES.get(name, ())]
    check_outputs(
        list_unmanaged_outputs(context.output_directory, sections, figure_names),
        context.sources.values(),
        overwrite=overwrite,
    )
    full_runs = [
        name for name in names if name in sections and QUICK_RUN_NOTICE not in sections[name].text
    ]
    if context.quick and full_runs and not overwrite:
        raise ValueError(
            f"{context.output_directory} holds a full run of {full_runs[0]}, which --quick would "
            "replace. Use another output directory, or add --overwrite."
        )
    for name in names:
        sections[name] = section = EXPERIMENTS[name](context)
        section.text = QUICK_RUN_NOTICE + section.text if context.quick else section.text
        write_sections(
            context.output_directory, {key: sections[key] for key in EXPERIMENTS if key in sections}
        )
    return {name: sections[name] for name in names}
