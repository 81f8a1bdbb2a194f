"""Peak memory and time per image of one epoch of `vgcn train`, on 50,000 and 500,000 images."""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import vgcn
from benchmarks.common import (
    format_duration,
    parse_arguments,
    print_header,
    print_row,
    run_in_new_process,
)

IMAGE_COUNTS = 50_000, 500_000


def write_shifted_dataset(source, image_count, directory):
    """Repeat a dataset to ``image_count`` images, with a different shift in each repeat."""
    dataset = vgcn.load_dataset(source)
    repeat_count = math.ceil(image_count / len(dataset))
    images = np.concatenate(
        [np.roll(dataset.images, (i % 4, i // 4), axis=(1, 2)) for i in range(repeat_count)]
    )
    labels = np.tile(dataset.y, repeat_count)
    np.savez(directory / "train.npz", images=images[:image_count], labels=labels[:image_count])


def measure_training(source, image_count):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # A child's peak memory starts at its parent's, so this process must stay small.
        run_in_new_process(write_shifted_dataset, source, image_count, directory)
        arguments = ["train", directory, "-o", directory / "run", "--epochs", "1"]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "vgcn", *arguments], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit(f"`vgcn train` failed with exit code {os.waitstatus_to_exitcode(status)}.")
    return f"{usage.ru_maxrss / 2**20:.2f} GiB", format_duration(seconds / image_count)


def main():
    (source,) = parse_arguments(__doc__, data="as for `vgcn train`")
    measure_training(source, IMAGE_COUNTS[0])  # Compiles the kernels.
    print_header("Images", "Peak memory", "Per image")
    for image_count in IMAGE_COUNTS:
        print_row(f"{image_count:,}", *measure_training(source, image_count))


if __name__ == "__main__":
    main()
