"""The statistics of a training set from which a plan's defaults follow."""

from typing import NamedTuple

import numpy as np

from vgcn.datasets.samples import TRAIN
from vgcn.features.blocks import FeatureLayout
from vgcn.graphs.graphset import GraphSet
from vgcn.storage import mapped


class DatasetFingerprint(NamedTuple):
    """Statistics of the training split.

    Attributes:
        labelled_node_count: The nodes with any node label.
        labelled_fraction: The fraction of the nodes' area that has a node label.
        region_size: The side of a region in pixels, if it is fixed.
        backbone_width: The node columns that a backbone adds.
        zoom_node_factor: The nodes at all training zooms, over those at the plan's region size.
    """

    graph_count: int
    layout: FeatureLayout
    mean_node_count: float
    mean_image_area: float
    labelled_node_count: int = 0
    labelled_fraction: float = 0.0
    region_size: float | None = None
    backbone_width: int = 0
    zoom_node_factor: float = 1.0


def compute_fingerprint(graphs: GraphSet) -> DatasetFingerprint:
    """Summarise the training split of ``graphs``, without reading any image again."""
    is_training = graphs.in_split(TRAIN)
    node_counts, _, heights, widths = graphs.arrays.sizes[is_training].T
    coverage = np.zeros(0)
    if len(fractions := graphs.arrays.class_fractions):
        coverage = np.concatenate([rows.sum(axis=1) for rows in mapped.iter_chunks(fractions)])
        coverage = coverage[is_training.repeat(graphs.arrays.sizes[:, 0])]
    return DatasetFingerprint(
        graph_count=len(node_counts),
        layout=graphs.layout,
        mean_node_count=node_counts.mean(),
        mean_image_area=(heights * widths).mean(),
        labelled_node_count=int(np.count_nonzero(coverage)),
        labelled_fraction=float(coverage.sum() / node_counts.sum()),
        region_size=graphs.settings.region_size,
        backbone_width=len(graphs.layout.names) - graphs.layout.base_feature_count,
    )
