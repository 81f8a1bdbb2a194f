"""From a chosen model and graph settings to a whole plan."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vgcn.augmentation.flips import choose_symmetries
from vgcn.augmentation.symmetry import FLIP_BITS, describe_symmetries, list_symmetries
from vgcn.datasets.samples import TRAIN, VAL
from vgcn.graphs.fingerprint import DatasetFingerprint, compute_fingerprint
from vgcn.graphs.graphset import GraphSet
from vgcn.io.value_ranges import MAX_OVERSHOOT
from vgcn.nn.hardware import fork_seeded_rng
from vgcn.nn.kernels import memory
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.models import MIL_MODEL
from vgcn.settings.plan import Plan
from vgcn.settings.training import NO_AUGMENTATION
from vgcn.training.data import TrainingData
from vgcn.training.distributed import broadcast_from_rank_zero
from vgcn.training.exemplars import find_exemplars
from vgcn.training.fitting import describe_inputs, initialize_network
from vgcn.training.request import TrainingRequest

PROJECTION_WIDTH = 96
EXEMPLAR_RATE_FACTOR = 0.25  # At its usual learning rate, a network could lose its exemplars.
REQUESTED = "It was requested."


class Candidate(NamedTuple):
    """A classifier that a plan may choose."""

    model: str
    settings: GraphSettings

    @property
    def projection_width(self) -> int:
        """Only a multiple-instance network reads the backbone's features of single regions."""
        config = self.settings.pretrained
        return (
            min(PROJECTION_WIDTH, config.feature_width) if config and self.model == MIL_MODEL else 0
        )


def make_plan(
    model: str,
    settings: GraphSettings,
    fingerprint: DatasetFingerprint,
    request: TrainingRequest,
    reasons: dict[str, str],
) -> Plan:
    """Return a plan with the model's default hyperparameters, overridden by the user's."""
    architecture, recipe = request.get_model_spec(model).make_hyperparameters(
        fingerprint, request.preset
    )
    options = (
        request.recipe_options if request.augment else NO_AUGMENTATION | request.recipe_options
    )
    if settings.has_custom_features:  # How these change with the image is unknown.
        if options.get("flips", "none") not in ("none", "auto"):
            raise ValueError("Custom features cannot be flipped. Leave flips out.")
        options = options | NO_AUGMENTATION
    overrides = (
        f", except the requested {', '.join(request.recipe_options)}"
        if request.recipe_options
        else ""
    )
    reason = (
        f"These are the {request.preset} defaults of {model} for {fingerprint.graph_count:,} "
        f"training graphs of about {fingerprint.mean_node_count:,.0f} regions{overrides}."
    )
    return Plan(
        task=request.task,
        model=model,
        settings=settings,
        architecture=architecture,
        recipe=replace(recipe, **options),
        projection_width=fingerprint.backbone_width,
        reasons=reasons | {"recipe": reason},
    )


def complete_classification_plan(
    candidate: Candidate,
    data: TrainingData,
    reasons: dict[str, str],
    *,
    uses_validation: bool = True,
) -> Plan:
    """Decide the recipe and the augmentation of ``candidate``, from its graphs."""
    request, settings = data.request, candidate.settings
    graphs = data.build_graphs(settings, data.make_extractor(settings, candidate.projection_width))
    graphs = graphs if uses_validation else graphs.merge_validation_into_training()
    plan = make_plan(candidate.model, settings, compute_fingerprint(graphs), request, reasons)
    recipe, reasons = plan.recipe, plan.reasons
    reasons.setdefault("validation", describe_validation(graphs))
    if data.images is None or not _can_distort(describe_inputs(settings, graphs, request)):
        recipe = replace(recipe, resegment=0.0)
    if uses_exemplars := bool(plan.projection_width and find_exemplars(graphs, request.seed)):
        reasons["exemplars"] = (
            "Some regions match only one class's images, so training starts from them."
        )
        if "learning_rate" not in request.recipe_options:
            recipe = replace(recipe, learning_rate=EXEMPLAR_RATE_FACTOR * recipe.learning_rate)
    plan = replace(
        plan, recipe=recipe, uses_validation=uses_validation, uses_exemplars=uses_exemplars
    )
    if recipe.flips != "auto":
        reasons["symmetries"] = f"The recipe has flips={recipe.flips!r}."
        return replace(plan, symmetries=list_symmetries(FLIP_BITS[recipe.flips]))
    y, indices = graphs.class_indices()[1], np.flatnonzero(graphs.in_split(TRAIN))
    with fork_seeded_rng(request.seed, request.hardware.device), memory.trim_pool_on_exit():
        network = initialize_network(plan, graphs, request)
        symmetries = broadcast_from_rank_zero(
            lambda: choose_symmetries(network, graphs, y, indices, request.hardware)
        )
    reasons["symmetries"] = (
        f"These flips keep held-out images in their class: {describe_symmetries(symmetries)}."
    )
    return replace(plan, symmetries=symmetries)


def describe_validation(graphs: GraphSet) -> str:
    count = len(np.unique(graphs.identities[graphs.in_split(VAL)]))
    return f"{count:,} distinct image(s) are held out of training for validation."


def _can_distort(settings: GraphSettings) -> bool:
    """A distorted image would lose its mask or the user's regions, and any values beyond white."""
    pixel_format = settings.pixel_format
    assert pixel_format is not None
    is_masked = settings.mask or pixel_format.needs_mask or settings.own_regions
    exceeds_white = max(pixel_format.peak_quantiles or [0]) > 1 + MAX_OVERSHOOT
    return not (is_masked or pixel_format.stretch_ranges or exceeds_white)
