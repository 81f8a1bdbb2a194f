"""The ONNX operators of vision models (opset 20), in PyTorch.

Each function takes a node's inputs by position and its attributes by keyword. An attribute or a
value that it does not implement is an error, and never ignored.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from vgcn.backbones.onnx_graph import ATTENTION, LINEAR

DTYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}
RESIZE_MODES = {b"cubic": "bicubic", b"linear": "bilinear"}
PRODUCT_OPERATORS = (LINEAR, ATTENTION, "Conv", "MatMul")  # These run in half precision.

BROADCASTING_OPERATORS = ("Add", "Cast", "Div", "Gelu", "Mul", "Relu", "Sub")


def _require(is_supported: object, feature: str) -> None:
    if not is_supported:
        raise NotImplementedError(f"{feature} is not implemented in PyTorch")


def _apply_attention(
    query: Tensor, transposed_key: Tensor, value: Tensor, *, scale: float
) -> Tensor:
    return functional.scaled_dot_product_attention(query, transposed_key.mT, value, scale=scale)


def _get_padding(pads: list[int] | None, auto_pad: bytes) -> list[int]:
    pads = pads or [0] * 4
    _require(auto_pad == b"NOTSET" and pads[:2] == pads[2:], "Asymmetric padding")
    return pads[:2]


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: list[int],
    dilations: list[int],
    group: int = 1,
    pads: list[int] | None = None,
    auto_pad: bytes = b"NOTSET",
    kernel_shape: object = None,
) -> Tensor:
    padding = _get_padding(pads, auto_pad)
    return functional.conv2d(x, weight, bias, strides, padding, dilations, group)


def _pool_maxima(
    x: Tensor,
    *,
    kernel_shape: list[int],
    strides: list[int],
    dilations: list[int],
    ceil_mode: int = 0,
    pads: list[int] | None = None,
    auto_pad: bytes = b"NOTSET",
    storage_order: int = 0,
) -> Tensor:
    padding = _get_padding(pads, auto_pad)
    return functional.max_pool2d(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))


def _normalize_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return functional.layer_norm(x.float(), x.shape[axis:], weight, bias, epsilon)


def _resize(
    x: Tensor,
    roi: None,
    scales: Tensor | None,
    sizes: Tensor | None = None,
    *,
    mode: bytes,
    coordinate_transformation_mode: bytes,
    antialias: int = 0,
    **kernel_options: object,  # The exporter sets these to what `interpolate` does.
) -> Tensor:
    _require(sizes is not None and mode in RESIZE_MODES, "This kind of Resize")
    assert sizes is not None
    return functional.interpolate(
        x,
        sizes.tolist()[2:],
        mode=RESIZE_MODES[mode],
        align_corners=coordinate_transformation_mode == b"align_corners",
        antialias=bool(antialias),
    )


def _reshape(
    x: Tensor, shape: Tensor, *, allowzero: int = 0, leading_shape: Sequence[int] = ()
) -> Tensor:
    sizes = enumerate([*leading_shape, *shape.tolist()])
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _split(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 1
) -> tuple[Tensor, ...]:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes.tolist()):
        x = x.unsqueeze(axis)
    return x


def _pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, *, mode: bytes = b"constant"
) -> Tensor:
    _require(mode == b"constant", "This kind of Pad")
    widths = pads.view(2, -1).T.flip(0).flatten().tolist()
    return functional.pad(x, widths, value=0 if value is None else value.item())


def _reduce_mean(
    x: Tensor, axes: Tensor, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    return x.mean(axes.tolist(), bool(keepdims))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


OPERATORS: dict[str, Callable[..., Any]] = {
    ATTENTION: _apply_attention,
    LINEAR: lambda x, weight, bias=None: functional.linear(x, weight.T, bias),
    "Add": torch.add,
    "Cast": lambda x, *, to: x.to(DTYPES[to]),
    "Clip": torch.clamp,
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Conv": _convolve,
    "Cos": torch.cos,
    "Div": _divide,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Gather": lambda x, indices, *, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "Gelu": lambda x, *, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Identity": torch.clone,
    "LayerNormalization": _normalize_layer,
    "MatMul": torch.matmul,
    "MaxPool": _pool_maxima,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Pad": _pad,
    "Pow": torch.pow,
    "Range": lambda start, *others: torch.arange(
        start.item(), *(other.item() for other in others), dtype=start.dtype
    ),
    "Reciprocal": torch.reciprocal,
    "ReduceMean": _reduce_mean,
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis, torch.float32),
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}


def get_operator(
    name: str, attributes: dict[str, Any], is_batched: Sequence[bool]
) -> Callable[..., Any]:
    """Return the function of a node's inputs, or raise `NotImplementedError`.

    ``is_batched`` says which inputs have a leading batch axis that the program lacks. If any has,
    so have the outputs, except that of Shape. Frequent operators avoid `torch.vmap`, which is slow
    to call, and splits linear layers and layer norms into several passes over the activations.
    """
    _require(name in OPERATORS, f"The ONNX operator {name}")
    function = partial(OPERATORS[name], **attributes)
    if not any(is_batched):
        return function
    if name == "Shape":
        return lambda x: function(x[0])
    if name == "Transpose":
        return partial(function, perm=[0, *(axis + 1 for axis in attributes["perm"])])
    if name == "Reshape":
        return lambda x, shape: function(x, shape, leading_shape=x.shape[:1])
    if name == ATTENTION and all(is_batched):  # The fused kernels take four axes.
        return lambda *inputs: function(*(x.flatten(0, 1) for x in inputs)).unflatten(
            0, inputs[0].shape[:2]
        )
    is_row_wise = name in (LINEAR, "LayerNormalization") and attributes.get("axis", -1) < 0
    if is_row_wise and not any(is_batched[1:]):
        return function
    mapped = torch.vmap(function, tuple(0 if flag else None for flag in is_batched))

    def broadcast_inputs(*inputs: Tensor) -> Tensor:
        ranks = [x.ndim - flag for x, flag in zip(inputs, is_batched, strict=True)]
        are_aligned = min(compress(ranks, is_batched)) == max(ranks)
        return (function if are_aligned else mapped)(*inputs)

    return broadcast_inputs if name in BROADCASTING_OPERATORS else mapped
