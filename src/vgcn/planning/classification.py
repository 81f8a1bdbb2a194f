"""The plan of a classifier: its working size, backbone and model."""

from dataclasses import replace

import numpy as np

from vgcn.datasets.samples import TRAIN, VAL
from vgcn.graphs.build import estimate_median_area
from vgcn.graphs.set_builder import ImageSequence
from vgcn.io.sizes import MAX_TILE_PIXELS, sample_image_sizes
from vgcn.nn import defaults
from vgcn.planning.backbone_selection import NO_GAIN, TOO_LITTLE_DATA, BackboneSelection
from vgcn.planning.evaluation import (
    CandidateEvaluator,
    OutOfFoldPredictions,
    is_significantly_better,
)
from vgcn.planning.first_pass import add_first_pass
from vgcn.planning.hyperparameters import REQUESTED, Candidate, complete_classification_plan
from vgcn.planning.large_images import needs_detail, select_bag_backbone, select_detail
from vgcn.planning.large_sets import check_backbone_cost
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.models import DEFAULT_MODEL, MIL_MODEL, PROBE_MODEL
from vgcn.settings.plan import Plan
from vgcn.training.data import TrainingData
from vgcn.training.request import TrainingRequest

# Working sizes of a large picture, in pixels: the first, and the last that is tested.
DOWNSCALED_SIZE = 448
MAX_WORKING_SIZE = 3584
# The images of a trial: of small pictures, of large ones, and once all are embedded.
TRIAL_SIZE = 400
LARGE_TRIAL_SIZE = 240
PROBE_TRIAL_SIZE = 1000
MIN_DETAIL_TRIAL_SIZE = 20
MAX_SOLVED_ERROR = 0.005  # Held-out errors that leave nothing to gain from a backbone.
# A linear probe needs no graph network if the regions' own features err this many times as often,
# and either it errs rarely, or there are too few images for a network to catch up.
PROBE_ERROR_RATIO = 3
MAX_PROBE_ERROR = 0.06
MIN_NETWORK_IMAGE_COUNT = 2000
MIN_VALIDATION_GROUPS = 3  # Fewer cannot weigh a network against a probe.


def select_initial_settings(images: ImageSequence, request: TrainingRequest) -> GraphSettings:
    """Return the settings of the first pass, which bring all images to one scale."""
    options = dict(request.graph_options)
    if not GraphSettings(**options).has_explicit_scale:
        sizes = sample_image_sizes(images)
        if sizes.pixel_size:
            options["mpp"] = sizes.pixel_size
        elif not (sizes.is_slide or "region_size" in options):
            options["working_size"] = (
                sizes.side if sizes.side <= defaults.LARGE_IMAGE_SIDE else DOWNSCALED_SIZE
            )
    area = estimate_median_area(images, GraphSettings(**options))
    # Only slides, which are not resized, are still so large.
    is_slide = (
        request.model == DEFAULT_MODEL and area > MAX_TILE_PIXELS and "working_size" not in options
    )
    spec = request.get_model_spec(MIL_MODEL if is_slide else request.model_name)
    return spec.make_settings(area, request.preset).changed(**options)


def select_classification_plan(data: TrainingData) -> Plan:
    request, graphs = data.request, data.graphs
    area, settings = data.median_image_area, graphs.settings
    if config := settings.pretrained:  # A model's settings describe unprojected patches.
        settings = replace(settings, pretrained=config.with_columns(config.feature_width))
    is_default = request.model == DEFAULT_MODEL
    is_bag = is_default and settings.region_size and area > defaults.LARGE_IMAGE_SIDE**2
    base = Candidate(MIL_MODEL if is_bag else request.model_name, settings)
    backbone = BackboneSelection(data)
    candidate = _select_candidate(base, data, backbone)

    is_changed = candidate.settings.changed(backbone=None) != settings.changed(backbone=None)
    reasons = {
        "settings": "More detail than the initial working size improved the held-out predictions."
        if is_changed
        else f"They follow from the options and from a median image of {area:,.0f} pixels.",
        "backbone": backbone.reason,
        "model": REQUESTED
        if not is_default
        else "The images are large, so a few regions may decide their class."
        if candidate.model == MIL_MODEL
        else "It is the default classifier.",
    }
    if candidate.settings.pretrained:
        return _plan_with_probe(candidate, data, reasons)
    if candidate.model == PROBE_MODEL:
        raise ValueError(f"{PROBE_MODEL} needs a backbone. Choose one, or another model.")
    return complete_classification_plan(candidate, data, reasons)


