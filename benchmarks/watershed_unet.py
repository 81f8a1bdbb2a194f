"""The peer for instances: a U-Net with a boundary class, a watershed and `regionprops_table`."""

import numpy as np
import torch
from scipy import ndimage
from skimage.measure import regionprops_table
from skimage.segmentation import watershed
from torch.nn import functional

from benchmarks.unet import UNet
from vgcn.graphs.object_image import HEADROOM
from vgcn.training.crop_sampler import compute_segmentation_loss

BACKGROUND, INTERIOR, BOUNDARY = range(3)
CLASS_WEIGHTS = torch.tensor([1.0, 1.5, 2.5])
PROPERTIES = (
    "label",
    "centroid",
    "bbox",
    "area",
    "perimeter",
    "axis_major_length",
    "axis_minor_length",
    "solidity",
    "intensity_mean",
)


def make_class_targets(objects):
    """Return the one-hot classes of NxHxW ``objects``. An object's outer pixels are boundary."""
    ids = torch.from_numpy(objects).float()
    padded = functional.pad(ids[:, None], (1, 1, 1, 1), "replicate")[:, 0]
    is_inner = (ids == padded[:, 2:, 1:-1]) & (ids == padded[:, :-2, 1:-1])
    is_inner &= (ids == padded[:, 1:-1, 2:]) & (ids == padded[:, 1:-1, :-2])
    return torch.stack([ids == 0, (ids > 0) & is_inner, (ids > 0) & ~is_inner], -1).float()


class WatershedUNet(UNet):
    """Predicts each pixel of a cell of the stem, and trains on the crops that vgcn trains on."""

    seed_threshold = 0.5
    min_area = 15

    def fit(self, sampler):
        rng, recipe = np.random.default_rng(0), sampler.recipe

        def compute_loss():
            indices, seed = sampler.sample_windows(recipe.batch_size, rng), rng.integers(2**63)
            crops = sampler.cut_crops(indices, seed, recipe, sampler.symmetries)
            logits = self._compute_pixel_logits(crops.pixels / np.float32(65535))
            targets = make_class_targets(crops.objects)
            return compute_segmentation_loss(
                logits.flatten(0, 2), targets.flatten(0, 2), CLASS_WEIGHTS
            )

        return self._train_network(3 * self.stride**2, compute_loss)

    def _compute_pixel_logits(self, pixels):
        _, height, width, _ = pixels.shape
        padding = [(0, 0), (0, -height % self.stride), (0, -width % self.stride), (0, 0)]
        x = torch.from_numpy(np.pad(pixels, padding, "edge")).expand(-1, -1, -1, 3).contiguous()
        logits = functional.pixel_shuffle(self._compute_logits(x).permute(0, 3, 1, 2), self.stride)
        return logits[..., :height, :width].permute(0, 2, 3, 1)

    @torch.inference_mode()
    def predict_probabilities(self, image):
        pixels = np.atleast_3d(image).astype(np.float32)
        low, high = np.quantile(pixels[::2, ::2], np.float32([0.001, 0.999]))
        pixels = (HEADROOM + (1 - 2 * HEADROOM) * (pixels - low) / max(high - low, 1)).clip(0, 1)
        return self._compute_pixel_logits(pixels[None])[0].permute(2, 0, 1).softmax(0).numpy()

    def separate_objects(self, probabilities):
        interior = probabilities[INTERIOR]
        seeds, _ = ndimage.label(interior > self.seed_threshold)
        labels = watershed(-interior, seeds, mask=probabilities[BACKGROUND] < 0.5)
        return labels * (np.bincount(labels.ravel()) >= self.min_area)[labels]

    def measure_objects(self, image):
        labels = self.separate_objects(self.predict_probabilities(image))
        return regionprops_table(labels, image, PROPERTIES)
