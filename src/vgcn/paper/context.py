"""The data sets and training runs that the experiments share. Results are cached on disk."""

import json
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from vgcn.classifier import VGCNClassifier
from vgcn.datasets.load import load_dataset
from vgcn.datasets.samples import TEST, Dataset
from vgcn.graphs.fingerprint import DatasetFingerprint
from vgcn.nn.registry import get_model_spec
from vgcn.runs.classification import run_classification
from vgcn.runs.data import TEST_FRACTION
from vgcn.runs.run_directory import METRICS_FILE
from vgcn.storage.files import write_json

DATASET_TITLES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST", "cifar10": "CIFAR-10"}
QUICK_IMAGE_COUNT = 600
QUICK_EPOCHS = 2
PROBE_IMAGE_COUNT = 1024


class Run(NamedTuple):
    directory: Path
    metrics: dict[str, Any]
    planned_epochs: int | None  # The length of the full schedule, if the time limit shortened it.

    def __str__(self) -> str:
        suffix = (
            f" ({self.metrics['epochs']} of {self.planned_epochs} epochs)"
            if self.planned_epochs
            else ""
        )
        return f"{100 * self.metrics['test_accuracy']:.2f}{suffix}"


@dataclass
class ExperimentContext:
    """The options and caches of one `vgcn reproduce` command.

    ``sources`` maps data set names to paths. With ``quick``, nothing is downloaded by default.
    ``minutes`` is the approximate time limit of one training run.
    """

    output_directory: Path
    sources: dict[str, str]
    quick: bool
    minutes: float
    device: str
    log_progress: Callable[[str], None]
    _datasets: dict[str, Dataset] = field(default_factory=dict)

    @property
    def dataset_names(self) -> list[str]:
        requested = [name for name in DATASET_TITLES if name in self.sources]
        return requested or (["digits"] if self.quick else list(DATASET_TITLES))

    @property
    def primary_dataset(self) -> str:
        """The data set of the experiments that use only one."""
        return "fashion-mnist" if "fashion-mnist" in self.dataset_names else self.dataset_names[0]

    def get_dataset(self, name: str) -> Dataset:
        if name not in self._datasets:
            dataset = load_dataset(self.sources.get(name, name))
            self._datasets[name] = (
                sample_dataset(dataset, QUICK_IMAGE_COUNT) if self.quick else dataset
            )
        return self._datasets[name]

    def _compute_cache_key(self, *arguments: object) -> str:
        return blake2b(json.dumps([self.quick, arguments]).encode(), digest_size=4).hexdigest()

    def load_or_compute[T](
        self, cache_name: str, name: str, arguments: object, function: Callable[[], T]
    ) -> T:
        """Return ``function()`` for data set ``name``, cached as JSON, so tuples become lists."""
        key = self._compute_cache_key(cache_name, self.sources.get(name, name), arguments)
        path = self.output_directory / "runs" / f"{cache_name}-{name}-{key}.json"
        if not path.exists():
            self.log_progress(f"{cache_name}, {name}: {arguments}")
            write_json(path, function())
        return json.loads(path.read_bytes())

    def train_model(
        self, name: str, model: str, split: str = "auto", folds: int | None = None, **options: Any
    ) -> Run:
        """Train ``model`` on data set ``name``, unless the run is cached.

        ``options`` holds graph settings, ``preset`` and ``epochs``. Without ``epochs``, the model's
        default schedule is shortened to fit in ``minutes``.
        """
        classifier = VGCNClassifier(model, device=self.device, **options)
        planned_epochs = None
        if self.quick:
            classifier.set_params(epochs=QUICK_EPOCHS)
        elif "epochs" not in options:
            planned_epochs, epoch_seconds = self.load_or_compute(
                "pace",
                name,
                [model, options],
                lambda: _estimate_schedule(classifier, self.get_dataset(name)),
            )
            classifier.set_params(
                epochs=min(planned_epochs, max(1, int(60 * self.minutes / epoch_seconds)))
            )
        # The key uses the resolved settings, so experiments with equivalent options share a run.
        settings = classifier.training_settings(self.get_dataset(name)).to_json()
        key = self._compute_cache_key(
            self.sources.get(name, name),
            split,
            folds,
            settings,
            (classifier.preset, classifier.epochs),
        )
        directory = self.output_directory / "runs" / f"{model}-{name}-{key}"
        if not (directory / METRICS_FILE).exists():
            self.log_progress(f"{model}, {name}: {options | {'epochs': classifier.epochs}}")
            run_classification(
                classifier, self.get_dataset(name), directory, split=split, folds=folds
            )
        metrics = json.loads((directory / METRICS_FILE).read_bytes())
        is_truncated = planned_epochs and metrics["epochs"] == classifier.epochs < planned_epochs
        return Run(directory, metrics, planned_epochs if is_truncated else None)


def sample_dataset(dataset: Dataset, count: int) -> Dataset:
    return dataset.select(np.random.default_rng(0).permutation(len(dataset.y)) < count)


def measure_seconds(function: Callable[[], object], repeat_count: int = 2) -> float:
    """Return the minimum time of ``repeat_count`` calls, which excludes JIT compilation."""
    return min(timeit.repeat(function, number=1, repeat=repeat_count))


def _estimate_schedule(classifier: VGCNClassifier, dataset: Dataset) -> tuple[int, float]:
    """Return the model's default epoch count and the seconds per epoch, including validation."""
    subset, probe = sample_dataset(dataset, PROBE_IMAGE_COUNT), clone(classifier)
    graphs = probe.training_graphs(subset.images)
    probe.set_params(epochs=1, flips="none")
    seconds_per_image = measure_seconds(
        lambda: probe.fit(graphs, subset.y, images=subset.images)
    ) / len(graphs)

    test_count = np.count_nonzero(dataset.splits == TEST) or TEST_FRACTION * len(dataset.y)
    train_and_validation_count = len(dataset.y) - test_count
    train_count = round(train_and_validation_count * (1 - classifier.validation_fraction))
    mean_node_count = len(graphs.arrays.x) / len(graphs)
    fingerprint = DatasetFingerprint(
        train_count, graphs.layout, mean_node_count, graphs.max_image_area
    )
    _, recipe = get_model_spec(classifier.model).make_hyperparameters(
        fingerprint, classifier.preset
    )
    return recipe.epochs, seconds_per_image * train_and_validation_count
