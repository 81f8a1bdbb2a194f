"""Results on a real GPU match the CPU's. If a GPU is present, the other tests use it too."""

import copy
import re

import numpy as np
import pytest
import torch
from PIL import Image

import vgcn
from tests.backbones.helpers import (
    NETWORK_CONFIGS,
    assert_device_matches_onnx_runtime,
    make_blob_dataset,
    make_square_dataset,
    open_extractor,
    write_backbone,
)
from tests.nn.test_portable import LAYERS, TOLERANCES, WIDTH, batch, compute_outputs_and_gradients  # noqa: F401
from tests.nn.trainers import (
    PADDED_MODELS,
    PLAIN_GEO,
    assert_results_close,
    disable_dropout,
    make_trainer,
    run_first_steps,
)
from tests.synthetic_images import make_bar_dataset, make_blob_image, make_disc_image
from tests.training.helpers import CLASSIFIER_NETWORKS
from vgcn.backbones.fetch import open_backbone
from vgcn.nn.device_backbone import place_extractor
from vgcn.nn.device_check import measure_device_error, measure_training_error
from vgcn.nn.gpu_kernels.dispatch import enabled_devices
from vgcn.nn.hardware import DEVICE_TOLERANCES, choose_hardware
from vgcn.settings.models import DEFAULT_MODEL, UNET_MODEL

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is unavailable.")


@pytest.fixture(autouse=True)
def _enable_kernels():
    choose_hardware("cuda")


def list_fallbacks(caplog):
    return [message for message in caplog.messages if re.search("continues|on the CPU", message)]


@pytest.mark.parametrize("dtype", DEVICE_TOLERANCES, ids=str)
def test_device_passes_first_use_comparison(dtype):
    assert 0 < measure_device_error(torch.device("cuda"), dtype) < DEVICE_TOLERANCES[dtype]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_kernels_are_enabled(precision):
    pytest.importorskip("triton")
    hardware = choose_hardware("cuda", precision)
    assert hardware.device in enabled_devices
    assert 0 < measure_training_error(*hardware) < DEVICE_TOLERANCES[hardware.dtype]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layer_outputs_and_gradients_match_cpu(batch, name, dtype):  # noqa: F811
    torch.manual_seed(0)
    make_layer, run_forward = LAYERS[name]
    layer, x = make_layer(), (1 + 0.5 * torch.randn(len(batch.x), WIDTH)).to(dtype)
    tolerance = max(TOLERANCES[dtype], 2e-3 if name == "shape" else 0)
    actual = compute_outputs_and_gradients(
        copy.deepcopy(layer).cuda(), run_forward, x.cuda(), batch
    )
    for key, expected in compute_outputs_and_gradients(layer, run_forward, x, batch).items():
        error = (actual[key].cpu().double() - expected).norm()
        assert error <= tolerance * expected.double().norm(), key


@pytest.mark.parametrize("name", PADDED_MODELS)
def test_padded_step_matches_cpu(name):
    actual, expected = (
        run_first_steps(disable_dropout(make_trainer(name, device, shift=0.0, resegment=0.0)), 1)
        for device in ("cuda", "cpu")
    )
    assert_results_close(actual, expected, 5e-3)


@pytest.mark.parametrize("name", [name for name in PADDED_MODELS if name != "sgcn"])
def test_replayed_steps_match_eager_steps(name, caplog):
    """SGCN is left out because its matchings depend on the order of the prefetch threads."""
    states = []
    for captures in (True, False):
        trainer = disable_dropout(make_trainer(name, "cuda", symmetries=range(8), epochs=1))
        trainer.runner.accelerator.captures, trainer.runner.accelerator.compiles = captures, False
        trainer.sampler.step_count = 6
        (log,) = trainer.run(lambda *_: None)
        weights = torch.cat([weight.detach().flatten() for weight in trainer.network.parameters()])
        states.append({"loss": torch.tensor(log["loss"]), "weights": weights})
    assert not list_fallbacks(caplog)
    assert_results_close(*states, 0.01)


