"""The measured normalization equals the image processor's output on every pixel."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image

from vgcn.backbones.processor import measure_normalization

IMAGE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


def normalize_image(directory):
    channels, scale, offset = measure_normalization(directory)
    return IMAGE[..., channels] * scale + offset


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("CLIP", {}),
        ("EfficientNet", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("MobileViT", {}),
        ("ViT", {"do_rescale": False}),
        ("ViT", {"do_normalize": False}),
        ("ViT", {"image_mean": 0.2, "image_std": 0.1}),
    ],
)
def test_normalization_matches_processor(architecture, options, is_nested, tmp_path):
    processor = getattr(transformers, f"{architecture}ImageProcessor")(**options)
    if is_nested:
        config = {"image_processor": json.loads(processor.to_json_string())}
        (tmp_path / "processor_config.json").write_text(json.dumps(config))
    else:
        processor.save_pretrained(tmp_path)
    output = processor(Image.fromarray(IMAGE), do_resize=False, do_center_crop=False)
    expected = np.transpose(np.asarray(output["pixel_values"][0]), (1, 2, 0))
    np.testing.assert_allclose(normalize_image(tmp_path), expected, atol=1e-4)


def test_remote_processor_uses_its_statistics_and_is_not_run(tmp_path):
    config = {
        "image_processor_type": "Custom",
        "auto_map": {"AutoImageProcessor": "custom.Custom"},
        "image_mean": [0.1, 0.2, 0.3],
        "image_std": [0.4, 0.5, 0.6],
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    expected = (IMAGE / 255 - config["image_mean"]) / config["image_std"]
    np.testing.assert_allclose(normalize_image(tmp_path), expected, atol=1e-4)
    assert not (tmp_path / "executed").exists()


def test_nonlinear_processor_is_rejected(tmp_path, monkeypatch):
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    monkeypatch.setattr(
        "vgcn.backbones.processor._process_colours", lambda _, colours: np.sqrt(colours)
    )
    with pytest.raises(ValueError, match="not an affine function"):
        measure_normalization(tmp_path)
