"""Comparing candidates by their predictions for held-out training data."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, wraps
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from vgcn.datasets.samples import TRAIN
from vgcn.datasets.splits import assign_folds
from vgcn.graphs.graphset import GraphSet
from vgcn.planning.bag_probe import pool_regions
from vgcn.planning.hyperparameters import Candidate
from vgcn.settings.models import MIL_MODEL
from vgcn.training.calibration import fit_temperature
from vgcn.training.data import TrainingData
from vgcn.training.linear_probe import fit_linear_probe

MAX_FOLD_COUNT = 4
# What a candidate must gain in the mean probability of the true class, and by how many standard
# errors of that gain.
MIN_GAIN = 0.02
MIN_BACKBONE_GAIN = 0.005
MIN_STANDARD_ERRORS = 1.5
CLEAR_STANDARD_ERRORS = 2.0  # A difference that stops a trial early.
CHANCE_STANDARD_ERRORS = 3.0  # Several candidates are tested against chance.
STAGE_DIVISORS = (4, 2)  # A trial may stop after these parts of its images.
MIN_STAGE_CLASS_SIZE = 12  # In images.


class OutOfFoldPredictions(NamedTuple):
    """Calibrated logits for the held-out samples at ``indices``, and their labels."""

    indices: np.ndarray
    logits: np.ndarray
    y: np.ndarray
    temperature: float

    @classmethod
    def from_logits(cls, indices: np.ndarray, logits: np.ndarray, y: np.ndarray) -> Self:
        temperature = fit_temperature(logits, y)
        return cls(indices, logits / temperature, y, temperature)

    @property
    def error(self) -> float:
        return float(np.mean(self.logits.argmax(axis=1) != self.y))

    @property
    def true_probabilities(self) -> np.ndarray:
        """The probability that each sample's own class gets."""
        return softmax(self.logits, axis=1)[np.arange(len(self.y)), self.y]

    @property
    def chance_error(self) -> float:
        """The error of always predicting the largest class."""
        return float(1 - np.bincount(self.y).max() / len(self.y))

    def select_shared(self, other: OutOfFoldPredictions) -> Self:
        """Return the predictions for the samples that ``other`` has too."""
        mask = np.isin(self.indices, other.indices)
        return self._replace(indices=self.indices[mask], logits=self.logits[mask], y=self.y[mask])


def measure_gain(
    challenger: OutOfFoldPredictions, incumbent: OutOfFoldPredictions
) -> tuple[float, float]:
    """Return the mean paired gain in the probability of the true class, and its standard error."""
    challenger, incumbent = challenger.select_shared(incumbent), incumbent.select_shared(challenger)
    gains = challenger.true_probabilities - incumbent.true_probabilities
    return float(gains.mean()), float(gains.std() / np.sqrt(len(gains)))


def is_significantly_better(
    challenger: OutOfFoldPredictions,
    incumbent: OutOfFoldPredictions,
    min_gain: float = MIN_GAIN,
    min_standard_errors: float = MIN_STANDARD_ERRORS,
) -> bool:
    """Apply a paired test to the probabilities of the true classes."""
    gain, standard_error = measure_gain(challenger, incumbent)
    return gain > max(min_gain, min_standard_errors * standard_error)


def is_clearly_better(challenger: OutOfFoldPredictions, incumbent: OutOfFoldPredictions) -> bool:
    """Return whether more images are unlikely to reverse the result."""
    return is_significantly_better(challenger, incumbent, MIN_GAIN, CLEAR_STANDARD_ERRORS)


def is_better_than_chance(predictions: OutOfFoldPredictions) -> bool:
    """Return whether ``predictions`` are better than the frequencies of the classes."""
    counts = np.bincount(predictions.y, minlength=predictions.logits.shape[1])
    logits = np.broadcast_to(np.log(counts + 1e-9), predictions.logits.shape)
    chance = predictions._replace(logits=logits)
    return is_significantly_better(predictions, chance, MIN_GAIN, CHANCE_STANDARD_ERRORS)


def is_backbone_beneficial(
    backbone: OutOfFoldPredictions,
    base: OutOfFoldPredictions,
    min_standard_errors: float = MIN_STANDARD_ERRORS,
) -> bool:
    """Return whether a backbone is better than the base features, alone or combined with them."""
    backbone, base = backbone.select_shared(base), base.select_shared(backbone)
    combined = base._replace(logits=base.logits + backbone.logits)
    return any(
        is_significantly_better(challenger, base, MIN_BACKBONE_GAIN, min_standard_errors)
        for challenger in ([backbone, combined] if combined.error < base.error else [backbone])
    )


type _Method = Callable[[CandidateEvaluator, Candidate], OutOfFoldPredictions]


def _cache_results(method: _Method) -> _Method:
    """Cache in the instance, since `functools.cache` would keep the training data alive."""

    @wraps(method)
    def get_result(evaluator: CandidateEvaluator, candidate: Candidate) -> OutOfFoldPredictions:
        if (key := (method, candidate)) not in evaluator.results:
            evaluator.results[key] = method(evaluator, candidate)
        return evaluator.results[key]

    return get_result


