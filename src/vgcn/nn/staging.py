"""Several host arrays in one buffer, so that a single copy moves them to a device."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ALIGNMENT_BYTES = 16


class BufferField(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int  # In bytes.
    stop: int


class StagedArrays(NamedTuple):
    buffer: Tensor  # uint8, on the host.
    fields: tuple[BufferField, ...]
    views: dict[str, np.ndarray]


def stage_arrays(
    arrays: Mapping[str, np.ndarray], row_counts: Mapping[str, int], *, pin_memory: bool
) -> StagedArrays:
    """Copy ``arrays`` into one buffer, each padded with zeros to its entry in ``row_counts``."""
    fields, byte_count = [], 0
    for name, array in arrays.items():
        shape = row_counts.get(name, len(array)), *array.shape[1:]
        stop = byte_count + math.prod(shape) * array.itemsize
        fields.append(BufferField(name, array.dtype, shape, byte_count, stop))
        byte_count = stop + -stop % ALIGNMENT_BYTES
    buffer = torch.empty(byte_count, dtype=torch.uint8, pin_memory=pin_memory)
    memory, views = buffer.numpy(), {}
    for (name, dtype, shape, start, stop), array in zip(fields, arrays.values(), strict=True):
        views[name] = view = memory[start:stop].view(dtype).reshape(shape)
        view[: len(array)], view[len(array) :] = array, 0
    return StagedArrays(buffer, tuple(fields), views)


def view_fields(buffer: Tensor, fields: tuple[BufferField, ...]) -> dict[str, Tensor]:
    """Return the arrays of `stage_arrays` as views of ``buffer``, which may be a device's copy."""
    return {
        name: buffer[start:stop].view(getattr(torch, dtype.name)).view(shape)
        for name, dtype, shape, start, stop in fields
    }
