from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vgcn.cli import common
from vgcn.settings.declaration import get_setting_fields
from vgcn.settings.graphs import GraphSettings

if TYPE_CHECKING:
    from vgcn.datasets.samples import Dataset


@common.with_settings(*get_setting_fields(GraphSettings), "n_jobs")
def graph(
    inputs: Annotated[
        list[Path], Argument(help="Image files or directories; for a graph set, also a data set.")
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            help="A .png, .svg, .geojson or .graphml file, in which {name} stands for each "
            "image's name; or for all the graphs, a .safetensors file, or a name without a "
            "suffix for a directory of shards, from which an interrupted job resumes.",
        ),
    ],
    annotations: common.Annotations = None,
    class_field: common.ClassField = None,
    class_map: common.ClassMapFile = None,
    background: common.Background = None,
    ignore: common.Ignore = None,
    scheduler: common.Scheduler = None,
    keep_labels: Annotated[
        bool, Option("--keep-labels", help="Store the label maps in a .safetensors file too.")
    ] = False,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
    *,
    options: common.Options,
) -> None:
    """Turn images into graphs, and draw or save them."""
    from vgcn.graphs.graph import SAVE_SUFFIXES

    inputs = common.expand_wildcards(inputs)
    suffix = output.suffix.lower()
    GraphSettings(mask=options.get("mask"))  # Report a missing mask file once, not per image.
    if suffix not in (*SAVE_SUFFIXES, ""):
        raise ValueError(
            f"{output} must end in one of {', '.join(SAVE_SUFFIXES)}, or have no suffix."
        )
    if scheduler and suffix not in (".safetensors", ""):
        raise ValueError(
            "--scheduler requires --output to be a .safetensors file or a shard directory."
        )
    annotation_options = common.AnnotationOptions(
        annotations, class_field, class_map, background, ignore
    )
    if any(annotation_options) and (suffix != ".safetensors" or scheduler):
        raise ValueError(
            "Annotations require --output to be a .safetensors file, without --scheduler. Change "
            "the output, or remove --annotations and the options that go with it."
        )
    if suffix in (".safetensors", ""):
        options |= {"keep_labels": keep_labels}
        sizes = _save_graph_set(inputs, annotation_options, output, scheduler, overwrite, options)
    else:
        sizes = _save_graph_files(inputs, output, overwrite, options)
    node_count, edge_count = map(sum, zip(*sizes, strict=True))
    common.print_result(
        as_json,
        {"output": str(output), "graphs": len(sizes), "nodes": node_count, "edges": edge_count},
        f"Wrote {output}: {len(sizes):,} graph(s), {node_count:,} nodes, {edge_count:,} edges.",
    )


def _load_images(
    inputs: list[Path], annotation_options: common.AnnotationOptions, supports_node_labels: bool
) -> Dataset | list[Path]:
    """Load the images and their labels, and their annotations if ``supports_node_labels``."""
    from vgcn.datasets.directories import find_images, is_unlabelled
    from vgcn.datasets.load import load_dataset

    data, *other_inputs = inputs
    if any(annotation_options) and other_inputs:
        raise ValueError(
            f"Annotations require one input, got {len(inputs)}. Pass one image, directory or CSV."
        )
    if supports_node_labels and not other_inputs and annotation_options.is_annotated(str(data)):
        return annotation_options.load_dataset(data)
    return find_images(inputs) if other_inputs or is_unlabelled(data) else load_dataset(data)


def _save_graph_set(
    inputs: list[Path],
    annotation_options: common.AnnotationOptions,
    output: Path,
    scheduler: str | None,
    overwrite: bool,
    options: common.Options,
) -> list[list[int]]:
    """Write one graph set, or shards if ``output`` has no suffix. Return [nodes, edges] pairs."""
    from vgcn._progress import open_progress_bar
    from vgcn.graphs.build import images_to_graphs
    from vgcn.graphs.graphset import load_graphs
    from vgcn.graphs.shard_directory import list_managed_files
    from vgcn.graphs.shards import build_shards
    from vgcn.storage.files import clear_parts, get_parts_directory
    from vgcn.storage.outputs import check_outputs

    if output.suffix:
        check_outputs(
            [output],
            [
                *inputs,
                annotation_options.annotations,
                annotation_options.class_map,
                options.get("mask"),
            ],
            overwrite=overwrite,
        )
    images = _load_images(inputs, annotation_options, bool(output.suffix) and not scheduler)
    with open_progress_bar("Graphs", common.should_show_progress()) as progress:
        if not output.suffix:
            return build_shards(
                images,
                output,
                scheduler=scheduler,
                overwrite=overwrite,
                progress=progress,
                **options,
            ).tolist()
        parts_directory = get_parts_directory(output)
        if scheduler:
            build_shards(images, parts_directory, scheduler=scheduler, progress=progress, **options)
            graphs = load_graphs(parts_directory)
        else:
            graphs = images_to_graphs(images, progress=progress, **options)
    graphs.save(output)
    clear_parts(parts_directory, list_managed_files(parts_directory))
    return graphs.arrays.sizes[:, :2].tolist()


def _save_graph_files(
    inputs: list[Path], output: Path, overwrite: bool, options: common.Options
) -> list[list[int]]:
    """Write one file per image. Return each graph's [node count, edge count]."""
    from vgcn._progress import open_progress_bar
    from vgcn.datasets.directories import find_images
    from vgcn.graphs.single_image import image_to_graph
    from vgcn.storage.outputs import check_outputs

    output_paths = common.resolve_output_paths(
        find_images(inputs), output, ", or write all the graphs to a .safetensors file"
    )
    sizes = []
    check_outputs(output_paths.values(), [*output_paths, options.get("mask")], overwrite=overwrite)
    with open_progress_bar(
        "Graphs", common.should_show_progress() and len(output_paths) > 1
    ) as progress:
        for path, output_path in output_paths.items():
            image_graph = image_to_graph(path, **options)
            image_graph.save(output_path)
            sizes.append([image_graph.num_nodes, len(image_graph.pairs)])
            progress(len(sizes), len(output_paths))
    return sizes
