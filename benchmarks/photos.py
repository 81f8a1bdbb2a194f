"""Prediction for 12-megapixel JPEG files, against only decoding them in full with Pillow."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import vgcn
from benchmarks.common import (
    COMPARISON_COLUMNS,
    compare_with_peers,
    parse_arguments,
    print_header,
    tile_image,
)

IMAGE_COUNT = 24
HEIGHT = 3000
WIDTH = 4000
JPEG_QUALITY = 90


def measure_prediction(name, model, paths, thread_count):
    def decode_files():
        with ThreadPoolExecutor(thread_count) as pool:
            return len(list(pool.map(lambda path: Image.open(path).load() and None, paths)))

    torch.set_num_threads(thread_count)
    model.set_params(n_jobs=thread_count)
    megabytes = np.mean([path.stat().st_size for path in paths]) / 1e6
    task = f"{name}, {megabytes:.1f} MB, {thread_count} thread(s)"
    compare_with_peers(
        {task: lambda: len(model.predict(paths))}, {"Pillow, decoding only": decode_files}
    )


def main():
    source, photo_path = parse_arguments(
        __doc__, data="a directory of photos per class", photo="a large photo"
    )
    dataset = vgcn.load_dataset(source)
    model = vgcn.VGCNClassifier(epochs=1, backbone="none", random_state=0).fit(dataset)
    photo = tile_image(np.asarray(Image.open(photo_path).convert("RGB")), HEIGHT, WIDTH)
    image_factories = {
        "Detailed": lambda index: Image.fromarray(np.roll(photo, 100 * index, axis=1)),
        "Upscaled": lambda index: Image.open(dataset.images[index]).resize((WIDTH, HEIGHT)),
    }
    print_header(*COMPARISON_COLUMNS)
    for name, make_image in image_factories.items():
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory) / f"{index}.jpg" for index in range(IMAGE_COUNT)]
            for index, path in enumerate(paths):
                make_image(index).save(path, quality=JPEG_QUALITY)
            for thread_count in (1, 2):
                measure_prediction(name, model, paths, thread_count)


if __name__ == "__main__":
    main()
