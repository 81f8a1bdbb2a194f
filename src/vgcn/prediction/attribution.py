"""Each region's contribution to a class, by integrated gradients (Sundararajan et al., 2017)."""

import numpy as np
import torch
from torch import Tensor

from vgcn.graphs.graph import Graph
from vgcn.graphs.graphset import GraphSet
from vgcn.nn.batch import collate
from vgcn.nn.hardware import Hardware
from vgcn.nn.inference import split_into_batches
from vgcn.nn.models.mil import TopKMILNetwork
from vgcn.prediction.trained_model import TrainedModel

STEP_COUNT = 32


def compute_contributions(
    trained: TrainedModel, graph: Graph, inputs: GraphSet, target: int, hardware: Hardware
) -> np.ndarray:
    """Return what each node of ``graph`` adds to the log-odds of class ``target``.

    The features move in a straight line from the training mean to their values, and the geometry
    stays. So the contributions sum to about the difference between the two ends.

    Args:
        inputs: The same graph as the model takes it.
    """
    model, device = trained.model, hardware.device
    probe_logits = _localise_probe_logits(trained, graph)
    if isinstance(model.encoder, TopKMILNetwork):
        # Along a path from the mean its top regions would change, so read its own scores.
        with torch.inference_mode():
            batch = collate(inputs, np.zeros(1, np.int64)).to(device)
            node_logits = model.encoder_weight * model.encoder.compute_node_logits(batch)
            logits = trained.compute_logits(batch).cpu()
        node_logits = node_logits.cpu() + probe_logits / len(probe_logits)
        return (
            node_logits @ _differentiate_log_odds(logits, target)[0] / trained.temperature
        ).numpy()
    mean, symmetries = trained.feature_mean, trained.plan.symmetries
    if trained.plan.recipe.average_flips and len(symmetries) > 1:
        # The answer does not depend on the image's orientation, so neither may the explanation.
        mean = inputs.layout.average_over_symmetries(mean, symmetries)
    baseline = torch.from_numpy(mean)
    difference = torch.tensor(inputs.arrays.x) - baseline
    probe_difference = (
        probe_logits - torch.from_numpy(trained.probe_mean) if model.probe else probe_logits
    )
    total, steps_done = torch.zeros(len(difference)), 0
    for copies in split_into_batches(inputs, np.zeros(STEP_COUNT, np.int64), hardware):
        fractions = (torch.arange(steps_done, steps_done + len(copies)) + 0.5) / STEP_COUNT
        steps_done += len(copies)
        batch = collate(inputs, copies)
        with torch.enable_grad():
            batch.x = (
                (baseline + fractions[:, None, None] * difference).flatten(0, 1).requires_grad_()
            )
            logits = trained.compute_logits(batch.to(device)).cpu()
            # The probe's logits move from their training mean too.
            logits = logits - (1 - fractions[:, None]) * probe_difference.mean(0)
            weights = _differentiate_log_odds(logits.detach(), target)
            (gradient,) = torch.autograd.grad(logits, batch.x, weights, materialize_grads=True)
        total += (gradient.view(len(copies), *difference.shape).sum(0) * difference).sum(1)
        total += probe_difference @ weights.sum(0) / len(difference)
    return total.numpy() / STEP_COUNT


def _differentiate_log_odds(logits: Tensor, target: int) -> Tensor:
    """Return the gradient of the log-odds of class ``target`` for each row of ``logits``."""
    index = torch.tensor(target)
    return (-logits.index_fill(1, index, -np.inf).softmax(1)).index_fill(1, index, 1)


@torch.no_grad()
def _localise_probe_logits(trained: TrainedModel, graph: Graph) -> Tensor:
    """Return nodes x classes, whose mean is the linear probe's logits. Zeros without a probe.

    The probe is applied to each region's mean patch, which also stands in for the token. Every
    patch knows something of the whole image, so each counts only by what it adds to the median.
    The remainder has no position, and goes to the regions that agree with it most.
    """
    node_logits = torch.zeros(graph.num_nodes, len(trained.classes))
    if not (probe := trained.model.probe) or not (config := graph.settings.pretrained):
        return node_logits
    logits = probe(torch.tensor(graph.embedding).to(probe.matrix)[None])[0].cpu()
    if config.has_raw_columns:
        patches = torch.tensor(
            graph.x[:, graph.layout.base_feature_count :][:, : config.column_count]
        )
        node_logits = probe(patches.repeat(1, 2).to(probe.matrix)).cpu()
    node_logits -= node_logits.quantile(0.5, dim=0)
    agreement = (node_logits[:, logits.argmax()] - node_logits.mean(1)).clamp(min=0) + 1e-6
    return node_logits + torch.outer(agreement / agreement.mean(), logits - node_logits.mean(0))
