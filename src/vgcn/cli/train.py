import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from vgcn.cli import common
from vgcn.cli.startup import initialize_training
from vgcn.cli.summary import (
    Summary,
    format_annotation_classes,
    format_class_counts,
    format_classification_run,
    format_segmentation_run,
)
from vgcn.reports.annotation_text import format_annotation_summary, format_division
from vgcn.settings.declaration import (
    GRAPHS_TOPIC,
    READING_TOPIC,
    REGIONS_TOPIC,
    TRAINING_TOPIC,
    get_setting_fields,
)
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.training import FitOptions, Recipe


@common.with_settings(
    *get_setting_fields(GraphSettings, READING_TOPIC, REGIONS_TOPIC, GRAPHS_TOPIC),
    *get_setting_fields(Recipe),
    *get_setting_fields(FitOptions),
)
def train(
    data: common.Data,
    output: Annotated[Path, Option("--output", "-o", help="The run directory to write.")],
    overwrite: common.Overwrite = False,
    resume: Annotated[bool, Option("--resume", help="Resume an interrupted run.")] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Skip unusable images.")] = False,
    model: Annotated[
        str | None,
        Option(
            help="vgcn-geo (the default); the paper's vgcn-gat or vgcn-gcn; or a baseline: hgnn, "
            "sgcn, sgcn-grid, gcn4, togl or wavemesh. For annotations: vgcn-hops, vgcn-unet, "
            "vgcn-spectral or vgcn-instance.",
            rich_help_panel=TRAINING_TOPIC,
        ),
    ] = None,
    folds: Annotated[
        int | None,
        Option(help="Cross-validate, with this many folds.", rich_help_panel=TRAINING_TOPIC),
    ] = None,
    split: common.Split = "auto",
    group: common.Group = None,
    annotations: common.Annotations = None,
    task: common.Task = None,
    class_field: common.ClassField = None,
    class_map: common.ClassMapFile = None,
    background: common.Background = None,
    ignore: common.Ignore = None,
    seed: common.Seed = 0,
    as_json: common.Json = False,
    *,
    options: common.Options,
) -> None:
    """Train on labelled images or on annotations, and evaluate on held-out data."""
    initialize_training()
    from vgcn.graphs.graphset import GraphSet
    from vgcn.runs.data import is_graph_set_path, load_data
    from vgcn.runs.directory_lock import RunDirectoryLock
    from vgcn.settings.models import DEFAULT_MODEL
    from vgcn.training.distributed import is_rank_zero, join_process_group

    common.check_split_options(split, group)
    annotation_options = common.AnnotationOptions(
        annotations, class_field, class_map, background, ignore, task
    )
    is_segmentation = annotation_options.is_annotated(data)
    graphs = load_data(data, group) if is_graph_set_path(data) and not is_segmentation else None
    is_segmentation = is_segmentation or (graphs is not None and graphs.y is None)
    if is_segmentation and skip_bad:
        raise ValueError(
            "--skip-bad is for images with one label each, but the data has annotations. Remove it."
        )
    lock = RunDirectoryLock(
        output, overwrite, resume, folds, Path(data).expanduser(), is_segmentation=is_segmentation
    )

    def print_status(text: str) -> None:
        if is_rank_zero():
            print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    def train_classifier(estimator_options: common.Options) -> Summary:
        from vgcn.classifier import VGCNClassifier
        from vgcn.graphs.build import UnusableImagesError
        from vgcn.runs.classification import count_classes, run_classification

        def on_graphs_built(graphs: GraphSet) -> None:
            print_status(format_class_counts(count_classes(graphs)))
            lock.start_run()

        try:
            return run_classification(
                VGCNClassifier(model or DEFAULT_MODEL, **estimator_options),
                graphs or load_data(data, group),
                output,
                seed=seed,
                split=split,
                folds=folds,
                on_bad_file=_report_skipped_file if skip_bad else None,
                on_start=on_graphs_built,
            )[0]
        except UnusableImagesError as error:
            advice = "" if skip_bad else "\nOr add --skip-bad to train without them."
            raise ValueError(f"{error}{advice}") from None

    def train_segmenter(estimator_options: common.Options) -> Summary:
        from vgcn.runs.segmentation import run_segmentation
        from vgcn.segmenter import VGCNSegmenter

        if isinstance(dataset := graphs, GraphSet):
            print_status(format_annotation_classes(len(dataset), dataset.node_classes or ()))
        else:
            dataset = annotation_options.load_dataset(data, group=group, quiet=True)
            assert dataset.summary
            print_status(format_annotation_summary(dataset.summary))
        segmenter = VGCNSegmenter(
            model=model or DEFAULT_MODEL, task=task or "auto", **estimator_options
        )
        return run_segmentation(
            segmenter,
            dataset,
            output,
            seed=seed,
            split=split,
            folds=folds,
            on_start=lock.start_run,
            on_split=lambda division: print_status(format_division(division)),
        )

    with join_process_group(options.get("device", "auto")) as core_count, lock:
        verbose = common.should_show_progress() and is_rank_zero()
        options = {"n_jobs": core_count, "verbose": verbose} | options
        try:
            summary = train_segmenter(options) if is_segmentation else train_classifier(options)
        except KeyboardInterrupt:
            print("Interrupted. To continue, repeat the command with --resume.", file=sys.stderr)
            raise
        if is_rank_zero():
            format_run = format_segmentation_run if is_segmentation else format_classification_run
            common.print_result(as_json, summary, format_run(summary, output))


def _report_skipped_file(message: str) -> None:
    print(f"Skipped: {message}", file=sys.stderr)
