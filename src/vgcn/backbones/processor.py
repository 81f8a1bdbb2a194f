"""The normalization of pixel values that a model's own image processor applies."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from vgcn._extras import import_extra

PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])
PROBE_SIDE = 64  # In pixels.
TEST_COLOURS = [(31, 201, 97), (240, 12, 160)]


class Normalization(NamedTuple):
    """Maps 8-bit RGB pixels to a model's input: ``pixels[..., channels] * scale + offset``."""

    channels: list[int]
    scale: np.ndarray
    offset: np.ndarray


def is_timm_model(directory: Path) -> bool:
    """Return whether ``directory`` has the `config.json` of a timm model."""
    path = directory / "config.json"
    return path.is_file() and b'"pretrained_cfg"' in path.read_bytes()


def check_dependencies(directory: Path, name: str) -> None:
    """Raise a `ValueError` that says what to install, if the model needs an optional package."""
    if is_timm_model(directory):
        import_extra("timm", "timm", f"The backbone {name}")


def has_processor_config(directory: Path) -> bool:
    """Return whether ``directory`` configures an image processor. timm uses `config.json`."""
    return any((directory / name).is_file() for name in PROCESSOR_FILES) or is_timm_model(directory)


def measure_normalization(directory: Path) -> Normalization:
    """Return the normalization of the image processor in ``directory``, or else ImageNet's.

    Processor classes differ in their options, so this runs the processor instead of reading them.
    It uses uniform images, which resizing and cropping leave unchanged.
    """
    if not has_processor_config(directory):
        return Normalization([0, 1, 2], 1 / (255 * IMAGENET_STD), -IMAGENET_MEAN / IMAGENET_STD)
    black, *primaries = _process_colours(directory, [(0, 0, 0), *255 * np.eye(3, dtype=int)])
    slopes = (np.array(primaries) - black) / 255  # Input channel x output channel.
    channels = np.abs(slopes).argmax(axis=0)
    scale = slopes[channels, [0, 1, 2]]
    predicted = np.array(TEST_COLOURS)[:, channels] * scale + black
    if not (abs(predicted - _process_colours(directory, TEST_COLOURS)) < abs(scale) / 10).all():
        raise ValueError("its image processor is not an affine function of each channel")
    return Normalization(channels.tolist(), scale, black)


def _process_colours(directory: Path, colours: list[tuple[int, int, int]]) -> np.ndarray:
    """Return the processor's Nx3 output for the centre of a uniform image of each colour."""
    from transformers import AutoImageProcessor, ViTImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(
            directory, trust_remote_code=False, local_files_only=True
        )
    except ValueError, ImportError:
        # The class is remote code, or needs torchvision as DINOv3's does. Use its standard options.
        processor = ViTImageProcessor.from_pretrained(directory, do_resize=False)
    images = [Image.new("RGB", (PROBE_SIDE, PROBE_SIDE), tuple(colour)) for colour in colours]
    values = processor(images, return_tensors="pt")["pixel_values"].double().numpy()
    return values[:, :, values.shape[2] // 2, values.shape[3] // 2]
