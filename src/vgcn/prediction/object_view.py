"""An instance model's outputs for one flip of a tile."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vgcn.augmentation.symmetry import transform_image
from vgcn.backbones.extractor import PatchGrid
from vgcn.features.pixels import compute_pixel_features
from vgcn.graphs.arrays import GraphArrays
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.object_image import build_object_graphs
from vgcn.graphs.pooling import pool_patches
from vgcn.instances.local_masks import blend_masks, compute_contrasts
from vgcn.io.source import Window
from vgcn.nn.batch import collate
from vgcn.nn.hardware import Hardware
from vgcn.nn.models.instance_unet import (
    InstanceOutputs,
    InstanceUNet,
    compute_mask_logits,
)
from vgcn.prediction.trained_model import TrainedModel
from vgcn.tiling import Box

# The pixels of a region that is an object with less probability than this are background.
MIN_MASK_PROBABILITY = 0.05
MIN_LINEAR_HEAD_PROBABILITY = 0.01


class TileView(NamedTuple):
    """The predictions for a flipped tile. The HxW arrays are flipped back."""

    graph: GraphArrays
    regions: np.ndarray
    pixel_probabilities: np.ndarray
    class_logits: np.ndarray
    output_rows: np.ndarray  # Each node's row of `outputs`, or -1 if it is surely background.
    outputs: InstanceOutputs
    memberships: Tensor | None  # The logits of the second local mask, for the rows of `outputs`.


def predict_view(
    trained: TrainedModel,
    window: Window,
    patches: PatchGrid | None,
    symmetry: int,
    hardware: Hardware,
    threads: int,
) -> TileView:
    """Run the network on ``window`` after the flip ``symmetry``. This needs inference mode."""
    settings, valid, network = trained.plan.settings, window.valid, trained.model.encoder
    assert network is not None
    assert trained.plan.objects is not None
    pixels = np.ascontiguousarray(transform_image(window.pixels, symmetry))[None]
    valid = None if valid is None else np.ascontiguousarray(transform_image(valid, symmetry))
    graphs, (regions,) = build_object_graphs(pixels, valid, settings, threads)
    graph, restored_regions = graphs.arrays, transform_image(regions, symmetry, inverse=True)
    if patches:  # The backbone sees no flips, as in training.
        box = Box.from_shape(restored_regions.shape)
        x = np.hstack([graph.x, pool_patches(restored_regions, len(graph.x), patches, box)])
        graphs = GraphSet(graph._replace(x=x), trained.input_settings)

    batch, class_count = collate(graphs, np.zeros(1, np.int64)).to(*hardware), len(trained.classes)
    hidden, weight, bias = network.embed(batch), *network.head.parameters()
    class_logits = torch.addmm(bias[:class_count, None], weight[:class_count], hidden.T).cpu()
    priors = 1 - class_logits.softmax(0)[0].numpy()
    has_masks = isinstance(network, InstanceUNet)
    priors *= priors > (MIN_MASK_PROBABILITY if has_masks else MIN_LINEAR_HEAD_PROBABILITY)
    nodes, output_rows = np.flatnonzero(priors), np.full(len(priors) + 1, -1)
    output_rows[nodes] = np.arange(len(nodes))
    outputs = InstanceOutputs.from_rows(
        network.head(hidden.index_select(0, torch.from_numpy(nodes).to(hidden.device))).cpu(),
        class_count,
    )

    if isinstance(network, InstanceUNet):
        pos, disc = graph.pos[nodes], network.disc
        channel_weights = np.array(trained.plan.objects.channel_weights, np.float32)
        contrasts = compute_contrasts(pixels[0], channel_weights, pos, disc.offsets)
        logits, memberships = compute_mask_logits(outputs.pixel_terms, torch.from_numpy(contrasts))
        probabilities = blend_masks(logits.sigmoid_().numpy(), pos, *disc, regions, priors)
    else:
        indices = np.flatnonzero(output_rows.take(regions) >= 0)
        members, side = regions.take(indices), settings.region_size or 1
        features = compute_pixel_features(pixels, indices, members, graph.x, graph.pos, side)
        weights = outputs.pixel_terms.numpy()[output_rows.take(members)]
        logits, memberships = torch.from_numpy(np.einsum("ij,ij->i", features, weights)), None
        probabilities = np.zeros(regions.shape, np.float32)
        probabilities.put(indices, logits.sigmoid().numpy())
    return TileView(
        graph,
        restored_regions,
        transform_image(probabilities, symmetry, inverse=True),
        class_logits.T.numpy(),
        output_rows,
        outputs,
        memberships,
    )
