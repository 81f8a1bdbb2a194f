"""Selection of the device and the precision, and seeding of the device's generator."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from llvmlite.binding import get_host_cpu_features

from vgcn.io.errors import get_first_sentence
from vgcn.nn.device_check import measure_device_error, measure_training_error
from vgcn.nn.gpu_kernels.dispatch import enabled_devices
from vgcn.settings.checks import check_choice
from vgcn.settings.option_format import format_flag

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Relative, against the CPU. The value for float32 allows for TensorFloat-32 products.
DEVICE_TOLERANCES = {torch.float32: 0.005, torch.bfloat16: 0.05}
_HOST_DEVICE_TYPES = ("cpu", "meta")
_DEVICE_ERRORS = (
    RuntimeError,
    AssertionError,
    ImportError,
    TypeError,
    torch.cuda.DeferredCudaCallError,
)
_failed_kernel_devices: set[torch.device] = set()


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def choose_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    """Resolve ``auto``: the device is CUDA if it works, the precision bf16 if it is native.

    A device whose results differ from the CPU's is replaced by the CPU, with a warning.
    """
    check_choice(format_flag("precision"), precision, ("auto", *PRECISIONS))
    try:
        torch_device = _resolve_device(_detect_device() if device == "auto" else device)
    except _DEVICE_ERRORS as error:
        raise ValueError(
            f"Cannot use the device {device!r} ({get_first_sentence(error)}). Use cpu or auto."
        ) from error
    is_bf16 = _has_bf16(torch_device) if precision == "auto" else precision == "bf16"
    hardware = Hardware(torch_device, PRECISIONS["bf16" if is_bf16 else "fp32"])
    if torch_device.type not in _HOST_DEVICE_TYPES and not _matches_cpu(hardware):
        return choose_hardware("cpu", precision)
    if torch_device.type == "cuda":
        _enable_gpu_kernels(hardware)
    return hardware


def get_free_bytes(device: torch.device) -> float:
    """Return a GPU's free memory, including PyTorch's cache, which the driver counts as used."""
    if device.type != "cuda":
        return math.inf
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of ``device``, and restore their states on exit."""
    accelerators = [] if device.type in _HOST_DEVICE_TYPES else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"):
        torch.default_generator.manual_seed(seed)
        # `torch.manual_seed` would seed every GPU, and `cuda.manual_seed` the current one.
        if accelerators:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@cache
def _detect_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    try:
        _resolve_device("cuda")
    except _DEVICE_ERRORS as error:
        logging.getLogger("vgcn").warning(
            "CUDA initialisation failed (%s), so the CPU is used. Check that this PyTorch build "
            "supports the GPU and its driver, or set the device to cpu.",
            get_first_sentence(error),
        )
        return "cpu"
    return "cuda"


def _resolve_device(name: str) -> torch.device:
    """Return the probed device. Not cached, since `torch.cuda.set_device` redefines ``cuda``."""
    device = torch.empty(0, device=name).device
    if device.type not in _HOST_DEVICE_TYPES:
        _probe_device(device)
    return device


@cache
def _probe_device(device: torch.device) -> None:
    """Run a small product, since an unsupported or out-of-memory GPU fails only on a kernel."""
    ones = torch.ones(8, 8, device=device)
    (ones @ ones).sum().item()  # Reading the result synchronises, which raises pending errors.


@cache
def _matches_cpu(hardware: Hardware) -> bool:
    try:
        error = measure_device_error(*hardware)
    except _DEVICE_ERRORS as failure:
        reason = get_first_sentence(failure)
    else:
        if error <= DEVICE_TOLERANCES[hardware.dtype]:
            return True
        reason = f"relative error {error:.2g}"
    logging.getLogger("vgcn").warning(
        "The device %s does not reproduce the CPU's results in %s (%s), so the CPU is used.",
        *hardware,
        reason,
    )
    return False


@cache
def _enable_gpu_kernels(hardware: Hardware) -> None:
    """Enable the Triton kernels if they reproduce the CPU's results. Otherwise warn."""
    # PyTorch installs Triton only on Linux. A failure at one precision holds for both.
    if not find_spec("triton") or hardware.device in _failed_kernel_devices:
        return
    enabled_devices.add(hardware.device)
    try:
        error = measure_training_error(*hardware)
    except Exception as failure:  # The compiler and the driver raise many types.
        reason = get_first_sentence(failure)
    else:
        if error <= DEVICE_TOLERANCES[hardware.dtype]:
            return
        reason = f"relative error {error:.2g}"
    enabled_devices.discard(hardware.device)
    _failed_kernel_devices.add(hardware.device)
    logging.getLogger("vgcn").warning(
        "The device %s continues more slowly without Triton kernels, which failed (%s).",
        hardware.device,
        reason,
    )


@cache
def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu_features = get_host_cpu_features()
    return device.type == "cpu" and any(map(cpu_features.get, ("avx512bf16", "amx-bf16")))
