"""The peer U-Net: a strided stem, and the segmenter's optimiser, loss and symmetries."""

import time
from itertools import pairwise

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from vgcn.augmentation.symmetry import transform_image
from vgcn.nn.hardware import choose_hardware
from vgcn.training.crop_sampler import compute_class_weights, compute_segmentation_loss
from vgcn.training.muon import Muon
from vgcn.training.trainer import MUON_RATE_FACTOR, WARMUP_FRACTION

COLOUR_JITTER = 0.1
ZOOM_RANGE = 0.75, 1.3


class ConvBlock(nn.Module):
    """Convolution, batch norm and ReLU. The weight is stored as a matrix, which Muon requires."""

    def __init__(self, in_channels, out_channels, kernel_size=3, stride=1):
        super().__init__()
        linear = nn.Linear(kernel_size**2 * in_channels, out_channels)
        self.weight, self.norm = nn.Parameter(linear.weight.data), nn.BatchNorm2d(out_channels)
        self.kernel_size, self.stride = kernel_size, stride

    def forward(self, x):
        size = self.kernel_size
        weight = self.weight.view(len(self.weight), size, size, -1).permute(0, 3, 1, 2)
        padding = (size - self.stride + 1) // 2
        y = self.norm(functional.conv2d(x, weight.to(x.dtype), None, self.stride, padding)).relu()
        return y + x if y.shape == x.shape else y


class UNetModule(nn.Module):
    def __init__(self, class_count, widths, stride):
        super().__init__()
        width_pairs = list(pairwise(widths))
        self.stem = ConvBlock(3, widths[0], stride + 2, stride)
        self.encoder_blocks = nn.ModuleList(
            nn.Sequential(ConvBlock(a, b, 3, 2), ConvBlock(b, b)) for a, b in width_pairs
        )
        self.reductions = nn.ModuleList(ConvBlock(b, a, 1) for a, b in width_pairs)
        self.decoder_blocks = nn.ModuleList(ConvBlock(a, a) for a, _ in width_pairs)
        self.head = nn.Linear(widths[0], class_count)

    def forward(self, x):
        skips = [self.stem(x)]
        for block in self.encoder_blocks:
            skips.append(block(skips[-1]))
        h = skips.pop()
        for reduction, block in zip(self.reductions[::-1], self.decoder_blocks[::-1], strict=True):
            skip = skips.pop()
            h = block(skip + functional.interpolate(reduction(h), skip.shape[2:]))
        return self.head(h.permute(0, 2, 3, 1).float())


class UNet:
    """Trains for ``seconds`` as measured by ``clock``, on random crops at random zooms."""

    batch_size = 6  # In crops.
    device = "cpu"

    def __init__(
        self,
        seconds,
        symmetries,
        width=32,
        stride=4,
        crop_size=192,
        learning_rate=0.003,
        clock=time.perf_counter,
    ):
        self.seconds, self.symmetries, self.clock = seconds, symmetries, clock
        self.widths, self.stride = [width * n // 2 for n in (2, 3, 4, 6, 8)], stride
        self.crop_size, self.learning_rate = crop_size, learning_rate
        self.dtype = choose_hardware("cpu").dtype

    def fit(self, images, labels, class_count):
        rng = np.random.default_rng(0)
        areas = np.array([np.bincount(y[y >= 0], minlength=class_count) for y in labels])
        class_weights = compute_class_weights(areas)
        probabilities = areas @ class_weights / (areas @ class_weights).sum()
        loss_weights = torch.from_numpy(class_weights).to(self.device)
        pil_images = list(map(Image.fromarray, images))
        one_hot = torch.eye(class_count + 1, device=self.device)[:, :-1]  # -1 selects zeros.

        def compute_loss():
            indices = rng.choice(len(images), self.batch_size, p=probabilities)
            crops = [self._sample_crop(pil_images[i], labels[i], rng) for i in indices]
            parts = zip(*crops, strict=True)
            x, y = (torch.from_numpy(np.stack(part)).to(self.device) for part in parts)
            black, white = COLOUR_JITTER * (
                2 * torch.rand(2, len(x), 1, 1, 1) - 1.5 + torch.rand(2, len(x), 1, 1, 3)
            ).to(self.device)
            logits = self._compute_logits(torch.addcmul(black, x, (1 + white - black) / 255))
            targets = one_hot[y.flatten().long()]
            return compute_segmentation_loss(logits.flatten(0, 2), targets, loss_weights)

        return self._train_network(class_count, compute_loss)

    def _train_network(self, output_count, compute_loss):
        start = self.clock()
        torch.manual_seed(0)
        self.network = self._make_network(output_count).to(self.device)
        peak_rates = self._make_optimisers(self.network)
        while (progress := (self.clock() - start) / self.seconds) < 1:
            self.network.zero_grad()
            compute_loss().backward()
            rate_factor = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
            for optimiser, peak_rate in peak_rates.items():
                optimiser.param_groups[0]["lr"] = peak_rate * rate_factor
                optimiser.step()
        self.network.eval()
        return self

    def _make_network(self, class_count):
        return UNetModule(class_count, self.widths, self.stride)

    def _make_optimisers(self, network):
        """Return the peak learning rate of each optimiser."""
        matrices = [m.weight for m in network.modules() if isinstance(m, ConvBlock)]
        others = [p for p in network.parameters() if all(p is not m for m in matrices)]
        return {
            torch.optim.Adam(others, fused=True): self.learning_rate,
            Muon(matrices, 0, self.dtype): MUON_RATE_FACTOR * self.learning_rate,
        }

    def _sample_crop(self, pil_image, labels, rng):
        """Return a crop's pixels, and the label at the centre of each of the stem's cells."""
        side = min(self.crop_size * rng.uniform(*ZOOM_RANGE), *labels.shape)
        top, left = rng.uniform(0, np.subtract(labels.shape, side))
        box = left, top, left + side, top + side
        x = np.asarray(pil_image.resize((self.crop_size,) * 2, Image.Resampling.BILINEAR, box))
        centres = np.arange(self.stride / 2, self.crop_size, self.stride) * side / self.crop_size
        y = labels[np.ix_((top + centres).astype(int), (left + centres).astype(int))]
        symmetry = rng.choice(self.symmetries)
        return transform_image(x, symmetry), transform_image(y, symmetry)

    def _compute_logits(self, x):
        return self.network((4 * x - 2).to(self.dtype).permute(0, 3, 1, 2))

    @torch.inference_mode()
    def predict(self, image):
        height, width, _ = image.shape
        padded = np.pad(
            image, [(0, -height % self.stride), (0, -width % self.stride), (0, 0)], "edge"
        )
        logits = self._compute_logits(torch.from_numpy(padded)[None] / 255).permute(0, 3, 1, 2)
        upsampled = functional.interpolate(logits, scale_factor=self.stride, mode="bilinear")
        return upsampled[0, :, :height, :width].argmax(0).numpy()
