"""Instance labels from masks: numbered objects, areas of classes, or a file per object."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from vgcn.annotations.annotation import UNLABELLED, Annotation, LabelRaster
from vgcn.annotations.labels import BACKGROUND, OBJECT, VOID, Label, unpack_rgb
from vgcn.annotations.legends import LabelRules, PendingAnnotation
from vgcn.annotations.mask_encoding import (
    BINARY_THRESHOLD,
    WHITE,
    find_foreground_codes,
    is_binary_mask,
    reject_lossy_masks,
)
from vgcn.annotations.mask_reader import MAX_STRIP_PIXELS, NO_DATA, Mask, open_mask
from vgcn.annotations.mask_statistics import MIN_WHITE_LEVEL, MaskStatistics
from vgcn.annotations.masks import MaskAnnotation
from vgcn.annotations.object_runs import Runs, RunSource, encode_strips, number_objects
from vgcn.annotations.shape_objects import make_rings
from vgcn.annotations.shapes import ShapeAnnotation
from vgcn.io.images import ImageLike, open_source
from vgcn.io.source import ImageInfo, ImageSource
from vgcn.tiling import Box

ZERO_LABEL = Label(BACKGROUND, 0)
OBJECT_LABEL = Label(OBJECT)
_WHITE_COLOUR = 0xFFFFFF
_NO_DATA_KEY = 1  # Key 0 is the background, and the objects' keys follow this one.


@dataclass(eq=False)
class MaskObjects(Annotation):
    """The objects of a mask.

    Attributes:
        indices: Gives each pixel an index into ``class_indices``, which is its object's ID.
        rings: The background around the objects, where the mask is unlabelled.
    """

    indices: MaskAnnotation
    class_indices: np.ndarray  # The last is `UNLABELLED`, for the pixels outside the mask.
    rings: Annotation | None = None

    def __post_init__(self) -> None:
        self.source_id = id(self.indices)

    def rasterize_window(self, source: ImageSource, rows: range, columns: range) -> LabelRaster:
        indices = self.indices.rasterize_window(source, rows, columns).labels
        labels = self.class_indices[indices]
        shape_ids = object_ids = np.where(labels > 0, indices, np.int32(-1))
        if self.rings:
            rings = self.rings.rasterize_window(source, rows, columns)
            is_ring = (rings.labels == 0) & (labels == UNLABELLED) & (indices <= _NO_DATA_KEY)
            labels[is_ring] = 0
            shape_ids = np.where(is_ring, np.asarray(rings.shape_ids), object_ids)
        return LabelRaster(labels, shape_ids, object_ids)

    def compute_bounding_boxes(self, source: ImageSource) -> np.ndarray:
        return (self.rings or self.indices).compute_bounding_boxes(source)

    def with_rings(self, image: ImageLike) -> MaskObjects:
        import shapely

        info = open_source(image, -1).info
        source = ImageSource(info, (*info.full_shape, 1), np.dtype(np.uint8))
        outlines = np.array(list(self.indices.iter_polygons(source)), object).reshape(-1, 2)
        ids = outlines[:, 1].astype(np.int32)
        is_object = self.class_indices[ids] > 0
        polygons, ids = outlines[is_object, 0], ids[is_object]
        classes = np.r_[UNLABELLED, np.zeros(len(ids))].astype(np.int16)
        rings = make_rings(shapely.make_valid(polygons))
        return replace(self, rings=ShapeAnnotation(info.name, info.full_shape, rings, ids, classes))


def label_numbered_codes(masks: Sequence[MaskStatistics], rules: LabelRules) -> list[list[Label]]:
    """Return the label of each code of masks whose values are not classes."""
    if all(map(is_binary_mask, masks)):
        return [
            [OBJECT_LABEL if item else ZERO_LABEL for item in find_foreground_codes(mask)]
            for mask in masks
        ]
    reject_lossy_masks([mask for mask in masks if mask.is_lossy], 0)
    codes = np.unique(np.concatenate([[0], *(mask.codes for mask in masks)]))
    is_white_void = codes[-1] == WHITE and codes[-2] == len(codes) - 2 < WHITE - 1
    has_options = bool(rules.ignore or rules.class_map)

    def label_code(code: int, mask: MaskStatistics) -> Label:
        is_colour = mask.colours is not None and not mask.is_indexed
        if code == 0 or (is_colour and code == _WHITE_COLOUR and mask.codes[0]):
            return ZERO_LABEL
        if has_options:
            label = Label(OBJECT, None, unpack_rgb(code)) if is_colour else Label(OBJECT, code)
            if rules.names_label(label._replace(name=None)):
                return label
        is_void = code == WHITE and is_white_void and mask.info.is_file
        return Label(VOID, WHITE) if is_void else OBJECT_LABEL

    return [[label_code(code, mask) for code in mask.codes.tolist()] for mask in masks]


def prepare_mask_objects(
    layers: Sequence[tuple[Mask, MaskStatistics, list[Label]]], no_data_label: Label
) -> PendingAnnotation:
    """Find the objects in masks with a label per code. A later mask is on top."""
    labels, annotations, info = [ZERO_LABEL, no_data_label], [], layers[0][1].info
    can_join = True
    for mask, statistics, code_labels in layers:
        keys = np.arange(len(code_labels)) + len(labels)
        if is_binary_mask(statistics):  # The grey levels of a soft edge are one object.
            keys[:] = [len(labels) + code_labels.index(label) for label in code_labels]
        keys[np.array(list(map(_is_background, code_labels)), bool)] = 0
        can_join &= len(layers) == 1 and OBJECT_LABEL in code_labels
        labels += code_labels
        codes, keys = np.append(NO_DATA, statistics.codes), np.append(_NO_DATA_KEY, keys)
        annotations.append(MaskAnnotation(mask, statistics.info, codes, keys.astype(np.int32)))
    source = ImageSource(info, (*info.full_shape, 1), np.dtype(np.int32))
    runs = encode_strips(
        reduce(
            np.maximum, (item.rasterize_window(source, *box.ranges).labels for item in annotations)
        )
        for box in Box.from_shape(source.shape).iter_strips(MAX_STRIP_PIXELS)
    )
    is_object = runs.values > _NO_DATA_KEY
    object_runs = Runs(*(array[is_object] for array in runs))
    objects = number_objects(object_runs, source.shape[1], can_join=can_join)
    keys = np.zeros(objects.max(initial=-1) + 1, np.int64)
    keys[objects] = object_runs.values
    runs.values[is_object] = objects + _NO_DATA_KEY + 1
    return _make_pending(info, runs, labels[:2] + [labels[key] for key in keys.tolist()])


def prepare_layered_objects(
    layers: Sequence[tuple[Mask, MaskStatistics, Label]], no_data_label: Label
) -> PendingAnnotation:
    """Find the objects in one mask per class. The class with the smaller area wins an overlap."""
    entries = []
    for mask, statistics, label in layers:
        is_foreground = find_foreground_codes(statistics)
        # Without its value, the first channel is not taken for the background.
        label = Label(str(label.identifier), None, label.colour)
        labels = [label if item else ZERO_LABEL for item in is_foreground]
        entries.append((-statistics.pixel_counts[is_foreground].sum(), mask, statistics, labels))
    entries.sort(key=lambda entry: entry[0])
    return prepare_mask_objects([entry[1:] for entry in entries], no_data_label)


def prepare_object_files(files: Iterable[Mask]) -> tuple[PendingAnnotation, ImageInfo]:
    """Combine binary masks that each hold one object. The smaller object wins an overlap."""
    objects, info = [], None
    for file in files:
        reader = open_mask(file)
        if reader.shape != (info := info or reader.info).full_shape:
            raise ValueError(
                f"{reader.info.name} and {info.name} hold objects of one image, but differ in "
                "size. Save each object on a black image of the full size."
            )
        codes = reader.read_codes(slice(None))
        is_white = MIN_WHITE_LEVEL <= codes.max() <= WHITE
        objects.append(np.flatnonzero(codes >= (BINARY_THRESHOLD if is_white else 1)))
    assert info
    plane = np.zeros(info.full_shape, np.int32)
    for index, pixels in enumerate(sorted(objects, key=len, reverse=True), _NO_DATA_KEY + 1):
        plane.put(pixels, index)
    labels = [ZERO_LABEL, Label()] + [OBJECT_LABEL] * len(objects)
    return _make_pending(info, encode_strips([plane]), labels), info


def _is_background(label: Label) -> bool:
    is_zero = label.value == 0 or (label.value is None and label.colour == (0, 0, 0))
    return label.name == BACKGROUND or (is_zero and not label.is_ignored())


def _make_pending(info: ImageInfo, runs: Runs, labels: list[Label]) -> PendingAnnotation:
    """``labels`` has an entry for each value of ``runs``, from 0."""
    areas = np.bincount(runs.values, runs.stops - runs.starts, len(labels))
    areas[0] = math.prod(info.full_shape) - areas.sum()
    values = np.arange(len(labels), dtype=np.int32)
    indices = MaskAnnotation(RunSource(info, runs), info, values, values)
    return PendingAnnotation(
        info.name,
        [label if area else Label() for label, area in zip(labels, areas.tolist(), strict=True)],
        areas,
        info.pixel_size if info.place else None,
        partial(_build_annotation, indices),
        object_ids=values,
    )


def _build_annotation(indices: MaskAnnotation, class_indices: np.ndarray) -> MaskObjects:
    return MaskObjects(indices, np.append(class_indices, np.int16(UNLABELLED)))
