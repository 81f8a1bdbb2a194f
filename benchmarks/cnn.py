"""A CNN on the pixels, matched to a finished run of `vgcn train`.

It gets the run's parameter count, split, optimisers, schedule, augmentation and precision.
Its learning rate is tuned on the validation images, in short trials.
"""

import argparse
import math
import sys
import time
from dataclasses import replace
from functools import cache
from itertools import chain, pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import vgcn
from benchmarks.common import print_header, print_row, read_split
from vgcn.augmentation.distort import Distortion
from vgcn.augmentation.symmetry import transform_image
from vgcn.graphs.noise import Noise
from vgcn.io.images import as_image
from vgcn.nn.hardware import choose_hardware
from vgcn.training.calibration import compute_calibration_error, fit_temperature
from vgcn.training.muon import Muon
from vgcn.training.trainer import MUON_RATE_FACTOR, WARMUP_FRACTION

TRIAL_STEP_COUNT = 200
NOISE_SPECS = "gaussian:0.1", "salt-pepper:0.02"


class ConvBlock(nn.Module):
    """A 3x3 convolution, then pooling or a skip connection. Muon needs its weight as a matrix."""

    def __init__(self, in_channels, out_channels, *, pool=False, stride=1):
        super().__init__()
        fan_in = 9 * in_channels
        bound = fan_in**-0.5
        self.weight = nn.Parameter(torch.empty(out_channels, fan_in).uniform_(-bound, bound))
        self.norm, self.pool, self.stride = nn.BatchNorm2d(out_channels), pool, stride

    def forward(self, x):
        kernel = self.weight.view(len(self.weight), 3, 3, -1).permute(0, 3, 1, 2)  # Channels last.
        h = functional.conv2d(x, kernel, stride=self.stride, padding=1)
        if self.pool:
            return self.norm(functional.max_pool2d(h, 2, ceil_mode=True)).relu_()
        return x + self.norm(h).relu_()


class CNN(nn.Module):
    """Three residual stages that each halve the resolution, after a stem if the image is large."""

    def __init__(self, image_shape, class_count, width):
        super().__init__()
        side, _, channel_count = image_shape
        blocks = []
        if side >= 64:
            blocks, channel_count = [ConvBlock(channel_count, 16, pool=True, stride=2)], 16
        for in_channels, out_channels in pairwise([channel_count, width, 2 * width, 4 * width]):
            blocks.append(ConvBlock(in_channels, out_channels, pool=True))
            blocks.append(ConvBlock(out_channels, out_channels))
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(8 * width, class_count)
        nn.init.zeros_(self.head.weight)

    def forward(self, pixels):
        h = self.blocks(pixels.permute(0, 3, 1, 2) - 0.5)
        return self.head(torch.cat([h.mean((2, 3)), h.amax((2, 3))], 1)).float()


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def augment_images(images, recipe, symmetries, rng):
    if rng.random() < recipe.resegment:
        images = Distortion.sample_parameters(len(images), recipe, rng)(images, 0)
    elif recipe.shift:
        _, height, width, _ = images.shape
        max_shift = round(recipe.shift * height)
        padded = np.pad(images, [(0, 0), (max_shift,) * 2, (max_shift,) * 2, (0, 0)], "edge")
        corners = rng.integers(0, 2 * max_shift + 1, (len(images), 2))
        images = [
            image[y : y + height, x : x + width]
            for image, (y, x) in zip(padded, corners, strict=True)
        ]
    transformed = map(transform_image, images, rng.choice(symmetries, len(images)), strict=True)
    pixels = to_tensor(np.stack(list(transformed)))
    if recipe.colour:
        shared_jitter, channel_jitter = (
            torch.empty(2, len(pixels), 1, 1, n).uniform_(-recipe.colour, recipe.colour)
            for n in (1, pixels.shape[3])
        )
        black, white = shared_jitter + channel_jitter / 2
        pixels.mul_(1 + white - black).add_(black)
    return pixels


def to_tensor(images):
    return torch.from_numpy(images).float().div_(np.iinfo(images.dtype).max)


