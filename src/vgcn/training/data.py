"""The training data, from which the graphs of any plan are built."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from vgcn._progress import open_progress_bar
from vgcn.annotations.annotation import Legend
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.datasets.samples import TRAIN, Dataset, Samples
from vgcn.graphs.arrays import GraphArrays, concatenate_graph_arrays
from vgcn.graphs.backbone_features import convert_backbone_columns
from vgcn.graphs.build import ErrorCallback, build_graph_set
from vgcn.graphs.embeddings import can_embed_without_regions, embed_images
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.set_builder import ImageSequence, SetBuilder
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.source import ImageSource
from vgcn.nn.device_backbone import place_extractor
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.plan import SEGMENTATION
from vgcn.training.projection import fit_pca_projection
from vgcn.training.request import TrainingRequest

PROJECTION_IMAGE_COUNT = 8
# Graphs that only have to cover an image, so that the backbone gives its embedding.
EMBEDDING_GRAPH_OPTIONS = {
    "n_segments": 16,
    "method": "snic",
    "metric": "euclidean",
    "coarse": True,
    "features": "plain",
}


class TrainingData:
    """Labelled graphs with their splits and, if they are known, their images.

    Without images, a plan can only drop or project the backbone columns that the graphs have.

    Attributes:
        graphs: The graphs at the initial settings, from the one pass over all the data.
        is_resizable: Whether a plan may change the working size.
    """

    def __init__(
        self,
        graphs: GraphSet,
        request: TrainingRequest,
        images: ImageSequence | None = None,
        *,
        is_resizable: bool = False,
    ) -> None:
        self.graphs, self.request, self.images = graphs, request, images
        settings = graphs.settings
        self.is_resizable = is_resizable and "working_size" not in request.graph_options
        self.can_rebuild = images is not None and not (
            settings.backbone or settings.has_custom_features or settings.own_regions
        )
        self._extractors: dict[tuple[GraphSettings, int], FeatureExtractor] = {}
        self._last_build: dict[tuple[GraphSettings, tuple[float, ...]], GraphSet] = {}
        # The image indices and graphs of each trial, until `build_graphs` completes one of them.
        self._partial_builds: dict[GraphSettings, tuple[np.ndarray, GraphArrays]] = {}

    @property
    def legend(self) -> Legend | None:
        """The classes of the node labels, if the task is segmentation."""
        is_segmentation = self.request.task == SEGMENTATION
        return Legend(tuple(self.graphs.node_classes or ())) if is_segmentation else None

    @property
    def has_given_size(self) -> bool:
        """Whether the user's graphs or options fix the size of the regions."""
        options = self.request.graph_options
        return not self.can_rebuild or "n_segments" in options or "region_size" in options

    @property
    def median_image_area(self) -> float:
        return float(np.median(self.graphs.arrays.sizes[:, 2:].prod(axis=1)))

    @property
    def pixel_graphs(self) -> GraphSet:
        raise ValueError("A model of single pixels needs the images. Train on them, not on graphs.")

    def build_spectral_graphs(self) -> GraphSet:
        """Return `pixel_graphs`, and then a graph of the training regions' colours, unlabelled.

        The solver standardises the bands on a sample of all nodes. The variances of the labelled
        pixels alone would depend on how much of each class was drawn.
        """
        pixels, graphs = self.pixel_graphs, self.graphs
        nodes = graphs.sample_nodes(np.flatnonzero(graphs.in_split(TRAIN)), self.request.seed)
        channel_count, first = graphs.layout.channels, pixels.select(np.array([0])).arrays
        x = np.zeros((len(nodes), pixels.num_features), np.float32)
        x[:, :channel_count] = graphs.arrays.x[nodes, :channel_count]
        unlabelled = first._replace(
            x=x,
            pos=graphs.arrays.pos[nodes],
            sizes=np.array([[len(x), *first.sizes[0, 1:]]]),
            class_fractions=np.zeros((len(x), first.class_fractions.shape[1]), np.float32),
        )
        arrays = concatenate_graph_arrays([pixels.arrays, unlabelled], len(pixels) + 1)
        assert arrays is not None
        return replace(pixels, arrays=arrays, splits=np.full(len(pixels) + 1, TRAIN, np.int8))

    def with_splits(self, splits: np.ndarray) -> Self:
        """Return the same data with other splits, and without what was fitted to the old ones."""
        other = copy(self)
        other.graphs, other._extractors = replace(self.graphs, splits=splits), {}
        other._last_build = {k: replace(v, splits=splits) for k, v in self._last_build.items()}
        return other

    def with_dataset(self, dataset: Samples) -> TrainingData:
        """Return data of the same kind and initial settings, for other samples."""
        assert isinstance(dataset, GraphSet)
        return TrainingData(dataset, self.request)

    def open_first_image(self, settings: GraphSettings) -> ImageSource:
        assert self.images is not None
        options = self.request.read_options
        return open_preprocessed_image(self.images[0], settings, options, channel_axis=-1)

    def open_extractor(self, settings: GraphSettings) -> FeatureExtractor:
        """Open the backbone of ``settings`` on the training device, with no projection."""
        extractor = FeatureExtractor.from_settings(settings, uses_cache=True)
        return place_extractor(extractor, self.request.hardware)

    def make_extractor(
        self, settings: GraphSettings, projection_width: int
    ) -> FeatureExtractor | None:
        """Open the backbone of ``settings``, if any, and fit its projection to training data."""
        if settings.pretrained and (key := (settings, projection_width)) not in self._extractors:
            extractor = self.open_extractor(settings).without_columns()
            if projection_width:
                matrix = fit_pca_projection(self.sample_raw_graphs(settings), projection_width)
                extractor = replace(extractor, projection=matrix)
            self._extractors[key] = extractor
        return self._extractors.get((settings, projection_width))

    @property
    def sample_indices(self) -> np.ndarray:
        """The training graphs that `sample_raw_graphs` builds again."""
        indices = np.flatnonzero(self.graphs.in_split(TRAIN))
        return np.random.default_rng(0).permutation(indices)[:PROJECTION_IMAGE_COUNT]

    def sample_raw_graphs(self, settings: GraphSettings) -> GraphSet:
        """Return some training graphs with the backbone's unprojected patches."""
        graphs = self.build_sample(settings, self.open_extractor(settings), self.sample_indices)
        if not graphs.settings.pretrained or not graphs.settings.pretrained.has_raw_columns:
            raise ValueError(
                "These graphs were built for a trained model, whose weights they lack. "
                "Train on the images."
            )
        return graphs

    def build_graphs(
        self,
        settings: GraphSettings,
        extractor: FeatureExtractor | None = None,
        zooms: Sequence[float] = (1.0,),
    ) -> GraphSet:
        """Return the labelled graphs of all the data. The last result is retained."""
        if (key := _make_key(settings, extractor, zooms)) not in self._last_build:
            self._last_build = {}  # Free the memory first.
            self._last_build = {key: self._build_all(settings, extractor, zooms)}
        self._partial_builds = {}
        return self._last_build[key]

    def build_sample(
        self, settings: GraphSettings, extractor: FeatureExtractor | None, indices: np.ndarray
    ) -> GraphSet:
        """Return the labelled graphs of the images at ``indices``."""
        if graphs := self._last_build.get(_make_key(settings, extractor)):
            return graphs[indices]
        return self._rebuild(self.graphs[indices], indices, settings, extractor)

    def compute_embeddings(
        self, settings: GraphSettings, extractor: FeatureExtractor, indices: np.ndarray
    ) -> np.ndarray:
        """Return the backbone's embedding of each image at ``indices``, in float16."""
        graphs = self._last_build.get(_make_key(settings, extractor))
        if graphs or not self.can_rebuild:
            return (graphs or self.graphs).arrays.embeddings[indices]
        if can_embed_without_regions(settings):
            return self.embed_whole_images(settings, extractor, indices)
        settings = settings if settings.mask else settings.changed(**EMBEDDING_GRAPH_OPTIONS)
        return self._build_images(indices, settings, extractor.without_columns()).embeddings

    def embed_whole_images(
        self,
        settings: GraphSettings,
        extractor: FeatureExtractor,
        indices: np.ndarray,
        *,
        is_halved: bool = False,
    ) -> np.ndarray:
        """Return the embeddings of the images at ``indices``, at full or half the resolution."""
        assert self.images is not None
        dataset, request = Dataset(select_images(self.images, indices)), self.request
        with open_progress_bar("Backbone", request.verbose) as progress:
            return embed_images(
                dataset,
                settings,
                request.read_options,
                extractor.without_columns(),
                request.threads,
                progress,
                accept_halved=(lambda _: True) if is_halved else None,
            ).embeddings

    def _build_all(
        self, settings: GraphSettings, extractor: FeatureExtractor | None, zooms: Sequence[float]
    ) -> GraphSet:
        return self._rebuild(self.graphs, np.arange(len(self.graphs)), settings, extractor)

    def _rebuild(
        self,
        graphs: GraphSet,
        indices: np.ndarray,
        settings: GraphSettings,
        extractor: FeatureExtractor | None,
    ) -> GraphSet:
        """Bring ``graphs``, which are of the images at ``indices``, to ``settings``."""
        if not self.can_rebuild or settings == graphs.settings:
            return convert_backbone_columns(graphs, extractor)
        has_same_regions = settings.changed(backbone=None) == graphs.settings
        if has_same_regions and extractor and not extractor.output_config.column_count:
            embeddings = self.compute_embeddings(settings, extractor, indices)
            arrays = graphs.arrays._replace(embeddings=embeddings)
        else:
            arrays = self._build_images(indices, settings, extractor)
        return replace(graphs, arrays=arrays, settings=_make_key(settings, extractor)[0])

    def _build_images(
        self, indices: np.ndarray, settings: GraphSettings, extractor: FeatureExtractor | None
    ) -> GraphArrays:
        """Return the graphs of the images at ``indices``. Build only those that no trial has."""
        assert self.images is not None
        settings = _make_key(settings, extractor)[0]
        built, arrays = self._partial_builds.get(settings, (indices[:0], None))
        if len(missing := indices[~np.isin(indices, built)]):
            dataset = Dataset(select_images(self.images, missing))
            added = build_image_graphs(dataset, settings, self.request, extractor).arrays
            built = np.r_[built, missing]
            arrays = concatenate_graph_arrays([arrays, added], len(built)) if arrays else added
        assert arrays is not None
        self._partial_builds[settings] = built, arrays
        if np.array_equal(built, indices):
            return arrays
        order = built.argsort()
        rows = order[built.searchsorted(indices, sorter=order)]
        return arrays.take_graphs(arrays.compute_offsets(), rows)


def _make_key(
    settings: GraphSettings, extractor: FeatureExtractor | None, zooms: Sequence[float] = (1.0,)
) -> tuple[GraphSettings, tuple[float, ...]]:
    return extractor.apply_to_settings(settings) if extractor else settings, tuple(zooms)


def select_images(images: ImageSequence, indices: np.ndarray) -> ImageSequence:
    return images[indices] if isinstance(images, np.ndarray) else [images[i] for i in indices]


def build_image_graphs(
    dataset: Dataset,
    settings: GraphSettings,
    request: TrainingRequest,
    extractor: FeatureExtractor | None = None,
    on_error: ErrorCallback = None,
) -> GraphSet:
    """Build one graph for each image of ``dataset``, with a progress bar if it is requested."""
    builder = SetBuilder(
        dataset.images, settings, read_options=request.read_options, extractor=extractor
    )
    with open_progress_bar("Graphs", request.verbose) as progress:
        return build_graph_set(builder, dataset, request.threads, progress, on_error)
