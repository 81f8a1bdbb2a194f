"""What a trained segmenter can do: give every part of an image a class."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from vgcn._progress import open_progress_bar
from vgcn._threads import count_threads
from vgcn.annotations.annotation import AnnotatedDataset, Legend
from vgcn.graphs.graph import Graph
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.pooling import LabelMap, look_up_labels
from vgcn.graphs.set_builder import ProgressCallback
from vgcn.graphs.windows import TiledImage
from vgcn.instances.components import (
    ClassNames,
    Instances,
    find_background_indices,
    find_components,
)
from vgcn.instances.instance_map import InstanceMap, resolve_min_area
from vgcn.io.errors import PixelError, add_image_name_to_errors
from vgcn.io.images import ImageLike
from vgcn.io.masks import compute_nearest_indices
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.scaling import choose_scaling
from vgcn.io.stats import PixelStats
from vgcn.nn.kernels import memory
from vgcn.nn.node_inference import infer_nodes
from vgcn.prediction.classmap import ClassMap
from vgcn.prediction.object_map import extract_instances, predict_objects
from vgcn.prediction.ood_detection import RegionOODDetector
from vgcn.prediction.pixel_map import predict_pixels
from vgcn.prediction.predictor import Predictor
from vgcn.prediction.region_map import WindowPrediction, predict_window
from vgcn.prediction.segmentation_metrics import SegmentationMetrics
from vgcn.settings.inputs import TISSUE, get_user_mask
from vgcn.settings.models import SPECTRAL_MODEL
from vgcn.tiling import Box

MIN_THREADED_AREA = 2**19  # In pixels. A smaller image is done while PyTorch's threads still spin.

type Window = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels.


class RegionPredictor(Predictor):
    def map(self, image: ImageLike, **reading: Any) -> ClassMap:
        """Return the regions of an image of any size, and their classes.

        Raises:
            ValueError: The image cannot be read, or does not match the training images.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.repeat([[0, 1]], 32, axis=0).repeat(16, axis=1)
            >>> image = (200 * mask).astype("uint8")
            >>> model = vgcn.VGCNSegmenter(model="vgcn-hops").fit(image, mask)
            >>> model.map(image).shares()
            {0: 0.5, 1: 0.5}
        """
        return self._predict_map(image, self.channel_axis, reading)

    def predict_instances(
        self,
        image: ImageLike,
        *,
        min_area: float | str = 0,
        background: ClassNames | None = None,
        **reading: Any,
    ) -> InstanceMap:
        """Return the objects of an image of any size, to count, measure or export them.

        A semantic model's objects are the 4-connected components of each class.

        Args:
            image: One image.
            min_area: The smallest area of an object: a number of full-resolution pixels, or text
                with a unit, such as ``"20um2"`` or ``"5m2"``.
            background: The class or classes that give no objects, or ``"none"``. By default, it
                is the class that was background in training, or else the unnamed class 0.

        Raises:
            ValueError: The image cannot be read or does not match the training images,
                ``background`` is not a class, or ``min_area`` needs an unknown pixel size.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.repeat([[1, 0, 1]], 32, axis=0).repeat(16, axis=1)
            >>> image = (200 * mask).astype("uint8")
            >>> model = vgcn.VGCNSegmenter(model="vgcn-hops").fit(image, mask)
            >>> objects = model.predict_instances(image, min_area=10)
            >>> objects.counts, objects.table["area_px"].tolist()
            ({1: 2}, [512.0, 512.0])
        """
        return self._predict_instances(image, self.channel_axis, reading, min_area, background)

    def predict(
        self, X: ImageLike | Graph | GraphSet, *, window: Window | None = None, **reading: Any
    ) -> np.ndarray:
        """Return the class of each pixel of one image, or of each node of some graphs.

        Args:
            X: One image of any size, or graphs that were built with ``settings_``.
            window: (left, top, right, bottom) in pixels of full resolution. Only the surroundings
                of the window are read, and its pixels get the classes that the whole map has.

        Returns:
            HxW classes, as a masked array if some pixels are invalid. For graphs, one per node.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.repeat([[0, 1]], 32, axis=0).repeat(16, axis=1)
            >>> image = (200 * mask).astype("uint8")
            >>> model = vgcn.VGCNSegmenter(model="vgcn-hops").fit(image, mask)
            >>> model.predict(image, window=(14, 0, 18, 1)).tolist()
            [[0, 0, 1, 1]]
        """
        regions, probabilities = self._predict_regions(X, window, reading)
        classes = look_up_labels(self.classes_[np.append(probabilities.argmax(axis=1), 0)], regions)
        return np.ma.masked_where(regions < 0, classes) if regions.min() < 0 else classes

    def predict_proba(
        self, X: ImageLike | Graph | GraphSet, *, window: Window | None = None, **reading: Any
    ) -> np.ndarray:
        """Return float32 probabilities in the order of ``classes_``, for the inputs of `predict`.

        Returns:
            HxWxK for an image, with zeros at invalid pixels. For graphs, a row per node.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.repeat([[0, 1]], 32, axis=0).repeat(16, axis=1)
            >>> image = (200 * mask).astype("uint8")
            >>> model = vgcn.VGCNSegmenter(model="vgcn-hops").fit(image, mask)
            >>> model.predict_proba(image).shape
            (32, 32, 2)
        """
        regions, probabilities = self._predict_regions(X, window, reading)
        return np.pad(probabilities, [(0, 1), (0, 0)]).take(regions, axis=0)

    @property
    def legend_(self) -> Legend:
        assert self.trained_.legend is not None
        return self.trained_.legend

    def _compute_metrics(
        self,
        data: AnnotatedDataset | GraphSet,
        reading: dict[str, Any],
        image_mask: np.ndarray | None = None,
    ) -> SegmentationMetrics:
        if isinstance(data, GraphSet):
            metrics = SegmentationMetrics.from_classes(self.classes_.tolist())
            indices = np.arange(len(data)) if image_mask is None else np.flatnonzero(image_mask)
            graphs = data if image_mask is None else data.select(image_mask)
            metrics.add_graphs(self.predict_proba(graphs, **reading), graphs, indices)
            return metrics
        return SegmentationMetrics.from_maps(
            lambda image: self._predict_map(image, -1, reading),
            data,
            self._separate_objects,
            image_mask,
        )

    def _predict_map(
        self, image: ImageLike, channel_axis: int | None, reading: dict[str, Any]
    ) -> ClassMap:
        """Implement `map` for an image whose ``channel_axis`` may not be the estimator's."""
        with self._open_for_prediction(image, channel_axis, reading) as (tiled, progress):
            return self._make_map(tiled, progress)

    @contextmanager
    def _open_for_prediction(
        self, image: ImageLike, channel_axis: int | None, reading: dict[str, Any]
    ) -> Iterator[tuple[TiledImage, ProgressCallback]]:
        with (
            add_image_name_to_errors(image),
            memory.trim_pool_on_exit(),
            open_progress_bar("Regions", self.verbose) as progress,
        ):
            yield self._open_image(image, channel_axis, reading), progress

    def _make_map(self, tiled: TiledImage, progress: ProgressCallback) -> ClassMap:
        detector = self.trained_.ood_detector
        assert isinstance(detector, RegionOODDetector | None)
        window = self._predict_box(tiled, tiled.bounds, progress, detector)
        preview = np.vstack(window.preview_strips or tiled.read_preview_strips())
        info = tiled.source.info
        return ClassMap(
            classes=self.classes_,
            probabilities=window.probabilities,
            labels=window.labels,
            image=preview,
            steps=tuple(np.divide(info.full_shape, tiled.bounds.shape).tolist()),
            shape=info.full_shape,
            place=info.place,
            unfamiliar=window.is_outlier,
            pixel_size=info.pixel_size,
            legend=self.legend_,
            merged=True,
            pixel_aspect=info.pixel_aspect,
        )

    def _predict_instances(
        self,
        image: ImageLike,
        channel_axis: int | None,
        reading: dict[str, Any],
        min_area: float | str = 0,
        background: ClassNames | None = None,
        on_map: Callable[[ClassMap], None] | None = None,
    ) -> InstanceMap:
        """Implement `predict_instances`. ``on_map`` gets the result of `map` from the same run."""
        with self._open_for_prediction(image, channel_axis, reading) as (tiled, progress):
            resolve_min_area(min_area, tiled.source.info)  # Fail before the slow steps.
            background_indices = find_background_indices(self.legend_, background)
            regions: ClassMap | WindowPrediction
            if on_map:
                on_map(regions := self._make_map(tiled, progress))
            else:
                regions = self._predict_box(tiled, tiled.bounds, progress)
            instances = self._separate_objects(
                regions.labels, regions.probabilities, background_indices
            )
        return InstanceMap(
            *instances, self.classes_, tiled.masked_source, self.legend_, background_indices
        ).filter(min_area=min_area)

    def _separate_objects(
        self, regions: LabelMap, probabilities: np.ndarray, background_indices: Sequence[int] = (0,)
    ) -> Instances:
        separate = extract_instances if self.plan_.objects else find_components
        return separate(regions, probabilities, background_indices)

    def _predict_regions(
        self, X: ImageLike | Graph | GraphSet, window: Window | None, reading: dict[str, Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the region of each pixel or node, or -1, and each region's probabilities."""
        if isinstance(X, Graph | GraphSet):
            if self.plan_.objects:
                raise ValueError("An instance model reads pixels, so it takes images, not graphs.")
            options = reading | ({"window": window} if window else {})
            graphs = self._convert_graphs(GraphSet.of(X) if isinstance(X, Graph) else X, options)
            function, hardware = self.trained_.compute_logits, self._prepare_hardware()
            with memory.trim_pool_on_exit():
                logits = [
                    infer_nodes(function, graphs, index, len(self.classes_), hardware)
                    for index in range(len(graphs))
                ]
            return np.arange(len(graphs.arrays.x)), torch.cat(logits).softmax(1).numpy()
        with add_image_name_to_errors(X), memory.trim_pool_on_exit():
            image = self._open_image(X, self.channel_axis, reading)
            full_shape = image.source.info.full_shape
            rows, columns = compute_nearest_indices(
                *Box.from_window(window, full_shape).ranges, image.bounds.shape, full_shape
            )
            box = Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
            result = self._predict_box(image, box)
        regions = np.asarray(result.labels)
        if image.bounds.shape != full_shape:
            regions = regions.take(rows - box.top, axis=0).take(columns - box.left, axis=1)
        return regions, result.probabilities

    def _predict_box(
        self,
        image: TiledImage,
        box: Box,
        progress: ProgressCallback | None = None,
        detector: RegionOODDetector | None = None,
    ) -> WindowPrediction:
        predict = predict_pixels if self.plan_.model == SPECTRAL_MODEL else predict_window
        predict = predict_objects if self.plan_.objects else predict
        result = predict(self.trained_, image, box, self._prepare_hardware(), progress, detector)
        if box == image.bounds and not len(result.probabilities):
            raise PixelError("has no valid pixels: all are no-data or masked.")
        return result

    def _open_image(
        self, image: ImageLike, channel_axis: int | None, reading: dict[str, Any]
    ) -> TiledImage:
        options, threads = self._make_read_options(reading), count_threads(self.n_jobs)
        settings, extractor = self.plan_.settings, self._prepare_extractor()
        if settings.has_custom_features:
            raise ValueError("The model was trained on custom features, so it takes only graphs.")
        if (mask := reading.get("mask", self.mask)) is not None and get_user_mask(mask) is None:
            settings = settings.changed(mask=TISSUE)
        source = open_preprocessed_image(image, settings, options, threads, channel_axis)
        source = source if source.is_large else source.load_into_memory()
        scaling = choose_scaling(PixelStats.from_source(source), settings, options.value_range)
        threads = threads if extractor or source.area >= MIN_THREADED_AREA else 1
        return TiledImage(
            source, settings, scaling, extractor, threads, uses_cells=self.plan_.uses_cells
        )
