"""Timing and Markdown output for the benchmarks. Each prints one block of a page in docs/."""

import argparse
import csv
import math
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np

import vgcn

COMPARISON_COLUMNS = "Task", "vgcn", "Peer", "Peer's time", "Ratio"


def parse_arguments(description, **help_by_name):
    """Return the positional command-line arguments, in the order of ``help_by_name``."""
    parser = argparse.ArgumentParser(description=description)
    for name, help_text in help_by_name.items():
        parser.add_argument(name, help=help_text)
    return vars(parser.parse_args()).values()


def load_dataset_argument(description):
    """Load the dataset that is the only command-line argument."""
    return vgcn.load_dataset(*parse_arguments(description, data="as for `vgcn train`"))


def read_split(run_directory):
    with (Path(run_directory) / "split.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def tile_image(image, height, width):
    """Repeat ``image`` to fill ``height`` x ``width`` pixels."""
    rows, columns = np.arange(height) % image.shape[0], np.arange(width) % image.shape[1]
    return image.take(rows, 0).take(columns, 1)


def subsample(items, max_count):
    """Return at most ``max_count`` evenly spaced items."""
    return items[:: math.ceil(len(items) / max_count)]


def time_call(function, *arguments, **options):
    """Return the result of the call, and its wall-clock seconds."""
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def time_cold_fit(model, *arguments):
    """Return the wall-clock and the CPU seconds of ``model.fit``, with an empty feature cache."""
    with (
        tempfile.TemporaryDirectory() as directory,
        patch("vgcn.backbones.cache.get_cache_directory", lambda: Path(directory)),
    ):
        start = time.process_time()
        return time_call(model.fit, *arguments)[1], time.process_time() - start


def make_call_runner(function, *arguments, **options):
    """Return a runner that calls ``function`` once."""
    return make_loop_runner(lambda _: function(*arguments, **options), [None])


def make_loop_runner(function, items):
    """Return a runner that calls ``function`` on each item and discards the results."""

    def run():
        for item in items:
            function(item)
        return len(items)

    return run


def time_runners(runners, round_count=5, clock=time.perf_counter):
    """Return the median seconds per item of each runner, a function that returns its item count.

    After one warm-up call each, the runners are interleaved, so that load affects them equally.
    """
    for runner in runners.values():
        runner()
    timings = {name: [] for name in runners}
    for _ in range(round_count):
        for name, runner in runners.items():
            start, item_count = clock(), runner()
            timings[name].append((clock() - start) / item_count)
    return {name: statistics.median(samples) for name, samples in timings.items()}


def compare_with_peers(runners, peer_runners, round_count=5):
    """Time all the runners, and print each of ``runners`` against the fastest peer."""
    timings = time_runners(runners | peer_runners, round_count)
    for task in runners:
        print_comparison(timings, task, min(peer_runners, key=timings.get))


def print_comparison(timings, task, peer):
    ratio = f"{format_number(timings[peer] / timings[task])}x"
    print_row(task, format_duration(timings[task]), peer, format_duration(timings[peer]), ratio)


def print_header(*columns):
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_timings(title, columns):
    """Print a table in which each of ``columns`` is a result of `time_runners`."""
    print_header(title, *columns)
    for name in next(iter(columns.values())):
        print_row(name, *(format_duration(timings[name]) for timings in columns.values()))


def format_number(number):
    return f"{number:,.{2 if number < 10 else 1 if number < 100 else 0}f}"


def format_duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{format_number(scale * seconds)} {unit}"


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def get_peak_memory(*, reset=False):
    """Return the peak resident bytes of this Linux process. ``reset`` first clears the peak."""
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