@pytest.mark.parametrize("name", [PLAIN_GEO, UNET_MODEL, "vgcn-gat"])
def test_compiled_bf16_step_is_replayed(name, caplog):
    trainer = make_trainer(name, "cuda", torch.bfloat16, range(8), resegment=0.0)
    trainer.runner.buckets.select_shape(9, np.full(2 + 2 * trainer.network.pooling_count, 30_000))
    trainer.runner.accelerator.captures = trainer.runner.accelerator.compiles = True
    assert run_first_steps(trainer, 4)["sums"].isfinite().all()
    assert not list_fallbacks(caplog)
    assert len(trainer.runner.accelerator.graphs) == 1


@pytest.mark.parametrize("name", PADDED_MODELS)
def test_eager_epoch_has_no_host_synchronisation(name):
    trainer = make_trainer(name, "cuda", symmetries=range(8))
    trainer.runner.accelerator.captures = trainer.runner.accelerator.compiles = False
    trainer.run_steps(0)  # The first epoch copies the graphs to the GPU.
    torch.cuda.set_sync_debug_mode("error")
    try:
        sums = trainer.run_steps(0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums.isfinite().all()


def test_failed_capture_warns_and_training_continues(caplog):
    trainer = make_trainer(PLAIN_GEO, "cuda", epochs=2)  # It has dropout.
    trainer.runner.accelerator.captures = True
    trainer.network.head.register_forward_pre_hook(
        lambda *_: torch.cuda.current_stream().synchronize()
    )
    assert len(trainer.run(lambda *_: None)) == 2
    (message,) = list_fallbacks(caplog)
    assert "without CUDA graphs" in message


def test_run_completes_after_out_of_memory(caplog):
    def allocate_too_much(_, inputs):
        if len(inputs[0].x) > 300:
            torch.empty(2**42, device="cuda")

    trainer = make_trainer(DEFAULT_MODEL, "cuda", epochs=2)
    trainer.network.register_forward_pre_hook(allocate_too_much)
    assert len(trainer.run(lambda *_: None)) == 2
    assert list_fallbacks(caplog)[-1].endswith(" parts.")


@pytest.mark.parametrize("name", CLASSIFIER_NETWORKS)
def test_gpu_trained_classifier_predicts_equally_on_cpu(name, tmp_path, caplog):
    images, y = make_bar_dataset(160)
    options = {"n_segments": 16, "epochs": 8, "batch_size": 16, "random_state": 0}
    model = vgcn.VGCNClassifier(name, **options).fit(images, y)
    assert next(model.network_.parameters()).is_cuda
    assert not list_fallbacks(caplog)
    model.save(tmp_path / "model")
    on_gpu, on_cpu = (
        vgcn.load_model(tmp_path / "model", device=device, precision="fp32").predict_proba(images)
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)


@pytest.mark.parametrize(
    "labelled_rows", [slice(None), slice(None, None, 40)], ids=["dense", "sparse"]
)
def test_gpu_trained_segmenter_predicts_equally_on_cpu(labelled_rows, tmp_path, caplog):
    images = [make_blob_image(128, 128, seed=seed) for seed in range(12)]
    truths = np.stack([image[..., 0] > 128 for image in images]).astype(np.int64)
    masks = np.full_like(truths, -1)
    masks[:, labelled_rows] = truths[:, labelled_rows]
    model = vgcn.VGCNSegmenter(backbone=None, random_state=0).fit(images, list(masks))
    assert not list_fallbacks(caplog)
    model.save(tmp_path / "model")
    loaded_models = (
        vgcn.load_model(tmp_path / "model", device=device, precision="fp32")
        for device in ("cuda", "cpu")
    )
    on_gpu, on_cpu = (np.stack(list(map(each.predict, images))) for each in loaded_models)
    assert (on_gpu == truths).mean() > 0.85
    assert (on_gpu == on_cpu).mean() > 0.999


def test_gpu_trained_instance_model_predicts_equally_on_cpu(tmp_path, caplog):
    images, masks = map(list, zip(*map(make_disc_image, range(4)), strict=True))
    model = vgcn.VGCNSegmenter(task="instance", epochs=2, random_state=0).fit(images, masks)
    assert not list_fallbacks(caplog)
    model.save(tmp_path / "model")
    on_gpu, on_cpu = (
        vgcn.load_model(tmp_path / "model", device=device, precision="fp32")
        .predict_instances(images[0])
        .label_map
        for device in ("cuda", "cpu")
    )
    assert ((on_gpu > 0) == (masks[0] > 0)).mean() > 0.9
    assert ((on_gpu > 0) == (on_cpu > 0)).mean() > 0.999
    assert on_gpu.max() == on_cpu.max()


@pytest.mark.parametrize("dtype", DEVICE_TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", NETWORK_CONFIGS)
def test_backbone_matches_onnx_runtime(kind, dtype, tmp_path):
    write_backbone(tmp_path, kind)
    assert_device_matches_onnx_runtime(open_backbone(str(tmp_path)), "cuda", dtype)


def test_backbone_batch_shrinks_after_out_of_memory(tiny_backbone, monkeypatch, caplog):
    extractor = place_extractor(open_extractor(tiny_backbone), choose_hardware("cuda"))
    runner, compute_rows = extractor.runner, extractor.runner.program.compute_rows

    def allocate_too_much(pixels):
        if len(pixels) > 2:
            torch.empty(2**42, device="cuda")
        return compute_rows(pixels)

    monkeypatch.setattr(runner, "max_batch_pixels", runner.max_batch_pixels)
    monkeypatch.setattr(runner.program, "compute_rows", allocate_too_much)
    assert len(extractor.extract_features([np.zeros((28, 28, 3), np.uint8)] * 8, 1)) == 8
    assert list_fallbacks(caplog)[-1].endswith("in batches of 2.")


@pytest.mark.parametrize("fine_tune", [False, True], ids=["frozen", "fine-tuned"])
@pytest.mark.parametrize("training_device", ["cuda", "cpu"])
@pytest.mark.parametrize("task", ["classification", "segmentation", "instance"])
def test_model_with_backbone_predicts_equally_on_both_devices(
    task, training_device, fine_tune, tiny_backbone, backbone_calls, tmp_path, caplog
):
    estimator, (images, y) = {
        "classification": (vgcn.VGCNClassifier(flips="all"), make_square_dataset(64)),
        "segmentation": (vgcn.VGCNSegmenter(region_size=4), make_blob_dataset(4)),
        "instance": (
            vgcn.VGCNSegmenter(task="instance"),
            map(list, zip(*map(make_disc_image, range(4)), strict=True)),
        ),
    }[task]
    options = {"backbone": tiny_backbone, "fine_tune": fine_tune, "device": training_device}
    estimator.set_params(epochs=2, preset="fast", random_state=0, **options).fit(images, y)
    assert estimator.score(images, y) > 0.8
    estimator.save(tmp_path / "model")

    def predict_on(device):
        model = vgcn.load_model(tmp_path / "model", device=device)
        return model.predict(images if task == "classification" else images[0])

    backbone_calls.clear()
    on_gpu = predict_on("cuda")
    assert len(backbone_calls) <= 2  # ONNX Runtime runs only for the comparison on first use.
    assert (on_gpu == predict_on("cpu")).mean() > 0.97
    assert not list_fallbacks(caplog)


def test_probe_embeds_jpeg_batches_like_cpu(tiny_backbone, backbone_calls, tmp_path, caplog):
    paths = [tmp_path / f"{index}.jpg" for index in range(400)]  # Three batches.
    for index, path in enumerate(paths):
        Image.fromarray(make_blob_image(376, 500, seed=index)).save(path)
    model = vgcn.VGCNClassifier("vgcn-probe", backbone=tiny_backbone, device="cuda")
    model.fit(paths[:8], np.arange(8) % 2)
    backbone_calls.clear()
    on_gpu = model.transform(paths)
    assert not backbone_calls
    assert not list_fallbacks(caplog)
    on_cpu = model.set_params(device="cpu").transform(paths[::25])
    np.testing.assert_allclose(on_gpu[::25], on_cpu, atol=0.1)
