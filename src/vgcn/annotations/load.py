"""Load annotated images from paths or from Python objects."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vgcn.annotations import layouts, tables
from vgcn.annotations.accounting import Accounting
from vgcn.annotations.annotation import AUTO_TASK, AnnotatedDataset, Legend
from vgcn.annotations.class_tables import ClassMapLike
from vgcn.annotations.dataset_builder import build_annotated_dataset
from vgcn.annotations.formats.registry import RUN_LENGTH_TABLE, detect_format
from vgcn.annotations.formats.run_lengths import read_long_table
from vgcn.annotations.label_sources import (
    LabelSource,
    MaskLayers,
    as_label_source,
    read_and_record_shapes,
    read_shape_files,
)
from vgcn.annotations.labels import Label
from vgcn.annotations.legends import LabelRules
from vgcn.annotations.matching import Matcher, find_mask_format
from vgcn.annotations.pairing import pair_files
from vgcn.annotations.shape_collection import ShapeOptions
from vgcn.datasets.directories import scan_directory_tree
from vgcn.datasets.groups import extract_groups_by_pattern
from vgcn.datasets.image_index import ImageIndex, locate_images
from vgcn.datasets.label_tables import find_label_tables, infer_splits_from_directories
from vgcn.datasets.masks import find_mask_directories
from vgcn.datasets.samples import TRAIN, Dataset, as_dataset, as_splits
from vgcn.datasets.table_parser import Table
from vgcn.datasets.tables import TABLE_SUFFIXES, read_groups, read_splits
from vgcn.io.images import as_image
from vgcn.storage.band_files import is_virtual_scene
from vgcn.storage.files import is_path

type LabelledImages = tuple[Dataset, dict[Path, LabelSource]]


def load_annotated_dataset(
    data: str | Path,
    annotations: str | Path | None = None,
    *,
    class_field: str | None = None,
    ignore: Iterable[str | int] = (),
    class_map: ClassMapLike | None = None,
    background: str | int | None = None,
    task: str = AUTO_TASK,
    group: str | None = None,
    legend: Legend | None = None,
    quiet: bool = False,
) -> AnnotatedDataset:
    """Load images with their segmentation labels. Masks are scanned, but not kept in memory.

    Args:
        data: An image file, a directory of images, or a CSV file that lists them.
        annotations: A mask, a vector file, or a directory of those. None if the CSV file lists
            them, or if they are next to the images.
        class_field: The field of a vector file that holds the classes.
        ignore: The classes to treat as unlabelled, each as a name, a number or ``#rrggbb``.
        class_map: A CSV file or a dict that gives the class of each value, colour or name.
        background: The class of what is not drawn, or a mask value that is a real class.
        task: "instance" to separate objects, or "semantic" not to. With "auto", they are
            separated if the masks number them, or if ``legend`` has instances.
        group: The CSV column, or the regular expression on file names, that defines the groups.
        legend: The legend of a trained model, to whose classes the labels are matched.
        quiet: Whether to log no warnings about what the dataset's ``summary`` reports.
    """
    path = _require_path(data)
    annotations = None if annotations is None else _require_path(annotations)
    accounting = Accounting(quiet)
    try:
        rules = LabelRules.from_options(ignore, class_map, background, legend, task)
        options = ShapeOptions(class_field, rules.has_instances)
        is_table = path.is_file() and path.suffix.lower() in TABLE_SUFFIXES
        resolve = _resolve_table if is_table else _resolve_image_path
        dataset, sources = resolve(path, annotations, options, group, accounting)
        return _build_dataset(dataset, sources, options, rules, accounting)
    except OSError as error:
        raise ValueError(
            f"Cannot open {error.filename or data}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error


def has_annotations(data: str | Path) -> bool:
    """Return whether an image, directory or CSV file has annotations, without opening images."""
    path = Path(data).expanduser()
    try:
        if not path.is_file():
            return path.is_dir() and _is_annotated_directory(path)
        if path.suffix.lower() in TABLE_SUFFIXES:
            return tables.is_segmentation_table(path)
        return bool(layouts.find_sidecar_files(path))
    except OSError, ValueError:  # The loader that is called next reports the error.
        return False


def as_annotated_dataset(
    images: object,
    annotations: object = None,
    *,
    class_field: str | None = None,
    ignore: Iterable[str | int] = (),
    class_map: ClassMapLike | None = None,
    background: str | int | None = None,
    task: str = AUTO_TASK,
    channel_axis: int | None = None,
    legend: Legend | None = None,
) -> AnnotatedDataset:
    """Convert one image and its annotation, or several images and one annotation each.

    An annotation is a mask file, a file of shapes, or an HxW array of integers or booleans in which
    negative values are unlabelled. The paths that `load_annotated_dataset` takes are accepted too.
    """
    if isinstance(images, AnnotatedDataset):
        return images
    if isinstance(images, str | Path) and isinstance(annotations, str | Path | None):
        return load_annotated_dataset(
            images,
            annotations,
            class_field=class_field,
            ignore=ignore,
            class_map=class_map,
            background=background,
            task=task,
            legend=legend,
        )
    rules = LabelRules.from_options(ignore, class_map, background, legend, task)
    options, accounting = ShapeOptions(class_field, rules.has_instances), Accounting()
    dataset, annotations = _as_batch(images, annotations, channel_axis)
    if is_path(annotations):
        if not dataset.paths:
            raise ValueError(
                f"Only image paths can be matched to {annotations}. Pass one annotation per image."
            )
        dataset = dataset.select(np.ones(len(dataset), bool))  # Copy the caller's dataset.
        dataset.images = list(map(Path, dataset.paths or ()))
        root, annotations = dataset.images[0].parent, _require_path(Path(annotations))
        matcher = Matcher(options, accounting, is_strict=False)
        sources = matcher.match_images(dataset.images, root, annotations)
        return _build_dataset(dataset, sources, options, rules, accounting)
    files = [as_label_source(annotation, index) for index, annotation in enumerate(annotations)]
    if len(files) != len(dataset):
        raise ValueError(
            f"There are {len(dataset)} image(s) and {len(files)} annotation(s). "
            "Pass one annotation per image."
        )
    shapes = read_shape_files(dataset.images, files, options, accounting)
    return build_annotated_dataset(dataset, shapes, rules, accounting)


def _as_batch(images: Any, annotations: Any, channel_axis: int | None) -> tuple[Dataset, Any]:
    """Wrap a single image and its annotation in lists."""
    if annotations is None:
        raise ValueError(
            "annotations is None. Pass an array, a mask file or a vector file for each image."
        )
    is_batch = isinstance(images, list | tuple | Dataset) or getattr(images, "ndim", 0) == 4
    is_single_array = getattr(annotations, "ndim", 0) == 2
    if not is_batch and (
        is_single_array or is_path(annotations) or isinstance(annotations, Image.Image)
    ):
        images = [images if is_path(images) else as_image(images, channel_axis)]
        annotations, channel_axis = [annotations], -1
    elif is_single_array:
        annotations = [annotations]
    return as_dataset(images, channel_axis=channel_axis), annotations


def _require_path(path: str | Path) -> Path:
    expanded = Path(path).expanduser()
    if not (expanded.exists() or is_virtual_scene(expanded)):
        raise ValueError(f"{path} does not exist. Check the path.")
    return expanded


def _build_dataset(
    dataset: Dataset,
    sources: dict[Path, LabelSource],
    options: ShapeOptions,
    rules: LabelRules,
    accounting: Accounting,
) -> AnnotatedDataset:
    dataset = dataset.select(np.array([image in sources for image in dataset.images]))
    files = [sources[image] for image in dataset.images]
    shapes = read_shape_files(dataset.images, files, options, accounting)
    return build_annotated_dataset(dataset, shapes, rules, accounting)


def _is_annotated_directory(path: Path) -> bool:
    tree = scan_directory_tree(path, quiet=True)
    if any(
        tables.is_segmentation_table(file) for file in tree.tables if "submission" not in file.name
    ):
        return True
    if find_mask_format(images := list(tree.iter_images()), images):
        return True
    layout = layouts.make_layout(images, path, tree, is_explicit=False)
    if not layout.images or not layout.files or find_label_tables(tree, []):
        return False
    formats = filter(None, map(detect_format, layout.files))
    if find_mask_directories(tree) or any(item.lists_images for item in formats):
        return True
    # Class directories, such as `mask` and `face`, can contain the same file names. So count only
    # the files that are next to images or in a directory such as `trainannot`.
    image_directories = {image.parent for image in layout.images}
    files = [
        file
        for file in layout.files
        if file.parent in image_directories or file.parent.name.endswith("annot")
    ]
    return 2 * len(pair_files(layout.images, path, files, path)[0]) >= len(layout.images)


def _resolve_table(
    file: Path,
    annotations: Path | None,
    options: ShapeOptions,
    group: str | None,
    accounting: Accounting,
) -> LabelledImages:
    table = read_long_table(file)
    if not table.rows:
        raise ValueError(f"{file} lists no images. Add one row per image below the header.")
    splits = read_splits(table)
    paths = locate_images(table, ImageIndex(file.parent), splits or [None] * len(table.rows))
    dataset = Dataset(
        paths, splits=as_splits(splits or infer_splits_from_directories(file.parent, paths))
    )
    dataset.groups, dataset.grouped_by = read_groups(table, paths, group)
    first_rows = {path: row for row, path in reversed(list(enumerate(paths)))}
    dataset = dataset.select(np.isin(np.arange(len(paths)), list(first_rows.values())))
    if not annotations and detect_format(file) is RUN_LENGTH_TABLE:
        shapes = read_and_record_shapes(file, options, accounting)
        assert isinstance(shapes, dict)
        names = (name.replace("\\", "/") for name in table.get_cells(table.image_column))
        return dataset, {path: shapes[name] for path, name in zip(paths, names, strict=True)}
    if not annotations and (column := tables.find_annotation_column(table)) is not None:
        return dataset, _group_table_rows(table, paths, tables.locate_annotations(table, column))
    matcher = Matcher(options, accounting, is_strict=False)
    sources = matcher.match_images(dataset.images, file.parent, annotations or file.parent)
    return dataset, sources


def _group_table_rows(
    table: Table, images: list[Path], files: list[Path]
) -> dict[Path, LabelSource]:
    """Return the file of each image or, if any image has several, its masks with their classes."""
    if len(set(zip(images, files, strict=True))) == len(set(images)):
        return dict(zip(images, files, strict=True))
    if (column := tables.find_class_column(table)) is None:
        sources = dict(zip(images, files, strict=True))
        line, image = next(
            (line, image)
            for line, image, file in zip(table.rows, images, files, strict=True)
            if sources[image] != file
        )
        raise table.make_error(
            line,
            f"{image} is listed more than once, with several masks. If each is the mask of one "
            "class, add a column named class. Otherwise keep one row.",
        )
    layers = defaultdict(list)
    for image, file, name in zip(images, files, table.get_categorical_values(column), strict=True):
        layers[image].append((file, Label.from_name(name)))
    return {image: MaskLayers(tuple(entries)) for image, entries in layers.items()}


def _resolve_image_path(
    path: Path,
    annotations: Path | None,
    options: ShapeOptions,
    group: str | None,
    accounting: Accounting,
) -> LabelledImages:
    tree = scan_directory_tree(path) if path.is_dir() else None
    if tree:
        if not annotations and (table := tables.find_annotation_table(tree)):
            logging.getLogger("vgcn").warning("Using the images and labels listed in %s.", table)
            return _resolve_table(table, None, options, group, accounting)
        tree.require_images()
    matcher = Matcher(options, accounting, is_strict=tree is not None)
    sources = matcher.match_data(tree or path, annotations)
    dataset = Dataset(list(sources))
    if TRAIN in matcher.splits.values():
        dataset.splits = as_splits([matcher.splits.get(image, TRAIN) for image in sources])
    elif tree:
        dataset.splits = as_splits(infer_splits_from_directories(path, dataset.images))
    if group is not None:
        dataset.groups = extract_groups_by_pattern(dataset.images, group)
        dataset.grouped_by = f"pattern {group}"
    return dataset, sources
