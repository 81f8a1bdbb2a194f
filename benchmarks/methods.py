"""Each superpixel method on BSDS500, on one thread, against scikit-image's and OpenCV's."""

import argparse
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from skimage.segmentation import mark_boundaries, slic

import vgcn
from benchmarks.common import print_header, print_row, time_call
from benchmarks.superpixel_metrics import score_superpixels
from vgcn.paper.report import create_subplots
from vgcn.settings.graphs import METRICS
from vgcn.superpixels.methods import METHODS

REGION_COUNT = 400
COMPACTNESS = 12.5
VARIANTS = {name: {"method": name} for name in METHODS}
VARIANTS |= {"snic, not coarse": {"coarse": False}}
VARIANTS |= {f"snic, {name}": {"metric": name} for name in METRICS[1:]}


def run_opencv(image, slic_algorithm=None):
    """Return the labels of one of OpenCV's SLIC variants, or of its LSC by default."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    region_size = round((image.size / 3 / REGION_COUNT) ** 0.5)
    if slic_algorithm is None:
        segmenter = cv2.ximgproc.createSuperpixelLSC(lab, region_size)
    else:
        segmenter = cv2.ximgproc.createSuperpixelSLIC(lab, slic_algorithm, region_size, COMPACTNESS)
    segmenter.iterate(10)
    segmenter.enforceLabelConnectivity()
    return segmenter.getLabels()


PEERS = {
    "slic, scikit-image": partial(slic, n_segments=REGION_COUNT, compactness=COMPACTNESS),
    "slico, scikit-image": partial(
        slic, n_segments=REGION_COUNT, compactness=COMPACTNESS, slic_zero=True
    ),
    "slic, OpenCV": partial(run_opencv, slic_algorithm=cv2.ximgproc.SLIC),
    "slico, OpenCV": partial(run_opencv, slic_algorithm=cv2.ximgproc.SLICO),
    "manifold-slic, OpenCV": partial(run_opencv, slic_algorithm=cv2.ximgproc.MSLIC),
    "lsc, OpenCV": run_opencv,
}


def draw_gallery(photo_path, output_path):
    image = Image.open(photo_path)
    image.thumbnail((512, 512))
    figure, subplots = create_subplots(len(VARIANTS), 4)
    figure.set_figheight(figure.get_figheight() * (image.height / image.width + 0.08))
    for axes, (name, options) in zip(subplots, VARIANTS.items(), strict=True):
        labels = vgcn.segment(image, 150, **options)
        axes.imshow(mark_boundaries(np.array(image), labels + 1, mode="inner"))
        axes.set_title(name)
        axes.set_axis_off()
    figure.savefig(output_path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", type=Path, help="NAME.jpg, and NAME.npz with segmentations and boundaries"
    )
    parser.add_argument("--gallery", nargs=2, type=Path, metavar=("PHOTO", "OUTPUT"))
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    paths = sorted(arguments.directory.glob("*.jpg"))
    images = [np.array(Image.open(path)) for path in paths]
    ground_truths = [dict(np.load(path.with_suffix(".npz"))) for path in paths]
    run_vgcn = partial(vgcn.segment, n_segments=REGION_COUNT, compactness=COMPACTNESS, n_jobs=1)
    methods = {name: partial(run_vgcn, **options) for name, options in VARIANTS.items()} | PEERS
    print_header(
        "Method", "Regions", "Boundary recall", "Achievable accuracy", "Boundary density", "ms"
    )
    for name, segment in sorted(methods.items()):
        segment(images[0])  # Warm-up.
        label_maps, seconds = time_call(list, map(segment, images))
        rows = [
            (len(np.unique(labels)), *score_superpixels(labels + 1, ground_truth))
            for labels, ground_truth in zip(label_maps, ground_truths, strict=True)
        ]
        region_count, *scores = np.mean(rows, axis=0)
        print_row(
            name,
            f"{region_count:.0f}",
            *(f"{score:.3f}" for score in scores),
            f"{1e3 * seconds / len(images):.1f}",
        )
    if arguments.gallery:
        draw_gallery(*arguments.gallery)


if __name__ == "__main__":
    main()
