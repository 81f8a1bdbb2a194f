import os
import subprocess
import sys
import types

import numba
import numpy as np
import pytest

from vgcn import _jit
from vgcn._jit import kernel


@pytest.fixture
def make_kernel(tmp_path, monkeypatch):
    """Return a function that loads a kernel as a new process would, with `GAIN` as an import."""
    (source := tmp_path / "scaling.py").write_text("def scale(x):\n    return GAIN * x[1]\n")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_jit, "SHARED_SOURCES", [tmp_path / "shared.py"])
    for name in ("shared.py", "included.py"):
        (tmp_path / name).write_text("")

    def load_kernel(gain):
        _jit._hash_file.cache_clear()
        module = types.ModuleType("scaling")
        monkeypatch.setitem(sys.modules, "scaling", module)
        exec(compile(source.read_text(), source, "exec"), vars(module))
        module.GAIN = gain
        return kernel(module.scale, tmp_path / "included.py")

    return load_kernel


def test_cache_is_invalidated_by_changed_constants_and_sources(make_kernel, tmp_path):
    def run_kernel(gain):
        scale = make_kernel(gain)
        return scale(np.array([0, 7])), scale.stats.cache_hits.total()

    assert [run_kernel(2), run_kernel(2), run_kernel(3), run_kernel(3)] == [
        (14, 0),
        (14, 1),
        (21, 0),
        (21, 1),
    ]
    for name in ("shared.py", "included.py"):
        (tmp_path / name).write_text("# Upgraded.")
        assert [run_kernel(3), run_kernel(3)] == [(21, 0), (21, 1)]


def test_cache_entry_with_wrong_signature_is_ignored(make_kernel, tmp_path):
    integers, floats = np.array([0, 7]), np.array([0, 0.5])
    first = make_kernel(2)
    assert (first(integers), first(floats)) == (14, 1)
    first_entry, second_entry = sorted(tmp_path.rglob("*.nbc"))
    first_entry.write_bytes(
        second_entry.read_bytes()
    )  # Simulate a race between two saving processes.
    for expected_hits in (0, 1):
        reloaded = make_kernel(2)
        assert (reloaded(integers), reloaded.stats.cache_hits.total()) == (14, expected_hits)


def test_only_first_run_warns_and_compiles_only_used_kernels(tmp_path):
    code = (
        "import numpy; from vgcn.io.quantization import Scaling; "
        "Scaling((0, 1)).quantize_for_segmentation(numpy.ones((1, 2, 2, 1)))"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", code],
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        for _ in range(2)
    )
    assert (first.stderr.count("compiling"), first.stdout, second.stderr) == (1, "", "")
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_kernel_runs_without_a_cache():
    double = kernel(eval("lambda x: 2 * x"))  # Without a source file, it has no cache path.
    assert (double(21), double.stats.cache_path) == (42, None)
