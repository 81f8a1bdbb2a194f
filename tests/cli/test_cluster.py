"""Run a real Dask scheduler with two workers, and two torchrun ranks, all on loopback."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import distributed
import pytest
import torch
from PIL import Image

import vgcn
from tests.synthetic_images import assert_graph_sets_equal, make_bar_dataset, make_patch_image
from tests.test_released import FORMAT_4_DIRECTORY
from vgcn import _cluster
from vgcn.graphs import shards
from vgcn.jobs import cluster as cluster_jobs
from vgcn.storage.files import get_parts_directory

LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_IMAGES", 6)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for i, (image, label) in enumerate(zip(*make_bar_dataset(120), strict=True)):
        (directory / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"{i}.png")
    return directory


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Yield the scheduler's address and the worker processes."""
    scheduler_file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    with ExitStack() as stack:

        def start_process(*arguments):
            command = [
                sys.executable,
                "-m",
                "dask",
                *arguments,
                "--scheduler-file",
                scheduler_file,
                *LOOPBACK_FLAGS,
            ]
            process = subprocess.Popen(command, env=os.environ | SINGLE_THREAD_ENVIRONMENT)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        start_process("scheduler", "--port", "0")
        workers = [start_process("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(scheduler_file=str(scheduler_file), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads(scheduler_file.read_text())["address"], workers


def test_workers_load_backbone_from_model_file(cluster, data_directory, vgcn_cli):
    command = (
        "predict",
        FORMAT_4_DIRECTORY / "joined.safetensors",
        *sorted(data_directory.glob("0/*"))[:8],
        "--json",
    )
    status, actual = vgcn_cli(*command, "--scheduler", cluster[0])
    assert (status, len(actual)) == (0, 8)
    expected = [row["confidence"] for row in vgcn_cli(*command)[1]]
    assert [row["confidence"] for row in actual] == pytest.approx(expected, abs=1e-2)


def test_cluster_graphs_match_local_graphs(
    cluster, data_directory, tmp_path, vgcn_cli, monkeypatch
):
    monkeypatch.chdir(data_directory.parent)
    _, local_results = vgcn_cli(
        "graph", data_directory.name, "-o", tmp_path / "local.safetensors", "--json"
    )
    for name in ("shards", "whole.safetensors"):
        actual = vgcn_cli(
            "graph", data_directory.name, "-o", tmp_path / name, "--scheduler", cluster[0], "--json"
        )
        assert actual == (0, [local_results[0] | {"output": str(tmp_path / name)}])
        assert_graph_sets_equal(
            *(vgcn.load_graphs(tmp_path / n) for n in (name, "local.safetensors"))
        )
    assert len(list(tmp_path.iterdir())) == 3
    assert vgcn_cli("train", tmp_path / "shards", "-o", tmp_path / "run", "--epochs", 1)[0] == 0


def test_killed_worker_loses_and_duplicates_no_graphs(cluster, data_directory, tmp_path):
    address, workers = cluster
    images = vgcn.load_dataset(data_directory)

    def kill_worker(completed_count, total):
        if completed_count >= 18:
            workers[0].kill()

    vgcn.build_shards(images, tmp_path, scheduler=address, progress=kill_worker)
    assert workers[0].wait(10) != 0
    assert_graph_sets_equal(vgcn.load_graphs(tmp_path), vgcn.images_to_graphs(images))


def test_cluster_predictions_match_local_predictions_and_resume(
    cluster, data_directory, tmp_path, vgcn_cli, monkeypatch
):
    run_directory, csv_path, task_counts = tmp_path / "run", tmp_path / "a.csv", []
    vgcn.VGCNClassifier(epochs=2, n_segments=16).fit(vgcn.load_dataset(data_directory)).save(
        run_directory
    )
    (bad_path := tmp_path / "bad.png").write_bytes(b"\x89PNG")
    command = (
        "predict",
        run_directory,
        data_directory,
        bad_path,
        "-o",
        csv_path,
        "--precision",
        "fp32",
        "--json",
    )
    _, expected = vgcn_cli(*command)
    csv_path.unlink()

    def run_tasks_then_fail(tasks, *arguments):
        task_counts.append(len(tasks))
        for completed_count, result in enumerate(_cluster.run_tasks(tasks, *arguments)):
            if completed_count == 5 and len(task_counts) == 1:
                raise ValueError("Stopped.")
            yield result

    monkeypatch.setattr(cluster_jobs, "run_tasks", run_tasks_then_fail)
    assert vgcn_cli(*command, "--scheduler", cluster[0])[0] == "Error: Stopped."
    assert not csv_path.exists()
    status, actual = vgcn_cli(*command, "--scheduler", cluster[0])
    assert (status, task_counts) == (1, [21, 16])
    assert "bad.png is damaged" in vgcn_cli.errors
    for row in actual + expected:
        row.update(row.pop("probabilities"))
    assert actual == [pytest.approx(row, abs=1e-5) for row in expected]
    assert not get_parts_directory(csv_path).exists()


@pytest.mark.parametrize("is_segmentation", [False, True])
def test_two_ranks_train_identical_weights(data_directory, is_segmentation, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import os, sys, torch\n"
        "from vgcn.cli import main\n"
        "from vgcn.training.trainer import Trainer\n"
        "def run(self, progress, run=Trainer.run):\n"
        "    history = run(self, progress)\n"
        "    checksums = [batch.x.sum().item() for batch, _ in self.sampler.iter_batches(0)]\n"
        "    torch.save([self.network.state_dict(), checksums], os.environ['RANK'] + '.pt')\n"
        "    return history\n"
        "Trainer.run = run\n"
        "main()\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    train = ["train", data_directory, "-o", "run", "--epochs", "15", "--n-segments", "16", "--json"]
    if is_segmentation:
        for i, split in enumerate(["train", "train", "test"]):
            for subdirectory, pixels in zip(("images", "masks"), make_patch_image(i), strict=True):
                (directory := tmp_path / "annotated" / subdirectory / split).mkdir(
                    parents=True, exist_ok=True
                )
                Image.fromarray(pixels.astype("u1")).save(directory / f"{i}.png")
        train = ["train", "annotated", "-o", "run", "--epochs", "2", "--preset", "fast", "--json"]
    process = subprocess.run(
        [*launcher, script, *train, "--device", "cpu"],
        cwd=tmp_path,
        env=os.environ | SINGLE_THREAD_ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["test_accuracy"] > 0.9
    (first, first_checksums), (second, second_checksums) = (
        torch.load(tmp_path / f"{rank}.pt") for rank in range(2)
    )
    assert len(first_checksums) == len(second_checksums)
    assert not set(first_checksums) & set(second_checksums)
    saved_weights = vgcn.load_model(tmp_path / "run").network_.state_dict()
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, saved_weights, atol=0, rtol=0)
