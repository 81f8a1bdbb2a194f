"""How well maps agree with annotations, counted in pixels over a whole set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Self

import numpy as np

from vgcn.annotations.annotation import UNLABELLED, AnnotatedDataset, Annotation, Legend
from vgcn.graphs.crops import compute_label_areas
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.pooling import LabelMap, count_class_pixels
from vgcn.instances.components import Instances
from vgcn.io.errors import get_image_name
from vgcn.io.images import ImageLike, open_source
from vgcn.io.source import ImageInfo, ImageSource
from vgcn.prediction.classmap import ClassMap
from vgcn.prediction.instance_metrics import InstanceMetrics
from vgcn.tiling import Box

PIXEL_CHUNK_SIZE = 2**22
# The pixels of one shape with one label and one prediction. ``x`` and ``y`` locate one of them.
COUNT_DTYPE = np.dtype(
    [(name, "i8") for name in ("image", "shape", "label", "prediction", "x", "y")]
    + [("pixels", "f8")]
)


def count_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct values, their counts and their first flat indices. Runs are fast."""
    flat = values.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    keys, first, inverse = np.unique(flat[starts], return_index=True, return_inverse=True)
    return keys, np.bincount(inverse, np.diff(starts, append=len(flat))), starts[first]


@dataclass
class SegmentationMetrics:
    """Counts of pixels by image, shape, label and prediction.

    The prediction ``len(classes)`` stands for the labelled pixels that a mask left unmapped.

    Attributes:
        oracle_confusion: The confusion matrix if each region had its commonest label. None unless
            the regions were of full resolution, and were not objects.
        ood_fractions: The out-of-distribution fraction of each whole map, if the model can tell.
        instances: The object scores, if the annotations have instances.
    """

    classes: list[str]
    oracle_confusion: np.ndarray | None
    ood_fractions: list[float] = field(default_factory=list)
    instances: InstanceMetrics | None = None
    _parts: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, COUNT_DTYPE)])

    @classmethod
    def from_classes(cls, classes: tuple[object, ...] | list[object]) -> Self:
        return cls(list(map(str, classes)), np.zeros((len(classes), len(classes) + 1)))

    @classmethod
    def from_legend(cls, legend: Legend) -> Self:
        if not legend.has_instances:
            return cls.from_classes(legend.classes)
        names = list(map(str, legend.classes))
        return cls(names, None, instances=InstanceMetrics(names))

    @classmethod
    def from_maps(
        cls,
        make_map: Callable[[ImageLike], ClassMap],
        data: AnnotatedDataset,
        separate_objects: Callable[[LabelMap, np.ndarray], Instances] | None = None,
        image_mask: np.ndarray | None = None,
    ) -> Self:
        """Score the images in ``image_mask``, or all of them.

        ``separate_objects`` takes a map's regions and probabilities. Instance labels need it.
        """
        metrics = cls.from_legend(data.legend)
        for index in (
            range(len(data)) if image_mask is None else np.flatnonzero(image_mask).tolist()
        ):
            image, annotation = data.images[index], data.annotations[index]
            class_map = make_map(image)
            if (ood_fraction := class_map.unfamiliar_share()) is not None:
                metrics.ood_fractions.append(ood_fraction)
            name, shape = get_image_name(image), class_map.shape
            info = ImageInfo(name, shape, class_map.pixel_size, class_map.place)
            predictions, read_regions = None, class_map.class_indices
            if tuple(class_map.labels.shape) == shape:
                predictions = class_map.probabilities.argmax(axis=1)
                read_regions = class_map.labels.__getitem__  # type: ignore[assignment]
            box = Box.from_shape(shape)
            metrics.add_window(index, image, info, annotation, box, read_regions, predictions)
            if metrics.instances and separate_objects:
                source = ImageSource(info, (*class_map.labels.shape, 1), np.dtype(np.uint8))
                instances = separate_objects(class_map.labels, class_map.probabilities)
                bounds = Box.from_shape(source.shape)
                metrics.instances.add_instances(index, annotation, source, bounds, instances)
        return metrics

    def add_graphs(self, probabilities: np.ndarray, graphs: GraphSet, indices: np.ndarray) -> None:
        """Add a row of ``probabilities`` for each node of ``graphs``, the images at ``indices``."""
        names = list(map(str, graphs.node_classes or ()))
        if not names or not set(names) <= set(self.classes):
            raise ValueError(
                f"The graphs need node labels among the classes {self.classes}, not {names}. "
                "Build them with annotations."
            )
        node_counts, _, heights, widths = graphs.arrays.sizes.T
        mean_areas = (heights * widths / node_counts).repeat(node_counts)
        counts = np.zeros_like(probabilities, np.float64)
        columns = list(map(self.classes.index, names))
        counts[:, columns] = compute_label_areas(graphs) * mean_areas[:, None]
        self._add_oracle_counts(counts)
        node_rows = np.split(np.arange(len(counts)), graphs.offsets[0, 1:-1])
        for index, rows in zip(indices, node_rows, strict=True):
            confusion = np.zeros((len(self.classes),) * 2)
            np.add.at(confusion.T, probabilities[rows].argmax(axis=1), counts[rows])
            cells = confusion.nonzero()
            self._add_rows(index, -1, *cells, -1, -1, confusion[cells])

    def add_window(
        self,
        index: int,
        image: ImageLike,
        info: ImageInfo,
        annotation: Annotation,
        box: Box,
        read_regions: Callable[[slice], np.ndarray],
        predictions: np.ndarray | None,
    ) -> None:
        """Add the full-resolution ``box`` of the image at ``index``. A point is one pixel.

        Args:
            read_regions: Returns the regions of some rows of ``box``, with -1 for unmapped pixels.
            predictions: The class of each region, or None if ``read_regions`` returns classes.
        """
        # Rasterizing needs only the image's geometry, so the file is not decoded again.
        geometry = ImageSource(info, (*info.full_shape, 1), np.dtype(np.uint8))
        annotation, class_count = annotation.with_single_pixel_points(), len(self.classes)
        boxes = annotation.compute_bounding_boxes(geometry)
        open_image = cache(partial(open_source, image, -1))
        if predictions is None:
            self.oracle_confusion, predictions = None, np.arange(class_count)
        counts, (height, width) = np.zeros((len(predictions), class_count)), box.shape
        region_classes = np.append(predictions, class_count).astype(np.int32)
        for start in range(0, height, step := max(1, PIXEL_CHUNK_SIZE // width)):
            strip = slice(start, start + step)
            rows, columns = box.ranges[0][strip], box.ranges[1]
            if not ((boxes[:, 0] < rows.stop) & (boxes[:, 2] > rows.start)).any():
                continue
            truth, shape_ids, _ = annotation.rasterize_window(geometry, rows, columns)
            regions, is_scored = read_regions(strip), truth != UNLABELLED
            counts += count_class_pixels(regions, truth, *counts.shape)
            if (is_scored & (regions < 0)).any():  # No model can map no-data.
                valid = open_image().read_ranges(rows, columns).valid
                is_scored &= True if valid is None else valid | (regions >= 0)
            codes = truth * np.int32(class_count + 1) + region_classes.take(regions)
            if shape_ids is not None:
                codes = codes + (shape_ids + 1) * np.int64(class_count * (class_count + 1))
            keys, pixels, firsts = count_values(np.where(is_scored, codes, -1))
            keys, pixels, firsts = (array[keys >= 0] for array in (keys, pixels, firsts))
            rest, predicted = np.divmod(keys, class_count + 1)
            (shapes, labels), (y, x) = np.divmod(rest, class_count), np.divmod(firsts, width)
            x, y = x + box.left, y + rows.start
            self._add_rows(index, shapes - 1, labels, predicted, x, y, pixels)
        self._add_oracle_counts(counts)

    def _add_rows(self, *columns: np.ndarray | int) -> None:
        self._parts.append(np.rec.fromarrays(np.broadcast_arrays(*columns), COUNT_DTYPE))

    def _add_oracle_counts(self, counts: np.ndarray) -> None:
        """Add each region's labelled pixels by class."""
        if self.oracle_confusion is not None:
            np.add.at(self.oracle_confusion.T, counts.argmax(axis=1), counts)

    @property
    def counts(self) -> np.ndarray:
        """All counts, as an array of `COUNT_DTYPE`."""
        self._parts = [np.concatenate(self._parts)]
        return self._parts[0]

    @property
    def confusion(self) -> np.ndarray:
        """The pixels with a row per label, and a column per prediction."""
        counts, confusion = self.counts, np.zeros((len(self.classes), len(self.classes) + 1))
        np.add.at(confusion, (counts["label"], counts["prediction"]), counts["pixels"])
        return confusion

    def compute_error_rates(self) -> dict[int, float]:
        """Return the fraction of each scored image's labelled pixels that are wrong."""
        counts = self.counts
        images, inverse = np.unique(counts["image"], return_inverse=True)
        errors = np.bincount(inverse, counts["pixels"] * (counts["label"] != counts["prediction"]))
        rates = errors / np.bincount(inverse, counts["pixels"])
        return dict(zip(images.tolist(), rates.tolist(), strict=True))

    def compute_scores(self) -> dict[str, Any]:
        """Return the scores. A class without labelled pixels is left out of the mean IoU."""
        confusion, oracle = self.confusion, self.oracle_confusion
        if not confusion[:, :-1].any():
            raise ValueError("No labelled pixel was mapped. Check the annotations and the mask.")
        labelled, pixels = confusion.sum(axis=1), confusion.round().astype(np.int64)
        scores = compute_class_scores(confusion.diagonal(), labelled, confusion.sum(axis=0)[:-1])
        possible_miou = None
        if oracle is not None:
            iou = compute_class_scores(oracle.diagonal(), labelled, oracle.sum(axis=0)[:-1])["iou"]
            possible_miou = float(np.nanmean(iou))
        return {
            "miou": float(np.nanmean(scores["iou"])),
            "accuracy": float(confusion.trace() / confusion.sum()),
            **{name: self.format_class_values(values) for name, values in scores.items()},
            "possible_miou": possible_miou,
            "unfamiliar_share": float(np.mean(self.ood_fractions)) if self.ood_fractions else None,
            "images": len(np.unique(self.counts["image"])),
            "pixels": self.format_class_values(labelled.round().astype(np.int64)),
            "confusion": pixels[:, :-1].tolist(),
            "unmapped_pixels": self.format_class_values(pixels[:, -1]),
        }

    def format_class_values(self, values: np.ndarray) -> dict[str, Any]:
        """Return the value or row of each class by its name, with None in place of NaN."""
        rows = zip(self.classes, values, strict=True)
        return {name: None if np.isnan(row).any() else row.tolist() for name, row in rows}


def compute_class_scores(
    correct: np.ndarray, labelled: np.ndarray, predicted: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each class's scores from its pixel counts. They are NaN for an unlabelled class."""
    correct = np.where(labelled > 0, correct, np.nan)
    with np.errstate(invalid="ignore"):
        return {
            "iou": correct / (labelled + predicted - correct),
            "precision": correct / predicted,
            "recall": correct / labelled,
        }
