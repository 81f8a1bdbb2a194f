"""Conversion to ONNX, checked against the original models and their image processors."""

import json
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image

from tests.backbones.helpers import assert_device_matches_onnx_runtime
from tests.synthetic_images import make_blob_image
from vgcn.backbones.fetch import open_backbone

TRANSFORMER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_model(directory, architecture, **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{architecture}Config")(**options)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(directory)
    return model


def process_image(processor, image):
    return processor(Image.fromarray(image), return_tensors="pt")["pixel_values"]


def assert_features_close(actual, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, atol=0.03 * abs(expected).max())


@pytest.fixture(scope="module")
def dinov2_with_registers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dinov2")
    model = save_model(directory, "Dinov2WithRegisters", image_size=518, **TRANSFORMER)
    processor = transformers.ViTImageProcessor(do_resize=False)
    processor.save_pretrained(directory)
    return open_backbone(str(directory)), model, processor


def test_program_is_quantized_and_has_dynamic_size(dinov2_with_registers):
    backbone, *_ = dinov2_with_registers
    graph = onnx.load_from_string(backbone.program.tobytes()).graph
    operators = [node.op_type for node in graph.node]
    assert operators.count("MatMulInteger") == 6 * TRANSFORMER["num_hidden_layers"]
    assert "Where" not in operators  # No attention mask.
    axes = graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param or axis.dim_value for axis in axes] == [1, "height", "width", 3]
    assert backbone.side is None


@pytest.mark.parametrize("text", [b".py", b"site-packages", b"stack_trace", b"location"])
def test_program_has_no_paths_or_external_data(dinov2_with_registers, text):
    assert text not in dinov2_with_registers[0].program.tobytes()


@pytest.mark.parametrize("size", [(64, 160), (320, 224)])
def test_register_tokens_are_dropped(dinov2_with_registers, size):
    backbone, model, processor = dinov2_with_registers
    image = make_blob_image(*size)
    (rows,) = model(process_image(processor, image)).last_hidden_state
    expected = torch.cat([rows[:1], rows[1 + model.config.num_register_tokens :]])
    assert_features_close(backbone.run(image)[:, :32], expected)


def test_register_tokens_are_dropped_in_pytorch(dinov2_with_registers):
    assert_device_matches_onnx_runtime(dinov2_with_registers[0])


def test_masked_autoencoder_keeps_all_patches_in_order(tmp_path):
    model = save_model(tmp_path, "ViTMAE", intermediate_size=32, **TRANSFORMER)
    (processor := transformers.ViTImageProcessor()).save_pretrained(tmp_path)
    image, model.config.mask_ratio = make_blob_image(224, 224), 0.0
    output = model(process_image(processor, image), noise=torch.arange(196.0)[None])
    actual = open_backbone(str(tmp_path)).run(image)
    assert_features_close(actual[:, :32], output.last_hidden_state[0])


def test_program_applies_the_channel_order_of_its_processor(tmp_path):
    model = save_model(tmp_path, "ResNet", embedding_size=8, hidden_sizes=[8], depths=[1])
    processor = transformers.MobileViTImageProcessor(do_resize=False, do_center_crop=False)
    processor.save_pretrained(tmp_path)
    image = make_blob_image(64, 96)
    (expected,) = model(process_image(processor, image)).last_hidden_state
    assert_features_close(open_backbone(str(tmp_path)).run(image)[1:], expected.flatten(1).T)


def test_timm_model_matches_timm(tmp_path):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model("test_vit").eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(model) | {"crop_pct": 1}
    )
    backbone, image = open_backbone(str(tmp_path)), make_blob_image(160, 160)
    (expected,) = model.forward_features(transform(Image.fromarray(image))[None])
    assert_features_close(backbone.run(image), expected)


def test_timm_model_without_timm_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {}}))
    with pytest.raises(ValueError, match=r'pip install "vgcn\[timm\]"'):
        open_backbone(str(tmp_path))
