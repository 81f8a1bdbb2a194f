"""Running independent tasks on a Dask cluster or in this process."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from itertools import islice

from vgcn._extras import import_extra

SCHEDULER_TIMEOUT_SECONDS = 30  # Applies to connecting, and again to waiting for the first worker.
MAX_PENDING_TASKS_PER_THREAD = 3  # Keeps every worker busy while bounding memory use.


def run_tasks[R](
    tasks: Iterable[tuple[int, Callable[..., R]]],
    scheduler: str | None,
    threads: int,
    *shared_arguments: object,
) -> Iterator[tuple[int, R]]:
    """Run (index, task) pairs, and yield each (index, result) exactly once, in any order.

    A task is called with its thread count and ``shared_arguments``, which are uploaded only once.
    Dask reruns the tasks of a worker that dies. Only the caller writes results, so no result is
    written twice.
    """
    if scheduler is None:
        yield from ((index, task(threads, *shared_arguments)) for index, task in tasks)
        return
    dask = import_extra("distributed", "dask", "A scheduler")
    try:
        client = dask.Client(scheduler, timeout=SCHEDULER_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"No Dask scheduler answers at {scheduler}. Check the address.") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=SCHEDULER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ValueError(
                f"The scheduler has no workers after {SCHEDULER_TIMEOUT_SECONDS} seconds. "
                f"Start one: dask worker {scheduler}"
            ) from None
        # Unlike scattered data, the result of a task survives the loss of the workers that hold it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            shared = [client.submit(copy, value, pure=False) for value in shared_arguments]
        completed = dask.as_completed(loop=client.loop)
        unsubmitted = iter(tasks)
        pending: dict[str, int] = {}  # Maps the key of a future to the index of its task.
        try:
            while True:
                max_pending = MAX_PENDING_TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
                for index, task in islice(unsubmitted, max(max_pending - len(pending), 0)):
                    future = client.submit(task, 1, *shared, pure=False, priority=-index)
                    pending[future.key] = index
                    completed.add(future)
                if not pending:
                    return
                yield from (
                    (pending.pop(future.key), future.result()) for future in completed.next_batch()
                )
        except dask.KilledWorker as error:
            raise ValueError(
                "One task killed several workers, probably by running out of memory. Raise their "
                "memory limit, and rerun the command to resume."
            ) from error
        except dask.client.FutureCancelledError as error:
            raise ValueError(
                f"The connection to the scheduler at {scheduler} was lost. Rerun the command to "
                "resume."
            ) from error
