"""Limit PyTorch's thread count to the cores that other processes leave free.

PyTorch's threads spin-wait at a barrier after every operation. If one thread is preempted, all of
them stall for that time slice, and a job takes several times as long as with one thread fewer.
"""

import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import psutil
import torch

MIN_SAMPLE_INTERVAL_SECONDS = 0.2
MAX_SAMPLE_INTERVAL_SECONDS = 5.0  # An older sample is stale.
MAX_EXTERNAL_LOAD = 0.4  # A core counts as free if other processes use at most this fraction of it.


class _CpuSample(NamedTuple):
    """Cumulative clocks. ``idle_seconds`` is summed over the cores in the affinity mask."""

    wall_seconds: float
    process_seconds: float
    idle_seconds: float

    @classmethod
    def read_clocks(cls) -> _CpuSample:
        times = psutil.cpu_times(percpu=True)
        affinity = (
            os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
        )
        # A container may report only its own cores, renumbered from 0.
        core_times = [times[core] for core in affinity] if max(affinity) < len(times) else times
        # Niced processes yield the core, and fewer threads would not reduce steal time.
        idle_states = "idle", "iowait", "nice", "steal"
        idle_seconds = sum(getattr(core, state, 0) for core in core_times for state in idle_states)
        return cls(time.monotonic(), time.process_time(), idle_seconds)


class _CpuMonitor:
    def __init__(self) -> None:
        self._last_sample: _CpuSample | None = None
        self._free_core_count: int | None = None

    def count_free_cores(self) -> int | None:
        """Return how many cores were recently idle or used by this process, or None if unknown."""
        if (
            previous := self._last_sample
        ) and time.monotonic() - previous.wall_seconds < MIN_SAMPLE_INTERVAL_SECONDS:
            return self._free_core_count
        self._last_sample = current = _CpuSample.read_clocks()
        self._free_core_count = None
        if (
            previous
            and (seconds := current.wall_seconds - previous.wall_seconds)
            < MAX_SAMPLE_INTERVAL_SECONDS
        ):
            core_count = (
                current.process_seconds
                - previous.process_seconds
                + current.idle_seconds
                - previous.idle_seconds
            ) / seconds
            self._free_core_count = max(int(core_count + MAX_EXTERNAL_LOAD), 1)
        return self._free_core_count


_monitor = _CpuMonitor()


def iter_with_thread_limit[T](steps: Iterable[T]) -> Iterator[T]:
    """Yield ``steps``, limiting PyTorch's thread count to the free cores before each one."""
    max_threads = torch.get_num_threads()
    try:
        for step in steps:
            if max_threads > 1:
                _set_thread_count(min(_monitor.count_free_cores() or max_threads, max_threads))
            yield step
    finally:
        _set_thread_count(max_threads)


def _set_thread_count(thread_count: int) -> None:
    if thread_count != torch.get_num_threads():
        torch.set_num_threads(thread_count)
