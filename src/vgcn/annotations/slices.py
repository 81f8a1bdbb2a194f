"""Expand a stack of slices and its labels into one annotated image per slice."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vgcn.annotations.label_sources import LabelSource, MaskWithTable
from vgcn.annotations.labels import Label
from vgcn.annotations.shape_collection import ShapeCollection
from vgcn.annotations.stacks import count_planes, read_slices
from vgcn.datasets.samples import Dataset
from vgcn.io.errors import get_image_name
from vgcn.io.images import ImageLike
from vgcn.io.source import ArraySource, ImageInfo


def expand_stacks(
    dataset: Dataset, sources: Sequence[LabelSource]
) -> tuple[Dataset, Sequence[LabelSource]]:
    """Replace each stack that has labels on several slices with its slices, as one group."""
    entries: list[tuple[int, ImageLike, LabelSource]] = []
    for index, source in enumerate(sources):
        image = dataset.images[index]
        slices = _split_stack(Path(image), source) if isinstance(image, str | Path) else []
        entries += [(index, *pair) for pair in slices or [(image, source)]]
    if len(entries) == len(dataset) and all(source is sources[i] for i, _, source in entries):
        return dataset, sources
    indices, images, sources = map(list, zip(*entries, strict=True))
    names = [get_image_name(image, index) for index, image in enumerate(dataset.images)]
    expanded = replace(
        Dataset(images),
        splits=None if dataset.splits is None else dataset.splits[indices],
        groups=np.asarray(names if dataset.groups is None else dataset.groups)[indices],
        grouped_by=dataset.grouped_by or "stack",
    )
    return expanded, sources


def _split_stack(image: Path, source: LabelSource) -> list[tuple[ImageLike, LabelSource]]:
    """Return the labelled slices of ``image`` with their labels, or none if it is one plane."""
    if isinstance(source, ShapeCollection):
        planes = {shape.plane for shape in source.shapes if isinstance(shape.label, Label)}
        if planes <= {(0, 0)} or not (counts := count_planes(image)).is_stack:
            return []
        # A plain stack does not say whether its slices are depths or time points.
        is_flat = 1 in (counts.depth, counts.time_points)
        planes_by_slice = defaultdict(set)
        for time, depth in planes:
            if min(time, depth) >= 0 and (is_flat or depth < counts.depth):
                planes_by_slice[time * (1 if is_flat else counts.depth) + depth].add((time, depth))
        return [
            (pixels, source._replace(planes=frozenset(planes_by_slice[index])))
            for index, pixels in enumerate(read_slices(image))
            if index in planes_by_slice
        ]
    mask = source.path if isinstance(source, MaskWithTable) else source
    if not isinstance(mask, Path) or (mask_counts := count_planes(mask)).slice_count == 1:
        return []
    if count_planes(image).slice_count != mask_counts.slice_count:
        return []
    masks = read_slices(mask)
    if not mask_counts.is_stack and all(len(np.unique(plane)) <= 2 for plane in masks):
        return []  # A few binary planes without metadata are channels.
    info = ImageInfo(str(mask), masks.shape[1:3])
    masks = masks.view(np.uint8) if masks.dtype == bool else masks
    return [
        (pixels, ArraySource(info, values))
        for pixels, values in zip(read_slices(image), masks, strict=True)
    ]
