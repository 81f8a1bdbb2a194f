"""The interface that all annotation formats implement, and the dataset of annotated images."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from vgcn.annotations.accounting import AnnotationSummary
from vgcn.datasets.samples import Dataset
from vgcn.io.masks import compute_window_transform
from vgcn.io.source import ImageSource
from vgcn.tiling import Box

if TYPE_CHECKING:
    from shapely.geometry.base import BaseGeometry

UNLABELLED = -1
AUTO_TASK, SEMANTIC_TASK, INSTANCE_TASK = TASKS = "auto", "semantic", "instance"
TRACED_STRIP_AREA = 2**24  # In pixels.


class Legend(NamedTuple):
    """The classes of a set of annotations.

    Attributes:
        classes: The class names or numbers. Label arrays hold indices into this tuple.
        values: The integer that encodes each class in the annotations, or None if the classes
            are not numbered.
        colours: The 8-bit RGB colour of each class in the annotations, or None if they have none.
        ignored: The names, numbers and colours that were passed as ``ignore``, as strings.
        class_map: The pairs of a name, number or colour and its class, from ``class_map``.
        has_instances: Whether the labels separate objects. The first class is then the background.

    Examples:
        >>> from vgcn import Legend
        >>> legend = Legend(("sky", "road"), values=(0, 2))
        >>> legend.values[legend.classes.index("road")]
        2
    """

    classes: tuple[str | int, ...]
    values: tuple[int, ...] | None = None
    colours: tuple[tuple[int, int, int], ...] | None = None
    ignored: tuple[str, ...] = ()
    class_map: tuple[tuple[str, str], ...] = ()
    has_instances: bool = False


class LabelRaster(NamedTuple):
    labels: np.ndarray  # HxW int16: the class index of each pixel, or `UNLABELLED`.
    shape_ids: np.ndarray | None = None  # HxW int32: the shape's index in its file, or -1.
    # HxW int32, only for instance labels: an ID that is the same in every window, or -1.
    object_ids: np.ndarray | None = None

    def keep_pixels(self, is_kept: np.ndarray) -> LabelRaster:
        """Return the raster with the pixels outside the HxW mask ``is_kept`` unlabelled."""
        ids = None if self.object_ids is None else np.where(is_kept, self.object_ids, np.int32(-1))
        labels = np.where(is_kept, self.labels, np.int16(UNLABELLED))
        return LabelRaster(labels, self.shape_ids, ids)


class Annotation(ABC):
    """The labels of one image. In each method, ``source`` is that image at any resolution."""

    source_id: int | None = None  # Equal for the images that share one collection of shapes.
    has_only_points = False

    @abstractmethod
    def rasterize_window(self, source: ImageSource, rows: range, columns: range) -> LabelRaster:
        """Return the labels of the window ``rows`` x ``columns`` of ``source``."""

    def iter_polygons(self, source: ImageSource) -> Iterator[tuple[BaseGeometry, int]]:
        """Yield polygons in full-resolution pixels with their class index, lowest first."""
        import shapely
        from rasterio.features import shapes

        for box in Box.from_shape(source.shape).iter_strips(TRACED_STRIP_AREA):
            labels = self.rasterize_window(source, *box.ranges).labels
            transform = compute_window_transform(source, *box.ranges)
            for outline, index in shapes(labels, labels != UNLABELLED, transform=transform):
                yield shapely.geometry.shape(outline), int(index)

    def compute_bounding_boxes(self, source: ImageSource) -> np.ndarray:
        """Return Nx4 boxes (top, left, bottom, right) in ``source`` that cover all labels."""
        return np.array([[0, 0, *source.shape[:2]]])

    def with_single_pixel_points(self) -> Annotation:
        """Return the labels to score, in which a point is one pixel instead of a small disc."""
        return self


@dataclass(eq=False)
class DrawnObjects(Annotation):
    """Instance labels without their background, in which other objects may be."""

    annotation: Annotation

    def rasterize_window(self, source: ImageSource, rows: range, columns: range) -> LabelRaster:
        raster = self.annotation.rasterize_window(source, rows, columns)
        return raster.keep_pixels(raster.labels > 0)

    def compute_bounding_boxes(self, source: ImageSource) -> np.ndarray:
        return self.annotation.compute_bounding_boxes(source)


@dataclass(eq=False, repr=False)
class AnnotatedDataset(Dataset):
    """Images with one annotation each. They may have splits and groups, but ``y`` is None.

    ``summary`` accounts for the annotations as they were loaded, also in a subset of the images.
    """

    annotations: list[Annotation]
    legend: Legend
    summary: AnnotationSummary | None = None

    @property
    def has_instances(self) -> bool:
        """Whether each `LabelRaster` has ``object_ids``, and class 0 is the background."""
        return self.legend.has_instances

    def select(self, chosen: np.ndarray) -> Self:
        annotations = [self.annotations[i] for i in np.flatnonzero(chosen)]
        return replace(super().select(chosen), annotations=annotations)
