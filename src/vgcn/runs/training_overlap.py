"""Which labels of an evaluation set lie on the ground that a segmenter was trained on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vgcn.annotations.annotation import AnnotatedDataset, Annotation, LabelRaster
from vgcn.datasets.image_hashes import find_orientation, match_hashes
from vgcn.io.footprints import (
    compute_copy_matrix,
    compute_ground_matrix,
    find_overlapping_pairs,
    make_image_outline,
    transform_geometries,
)
from vgcn.io.images import open_source
from vgcn.io.source import ImageSource
from vgcn.prediction.trained_model import TrainedModel
from vgcn.settings.models import CORRECTED_MODEL
from vgcn.training.annotation_groups import TOUCH_DISTANCE
from vgcn.training.label_pieces import Pieces, iter_label_windows, make_id_layer
from vgcn.training.loaded_images import hash_diagonal_windows


@dataclass(eq=False)
class _Remainder(Annotation):
    """The labels of ``annotation`` outside the polygons of ``excluded``."""

    annotation: Annotation
    excluded: Annotation

    def __post_init__(self) -> None:
        self.source_id = self.annotation.source_id

    def rasterize_window(self, source: ImageSource, rows: range, columns: range) -> LabelRaster:
        raster = self.annotation.rasterize_window(source, rows, columns)
        is_kept = self.excluded.rasterize_window(source, rows, columns).labels < 0
        return raster.keep_pixels(is_kept)

    def compute_bounding_boxes(self, source: ImageSource) -> np.ndarray:
        return self.annotation.compute_bounding_boxes(source)


def remove_training_ground(
    trained: TrainedModel, data: AnnotatedDataset, pieces: Sequence[Pieces]
) -> tuple[AnnotatedDataset, np.ndarray, np.ndarray]:
    """Remove the labels on training labels. A shape that touches one is removed entirely.

    Returns:
        The rest of ``data``, a mask of the images that lost all labels, and one of those that lost
        any.
    """
    import shapely

    is_known, is_affected = np.zeros((2, len(data)), bool)
    remainder = replace(data, annotations=list(data.annotations))
    for index, outlines in _locate_training_labels(trained, data).items():
        polygons, shape_ids = pieces[index].polygons, pieces[index].shape_ids
        touching = shapely.STRtree(outlines).query(polygons, "dwithin", TOUCH_DISTANCE)[0]
        if not len(touching) and not pieces[index].is_dense:
            continue
        is_removed = np.isin(shape_ids, shape_ids[touching]) & (shape_ids >= 0)
        excluded = np.concatenate([outlines, polygons[is_removed]])
        layer = make_id_layer(data.images[index].geometry, excluded, np.arange(len(excluded)))
        remainder.annotations[index] = _Remainder(data.annotations[index], layer)
        windows = iter_label_windows(remainder, index)
        is_known[index] = all(raster.labels.max() < 0 for _, raster in windows)
        is_affected[index] = True
    return remainder, is_known, is_affected


def _locate_training_labels(trained: TrainedModel, data: AnnotatedDataset) -> dict[int, np.ndarray]:
    """Return the outlines of the training labels in the pixels of each image that has any."""
    infos = [image.geometry.info for image in data.images]
    thumbnails = np.stack([image.thumbnail for image in data.images])
    ground, hashes = trained.training_ground, trained.training_hashes
    is_whole = np.zeros(len(data), bool)
    # Formats 3 to 5 identify images by this hash, and a corrected model may contain such a model.
    if hashes is None or trained.plan.model == CORRECTED_MODEL:
        sources = (open_source(image.original, -1) for image in data.images)
        identities = np.array(list(map(hash_diagonal_windows, sources)), np.uint64)
        is_whole = np.isin(identities, np.asarray(trained.training_identities))
    elif ground is None:  # It was trained on graphs.
        is_whole[match_hashes(thumbnails, hashes)[:, 0]] = True
    whole = {i: make_image_outline(infos[i].full_shape) for i in np.flatnonzero(is_whole).tolist()}
    if ground is None or hashes is None:
        return whole

    known_infos, outlines = ground.list_infos(), ground.list_outlines()
    known_indices = defaultdict(list)
    for known, identity in enumerate(ground.identities.tolist()):
        known_indices[identity].append(known)
    copies = set(map(tuple, match_hashes(thumbnails, hashes).tolist()))
    copies |= {(i, k) for i, image in enumerate(data.images) for k in known_indices[image.identity]}
    located = defaultdict(list)
    for index, known in sorted(copies):
        orientation = find_orientation(thumbnails[index], hashes[known])
        matrix = compute_copy_matrix(infos[index], known_infos[known], orientation)
        located[index].append(transform_geometries(outlines[known], np.linalg.inv(matrix)))
    for index, other in find_overlapping_pairs(infos + known_infos, -TOUCH_DISTANCE).tolist():
        if index < len(infos) and (known := other - len(infos)) >= 0:
            matrix = compute_ground_matrix(known_infos[known], infos[index])
            located[index].append(transform_geometries(outlines[known], matrix))
    return {index: np.concatenate(parts) for index, parts in located.items()} | whole
