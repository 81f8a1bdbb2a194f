"""An instance model's objects in one tile of an image."""

from typing import NamedTuple

import numpy as np
import torch

from vgcn._jit import kernel
from vgcn.backbones.extractor import PatchGrid
from vgcn.geometry.adjacency import find_adjacent_pairs
from vgcn.graphs.arrays import GraphArrays
from vgcn.instances.local_masks import Disc, reassign_pixels
from vgcn.instances.partition import absorb_fragments, partition_graph
from vgcn.io.source import Window
from vgcn.nn.hardware import Hardware
from vgcn.nn.models.instance_unet import (
    InstanceUNet,
    compute_centroid_distances,
    compute_edge_logits,
)
from vgcn.prediction.object_view import TileView, predict_view
from vgcn.prediction.trained_model import TrainedModel

FOREGROUND_THRESHOLD = 0.45
MERGE_THRESHOLD = 0.56  # On the mean probability of the edges between two parts of one object.
# An edge's logit falls with the distance between its nodes' predicted centroids, in object radii.
CENTROID_WEIGHT = 6.0
NEUTRAL_CENTROID_DISTANCE = 0.15
MIN_RELATIVE_AREA = 0.5  # Of the area that its nodes predict. A smaller object joins a neighbour.


class TileObjects(NamedTuple):
    """The result of `find_tile_objects`. Each ``node_`` array has a row per region."""

    graph: GraphArrays
    regions: np.ndarray  # HxW: the node of each pixel, or -1.
    object_regions: np.ndarray  # The same, with -1 also on the background.
    pixel_probabilities: np.ndarray  # HxW: of being in an object.
    node_objects: np.ndarray  # Equal for the nodes of one object.
    node_probabilities: np.ndarray  # Of the object classes, without the background.


@torch.inference_mode()
def find_tile_objects(
    trained: TrainedModel,
    window: Window,
    patches: PatchGrid | None,
    hardware: Hardware,
    threads: int,
) -> TileObjects:
    """Find the objects of ``window``, which is from `ObjectImage` and has a valid pixel."""
    plan, network = trained.plan, trained.model.encoder
    side = plan.settings.region_size or 1
    symmetries = plan.symmetries if plan.recipe.average_flips else [0]
    views = [predict_view(trained, window, patches, s, hardware, threads) for s in symmetries]
    graph, regions, probabilities = views[0][:3]
    if len(views) > 1:
        probabilities = np.mean([view.pixel_probabilities for view in views], axis=0)
    if isinstance(network, InstanceUNet):
        object_regions = np.where(probabilities > FOREGROUND_THRESHOLD, regions, np.int32(-1))
    else:  # The discs of local masks overlap, but a linear pixel head needs smoothing.
        object_regions, probabilities = _select_object_pixels(probabilities, regions)
    pairs, lengths, _ = find_adjacent_pairs(object_regions[None], len(graph.x), corners=False)

    # Each flip has its own regions. It judges an edge by those that lie at the edge's two nodes.
    columns, rows = graph.pos.astype(np.intp).T
    logits, view_counts, class_logits = np.zeros(len(pairs)), np.zeros(len(pairs)), []
    for view in views:
        nodes = np.arange(len(graph.x)) if view is views[0] else view.regions[rows, columns]
        ends = nodes.take(pairs.T)
        is_edge = (ends[0] != ends[1]) & (np.minimum(*view.output_rows[ends]) >= 0)
        logits[is_edge] += _compute_affinity_logits(view, ends[:, is_edge], side)
        view_counts += is_edge
        class_logits.append(view.class_logits[nodes, 1:] * (nodes >= 0)[:, None])
    affinities = torch.from_numpy(logits / view_counts.clip(1)).sigmoid().numpy()
    node_objects = partition_graph(len(graph.x), pairs, affinities, lengths, MERGE_THRESHOLD)
    if isinstance(network, InstanceUNet):
        areas = np.bincount(object_regions[object_regions >= 0], minlength=len(graph.x)) / side**2
        is_fragment = _detect_fragments(views[0], node_objects, areas)
        node_objects = absorb_fragments(node_objects, is_fragment, pairs, affinities, lengths)
        _refine_contacts(network.disc, views[0], pairs, node_objects, areas, object_regions)
    class_probabilities = torch.from_numpy(np.mean(class_logits, axis=0).T.copy()).softmax(0).T
    return TileObjects(
        graph, regions, object_regions, probabilities, node_objects, class_probabilities.numpy()
    )


def _compute_affinity_logits(view: TileView, ends: np.ndarray, region_side: float) -> np.ndarray:
    """Return the logit that the nodes of each column of the 2xE ``ends`` are in one object."""
    offsets = np.subtract(*view.graph.pos.take(ends[::-1], axis=0)) / region_side
    inputs = *torch.from_numpy(view.output_rows.take(ends)), torch.from_numpy(offsets)
    logits = compute_edge_logits(view.outputs.edge_terms, *inputs)
    if view.memberships is not None:  # A model with a linear pixel head uses only its edges.
        distances = compute_centroid_distances(view.outputs.geometry, *inputs)
        logits -= CENTROID_WEIGHT * (distances - NEUTRAL_CENTROID_DISTANCE)
    return logits.numpy()


def _detect_fragments(view: TileView, node_objects: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return which objects are far smaller than their nodes predict. ``areas`` are in regions."""
    is_output = view.output_rows[:-1] >= 0
    objects, areas, count = node_objects[is_output], areas[is_output], len(node_objects)
    totals = np.bincount(objects, areas, count)
    log_radii = np.bincount(objects, areas * view.outputs.geometry[:, 2].numpy(), count)
    radii = 2 * np.exp(log_radii / totals.clip(1e-6))
    return totals < MIN_RELATIVE_AREA * np.pi * radii**2


def _refine_contacts(
    disc: Disc,
    view: TileView,
    pairs: np.ndarray,
    node_objects: np.ndarray,
    areas: np.ndarray,
    object_regions: np.ndarray,
) -> None:
    """Let the local masks of touching objects divide their pixels in ``object_regions``."""
    assert view.memberships is not None
    ends = node_objects.take(pairs)
    is_touching = np.isin(node_objects, ends[ends[:, 0] != ends[:, 1]], kind="table")
    nodes = np.flatnonzero(is_touching & (view.output_rows[:-1] >= 0))
    votes = view.memberships[view.output_rows[nodes]].sigmoid().numpy() * disc.weights
    votes *= np.minimum(areas[nodes, None], 1)
    reassign_pixels(object_regions, node_objects, nodes, votes, view.graph.pos, disc.offsets)


@kernel
def _select_object_pixels(probabilities: np.ndarray, regions: np.ndarray) -> tuple:
    """Return ``regions`` where the 3x3 binomial mean of ``probabilities`` is over one half."""
    height, width = regions.shape
    selected, means = np.empty_like(regions), np.empty((height, width), np.float32)
    sums = np.empty(width + 2, np.float32)
    for y in range(height):
        above, below = max(y - 1, 0), min(y + 1, height - 1)
        for x in range(width):
            centre = probabilities[y, x]
            sums[x + 1] = probabilities[above, x] + centre + centre + probabilities[below, x]
        sums[0], sums[-1] = sums[1], sums[-2]
        for x in range(width):
            means[y, x] = (sums[x] + sums[x + 1] + sums[x + 1] + sums[x + 2]) * np.float32(1 / 16)
            selected[y, x] = regions[y, x] if means[y, x] > 0.5 else -1
    return selected, means
