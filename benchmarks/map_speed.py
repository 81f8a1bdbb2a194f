"""The time to map an image without a backbone, against the U-Net, from small to large images."""

import argparse
import time

import torch

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    make_loop_runner,
    print_comparison,
    print_header,
    tile_image,
    time_runners,
)
from benchmarks.segmentation_data import DATASETS, load_splits, read_arrays
from benchmarks.unet import UNet

IMAGE_SIDES = 224, 512, 1024, 4096
IMAGE_COUNT = 12
PIXELS_PER_ROUND = 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=DATASETS)
    parser.add_argument("directory")
    parser.add_argument("--run", help="a segmenter without a backbone; by default, one is trained")
    parser.add_argument("--sides", type=int, nargs="+", default=IMAGE_SIDES)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    (train, _, test), class_count = load_splits(arguments.name, arguments.directory)
    if arguments.run:
        model = vgcn.load_model(arguments.run)
    else:
        model = vgcn.VGCNSegmenter(backbone="none", epochs=1, random_state=0)
        model.fit(*read_arrays(train))
    model.n_jobs = torch.get_num_threads()
    unet = UNet(0, None)  # Its speed does not depend on its weights.
    unet.network = unet._make_network(class_count).eval()

    images = read_arrays(test, IMAGE_COUNT).images
    print_header(*COMPARISON_COLUMNS)
    for side in arguments.sides:
        count = max(PIXELS_PER_ROUND // side**2, 1)
        inputs = [tile_image(image, side, side) for image in images[::-1][:count]]
        task, peer = f"{side}x{side}", f"U-Net, {unet.dtype}"
        runners = {
            task: make_loop_runner(model.predict, inputs),
            peer: make_loop_runner(unet.predict, inputs),
        }
        print_comparison(time_runners(runners, 2 if side > 2048 else 7, clock), task, peer)


if __name__ == "__main__":
    main()
