"""Progress bars on stderr, and the expected duration of long steps."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

MEASURED_SECONDS = 10  # A step's rate is measured for at least this long.
MIN_ANNOUNCED_SECONDS = 180


class DurationEstimator:
    """Logs the expected duration of a long step once, soon after it starts."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._first: tuple[float, int] | None = None  # The time and the completed count.
        self._is_done = os.environ.get("RANK", "0") != "0"  # One process of a group logs.

    def update_progress(self, completed: int, total: int | None, _note: str | None = None) -> None:
        """The rate counts from the first call, which leaves out start-up and resumed work."""
        now = time.monotonic()
        start_time, start_count = self._first = self._first or (now, completed)
        is_measured = now - start_time >= MEASURED_SECONDS and completed > start_count
        if self._is_done or total is None or not is_measured:
            return
        seconds = (total - completed) * (now - start_time) / (completed - start_count)
        if seconds >= MIN_ANNOUNCED_SECONDS:
            self._is_done = True
            logging.getLogger("vgcn").warning(
                "%s: about %s minutes remain.", self._title, f"{seconds / 60:,.0f}"
            )


@contextmanager
def open_progress_bar(title: str, enabled: bool) -> Iterator[Callable[..., None]]:
    """Yield a callback `(completed, total, note=None)`, which shows no bar unless `enabled`."""
    estimator = DurationEstimator(title)
    if not enabled:
        yield estimator.update_progress
        return

    from rich import console, progress

    with progress.Progress(
        progress.TextColumn(f"{title:<11}"),
        progress.BarColumn(24),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console.Console(stderr=True),
        refresh_per_second=4,
        speed_estimate_period=math.inf,  # An epoch can outlast the default of 30 s.
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=None)

        def update_progress(completed: int, total: int, note: str | None = None) -> None:
            estimator.update_progress(completed, total)
            bar.update(task, completed=completed, total=total, description=note)

        yield update_progress
