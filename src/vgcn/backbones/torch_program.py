"""A backbone's ONNX program, run by PyTorch: in batches, on any device, and with gradients."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vgcn.backbones.onnx_graph import Node, OnnxGraph
from vgcn.backbones.runtime import INPUT_NAME, Backbone
from vgcn.backbones.torch_operators import PRODUCT_OPERATORS, get_operator

MAX_INPUT_SHAPES = 16  # Whose folded constants, such as position embeddings, are kept.


class _Step(NamedTuple):
    node: Node
    function: Callable[..., Any]
    expired_names: list[str]  # The values that no later step reads.
    feeds_products: bool = False  # Whether only products read its outputs, in their dtype.


class TorchProgram:
    """An interpreter of the program for one image, whose activations get a leading batch axis.

    Whatever does not depend on the pixels is computed on the CPU, once for each input shape.

    Args:
        dtype: The dtype of matrix products. Normalisation and residual sums stay in float32.

    Raises:
        NotImplementedError: The program has an operator that `OPERATORS` lacks.
    """

    def __init__(self, backbone: Backbone, device: torch.device, dtype: torch.dtype) -> None:
        self.backbone, self.device, self.dtype = backbone, device, dtype
        self.graph = graph = OnnxGraph.from_program(backbone.program)
        self._static_steps = [
            _Step(node, get_operator(node.operator, node.attributes, ()), [])
            for node in graph.list_static_nodes()
        ]
        self._static_names = {name for step in self._static_steps for name in step.node.outputs}
        self._list_steps = cache(self._list_steps_uncached)
        self._fold_constants = lru_cache(MAX_INPUT_SHAPES)(self._fold_constants_uncached)
        nodes = [step.node for step in self._list_steps(frozenset([INPUT_NAME]))]
        self._read_names = {name for node in nodes for name in node.inputs}
        other_names = _list_other_inputs(nodes)
        self._constants = {}
        for name in self._read_names & graph.constants.keys():
            tensor = self._copy_to_device(torch.tensor(graph.constants[name]))
            self._constants[name] = tensor if name in other_names else tensor.to(dtype)

    def compute_rows(
        self,
        pixels: Tensor,
        activations: Mapping[str, Tensor] | None = None,
        weights: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Return what `Backbone.run` does for each image of NxHxWx3 ``pixels``, in float32.

        Args:
            activations: Values of the program, stacked for the N images. The nodes that lead only
                to these are skipped.
            weights: Replacements for constants of the program.
        """
        inputs = {INPUT_NAME: pixels[:, None], **(activations or {})}
        constants = self._constants | self._fold_constants(pixels.shape[1:]) | dict(weights or {})
        values = _run_steps(self._list_steps(frozenset(inputs)), constants | inputs, self.dtype)
        rows = values[self.graph.output_name][:, 0].float()
        token_count = self.backbone.prefix_token_count
        if token_count == 1:
            return rows
        token = rows[:, :1] if token_count else rows.mean(1, keepdim=True)
        return torch.cat([token, rows[:, token_count:]], 1)

    def _list_steps_uncached(self, known_names: frozenset[str]) -> list[_Step]:
        nodes = self.graph.select_nodes([self.graph.output_name], known_names | self._static_names)
        last_reads = {name: node for node in nodes for name in node.inputs if name}
        other_names = {self.graph.output_name, *_list_other_inputs(nodes)}
        steps, batched_names = [], set(known_names)
        for node in nodes:
            is_batched = [name in batched_names for name in node.inputs]
            if any(is_batched) and node.operator != "Shape":
                batched_names.update(node.outputs)
            function = get_operator(node.operator, node.attributes, is_batched)
            expired_names = [name for name in set(node.inputs) if last_reads.get(name) is node]
            steps.append(_Step(node, function, expired_names, other_names.isdisjoint(node.outputs)))
        return steps

    def _fold_constants_uncached(self, image_shape: torch.Size) -> dict[str, Tensor]:
        names = {name for step in self._static_steps for name in step.node.inputs}
        constants = self.graph.constants
        values = {name: torch.tensor(constants[name]) for name in names & constants.keys()}
        values[INPUT_NAME] = torch.empty(1, *image_shape, device="meta")
        _run_steps(self._static_steps, values, torch.float32)
        names = self._static_names & self._read_names
        return {name: self._copy_to_device(values[name]) for name in names}

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        """Keep shapes, indices and scalars on the CPU, where reading them does not synchronise."""
        return tensor if tensor.dtype is torch.int64 or not tensor.ndim else tensor.to(self.device)


def _list_other_inputs(nodes: list[Node]) -> set[str]:
    """Return the values that a node other than a product reads."""
    return {
        name for node in nodes if node.operator not in PRODUCT_OPERATORS for name in node.inputs
    }


def _run_steps(
    steps: list[_Step], values: dict[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Add the outputs of ``steps`` to ``values``, and return it."""
    for node, function, expired_names, feeds_products in steps:
        inputs = [values[name] if name else None for name in node.inputs]
        if node.operator in PRODUCT_OPERATORS:
            inputs = [x if x is None or x.dtype is dtype else x.to(dtype) for x in inputs]
        result = function(*inputs)
        outputs = [result] if isinstance(result, Tensor) else result
        for name, x in zip(node.outputs, outputs, strict=True):
            values[name] = x.to(dtype) if feeds_products and x.dtype is not dtype else x
        for name in expired_names:
            del values[name]
    return values
