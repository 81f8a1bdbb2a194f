"""Multiple-instance learning on mosaics of tiles, half of which contain a small lesion."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import vgcn
from benchmarks.common import print_header, print_row, time_call


class MosaicSpec(NamedTuple):
    lesion_class: str  # A substring of the class name.
    tile_side: int  # In pixels.
    mosaic_side: int  # In tiles.
    lesion_side: int  # In tiles.


SPECS = {"kather": MosaicSpec("tumo", 150, 20, 2), "flowers": MosaicSpec("daisy", 192, 8, 1)}
MOSAIC_COUNTS = {"train": 200, "test": 80}


def write_mosaics(source, directory, spec):
    """Return each split's paths, labels, and top-left corners of the lesions in pixels."""
    lesion_class, tile_side, mosaic_side, lesion_side = spec
    dataset, rng = vgcn.load_dataset(source), np.random.default_rng(0)
    is_lesion = np.array([lesion_class in name.lower() for name in dataset.classes])[dataset.y]
    is_test, splits = rng.random(len(is_lesion)) < 0.25, {}
    for split, count in MOSAIC_COUNTS.items():
        in_split = is_test == (split == "test")
        normal_indices, lesion_indices = (
            np.flatnonzero(in_split & mask) for mask in (~is_lesion, is_lesion)
        )
        paths, corners = [directory / f"{split}-{i}.jpg" for i in range(count)], []
        for i, path in enumerate(paths):
            indices = rng.choice(normal_indices, (mosaic_side,) * 2, replace=False)
            top, left = rng.integers(0, mosaic_side - lesion_side + 1, 2)
            lesion = rng.choice(lesion_indices, (lesion_side,) * 2, replace=False)
            if i % 2:
                indices[top : top + lesion_side, left : left + lesion_side] = lesion
            corners.append((tile_side * left, tile_side * top))
            if not path.exists():
                mosaic = Image.new("RGB", (tile_side * mosaic_side,) * 2)
                for (y, x), index in np.ndenumerate(indices):
                    tile = Image.open(dataset.images[index]).resize((tile_side, tile_side))
                    mosaic.paste(tile, (tile_side * x, tile_side * y))
                mosaic.save(path, quality=90)
        splits[split] = paths, np.arange(count) % 2, np.array(corners)
    return splits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SPECS)
    parser.add_argument("source")
    parser.add_argument("--folder", dest="directory", type=Path, default=Path("vgcn-runs/mosaics"))
    parser.add_argument("--backbones", nargs="+", default=["auto"])
    arguments = parser.parse_args()
    (directory := arguments.directory / arguments.name).mkdir(parents=True, exist_ok=True)
    spec = SPECS[arguments.name]
    splits = write_mosaics(arguments.source, directory, spec)
    paths, y, corners = splits["test"]
    print_header("`backbone`", "Backbone used", "AUC", "Top region on the lesion", "Training")
    for backbone in arguments.backbones:
        model = vgcn.VGCNClassifier(backbone=backbone, random_state=0)
        _, seconds = time_call(model.fit, *splits["train"][:2])
        explanations = [model.explain(path, 1) for path in paths]
        top_positions = np.array([e.graph.full_pos[e.contributions.argmax()] for e in explanations])
        offsets = top_positions - corners
        is_hit = ((offsets >= 0) & (offsets <= spec.tile_side * spec.lesion_side)).all(axis=1)
        print_row(
            backbone,
            model.backbone_ or "none",
            f"{roc_auc_score(y, [e.probability for e in explanations]):.3f}",
            f"{is_hit[y == 1].mean():.0%}",
            f"{seconds:.0f} s",
        )


if __name__ == "__main__":
    main()
