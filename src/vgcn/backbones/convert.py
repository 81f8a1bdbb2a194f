"""Conversion of a `transformers` model directory to an ONNX program with 8-bit matrix products."""

import inspect
import logging
import math
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from onnx import ModelProto
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.utils import logging as transformers_logging

from vgcn.backbones.processor import Normalization, check_dependencies, measure_normalization
from vgcn.backbones.runtime import HEIGHT_AXIS, INPUT_NAME, WIDTH_AXIS, Backbone
from vgcn.io.errors import get_first_sentence

DEFAULT_SIDE, OPSET = 224, 20
MIN_COSINE_SIMILARITY = 0.97  # The mean over patches, between the program and the original model.
MAX_ONNX_BYTES = 2**31  # The size limit of a protobuf message.


class _BackboneAdapter(nn.Module):
    """Wraps a vision model so that it has the input and the output of a `Backbone`."""

    depths: int  # Set by `forward`.

    def __init__(self, model: PreTrainedModel, normalization: Normalization) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)
        parameters = inspect.signature(self.model.forward).parameters
        self.options = {name: True for name in ["interpolate_pos_encoding"] if name in parameters}
        self.channels = normalization.channels
        self.scale = torch.tensor(normalization.scale, dtype=torch.float32)
        self.offset = torch.tensor(normalization.offset, dtype=torch.float32)
        self.timm_model = getattr(model, "timm_model", None)
        if model.config.model_type == "vit_mae":  # It would shuffle the patches and drop 75%.
            model.embeddings.random_masking = lambda patches, noise=None: (patches, None, None)

    def get_input_side(self) -> int:
        """Return the model's own input size if it may require it, or else `DEFAULT_SIDE`."""
        config = self.model.config
        if self.timm_model is not None and config.pretrained_cfg.get("fixed_input_size"):
            return config.pretrained_cfg["input_size"][-1]
        size = getattr(config, "image_size", None)
        if isinstance(size, int) and not self.options and size < 2 * DEFAULT_SIDE:
            return size
        return DEFAULT_SIDE

    def forward(self, pixels: Tensor) -> Tensor:
        if self.channels != [0, 1, 2]:
            pixels = pixels[..., self.channels]
        x = (pixels.float() * self.scale + self.offset).permute(0, 3, 1, 2)
        is_timm = self.timm_model is not None  # Not all timm models return hidden states.
        output = self.model(pixel_values=x, output_hidden_states=not is_timm, **self.options)
        last, states = output.last_hidden_state, output.hidden_states
        middle = states[len(states) // 2] if states else None
        self.depths = 1 + int(middle is not None and last.ndim == 3 and middle.shape == last.shape)
        if middle is not None and self.depths == 2:  # Scale it to the RMS of the last block.
            middle = nn.functional.layer_norm(middle, [int(middle.shape[2])])
            return torch.cat([last, middle * last.square().mean(2, keepdim=True).sqrt()], 2)
        if getattr(self.timm_model, "output_fmt", None) == "NHWC":
            return last.flatten(1, 2)
        return last.flatten(2).transpose(1, 2) if last.ndim == 4 else last


def convert_backbone(directory: Path, name: str, revision: str) -> Backbone:
    """Return the model in ``directory`` as a `Backbone`, checked against the original."""
    check_dependencies(directory, name)
    try:
        with _silence_libraries(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            return _convert_model(_load_model(directory), name, revision)
    except Exception as error:  # Third-party model code can raise any exception type.
        reason = get_first_sentence(error).rstrip(".")
        raise ValueError(
            f"{name} cannot serve as a backbone: {reason}. Give a vision transformer or a CNN that "
            "transformers loads without remote code, with its weights as safetensors."
        ) from error


def _load_model(directory: Path) -> _BackboneAdapter:
    model, loading_info = AutoModel.from_pretrained(
        directory,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        use_safetensors=True,
        trust_remote_code=False,
        local_files_only=True,
    )
    unused = ("pooler", "mask_token", "num_batches_tracked")
    if missing := [k for k in loading_info["missing_keys"] if not any(map(k.__contains__, unused))]:
        raise ValueError(f"its file lacks weights such as {min(missing)}")
    adapter = _BackboneAdapter(model, measure_normalization(directory))
    if 4 * sum(weight.numel() for weight in adapter.parameters()) >= MAX_ONNX_BYTES:
        raise ValueError("its weights are over the limit of 2 GiB")
    return adapter.eval()


def _convert_model(adapter: _BackboneAdapter, name: str, revision: str) -> Backbone:
    """Return a backbone for any input size if the model allows it, or else for a fixed size."""
    side = adapter.get_input_side()
    _, token_count, width = adapter(torch.from_numpy(_load_test_image(side, side))[None]).shape
    grid_side = math.isqrt(token_count)
    stride = side // grid_side
    template = Backbone(
        name=name,
        revision=revision,
        width=width // adapter.depths,
        stride=stride,
        prefix_token_count=token_count - grid_side**2,
        side=None,
        program=np.empty(0, np.uint8),
        depths=adapter.depths,
    )
    # Windowed attention, as in Swin, branches on the size, and tracing that takes minutes.
    if not hasattr(adapter.model.config, "window_size"):
        with suppress(Exception):  # The model may reject other sizes.
            # At its native size, a transformer would not interpolate its position embeddings.
            sizes = [(side + 2 * stride, side - 2 * stride), (side, side)]
            return _export_and_verify(adapter, template, sizes)
    return _export_and_verify(adapter, replace(template, side=side), [(side, side)])


def _export_and_verify(
    adapter: _BackboneAdapter, template: Backbone, sizes: list[tuple[int, int]]
) -> Backbone:
    """Return ``template`` with the first program, 8-bit or float32, that matches at ``sizes``."""
    model = _export_onnx(adapter, _load_test_image(*sizes[0]), is_dynamic=template.side is None)
    with tempfile.TemporaryDirectory() as directory:
        float_path, int8_path = Path(directory, "float32.onnx"), Path(directory, "int8.onnx")
        float_path.write_bytes(model.SerializeToString())
        # With 7-bit weights, sums cannot overflow on a processor that lacks VNNI.
        quantize_dynamic(float_path, int8_path, ["MatMul"], per_channel=True, reduce_range=True)
        for path in (int8_path, float_path):
            backbone = replace(template, program=np.fromfile(path, np.uint8))
            if all(_is_close_to_original(backbone, adapter, *size) for size in sizes):
                return backbone
    raise ValueError("its output changes when it is converted to ONNX")


def _export_onnx(adapter: _BackboneAdapter, image: np.ndarray, *, is_dynamic: bool) -> ModelProto:
    with _patch_transformers_for_export(adapter.model):
        program = torch.onnx.export(
            adapter,
            (torch.from_numpy(image)[None],),
            input_names=[INPUT_NAME],
            opset_version=OPSET,
            dynamic_shapes=[{1: HEIGHT_AXIS, 2: WIDTH_AXIS}] if is_dynamic else None,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # They hold stack traces with local paths.
    model = program.model_proto
    del model.graph.value_info[:]  # The quantizer transposes weights without updating it.
    return model


@contextmanager
def _patch_transformers_for_export(model: nn.Module) -> Iterator[None]:
    """Remove two side effects of tracing. The result is verified against the unpatched model."""
    # During export, every block would add an all-zero attention mask: 4% of the inference time.
    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = lambda **_: None
    try:
        # `torch_int` would turn the symbolic height and width into constants.
        with patch.object(inspect.getmodule(type(model)), "torch_int", torch.sym_int, create=True):
            yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["eager"]  # Restores the default.


def _load_test_image(height: int, width: int) -> np.ndarray:
    return np.array(Image.fromarray(load_sample_image("china.jpg")).resize((width, height)))


def _is_close_to_original(
    backbone: Backbone, adapter: _BackboneAdapter, height: int, width: int
) -> bool:
    """Return whether both give similar patch features, which cover an image of this size."""
    image = _load_test_image(height, width)
    expected = adapter(torch.from_numpy(image)[None])[0, backbone.prefix_token_count :]
    actual = torch.from_numpy(backbone.run(image)[1:]).float()
    pairs = zip(actual.split(backbone.width, 1), expected.split(backbone.width, 1), strict=True)
    return len(actual) * backbone.stride**2 == height * width and all(
        torch.cosine_similarity(*pair).mean() > MIN_COSINE_SIMILARITY for pair in pairs
    )


@contextmanager
def _silence_libraries() -> Iterator[None]:
    """Suppress progress bars, and warnings about tracing, unused weights and deprecations."""
    level, had_bars = logging.root.manager.disable, transformers_logging.is_progress_bar_enabled()
    handlers = logging.root.handlers[:]  # The quantizer's first message would install one.
    logging.disable(logging.ERROR)  # A failed dynamic export logs errors, but has a fallback.
    transformers_logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        logging.root.handlers[:] = handlers
        if had_bars:
            transformers_logging.enable_progress_bar()
