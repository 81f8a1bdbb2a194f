"""Graph settings and training plans of the baselines: the authors', except for preset ``best``."""

from dataclasses import replace

from vgcn.graphs.fingerprint import DatasetFingerprint
from vgcn.nn.defaults import Hyperparameters
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.training import Recipe

MAX_NODES = 64 * 64  # The limit for methods that produce about one node per pixel.
LARGE_GRAPH_NODES = 256  # At this size epochs are slow, so smaller batches are more efficient.


def _get_colour_arguments(fingerprint: DatasetFingerprint) -> dict[str, int]:
    return {"colours": fingerprint.layout.channels if fingerprint.layout.is_plain else 0}


def make_hgnn_settings(pixel_count: int, preset: str) -> GraphSettings:
    return GraphSettings(n_segments=75, method="slico", compactness=10, edges="rag")


def make_hgnn_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    return Hyperparameters({}, Recipe(epochs=100, batch_size=32, patience=100))


def make_sgcn_settings(pixel_count: int, preset: str) -> GraphSettings:
    return GraphSettings(n_segments=75, method="slic", compactness=25, edges="knn")


def make_grid_settings(pixel_count: int, preset: str) -> GraphSettings:
    return GraphSettings(n_segments=min(pixel_count, MAX_NODES), method="grid")


def make_sgcn_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    recipe = Recipe(epochs=100, batch_size=64, learning_rate=0.0005, patience=None)
    if preset == "best":  # The authors' default arguments score far below their published result.
        architecture = {"width": 64, "filters": 16, "dropout": 0}
        batch_size = 64 if fingerprint.mean_node_count < LARGE_GRAPH_NODES else 16
        tuned = replace(recipe, batch_size=batch_size, learning_rate=0.002, decay=True)
        return Hyperparameters(_get_colour_arguments(fingerprint) | architecture, tuned)
    return Hyperparameters(_get_colour_arguments(fingerprint), recipe)


def make_benchmark_settings(pixel_count: int, preset: str) -> GraphSettings:
    """Return the graph settings of Dwivedi et al., "Benchmarking Graph Neural Networks"."""
    region_count, compactness = (75, 25) if pixel_count < 32 * 32 else (150, 10)
    return GraphSettings(
        n_segments=region_count, method="slic", compactness=compactness, edges="knn"
    )


def make_benchmark_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    # The authors' schedule needs many epochs to lower the learning rate. Decay suits any count.
    if preset == "best":
        return Hyperparameters(
            {}, Recipe(epochs=100, batch_size=48, learning_rate=0.004, patience=None, decay=True)
        )
    return Hyperparameters({}, Recipe(epochs=1000, patience=None, halve_after=10))


def make_wavemesh_settings(pixel_count: int, preset: str) -> GraphSettings:
    return GraphSettings(n_segments=min(pixel_count, MAX_NODES), method="wavemesh", edges="rag")


def make_wavemesh_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    recipe = Recipe(
        epochs=30, batch_size=64, learning_rate=0.01, patience=None, drops=(1 / 2, 5 / 6)
    )
    return Hyperparameters(
        _get_colour_arguments(fingerprint)
        | {"widths": [32, 64, 128] if fingerprint.layout.channels > 1 else [32, 64]},
        recipe,
    )
