"""Every model by name, with its task, solver, network and defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial

from torch import nn

from vgcn.graphs.fingerprint import DatasetFingerprint
from vgcn.nn import baselines, defaults
from vgcn.nn.defaults import PRESETS, Hyperparameters
from vgcn.nn.models.corrected import CorrectedNetwork
from vgcn.nn.models.gcn4 import GCN4
from vgcn.nn.models.geo import Geo
from vgcn.nn.models.graph_unet import GraphUNet
from vgcn.nn.models.hgnn import HGNN
from vgcn.nn.models.instance_unet import make_instance_network
from vgcn.nn.models.mil import TopKMILNetwork
from vgcn.nn.models.multi_hop import MultiHopKernelClassifier
from vgcn.nn.models.network import Network
from vgcn.nn.models.pyg_adapter import PyGModelAdapter
from vgcn.nn.models.sgcn import SGCN
from vgcn.nn.models.table2 import Table2
from vgcn.nn.models.wavemesh import WaveMesh
from vgcn.settings.checks import check_choice
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.models import (
    CORRECTED_MODEL,
    DEFAULT_MODEL,
    INSTANCE_MODEL,
    KERNEL_MODEL,
    MIL_MODEL,
    PROBE_MODEL,
    SPECTRAL_MODEL,
    UNET_MODEL,
    ModelLike,
)
from vgcn.settings.option_format import format_flag
from vgcn.settings.plan import CLASSIFICATION, SEGMENTATION

TUNED_PRESETS = ("balanced", "best")  # The authors' recipe, and our tuning of it.


class Solver(Enum):
    GRADIENT_DESCENT = auto()
    KERNEL_RIDGE = auto()
    LINEAR_PROBE = auto()


@dataclass(frozen=True)
class ModelSpec:
    """An entry of the registry.

    Attributes:
        make_network: From the feature count, the class count and the plan's architecture. None
            if the model is only a linear probe.
        make_settings: From the image area and the preset. Segmenters size regions by the labels.
        stored_keys: The key in model files of each argument, parameter, buffer or submodule of
            the network whose name differs from it.
    """

    make_network: Callable[..., Network] | None
    make_settings: Callable[[int, str], GraphSettings] = defaults.make_paper_settings
    make_hyperparameters: Callable[[DatasetFingerprint, str], Hyperparameters] = (
        defaults.make_paper_hyperparameters
    )
    presets: tuple[str, ...] = ("balanced",)
    task: str = CLASSIFICATION
    solver: Solver = Solver.GRADIENT_DESCENT
    stored_keys: dict[str, str] = field(default_factory=dict)


MODELS = {
    DEFAULT_MODEL: ModelSpec(
        Geo, defaults.make_geo_settings, defaults.make_geo_hyperparameters, PRESETS
    ),
    "vgcn-gat": ModelSpec(Table2),
    "vgcn-gcn": ModelSpec(partial(Table2, attention=False)),
    "hgnn": ModelSpec(HGNN, baselines.make_hgnn_settings, baselines.make_hgnn_hyperparameters),
    "sgcn": ModelSpec(
        SGCN, baselines.make_sgcn_settings, baselines.make_sgcn_hyperparameters, TUNED_PRESETS
    ),
    "sgcn-grid": ModelSpec(
        SGCN, baselines.make_grid_settings, baselines.make_sgcn_hyperparameters, TUNED_PRESETS
    ),
    "gcn4": ModelSpec(
        GCN4,
        baselines.make_benchmark_settings,
        baselines.make_benchmark_hyperparameters,
        TUNED_PRESETS,
    ),
    "togl": ModelSpec(
        partial(GCN4, topological=True),
        baselines.make_benchmark_settings,
        baselines.make_benchmark_hyperparameters,
        TUNED_PRESETS,
    ),
    "wavemesh": ModelSpec(
        WaveMesh, baselines.make_wavemesh_settings, baselines.make_wavemesh_hyperparameters
    ),
    MIL_MODEL: ModelSpec(
        TopKMILNetwork,
        defaults.make_mil_settings,
        defaults.make_mil_hyperparameters,
        PRESETS,
        stored_keys={
            "channel_count": "channels",
            "backbone_width": "pretrained",
            "top_k": "attended",
        },
    ),
    PROBE_MODEL: ModelSpec(
        None,
        defaults.make_geo_settings,
        presets=PRESETS,
        solver=Solver.LINEAR_PROBE,
    ),
    UNET_MODEL: ModelSpec(
        GraphUNet,
        make_hyperparameters=defaults.make_unet_hyperparameters,
        presets=PRESETS,
        task=SEGMENTATION,
        stored_keys={
            "backbone_width": "pretrained",
            "stem": "first",
            "widening_blocks": "widen",
            "encoder_blocks": "down",
            "reductions": "narrow",
            "decoder_blocks": "up",
            "backbone_input": "entry",
        },
    ),
    INSTANCE_MODEL: ModelSpec(
        make_instance_network,
        make_hyperparameters=defaults.make_instance_hyperparameters,
        presets=PRESETS,
        task=SEGMENTATION,
    ),
    KERNEL_MODEL: ModelSpec(
        MultiHopKernelClassifier,
        make_hyperparameters=defaults.make_kernel_hyperparameters,
        presets=PRESETS,
        task=SEGMENTATION,
        solver=Solver.KERNEL_RIDGE,
        stored_keys={
            "channel_count": "channels",
            "propagated_count": "averaged",
            "subspace_widths": "views",
            "landmark_count": "landmarks",
            "mean": "centre",
            "subspace_weights": "blend",
        },
    ),
}
# The same network and solver, on nodes that are single pixels without edges.
MODELS[SPECTRAL_MODEL] = replace(
    MODELS[KERNEL_MODEL], make_hyperparameters=defaults.make_paper_hyperparameters
)


def get_stored_model_spec(model: ModelLike, task: str) -> ModelSpec:
    """Return the entry of a model in a file, which may be one that no estimator trains."""
    if model == CORRECTED_MODEL:
        return ModelSpec(_make_corrected_network, task=SEGMENTATION)
    return get_model_spec(model, task)


def _make_corrected_network(
    feature_count: int, class_count: int, prior: dict, correction: dict
) -> CorrectedNetwork:
    make_prior = get_stored_model_spec(prior["model"], SEGMENTATION).make_network
    assert make_prior
    return CorrectedNetwork(
        make_prior(feature_count, prior["class_count"], **prior["architecture"]),
        MultiHopKernelClassifier(feature_count, class_count, **correction),
    )


def get_model_spec(model: ModelLike, task: str = CLASSIFICATION) -> ModelSpec:
    """Return the entry of a model of ``task``, or make one for the user's network.

    A user's classifier gets the paper's graphs and recipe, and a segmenter the graph U-Net's.
    """
    if isinstance(model, nn.Module):
        raise ValueError(
            "model must be the network's class, or a function of (features, classes) that makes "
            "it, not an instance."
        )
    if not callable(model):
        names = [
            name for name, spec in MODELS.items() if spec.task == task or name == DEFAULT_MODEL
        ]
        name = check_choice(format_flag("model"), model, names)
        return MODELS[name if MODELS[name].task == task else UNET_MODEL]
    if task == CLASSIFICATION:
        return ModelSpec(partial(PyGModelAdapter, model))
    return ModelSpec(
        partial(PyGModelAdapter, model, is_per_node=True),
        make_hyperparameters=lambda *arguments: Hyperparameters(
            {}, defaults.make_unet_hyperparameters(*arguments).recipe
        ),
        presets=PRESETS,
        task=SEGMENTATION,
    )
