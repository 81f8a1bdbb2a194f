"""Linear probes on the default backbone, run in `transformers`."""

import math
from functools import cache
from itertools import batched

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

from vgcn.settings.backbones import DEFAULT_BACKBONE, DEFAULT_REVISION

CROP_SIDE = 224
PATCH_SIDE = 14
MAX_WINDOW_SIDE = 518
BATCH_SIZE = 8
MAX_TRAIN_IMAGES = 100
MAX_TRAIN_PATCHES = 60_000
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])


@cache
def load_backbone(dtype):
    from transformers import AutoModel

    return AutoModel.from_pretrained(
        DEFAULT_BACKBONE, revision=DEFAULT_REVISION, dtype=dtype
    ).eval()


@torch.inference_mode()
def compute_tokens(images, dtype=torch.float32):
    x = (torch.from_numpy(np.stack(images)) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    return load_backbone(dtype)(x.permute(0, 3, 1, 2).to(dtype)).last_hidden_state.float()


def crop_centre(source):
    """Resize the short side to 256 and crop the centre, as the backbone's processor does."""
    image = Image.fromarray(source) if isinstance(source, np.ndarray) else Image.open(source)
    centre, half_side = np.divide(image.size, 2), min(image.size) * CROP_SIDE / 256 / 2
    box = *centre - half_side, *centre + half_side
    return np.asarray(image.convert("RGB").resize((CROP_SIDE,) * 2, Image.Resampling.BICUBIC, box))


def compute_embeddings(images, dtype=torch.float32):
    """Return each image's class token, concatenated with its mean patch token."""
    embeddings = []
    for batch in batched(images, BATCH_SIZE, strict=False):
        tokens = compute_tokens(list(map(crop_centre, batch)), dtype)
        embeddings.append(torch.hstack([tokens[:, 0], tokens[:, 1:].mean(1)]))
    return np.vstack(embeddings)


def fit_linear_probe(x, y, groups=None):
    """Fit a logistic regression whose penalty is tuned by cross-validation, by any ``groups``."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
    grid = {"logisticregression__alpha": [1000, 100, 10, 1, 0.1]}
    folds = 3 if groups is None else list(StratifiedGroupKFold(3).split(x, y, groups))
    return GridSearchCV(probe, grid, cv=folds).fit(x, y)


class PatchLinearProbe:
    """A linear probe on patch tokens, whose logits are upsampled to the image's size.

    A class is weighted by its frequency ** -``balance``. The backbone sees the image resized by
    ``scale``, in windows of up to ``window_side``.
    """

    def __init__(self, inverse_penalty=0.01, balance=0.4, scale=1.0, window_side=MAX_WINDOW_SIDE):
        self.balance, self.scale, self.window_side = balance, scale, window_side
        self.dtype = torch.float32
        self.classifier = LogisticRegression(alpha=1 / inverse_penalty, max_iter=200)
        self._cached_image = self._cached_patches = None

    def compute_patches(self, image):
        """Return the grid of patch tokens."""
        if self._cached_image is not image:
            shape = np.multiply(image.shape[:2], self.scale)
            window_counts = np.ceil(shape / self.window_side).astype(int)
            height, width = (shape / window_counts / PATCH_SIDE).round().astype(int)
            row_count, column_count = window_counts
            size = column_count * width * PATCH_SIDE, row_count * height * PATCH_SIDE
            resized = np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))
            rows = [
                [
                    compute_tokens([window], self.dtype)[0, 1:].view(height, width, -1)
                    for window in np.hsplit(strip, column_count)
                ]
                for strip in np.vsplit(resized, row_count)
            ]
            self._cached_image = image
            self._cached_patches = torch.cat([torch.cat(row, 1) for row in rows]).numpy()
        return self._cached_patches

    def fit(self, images, labels, class_count):
        step, rng, samples = math.ceil(len(images) / MAX_TRAIN_IMAGES), np.random.default_rng(0), []
        patches_per_image = MAX_TRAIN_PATCHES * step // len(images)
        for image, target in zip(images[::step], labels[::step], strict=True):
            patches = self.compute_patches(image)
            one_hot = torch.from_numpy(target == np.arange(class_count)[:, None, None]).float()
            fractions = (
                functional.adaptive_avg_pool2d(one_hot, patches.shape[:2]).flatten(1).numpy()
            )
            indices = rng.permutation(np.flatnonzero(fractions.any(axis=0)))[:patches_per_image]
            x, y = patches.reshape(fractions.shape[1], -1), fractions.argmax(axis=0)
            samples.append((x[indices], y[indices]))
        x, y = map(np.concatenate, zip(*samples, strict=True))
        weights = np.bincount(y)[y] ** -self.balance
        self.classifier.fit(x, y, weights / weights.mean())
        return self

    def predict(self, image):
        patches = self.compute_patches(image)
        logits = self.classifier.predict_log_proba(patches.reshape(-1, patches.shape[2])).clip(-30)
        logits = torch.from_numpy(logits.T.reshape(1, -1, *patches.shape[:2])).float()
        upsampled = functional.interpolate(logits, image.shape[:2], mode="bilinear")[0]
        return self.classifier.classes_[upsampled.max(0).indices.numpy()]
