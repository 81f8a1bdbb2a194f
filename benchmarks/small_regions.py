"""Small superpixels on one thread: their speed and their fit to masks, against fast-slic."""

from functools import partial

import numpy as np

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    compare_with_peers,
    make_call_runner,
    make_loop_runner,
    parse_arguments,
    print_header,
    print_row,
    tile_image,
)
from benchmarks.inputs import read_cropped_photo, run_fast_slic
from benchmarks.superpixel_metrics import iter_test_crops, score_superpixels

REGION_AREAS = 36, 64, 120  # In pixels.
IMAGE_SIDES = 224, 1024, 4096
TILE_SIDE = 1024  # fast-slic allows at most 65,534 regions, so it gets a large image in tiles.
METHODS = {
    "vgcn": vgcn.segment,
    "`coarse=False`": partial(vgcn.segment, coarse=False),
    "fast-slic": lambda image, region_count: run_fast_slic(image, region_count) + 1,
}


def compare_speed(image, region_area):
    side = len(image)
    region_count, tiles_per_side = side**2 // region_area, max(side // TILE_SIDE, 1)
    strips = np.vsplit(image, tiles_per_side)
    tiles = [tile.copy() for strip in strips for tile in np.hsplit(strip, tiles_per_side)]
    segment_tile = partial(run_fast_slic, region_count=region_count // len(tiles))
    task = f"{side}x{side}, regions of {region_area} pixels"
    compare_with_peers(
        {task: make_call_runner(vgcn.segment, image, region_count, n_jobs=1)},
        {"fast-slic": make_call_runner(make_loop_runner(segment_tile, tiles))},
        max(3, 8192 // side),
    )


def format_mean_scores(segment, crops, region_area):
    scores = [
        score_superpixels(segment(image, image.size // 3 // region_area), ground_truth)
        for image, ground_truth in crops
    ]
    return "{:.4f}, {:.4f}, {:.3f}".format(*np.mean(scores, axis=0))


def main():
    path, *directories = parse_arguments(__doc__, image="a large RGB image", camvid="", dubai="")
    photo = read_cropped_photo(path)
    print_header(*COMPARISON_COLUMNS)
    for side in IMAGE_SIDES:
        image = tile_image(photo, side, side)
        for area in REGION_AREAS:
            compare_speed(image, area)

    print_header("Boundary recall, achievable accuracy, boundary density", *METHODS)
    for name, directory in zip(("camvid", "dubai"), directories, strict=True):
        crops = list(iter_test_crops(name, directory))
        for area in REGION_AREAS:
            cells = (format_mean_scores(segment, crops, area) for segment in METHODS.values())
            print_row(f"{name}, regions of {area} pixels", *cells)


if __name__ == "__main__":
    main()
