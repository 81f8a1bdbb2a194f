"""Ablation study of vgcn-geo with the fast preset, removing one component at a time."""

from dataclasses import replace
from functools import cached_property
from unittest.mock import patch

import numpy as np

import vgcn
from benchmarks.common import parse_arguments, print_header, print_row
from vgcn.datasets.samples import TEST
from vgcn.features.blocks import get_feature_layout
from vgcn.nn.kernels.sparse import SparseAggregation
from vgcn.nn.pyramid import DIRECTION_COUNT, GraphLevel
from vgcn.nn.registry import MODELS
from vgcn.runs.data import split_graphs


class IsotropicLevel(GraphLevel):
    """Each of the four directions aggregates the mean of all neighbours."""

    @cached_property
    def directions(self):
        topology, node_count = self.topology, len(self.pos)
        is_loop = topology.sources == topology.targets
        degrees = np.bincount(topology.targets[~is_loop], minlength=node_count).astype(np.float32)
        repeats = np.where(is_loop, 1, DIRECTION_COUNT - 1)
        targets, sources = topology.targets.repeat(repeats), topology.sources.repeat(repeats)
        directions = np.zeros(len(targets), np.int32)
        directions[targets != sources] = np.tile(np.arange(1, DIRECTION_COUNT), (~is_loop).sum())
        weights = np.where(directions, 1 / np.maximum(degrees[targets], 1), np.float32(1))
        shape = node_count, node_count
        return SparseAggregation(targets, sources, weights, shape, directions, DIRECTION_COUNT)

    @cached_property
    def pooled(self):
        coarser, membership = GraphLevel(self.topology, self.pos, self.extents).pooled
        return IsotropicLevel(coarser.topology, coarser.pos, coarser.extents), membership


class UnpooledLevel(GraphLevel):
    """Pooling is the identity."""

    @property
    def pooled(self):
        node_count = len(self.pos)
        nodes, weights = np.arange(node_count, dtype=np.int32), np.ones(node_count, np.float32)
        return self, SparseAggregation(nodes, nodes, weights, (node_count, node_count))


VARIANTS = {
    "The full model": ({}, GraphLevel),
    "`plain` features, in the same network": ({"features": "plain"}, GraphLevel),
    "No geometry: every direction gets the mean of all neighbours": ({}, IsotropicLevel),
    "No pooling, at several times the cost": ({}, UnpooledLevel),
    "No augmentation": ({"augment": False}, GraphLevel),
    "A grid instead of SNIC": ({"method": "grid"}, GraphLevel),
}


def measure_accuracy(dataset, options, level_class):
    spec = MODELS["vgcn-geo"]

    def make_rich_hyperparameters(fingerprint, preset):
        """Plain features would also select a narrower network, which would confound the result."""
        layout = get_feature_layout("rich", fingerprint.layout.channels)
        return spec.make_hyperparameters(fingerprint._replace(layout=layout), preset)

    model = vgcn.VGCNClassifier(preset="fast", backbone="none", random_state=0, **options)
    graphs, _, _ = split_graphs(model.training_graphs(dataset), "auto", 0.1, None, 0)
    rich_spec = replace(spec, make_hyperparameters=make_rich_hyperparameters)
    with (
        patch("vgcn.nn.models.network.GraphLevel", level_class),
        patch.dict(MODELS, {"vgcn-geo": rich_spec}),
    ):
        return model.fit(graphs, images=dataset.images).score(graphs[graphs.splits == TEST])


def main():
    datasets = list(map(vgcn.load_dataset, parse_arguments(__doc__, cifar10="", kather="")))
    print_header("Test accuracy", "CIFAR-10", "Kather")
    for name, variant in VARIANTS.items():
        print_row(name, *(f"{measure_accuracy(dataset, *variant):.2%}" for dataset in datasets))


if __name__ == "__main__":
    main()
