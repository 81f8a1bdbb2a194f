"""Tiny random backbones, and data that they can learn."""

import numpy as np
import torch

from tests.synthetic_images import make_blob_image
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.backbones.fetch import open_backbone
from vgcn.backbones.torch_program import TorchProgram
from vgcn.nn.device_check import measure_backbone_error
from vgcn.settings.backbones import BackboneConfig

TRANSFORMER_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
NETWORK_CONFIGS = {
    "Dinov2": TRANSFORMER_CONFIG | {"patch_size": 14, "image_size": 518},
    "ViT": TRANSFORMER_CONFIG | {"intermediate_size": 32, "patch_size": 16},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 32], "depths": [1, 1]},
}


def write_backbone(directory, kind):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**NETWORK_CONFIGS[kind])
    (model := transformers.AutoModel.from_config(config).eval()).save_pretrained(directory)
    return model


def make_square_dataset(count, seed=0):
    """Return 64x64 noise images with a red (class 0) or blue (class 1) square, and labels."""
    rng, y = np.random.default_rng(seed), np.arange(count) % 2
    images = rng.integers(60, 180, (count, 64, 64, 3), np.uint8)
    for image, label, (top, left) in zip(images, y, rng.integers(0, 40, (count, 2)), strict=True):
        image[top : top + 24, left : left + 24] = [(230, 30, 30), (30, 30, 230)][label]
    return images, y


def make_blob_dataset(count, side=112):
    """Return smooth colour images, and masks of where they are red."""
    images = [make_blob_image(side, side, seed=seed) for seed in range(count)]
    return images, [(image[..., 0] > 128).astype(np.int64) for image in images]


def open_extractor(name):
    backbone = open_backbone(name)
    config = BackboneConfig(backbone.revision, backbone.width, (0, 1, 2), 224, None, backbone.width)
    return FeatureExtractor(backbone, config)


def assert_device_matches_onnx_runtime(backbone, device="cpu", dtype=torch.float32):
    program = TorchProgram(backbone, torch.device(device), dtype)
    assert measure_backbone_error(program) < 0.02
