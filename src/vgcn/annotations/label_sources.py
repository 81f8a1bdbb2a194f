"""What can label one image, and its conversion from files and Python objects."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vgcn.annotations.accounting import Accounting
from vgcn.annotations.class_tables import ClassTable
from vgcn.annotations.formats.registry import SHAPE_SUFFIXES, read_shape_file
from vgcn.annotations.labels import Label
from vgcn.annotations.mask_reader import Mask
from vgcn.annotations.pairing import match_listed_images
from vgcn.annotations.shape_collection import ShapeCollection, ShapeOptions
from vgcn.io.errors import get_image_name
from vgcn.io.images import ImageLike
from vgcn.io.source import ArraySource, ImageInfo
from vgcn.storage.files import is_path

WITHOUT_LABELS = "without labels"
NOT_GIVEN = "that the annotations list, but the data does not include"


class MaskWithTable(NamedTuple):
    """A mask of a named format, which says where its classes are declared."""

    path: Path
    table: ClassTable


class MaskLayers(NamedTuple):
    """Binary masks, each with its class."""

    layers: tuple[tuple[Mask, Label], ...]
    are_objects: bool = False  # Whether each is one object, instead of one class.


type LabelSource = Path | ArraySource | MaskWithTable | MaskLayers | ShapeCollection


def get_source_key(source: LabelSource) -> object:
    """Return a hashable key that is equal for sources with the same content."""
    return id(source.shapes) if isinstance(source, ShapeCollection) else source


def read_shape_files(
    images: Sequence[ImageLike],
    sources: Iterable[LabelSource],
    options: ShapeOptions,
    accounting: Accounting,
) -> list[LabelSource]:
    """Replace each file of shapes in ``sources`` with its image's shapes, reading it once."""
    sources = list(sources)
    indices_by_file = defaultdict(list)
    for index, file in enumerate(sources):
        if isinstance(file, Path) and file.suffix.lower() in SHAPE_SUFFIXES:
            indices_by_file[file].append(index)
    for file, indices in indices_by_file.items():
        shapes = read_and_record_shapes(file, options, accounting)
        if not isinstance(shapes, dict):
            for index in indices:
                sources[index] = shapes
            continue
        paths = {index: Path(image) for index in indices if is_path(image := images[index])}
        names, unmatched = match_listed_images(file, list(shapes), list(paths.values()))
        for name in unmatched:
            accounting.record_skipped("image", NOT_GIVEN, name, is_expected=True)
        for index in indices:
            if paths.get(index) not in names:
                raise ValueError(
                    f"{file} does not list {get_image_name(images[index], index)}. Pass the "
                    "images as paths, with the file names that it lists."
                )
            sources[index] = shapes[names[paths[index]]]
    return sources


def read_and_record_shapes(
    file: Path, options: ShapeOptions, accounting: Accounting
) -> ShapeCollection | dict[str, ShapeCollection]:
    shape_format, shapes = read_shape_file(file, options)
    accounting.record_format(file, shape_format.name)
    if options.class_field is not None and not shape_format.has_fields:
        accounting.add_note(f"The class field is not used, because {shape_format.name} has none.")
    for collection in shapes.values() if isinstance(shapes, dict) else [shapes]:
        if collection.inferred_field:
            accounting.add_note(f"Using {collection.inferred_field!r} as the class field.")
    return shapes


def as_label_source(annotation: object, index: int) -> Path | ArraySource:
    """Validate one path or array of the argument ``annotations``."""
    if is_path(annotation):
        if not Path(annotation).is_file():
            raise ValueError(f"There is no file {annotation}. Check the path.")
        return Path(annotation)
    values = np.asanyarray(
        annotation.numpy(force=True) if hasattr(annotation, "numpy") else annotation
    )
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
        values = values[..., 0] if values.shape[2] == 1 else values[0]
    if values.ndim != 2 or values.dtype.kind not in "biu" or not values.size:
        raise ValueError(
            f"Annotation {index} must be an HxW array of integers or booleans, but it is "
            f"{values.dtype} of shape {values.shape}. Set each pixel to its class number, or to -1."
        )
    valid = ~np.ma.getmaskarray(values) if np.ma.is_masked(values) else None
    codes = np.asarray(values, np.uint8 if values.dtype == bool else None)
    return ArraySource(ImageInfo("array", values.shape, is_file=False), codes[..., None], valid)
