"""What a trained classifier can do: classify, explain, map, and follow a video."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from vgcn._progress import open_progress_bar
from vgcn._threads import count_threads
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.datasets.samples import Dataset, as_dataset
from vgcn.graphs.build import ErrorCallback, build_graph_set
from vgcn.graphs.embeddings import ImageEmbeddings, embed_images
from vgcn.graphs.graph import Graph
from vgcn.graphs.graphset import GraphSet, convert_graph_list
from vgcn.graphs.noise import Noise
from vgcn.graphs.set_builder import SetBuilder
from vgcn.graphs.single_image import build_graph_with_settings
from vgcn.graphs.tracker import IndependentFrameTracker
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.images import ImageLike
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.video import read_frames
from vgcn.prediction.classmap import ClassMap
from vgcn.prediction.explanation import Explanation
from vgcn.prediction.first_pass import FirstPass
from vgcn.prediction.ood_detection import Assessment, build_assessment
from vgcn.prediction.predictor import Predictor
from vgcn.prediction.stream import FramePrediction, classify_frames
from vgcn.settings.checks import check_choice
from vgcn.settings.graphs import GraphSettings, resolve_settings
from vgcn.storage.files import PathLike, is_path

if TYPE_CHECKING:
    from torch import Tensor

    from vgcn.nn.batch import GraphBatch

MIN_GPU_IMAGES_PER_THREAD = (
    64  # A CPU embeds fewer in the time that PyTorch and CUDA take to start.
)

# A batch as one array or tensor, a sequence of images or of graphs, or a set of either.
type Inputs = np.ndarray | Tensor | Iterable[ImageLike] | Iterable[Graph] | Dataset | GraphSet


class ImagePredictor(Predictor):
    def graphs(
        self, X: Inputs, *, noise: str | None = None, on_error: ErrorCallback = None, **reading: Any
    ) -> GraphSet:
        """Return the graphs of some images, as the trained model builds them.

        Args:
            X: Images. A `GraphSet` is only checked against the model's settings.
            noise: Seeded noise to add first, as for `images_to_graphs`.
            on_error: Called with the index and message of each unusable image, which is skipped.

        Raises:
            ValueError: An image is unusable, or the graphs were built with other settings.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier(n_segments=4, epochs=1).fit(images, [0] * 4 + [1] * 4)
            >>> model.graphs(images[:2])[0].num_nodes
            4
        """
        if not isinstance(X := convert_graph_list(X), GraphSet):
            return self._build_graphs(X, noise, on_error, reading, is_projected=False)
        self.prepare_inputs(X, noise=noise, **reading)
        return X

    def prepare_inputs(
        self, X: Inputs, *, noise: str | None = None, on_error: ErrorCallback = None, **reading: Any
    ) -> GraphSet:
        """Return what `graphs` does, but with a backbone's patches projected, which is smaller."""
        if isinstance(X := convert_graph_list(X), GraphSet):
            return self._convert_graphs(X, reading | ({"noise": noise} if noise else {}))
        return self._build_graphs(X, noise, on_error, reading, is_projected=True)

    def predict(self, X: Inputs, **reading: Any) -> np.ndarray:
        """Return the most probable label of each image, as an array of shape (N,).

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier(epochs=20).fit(images, ["dark"] * 4 + ["light"] * 4)
            >>> model.predict(images[[0, 7]]).tolist()
            ['dark', 'light']
        """
        indices = self.predict_proba(X, **reading).argmax(1)
        return self.classes_[indices]

    def predict_proba(self, X: Inputs, **reading: Any) -> np.ndarray:
        """Return NxK float64 probabilities, with the columns in the order of ``classes_``.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier(epochs=1).fit(images, [0] * 4 + [1] * 4)
            >>> model.predict_proba(images[:3]).shape
            (3, 2)
        """
        return self.assess(X, **reading).probabilities

    def assess(self, X: Inputs, **reading: Any) -> Assessment:
        """Return the probabilities, and whether each image is out-of-distribution.

        Such an image has its probabilities drawn towards equal ones, here and everywhere.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier(epochs=1).fit(images, [0] * 4 + [1] * 4)
            >>> noise = np.random.default_rng(0).integers(0, 256, (8, 8), "uint8")
            >>> model.assess([images[0], noise]).unfamiliar.tolist()
            [False, True]
        """
        return self.assess_valid_images(X, None, reading)

    def assess_valid_images(
        self, X: Inputs, on_error: ErrorCallback, reading: dict[str, Any]
    ) -> Assessment:
        """Implement `assess`, without the rows of the images that are passed to ``on_error``."""
        if self._can_skip_regions(X := convert_graph_list(X), reading):
            images = self._embed_images(X, on_error, reading, self.trained_.first_pass)
            return self.trained_.assess_embeddings(images)
        graphs = self.prepare_inputs(X, **dict(reading, on_error=on_error) if on_error else reading)
        if self.trained_.is_probe_only:
            probabilities = self.trained_.compute_probe_probabilities(graphs.arrays.embeddings)
        else:
            logits = self._infer(graphs, self.trained_.compute_logits)
            probabilities = logits.double().softmax(1).numpy()
        return build_assessment(probabilities, self.trained_.detect_outliers(graphs))

    def transform(self, X: Inputs, **reading: Any) -> np.ndarray:
        """Return each image's embedding, from which the last layer reads its class, as NxD float32.

        With a backbone, its class token and mean patch are the last columns.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier("vgcn-gat", epochs=1).fit(images, [0] * 4 + [1] * 4)
            >>> model.transform(images).shape
            (8, 32)
        """
        if self._can_skip_regions(X := convert_graph_list(X), reading):
            return self._embed_images(X, None, reading, None).embeddings.astype(np.float32)
        graphs, encoder = self.prepare_inputs(X, **reading), self.trained_.model.encoder
        parts = [self._infer(graphs, encoder.embed).numpy()] if encoder else []
        parts += [graphs.arrays.embeddings] if self.backbone_ else []
        return np.hstack(parts, dtype=np.float32)

    def explain(
        self, image: ImageLike | Graph, label: object = None, **reading: Any
    ) -> Explanation:
        """Return each region's contribution to one class.

        Args:
            image: One image, or its graph.
            label: The class to explain. The default is the predicted one.

        Raises:
            ValueError: ``label`` is not in ``classes_``.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier(n_segments=4, epochs=1).fit(images, [0] * 4 + [1] * 4)
            >>> model.explain(images[0], label=1).contributions.shape
            (4,)
        """
        from vgcn.nn.hardware import choose_hardware
        from vgcn.nn.kernels import memory
        from vgcn.prediction.attribution import compute_contributions

        if not isinstance(image, Graph):
            options, threads = self._make_read_options(reading), count_threads(self.n_jobs)
            image = build_graph_with_settings(
                self.settings_, image, options, threads, self.channel_axis
            )
        graphs = self.prepare_inputs(GraphSet.of(image))
        (probabilities,), is_outlier = self.assess(graphs)
        labels, target = self.classes_.tolist(), int(probabilities.argmax())
        if label is not None:
            names = list(map(str, labels))
            target = names.index(check_choice("The class", str(label), names))
        hardware = choose_hardware(self.device, "fp32")
        self._prepare_hardware()
        with memory.trim_pool_on_exit():
            contributions = compute_contributions(self.trained_, image, graphs, target, hardware)
        unfamiliar = None if is_outlier is None else bool(is_outlier[0])
        probability = float(probabilities[target])
        return Explanation(labels[target], probability, contributions, image, unfamiliar)

    def map(
        self, image: ImageLike, *, region_size: float | None = None, **reading: Any
    ) -> ClassMap:
        """Apply a model of tiles across a large image, resampled to the tiles' scale.

        Args:
            image: One image of any size.
            region_size: The side of the map's regions, in pixels at the model's scale. The
                default is half a tile.
            **reading: ``level`` takes that level of the file's pyramid as it is, whatever the
                scales, and ``mask="tissue"`` leaves out the glass.

        Raises:
            ValueError: The scale of the image or of the model is unknown.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier(epochs=1).fit(images, [0] * 4 + [1] * 4)
            >>> model.map(np.hstack(images), level=0).class_indices().shape
            (8, 64)
        """
        from vgcn.prediction.tile_map import map_tiles

        options = self._make_read_options(reading, for_map=True)
        threads = count_threads(self.n_jobs)
        settings = self.plan_.settings
        regions = GraphSettings(mask=reading.get("mask"), region_size=region_size)
        if settings.mask:
            regions = regions.changed(
                mask=settings.mask, algorithm_version=settings.algorithm_version
            )
        with (
            add_image_name_to_errors(image),
            open_progress_bar("Windows", self.verbose) as progress,
        ):
            source = open_preprocessed_image(image, settings, options, threads, self.channel_axis)
            return map_tiles(
                self.trained_,
                self._prepare_extractor(),
                self.assess,
                source,
                regions,
                options.value_range,
                threads,
                progress,
            )

    def stream(
        self, frames: Iterable[ImageLike] | PathLike, *, name: str = "the video", **reading: Any
    ) -> Iterator[FramePrediction]:
        """Classify each frame of a video as soon as it arrives.

        A frame gets the answer that its graph would get as a picture. Region i grows from the same
        seed in every frame, so it keeps its number.

        Args:
            frames: A video file, or any iterable of images.
            name: What error messages call an iterable.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier(epochs=1).fit(images, [0] * 4 + [1] * 4)
            >>> [frame.cut for frame in model.stream(images[2:6])]
            [True, False, True, False]
        """
        options, channel_axis = self._make_read_options(reading), self.channel_axis
        if is_path(frames):
            name, frames = os.fspath(frames), (frame.pixels for frame in read_frames(frames))
            channel_axis = -1
        tracker = IndependentFrameTracker(settings=self.settings_, n_jobs=self.n_jobs)
        tracker.read_options, tracker.channel_axis = options, channel_axis
        return classify_frames(self.classes_, self.assess, tracker, frames, name)

    def _infer(self, graphs: GraphSet, function: Callable[[GraphBatch], Tensor]) -> Tensor:
        from vgcn.nn.inference import infer_graphs
        from vgcn.nn.kernels import memory

        with memory.trim_pool_on_exit():
            return infer_graphs(function, graphs, self._prepare_hardware())

    def _select_extractor(self, image_count: int) -> FeatureExtractor | None:
        """Return `_prepare_extractor`, unless importing PyTorch for it would gain nothing."""
        extractor = self.trained_.extractor
        if extractor and "torch" not in sys.modules:
            min_count = MIN_GPU_IMAGES_PER_THREAD * count_threads(self.n_jobs)
            is_small_job = extractor.config.scale is None and image_count < min_count
            if self.device == "cpu" or (self.device == "auto" and is_small_job):
                return extractor
        return self._prepare_extractor()

    def _can_skip_regions(self, X: Inputs, reading: dict[str, Any]) -> bool:
        self._check_fitted()
        has_graph_options = reading.keys() & {"noise", "on_error"}
        return not (isinstance(X, GraphSet) or self.trained_.needs_regions or has_graph_options)

    def _embed_images(
        self,
        images: Inputs,
        on_error: ErrorCallback,
        reading: dict[str, Any],
        first_pass: FirstPass | None,
    ) -> ImageEmbeddings:
        options = self._make_read_options(reading)
        data, settings = as_dataset(images, None, self.channel_axis), self.trained_.input_settings
        extractor, threads = self._select_extractor(len(data)), count_threads(self.n_jobs)
        # A GPU waits for the decoder, so a first pass would save it nothing.
        accept = (
            first_pass.accept_images if first_pass and extractor and not extractor.runner else None
        )
        with open_progress_bar("Images", self.verbose) as progress:
            return embed_images(
                data, settings, options, extractor, threads, progress, on_error, accept
            )

    def _build_graphs(
        self,
        images: Inputs,
        noise: str | None,
        on_error: ErrorCallback,
        reading: dict[str, Any],
        *,
        is_projected: bool,
    ) -> GraphSet:
        options = self._make_read_options(reading)
        data = as_dataset(images, None, self.channel_axis)
        extractor = self._select_extractor(len(data)) if is_projected else None
        builder = SetBuilder(
            data.images,
            resolve_settings(
                self.trained_.input_settings if extractor else self.settings_, None, {}
            ),
            read_options=options,
            pixel_transform=None if noise is None else Noise.from_spec(noise),
            extractor=extractor,
        )
        with open_progress_bar("Graphs", self.verbose) as progress:
            return build_graph_set(builder, data, count_threads(self.n_jobs), progress, on_error)
