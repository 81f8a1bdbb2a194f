"""A trained model with everything that prediction needs."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from vgcn.annotations.annotation import Legend
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.features.blocks import get_layout_from_settings
from vgcn.graphs.embeddings import ImageEmbeddings, can_embed_without_regions
from vgcn.graphs.graphset import GraphSet
from vgcn.prediction.first_pass import FirstPass, apply_probe
from vgcn.prediction.ood_detection import (
    Assessment,
    EmbeddingOODDetector,
    OODDetector,
    build_assessment,
)
from vgcn.prediction.training_ground import TrainingGround
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.models import PROBE_MODEL, get_model_family
from vgcn.settings.plan import Plan

if TYPE_CHECKING:
    from torch import Tensor

    from vgcn.nn.batch import GraphBatch
    from vgcn.nn.graph_model import GraphModel


class EpochLog(TypedDict):
    """One entry of ``history_``. The ``val_`` values are None for an epoch without validation.

    Examples:
        >>> import numpy as np, vgcn
        >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
        >>> model = vgcn.VGCNClassifier(epochs=2).fit(images, [0] * 4 + [1] * 4)
        >>> [log["epoch"] for log in model.history_]
        [1, 2]
    """

    epoch: int
    loss: float
    accuracy: float
    val_loss: float | None
    val_accuracy: float | None


class ProbeWeights(NamedTuple):
    """A model without a graph network, in the form that predicts without PyTorch."""

    extractor: FeatureExtractor
    matrix: np.ndarray  # From an embedding to logits, with the bias as its last row.


@dataclass
class TrainedModel:
    """The result of `fit_plan`.

    Attributes:
        plan: The plan that was followed. Its pixel format also describes the training images.
        weights: `ProbeWeights` come from a file, and last until `model` is first read.
        feature_mean: The mean over the training nodes, which is the baseline of explanations.
        probe_mean: The linear probe's mean logits over the training images, likewise.
        training_identities: A hash of each training and validation image. Formats 1 and 2 have
            neither these nor ``ood_detector``.
        training_hashes: The similarity hash of each of those images, from format 6 on.
        training_ground: Where a segmenter's labels lie, in the order of ``training_hashes``.
        legend: The classes' own values and colours, for a segmenter.
    """

    plan: Plan
    weights: GraphModel | ProbeWeights
    classes: np.ndarray
    feature_mean: np.ndarray
    probe_mean: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    history: list[EpochLog] = field(default_factory=list)
    temperature: float = 1.0
    training_identities: np.ndarray | None = None
    training_hashes: np.ndarray | None = None
    training_ground: TrainingGround | None = None
    legend: Legend | None = None
    ood_detector: OODDetector | None = None
    embedding_ood_detector: EmbeddingOODDetector | None = None
    first_pass: FirstPass | None = None

    @property
    def family(self) -> str:
        """The model's name in summaries and file headers."""
        return get_model_family(self.plan.model)

    @property
    def model(self) -> GraphModel:
        if isinstance(self.weights, ProbeWeights):
            from vgcn.nn.graph_model import GraphModel

            self.weights = GraphModel(None, *self.weights).eval()
        return self.weights

    @property
    def extractor(self) -> FeatureExtractor | None:
        holder = self.weights if isinstance(self.weights, ProbeWeights) else self.weights.backbone
        return holder.extractor if holder else None

    @property
    def probe_matrix(self) -> np.ndarray | None:
        if isinstance(self.weights, ProbeWeights):
            return self.weights.matrix
        return self.weights.probe.matrix.numpy(force=True) if self.weights.probe else None

    @property
    def is_probe_only(self) -> bool:
        return self.plan.model == PROBE_MODEL

    @cached_property
    def input_settings(self) -> GraphSettings:
        """The settings of the graphs that `compute_logits` takes, with projected patches."""
        settings = self.plan.settings
        return self.extractor.apply_to_settings(settings) if self.extractor else settings

    @property
    def detects_outliers(self) -> bool:
        return bool(self.ood_detector or self.embedding_ood_detector)

    @property
    def needs_regions(self) -> bool:
        """Whether a prediction needs more of an image than its `ImageEmbeddings`."""
        return bool(self.ood_detector) or not (
            self.is_probe_only and can_embed_without_regions(self.plan.settings)
        )

    def compute_probe_probabilities(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the float64 probabilities of a model that `is_probe_only`."""
        assert self.probe_matrix is not None
        return apply_probe(embeddings, self.probe_matrix / self.temperature)

    def assess_embeddings(self, images: ImageEmbeddings) -> Assessment:
        """Classify images without their regions. `first_pass` answers for those it accepted."""
        probabilities = self.compute_probe_probabilities(images.embeddings)
        if self.first_pass:
            accepted = images.embeddings[images.is_halved]
            probabilities[images.is_halved] = apply_probe(accepted, self.first_pass.matrix)
        detector = self.embedding_ood_detector
        is_outlier = detector.detect_images(images) & ~images.is_halved if detector else None
        return build_assessment(probabilities, is_outlier)

    def compute_logits(self, batch: GraphBatch) -> Tensor:
        """Return the calibrated logits, averaged over the symmetries if the recipe says so."""
        if not self.plan.recipe.average_flips:
            return self.model.compute_logits(batch) / self.temperature
        import torch

        from vgcn.augmentation.symmetry import get_transformed_batch

        layout = get_layout_from_settings(self.input_settings)
        batches = (get_transformed_batch(batch, layout, s) for s in self.plan.symmetries)
        return torch.stack([*map(self.model.compute_logits, batches)]).mean(0) / self.temperature

    def detect_outliers(self, graphs: GraphSet) -> np.ndarray | None:
        """Return whether each graph is out-of-distribution, or None without a detector."""
        detectors = filter(None, (self.ood_detector, self.embedding_ood_detector))
        flags = [detector.detect_outliers(graphs) for detector in detectors]
        return np.logical_or.reduce(flags) if flags else None
