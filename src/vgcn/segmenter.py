"""The estimator for semantic segmentation, from masks, shapes or scribbles."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vgcn.annotations.annotation import AUTO_TASK, INSTANCE_TASK, AnnotatedDataset, Legend
from vgcn.annotations.class_tables import ClassMapLike
from vgcn.annotations.load import as_annotated_dataset
from vgcn.datasets.samples import TRAIN
from vgcn.estimator import ALL_OPTIONS, Estimator
from vgcn.graphs.graphset import GraphSet, convert_graph_list
from vgcn.planning.segmentation import make_segmentation_data
from vgcn.planning.selection import select_plan
from vgcn.prediction.region_predictor import RegionPredictor
from vgcn.settings.declaration import document_settings
from vgcn.settings.plan import SEGMENTATION, Plan
from vgcn.storage.files import PathLike
from vgcn.training.annotation_groups import Grouping
from vgcn.training.annotation_splits import complete_image_splits
from vgcn.training.data import TrainingData
from vgcn.training.fitting import fit_plan
from vgcn.training.label_pieces import record_training_ground
from vgcn.training.loaded_images import load_images
from vgcn.training.request import TrainingRequest


@document_settings(ALL_OPTIONS)
@dataclass(eq=False, repr=False, kw_only=True)
class VGCNSegmenter(Estimator, RegionPredictor):
    """Learns from masks, shapes or scribbles to give every part of an image a class.

    An option left at None follows from the annotations. ``batch_size`` counts crops of about 1,000
    regions. ``**reading`` and the attributes are those of `VGCNClassifier`, and ``legend_`` holds
    the classes' own numbers and colours.

    Args:
        model: By default the labels choose among ``"vgcn-unet"``, ``"vgcn-hops"`` and
            ``"vgcn-spectral"``, or ``"vgcn-instance"`` for instances. Or your own: a function of
            the numbers of features and classes that makes a module from a PyG ``Batch`` to a row
            of logits per node.
        task: ``"instance"`` separates objects, and ``"semantic"`` does not. ``"auto"`` separates
            them if the masks number them.
        class_field: The attribute of a vector file that names each shape's class.
        class_map: A CSV file or a dict that gives the class of each value, colour or name.
        background: The class of what is not drawn, or a mask value that is a real class.
        ignore: Classes that are neither learned nor scored: names, numbers or ``"#rrggbb"``.

    Examples:
        >>> import numpy as np, vgcn
        >>> image = np.repeat([[0, 200]], 32, axis=0).repeat(16, axis=1).astype("uint8")
        >>> scribbles = np.full((32, 32), -1)
        >>> scribbles[4:28, 8], scribbles[4:28, 24] = 0, 1
        >>> vgcn.VGCNSegmenter().fit(image, scribbles).predict(image)[0, [0, 31]].tolist()
        [0, 1]
    """

    _task = SEGMENTATION

    validation_fraction: float | None = None  # type: ignore[assignment]
    task: str = AUTO_TASK
    class_field: str | None = None
    class_map: ClassMapLike | None = None
    background: str | int | None = None
    ignore: Iterable[str | int] = ()

    def fit(
        self,
        X: object,
        y: object = None,
        *,
        checkpoint: PathLike | None = None,
        on_start: Callable[[], None] | None = None,
    ) -> Self:
        """Train on one image or several, and on all their annotations.

        Args:
            X: Arrays, PIL images or paths. Or a `GraphSet` with node labels, which needs no ``y``.
            y: For each image an array of class numbers, in which a negative one is unlabelled; or
                a mask file; or a vector file.
            checkpoint: A file to save to after each epoch, and to resume from if it exists.
            on_start: Called once the annotations are read, before the checkpoint is touched.

        Returns:
            The estimator itself.

        Raises:
            ValueError: An option, an image or an annotation is invalid, or only one class is drawn.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.repeat([[0, 1]], 32, axis=0).repeat(16, axis=1)
            >>> graphs = vgcn.images_to_graphs([(200 * mask).astype("uint8")], annotations=[mask])
            >>> vgcn.VGCNSegmenter(model="vgcn-hops").fit(graphs).classes_.tolist()
            [0, 1]
        """
        request = self._make_request()
        dataset = self._load_dataset(self._as_dataset(X, y, None), request)
        grouping, fraction = Grouping(dataset, request.threads), request.validation_fraction
        dataset = complete_image_splits(dataset, grouping, 0, fraction, request.seed)
        data = make_segmentation_data(dataset, request)
        if on_start:
            on_start()
        checkpoint_path = Path(checkpoint) if checkpoint else None
        plan = select_plan(data, checkpoint_path)
        self._fit_saved_model(plan, data, dataset, grouping, checkpoint_path)
        return self

    def score(self, X: object, y: object = None, **reading: Any) -> float:
        """Return the mean over the classes of their intersection over union, counted in pixels.

        For instance labels, return the F1 of the objects at an IoU over 0.5 instead.

        The arguments are those of `fit`. A labelled pixel that a mask leaves unmapped is an error.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.repeat([[0, 1]], 32, axis=0).repeat(16, axis=1)
            >>> image = (200 * mask).astype("uint8")
            >>> vgcn.VGCNSegmenter(model="vgcn-hops").fit(image, mask).score(image, mask)
            1.0
        """
        self._check_fitted()
        metrics = self._compute_metrics(self._as_dataset(X, y, self.legend_), reading)
        scores = metrics.compute_scores()  # This raises if no labelled pixel was mapped.
        if not metrics.instances:
            return scores["miou"]
        f1 = metrics.instances.compute_scores()["object_f1"]
        return 1.0 if f1 is None else f1  # There is no object, and none was predicted.

    def _fit_saved_model(
        self,
        plan: Plan,
        data: TrainingData,
        dataset: AnnotatedDataset | GraphSet,
        grouping: Grouping,
        checkpoint_path: Path | None,
    ) -> list[str]:
        """Train on ``data`` and record its ground. Return the classes that it could not learn."""
        self.trained_ = fit_plan(plan, data, checkpoint_path)
        if isinstance(dataset, AnnotatedDataset):
            record_training_ground(self.trained_, dataset, grouping.pieces)
        graphs = data.graphs
        is_training = graphs.in_split(TRAIN).repeat(graphs.arrays.sizes[:, 0])
        is_untrained = is_training @ graphs.arrays.class_fractions == 0
        if names := list(map(str, self.classes_[is_untrained])):
            logging.getLogger("vgcn").warning(
                "These classes have no label on a valid training pixel, so they were not learned: "
                "%s.",
                ", ".join(names),
            )
        return names

    def _load_dataset(
        self, dataset: AnnotatedDataset | GraphSet, request: TrainingRequest
    ) -> AnnotatedDataset | GraphSet:
        """Decode the images of ``dataset``, or check its graphs against the options."""
        if isinstance(dataset, GraphSet):
            return self.check_graph_options(dataset)
        return load_images(dataset, request)

    def _as_dataset(
        self, X: object, y: object, legend: Legend | None
    ) -> AnnotatedDataset | GraphSet:
        if not isinstance(X := convert_graph_list(X), GraphSet):
            return as_annotated_dataset(
                X,
                y,
                class_field=self.class_field,
                class_map=self.class_map,
                background=self.background,
                ignore=self.ignore,
                task=self.task,
                channel_axis=self.channel_axis,
                legend=legend,
            )
        if self.task == INSTANCE_TASK:
            raise ValueError(
                "A GraphSet has no objects, so task cannot be instance. Pass the images and their "
                "annotations."
            )
        has_options = (
            self.class_field or self.class_map or self.ignore or self.background is not None
        )
        if not X.node_classes or y is not None or has_options:
            raise ValueError(
                "A GraphSet must bring its node labels, so it takes no y or annotation options. "
                "Build it with images_to_graphs(images, annotations=...)."
            )
        return X
