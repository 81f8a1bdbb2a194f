"""Superpixels of edge-case inputs, on one thread: vgcn against fast-slic, or else scikit-image."""

import numpy as np
from fast_slic.avx2 import SlicAvx2
from PIL import Image
from skimage.segmentation import slic

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    compare_with_peers,
    make_call_runner,
    parse_arguments,
    print_header,
    tile_image,
)


def read_cropped_photo(path):
    """Read an image without its top and left thirds."""
    photo = np.array(Image.open(path))
    return photo[len(photo) // 3 :, photo.shape[1] // 3 :]


def iter_cases(photo):
    """Yield each case's name, image, region count and mask."""
    rng, square = np.random.default_rng(0), tile_image(photo, 512, 512)
    y, x = np.ogrid[-256:256, -256:256]
    bands = np.dstack([np.roll(square, 7 * k, axis=0)[..., k % 3] for k in range(13)])
    yield "9x7, 5 regions", tile_image(photo, 7, 9), 5, None
    yield "101x67, 75 regions", tile_image(photo, 67, 101), 75, None
    yield "224x224, 1,000 regions", tile_image(photo, 224, 224), 1000, None
    yield "481x321, 400 regions", tile_image(photo, 321, 481), 400, None
    yield "997x613, 333 regions", tile_image(photo, 613, 997), 333, None
    yield "8191x33, 250 regions", tile_image(photo, 33, 8191), 250, None
    yield "33x8191, 250 regions", tile_image(photo, 8191, 33), 250, None
    yield "512x512, 5 regions", square, 5, None
    yield "2048x2048, 50,000 regions", tile_image(photo, 2048, 2048), 50_000, None
    yield "512x512, noise", rng.integers(0, 256, square.shape, np.uint8), 400, None
    yield "512x512, float64", square / 255, 400, None
    yield "512x512, non-contiguous", tile_image(photo, 1024, 512)[::-2].swapaxes(0, 1), 400, None
    yield "512x512, 13 channels of uint16", bands * np.uint16(16), 400, None
    yield "512x512, a circular mask", square, 400, x * x + y * y < 240**2


def run_fast_slic(image, region_count):
    """fast-slic takes only contiguous 8-bit RGB, so the conversion counts towards its time."""
    pixels = (255 * image + 0.5).astype(np.uint8) if image.dtype.kind == "f" else image
    segmenter = SlicAvx2(region_count, compactness=12.5, num_threads=1)
    return segmenter.iterate(np.ascontiguousarray(pixels))


def main():
    photo = read_cropped_photo(*parse_arguments(__doc__, image="a large RGB image"))
    print_header(*COMPARISON_COLUMNS)
    for name, image, region_count, mask in iter_cases(photo):
        runners = {name: make_call_runner(vgcn.segment, image, region_count, mask=mask, n_jobs=1)}
        if mask is None and image.shape[2] == 3:
            peer_runner = make_call_runner(run_fast_slic, image, region_count)
            compare_with_peers(runners, {"fast-slic": peer_runner}, 15)
        else:
            peer_runner = make_call_runner(slic, image, region_count, 12.5, mask=mask)
            compare_with_peers(runners, {"scikit-image": peer_runner}, 3)


if __name__ == "__main__":
    main()
