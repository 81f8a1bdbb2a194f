"""A window of an image with its objects, from which an instance model's crops are cut."""

from typing import NamedTuple

import numpy as np

from vgcn.annotations.annotation import UNLABELLED, LabelRaster
from vgcn.io.stats import is_greyscale
from vgcn.tiling import Box

LABELLED_POINT_COUNT = 256  # Per window.
NO_COLUMNS = np.empty((0, 0), np.float32)


class ObjectWindow(NamedTuple):
    image_index: int
    pixels: np.ndarray  # HxWxC uint16.
    objects: np.ndarray  # HxW int32: negative is unlabelled, 0 is background, and objects follow.
    regions: np.ndarray  # HxW int32: the nodes of the window's own graph.
    classes: np.ndarray  # The class index of the background and of each object.
    centroids: np.ndarray  # The (x, y) of each object.
    labelled_points: np.ndarray  # The (x, y) of some labelled pixels.
    has_colour: bool
    backbone_columns: np.ndarray = NO_COLUMNS  # A row for each of the regions.

    @classmethod
    def from_raster(
        cls, image_index: int, pixels: np.ndarray, raster: LabelRaster, regions: np.ndarray
    ) -> ObjectWindow:
        """Number the objects of ``raster``, which has a labelled pixel."""
        labels, object_ids = raster.labels, raster.object_ids
        assert object_ids is not None
        y, x = np.nonzero((labels > 0) & (object_ids >= 0))
        _, first, members, areas = np.unique(object_ids[y, x], True, True, True)
        objects = np.where(labels == 0, np.int32(0), np.int32(UNLABELLED))
        objects[y, x] = members + 1
        labelled = np.flatnonzero(labels >= 0)
        sample = np.random.default_rng(image_index).choice(labelled, LABELLED_POINT_COUNT)
        return cls(
            image_index,
            pixels,
            objects,
            regions,
            np.append(0, labels[y[first], x[first]]),
            np.column_stack([np.bincount(members, axis + 0.5) / areas for axis in (x, y)]),
            np.column_stack(np.divmod(sample, labels.shape[1])[::-1]),
            not is_greyscale(pixels[None], None),
        )

    def cut_box(self, box: Box) -> ObjectWindow | None:
        """Return a copy of ``box`` with the same region indices, or None if it has no labels."""
        index = box.to_slices(Box.from_shape(self.objects.shape))
        objects = self.objects[index]
        if objects.max() < 0:
            return None
        raster = LabelRaster(
            np.where(objects < 0, UNLABELLED, self.classes[objects.clip(0)]), object_ids=objects
        )
        window = self.from_raster(
            self.image_index, self.pixels[index].copy(), raster, self.regions[index]
        )
        np.copyto(window.objects, objects, where=objects < 0)
        return window

    def get_backbone_columns(self, points: np.ndarray) -> np.ndarray:
        """Return the row of the region at each (x, y) of ``points``, or nearest to it."""
        x, y = points.astype(np.intp).clip(0, np.subtract(self.regions.shape[::-1], 1)).T
        return self.backbone_columns[self.regions[y, x]]
