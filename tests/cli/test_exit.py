"""A command exits without Triton's report of leaked objects."""

import subprocess
import sys

import pytest

SCRIPT = """
import torch
from vgcn.cli.startup import initialize_command
torch.accelerator.is_available = lambda: {has_gpu}
initialize_command("vgcn.loading")
torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())
"""


@pytest.mark.parametrize("has_gpu", [False, True])
def test_exit_prints_no_leak_report(has_gpu):
    pytest.importorskip("triton")
    command = [sys.executable, "-c", SCRIPT.format(has_gpu=has_gpu)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "nanobind" not in result.stderr
