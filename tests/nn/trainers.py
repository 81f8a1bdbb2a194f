"""Small trainers for every network, which the CPU's and the GPU's tests share."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

import vgcn
from tests.synthetic_images import make_blob_image, make_disc_image
from vgcn.graphs.fingerprint import compute_fingerprint
from vgcn.nn.hardware import Hardware, fork_seeded_rng
from vgcn.nn.registry import MODELS
from vgcn.planning.segmentation import make_segmentation_data
from vgcn.settings.models import DEFAULT_MODEL, INSTANCE_MODEL, UNET_MODEL
from vgcn.settings.plan import ObjectSettings, Plan
from vgcn.training.crop_sampler import CropSampler
from vgcn.training.graph_sampler import GraphSampler
from vgcn.training.instance_sampler import InstanceSampler
from vgcn.training.loaded_images import load_images
from vgcn.training.trainer import Trainer

PLAIN_GEO = "vgcn-geo with plain features"
PADDED_MODELS = (
    DEFAULT_MODEL,
    PLAIN_GEO,
    UNET_MODEL,
    INSTANCE_MODEL,
    "vgcn-gat",
    "vgcn-gcn",
    "gcn4",
    "hgnn",
    "sgcn",
    "wavemesh",
)


@cache
def make_graphs(name):
    """Return images and their graphs. The U-Net's have node labels, and are larger than a crop."""
    if name == INSTANCE_MODEL:  # Its sampler takes windows in place of images.
        segmenter = vgcn.VGCNSegmenter(task="instance")
        request = segmenter._make_request()
        dataset = load_images(segmenter._as_dataset(*make_disc_image(0), None), request)
        data = make_segmentation_data(replace(dataset, splits=np.zeros(1, np.int8)), request)
        return data._contents
    if name == UNET_MODEL:
        images = [make_blob_image(130, 100 + 20 * seed, seed=seed) for seed in range(3)]
        graphs = vgcn.images_to_graphs(images, region_size=3, features="rich")
        fractions = np.eye(2, dtype=np.float32)[(graphs.arrays.x[:, 0] > 0.5).astype(int)]
        arrays = graphs.arrays._replace(class_fractions=fractions)
        return images, replace(graphs, arrays=arrays, node_classes=["dark", "red"])
    images = np.stack([make_blob_image(16, 20, seed=seed) for seed in range(45)])
    settings = MODELS[DEFAULT_MODEL if name == PLAIN_GEO else name].make_settings(320, "balanced")
    settings = settings.changed(features="plain") if name == PLAIN_GEO else settings
    return images, vgcn.images_to_graphs(images, np.arange(45) % 2, settings=settings)


def make_trainer(name, device="cpu", dtype=torch.float32, symmetries=(0,), **recipe_options):
    """Return a trainer with the default plan of the model ``name``, but with small batches."""
    images, graphs = make_graphs(name)
    model, device = (
        DEFAULT_MODEL if name == PLAIN_GEO else name,
        torch.empty(0, device=device).device,
    )
    spec = MODELS[model]
    architecture, recipe = spec.make_hyperparameters(compute_fingerprint(graphs), "balanced")
    batch_size = 3 if name in (UNET_MODEL, INSTANCE_MODEL) else 8
    recipe = replace(recipe, **{"batch_size": batch_size} | recipe_options)
    plan = Plan(
        task=spec.task,
        model=model,
        settings=graphs.settings,
        recipe=recipe,
        symmetries=list(symmetries),
        architecture=architecture,
        objects=ObjectSettings(1, [1], 1, False, 0.5, [1]) if name == INSTANCE_MODEL else None,
    )
    with fork_seeded_rng(0, device):
        network = spec.make_network(graphs.num_features, 2, **architecture)
        torch.nn.init.normal_(network.head.weight, std=0.1)  # Zeros would block all gradients.
    network.adapt_to(graphs, np.arange(len(graphs)), 0)
    if name == UNET_MODEL:
        sampler = CropSampler(graphs, plan, 0, 2, device)
    elif name == INSTANCE_MODEL:
        sampler = InstanceSampler(images, graphs, plan, 0, 2, device)
        sampler.step_count = 4
    else:
        sampler = GraphSampler(graphs, plan, 0, images, 2, device)
    return Trainer(network.to(device), sampler, Hardware(device, dtype))


def disable_dropout(trainer):
    for module in trainer.network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return trainer


def run_first_steps(trainer, step_count):
    """Return the statistics of the first steps, the last gradients and the network's buffers."""
    sampler, iter_builders = trainer.sampler, type(trainer.sampler).iter_builders
    sampler.iter_builders = lambda epoch, limit: iter_builders(sampler, epoch, step_count)
    with fork_seeded_rng(0, trainer.hardware.device):
        sums = trainer.run_steps(0)
    del sampler.iter_builders
    gradients = torch.cat([weight.grad.flatten() for weight in trainer.network.parameters()])
    return {"sums": sums, "gradients": gradients} | dict(trainer.network.named_buffers())


def assert_results_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key in expected:
        reference = expected[key].cpu().double()
        error = (actual[key].cpu() - reference).norm().item()
        assert error <= tolerance * reference.norm().item(), (key, error, reference.norm())
