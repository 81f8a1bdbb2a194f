"""The annotated windows of images with objects, as an instance model sees them."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import numpy as np

from vgcn._progress import open_progress_bar
from vgcn.annotations.annotation import AnnotatedDataset, Legend
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.datasets.samples import TRAIN, VAL, Samples
from vgcn.graphs.arrays import NO_LABELS, GraphArrays, concatenate_graph_arrays
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.object_image import ObjectImage, build_object_graphs, make_patch_grid
from vgcn.graphs.pooling import compute_strip_fractions, pool_patches
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.source import ImageSource
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.plan import ObjectSettings, Plan
from vgcn.storage import mapped
from vgcn.tiling import Box
from vgcn.training.annotated_images import (
    NO_VALID_LABELS,
    list_annotated_windows,
    make_record,
    open_tiled_image,
)
from vgcn.training.data import TrainingData
from vgcn.training.instance_targets import UNDRAWN
from vgcn.training.object_windows import ObjectWindow
from vgcn.training.request import TrainingRequest
from vgcn.training.undrawn_objects import UndrawnObjectDetector

RASTER_DTYPES = np.uint16, np.int32, np.int32  # Of a window's pixels, objects and regions.


class InstanceImages(TrainingData):
    """Training data that keeps the pixels of its windows, since each step segments them again.

    Args:
        dataset: The result of `load_images`, with splits.
        object_settings: The initial ones, whose scale and contrast the windows have.
    """

    can_rebuild = True
    images = None

    def __init__(
        self,
        dataset: AnnotatedDataset,
        settings: GraphSettings,
        object_settings: ObjectSettings,
        request: TrainingRequest,
    ) -> None:
        self.dataset, self.settings, self.request = dataset, settings, request
        self.object_settings, self._extractors, self._last_build = object_settings, {}, {}

    @property
    def legend(self) -> Legend:
        return self.dataset.legend

    @property
    def graphs(self) -> GraphSet:  # type: ignore[override]
        """The node-labelled graph of each window."""
        return self._contents[1]

    @cached_property
    def undrawn_detector(self) -> UndrawnObjectDetector:
        return UndrawnObjectDetector.fit(self.graphs, self.request.seed)

    def with_dataset(self, dataset: Samples) -> InstanceImages:
        assert isinstance(dataset, AnnotatedDataset)
        return InstanceImages(dataset, self.settings, self.object_settings, self.request)

    def with_plan(self, plan: Plan) -> InstanceImages:
        """Return data whose windows have the regions, scale and contrast of ``plan``."""
        old, new, settings = (
            self.object_settings,
            plan.objects,
            plan.settings.changed(backbone=None),
        )
        assert new is not None
        if not new.channel_weights:
            raise ValueError(
                "The checkpoint is of an older instance model. Delete it to start again."
            )
        if (settings, new.scale, new.min_contrast) == (self.settings, old.scale, old.min_contrast):
            return self
        return InstanceImages(self.dataset, settings, new, self.request)

    def open_first_image(self, settings: GraphSettings) -> ImageSource:
        return self.dataset.images[0].geometry

    def list_windows(
        self, plan: Plan, graphs: GraphSet, indices: np.ndarray | None = None
    ) -> list[ObjectWindow]:
        """Return all windows or those at ``indices``, with their ``graphs``' backbone columns."""
        windows = self._partial_windows if plan.has_undrawn_objects else self._contents[0]
        windows = windows if indices is None else [windows[index] for index in indices]
        columns = graphs.arrays.x[:, graphs.layout.base_feature_count :]
        parts = np.split(columns, graphs.offsets[0, 1:-1])
        return [w._replace(backbone_columns=part) for w, part in zip(windows, parts, strict=True)]

    def _rebuild(
        self,
        graphs: GraphSet,
        indices: np.ndarray,
        settings: GraphSettings,
        extractor: FeatureExtractor | None,
    ) -> GraphSet:
        """Append the backbone's features to ``graphs``, which are of the windows at ``indices``."""
        if not extractor:
            return graphs

        def generate_rows() -> Iterator[np.ndarray]:
            parts = np.split(graphs.arrays.x, graphs.offsets[0, 1:-1])
            with open_progress_bar("Backbone", self.request.verbose) as progress:
                for done, (index, x) in enumerate(zip(indices, parts, strict=True), 1):
                    window = self._contents[0][index]
                    grid = make_patch_grid(window.pixels, extractor, self.request.threads)
                    box = Box.from_shape(window.regions.shape)
                    yield np.hstack([x, pool_patches(window.regions, len(x), grid, box)])
                    progress(done, len(indices))

        width = graphs.num_features + extractor.output_config.column_count
        template = np.empty((1, width), np.float32)
        x = mapped.concatenate_chunks(generate_rows(), template, len(graphs.arrays.x))
        arrays, settings = graphs.arrays._replace(x=x), extractor.apply_to_settings(settings)
        return replace(graphs, arrays=arrays, settings=settings)

    @cached_property
    def _partial_windows(self) -> list[ObjectWindow]:
        """The windows, in whose objects the undrawn ones are marked in place."""
        windows, detector = self._contents[0], self.undrawn_detector
        for index, window in enumerate(windows if detector.classifiers else []):
            window.objects[detector.detect_nodes(self.graphs, index)[window.regions]] = UNDRAWN
        return windows

    @cached_property
    def _contents(self) -> tuple[list[ObjectWindow], GraphSet]:
        dataset, request, windows, shapes = self.dataset, self.request, [], []
        indices = np.flatnonzero(dataset.in_split(TRAIN) | dataset.in_split(VAL)).tolist()

        def generate_graphs(stores: list[mapped.GrowingArray]) -> Iterator[GraphArrays]:
            byte_count = 0
            with open_progress_bar("Graphs", request.verbose) as progress:
                for done, index in enumerate(indices, 1):
                    for window, arrays in self._iter_windows(index):
                        rasters = window.pixels, window.objects, window.regions
                        byte_count += sum(raster.nbytes for raster in rasters)
                        on_disk = byte_count > mapped.MAX_IN_MEMORY_BYTES
                        for store, raster in zip(stores, rasters, strict=True):
                            store.append(raster.ravel(), len(indices) / done, on_disk=on_disk)
                        shapes.append(window.pixels.shape)
                        windows.append(
                            window._replace(pixels=NO_LABELS, objects=NO_LABELS, regions=NO_LABELS)
                        )
                        yield arrays
                    progress(done, len(indices))

        with ExitStack() as files:
            stores = [mapped.GrowingArray(np.empty(0, t), files) for t in RASTER_DTYPES]
            arrays = concatenate_graph_arrays(generate_graphs(stores), len(indices))
            pixels, objects, regions = (store.finish() for store in stores)
        splits = np.asarray(dataset.splits)[[window.image_index for window in windows]]
        if not arrays or TRAIN not in splits:
            raise ValueError(NO_VALID_LABELS)
        stop = 0
        for index, (height, width, channel_count) in enumerate(shapes):
            start, stop = stop, stop + height * width
            windows[index] = windows[index]._replace(
                pixels=pixels.reshape(-1, channel_count)[start:stop].reshape(height, width, -1),
                objects=objects[start:stop].reshape(height, width),
                regions=regions[start:stop].reshape(height, width),
            )
        graphs = GraphSet(
            arrays, self.settings, node_classes=list(self.legend.classes), splits=splits
        )
        return windows, graphs

    def _iter_windows(self, index: int) -> Iterator[tuple[ObjectWindow, GraphArrays]]:
        loaded, settings, threads = self.dataset.images[index], self.settings, self.request.threads
        side = settings.compute_region_side(loaded.geometry.area) / self.object_settings.scale
        with add_image_name_to_errors(loaded.original):
            original = open_tiled_image(loaded, settings, None, threads)
            image = ObjectImage(original, self.object_settings)
            for _, original_box in list_annotated_windows(self.dataset, index, side):
                box = image.scale_box(original_box)
                raster = self.dataset.annotations[index].rasterize_window(image.source, *box.ranges)
                pixels, valid = image.read_window(box)
                raster = raster if valid is None else raster.keep_pixels(valid)
                if raster.labels.max() < 0:
                    continue
                # The crops of the training steps have no mask either.
                graphs, (regions,) = build_object_graphs(pixels[None], None, settings, threads)
                fractions = compute_strip_fractions(
                    [(regions, raster.labels)], len(graphs.arrays.x), len(self.legend.classes)
                )
                records = make_record(loaded, original.scaling)
                arrays = graphs.arrays._replace(class_fractions=fractions, records=records)
                yield ObjectWindow.from_raster(index, pixels, raster, regions), arrays
