"""Device selection, seeding and batch sizing, on a mock GPU."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import vgcn
from tests.synthetic_images import make_blob_image
from tests.training.helpers import make_sampler
from vgcn import nn
from vgcn.nn import hardware
from vgcn.nn.device_check import measure_device_error
from vgcn.nn.hardware import Hardware, choose_hardware, fork_seeded_rng
from vgcn.nn.inference import infer_graphs, split_into_batches
from vgcn.nn.kernels.sparse import CSRMatrix
from vgcn.settings.training import Recipe
from vgcn.training.trainer import Trainer

CPU, GPU = torch.device("cpu"), torch.device("cuda:1")


@pytest.fixture
def gpu(monkeypatch):
    """A mock GPU. `torch.empty` succeeds on it, and `torch.ones` calls ``compute``."""
    mock_gpu = SimpleNamespace(current=0, compute=Mock(return_value=torch.ones(8, 8)))

    def make_empty(_, device):
        name = f"cuda:{mock_gpu.current}" if device == "cuda" else device
        return SimpleNamespace(device=torch.device(name))

    monkeypatch.setattr(torch, "empty", make_empty)
    monkeypatch.setattr(torch, "ones", mock_gpu.compute)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    mock_gpu.measure_error = Mock(return_value=1e-6)
    monkeypatch.setattr(hardware, "measure_device_error", mock_gpu.measure_error)
    mock_gpu.measure_training_error = Mock(return_value=1e-6)
    monkeypatch.setattr(hardware, "measure_training_error", mock_gpu.measure_training_error)
    monkeypatch.setattr(hardware, "find_spec", bool)
    monkeypatch.setattr(hardware, "enabled_devices", set())
    monkeypatch.setattr(hardware, "_failed_kernel_devices", set())
    caches = (
        hardware._detect_device,
        hardware._probe_device,
        hardware._matches_cpu,
        hardware._enable_gpu_kernels,
    )
    for cached in caches:
        cached.cache_clear()
    yield mock_gpu
    for cached in caches:
        cached.cache_clear()


def test_auto_probes_once_and_uses_current_gpu(gpu):
    assert [choose_hardware("auto", "fp32").device.index for _ in range(3)] == [0] * 3
    assert gpu.compute.call_count == 1
    gpu.current = 1
    assert choose_hardware("auto", "fp32").device == GPU


def test_broken_gpu_warns_for_auto_and_raises_if_explicit(gpu, caplog):
    gpu.compute.side_effect = RuntimeError("CUDA error: no kernel image is available\nDetails")
    assert [choose_hardware().device for _ in range(2)] == [CPU, CPU]
    assert len(caplog.messages) == gpu.compute.call_count == 1
    assert "(CUDA error: no kernel image is available)" in caplog.text
    with pytest.raises(ValueError, match=r"'cuda:1' \(CUDA error: no kernel image"):
        choose_hardware("cuda:1")


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    "outcome", [0.3, float("nan"), RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")]
)
def test_gpu_that_differs_from_cpu_warns_once_and_falls_back(gpu, caplog, device, outcome):
    gpu.measure_error.side_effect = [outcome]
    assert [choose_hardware(device, "fp32").device for _ in range(2)] == [CPU, CPU]
    (message,) = caplog.messages
    assert "cuda:0 does not reproduce the CPU's results" in message
    assert str(outcome) in message


@pytest.mark.parametrize("outcome", [0.3, float("nan"), RuntimeError("Failed to find C compiler")])
def test_kernels_are_enabled_only_on_gpus_that_pass_the_comparison(gpu, caplog, outcome):
    gpu.measure_training_error.side_effect = [outcome, 1e-6]
    for name, precision in ("cuda:0", "bf16"), ("cuda:0", "fp32"), ("cuda:1", "fp32"):
        assert str(choose_hardware(name, precision).device) == name
    assert hardware.enabled_devices == {GPU}
    (message,) = caplog.messages
    assert "cuda:0 continues more slowly without Triton kernels" in message
    assert str(outcome) in message


@pytest.mark.parametrize("dtype", hardware.DEVICE_TOLERANCES, ids=str)
def test_device_comparison_accepts_rounding_and_detects_a_faulty_operator(dtype, monkeypatch):
    initial_state, tolerance = torch.get_rng_state(), hardware.DEVICE_TOLERANCES[dtype]
    assert 0 < measure_device_error(CPU, dtype) < tolerance
    assert torch.equal(torch.get_rng_state(), initial_state)
    multiply_dense = CSRMatrix.multiply_dense  # The float64 reference does not call it.
    monkeypatch.setattr(CSRMatrix, "multiply_dense", lambda *args: 1.1 * multiply_dense(*args))
    assert measure_device_error(CPU, dtype) > tolerance


@pytest.mark.parametrize("name", ["cpu", "meta"])
def test_host_devices_are_not_probed(gpu, name):
    assert choose_hardware(name).device.type == name
    gpu.compute.assert_not_called()


def test_fork_seeded_rng_seeds_one_gpu_and_restores_state(monkeypatch):
    generators = {GPU: torch.Generator().manual_seed(99)}
    generator_class = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device: generator_class())
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: generators[device].get_state())
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda state, device: generators[device].set_state(state)
    )
    initial_state = torch.get_rng_state()
    with fork_seeded_rng(5, GPU):
        assert torch.initial_seed() == generators[GPU].initial_seed() == 5
    assert generators[GPU].initial_seed() == 99
    assert torch.equal(torch.get_rng_state(), initial_state)


@pytest.fixture(scope="module")
def graphs():
    return vgcn.images_to_graphs([make_blob_image(16, 16, 1)] * 40, n_segments=16)


def test_training_is_isolated_from_global_rng(graphs):
    states, y = [], np.arange(40) % 2
    for caller_seed in (1, 2):
        with fork_seeded_rng(0, CPU):
            network = nn.Geo(graphs.num_features, 2, [[64, 2], [128, 2]], dropout=0.5)
        recipe = Recipe(epochs=2, patience=None)
        sampler = make_sampler(graphs, y, recipe)
        initial_state = torch.manual_seed(caller_seed).get_state()
        Trainer(network, sampler, Hardware(CPU, torch.float32)).run(lambda *_: None)
        assert torch.equal(torch.get_rng_state(), initial_state)
        states.append(network.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_batch_size_depends_on_free_memory_and_feature_count(graphs, monkeypatch):
    def get_max_batch_size(graphs, free_bytes, cached_bytes=0):
        monkeypatch.setattr(torch.cuda, "mem_get_info", {GPU: (free_bytes, 2**40)}.get)
        monkeypatch.setattr(torch.cuda, "memory_reserved", {GPU: 2**30 + cached_bytes}.get)
        monkeypatch.setattr(torch.cuda, "memory_allocated", {GPU: 2**30}.get)
        batches = split_into_batches(graphs, np.arange(40), Hardware(GPU, torch.bfloat16))
        assert np.concatenate(batches).tolist() == list(range(40))
        return max(map(len, batches))

    assert (
        1
        == get_max_batch_size(graphs, 0)
        < get_max_batch_size(graphs, 2**23)
        < get_max_batch_size(graphs, 2**25)
        < 40
    )
    assert get_max_batch_size(graphs, 2**36) == 40
    assert get_max_batch_size(graphs, 0, cached_bytes=2**25) == get_max_batch_size(graphs, 2**25)
    wide_graphs = SimpleNamespace(arrays=graphs.arrays, num_features=1000)
    assert get_max_batch_size(wide_graphs, 2**25) < get_max_batch_size(graphs, 2**25) / 4


def test_batch_is_halved_on_out_of_memory(graphs):
    def make_limited_function(max_batch_size):
        def count_graphs(batch):
            if (size := len(batch.topology.node_offsets) - 1) > max_batch_size:
                raise torch.OutOfMemoryError
            return torch.full([size], size)

        return count_graphs

    assert (
        infer_graphs(make_limited_function(12), graphs, Hardware(CPU, torch.float32)).tolist()
        == [10] * 40
    )
    with pytest.raises(torch.OutOfMemoryError):
        infer_graphs(make_limited_function(0), graphs, Hardware(CPU, torch.float32))
