"""Small images to graphs: vgcn against PyG's transforms and fast-slic, on one thread."""

import numpy as np
import torch
from fast_slic.avx2 import SlicAvx2
from torch_geometric.transforms import Compose, Delaunay, ToSLIC

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    make_loop_runner,
    parse_arguments,
    print_comparison,
    print_header,
    time_runners,
)

REGION_COUNT = 64
PYG = "PyG `ToSLIC` + `Delaunay`"
FAST_SLIC = "fast-slic, labels only"


def measure_images(images):
    _, height, width, channel_count = images.shape
    # The peers' inputs are converted before timing, and they do not have to compute edge_index.
    tensors = list(torch.from_numpy(images[:500] / np.float32(255)).permute(0, 3, 1, 2))
    rgb_images = np.ascontiguousarray(np.broadcast_to(images[:500], (500, height, width, 3)))
    compactness = 10 if channel_count == 3 else 0.25
    pyg_transform = Compose([ToSLIC(n_segments=REGION_COUNT, compactness=compactness), Delaunay()])
    fast_slic = SlicAvx2(num_components=REGION_COUNT, num_threads=1)

    def build_graphs(count, **options):
        return vgcn.images_to_graphs(images[:count], n_segments=REGION_COUNT, n_jobs=1, **options)

    def build_and_apply(function, count):
        return make_loop_runner(function, build_graphs(count, keep_labels=True))()

    def build_edge_index(image):
        return vgcn.image_to_graph(image, REGION_COUNT).edge_index

    prefix = f"{width}x{height} {'RGB' if channel_count == 3 else 'grey'}"
    tasks = {  # The runner, and its peers.
        f"{prefix}, `images_to_graphs`": (lambda: len(build_graphs(3000)), [PYG, FAST_SLIC]),
        f"{prefix}, with Voronoi diagrams": (
            lambda: build_and_apply(lambda graph: graph.voronoi, 1000),
            [FAST_SLIC],
        ),
        f"{prefix}, with Shapely polygons": (
            lambda: build_and_apply(lambda graph: graph.voronoi.polygons(), 500),
            [FAST_SLIC],
        ),
        f"{prefix}, `image_to_graph`": (make_loop_runner(build_edge_index, images[:1000]), [PYG]),
        f"{prefix}, `ToVoronoiGraph`": (
            make_loop_runner(vgcn.ToVoronoiGraph(REGION_COUNT), tensors),
            [PYG],
        ),
    }
    peer_runners = {
        PYG: make_loop_runner(pyg_transform, tensors[:100]),
        FAST_SLIC: make_loop_runner(fast_slic.iterate, rgb_images),
    }
    timings = time_runners({task: runner for task, (runner, _) in tasks.items()} | peer_runners, 9)
    for task, (_, peers) in tasks.items():
        for peer in peers:
            print_comparison(timings, task, peer)


def main():
    torch.set_num_threads(1)
    sources = parse_arguments(__doc__, grey="a dataset of grey images", rgb="one of RGB images")
    print_header(*COMPARISON_COLUMNS)
    for source in sources:
        measure_images(vgcn.load_dataset(source).images)


if __name__ == "__main__":
    main()
