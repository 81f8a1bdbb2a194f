"""The path that a backbone takes on a GPU, run on the CPU and compared with ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import vgcn
from tests.backbones.helpers import (
    assert_device_matches_onnx_runtime,
    make_blob_dataset,
    make_square_dataset,
    open_extractor,
)
from vgcn.backbones import torch_operators
from vgcn.backbones.fetch import open_backbone
from vgcn.backbones.torch_program import TorchProgram
from vgcn.nn import device_backbone
from vgcn.nn.hardware import Hardware

CPU = Hardware(torch.device("cpu"), torch.float32)


@pytest.fixture
def batch_sizes(cpu_as_device, monkeypatch):
    """A list that records the size of each batch that PyTorch runs."""
    sizes, compute_rows = [], TorchProgram.compute_rows
    monkeypatch.setattr(
        TorchProgram, "compute_rows", lambda s, x: sizes.append(len(x)) or compute_rows(s, x)
    )
    return sizes


def assert_results_close(actual, expected):
    for actual_features, expected_features in zip(actual, expected, strict=True):
        for pair in zip(actual_features, expected_features, strict=True):
            np.testing.assert_allclose(*pair, atol=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_program_matches_onnx_runtime(tiny_backbone, dtype):
    assert_device_matches_onnx_runtime(open_backbone(tiny_backbone), "cpu", dtype)


def test_program_reads_no_values_from_device(tiny_backbone):
    """The meta device has no values, so any operator that would synchronise raises an error."""
    program = TorchProgram(open_backbone(tiny_backbone), torch.device("meta"), torch.bfloat16)
    rows = program.compute_rows(torch.empty(3, 28, 42, 3, dtype=torch.uint8, device="meta"))
    assert (rows.shape, rows.dtype) == ((3, 7, 64), torch.float32)


def test_concurrent_requests_get_their_own_results(tiny_backbone, batch_sizes):
    extractor, images = open_extractor(tiny_backbone), make_square_dataset(12)[0]
    extractor = replace(extractor, projection=np.eye(33, 5, -1, np.float32))
    windows = [image[: 28 * (1 + index % 2), :56] for index, image in enumerate(images)]
    placed = device_backbone.place_extractor(extractor, CPU)
    batch_sizes.clear()
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda i: placed.extract_features(windows[i : i + 3], 1), range(0, 12, 3))
    assert_results_close(sum(parts, []), extractor.extract_features(windows, 1))  # noqa: RUF017
    assert sum(batch_sizes) == 12 > len(batch_sizes)


@pytest.mark.parametrize(
    ("max_batch_size", "message"), [(3, "in batches of 2."), (0, "so it runs on the CPU.")]
)
def test_out_of_memory_shrinks_batch(
    tiny_backbone, batch_sizes, monkeypatch, caplog, max_batch_size, message
):
    extractor, windows = open_extractor(tiny_backbone), list(make_square_dataset(8)[0][:, :56, :56])
    placed, compute_rows = (
        device_backbone.place_extractor(extractor, CPU),
        TorchProgram.compute_rows,
    )

    def compute_small_batch(program, pixels):
        if len(pixels) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return compute_rows(program, pixels)

    monkeypatch.setattr(TorchProgram, "compute_rows", compute_small_batch)
    assert_results_close(
        placed.extract_features(windows, 1), extractor.extract_features(windows, 1)
    )
    assert caplog.messages[-1].endswith(message)


@pytest.mark.parametrize("fault", ["relative error", "operator Gelu"])
def test_faulty_program_falls_back_to_onnx_runtime(
    tiny_backbone, batch_sizes, monkeypatch, caplog, fault
):
    if fault == "relative error":
        monkeypatch.setitem(torch_operators.OPERATORS, "Add", torch.sub)
    else:
        monkeypatch.delitem(torch_operators.OPERATORS, "Gelu")
    extractor = open_extractor(tiny_backbone)
    caplog.clear()
    assert not any(device_backbone.place_extractor(extractor, CPU).runner for _ in range(2))
    (message,) = caplog.messages
    assert fault in message


def test_classifier_trains_predicts_and_maps_on_device(
    tiny_backbone, batch_sizes, backbone_calls, monkeypatch, tmp_path
):
    images, y = make_square_dataset(16)
    options = {"backbone": tiny_backbone, "n_segments": 16, "device": "cpu", "precision": "fp32"}
    model = vgcn.VGCNClassifier("vgcn-probe", **options).fit(images, y)
    probabilities = model.predict_proba(images)
    model.map(np.hstack(images[:3]), level=0)
    assert len(backbone_calls) == 2  # The comparison on first use.
    assert max(batch_sizes) > 2
    assert model.trained_.extractor.runner is None
    model.save(tmp_path)
    monkeypatch.setattr(device_backbone, "BACKBONE_DEVICE_TYPES", ())
    actual = vgcn.load_model(tmp_path).predict_proba(images)
    np.testing.assert_allclose(actual, probabilities, atol=0.02)


def test_segmenter_trains_and_maps_on_device(
    tiny_backbone, batch_sizes, backbone_calls, monkeypatch
):
    images, masks = make_blob_dataset(2)
    options = {"backbone": tiny_backbone, "region_size": 4, "device": "cpu", "precision": "fp32"}
    model = vgcn.VGCNSegmenter(model="vgcn-hops", **options).fit(images, masks)
    on_device = model.predict(images[0])
    assert len(backbone_calls) == 2
    monkeypatch.setattr(device_backbone, "BACKBONE_DEVICE_TYPES", ())
    assert (model.predict(images[0]) == on_device).mean() > 0.99
