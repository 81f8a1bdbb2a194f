"""Wall-clock time of whole commands, with a cold and a warm kernel cache."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import format_duration, parse_arguments, print_header, print_row, time_call
from vgcn.datasets.directories import find_images

IMAGES_PER_CLASS = 25
MAX_REPEATED_SECONDS = 3  # A faster command is timed seven times.
COMMANDS = (
    "vgcn --help",
    "vgcn graph tile.jpg -o out.png --overwrite",
    "vgcn graph tile.jpg -o out.safetensors --overwrite",
    "vgcn train tiles -o run --overwrite --preset fast --backbone none",
    "vgcn evaluate run tiles",
    "vgcn predict run tile.jpg",
    "vgcn explain run tile.jpg -o out.png --overwrite",
    "vgcn demo",
)


def time_command(arguments, directory):
    """Time Python with ``arguments``. The caches are in ``directory``, and hold no graphs."""
    shutil.rmtree(directory / "graphs", ignore_errors=True)
    caches = {"NUMBA_CACHE_DIR": str(directory / "kernels"), "VGCN_DATA": str(directory)}
    return time_call(
        subprocess.run,
        [sys.executable, *arguments],
        cwd=directory,
        env=os.environ | caches,
        check=True,
        capture_output=True,
    )[1]


def time_warm_command(arguments, directory):
    timings = [time_command(arguments, directory)]
    if timings[0] < MAX_REPEATED_SECONDS:
        timings += [time_command(arguments, directory) for _ in range(6)]
    return statistics.median(timings)


def main():
    (source,) = parse_arguments(__doc__, tiles="a directory of JPEG files per class")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for class_directory in filter(Path.is_dir, Path(source).iterdir()):
            (destination := directory / "tiles" / class_directory.name).mkdir(parents=True)
            for path in find_images(class_directory)[:IMAGES_PER_CLASS]:
                shutil.copyfile(path, destination / path.name)
        shutil.copyfile(path, directory / "tile.jpg")
        print_header("Command", "First run", "Kernels compiled", "Later runs")
        for command in COMMANDS:
            shutil.rmtree(directory / "kernels", ignore_errors=True)
            arguments = ["-m", *command.split()]
            cold_time = format_duration(time_command(arguments, directory))
            kernel_count = len(list(directory.glob("kernels/*/*.nbc")))
            warm_time = format_duration(time_warm_command(arguments, directory))
            print_row(f"`{command}`", cold_time, kernel_count, warm_time)
        for module in ("numpy", "torch", "torch_geometric"):
            seconds = time_warm_command(["-c", f"import {module}"], directory)
            print_row(f'`python -c "import {module}"`', "", "", format_duration(seconds))


if __name__ == "__main__":
    main()