def _select_candidate(
    base: Candidate, data: TrainingData, backbone: BackboneSelection
) -> Candidate:
    """Test a backbone and, for downscaled pictures, more detail. Return the best candidate."""
    is_downscaled = (
        data.is_resizable and data.can_rebuild and base.settings.working_size == DOWNSCALED_SIZE
    )
    side = sample_image_sizes(data.images).side if is_downscaled and data.images is not None else 0
    # Fine-tuning needs the backbone to see whole images, at one size.
    is_downscaled = side > defaults.LARGE_IMAGE_SIDE and not data.request.fine_tune
    is_large = is_downscaled or base.model == MIL_MODEL
    needs_trial = backbone.is_optional or is_downscaled
    evaluator = (
        CandidateEvaluator(data, LARGE_TRIAL_SIZE if is_large else TRIAL_SIZE)
        if needs_trial
        else None
    )
    if not evaluator:
        if backbone.is_optional:
            backbone.decline(TOO_LITTLE_DATA)
        return backbone.add_to_candidate(base) or base
    if base.model == MIL_MODEL:
        return select_bag_backbone(base, evaluator, backbone) if backbone.name else base
    if (
        is_downscaled
        and len(evaluator) >= MIN_DETAIL_TRIAL_SIZE
        and needs_detail(base, evaluator, backbone)
    ):
        return select_detail(base, min(side, MAX_WORKING_SIZE), evaluator, backbone)

    if backbone.is_optional and evaluator.evaluate(base).error <= MAX_SOLVED_ERROR:
        backbone.decline(NO_GAIN)
    if (challenger := backbone.add_to_candidate(base)) and backbone.is_optional:
        if evaluator.may_gain_from_backbone(challenger):
            backbone.decide(evaluator.evaluate(challenger), evaluator.evaluate(base))
        else:
            backbone.decline(NO_GAIN)
        if backbone.name:
            check_backbone_cost(challenger, evaluator, backbone)
    return challenger if challenger and backbone.name else base


def _plan_with_probe(candidate: Candidate, data: TrainingData, reasons: dict[str, str]) -> Plan:
    """Calibrate the backbone's linear probe, and decide whether a graph network joins it."""
    graphs, settings = data.graphs, candidate.settings
    may_skip_network = candidate.model == DEFAULT_MODEL and not data.request.needs_gradient_descent
    group_count = len(np.unique(graphs.split_group_ids[graphs.in_split(VAL)]))
    uses_validation = not (
        may_skip_network and graphs.groups is not None and group_count < MIN_VALIDATION_GROUPS
    )
    data.build_graphs(settings, data.make_extractor(settings, candidate.projection_width))
    if not uses_validation:
        reasons["validation"] = (
            f"{group_count} group(s) are too few to validate on, so they are trained on."
        )
        data = data.with_splits(np.asarray(graphs.merge_validation_into_training().splits))
    evaluator = CandidateEvaluator(data, PROBE_TRIAL_SIZE)
    probe = evaluator.evaluate_probe(candidate) if evaluator else None
    if may_skip_network and probe is None:
        candidate = Candidate(PROBE_MODEL, settings)
        reasons["model"] = "There are too few images for a network."
    elif may_skip_network and probe:
        regions = evaluator.evaluate_regions(candidate)
        reasons["model"] = (
            f"A linear probe had {probe.error:.1%} held-out errors on the backbone's features, and "
            f"{regions.error:.1%} on the regions' own."
        )
        if not _needs_network(probe, regions, candidate, data):
            candidate = Candidate(PROBE_MODEL, settings)
    if candidate.model == PROBE_MODEL:
        uses_validation = False
        reasons["validation"] = "A linear probe alone needs none, so it is trained on."
    plan = complete_classification_plan(candidate, data, reasons, uses_validation=uses_validation)
    if probe is None:
        return plan
    return add_first_pass(replace(plan, probe_temperature=probe.temperature), evaluator, probe)


def _needs_network(
    probe: OutOfFoldPredictions,
    regions: OutOfFoldPredictions,
    candidate: Candidate,
    data: TrainingData,
) -> bool:
    """Return whether a graph network on the regions' own features would add to the probe."""
    is_small = data.graphs.in_split(TRAIN).sum() < MIN_NETWORK_IMAGE_COUNT
    if is_small and candidate.settings.pretrained and candidate.settings.pretrained.scale:
        # A few large images leave too few for validation to weigh a network that adds nothing.
        logits = probe.logits + regions.logits
        combined = OutOfFoldPredictions.from_logits(probe.indices, logits, probe.y)
        return is_significantly_better(combined, probe)
    is_far_better = regions.error > PROBE_ERROR_RATIO * max(probe.error, 0.01)
    return not (is_far_better and (probe.error < MAX_PROBE_ERROR or is_small))
