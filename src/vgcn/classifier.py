"""The scikit-learn estimator for images with one label each.

The training code is imported on first use, so that a saved linear probe needs no PyTorch.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, TransformerTags, column_or_1d

from vgcn.datasets.samples import EXCLUDED, TRAIN, VAL, as_dataset
from vgcn.datasets.splits import complete_splits
from vgcn.estimator import ALL_OPTIONS, Estimator
from vgcn.graphs.build import ErrorCallback
from vgcn.graphs.graphset import GraphSet, convert_graph_list
from vgcn.graphs.source_cache import cache_sources
from vgcn.io.images import ImageLike, as_images
from vgcn.prediction.image_predictor import ImagePredictor, Inputs
from vgcn.settings.backbones import NONE
from vgcn.settings.declaration import document_settings
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.models import DEFAULT_MODEL, ModelLike
from vgcn.settings.plan import CLASSIFICATION
from vgcn.storage.files import PathLike

LEAK_WARNING = (
    "%d image(s) are left out of training: a held-out image is a duplicate, or of the same group."
)


@document_settings(ALL_OPTIONS)
@dataclass(eq=False, repr=False)
class VGCNClassifier(ClassifierMixin, Estimator, ImagePredictor):
    """Classifies images through their Voronoi/Delaunay graphs.

    Images may be one array or tensor; a list of arrays, PIL images, tensors or paths; or a
    `GraphSet`. An option left at None takes the model's own default.

    The methods that take images after training also take ``**reading``, which says how to read
    these images: ``value_range`` for their black and white, ``mpp`` for their pixel size (or for
    the model's, if that is the unknown one), ``bands``, ``level``, and a ``mask`` of your own.

    Args:
        model: The network's name, which also selects its graph settings and training recipe.
            Or your own: a function of the numbers of features and classes that makes a module
            from a PyG ``Batch`` to logits.
        channel_axis: The axis of the channels in arrays, if it is not the usual one.
        random_state: Seeds the weights, the validation split and the order of training.
        verbose: Show progress bars.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        plan_: Every decision of training. Its ``reasons`` give a sentence for each.
        settings_: The `GraphSettings` of the training graphs.
        recipe_: The training recipe, with the options applied.
        backbone_: The name of the pretrained network that it uses, or None.
        network_: The trained ``torch.nn.Module``.
        history_: Per epoch, the loss and accuracy on the training and validation images.

    Examples:
        >>> import numpy as np, vgcn
        >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
        >>> labels = ["dark"] * 4 + ["light"] * 4
        >>> vgcn.VGCNClassifier(epochs=20).fit(images, labels).score(images, labels)
        1.0
    """

    _task = CLASSIFICATION

    model: ModelLike = DEFAULT_MODEL

    def fit(
        self,
        X: Inputs,
        y: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        images: np.ndarray | Iterable[ImageLike] | None = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Train on images and their labels, which are names or whole numbers.

        Args:
            X: The images. A `GraphSet` brings its settings, and may bring its labels, groups and
                splits: its test graphs are then left alone.
            y: A label for each image.
            groups: Images of one group, like duplicates of one image, are never divided between
                training and validation.
            sample_weight: How often training draws each image, relative to the others. An image
                of weight 0 is left out.
            images: What a `GraphSet` was built from, without masks, so that training can distort
                and segment them again.
            checkpoint: A file to save to after each epoch, and to resume from if it exists.

        Returns:
            The estimator itself.

        Raises:
            ValueError: An option, an image or a label is invalid.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier(epochs=1).fit(images, [3] * 4 + [7] * 4)
            >>> model.classes_.tolist(), model.plan_.model
            ([3, 7], 'vgcn-geo')
        """
        from vgcn.planning.selection import select_plan
        from vgcn.training.data import TrainingData
        from vgcn.training.fitting import fit_plan

        request, X = self._make_request(), convert_graph_list(X)
        if y is not None and np.asarray(y).shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        if y is None and getattr(X, "y", None) is None:
            raise ValueError(
                "fit requires y to be passed, but the target y is None. Give each image a label."
            )
        pixels = None if images is None else as_images(images, self.channel_axis)
        if not isinstance(X, GraphSet):
            pixels = (X := as_dataset(X, channel_axis=self.channel_axis)).images
        elif pixels is not None and len(pixels) != len(X):
            raise ValueError(f"There are {len(pixels)} images for {len(X)} graphs.")

        with cache_sources(request.backbone != NONE):
            graphs = self.training_graphs(X) if y is None else self.training_graphs(X).labelled(y)
            graphs = graphs if groups is None else replace(graphs, groups=groups)
            graphs = (
                graphs if sample_weight is None else _apply_sample_weight(graphs, sample_weight)
            )
            splits = complete_splits(graphs, {VAL: self.validation_fraction}, request.seed)
            if leak_count := np.count_nonzero((splits == EXCLUDED) & ~graphs.in_split(EXCLUDED)):
                logging.getLogger("vgcn").warning(LEAK_WARNING, leak_count)

            is_resizable = not isinstance(X, GraphSet)
            data = TrainingData(
                replace(graphs, splits=splits), request, pixels, is_resizable=is_resizable
            )
            checkpoint_path = Path(checkpoint) if checkpoint else None
            self.trained_ = fit_plan(select_plan(data, checkpoint_path), data, checkpoint_path)
        return self

    def fit_transform(self, X: Inputs, y: ArrayLike | None = None, **fitting: Any) -> np.ndarray:
        """Call `fit`, and then `transform` the same images.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> len(vgcn.VGCNClassifier(epochs=1).fit_transform(images, [0] * 4 + [1] * 4))
            8
        """
        return self.fit(X, y, **fitting).transform(X)

    def training_settings(self, X: Inputs) -> GraphSettings:
        """Return the graph settings that `fit` starts from, before it tests a backbone or detail.

        Examples:
            >>> import numpy as np, vgcn
            >>> vgcn.VGCNClassifier().training_settings(np.zeros((2, 28, 28), "uint8")).n_segments
            144
        """
        from vgcn.planning.classification import select_initial_settings

        images = as_dataset(X, None, self.channel_axis).images
        return select_initial_settings(images, self._make_request(seed=0))

    def training_graphs(
        self, X: Inputs, on_error: ErrorCallback = None, *, settings: GraphSettings | None = None
    ) -> GraphSet:
        """Return the graphs that `fit` would build first from these images.

        Args:
            X: The images. A `GraphSet` is only checked against the options.
            on_error: As for `images_to_graphs`.
            settings: The images' `training_settings`, if they are known, to save reading files.

        Examples:
            >>> import numpy as np, vgcn
            >>> vgcn.VGCNClassifier().training_graphs(np.zeros((2, 28, 28), "uint8"))[0].num_nodes
            144
        """
        from vgcn.training.data import build_image_graphs

        if isinstance(X, GraphSet):
            return self.check_graph_options(X)
        dataset = as_dataset(X, None, self.channel_axis)
        settings = settings or self.training_settings(dataset)
        return build_image_graphs(dataset, settings, self._make_request(seed=0), on_error=on_error)

    def score(
        self,
        X: Inputs,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **reading: Any,
    ) -> float:
        """Return the accuracy, as a fraction. A labelled `GraphSet` needs no ``y``.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> model = vgcn.VGCNClassifier(epochs=20).fit(images, [0] * 4 + [1] * 4)
            >>> model.score(images[:2], [0, 1])
            0.5
        """
        from sklearn.metrics import accuracy_score

        self._check_fitted()
        X = convert_graph_list(X)
        if y is None:
            X = X if isinstance(X, GraphSet) else as_dataset(X, None, self.channel_axis)
            if X.y is None:
                raise ValueError("score needs y, a label for each image.")
            y = X.targets
        return float(accuracy_score(y, self.predict(X, **reading), sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags(preserves_dtype=["float32"])
        return tags


def _apply_sample_weight(graphs: GraphSet, sample_weight: ArrayLike) -> GraphSet:
    weights = np.asarray(sample_weight, np.float64)
    if weights.shape != graphs.shape or not np.isfinite(weights).all() or weights.min() < 0:
        raise ValueError(
            f"sample_weight must have a number of 0 or more for each of {len(graphs)} images."
        )
    if not weights.any():
        raise ValueError("sample_weight is zero for every image.")
    splits = np.where(weights > 0, TRAIN if graphs.splits is None else graphs.splits, EXCLUDED)
    return replace(
        graphs, weights=weights / weights[weights > 0].mean(), splits=splits.astype("i1")
    )
