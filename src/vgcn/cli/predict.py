import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial, reduce
from itertools import groupby
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from vgcn.cli import common
from vgcn.cli.startup import initialize_prediction
from vgcn.settings.declaration import READING_TOPIC

if TYPE_CHECKING:
    from vgcn.jobs.files import FilePrediction
    from vgcn.jobs.instances import InstanceJob, InstanceSummary
    from vgcn.jobs.maps import MapJob, MapSummary, MapWriter
    from vgcn.jobs.video import FrameRow
    from vgcn.prediction.image_predictor import ImagePredictor

OBJECTS_TOPIC = "Objects"
CSV_BOOLEANS = {True: "true", False: "false", None: ""}


@common.with_settings(*common.READ_SETTINGS, "region_size", "device", "precision", "n_jobs")
def predict(
    run: common.Run,
    inputs: Annotated[list[Path], Argument(help="Image files, directories or videos.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="Write a CSV file with a row per image: its prediction, its map's class "
            "fractions and areas, or its counts of objects.",
        ),
    ] = None,
    overlay: Annotated[
        Path | None, Option(help="Write an .mp4 copy of a video with its regions and classes.")
    ] = None,
    maps: Annotated[
        list[Path] | None,
        Option(
            "--map",
            help="Classify every part of an image, and write a picture (.png, .svg), a raster of "
            "classes (.tif) or polygons (.geojson, .gpkg). May be repeated, and {name} stands for "
            "the image's name.",
            rich_help_panel=READING_TOPIC,
        ),
    ] = None,
    probabilities: Annotated[
        Path | None,
        Option(
            help="Write a map's probabilities as a .tif, with a band per class.",
            rich_help_panel=READING_TOPIC,
        ),
    ] = None,
    merge: Annotated[
        bool | None,
        Option(
            "--merge/--no-merge",
            help="Give a map a polygon per class, or one per region. By default only a model "
            "that was trained on annotations merges.",
            rich_help_panel=READING_TOPIC,
        ),
    ] = None,
    instances: Annotated[
        list[Path] | None,
        Option(
            help="Count and measure a segmenter's objects, and write a table (.csv), polygons "
            "(.geojson, .gpkg), a label raster (.tif) or a picture (.png, .svg). May be repeated. "
            "{name} stands for the image's name, and a table without it holds all images.",
            rich_help_panel=OBJECTS_TOPIC,
        ),
    ] = None,
    min_area: Annotated[
        str | None,
        Option(
            help="Drop smaller objects. An area in pixels, or with a unit, such as 20um2 or 5m2.",
            rich_help_panel=OBJECTS_TOPIC,
        ),
    ] = None,
    background: Annotated[
        list[str] | None,
        Option(
            help="A class that gives no objects, or none. May be repeated. By default, the "
            "background of the training labels, or the unnamed class 0.",
            rich_help_panel=OBJECTS_TOPIC,
        ),
    ] = None,
    scheduler: common.Scheduler = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
    *,
    options: common.Options,
) -> None:
    """Classify images or video. Unusable files are reported and skipped."""
    initialize_prediction(run)
    from vgcn.datasets.directories import find_images
    from vgcn.exports.suffixes import (
        GEOTIFF_SUFFIXES,
        INSTANCE_SUFFIXES,
        MAP_SUFFIXES,
        POLYGON_SUFFIXES,
    )
    from vgcn.instances.components import find_background_indices
    from vgcn.io.video import is_video
    from vgcn.jobs.instances import InstanceJob, is_shared_table, share_predictions
    from vgcn.jobs.maps import MapJob
    from vgcn.prediction.classmap import ClassMap
    from vgcn.prediction.image_predictor import ImagePredictor
    from vgcn.settings.units import parse_area
    from vgcn.storage.files import clear_parts, get_parts_directory, validate_suffix
    from vgcn.storage.outputs import check_outputs

    maps, instances = maps or [], instances or []
    if (maps or probabilities or instances) and (overlay or scheduler):
        flag = "--map" if maps else "--probabilities" if probabilities else "--instances"
        raise ValueError(f"{flag} cannot be combined with --overlay or --scheduler.")
    if (min_area or background) and not instances:
        raise ValueError("--min-area and --background require --instances.")
    parse_area("--min-area", min_area or 0)
    if merge is not None and not any(path.suffix.lower() in POLYGON_SUFFIXES for path in maps):
        raise ValueError("--merge and --no-merge require a --map that ends in .geojson or .gpkg.")
    if output and output.suffix.lower() != ".csv":
        raise ValueError(f"Predictions are written as CSV, so {output} must end in .csv.")
    if overlay and overlay.suffix.lower() != ".mp4":
        raise ValueError(f"--overlay {overlay} must end in .mp4.")
    for template in maps:
        validate_suffix(template, MAP_SUFFIXES)
    for template in instances:
        validate_suffix(template, INSTANCE_SUFFIXES)
    if probabilities:
        validate_suffix(probabilities, GEOTIFF_SUFFIXES)
    paths = find_images(common.expand_wildcards(inputs))
    videos = list(filter(is_video, paths))
    if overlay and not videos:
        raise ValueError("--overlay is for videos. For an image, use vgcn explain.")
    overlay_paths = common.resolve_output_paths(videos, overlay) if overlay else {}
    map_writers: list[MapWriter] = [
        (common.resolve_output_paths(paths, template), partial(ClassMap.save, merged=merge))
        for template in maps
    ]
    if probabilities:
        map_writers.append(
            (common.resolve_output_paths(paths, probabilities), ClassMap.save_probabilities)
        )
    shared_tables = list(filter(is_shared_table, instances))
    instance_outputs = [
        common.resolve_output_paths(paths, template)
        for template in instances
        if not is_shared_table(template)
    ]
    image_outputs = [overlay_paths, *(outputs for outputs, _ in map_writers), *instance_outputs]
    image_output_paths = [path for outputs in image_outputs for path in outputs.values()]
    check_outputs(
        filter(None, [*image_output_paths, *shared_tables, output]),
        [*paths, run, options.get("mask")],
        overwrite=overwrite,
    )
    model = common.open_model(run, options)
    jobs: list[MapJob | InstanceJob] = []
    counts_objects = bool(instances or (model.plan_.objects and not map_writers))
    if not isinstance(model, ImagePredictor):
        _check_segmenter_options(videos, scheduler, options)
    if not isinstance(model, ImagePredictor) and counts_objects:
        find_background_indices(model.legend_, background)  # Fail once, and not per image.
        predict_map, predict_instances = share_predictions(
            model, options, min_area or 0, background
        )
        if map_writers:
            jobs.append(MapJob(predict_map, map_writers))
        jobs.append(InstanceJob(predict_instances, instance_outputs, shared_tables))
    elif instances:
        raise ValueError(
            f"--instances needs a segmenter, but {run} classifies whole images. Train one with "
            "vgcn train --annotations."
        )
    elif not isinstance(model, ImagePredictor):
        from vgcn.jobs.prefetching import prefetch_maps

        jobs.append(MapJob(prefetch_maps(model, paths, options), map_writers))
    elif map_writers:
        jobs.append(MapJob(partial(model.map, **options), map_writers))
    elif "region_size" in options:
        raise ValueError("--region-size is for maps. Add --map, or remove --region-size.")
    errors = []

    def on_error(_: int, message: str) -> None:
        errors.append(message)
        print(f"Error: {message}", file=sys.stderr)

    if jobs or not isinstance(model, ImagePredictor):
        _run_image_jobs(jobs, paths, output, on_error, as_json)
    else:
        parts_directory = output and get_parts_directory(output)
        rows = _iter_predictions(
            model, run, paths, overlay_paths, scheduler, parts_directory, on_error, options
        )
        _write_predictions(rows, model.classes_.tolist(), bool(videos), output, as_json)
        if parts_directory and scheduler:
            from vgcn.jobs.cluster import list_part_files

            clear_parts(parts_directory, list_part_files(parts_directory))
    if errors:
        raise Exit(1)


