"""Node-labelled graphs of the annotated parts of images."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np
from scipy import ndimage
from xxhash import xxh3_64_intdigest

from vgcn._progress import open_progress_bar
from vgcn._threads import map_in_order
from vgcn.annotations.annotation import AnnotatedDataset, Legend
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.datasets.samples import TRAIN, VAL, Samples
from vgcn.graphs.arrays import NO_LABELS, GraphArrays, concatenate_graph_arrays
from vgcn.graphs.crops import Crop, gather_crops, is_inside, make_network_grid
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.pooling import compute_strip_fractions, iter_row_slices
from vgcn.graphs.records import RECORD_DTYPE
from vgcn.graphs.windows import TiledImage, make_cell_grid
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.quantization import Scaling
from vgcn.io.scaling import choose_scaling
from vgcn.io.source import ImageSource
from vgcn.settings.graphs import GraphSettings
from vgcn.tiling import Box, TileGrid
from vgcn.training.data import TrainingData
from vgcn.training.loaded_images import LoadedImage
from vgcn.training.request import TrainingRequest
from vgcn.training.window_cache import CachedTiledImage

SAMPLE_NODE_COUNT = 60_000  # About the most regions that fit a projection or test a backbone.
MAX_CLASS_PIXELS = 500  # In the sample of one strip.
STRIP_AREA = 2**20  # In pixels.
NO_VALID_LABELS = "No annotation lies on a valid pixel. Check the annotations, and any mask."


class AnnotatedImages(TrainingData):
    """Training data whose graphs are windows around annotations.

    Args:
        dataset: The result of `load_images`, with splits.
        settings: The initial settings, with a pixel format.
    """

    can_rebuild = True
    images = None

    def __init__(
        self, dataset: AnnotatedDataset, settings: GraphSettings, request: TrainingRequest
    ) -> None:
        self.dataset, self.settings, self.request = dataset, settings, request
        self._extractors, self._last_build = {}, {}
        self._raw_samples: dict[GraphSettings, GraphSet] = {}

    @cached_property
    def graphs(self) -> GraphSet:  # type: ignore[override]
        return self.build_graphs(self.settings)

    @property
    def legend(self) -> Legend:
        return self.dataset.legend

    @property
    def median_image_area(self) -> float:
        return float(np.median([image.geometry.area for image in self.dataset.images]))

    def with_dataset(self, dataset: Samples) -> AnnotatedImages:
        assert isinstance(dataset, AnnotatedDataset)
        other = AnnotatedImages(dataset, self.settings, self.request)
        other._extractors = self._extractors  # The projection does not depend on the classes.
        return other

    def open_first_image(self, settings: GraphSettings) -> ImageSource:
        return self.dataset.images[0].geometry

    def sample_raw_graphs(self, settings: GraphSettings) -> GraphSet:
        if settings not in self._raw_samples:
            indices = np.flatnonzero(self.dataset.in_split(TRAIN)).tolist()
            windows = [(i, window) for i in indices for window in self._list_windows(i, 1.0)]
            node_count = sum(box.area / self._get_side(i) ** 2 for i, (_, box) in windows)
            extractor, graphs = self.open_extractor(settings), None
            step = 2 * (int(node_count / SAMPLE_NODE_COUNT) + 1)
            while not graphs and (step := step // 2):  # The windows may lack valid labels.
                jobs = [(index, [(1.0, *window)]) for index, window in windows[::step]]
                graphs = self._build_jobs(jobs, settings, extractor)
            self._raw_samples = {settings: graphs or self.graphs}
        return self._raw_samples[settings]

    @cached_property
    def pixel_graphs(self) -> GraphSet:
        """A sample of the labelled training pixels, as nodes without edges."""
        indices = np.flatnonzero(self.dataset.in_split(TRAIN)).tolist()
        parts = [
            *chain.from_iterable(map_in_order(self._sample_pixels, indices, self.request.threads))
        ]
        if not (arrays := concatenate_graph_arrays(parts, len(parts))):
            raise ValueError(NO_VALID_LABELS)
        settings = self.settings.changed(region_size=1.0, features="plain")
        return GraphSet(
            arrays,
            settings,
            node_classes=list(self.legend.classes),
            splits=np.zeros(len(parts), np.int8),
        )

    def _sample_pixels(self, index: int) -> list[GraphArrays]:
        """Return a graph for each strip of an image's windows that has labels."""
        image, rng, parts = self.dataset.images[index], np.random.default_rng(index), []
        scaling = choose_scaling(image.stats, self.settings, None)
        tiled = TiledImage(image.open(), self.settings, scaling, None, 1)
        for tile, window in self._list_windows(index, 1.0):
            for strip in window.intersect(tile).iter_strips(STRIP_AREA):
                labels = (
                    self.dataset.annotations[index]
                    .rasterize_window(tiled.source, *strip.ranges)
                    .labels
                )
                if labels.max() < 0:
                    continue
                spectra, valid, _ = tiled.read_spectra(strip)
                y = labels[valid]
                if not len(rows := _sample_by_class(y, rng)):
                    continue
                pos = (np.argwhere(valid)[rows] + strip[:2] + 0.5)[:, ::-1].astype(np.float32)
                x = np.hstack([spectra[rows], pos / tiled.bounds.shape[::-1]], dtype=np.float32)
                sizes = np.array([[len(x), 0, *tiled.bounds.shape]], np.int64)
                fractions = np.eye(len(self.legend.classes), dtype=np.float32)[y[rows]]
                no_edges = np.empty((0, 2), np.int32), np.empty((0, 2), np.float32)
                parts.append(
                    GraphArrays(
                        x, pos, *no_edges, NO_LABELS, sizes, make_record(image, scaling), fractions
                    )
                )
        return parts

    def _build_all(
        self, settings: GraphSettings, extractor: FeatureExtractor | None, zooms: Sequence[float]
    ) -> GraphSet:
        self._raw_samples, jobs = {}, []
        for split, split_zooms in ((TRAIN, zooms), (VAL, [1.0])):
            for index in np.flatnonzero(self.dataset.in_split(split)).tolist():
                windows = [
                    (z, *window) for z in split_zooms for window in self._list_windows(index, z)
                ]
                jobs.append((index, windows))
        graphs = self._build_jobs(jobs, settings, extractor)
        if not graphs or not graphs.in_split(TRAIN).any():
            raise ValueError(NO_VALID_LABELS)
        return graphs

    def iter_labelled_graphs(self, image: TiledImage, index: int) -> Iterator[tuple[Box, GraphSet]]:
        """Yield each annotated box of image ``index`` and its graph, at the plan's region size."""
        for tile, box in self._list_windows(index, 1.0):
            for arrays in self._build_windows(image, index, [(1.0, tile, box)]):
                yield box, GraphSet(arrays, image.settings)

    def _get_side(self, index: int) -> float:
        return self.settings.compute_region_side(self.dataset.images[index].geometry.area)

    def _list_windows(self, index: int, zoom: float) -> list[tuple[Box, Box]]:
        return list_annotated_windows(self.dataset, index, max(zoom * self._get_side(index), 1.0))

    def _build_jobs(
        self,
        jobs: list[tuple[int, list[tuple[float, Box, Box]]]],
        settings: GraphSettings,
        extractor: FeatureExtractor | None,
    ) -> GraphSet | None:
        """Build the graphs of each job, which is an image's index and its (zoom, tile, window)s."""
        request, image_indices = self.request, []

        def build_job(job: tuple[int, list[tuple[float, Box, Box]]]) -> list[GraphArrays]:
            image, threads = self.dataset.images[job[0]], max(request.threads // len(jobs), 1)
            with add_image_name_to_errors(image.original):
                tiled = open_tiled_image(image, settings, extractor, threads)
                records = make_record(image, choose_scaling(image.stats, settings, None))
                return [part._replace(records=records) for part in self._build_windows(tiled, *job)]

        def generate_parts() -> Iterator[GraphArrays]:
            with open_progress_bar("Graphs", request.verbose) as progress:
                for done, parts in enumerate(map_in_order(build_job, jobs, request.threads)):
                    image_indices.extend([jobs[done][0]] * len(parts))
                    yield from parts
                    progress(done + 1, len(jobs))

        arrays = concatenate_graph_arrays(generate_parts(), sum(len(job[1]) for job in jobs))
        return arrays and GraphSet(
            arrays,
            extractor.apply_to_settings(settings) if extractor else settings,
            node_classes=list(self.legend.classes),
            splits=np.asarray(self.dataset.splits)[image_indices],
        )

    def _build_windows(
        self, image: TiledImage, index: int, windows: list[tuple[float, Box, Box]]
    ) -> Iterator[GraphArrays]:
        """Yield each window's graph, in which only the nodes of its tile have labels."""

        @lru_cache(maxsize=1)  # A small image is the same window at every zoom.
        def rasterize_box(box: Box) -> np.ndarray:
            return (
                self.dataset.annotations[index].rasterize_window(image.source, *box.ranges).labels
            )

        for zoom, tile, box in windows:
            truth = rasterize_box(image.make_cell_grid(zoom).select_tiles(box).bounds)
            if truth.max() < 0:
                continue
            window = image.build_window(box, zoom)
            arrays, strips = window.graphs.arrays, iter_row_slices(len(truth))
            fractions = compute_strip_fractions(
                ((window.labels[rows], truth[rows]) for rows in strips),
                len(arrays.x),
                len(self.legend.classes),
            )
            fractions *= (is_inside(arrays.pos, tile) & is_inside(arrays.pos, box))[:, None]
            if fractions.any():
                graphs = GraphSet(arrays._replace(class_fractions=fractions), image.settings)
                is_whole = box == image.bounds
                yield (
                    graphs if is_whole else gather_crops(graphs, [Crop.from_graph(graphs, 0, box)])
                ).arrays


def _sample_by_class(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return up to `MAX_CLASS_PIXELS` indices of each class in ``y``, in which -1 is unlabelled."""
    rows = rng.permutation(np.flatnonzero(y >= 0))
    rows = rows[y[rows].argsort(kind="stable")]
    return rows[np.arange(len(rows)) - y[rows].searchsorted(y[rows]) < MAX_CLASS_PIXELS]


def open_tiled_image(
    image: LoadedImage, settings: GraphSettings, extractor: FeatureExtractor | None, threads: int
) -> TiledImage:
    scaling = choose_scaling(image.stats, settings, None)
    tiled = CachedTiledImage(image.open(), settings, scaling, extractor, threads)
    tiled.cache, tiled.image_key = image.window_cache, image
    return tiled


def make_record(image: LoadedImage, scaling: Scaling) -> np.ndarray:
    """Return the record that each window of ``image`` gets. It has no thumbnail."""
    stats = image.stats
    peak = scaling.normalize_values(
        np.asarray(stats.sample(0).max() if stats.extents is None else stats.high, np.float64)
    )
    records = np.zeros(1, RECORD_DTYPE)
    records[["identity", "pixel_size", "peak"]] = (
        xxh3_64_intdigest(image.thumbnail.tobytes(), image.identity),  # Differs between flips.
        image.geometry.pixel_size or 0,
        peak,
    )
    return records


def list_annotated_windows(
    dataset: AnnotatedDataset, index: int, region_side: float
) -> list[tuple[Box, Box]]:
    """Return each network tile of image ``index`` with each window of it that has annotations.

    The windows of a tile are disjoint, and reach at least a halo beyond their annotations.
    """
    geometry = dataset.images[index].geometry
    boxes = np.reshape(dataset.annotations[index].compute_bounding_boxes(geometry), (-1, 4))
    tiles, halo = make_network_grid(geometry.shape, region_side)
    cells, windows = make_cell_grid(geometry.shape, region_side), []
    for tile in tiles.iter_tiles():
        overlapping = boxes[((boxes[:, :2] < tile[2:]) & (boxes[:, 2:] > tile[:2])).all(axis=1)]
        context = tile.expand(halo)
        padded = overlapping + np.array([-halo, -halo, halo, halo])
        merged = _merge_boxes(padded, cells.select_tiles(context)) if len(padded) else []
        windows += [(tile, box.intersect(context)) for box in merged]
    return windows


def _merge_boxes(boxes: np.ndarray, cells: TileGrid) -> list[Box]:
    """Cover the rows of (top, left, bottom, right) with disjoint boxes of whole ``cells``."""
    (tops, bottoms), (lefts, rights) = (np.transpose(spans) for spans in cells)
    is_covered = np.zeros((len(tops), len(lefts)), bool)
    edges = zip((bottoms - 1, rights - 1, tops, lefts), boxes.T, strict=True)
    corners = np.unique([axis.searchsorted(values) for axis, values in edges], axis=1)
    pending = [np.s_[top:bottom, left:right] for top, left, bottom, right in corners.T.tolist()]
    while not all(is_covered[index].all() for index in pending):
        for index in pending:
            is_covered[index] = True
        pending = ndimage.find_objects(ndimage.label(is_covered)[0])
    return [TileGrid(cells.row_spans[y], cells.column_spans[x]).bounds for y, x in pending]
