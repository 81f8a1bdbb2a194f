"""Whether a linear probe gets a first pass at half the resolution, and when that pass answers."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from vgcn.graphs.embeddings import can_embed_without_regions
from vgcn.planning.evaluation import CandidateEvaluator, OutOfFoldPredictions
from vgcn.settings.models import PROBE_MODEL
from vgcn.settings.plan import FirstPassSettings, Plan

MIN_HELD_OUT_COUNT = 300  # Fewer images cannot show that the passes rarely disagree.
MIN_PATCH_COUNT = 14  # Along a side of the full window.
MIN_CONFIDENCE = 0.95
MAX_DISAGREEMENT = 0.002  # The fraction of held-out images whose class the first pass may change.
# The first pass costs a quarter of the full one, so it must answer far more images than that.
MIN_ANSWERED_FRACTION = 0.5
MIN_FULL_CONFIDENT_FRACTION = 0.7  # The first pass is sure of fewer images than the full one.


def add_first_pass(plan: Plan, evaluator: CandidateEvaluator, full: OutOfFoldPredictions) -> Plan:
    """Return ``plan``, with a first pass if it saves time and keeps the classes in ``full``."""
    data = evaluator.data
    if not (
        plan.model == PROBE_MODEL
        and can_embed_without_regions(plan.settings)
        and data.can_rebuild
        and data.request.preset != "best"
        and not data.request.fine_tune
        and len(evaluator) >= MIN_HELD_OUT_COUNT
        and np.mean(_get_confidences(full) >= MIN_CONFIDENCE) >= MIN_FULL_CONFIDENT_FRACTION
    ):
        return plan
    extractor = data.open_extractor(plan.settings)
    patch_count = extractor.window_patch_count
    if extractor.backbone.side or patch_count % 2 or patch_count < MIN_PATCH_COUNT:
        return plan
    x = data.embed_whole_images(plan.settings, extractor, evaluator.indices, is_halved=True)
    first = evaluator.evaluate_features(x, is_embedding=True)
    confidences = _get_confidences(first)
    differs = first.logits.argmax(axis=1) != full.logits.argmax(axis=1)
    min_confidence = select_min_confidence(confidences, differs)
    is_answered = confidences >= min_confidence
    reason = (
        f"At half the resolution, a linear probe was sure of {is_answered.mean():.0%} of the "
        f"held-out images, and changed the class of {np.sum(is_answered & differs)}."
    )
    settings = FirstPassSettings(first.temperature, min_confidence)
    if is_answered.mean() < MIN_ANSWERED_FRACTION:
        return replace(plan, reasons=plan.reasons | {"first_pass": f"{reason} That is too few."})
    return replace(plan, first_pass=settings, reasons=plan.reasons | {"first_pass": reason})


def select_min_confidence(confidences: np.ndarray, differs: np.ndarray) -> float:
    """Return the lowest threshold at which the accepted images that differ are few enough."""
    rejected = np.sort(confidences[differs])[::-1][int(MAX_DISAGREEMENT * len(confidences)) :]
    return max(float(np.nextafter(rejected.max(initial=0), np.inf)), MIN_CONFIDENCE)


def _get_confidences(predictions: OutOfFoldPredictions) -> np.ndarray:
    return softmax(predictions.logits, axis=1).max(axis=1)
