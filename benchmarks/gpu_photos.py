"""On a GPU: predicting JPEG files with a linear probe, beside `transformers`."""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import vgcn
from benchmarks.common import COMPARISON_COLUMNS, compare_with_peers, print_header
from benchmarks.pretrained import IMAGENET_MEAN, IMAGENET_STD, crop_centre, load_backbone
from vgcn.settings.backbones import DEFAULT_BACKBONE

PHOTO_COUNT = 4096
PHOTO_SHAPE = 375, 500
PHOTO_BATCH_SIZE = 64


def write_photos(directory):
    """Return the paths of JPEG files that are distinct crops of two photos, and their labels."""
    photos, rng = load_sample_images().images, np.random.default_rng(0)
    paths, y = [], np.arange(PHOTO_COUNT) % 2
    for index, label in enumerate(y):
        top, left = rng.integers(np.subtract(photos[label].shape[:2], PHOTO_SHAPE))
        paths.append(Path(directory) / f"{index}.jpg")
        crop = photos[label][top : top + PHOTO_SHAPE[0], left : left + PHOTO_SHAPE[1]]
        Image.fromarray(crop).save(paths[-1], quality=90)
    return paths, y


def load_photo_batch(paths):
    return torch.from_numpy(np.stack(list(map(crop_centre, paths))))


def make_transformers_runner(paths):
    """Return a runner of a linear probe, whose persistent workers decode and resize the files."""
    backbone = load_backbone(torch.bfloat16).cuda()
    probe = torch.nn.Linear(2 * backbone.config.hidden_size, 2).cuda()
    mean, std = IMAGENET_MEAN.cuda(), IMAGENET_STD.cuda()
    loader = torch.utils.data.DataLoader(
        paths,
        PHOTO_BATCH_SIZE,
        num_workers=os.process_cpu_count(),
        collate_fn=load_photo_batch,
        pin_memory=True,
        persistent_workers=True,
    )

    @torch.inference_mode()
    def predict_photos():
        labels = []
        for pixels in loader:
            x = (pixels.cuda(non_blocking=True) / 255 - mean) / std
            tokens = backbone(x.permute(0, 3, 1, 2).bfloat16()).last_hidden_state.float()
            labels.append(probe(torch.hstack([tokens[:, 0], tokens[:, 1:].mean(1)])).argmax(1))
        return len(torch.cat(labels).cpu())

    return predict_photos


def compare_photos():
    with tempfile.TemporaryDirectory() as directory:
        paths, y = write_photos(directory)
        model = vgcn.VGCNClassifier("vgcn-probe", backbone=DEFAULT_BACKBONE, device="cuda")
        model.fit(paths[:256], y[:256])
        print_header(*COMPARISON_COLUMNS)
        compare_with_peers(
            {"Predicting photos": lambda: len(model.predict(paths))},
            {"`transformers`, bf16, behind a `DataLoader`": make_transformers_runner(paths)},
            3,
        )


if __name__ == "__main__":
    compare_photos()
