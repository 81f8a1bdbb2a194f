"""The graph settings of a project, resolved from its pixels alone, and the tiles that follow."""

import logging
import math
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from threading import Lock

import numpy as np

from vgcn.backbones.extractor import FeatureExtractor
from vgcn.backbones.fetch import UnavailableError
from vgcn.datasets.samples import TRAIN, Dataset
from vgcn.graphs.arrays import concatenate_graph_arrays
from vgcn.graphs.backbone_features import resolve_backbone
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.set_builder import ProgressCallback
from vgcn.graphs.windows import TiledImage
from vgcn.interactive.options import EditorOptions
from vgcn.interactive.tiles import Tile, TileKey, build_tile, make_tile_grid
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.images import ImageLike
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.scaling import choose_scaling
from vgcn.io.source import ArraySource, ImageSource
from vgcn.nn.affinity import estimate_contrast
from vgcn.nn.defaults import SMALL_IMAGE_AREA
from vgcn.nn.device_backbone import place_extractor
from vgcn.planning.region_size import MIN_REFINED_SIDE, select_interactive_region_size
from vgcn.planning.segmentation import (
    MAX_BACKBONE_SCALE,
    MAX_UPSCALED_AREA,
    select_initial_settings,
)
from vgcn.prediction.model_file import load_trained_model
from vgcn.prediction.trained_model import TrainedModel
from vgcn.segmenter import VGCNSegmenter
from vgcn.settings.backbones import AUTO, DEFAULT_BACKBONE, NONE
from vgcn.settings.graphs import GraphSettings
from vgcn.tiling import Box, TileGrid
from vgcn.training.annotated_images import make_record
from vgcn.training.fitting import describe_inputs
from vgcn.training.loaded_images import LoadedImage, load_image, load_images
from vgcn.training.projection import fit_pca_projection

SAMPLE_IMAGE_COUNT = 4
SAMPLE_WINDOW_COUNT = 16  # Of all sampled images together.
SAMPLE_WINDOW_SIDE = 28  # In regions.
BACKBONE_SAMPLE_COUNT = 4  # The windows that the backbone's projection is fitted to.
BACKBONE_WIDTH = 64
MAX_OPEN_IMAGES = 3


class TileSource:
    """Builds the tiles of ``images``, with or without backbone features, from any thread.

    Args:
        model_path: The model to correct. Its settings and backbone are then used for every tile.

    Attributes:
        estimator: An unfitted estimator with the user's options.
        settings: The resolved settings, without an optional backbone.
        contrast: The colour distance at which an edge has weight 1/e.
        extractor: The backbone with its projection, once it has been opened.
        backbone_name: The backbone that may join, or None.
    """

    def __init__(
        self, images: list[ImageLike], options: EditorOptions, model_path: Path | None
    ) -> None:
        self.prior = prior = _load_prior(model_path) if model_path else None
        self._images, self._options = images, options
        self.estimator = VGCNSegmenter(**options.graph_options, backbone=options.backbone)
        self._request = request = replace(self.estimator._make_request(seed=0), threads=1)
        self.extractor = None
        if prior and prior.extractor:
            self.extractor = self._place_extractor(prior.extractor)
        self._locks = (
            Lock(),
            Lock(),
        )  # Images are not thread-safe, so each kind of tile has its own.
        self._open_images = [lru_cache(MAX_OPEN_IMAGES)(self._open_image) for _ in self._locks]
        self._load_image = lru_cache(MAX_OPEN_IMAGES)(self._load_image_uncached)
        self.get_grid = cache(self._make_grid)
        indices = np.unique(np.linspace(0, len(images) - 1, SAMPLE_IMAGE_COUNT).astype(int))
        dataset = Dataset([images[i] for i in indices], splits=np.full(len(indices), TRAIN))
        if prior:
            settings = prior.plan.settings
            loaded = [load_image(item, settings, request.read_options) for item in dataset.images]
            if (settings.region_size or math.inf) < MIN_REFINED_SIDE:  # A model of single pixels.
                settings = settings.changed(region_size=MIN_REFINED_SIDE)
        else:
            loaded = (dataset := load_images(dataset, request)).images
            if not request.graph_options.keys() & {"region_size", "n_segments"}:
                side = select_interactive_region_size([image.geometry.area for image in loaded])
                request = replace(
                    request, graph_options=options.graph_options | {"region_size": side}
                )
            settings = select_initial_settings(dataset, request)
        self._sample_windows = _select_sample_windows(loaded, settings.changed(backbone=None))
        graphs = _build_sample_graphs(self._sample_windows, settings.changed(backbone=None), None)
        self.contrast, self.layout = estimate_contrast(graphs), graphs.layout
        self.settings = settings if prior else describe_inputs(settings, graphs, request)
        is_small = max(image.geometry.area for image in loaded) < SMALL_IMAGE_AREA
        names = {AUTO: None if is_small else DEFAULT_BACKBONE, NONE: None}
        self.backbone_name = None if prior else names.get(options.backbone, options.backbone)
        self._backbone_settings = self.settings

    def _place_extractor(self, extractor: FeatureExtractor) -> FeatureExtractor:
        return place_extractor(replace(extractor, uses_cache=True), self._request.hardware)

    def get_settings(self, uses_backbone: bool) -> GraphSettings:
        return self._backbone_settings if uses_backbone else self.settings

    def _make_grid(self, image_index: int) -> TileGrid:
        with add_image_name_to_errors(image := self._images[image_index]):
            source = open_preprocessed_image(image, self.settings, channel_axis=-1)
        return make_tile_grid(source.shape, max(self.settings.compute_region_side(source.area), 1))

    def _load_image_uncached(self, image_index: int) -> LoadedImage:
        return load_image(self._images[image_index], self.settings, self._request.read_options)

    def get_loaded_image(self, image_index: int) -> LoadedImage:
        with self._locks[0]:
            return self._load_image(image_index)

    def _open_image(self, image_index: int, adds_backbone: bool) -> TiledImage:
        image, settings = self._load_image(image_index), self.get_settings(adds_backbone)
        extractor = self.extractor if adds_backbone or self.prior else None
        scaling = choose_scaling(image.stats, settings, None)
        # The backbone leaves one core to the strokes.
        threads = max(self._options.threads - adds_backbone, 1)
        return TiledImage(image.open(), settings, scaling, extractor, threads)

    def open_image(self, image_index: int) -> TiledImage:
        """Return an image with its own reader."""
        return self._open_image(image_index, False)

    def build_tile(self, key: TileKey, adds_backbone: bool, progress: ProgressCallback) -> Tile:
        with self._locks[adds_backbone], add_image_name_to_errors(self._images[key.image_index]):
            image = self._open_images[adds_backbone](key.image_index, adds_backbone)
            try:
                return build_tile(image, key.box, self.contrast, self.prior, progress)
            finally:
                image.release_patches()  # The next tile finds them in the disk cache.

    def open_backbone(self) -> bool:
        """Fetch the backbone and fit its projection. Return False if an optional one is missing."""
        if self.extractor or not self.backbone_name:
            return bool(self.extractor)
        image = self._sample_windows[0][0]
        name, self.backbone_name = self.backbone_name, None  # A failure is not retried.
        try:
            settings = resolve_backbone(self.settings.changed(backbone=name), image.geometry)
        except UnavailableError as error:
            if self._options.backbone != AUTO:
                raise
            logging.getLogger("vgcn").info("Continuing without a backbone. %s", error)
            return False
        self.backbone_name, extractor = name, FeatureExtractor.from_settings(settings)
        config, area = extractor.config, image.geometry.area
        if config.scale and area <= MAX_UPSCALED_AREA:  # A patch per region finds thin objects.
            scale = extractor.backbone.stride / settings.compute_region_side(area)
            config = replace(config, scale=round(min(scale, MAX_BACKBONE_SCALE), 3))
        settings = replace(settings, pretrained=config)
        extractor = self._place_extractor(replace(extractor, config=config))
        graphs = _build_sample_graphs(
            self._sample_windows[:BACKBONE_SAMPLE_COUNT], settings, extractor
        )
        projection = fit_pca_projection(graphs, min(BACKBONE_WIDTH, config.feature_width))
        self._backbone_settings, self.extractor = (
            settings,
            replace(extractor, projection=projection),
        )
        return True


