"""Pieces of annotations: connected areas of one class and one shape, as polygons."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vgcn._threads import map_in_order
from vgcn.annotations.annotation import UNLABELLED, AnnotatedDataset, Annotation, LabelRaster
from vgcn.annotations.shape_collection import RASTERIO_LOCK
from vgcn.annotations.shapes import ShapeAnnotation
from vgcn.datasets.image_hashes import compute_hashes
from vgcn.datasets.samples import TRAIN, VAL
from vgcn.io.masks import compute_window_transform
from vgcn.io.source import ImageSource
from vgcn.prediction.segmentation_metrics import count_values
from vgcn.prediction.trained_model import TrainedModel
from vgcn.prediction.training_ground import TrainingGround
from vgcn.tiling import Box
from vgcn.training.annotated_images import list_annotated_windows

SCAN_REGION_SIDE = 16  # Sets the size of the windows in which labels are read.
MIN_DENSE_FRACTION = 0.5  # Of a window. A mask of several classes that covers more is dense.
MAX_TRACED_RUNS = 200_000  # Of a window. A mask with more runs of one label is dense too.


class Pieces(NamedTuple):
    """The pieces of one image. The pixels of a dense mask, or of a background, are not traced."""

    polygons: np.ndarray  # In full-resolution pixels.
    classes: np.ndarray
    shape_ids: np.ndarray  # The index of each piece's shape in its file, or -1 in a mask.
    present_classes: np.ndarray  # All that have a labelled pixel.
    is_dense: bool


def iter_label_windows(data: AnnotatedDataset, index: int) -> Iterator[tuple[Box, LabelRaster]]:
    """Yield disjoint windows of a `LoadedImage` that cover its labels.

    No-data pixels are unlabelled if the image is in memory and has no mask. The labels under a
    mask must be scored.
    """
    image = data.images[index]
    source = image.retained if image.read_options.mask is None else None
    for tile, window in list_annotated_windows(data, index, SCAN_REGION_SIDE):
        box = window.intersect(tile)
        raster = data.annotations[index].rasterize_window(image.geometry, *box.ranges)
        if source and (valid := source.read_ranges(*box.ranges).valid) is not None:
            raster = raster.keep_pixels(valid)
        yield box, raster


def encode_labels(raster: LabelRaster, class_count: int) -> np.ndarray:
    """Return ``(shape ID + 1) * class_count + class`` for each pixel, or -1 if it is unlabelled."""
    if raster.shape_ids is None:
        return raster.labels
    return np.where(raster.labels < 0, -1, (raster.shape_ids + 1) * class_count + raster.labels)


def find_label_box(is_labelled: np.ndarray, box: Box) -> Box:
    """Return the bounding box of a non-empty mask of the window ``box``."""
    rows, columns = (np.flatnonzero(is_labelled.any(axis=axis)).tolist() for axis in (1, 0))
    top, left = box.top, box.left
    return Box(top + rows[0], left + columns[0], top + rows[-1] + 1, left + columns[-1] + 1)


def trace_pieces(data: AnnotatedDataset, threads: int) -> list[Pieces]:
    """Return the pieces of each `LoadedImage` of ``data``."""
    return list(map_in_order(lambda index: _trace_image(data, index), range(len(data)), threads))


def _trace_image(data: AnnotatedDataset, index: int) -> Pieces:
    class_count, polygons, codes, is_dense = len(data.legend.classes), [], [], False
    present_classes: set[int] = set()
    for box, raster in iter_label_windows(data, index):
        values = encode_labels(raster, class_count)
        keys, counts, _ = count_values(values)
        present_classes.update(classes := (keys[keys >= 0] % class_count).tolist())
        mask_area = counts[(keys >= 0) & (keys < class_count)].sum()
        is_dense_window = (
            len(set(classes)) > 1 and mask_area >= MIN_DENSE_FRACTION * box.area
        ) or (mask_area and np.count_nonzero(values[:, 1:] != values[:, :-1]) > MAX_TRACED_RUNS)
        is_dense |= bool(is_dense_window)
        if not (is_traced := values >= (class_count if is_dense_window else 0)).any():
            continue
        import shapely
        from rasterio import features

        crop = find_label_box(is_traced, box)
        transform = compute_window_transform(data.images[index].geometry, *crop.ranges)
        values, is_traced = values[crop.to_slices(box)], is_traced[crop.to_slices(box)]
        with RASTERIO_LOCK:
            outlines = list(
                features.shapes(values.astype(np.int32), is_traced, transform=transform)
            )
        polygons += [shapely.geometry.shape(outline) for outline, _ in outlines]
        codes += [code for _, code in outlines]
    shape_ids, labels = np.divmod(np.array(codes, np.int64), class_count)
    present = np.array(sorted(present_classes), np.int64)
    return Pieces(np.array(polygons, object), labels, shape_ids - 1, present, is_dense)


def record_training_ground(
    trained: TrainedModel, data: AnnotatedDataset, pieces: Sequence[Pieces]
) -> None:
    """Store in ``trained`` the ground of the training and validation images of ``data``."""
    indices = np.flatnonzero(data.in_split(TRAIN) | data.in_split(VAL)).tolist()
    indices = [index for index in indices if len(pieces[index].present_classes)]
    images = [data.images[index] for index in indices]
    trained.training_hashes = compute_hashes(np.stack([image.thumbnail for image in images]))
    trained.training_ground = TrainingGround.from_outlines(
        [image.identity for image in images],
        [image.geometry.info for image in images],
        [pieces[i].polygons[: 0 if pieces[i].is_dense else None] for i in indices],
    )


def make_id_layer(geometry: ImageSource, polygons: np.ndarray, ids: np.ndarray) -> Annotation:
    """Return an annotation whose ``shape_ids`` are the ``ids`` of full-resolution ``polygons``."""
    classes = np.r_[UNLABELLED, np.zeros(len(ids))].astype(np.int16)
    return ShapeAnnotation(geometry.info.name, geometry.info.full_shape, polygons, ids, classes)


@dataclass(eq=False)
class PieceFilter(Annotation):
    """The labels of ``annotation`` in some pieces, with the pieces' IDs as ``shape_ids``.

    Attributes:
        layers: The results of `make_id_layer`. A later one is on top.
        is_kept: One entry per piece ID, and a last one for the pixels outside all pieces.
        shape_pieces: The piece ID, or -1, for each shape ID of ``annotation`` and a last one for
            any other. It overrides ``layers``.
    """

    annotation: Annotation
    layers: list[Annotation]
    is_kept: np.ndarray
    shape_pieces: np.ndarray | None = None

    def rasterize_window(self, source: ImageSource, rows: range, columns: range) -> LabelRaster:
        raster = self.annotation.rasterize_window(source, rows, columns)
        ids = np.full(raster.labels.shape, -1, np.int32)
        for layer in self.layers:
            layer_labels, layer_ids, _ = layer.rasterize_window(source, rows, columns)
            np.copyto(ids, np.asarray(layer_ids), where=layer_labels >= 0)
        if self.shape_pieces is not None:
            shape_ids = np.minimum(np.asarray(raster.shape_ids), len(self.shape_pieces) - 1)
            ids = np.where((pieces := self.shape_pieces[shape_ids]) < 0, ids, pieces)
        return raster._replace(shape_ids=ids).keep_pixels(self.is_kept[ids])

    def compute_bounding_boxes(self, source: ImageSource) -> np.ndarray:
        return self.annotation.compute_bounding_boxes(source)

    def with_single_pixel_points(self) -> Annotation:
        return replace(self, annotation=self.annotation.with_single_pixel_points())
