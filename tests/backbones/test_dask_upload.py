"""Dask uploads a model once, and still distributes its tasks over all workers."""

import time

import distributed

from vgcn._cluster import run_tasks


def get_worker_and_size(thread_count, model_bytes):
    time.sleep(0.05)
    return distributed.get_worker().address, len(model_bytes)


def test_shared_argument_is_uploaded_once(monkeypatch):
    model_bytes, upload_count, submit = bytes(25_000_000), 0, distributed.Client.submit

    def count_uploads(client, *arguments, **options):
        nonlocal upload_count
        upload_count += any(argument is model_bytes for argument in arguments)
        return submit(client, *arguments, **options)

    monkeypatch.setattr(distributed.Client, "submit", count_uploads)
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
        host="127.0.0.1",
    ) as cluster:
        tasks = [(index, get_worker_and_size) for index in range(24)]
        results = dict(run_tasks(tasks, cluster.scheduler_address, 1, model_bytes))
    workers, sizes = zip(*results.values(), strict=True)
    assert (upload_count, sizes) == (1, (len(model_bytes),) * 24)
    assert max(map(workers.count, workers)) <= 18