def _check_segmenter_options(
    videos: list[Path], scheduler: str | None, options: common.Options
) -> None:
    if videos:
        raise ValueError(
            f"A segmentation model maps only stills. Save the frames of {videos[0]} as images."
        )
    if scheduler:
        raise ValueError("A segmentation model cannot run on a cluster. Drop --scheduler.")
    if "region_size" in options:
        raise ValueError("A segmentation model has a fixed region size. Drop --region-size.")


def _iter_predictions(
    model: ImagePredictor,
    run_directory: Path,
    paths: list[Path],
    overlay_paths: dict[Path, Path],
    scheduler: str | None,
    parts_directory: Path | None,
    on_error: Callable[[int, str], None],
    read_options: common.Options,
) -> Iterator[FilePrediction | FrameRow]:
    """Yield one row per image and per video frame, in the order of ``paths``."""
    from vgcn.io.video import is_video
    from vgcn.jobs.cluster import predict_on_cluster
    from vgcn.jobs.files import predict_files
    from vgcn.jobs.video import predict_video

    for is_video_group, group in groupby(paths, is_video):
        if is_video_group:
            for path in group:
                try:
                    yield from predict_video(model, path, overlay_paths.get(path), read_options)
                except ValueError as error:
                    on_error(0, str(error))
        elif scheduler:
            yield from predict_on_cluster(
                model,
                run_directory,
                list(group),
                on_error,
                read_options,
                scheduler,
                parts_directory,
            )
        else:
            yield from predict_files(model, list(group), on_error, read_options)


