"""Reduce the start-up time of commands that run a network, also with a cold Numba cache."""

import atexit
import gc
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from subprocess import DEVNULL, Popen

from vgcn._gc import disable_gc
from vgcn._threads import count_threads

GC_THRESHOLD = 10_000  # Allocations between collections. Imports and compilation make millions.
NETWORK_PREDICTION_MODULE = "vgcn.prediction.region_predictor"  # It imports every network.


def initialize_command(module: str, *warmup_stages: str) -> None:
    """Import ``module``. On a Numba cache miss, compile ``warmup_stages`` on the other cores."""
    if module in sys.modules:
        return
    with disable_gc():
        import_module(module)
        gc.freeze()  # Exclude the imported libraries from later collections.
    atexit.register(_skip_final_collection)
    if (torch := sys.modules.get("torch")) and not torch.accelerator.is_available():
        # Optimizers import Triton if they can, but it only compiles GPU kernels.
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    gc.set_threshold(GC_THRESHOLD)
    from vgcn._jit import first_compile_callbacks

    first_compile_callbacks.append(partial(_spawn_warmup_processes, warmup_stages))


def initialize_prediction(run_directory: Path) -> None:
    """Import what the model in ``run_directory`` needs. A linear probe needs no PyTorch."""
    with disable_gc():
        from vgcn.prediction.model_file import holds_probe_only
    if holds_probe_only(run_directory):
        initialize_command("vgcn.loading")
    else:
        initialize_command(NETWORK_PREDICTION_MODULE, "features", "prediction")


def initialize_training() -> None:
    initialize_command("vgcn.runs.classification", "training", "outlines", "explanation")


def _skip_final_collection() -> None:
    """Freeze all objects, unless Triton is loaded: it reports uncollected objects as leaks."""
    if not sys.modules.get("triton"):
        gc.freeze()


def _spawn_warmup_processes(stages: tuple[str, ...]) -> None:
    process_count = min(count_threads(-1) - 1, len(stages))
    for i in range(process_count):
        command = [sys.executable, "-P", "-m", "vgcn.cli.jit_warmup", *stages[i::process_count]]
        process = Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
        atexit.register(process.wait)
        atexit.register(process.kill)
