"""`select_plan`, which makes every decision of a training run."""

from pathlib import Path

from vgcn.planning.classification import select_classification_plan
from vgcn.planning.fine_tuning import add_fine_tuning
from vgcn.planning.instances import select_instance_plan
from vgcn.planning.segmentation import select_segmentation_plan
from vgcn.settings.plan import CLASSIFICATION, Plan
from vgcn.training.checkpoint import read_checkpoint_plan
from vgcn.training.data import TrainingData
from vgcn.training.distributed import broadcast_from_rank_zero
from vgcn.training.instance_images import InstanceImages


def select_plan(data: TrainingData, checkpoint_path: Path | None = None) -> Plan:
    """Return the checkpoint's plan, if there is one, or else choose from the training split."""
    request = data.request
    if checkpoint_path and (
        plan := broadcast_from_rank_zero(lambda: read_checkpoint_plan(checkpoint_path, request))
    ):
        return plan
    if isinstance(data, InstanceImages):
        return add_fine_tuning(select_instance_plan(data), data)
    is_classification = request.task == CLASSIFICATION
    plan = select_classification_plan(data) if is_classification else select_segmentation_plan(data)
    return add_fine_tuning(plan, data)