def _load_prior(path: Path) -> TrainedModel:
    """Load a model for one pass at one region size, as a `CorrectedNetwork` applies it."""
    trained = load_trained_model(path)[0]
    recipe = replace(trained.plan.recipe, average_flips=False, finer=0.0, smooth=True)
    return replace(trained, plan=replace(trained.plan, recipe=recipe))


type SampleWindow = tuple[LoadedImage, ArraySource]


def _select_sample_windows(
    images: list[LoadedImage], settings: GraphSettings
) -> list[SampleWindow]:
    """Return windows on a grid, from each image in turn, without blank ones such as glass."""
    ranked = []
    for image in images:
        source = image.open()
        side = math.ceil(SAMPLE_WINDOW_SIDE * settings.compute_region_side(source.area))
        shape = np.minimum(source.shape[:2], side)
        count = math.isqrt(SAMPLE_WINDOW_COUNT // len(images))
        starts = (
            np.unique(
                np.linspace(0, length - size, 2 * min(count, length // size) + 1, dtype=int)[1::2]
            )
            for length, size in zip(source.shape[:2], shape.tolist(), strict=True)
        )
        boxes = TileGrid.from_starts(
            (axis.tolist() for axis in starts), shape.tolist()
        ).iter_tiles()
        crops = [_read_crop(source, box) for box in boxes]
        deviations = np.array([_compute_deviation(crop) for crop in crops])
        order = np.argsort(-deviations, kind="stable")
        order = order[deviations[order] >= deviations.max() / 4]
        ranked += [(rank, image, crops[index]) for rank, index in enumerate(order)]
    return [(image, crop) for _, image, crop in sorted(ranked, key=lambda item: item[0])]


def _read_crop(source: ImageSource, box: Box) -> ArraySource:
    pixels, valid = source.read_ranges(*box.ranges)
    return ArraySource(source.info, np.array(pixels), valid if valid is None else np.array(valid))


def _compute_deviation(crop: ArraySource) -> float:
    pixels, valid = crop.read()
    values = pixels.reshape(-1, pixels.shape[2]) if valid is None else pixels[valid]
    return float(values[::7].std(axis=0).sum()) if len(values) else 0.0


def _build_sample_graphs(
    windows: list[SampleWindow], settings: GraphSettings, extractor: FeatureExtractor | None
) -> GraphSet:
    parts = []
    for image, crop in windows:
        side = max(settings.compute_region_side(image.geometry.area), 1)
        scaling = choose_scaling(image.stats, settings, None)
        tiled = TiledImage(
            crop, settings.changed(mask=None, region_size=side), scaling, extractor, 1
        )
        graphs = tiled.build_window(tiled.bounds).graphs
        parts.append(graphs.arrays._replace(records=make_record(image, scaling)))
    arrays = concatenate_graph_arrays(parts, len(parts))
    assert arrays
    return GraphSet(arrays, graphs.settings, splits=np.full(len(parts), TRAIN, np.int8))
