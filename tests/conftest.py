import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Enable bounds checks in kernels by default. Each setting has a separate Numba cache.
_BOUNDS_CHECK = os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".numba_cache" / _BOUNDS_CHECK)

# Without a GPU, Triton interprets its kernels on the CPU. It reads this when it is imported.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

# Hide the Hugging Face Hub and its cache. HUB_ENVIRONMENT holds the original environment variables,
# for the test that downloads a real backbone.
HUB_ENVIRONMENT = json.loads(
    os.environ.setdefault(
        "VGCN_TEST_HUB",
        json.dumps({name: os.environ.get(name) for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE")}),
    )
)
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path(__file__).parent / "no-hub")}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _isolated_data_cache(tmp_path_factory):
    os.environ["VGCN_DATA"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def vgcn_cli(capsys):
    """Return a function that runs a command in this process.

    The function returns the exit status or error message, and the lines of stdout (parsed if the
    command has --json). Its ``errors`` attribute holds the last command's stderr.
    """
    from vgcn.cli import main

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        stdout, run_command.errors = capsys.readouterr()
        lines = stdout.splitlines()
        return exit_info.value.code, list(
            map(json.loads, lines)
        ) if "--json" in arguments else lines

    return run_command


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    from tests.backbones.helpers import write_backbone

    write_backbone(directory := tmp_path_factory.mktemp("tiny"), "Dinov2")
    return str(directory)


@pytest.fixture
def backbone_calls(monkeypatch):
    """A list that records the input shape of each call of `Backbone.run`."""
    from vgcn.backbones.runtime import Backbone

    shapes, run = [], Backbone.run
    monkeypatch.setattr(Backbone, "run", lambda s, x, *a: shapes.append(x.shape) or run(s, x, *a))
    return shapes
