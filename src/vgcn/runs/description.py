"""The model fields that the summaries of all runs share."""

from vgcn.augmentation.symmetry import describe_symmetries
from vgcn.estimator import Estimator
from vgcn.settings.backbones import AUTO


def describe_model(model: Estimator) -> dict[str, object]:
    plan, parameters = model.plan_, model.trained_.model.parameters()
    is_declined = model.backbone == AUTO and not (model.backbone_ or plan.objects)
    return {
        "epochs": len(model.history_),
        "parameters": sum(weight.numel() for weight in parameters if weight.requires_grad),
        "model": model.trained_.family,
        "backbone": model.backbone_,
        "backbone_note": plan.reasons["backbone"] if is_declined else None,
        "flips": describe_symmetries(plan.symmetries),
        "plan": plan.to_json(),
    }
