"""The plan for large images: resized, in a backbone's windows, or as bags of regions.

The cheapest trials come first, and each decides whether a more expensive one can be of use.
"""

from vgcn.nn import defaults
from vgcn.planning.backbone_selection import NO_GAIN, BackboneSelection
from vgcn.planning.evaluation import (
    CandidateEvaluator,
    OutOfFoldPredictions,
    is_better_than_chance,
    is_clearly_better,
    is_significantly_better,
)
from vgcn.planning.hyperparameters import Candidate
from vgcn.settings.models import DEFAULT_MODEL, MIL_MODEL

# Held-out errors that leave nothing to gain: from more detail, and from a backbone for bags.
MAX_DETAIL_ERROR = 0.05
MAX_SOLVED_BAG_ERROR = 0.1
# The same if a few regions decide the class. The network then has far fewer errors than its probe.
MAX_LOCALISED_BAG_ERROR = 0.25
# A few regions decide the class if bags have under this fraction of the errors of whole images.
LOCALISED_ERROR_FRACTION = 0.6
# With this fraction of the errors of guessing, the cause may be too small to have shown.
NEAR_CHANCE_FRACTION = 0.5


def needs_detail(
    base: Candidate, evaluator: CandidateEvaluator, backbone: BackboneSelection
) -> bool:
    """Return whether the resized images have too many errors, with and without the backbone."""
    if evaluator.evaluate(base).error <= MAX_DETAIL_ERROR:
        return False
    whole = backbone.add_to_candidate(base)
    return not (whole and evaluator.has_error_within(whole, MAX_DETAIL_ERROR))


def select_bag_backbone(
    bag: Candidate, evaluator: CandidateEvaluator, backbone: BackboneSelection
) -> Candidate:
    """Return ``bag``, with the backbone if it is requested or beneficial."""
    predictions = evaluator.evaluate(bag)
    is_localised = _is_localised(predictions, [evaluator.evaluate_regions(bag)])
    solved_error = MAX_LOCALISED_BAG_ERROR if is_localised else MAX_SOLVED_BAG_ERROR
    if backbone.is_optional and predictions.error <= solved_error:
        backbone.decline(NO_GAIN)
    if (challenger := backbone.add_to_candidate(bag)) and backbone.is_optional:
        # The model is an ensemble of the network and a probe on the embeddings.
        parts = evaluator.evaluate(challenger), evaluator.evaluate_probe(challenger)
        backbone.decide(max(parts, key=lambda part: part.true_probabilities.mean()), predictions)
    return challenger if challenger and backbone.name else bag


def select_detail(
    base: Candidate, full_size: float, evaluator: CandidateEvaluator, backbone: BackboneSelection
) -> Candidate:
    """Return the best way to classify pictures that ``base`` downscales too far."""
    data, first_stage = evaluator.data, (*evaluator.early_stages, evaluator)[0]
    allows_bags = data.request.model == DEFAULT_MODEL and not data.has_given_size
    detailed = _resize_candidate(base, full_size)
    detailed = _make_bag(detailed) if allows_bags else detailed
    whole = backbone.add_to_candidate(base)
    if whole and is_clearly_better(first_stage.evaluate(whole), first_stage.evaluate(detailed)):
        return _select_windows(base, base, full_size, evaluator, backbone, allows_bags)

    resized, full = evaluator.evaluate(base), evaluator.evaluate_regions(detailed)
    unlocalised = [resized, full, *([first_stage.evaluate(whole)] if whole else [])]
    has_detail = is_significantly_better(full, resized)
    if allows_bags and _is_localised(evaluator.evaluate(detailed), unlocalised):
        return select_bag_backbone(detailed, evaluator, backbone)
    if allows_bags and not any(map(is_better_than_chance, unlocalised)):
        bag = select_bag_backbone(detailed, evaluator, backbone)
        if backbone.name:
            return bag

    best = base
    if backbone.name:
        incumbent = _resize_candidate(base, full_size) if has_detail else base
        best = _select_windows(base, incumbent, full_size, evaluator, backbone, allows_bags)
    predictions = evaluator.evaluate(best) if backbone.name or not has_detail else full
    if allows_bags and is_significantly_better(evaluator.evaluate(detailed), predictions):
        if backbone.is_optional:
            backbone.decline(NO_GAIN)
        return backbone.add_to_candidate(detailed) or detailed
    if backbone.name or not has_detail:
        return best
    return _select_working_size(base, full_size, full, evaluator)


def _is_localised(bag: OutOfFoldPredictions, others: list[OutOfFoldPredictions]) -> bool:
    """Return whether bags of regions are far better than each way to classify whole images."""
    return all(
        bag.error < LOCALISED_ERROR_FRACTION * other.error and is_significantly_better(bag, other)
        for other in others
    )


def _select_working_size(
    base: Candidate, full_size: float, full: OutOfFoldPredictions, evaluator: CandidateEvaluator
) -> Candidate:
    """Return ``base`` at the first doubled size that is about as good as ``full``."""
    size = base.settings.working_size or full_size
    while 1.4 * (size := 2 * size) < full_size:
        candidate = _resize_candidate(base, size)
        if not is_significantly_better(full, evaluator.evaluate(candidate)):
            return candidate
    return _resize_candidate(base, full_size)


def _select_windows(
    base: Candidate,
    incumbent: Candidate,
    full_size: float,
    evaluator: CandidateEvaluator,
    backbone: BackboneSelection,
    allows_bags: bool,
) -> Candidate:
    """Return the backbone on the resized image or in windows, or ``base`` if it is declined.

    Args:
        incumbent: ``base``, at a larger working size if that improves the regions' own features.
    """
    size = max(
        incumbent.settings.working_size or 0, min(full_size, 2 * (base.settings.working_size or 0))
    )
    enlarged = _resize_candidate(base, size)
    whole = backbone.add_to_candidate(base)
    windows = backbone.add_to_candidate(enlarged, uses_windows=True)
    if not (whole and windows):
        return base
    best = evaluator.select_better(whole, windows)
    if backbone.is_optional and not evaluator.may_gain_from_backbone(best):
        backbone.decline(NO_GAIN)
        return base
    predictions, regions = evaluator.evaluate(best), evaluator.evaluate_regions(best)
    if (
        allows_bags
        and best is windows
        and predictions.error >= NEAR_CHANCE_FRACTION * predictions.chance_error
    ):  # The same windows, so the backbone's features are in the cache.
        bag = _make_bag(windows)
        if is_significantly_better(evaluator.evaluate(bag), predictions):
            best, predictions = bag, evaluator.evaluate(bag)
    if backbone.is_optional:
        backbone.decide(predictions, regions, min_standard_errors=0)
    return best if backbone.name else base


def _resize_candidate(candidate: Candidate, size: float) -> Candidate:
    return Candidate(candidate.model, candidate.settings.changed(working_size=size))


def _make_bag(candidate: Candidate) -> Candidate:
    side = defaults.compute_mil_region_side((candidate.settings.working_size or 0) ** 2)
    return Candidate(MIL_MODEL, candidate.settings.changed(region_size=side))
