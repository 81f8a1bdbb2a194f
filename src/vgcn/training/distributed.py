"""Data-parallel training in the processes that ``torchrun`` starts, or in a single one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

from vgcn._threads import count_threads
from vgcn.nn.hardware import choose_hardware


def get_rank_and_world_size() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def is_rank_zero() -> bool:
    return get_rank_and_world_size()[0] == 0


def is_distributed() -> bool:
    return get_rank_and_world_size()[1] > 1


@contextmanager
def join_process_group(device: str) -> Iterator[int]:
    """Join the group that the environment describes, if any. Yield this process's core count."""
    core_count = count_threads(-1)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield core_count
        return
    if device != "cpu" and torch.cuda.is_available():  # First, or every rank would try GPU 0.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(
        "nccl" if choose_hardware(device).device.type == "cuda" else "gloo"
    )
    core_count = max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default, which leaves cores idle.
        torch.set_num_threads(core_count)
    try:
        yield core_count
    finally:
        distributed.destroy_process_group()


def broadcast_from_rank_zero[T](function: Callable[[], T]) -> T:
    """Call ``function`` on rank 0 alone, and give every rank its result or its `ValueError`."""
    if not is_distributed():
        return function()
    outcome: list[Any] = [None]
    try:
        outcome[0] = function() if is_rank_zero() else None
    except ValueError as error:
        outcome[0] = ValueError(str(error))
    distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], ValueError):
        raise outcome[0]
    return outcome[0]


def sum_over_ranks(values: Tensor) -> Tensor:
    if is_distributed():
        distributed.all_reduce(values)
    return values


def wrap_ddp(network: nn.Module) -> nn.Module:
    """Return ``network`` with its gradients averaged over the ranks."""
    if not is_distributed():
        return network
    return nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)


def broadcast_buffers(network: nn.Module) -> None:
    """Give every rank the batch norm statistics of rank 0."""
    for buffer in network.buffers() if is_distributed() else ():
        distributed.broadcast(buffer, 0)
