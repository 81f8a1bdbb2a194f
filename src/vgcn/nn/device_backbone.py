"""A backbone on a GPU, in batches that are gathered from all the threads that build graphs."""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vgcn.backbones.extractor import FeatureExtractor, WindowFeatures
from vgcn.backbones.runtime import Backbone
from vgcn.io.errors import get_first_sentence
from vgcn.nn.device_check import measure_backbone_error
from vgcn.nn.hardware import Hardware

if TYPE_CHECKING:
    from vgcn.backbones.torch_program import TorchProgram

BACKBONE_DEVICE_TYPES = ("cuda",)
MAX_BATCH_PIXELS = 2**23  # 167 photos, or 63 windows of a segmenter.
# Relative. ONNX Runtime rounds activations to 8 bits, which alone makes it 0.1 for DINOv2.
MAX_BACKBONE_ERROR = 0.35
_runner_lock = Lock()


class _Request(NamedTuple):
    extractor: FeatureExtractor
    pixels: np.ndarray
    result: Future[WindowFeatures | None]


class DeviceRunner:
    """The `WindowRunner` of a device. One thread runs all the requests that wait as batches."""

    def __init__(self, program: TorchProgram) -> None:
        self.program, self.max_batch_pixels, self.has_failed = program, MAX_BATCH_PIXELS, False
        self._requests = deque[_Request]()
        self._executor = ThreadPoolExecutor(1, "vgcn-backbone")

    def extract_features(
        self, extractor: FeatureExtractor, windows: Sequence[np.ndarray]
    ) -> list[WindowFeatures] | None:
        requests = [_Request(extractor, pixels, Future()) for pixels in windows]
        self._requests.extend(requests)
        self._executor.submit(self._run_requests)
        results = [result for request in requests if (result := request.result.result())]
        return results if len(results) == len(requests) else None

    def allocate_windows(self, shape: tuple[int, ...]) -> np.ndarray:
        is_cuda = self.program.device.type == "cuda"
        return torch.empty(shape, dtype=torch.uint8, pin_memory=is_cuda).numpy()

    def embed_windows(self, extractor: FeatureExtractor, windows: np.ndarray) -> np.ndarray | None:
        """Run one whole batch. Only the caller waits for it, so several can be in flight."""
        if self.has_failed or not 0 < windows[..., 0].size <= self.max_batch_pixels:
            return None
        # `extract_features` then meets the same error, and shrinks the batch or reports it.
        with suppress(Exception):
            summaries, event = self._executor.submit(
                self._launch_batch, extractor, windows
            ).result()
            if event:
                event.synchronize()
            if np.isfinite(embeddings := summaries.flatten(1).numpy()).all():
                return embeddings.copy()  # Release the pinned memory.
        return None

    @torch.no_grad()
    def _launch_batch(
        self, extractor: FeatureExtractor, windows: np.ndarray
    ) -> tuple[Tensor, torch.cuda.Event | None]:
        """Return the summaries on the host, and the event after which they are valid."""
        device = self.program.device
        summaries = _summarize_rows(self._compute_rows(extractor, windows))
        if device.type != "cuda":
            return summaries.cpu(), None
        summaries = summaries.to("cpu", non_blocking=True)
        event = torch.cuda.Event(blocking=True)  # Spinning would take a core from decoding.
        event.record(torch.cuda.current_stream(device))
        return summaries, event

    def _compute_rows(self, extractor: FeatureExtractor, windows: np.ndarray) -> Tensor:
        pixels = torch.from_numpy(windows).to(self.program.device, non_blocking=True)
        return self.program.compute_rows(pixels)[..., : extractor.config.feature_width]

    def _run_requests(self) -> None:
        groups = defaultdict(list)
        for _ in range(len(self._requests)):
            request = self._requests.popleft()
            groups[request.extractor, request.pixels.shape].append(request)
        for requests in groups.values():
            while requests and not self.has_failed:
                del requests[: self._try_batch(requests)]
            for request in requests:
                request.result.set_result(None)

    def _try_batch(self, requests: list[_Request]) -> int:
        """Answer as many of the first ``requests`` as fit in a batch, and return their number."""
        pixel_count = requests[0].pixels[..., 0].size
        batch = requests[: max(self.max_batch_pixels // pixel_count, 1)]
        try:
            results = self._run_batch(batch[0].extractor, [request.pixels for request in batch])
        except Exception as error:  # Whatever escaped here would leave the callers waiting.
            if isinstance(error, torch.OutOfMemoryError) and len(batch) > 1:
                self.max_batch_pixels = len(batch) // 2 * pixel_count
                logging.getLogger("vgcn").warning(
                    "The device %s ran out of memory. The backbone continues in batches of %d.",
                    self.program.device,
                    len(batch) // 2,
                )
            else:
                self.has_failed = True
                _warn_of_fallback(self.program.device, get_first_sentence(error))
            return 0
        for request, result in zip(batch, results, strict=True):
            request.result.set_result(result)
        return len(batch)

    @torch.no_grad()
    def _run_batch(
        self, extractor: FeatureExtractor, windows: list[np.ndarray]
    ) -> list[WindowFeatures]:
        """Only the summaries and the projected patches return to the host."""
        rows = self._compute_rows(extractor, np.stack(windows))
        patches, summaries = rows[:, 1:], _summarize_rows(rows).float().cpu().numpy()
        if not np.isfinite(summaries).all():
            raise FloatingPointError("its features are not finite")
        if extractor.projection is not None:
            matrix = torch.tensor(extractor.projection, device=rows.device)
            patches = patches @ matrix[:-1] + matrix[-1]
        return list(map(WindowFeatures, summaries, patches.cpu().numpy(), strict=True))


def _summarize_rows(rows: Tensor) -> Tensor:
    """Return each window's token and mean patch, as Nx2xF float16."""
    return torch.stack([rows[:, 0], rows[:, 1:].mean(1)], 1).half()


def place_extractor(extractor: FeatureExtractor, hardware: Hardware) -> FeatureExtractor:
    """Return ``extractor`` as it runs on ``hardware``, or as it is if that is a CPU or fails."""
    if hardware.device.type not in BACKBONE_DEVICE_TYPES:
        return extractor
    with _runner_lock:
        return _attach_runner(extractor, hardware)


@lru_cache(maxsize=2)  # Requests share a batch only if their extractors are one object.
def _attach_runner(extractor: FeatureExtractor, hardware: Hardware) -> FeatureExtractor:
    return replace(extractor, runner=_open_runner(extractor.backbone, hardware))


@lru_cache(maxsize=2)
def _open_runner(backbone: Backbone, hardware: Hardware) -> DeviceRunner | None:
    try:
        return DeviceRunner(load_verified_program(backbone, hardware))
    except ValueError as error:
        _warn_of_fallback(hardware.device, str(error))
        return None


def load_verified_program(backbone: Backbone, hardware: Hardware) -> TorchProgram:
    """Return ``backbone`` in PyTorch, or raise `ValueError` unless it matches ONNX Runtime."""
    from vgcn.backbones.torch_program import TorchProgram  # Importing onnx is slow.

    try:
        error = measure_backbone_error(program := TorchProgram(backbone, *hardware))
    except Exception as failure:  # An unforeseen program can raise any exception type.
        raise ValueError(get_first_sentence(failure).rstrip(".")) from failure
    if not error <= MAX_BACKBONE_ERROR:
        raise ValueError(f"its relative error against ONNX Runtime is {error:.2g}")
    return program


def _warn_of_fallback(device: torch.device, reason: str) -> None:
    logging.getLogger("vgcn").warning(
        "The backbone cannot run on %s (%s), so it runs on the CPU.", device, reason
    )
