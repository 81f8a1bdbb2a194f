"""Each process that torchrun starts uses its share of the cores."""

import pytest
import torch

from vgcn.training.distributed import join_process_group


@pytest.mark.parametrize(("omp_thread_count", "expected"), [("1", [4]), ("3", [])])
def test_only_torchruns_default_thread_count_is_replaced(omp_thread_count, expected, monkeypatch):
    thread_counts = []
    for name, value in {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OMP_NUM_THREADS", omp_thread_count)
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    for name in ("init_process_group", "destroy_process_group"):
        monkeypatch.setattr(torch.distributed, name, lambda *_: None)
    with join_process_group("cpu") as core_count:
        assert (core_count, thread_counts) == (4, expected)
