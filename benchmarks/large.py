"""Large images and video frames: vgcn against fast-slic's labels, on one thread and on all."""

from functools import partial
from itertools import islice

import numpy as np
import torch
from fast_slic.avx2 import SlicAvx2
from PIL import Image

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    compare_with_peers,
    format_duration,
    get_peak_memory,
    make_call_runner,
    make_loop_runner,
    parse_arguments,
    print_header,
    print_row,
    run_in_new_process,
    tile_image,
    time_runners,
)
from benchmarks.inputs import run_fast_slic
from vgcn._threads import count_threads
from vgcn.io.video import read_frames

IMAGE_SIDES = 2048, 7000
REGION_COUNT = 1024
FRAME_REGION_COUNT = 400
FRAME_COUNT = 40


def build_graph_and_polygons(image, n_jobs):
    graph = vgcn.image_to_graph(image, REGION_COUNT, n_jobs=n_jobs)
    return graph.edge_index, graph.voronoi.polygons()


def make_peer_runners(images, region_count, thread_count):
    def run():
        segmenter = SlicAvx2(region_count, compactness=12.5, num_threads=thread_count)
        return make_loop_runner(segmenter.iterate, images)()

    return {"fast-slic, labels only": run}


def run_downsampled_fast_slic(image, factor):
    """Segment a copy of ``image`` that is downsampled by ``factor``, and upsample the labels."""
    labels = run_fast_slic(np.array(Image.fromarray(image).reduce(factor)), REGION_COUNT)
    return labels.repeat(factor, 1).repeat(factor, 0)


def compute_reconstruction_error(image, labels):
    """Return the RMS difference between a pixel and its region's mean, in grey levels."""
    labels, squared_error = labels.ravel().astype(np.intp) + 1, 0
    for values in image.reshape(-1, 3).T:
        sums, areas = np.bincount(labels, values), np.maximum(np.bincount(labels), 1)
        sum_of_squares = np.square(values, dtype=np.float32).sum(dtype=float)
        squared_error += sum_of_squares - (sums**2 / areas).sum()
    return (squared_error / image.size) ** 0.5


def compare_downsampled_peers(image):
    methods = {
        "vgcn": partial(vgcn.segment, image, REGION_COUNT, n_jobs=1),
        "fast-slic": partial(run_fast_slic, image, REGION_COUNT),
    }
    for factor in (2, 4, 8):
        name = f"fast-slic at 1/{factor} of the side"
        methods[name] = partial(run_downsampled_fast_slic, image, factor)
    timings = time_runners({name: make_call_runner(method) for name, method in methods.items()}, 3)
    title = f"Labels of {len(image)}x{len(image)}, 1 thread"
    print_header(title, "Time", "Relative to vgcn", "RMS error")
    for name, segment in methods.items():
        print_row(
            name,
            format_duration(timings[name]),
            f"{timings[name] / timings['vgcn']:.1f}",
            f"{compute_reconstruction_error(image, segment()):.1f}",
        )


def measure_memory_increase(path, side):
    """Return the peak memory that a graph adds to a warm process, relative to the image's bytes."""
    image = tile_image(np.array(Image.open(path)), side, side)
    build_graph_and_polygons(image[:2048, :2048], -1)
    baseline = get_peak_memory(reset=True)
    build_graph_and_polygons(image, -1)
    return (get_peak_memory() - baseline) / image.nbytes


def main():
    video, path = parse_arguments(__doc__, video="a clip", image="a large RGB image, to be tiled")
    clip = islice(read_frames(video), 60, 60 + FRAME_COUNT)
    frames = [np.array(Image.fromarray(frame.pixels).resize((1280, 720))) for frame in clip]
    # The default network and features. Its weights do not affect its speed.
    model = vgcn.VGCNClassifier(
        n_segments=FRAME_REGION_COUNT, epochs=1, backbone="none", device="cpu"
    ).fit(frames, np.arange(FRAME_COUNT) % 2)

    print_header(*COMPARISON_COLUMNS)
    for thread_count in sorted({1, count_threads(-1)}):
        suffix = "1 thread" if thread_count == 1 else f"{thread_count} threads"
        for side in IMAGE_SIDES:
            image = tile_image(np.array(Image.open(path)), side, side)
            runners = {
                f"{side}x{side}, labels, {suffix}": make_call_runner(
                    vgcn.segment, image, REGION_COUNT, n_jobs=thread_count
                ),
                f"{side}x{side}, graph and polygons, {suffix}": make_call_runner(
                    build_graph_and_polygons, image, thread_count
                ),
            }
            compare_with_peers(runners, make_peer_runners([image], REGION_COUNT, thread_count), 3)
        torch.set_num_threads(thread_count)
        model.set_params(n_jobs=thread_count)
        compare_with_peers(
            {f"1280x720, frame to class, {suffix}": lambda: sum(1 for _ in model.stream(frames))},
            make_peer_runners(frames, FRAME_REGION_COUNT, thread_count),
            3,
        )
    compare_downsampled_peers(image)
    increase = run_in_new_process(measure_memory_increase, path, side)
    print(
        f"\nFor the whole {side}x{side} graph, memory rises by {increase:.2f} times the decoded "
        "image."
    )


if __name__ == "__main__":
    main()
