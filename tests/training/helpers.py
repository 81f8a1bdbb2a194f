"""Model names and samplers for the tests of classifier training."""

from dataclasses import replace

import numpy as np

from vgcn.nn.registry import MODELS, Solver
from vgcn.settings.models import DEFAULT_MODEL
from vgcn.settings.plan import CLASSIFICATION, Plan
from vgcn.training.graph_sampler import GraphSampler

CLASSIFIER_NETWORKS = [
    name
    for name, spec in MODELS.items()
    if spec.task == CLASSIFICATION and spec.solver is Solver.GRADIENT_DESCENT
]


def make_sampler(graphs, y, recipe, symmetries=(0,), **options):
    """Return a sampler that trains on all of ``graphs``, with the labels ``y`` and seed 0."""
    plan = Plan(
        task=CLASSIFICATION,
        model=DEFAULT_MODEL,
        settings=graphs.settings,
        recipe=recipe,
        symmetries=list(symmetries),
    )
    return GraphSampler(replace(graphs, y=np.asarray(y)), plan, 0, **options)
