"""A graph network's arguments and weights in a model file."""

from dataclasses import replace

import numpy as np
import torch

from vgcn.nn.models.network import Network
from vgcn.nn.registry import MODELS, get_stored_model_spec
from vgcn.prediction.model_validation import check_weights
from vgcn.settings.models import ModelLike
from vgcn.settings.plan import Plan


def write_network(network: Network, plan: Plan) -> tuple[dict, dict[str, np.ndarray]]:
    """Return the architecture and the weights, under their stored keys."""
    stored_keys = MODELS[plan.model].stored_keys if plan.model in MODELS else {}
    weights = {name: tensor.numpy(force=True) for name, tensor in network.state_dict().items()}
    return _rename_keys(plan.architecture, stored_keys), _rename_keys(weights, stored_keys)


def read_network(
    plan: Plan,
    weights: dict[str, np.ndarray],
    feature_count: int,
    class_count: int,
    custom_model: ModelLike | None,
) -> tuple[Network | None, Plan]:
    """Return the stored network, and ``plan`` with the names that its arguments have in code."""
    spec = get_stored_model_spec(custom_model or plan.model, plan.task)
    names = {key: name for name, key in spec.stored_keys.items()}
    plan = replace(plan, architecture=_rename_keys(plan.architecture, names))
    if not spec.make_network:
        return None, plan
    if not custom_model:
        check_weights(weights, plan.architecture)
    with torch.random.fork_rng(devices=[]):
        network = spec.make_network(feature_count, class_count, **plan.architecture)
    # "landmarks" is the stored key of both an argument and a buffer.
    names = {key: name for key, name in names.items() if name not in plan.architecture}
    weights = _rename_keys(weights, names)
    network.load_state_dict({key: torch.from_numpy(weights[key]) for key in weights})
    return network, plan


def _rename_keys[T](values: dict[str, T], new_names: dict[str, str]) -> dict[str, T]:
    """Replace each key's part before the first dot, if ``new_names`` has it."""
    parts = ((key.partition("."), value) for key, value in values.items())
    return {new_names.get(head, head) + dot + tail: value for (head, dot, tail), value in parts}