def _write_predictions(
    rows: Iterator[FilePrediction | FrameRow],
    classes: list[object],
    has_frames: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    """Write ``rows`` to the CSV file ``output``, and to stdout if there is none or ``as_json``."""
    from vgcn.jobs.files import FilePrediction
    from vgcn.jobs.video import FrameRow
    from vgcn.storage.spreadsheets import make_class_column_names, open_csv_writer

    leading_columns = (FrameRow if has_frames else FilePrediction)._fields[:-2]
    header = [*leading_columns, "unfamiliar", *make_class_column_names("p", classes)]
    class_names = list(map(str, classes))
    row_count = ood_count = 0
    with open_csv_writer(output, header) if output else nullcontext() as write_row:
        for row in rows:
            cells: list[object] = list(row[:-2])
            row_count += 1
            ood_count += bool(row.unfamiliar)
            if write_row:
                padding = [""] * (len(leading_columns) - len(cells))  # An image has no frame.
                write_row([*cells, *padding, CSV_BOOLEANS[row.unfamiliar]], row.probabilities)
            if as_json:
                probabilities = dict(zip(class_names, row.probabilities, strict=True))
                print(json.dumps(row._asdict() | {"probabilities": probabilities}))
            elif not write_row:
                cells[2] = f"{row.confidence:.3f}"
                print("\t".join(map(str, cells)) + ("\tunfamiliar" if row.unfamiliar else ""))
        if not row_count:  # Raising inside the writer's context preserves an existing output.
            raise Exit(1)
    if output and not as_json:
        warning = f" Unfamiliar, so not to be trusted: {ood_count:,}." if ood_count else ""
        print(f"Wrote {row_count:,} prediction{'s' if row_count > 1 else ''} to {output}.{warning}")


def _run_image_jobs(
    jobs: list[MapJob | InstanceJob],
    paths: list[Path],
    output: Path | None,
    on_error: Callable[[int, str], None],
    as_json: bool,
) -> None:
    """Run ``jobs`` on each image, and write a row of statistics to the CSV file ``output``."""
    from vgcn.storage.spreadsheets import open_csv_writer

    write_row = None
    summaries: list[MapSummary | InstanceSummary] = []
    with ExitStack() as exit_stack:
        runners: list[Callable] = [
            exit_stack.enter_context(job.open(partial(on_error, 0))) for job in jobs
        ]
        for path in paths:
            try:
                summaries = [run_job(path) for run_job in runners]
            except ValueError as error:
                on_error(0, str(error))
                continue
            if output:
                row = reduce(or_, (summary.to_csv_row() for summary in summaries))
                write_row = write_row or exit_stack.enter_context(open_csv_writer(output, [*row]))
                write_row(row.values())
            result = reduce(or_, (summary._asdict() for summary in summaries))
            common.print_result(as_json, result, "\n".join(s.to_text() for s in summaries))
        if not summaries:  # Every image failed. Preserve the existing outputs.
            raise Exit(1)
    if output and not as_json:
        print(f"Wrote the {', and the '.join(job.statistics_name for job in jobs)} to {output}.")