class CandidateEvaluator:
    """Cross-validates linear probes on up to ``max_image_count`` training images.

    The folds keep related images together. The evaluator is false if no image can be held out.
    """

    def __init__(self, data: TrainingData, max_image_count: int) -> None:
        self.data, graphs = data, data.graphs
        y, train = graphs.class_indices()[1], np.flatnonzero(graphs.in_split(TRAIN))
        order, labels = np.random.default_rng(0).permutation(train), np.unique(y[train])
        class_size = max(MAX_FOLD_COUNT, max_image_count // len(labels))
        self.indices = np.sort(np.concatenate([order[y[order] == k][:class_size] for k in labels]))
        self.y, self.group_ids = y[self.indices], graphs.split_group_ids[self.indices]
        self.folds = np.full(len(self.indices), -1)  # -1 is never held out.
        for fold_count in range(MAX_FOLD_COUNT, 1, -1):
            with suppress(ValueError):
                self.folds = assign_folds(self.y, self.group_ids, fold_count, 0)
                break
        self.results: dict[tuple[_Method, Candidate], OutOfFoldPredictions] = {}

    def __len__(self) -> int:
        """Return the number of images that are held out."""
        return int(np.count_nonzero(self.folds >= 0))

    @cached_property
    def early_stages(self) -> list[CandidateEvaluator]:
        """Evaluators of nested subsets of the images, the smallest first. There may be none."""
        sizes = (len(self.indices) // divisor for divisor in STAGE_DIVISORS)
        min_size = MIN_STAGE_CLASS_SIZE * len(np.unique(self.y))
        stages = (CandidateEvaluator(self.data, size) for size in sizes if size >= min_size)
        return [stage for stage in stages if 2 * len(stage) >= min_size]

    def evaluate(self, candidate: Candidate) -> OutOfFoldPredictions:
        """Score ``candidate`` by the probe that is most like it."""
        if candidate.model == MIL_MODEL:
            return self.evaluate_bags(candidate)
        if candidate.settings.pretrained:
            return self.evaluate_probe(candidate)
        return self.evaluate_regions(candidate)

    def select_better(self, incumbent: Candidate, challenger: Candidate) -> Candidate:
        """Return the better candidate, as soon as that is clear."""
        for stage in self.early_stages:
            results = stage.evaluate(challenger), stage.evaluate(incumbent)
            if is_clearly_better(*results):
                return challenger
            if sum(measure_gain(*results)) < MIN_GAIN:
                return incumbent
        gain, _ = measure_gain(self.evaluate(challenger), self.evaluate(incumbent))
        return challenger if gain > 0 else incumbent

    def has_error_within(self, candidate: Candidate, max_error: float) -> bool:
        """Return whether the error is at most ``max_error``. Stop early if it is far above."""
        for stage in self.early_stages:
            # Fewer training images may double the error.
            margin = CLEAR_STANDARD_ERRORS * math.sqrt(max_error / len(stage))
            if stage.evaluate(candidate).error > 2 * max_error + margin:
                return False
        return self.evaluate(candidate).error <= max_error

    def may_gain_from_backbone(self, candidate: Candidate) -> bool:
        """Return False if part of the images suffices to show that the backbone adds nothing."""
        for stage in self.early_stages:
            probe, regions = stage.evaluate(candidate), stage.evaluate_regions(candidate)
            if is_backbone_beneficial(probe, regions):
                break
            if is_clearly_better(regions, probe):
                return False
        return True

    @_cache_results
    def evaluate_probe(self, candidate: Candidate) -> OutOfFoldPredictions:
        """Probe the backbone's embeddings."""
        extractor = self.data.make_extractor(candidate.settings, candidate.projection_width)
        assert extractor is not None
        if extractor.config.scale:  # The plan reuses the graphs, which cost little beside windows.
            x = self._build_sample(candidate).arrays.embeddings
        else:
            x = self.data.compute_embeddings(candidate.settings, extractor, self.indices)
        return self.evaluate_features(x, is_embedding=True)

    @_cache_results
    def evaluate_regions(self, candidate: Candidate) -> OutOfFoldPredictions:
        """Probe the mean and the spread of the regions' own features."""
        settings = candidate.settings.changed(backbone=None)
        if settings == self.data.graphs.settings:
            candidate = Candidate(candidate.model, settings)
        graphs = self._build_sample(candidate)
        columns = graphs.arrays.x[:, : graphs.layout.base_feature_count]
        parts = np.split(columns, graphs.offsets[0, 1:-1])
        x = np.array([np.r_[part.mean(axis=0), part.std(axis=0)] for part in parts])
        return self.evaluate_features(x, is_embedding=False)

    @_cache_results
    def evaluate_bags(self, candidate: Candidate) -> OutOfFoldPredictions:
        """Probe the soft maxima of the regions' backbone features, or else of their own."""
        features = pool_regions(self._build_sample(candidate), self.y, self._training_masks)
        return self._cross_validate(list(features))

    def evaluate_features(self, x: np.ndarray, *, is_embedding: bool) -> OutOfFoldPredictions:
        """Cross-validate a linear probe on ``x``, which has a row for each of `indices`."""
        return self._cross_validate([x] * len(self._training_masks), is_embedding=is_embedding)

    @property
    def _training_masks(self) -> np.ndarray:
        return self.folds != np.unique(self.folds[self.folds >= 0])[:, None]

    def _cross_validate(
        self, fold_features: list[np.ndarray], *, is_embedding: bool = False
    ) -> OutOfFoldPredictions:
        """Fit a probe to each fold's features, which have a row for every image."""
        logits, is_held_out = np.zeros((len(self.y), self.y.max() + 1)), self.folds >= 0
        for x, mask in zip(fold_features, self._training_masks, strict=True):
            training = x[mask], self.y[mask], self.group_ids[mask]
            matrix = fit_linear_probe(*training, logits.shape[1], is_embedding=is_embedding)
            logits[~mask] = x[~mask].astype(np.float32) @ matrix[:-1] + matrix[-1]
        return OutOfFoldPredictions.from_logits(
            self.indices[is_held_out], logits[is_held_out], self.y[is_held_out]
        )

    def _build_sample(self, candidate: Candidate) -> GraphSet:
        extractor = self.data.make_extractor(candidate.settings, candidate.projection_width)
        return self.data.build_sample(candidate.settings, extractor, self.indices)
