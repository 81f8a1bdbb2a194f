"""Existing annotations and trained models as the start of a project."""

import filecmp
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from shapely.geometry.base import BaseGeometry

from vgcn.annotations.annotation import UNLABELLED
from vgcn.interactive.options import EditorOptions
from vgcn.interactive.project import Project
from vgcn.interactive.strokes import Colour, StrokeClass
from vgcn.io.source import ImageSource
from vgcn.storage.files import PathLike, is_path
from vgcn.viz.classes import get_class_colours

MAX_TRACED_PIXELS = 2**26  # The mask of a larger image is traced at a lower resolution.
MAX_SHAPE_COUNT = 100_000  # Of one image.


class ImportedShape(NamedTuple):
    geometry: BaseGeometry
    class_name: str | None  # None erases.


def read_annotations(
    project: Project, annotations: object, options: EditorOptions
) -> tuple[dict[str, Colour | None], dict[int, list[ImportedShape]]]:
    """Return the colour of each class, and the shapes for each image without strokes, by index."""
    from vgcn.annotations.load import as_annotated_dataset

    originals = [image.original for image in project.images]
    if isinstance(annotations, list | tuple):
        originals = originals[: len(annotations)]
    elif len(originals) == 1 and not (is_path(annotations) and Path(annotations).is_dir()):
        annotations = [annotations]
    dataset = as_annotated_dataset(
        originals, annotations, channel_axis=-1, **options.annotation_options
    )
    names = list(map(str, dataset.legend.classes))
    colours = dataset.legend.colours or [None] * len(names)
    shapes: dict[int, list[ImportedShape]] = {}
    for position, annotation in enumerate(dataset.annotations):
        index = _find_image(originals, dataset.images, position)
        if (image := project.images[index]).strokes:
            logging.getLogger("vgcn").warning(
                "%s already has strokes, so its annotations are not imported.", image.info.name
            )
            continue
        step = math.ceil(math.sqrt(math.prod(image.record.shape) / MAX_TRACED_PIXELS))
        height, width = (-(-length // step) for length in image.record.shape)
        shapes[index] = []
        source = ImageSource(image.info, (height, width, 1), np.dtype(np.uint8))
        for geometry, label in annotation.iter_polygons(source):
            if label != UNLABELLED:
                shapes[index].append(ImportedShape(geometry, names[label]))
            elif shapes[index]:
                shapes[index].append(ImportedShape(geometry, None))
            if len(shapes[index]) > MAX_SHAPE_COUNT:
                raise ValueError(
                    f"The annotations of {image.info.name} have over {MAX_SHAPE_COUNT:,} shapes. "
                    "Train on them, and open that model to correct its map."
                )
    classes = dict(zip(names, colours, strict=True)) if shapes else {}
    return classes, shapes


def _find_image(originals: list, selected: Sequence, position: int) -> int:
    """Return the index in ``originals`` of ``selected[position]``. Unlabelled ones are left out."""
    if len(selected) == len(originals):
        return position
    image = selected[position]
    return next(
        index
        for index, original in enumerate(originals)
        if (
            Path(original) == Path(image)
            if is_path(original) and is_path(image)
            else np.array_equal(original, image)
        )
    )


def import_model(project: Project, directory: PathLike) -> None:
    """Make a segmenter the project's model, and its classes the first classes of the project."""
    from vgcn.prediction.model_file import get_model_path, load_trained_model

    path = get_model_path(directory).absolute()
    if project.model_path and path.is_file() and filecmp.cmp(path, project.model_path, False):
        return
    trained = load_trained_model(path)[0]
    if project.model_path:
        raise ValueError(
            f"The project corrects another model than {directory}. Leave the model out, or start "
            "a new project with this project's annotations."
        )
    if not trained.legend or trained.plan.settings.has_custom_features:
        raise ValueError(f"{directory} is not a segmenter of images, so it has no map to correct.")
    colours = trained.legend.colours or get_class_colours(len(trained.classes)).tolist()
    classes = [
        project.find_class(str(name)) or StrokeClass(str(name), (red, green, blue))
        for name, (red, green, blue) in zip(trained.legend.classes, colours, strict=True)
    ]
    project.classes = classes + [item for item in project.classes if item not in classes]
    project.model_path = path
