"""A backbone whose last layers have gradients, and its export to an ONNX program."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vgcn._threads import map_in_order
from vgcn.backbones.cache import load_or_compute_features
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.backbones.runtime import to_float16
from vgcn.nn.device_backbone import load_verified_program, place_extractor
from vgcn.nn.hardware import Hardware
from vgcn.settings.backbones import FINE_TUNED_MARKER


class RelativeUpdate(nn.Module):
    """A pretrained tensor plus a learned update, in units of ``rate_factor`` times its RMS.

    Adam's steps do not depend on the scale of the gradients, so this multiplies the tensor's
    learning rate by that unit, and one optimiser serves the backbone and the network after it.
    """

    initial: Tensor

    def __init__(self, initial: np.ndarray, rate_factor: float) -> None:
        super().__init__()
        self.register_buffer("initial", torch.tensor(initial), persistent=False)
        self.update = nn.Parameter(torch.zeros_like(self.initial))
        self.unit = rate_factor * float(np.sqrt(np.mean(initial**2)))

    def forward(self) -> Tensor:
        return torch.add(self.initial, self.update, alpha=self.unit)


class TunableBackbone(nn.Module):
    """The backbone of ``extractor``, with updates to the last ``layer_fraction`` of its layers.

    A GPU computes the frozen layers at each step. On a CPU, ONNX Runtime computes them once for
    each window, and their activations are kept in the disk cache.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        layer_fraction: float,
        rate_factor: float,
        hardware: Hardware,
        threads: int,
    ) -> None:
        super().__init__()
        self.extractor, self.hardware, self.threads = extractor, hardware, threads
        try:
            self.program = load_verified_program(extractor.backbone, hardware)
        except ValueError as error:
            raise ValueError(
                f"The backbone {extractor.backbone.name} cannot be fine-tuned on "
                f"{hardware.device}: {error}. Use another backbone or device."
            ) from error
        graph = self.program.graph
        self.weight_names, self.activation_names = graph.split_layers(layer_fraction)
        self.weights = nn.ModuleList(
            RelativeUpdate(graph.constants[name], rate_factor) for name in self.weight_names
        )
        self.prefix = None
        if not extractor.runner:
            prefix_program = graph.export_prefix(self.activation_names)
            self.prefix = replace(extractor.backbone, program=prefix_program)

    def forward(self, windows: Sequence[np.ndarray]) -> list[Tensor]:
        """Return the token and the unprojected patches of each of the HxWx3 uint8 ``windows``."""
        groups, results = defaultdict(list), dict[int, Tensor]()
        for index, pixels in enumerate(windows):
            groups[pixels.shape].append(index)
        weights = self._compute_weights()
        for indices in groups.values():
            group = [windows[index] for index in indices]
            rows = self.program.compute_rows(
                torch.from_numpy(np.stack(group)).to(self.hardware.device),
                self._load_activations(group) if self.prefix else None,
                weights,
            )
            results.update(
                zip(indices, rows[..., : self.extractor.config.feature_width], strict=True)
            )
        return [results[index] for index in range(len(windows))]

    def export_extractor(self) -> FeatureExtractor:
        """Return the extractor with the current weights, under a revision of their own."""
        weights = {name: w.numpy(force=True) for name, w in self._compute_weights().items()}
        program = self.program.graph.export_with_weights(weights)
        backbone = replace(self.extractor.backbone, program=program)
        backbone.revision += FINE_TUNED_MARKER + backbone.digest
        config = replace(self.extractor.config, revision=backbone.revision)
        extractor = replace(self.extractor, backbone=backbone, config=config, runner=None)
        return place_extractor(extractor, self.hardware)

    def _compute_weights(self) -> dict[str, Tensor]:
        return {
            name: weight() for name, weight in zip(self.weight_names, self.weights, strict=True)
        }

    def _load_activations(self, windows: list[np.ndarray]) -> dict[str, Tensor]:
        records = np.stack(list(map_in_order(self._load_record, windows, self.threads)))
        return {
            name: torch.from_numpy(records[name].copy()).to(self.hardware.device, torch.float32)
            for name in self.activation_names
        }

    def _load_record(self, pixels: np.ndarray) -> np.ndarray:
        """Return the frozen layers' activations, as a record with a float16 field for each."""
        prefix = self.prefix
        assert prefix is not None

        def compute_record() -> np.ndarray:
            outputs = prefix.compute_outputs(pixels)
            pairs = zip(self.activation_names, outputs, strict=True)
            dtype = [(name, np.float16, output.shape) for name, output in pairs]
            return np.array(tuple(map(to_float16, outputs)), dtype)

        return load_or_compute_features(pixels, prefix.digest, compute_record)
