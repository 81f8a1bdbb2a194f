"""Run the later stages of a typical job on synthetic data to populate Numba's cache.

Numba compiles one kernel at a time per process. On a first run, this module therefore runs in
subprocesses, and the command loads their kernels from the cache. Other jobs are not slowed down.
"""

import gc
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from vgcn.features.blocks import get_layout_from_settings
from vgcn.geometry.voronoi import VoronoiDiagram
from vgcn.graphs.arrays import NO_LABELS, GraphArrays
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.single_image import image_to_graph
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.inputs import PixelFormat

IMAGE_SIDE = 16  # Pixels.


def compile_feature_kernels() -> None:
    image = (
        np.arange(IMAGE_SIDE * IMAGE_SIDE * 3).astype(np.uint8).reshape(IMAGE_SIDE, IMAGE_SIDE, 3)
    )
    image_to_graph(image, labels=np.eye(IMAGE_SIDE, dtype=int), features="rich")


def compile_outline_kernels() -> None:
    VoronoiDiagram(np.eye(IMAGE_SIDE, dtype=np.int32))


def compile_network_kernels(precision: str, *, training: bool, backward: bool) -> None:
    import torch

    from vgcn.nn.batch import collate
    from vgcn.nn.hardware import choose_hardware
    from vgcn.nn.models.geo import Geo

    torch.set_num_threads(1)
    settings = GraphSettings(features="rich", pixel_format=PixelFormat(3))
    x = np.zeros(
        (IMAGE_SIDE * IMAGE_SIDE, len(get_layout_from_settings(settings).names)), np.float32
    )
    pos = np.argwhere(np.ones((IMAGE_SIDE, IMAGE_SIDE))).astype(np.float32, order="C")
    pairs, pair_features = np.array([[0, 1]], np.int32), np.zeros((1, 2), np.float32)
    sizes = np.array([[len(x), 1, IMAGE_SIDE, IMAGE_SIDE]], np.int64)
    graphs = GraphSet(GraphArrays(x, pos, pairs, pair_features, NO_LABELS, sizes), settings)
    batch = collate(graphs, np.zeros(2, np.int64)).to(
        "cpu", choose_hardware("cpu", precision).dtype
    )
    # Kernels are specialised by vector width, so use one layer width for each.
    widths = [48, 64, 32] if backward else [48]
    logits = Geo(x.shape[1], 2, [[width, 2] for width in widths]).train(training)(batch)
    if backward:
        logits.sum().backward()


STAGES: dict[str, Callable[[], None]] = {
    "features": compile_feature_kernels,
    "outlines": compile_outline_kernels,
    "prediction": partial(compile_network_kernels, "auto", training=False, backward=False),
    "training": partial(compile_network_kernels, "auto", training=True, backward=True),
    "explanation": partial(compile_network_kernels, "fp32", training=False, backward=True),
}

if __name__ == "__main__":
    gc.disable()
    for stage in sys.argv[1:]:
        STAGES[stage]()
