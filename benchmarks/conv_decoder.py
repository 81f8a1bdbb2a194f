"""The peer of fine-tuning: DINOv2 in `transformers`, with a convolutional decoder."""

import math
from itertools import product

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from transformers import AutoModel

from benchmarks.pretrained import IMAGENET_MEAN, IMAGENET_STD, PATCH_SIDE
from benchmarks.unet import ConvBlock, UNet
from vgcn.nn.hardware import choose_hardware
from vgcn.settings.backbones import PINNED_REVISIONS

BACKBONE_RATE = 1e-4
WIDTHS = 48, 128  # At the stem's stride, and at the patches'.


class Decoder(nn.Module):
    """Convolves the patches, upsamples them, and adds a stem that sees the pixels."""

    def __init__(self, feature_width, class_count, stride):
        super().__init__()
        fine, coarse = WIDTHS
        self.stem = ConvBlock(3, fine, stride + 2, stride)
        self.coarse_blocks = nn.Sequential(
            ConvBlock(feature_width, coarse, 1),
            ConvBlock(coarse, coarse),
            ConvBlock(coarse, fine, 1),
        )
        self.fine_block, self.head = ConvBlock(fine, fine), nn.Linear(fine, class_count)

    def forward(self, x, patches):
        h = self.stem(x)
        h = h + functional.interpolate(self.coarse_blocks(patches), h.shape[2:], mode="bilinear")
        return self.head(self.fine_block(h).permute(0, 2, 3, 1))


class DecodedBackbone(nn.Module):
    """Like vgcn's segmenter, the decoder reads the middle block and the last."""

    def __init__(self, plan, class_count, stride):
        super().__init__()
        name, revision = plan.settings.backbone, PINNED_REVISIONS[plan.settings.backbone]
        self.backbone = AutoModel.from_pretrained(name, revision=revision).requires_grad_(False)
        blocks = self.backbone.encoder.layer
        block_count = round(plan.fine_tuning.layer_fraction * len(blocks))
        self.tuned_blocks = blocks[-block_count:].requires_grad_()
        self.decoder = Decoder(2 * self.backbone.config.hidden_size, class_count, stride)

    def forward(self, x):
        """``x`` is NxHxWx3, from 0 to 1."""
        x = ((x - IMAGENET_MEAN.to(x.device)) / IMAGENET_STD.to(x.device)).permute(0, 3, 1, 2)
        output = self.backbone(x, output_hidden_states=True)
        states = output.last_hidden_state, output.hidden_states[len(output.hidden_states) // 2]
        rows = torch.cat([functional.layer_norm(h, h.shape[2:]) for h in states], 2)[:, 1:]
        return self.decoder(x, rows.mT.unflatten(2, (x.shape[2] // PATCH_SIDE, -1)))


class FineTunedDecoder(UNet):
    """Trains as the peer U-Net does, with the windows, batches and layers of vgcn's ``plan``."""

    def __init__(self, plan, device, duration, clock):
        config = plan.settings.pretrained
        super().__init__(duration, plan.symmetries, crop_size=config.input_side, clock=clock)
        self.plan, self.scale, self.batch_size = plan, config.scale, plan.fine_tuning.batch_size
        self.device, self.dtype = choose_hardware(device)

    def fit(self, images, labels, class_count):
        images = [self._resize(image, Image.Resampling.BICUBIC) for image in images]
        labels = [self._resize(y.astype(np.int32), Image.Resampling.NEAREST) for y in labels]
        return super().fit(images, labels, class_count)

    def _resize(self, array, resampling):
        size = [round(self.scale * length) for length in array.shape[1::-1]]
        return np.array(Image.fromarray(array).resize(size, resampling))

    def _make_network(self, class_count):
        return DecodedBackbone(self.plan, class_count, self.stride)

    def _make_optimisers(self, network):
        optimiser = torch.optim.Adam(network.tuned_blocks.parameters(), fused=True)
        return super()._make_optimisers(network.decoder) | {optimiser: BACKBONE_RATE}

    def _compute_logits(self, x):
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not torch.float32):
            return self.network(x.to(self.device)).float()

    @torch.inference_mode()
    def predict(self, image):
        """Average the logits of windows that overlap by two patches or more."""
        unit, overlap = math.lcm(PATCH_SIDE, self.stride), 2 * PATCH_SIDE
        shape = [max(round(self.scale * length / unit), 1) * unit for length in image.shape[:2]]
        x = np.array(Image.fromarray(image).resize(shape[::-1], Image.Resampling.BICUBIC))
        x, axes = torch.from_numpy(x) / 255, []
        for length in shape:
            count = max(math.ceil((length - overlap) / (self.crop_size - overlap)), 1)
            side = math.ceil((length + overlap * (count - 1)) / count / unit) * unit
            starts = np.linspace(0, length - side, count).astype(int) // self.stride
            axes.append([(start, start + side // self.stride) for start in starts])
        class_count = self.network.decoder.head.out_features
        sums = torch.zeros(*(length // self.stride for length in shape), class_count + 1)
        for spans in product(*axes):
            window = x[*(slice(self.stride * start, self.stride * stop) for start, stop in spans)]
            logits = self._compute_logits(window[None])[0].cpu()
            sums[*(slice(*span) for span in spans)] += functional.pad(logits, (0, 1), value=1)
        logits = (sums[..., :-1] / sums[..., -1:]).permute(2, 0, 1)[None]
        return functional.interpolate(logits, image.shape[:2], mode="bilinear")[0].argmax(0).numpy()
