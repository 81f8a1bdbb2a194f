"""The state of a run after an epoch, from which it resumes as if it had never stopped."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from vgcn.graphs.graphset import GraphSet
from vgcn.prediction.trained_model import EpochLog
from vgcn.settings.backbones import AUTO
from vgcn.settings.option_format import format_option, select_wording
from vgcn.settings.plan import Plan
from vgcn.storage.archive import read_archive, read_header, write_archive
from vgcn.storage.files import FileLockedError, remove_file
from vgcn.training.request import TrainingRequest

KIND = "checkpoint"
FORMAT_VERSION = 2
FINE_TUNING_STAGE = "fine_tuning."

type TensorGroups = dict[str, dict[str, Tensor]]


def read_checkpoint_plan(path: Path, request: TrainingRequest) -> Plan | None:
    """Return the plan of an unfinished run, or None if there is no checkpoint.

    Raises:
        ValueError: ``request`` differs from that of the run.
    """
    if not path.exists():
        return None
    header = read_header(path, KIND, FORMAT_VERSION)
    if header["format_version"] < FORMAT_VERSION:
        raise ValueError(
            f"Cannot resume from {path}: an older vgcn wrote it. {_get_restart_advice()}"
        )
    saved, requested = header["options"], json.loads(json.dumps(request.to_json()))
    for name in saved | requested:
        before, now = saved.get(name), requested.get(name)
        if before != now and (name, now) != ("backbone", AUTO):
            advice = "Leave it out" if before is None else f"Use {format_option(name, before)}"
            raise ValueError(
                f"Cannot resume from {path}: {name} is {before!r} in the checkpoint, but {now!r} "
                f"was requested. {advice}. {_get_restart_advice()}"
            )
    return Plan.from_json(header["plan"])


def _get_restart_advice() -> str:
    return f"To start again, {select_wording('use --overwrite', 'delete that file')}."


@dataclass
class Checkpoint:
    """A checkpoint file, and the run that may write and read it.

    Attributes:
        stage: "" for the model's network, or `FINE_TUNING_STAGE`, which precedes it. It prefixes
            the stage's keys. The later stage keeps the final weights of the earlier in the file.
    """

    path: Path
    plan: Plan
    request: TrainingRequest
    graphs: GraphSet
    network: nn.Module
    stage: str = ""

    def __post_init__(self) -> None:
        graphs = self.graphs
        digest = xxh3_64(repr((graphs.classes, graphs.node_classes)).encode())
        for array in (
            graphs.identities,
            graphs.y,
            graphs.splits,
            graphs.weights,
            graphs.arrays.class_fractions,
        ):
            digest.update(b"" if array is None else np.ascontiguousarray(array).ravel().data)
        shapes = [[name, *tensor.shape] for name, tensor in self.network.state_dict().items()]
        self._identity = {"data": digest.hexdigest(), "network": shapes}
        self._earlier_header: dict[str, Any] = {}
        self._earlier_arrays: dict[str, np.ndarray] = {}

    def save(self, history: list[EpochLog], groups: TensorGroups) -> None:
        arrays = self._earlier_arrays | {
            f"{self.stage}{group}/{name}": tensor.numpy(force=True)
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }
        header: dict[str, Any] = {"plan": self.plan.to_json(), "options": self.request.to_json()}
        header |= {self.stage + k: v for k, v in (self._identity | {"history": history}).items()}
        try:
            write_archive(self.path, KIND, FORMAT_VERSION, header | self._earlier_header, arrays)
        except FileLockedError as error:  # The previous checkpoint is still valid.
            if error.fallback_path:
                remove_file(error.fallback_path)

    def load(self) -> tuple[list[EpochLog], TensorGroups]:
        """Return what was saved, which is nothing if the first epoch never ended."""
        groups: TensorGroups = {}
        if not self.path.exists():
            return [], groups
        with read_archive(self.path, KIND, FORMAT_VERSION) as (header, arrays):
            for key, array in arrays.items():
                if key.startswith(FINE_TUNING_STAGE) == bool(self.stage):
                    group, name = key.removeprefix(self.stage).split("/", 1)
                    groups.setdefault(group, {})[name] = torch.from_numpy(array).clone()
                elif key.startswith(f"{FINE_TUNING_STAGE}network/"):
                    self._earlier_arrays[key] = array.copy()
        if not self.stage:
            self._earlier_header = {k: header[k] for k in header if k.startswith(FINE_TUNING_STAGE)}
        if f"{self.stage}history" not in header:
            return [], {}
        if changed := [k for k, v in self._identity.items() if header.get(self.stage + k) != v]:
            raise ValueError(
                f"Cannot resume from {self.path}: the {changed[0]} differs from the checkpoint's. "
                f"{_get_restart_advice()}"
            )
        return header[f"{self.stage}history"], groups
