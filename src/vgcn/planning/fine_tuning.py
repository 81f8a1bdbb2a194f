"""Whether a plan fine-tunes its backbone, and for how long."""

import math
from dataclasses import replace
from typing import NamedTuple

from vgcn.graphs.fingerprint import compute_fingerprint
from vgcn.nn.registry import Solver
from vgcn.settings.option_format import format_flag
from vgcn.settings.plan import CLASSIFICATION, FineTuning, Plan
from vgcn.training.data import TrainingData


class Schedule(NamedTuple):
    step_count: int  # For a large set.
    image_batch_size: int
    window_batch_size: int


CPU_SCHEDULES = {
    "fast": Schedule(250, 8, 2),
    "balanced": Schedule(750, 8, 2),
    "best": Schedule(2000, 8, 2),
}
GPU_SCHEDULES = {
    "fast": Schedule(250, 32, 8),
    "balanced": Schedule(1000, 32, 8),
    "best": Schedule(2000, 32, 8),
}
MAX_EPOCHS = {"fast": 5, "balanced": 10, "best": 30}
LAYER_FRACTION = 1 / 3
RELATIVE_RATE = 0.005


def add_fine_tuning(plan: Plan, data: TrainingData) -> Plan:
    """Return ``plan`` with fine-tuning, if it is requested or for a `best` segmenter on a GPU."""
    request, config = data.request, plan.settings.pretrained
    obstacle = _find_obstacle(plan, data)
    if request.fine_tune and obstacle:
        raise ValueError(f"{format_flag('fine_tune')} {obstacle}.")
    if obstacle or not config or request.fine_tune is False:
        return plan
    extractor = data.make_extractor(plan.settings, plan.projection_width)
    uses_gpu = bool(extractor and extractor.runner)
    # Classifiers of tissue did worse on unseen slides, so they are fine-tuned only on request.
    is_default = uses_gpu and request.preset == "best" and plan.task != CLASSIFICATION
    if not (request.fine_tune or is_default):
        return plan

    schedule = (GPU_SCHEDULES if uses_gpu else CPU_SCHEDULES)[request.preset]
    fingerprint = compute_fingerprint(data.graphs)
    batch_size, window_count = schedule.image_batch_size, float(fingerprint.graph_count)
    if plan.task != CLASSIFICATION:
        batch_size = schedule.window_batch_size
        if config.scale:
            region_side = plan.settings.compute_region_side(data.median_image_area) * config.scale
            area = fingerprint.graph_count * fingerprint.mean_node_count * region_side**2
            window_count = max(area / config.input_side**2, window_count)
    max_step_count = math.ceil(MAX_EPOCHS[request.preset] * window_count / batch_size)
    tuning = FineTuning(
        layer_fraction=LAYER_FRACTION,
        relative_rate=RELATIVE_RATE,
        step_count=min(schedule.step_count, max_step_count),
        batch_size=batch_size,
        # On a CPU, each flip of a window would need cached activations of its own.
        symmetries=plan.symmetries if uses_gpu else [0],
    )
    cause = "It was requested" if request.fine_tune else "The preset best has a GPU for it"
    reason = (
        f"{cause}. The last {LAYER_FRACTION:.0%} of the backbone's layers train for about "
        f"{tuning.step_count:,} steps of {batch_size} images or windows."
    )
    return replace(plan, fine_tuning=tuning, reasons=plan.reasons | {"fine-tuning": reason})


def _find_obstacle(plan: Plan, data: TrainingData) -> str | None:
    """Return why the plan's backbone cannot be fine-tuned, as the end of a sentence."""
    if not data.can_rebuild:
        return "needs the images, and these are graphs"
    if plan.task != CLASSIFICATION:
        if data.request.get_model_spec(plan.model).solver is not Solver.GRADIENT_DESCENT:
            return f"needs a model with gradients, which {plan.model} lacks. Use the default model"
    elif plan.settings.pretrained and plan.settings.pretrained.scale:
        return "needs images that the backbone sees whole. Train on tiles of these large images"
    return None if plan.settings.pretrained else "needs a backbone"
