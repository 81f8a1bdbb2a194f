from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vgcn.cli import common
from vgcn.reports.annotation_text import format_annotation_summary, format_division
from vgcn.settings.declaration import READING_TOPIC, get_setting_fields
from vgcn.settings.graphs import GraphSettings


@common.with_settings(
    *get_setting_fields(GraphSettings, READING_TOPIC), "validation_fraction", "n_jobs"
)
def inspect(
    data: Annotated[str, Argument(help="An image, a directory of images, or a CSV file of them.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="An .html page of images with their labels drawn on."),
    ] = None,
    overwrite: common.Overwrite = False,
    annotations: common.Annotations = None,
    task: common.Task = None,
    class_field: common.ClassField = None,
    class_map: common.ClassMapFile = None,
    background: common.Background = None,
    ignore: common.Ignore = None,
    split: common.Split = "auto",
    group: common.Group = None,
    seed: common.Seed = 0,
    as_json: common.Json = False,
    *,
    options: common.Options,
) -> None:
    """Show the classes, the skipped labels and the split that train would use, without training."""
    from vgcn.storage.outputs import check_outputs

    if output and output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{output} must end in .html.")
    check_outputs([output] if output else [], [data, annotations, class_map], overwrite=overwrite)
    common.check_split_options(split, group)
    annotation_options = common.AnnotationOptions(
        annotations, class_field, class_map, background, ignore, task
    )
    dataset = annotation_options.load_dataset(data, group=group, quiet=True)
    assert dataset.summary
    if not as_json:  # Print it now, because the split has to read the images.
        print(format_annotation_summary(dataset.summary), flush=True)

    from vgcn.reports.annotation_preview import write_annotation_preview
    from vgcn.runs.run_directory import SPLIT_NAMES
    from vgcn.runs.segmentation import describe_division, split_dataset
    from vgcn.segmenter import VGCNSegmenter

    model = VGCNSegmenter(
        random_state=seed, device="cpu", verbose=common.should_show_progress(), **options
    )
    division = split_dataset(model, dataset, model._make_request(), split)
    description = describe_division(division)
    split_names = [SPLIT_NAMES[code] for code in division.image_splits.tolist()]
    images = dataset.paths or range(len(dataset))
    group_ids = division.grouping.image_group_ids.tolist()
    result = {
        "annotations": dataset.summary,
        **description,
        "splits": list(zip(images, split_names, group_ids, strict=True)),
        "output": output and str(output),
    }
    text = format_division(description)
    if output:
        bands = GraphSettings(bands=options.get("bands")).bands
        write_annotation_preview(output, dataset, result, split_names, bands)
        text += f"\nPreview: {output}"
    common.print_result(as_json, result, text)
