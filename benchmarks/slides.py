"""Time and memory for a JPEG-tiled slide of 40,000x40,000 pixels, and for a tenth of its area."""

import math
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

import vgcn
from benchmarks.common import (
    format_duration,
    get_peak_memory,
    parse_arguments,
    print_header,
    print_row,
    run_in_new_process,
    time_call,
)

TILE_SIDE = 256
REGION_COUNT_BY_SIDE = {12_649: 10_000, 40_000: 100_000}


def write_slide(path, image, side):
    """Write a TIFF of ``side`` x ``side`` pixels that repeats the tiles of ``image``."""
    row_count, column_count = (length // TILE_SIDE for length in image.shape[:2])
    encoded_tiles = {
        (y, x): imagecodecs.jpeg_encode(
            image[y * TILE_SIDE :, x * TILE_SIDE :][:TILE_SIDE, :TILE_SIDE].copy(), 80
        )
        for y, x in np.ndindex(row_count, column_count)
    }
    grid_shape = (math.ceil(side / TILE_SIDE),) * 2
    tifffile.imwrite(
        path,
        (encoded_tiles[y % row_count, x % column_count] for y, x in np.ndindex(grid_shape)),
        shape=(side, side, 3),
        dtype="u1",
        tile=(TILE_SIDE, TILE_SIDE),
        compression="jpeg",
        photometric="rgb",
        bigtiff=True,
    )


def measure_slide(path, region_count):
    vgcn.image_to_graph(np.zeros((2100, 2100, 3), np.uint8), region_size=16)  # Loads the kernels.
    graph, seconds = time_call(vgcn.image_to_graph, path, region_count)
    assert graph.num_nodes == region_count
    return seconds, get_peak_memory()


def main():
    image = np.array(Image.open(*parse_arguments(__doc__, image="a large RGB image, to be tiled")))
    print_header("Slide", "Time", "ns per pixel", "Peak memory")
    for side, region_count in REGION_COUNT_BY_SIDE.items():
        with tempfile.TemporaryDirectory() as directory:
            write_slide(path := Path(directory) / "slide.tif", image, side)
            seconds, peak_bytes = run_in_new_process(measure_slide, path, region_count)
        print_row(
            f"{side:,}x{side:,}, {region_count:,} regions",
            format_duration(seconds),
            f"{1e9 * seconds / side**2:.1f}",
            f"{peak_bytes / 2**30:.2f} GiB",
        )


if __name__ == "__main__":
    main()
