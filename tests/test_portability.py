"""Mocked environments: Windows, CPU contention, and libraries whose private APIs have changed."""

import builtins
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import vgcn
from tests.nn.helpers import use_threads
from tests.synthetic_images import make_bar_dataset
from vgcn import _jit, cli
from vgcn.cli import common, jit_warmup
from vgcn.graphs import pyg
from vgcn.io.georeference import get_gdal_error_type
from vgcn.nn import thread_limit
from vgcn.storage import files


@pytest.fixture
def lock_files(monkeypatch):
    """Return a function that takes {file name: count} and locks each file for that many replaces.

    Replacing or deleting a locked file raises `PermissionError`, as on Windows.
    """
    replace, unlink = Path.replace, Path.unlink
    remaining_failures = {}

    def replace_unless_locked(source, target):
        if remaining_failures.get(Path(target).name, 0) > 0:
            remaining_failures[Path(target).name] -= 1
            raise PermissionError(13, "Access is denied", str(source))
        return replace(source, target)

    def unlink_unless_locked(path, **options):
        if remaining_failures.get(path.name, 0) > 0 and path.exists():
            raise PermissionError(13, "Access is denied", str(path))
        return unlink(path, **options)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    monkeypatch.setattr(Path, "unlink", unlink_unless_locked)
    monkeypatch.setattr(files, "RENAME_RETRY_DELAYS_SECONDS", (0, 0))
    return remaining_failures.update


def test_locked_files_do_not_lose_results(tmp_path, lock_files, vgcn_cli):
    for i, (image, label) in enumerate(zip(*make_bar_dataset(24), strict=True)):
        (class_directory := tmp_path / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(class_directory / f"{i}.png")
    arguments = "train", tmp_path / "data", "-o", (run_directory := tmp_path / "run"), "--epochs", 2
    lock_files({"split.csv": 3})  # Simulate antivirus locking a new file, with no old target.
    assert (vgcn_cli(*arguments)[0], (run_directory / "split.csv").is_file()) == (0, True)
    lock_files(
        {"predictions-test.csv": 99, "checkpoint-model.safetensors": 99, "model.safetensors": 2}
    )
    message, _ = vgcn_cli(*arguments, "--overwrite")
    assert "predictions-test (2).csv" in message
    assert {path.name for path in run_directory.glob("[a-z]*")} == {
        *("model.safetensors", "metrics.json", "report.html", "split.csv", "suspects.csv"),
        *("predictions-test.csv", "predictions-test (2).csv", "predictions-val.csv"),
        "checkpoint-model.safetensors",
    }
    assert (run_directory / "predictions-test (2).csv").read_text().startswith("image,label")


def test_windows_expands_globs_only_in_input_paths(tmp_path, monkeypatch):
    for name in ("a.png", "b.png", "[c].png"):
        (tmp_path / name).touch()
    monkeypatch.setattr(common, "sys", SimpleNamespace(platform="win32"))
    paths = common.expand_wildcards([tmp_path / name for name in ("?.png", "[c].png", "*.jpg")])
    assert [path.name for path in paths] == ["a.png", "b.png", "[c].png", "*.jpg"]
    calls = []
    monkeypatch.setattr(cli, "app", lambda *_, **options: calls.append(options))
    cli.main(["train", "--group", ".*"])
    assert calls[0]["windows_expand_args"] is False


def test_thread_count_adapts_to_free_cores(monkeypatch):
    # Each row is one interval: wall time, this process's CPU time and idle CPU time, in seconds.
    cumulative_times = np.cumsum(
        [(1, 0, 0), (1, 3.9, 0), (1, 2.3, 0), (1, 1.9, 0.1), (1, 0.2, 0), (1, 1, 7)], 0
    )
    samples = (thread_limit._CpuSample(*row) for row in cumulative_times)
    monkeypatch.setattr(thread_limit._CpuSample, "read_clocks", lambda: next(samples))
    monkeypatch.setattr(thread_limit, "MIN_SAMPLE_INTERVAL_SECONDS", -np.inf)
    monkeypatch.setattr(thread_limit, "_monitor", thread_limit._CpuMonitor())
    with use_threads(4):
        steps = thread_limit.iter_with_thread_limit(range(5))
        assert [torch.get_num_threads() for _ in steps] == [4, 4, 2, 2, 1]
        assert torch.get_num_threads() == 4
        assert [torch.get_num_threads() for _ in thread_limit.iter_with_thread_limit([0])] == [4]


def test_jit_warmup_compiles_training_and_prediction_kernels():
    from vgcn.features import sums
    from vgcn.nn.kernels import norm

    for stage in jit_warmup.STAGES.values():
        with use_threads(1):
            stage()
    kernels = sums._accumulate_sums, norm._forward._launch, norm._backward._launch
    signature_counts = [len(kernel.signatures) for kernel in kernels]
    images = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    vgcn.VGCNClassifier(epochs=1, augment=False).fit(images, [0, 1] * 4).predict(images)
    assert [len(kernel.signatures) for kernel in kernels] == signature_counts


def test_kernels_run_with_numba_disable_jit(tmp_path):
    code = "import numpy as n, vgcn; print(vgcn.image_to_graph(n.eye(4), labels=n.eye(4)).pairs)"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"[[0 1]]"
    )


def _double_value(x):
    return 2 * x


def test_private_library_apis_have_fallbacks(monkeypatch):
    def raise_attribute_error(*_):
        raise AttributeError

    monkeypatch.setattr(_jit, "_ValidatedCache", raise_attribute_error)
    assert _jit.kernel(_double_value)(21) == 42

    monkeypatch.setattr(pyg, "Data", SimpleNamespace)
    assert pyg.as_data({"x": np.ones(2)}).x.tolist() == [1, 1]

    assert get_gdal_error_type().__name__ == "CPLE_BaseError"
    monkeypatch.setitem(sys.modules, "rasterio._err", None)
    assert get_gdal_error_type() is builtins.Exception