def train_network(network, images, y, recipe, symmetries, rng, autocast):
    matrices = [block.weight for block in network.blocks]
    others = [p for p in network.parameters() if all(p is not m for m in matrices)]
    optimisers = [
        torch.optim.Adam(others, recipe.learning_rate, fused=True),
        Muon(matrices, MUON_RATE_FACTOR * recipe.learning_rate),
    ]
    batch_count = math.ceil(len(y) / recipe.batch_size)
    epochs = (np.array_split(rng.permutation(len(y)), batch_count) for _ in range(recipe.epochs))
    step_count = recipe.epochs * batch_count
    for step, indices in enumerate(chain.from_iterable(epochs)):
        with autocast:
            logits = network(augment_images(images[indices], recipe, symmetries, rng))
        network.zero_grad()
        labels = torch.from_numpy(y[indices])
        functional.cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing).backward()
        rate_factor = min(
            1,
            (step + 1) / (WARMUP_FRACTION * step_count),
            (step_count - step) / ((1 - WARMUP_FRACTION) * step_count),
        )
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * rate_factor
            optimiser.step()


def tune_learning_rate(compute_score, rate):
    """Double or halve ``rate`` for as long as that raises ``compute_score(rate)``."""
    compute_score = cache(compute_score)
    while (best_rate := max([rate, rate / 2, 2 * rate], key=compute_score)) != rate:
        rate = best_rate
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data", help="the dataset of the run")
    parser.add_argument("--epochs", type=int, help="overrides the run's epochs")
    parser.add_argument("--learning-rate", type=float, help="skips tuning")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model, dataset = vgcn.load_model(arguments.run), vgcn.load_dataset(arguments.data)
    splits = np.array([row["split"] for row in read_split(arguments.run)])
    is_train, is_val, is_test = (splits == name for name in ("train", "val", "test"))
    dtype = choose_hardware("cpu").dtype
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16)
    start = time.process_time()
    images, y = np.stack([as_image(image) for image in dataset.images]), dataset.y.astype(np.int64)
    read_seconds = time.process_time() - start

    def fit_network(learning_rate, epochs):
        torch.manual_seed(model.random_state)
        target_count = count_parameters(model.network_)
        candidates = (CNN(images.shape[1:], len(dataset.classes), w) for w in range(8, 100, 2))
        network = min(candidates, key=lambda cnn: abs(count_parameters(cnn) - target_count))
        recipe = replace(model.recipe_, learning_rate=learning_rate, epochs=epochs)
        rng, symmetries = np.random.default_rng(model.random_state), model.plan_.symmetries
        train_network(network, images[is_train], y[is_train], recipe, symmetries, rng, autocast)
        return network.eval()

    @torch.inference_mode()
    def compute_logits(network, pixels):
        with autocast:
            return torch.cat([network(batch) for batch in to_tensor(pixels).split(100)]).double()

    def compute_accuracy(network, pixels, labels):
        return np.mean(compute_logits(network, pixels).argmax(1).numpy() == labels)

    def run_trial(learning_rate):
        epochs = math.ceil(TRIAL_STEP_COUNT * model.recipe_.batch_size / is_train.sum())
        accuracy = compute_accuracy(fit_network(learning_rate, epochs), images[is_val], y[is_val])
        print(f"Learning rate {learning_rate:g}: validation {accuracy:.2%}", file=sys.stderr)
        return accuracy

    rate = arguments.learning_rate or tune_learning_rate(run_trial, model.recipe_.learning_rate)
    start = time.process_time()
    network = fit_network(rate, arguments.epochs or model.recipe_.epochs)
    seconds = read_seconds + time.process_time() - start

    temperature = fit_temperature(compute_logits(network, images[is_val]).numpy(), y[is_val])
    probabilities = (compute_logits(network, images[is_test]) / temperature).softmax(1)
    confidences, predictions = probabilities.max(1)
    is_correct = predictions.numpy() == y[is_test]
    noisy_sets = (Noise.from_spec(spec)(images[is_test], 0) for spec in NOISE_SPECS)
    print_header(
        "Parameters", "Learning rate", "CPU seconds", "Accuracy", "Calibration error", *NOISE_SPECS
    )
    print_row(
        f"{count_parameters(network):,}",
        f"{rate:g}",
        f"{seconds:.0f}",
        f"{is_correct.mean():.2%}",
        f"{compute_calibration_error(confidences.numpy(), is_correct):.3f}",
        *(f"{compute_accuracy(network, pixels, y[is_test]):.2%}" for pixels in noisy_sets),
    )


if __name__ == "__main__":
    main()
