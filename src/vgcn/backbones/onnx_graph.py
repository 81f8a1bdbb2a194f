"""A backbone's ONNX program as plain nodes and arrays, with its 8-bit products in float32."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vgcn.backbones.runtime import INPUT_NAME

LINEAR = "Linear"  # inputs[0] @ inputs[1], plus the optional inputs[2].
ATTENTION = "Attention"  # softmax(scale * inputs[0] @ inputs[1]) @ inputs[2]
MAX_QUANTIZED_WEIGHT = 64  # The quantizer's symmetric 7-bit range.


class Node(NamedTuple):
    operator: str
    inputs: list[str]  # An omitted optional input is "".
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass
class OnnxGraph:
    """Nodes in topological order. Their values keep the names that they have in the program.

    Attributes:
        constants: The initializers, with 8-bit weights dequantized.
        scale_names: For each 8-bit weight, the initializer with the scale of each column.
    """

    program: np.ndarray
    nodes: list[Node]
    constants: dict[str, np.ndarray]
    scale_names: dict[str, str]
    output_name: str

    @classmethod
    def from_program(cls, program: np.ndarray) -> OnnxGraph:
        proto = onnx.load_model_from_string(program.tobytes()).graph
        nodes = [
            Node(
                node.op_type,
                list(node.input),
                list(node.output),
                {item.name: helper.get_attribute_value(item) for item in node.attribute},
            )
            for node in proto.node
        ]
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.initializer}
        graph = cls(program, nodes, constants, {}, proto.output[0].name)
        for fuse_node in (graph._fuse_linear, graph._fuse_bias, graph._fuse_attention):
            producers = defaultdict(lambda: Node("", [], [], {}), _map_producers(graph.nodes))
            graph.nodes = [fuse_node(node, producers) or node for node in graph.nodes]
        graph.nodes = graph.select_nodes([graph.output_name])
        return graph

    def select_nodes(self, outputs: Iterable[str], known: Collection[str] = ()) -> list[Node]:
        """Return the nodes that compute ``outputs`` from the input and the ``known`` values."""
        needed, selected = set(outputs), []
        for node in reversed(self.nodes):
            if any(name in needed and name not in known for name in node.outputs):
                selected.append(node)
                needed.update(node.inputs)
        return selected[::-1]

    def list_static_nodes(self) -> list[Node]:
        """Return the nodes that depend on the input's shape at most, and not on its pixels."""
        static_names, nodes = {"", *self.constants}, []
        for node in self.nodes:
            if (node.operator, node.inputs) == ("Shape", [INPUT_NAME]) or static_names.issuperset(
                node.inputs
            ):
                static_names.update(node.outputs)
                nodes.append(node)
        return nodes

    def split_layers(self, fraction: float) -> tuple[list[str], list[str]]:
        """Split off the last ``fraction`` of the linear and convolutional layers.

        Returns:
            The names of their weights, and those of the activations that the rest of the graph
            needs from the frozen layers before them.
        """
        static_names = _map_producers(self.list_static_nodes()).keys()
        nodes = [node for node in self.nodes if node.outputs[0] not in static_names]
        layers = [
            index
            for index, node in enumerate(nodes)
            if node.operator in (LINEAR, "Conv") and node.inputs[1] in self.constants
        ]
        if len(layers) < 2:
            raise ValueError(
                "The backbone has too few linear or convolutional layers to fine-tune."
            )
        first = max(len(layers) - max(int(fraction * len(layers)), 1), 1)

        def list_activations(cut: int) -> list[str]:
            needed = {name for node in nodes[cut:] for name in node.inputs}
            return [name for node in nodes[:cut] for name in node.outputs if name in needed]

        cuts = range(layers[first], layers[first - 1], -1)
        weight_names = dict.fromkeys(nodes[index].inputs[1] for index in layers[first:])
        return list(weight_names), min(map(list_activations, cuts), key=len)

    def export_prefix(self, output_names: list[str]) -> np.ndarray:
        """Return a program that ends at the values ``output_names``."""
        model = onnx.load_model_from_string(self.program.tobytes())
        nodes = model.graph.node
        last = max(i for i, node in enumerate(nodes) if set(node.output) & set(output_names))
        del nodes[last + 1 :], model.graph.output[:]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, output_names))
        return np.frombuffer(model.SerializeToString(), np.uint8)

    def export_with_weights(self, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the program with new float32 ``weights``, quantized where the old ones were."""
        model, rng = onnx.load_model_from_string(self.program.tobytes()), np.random.default_rng(0)
        arrays = dict(weights)
        for name in sorted(weights.keys() & self.scale_names):
            scale_name = self.scale_names[name]
            needed_scale = np.abs(weights[name]).max(axis=0) / MAX_QUANTIZED_WEIGHT
            arrays[scale_name] = scale = np.maximum(self.constants[scale_name], needed_scale)
            # Rounding to nearest would undo every update of less than half a quantization step.
            levels = np.floor(weights[name] / scale + rng.random(weights[name].shape))
            arrays[name] = levels.clip(-MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_WEIGHT).astype(np.int8)
        for tensor in model.graph.initializer:
            if tensor.name in arrays:
                tensor.CopyFrom(numpy_helper.from_array(arrays[tensor.name], tensor.name))
        return np.frombuffer(model.SerializeToString(), np.uint8)

    def _fuse_linear(self, node: Node, producers: Mapping[str, Node]) -> Node | None:
        """Match a product with constant weights, in float32 or as `quantize_dynamic` writes it."""
        if node.operator == "MatMul" and node.inputs[1] in self.constants:
            return (
                node._replace(operator=LINEAR) if self.constants[node.inputs[1]].ndim == 2 else None
            )
        if node.operator != "Mul" or (cast := producers[node.inputs[0]]).operator != "Cast":
            return None
        if (product := producers[cast.inputs[0]]).operator != "MatMulInteger":
            return None
        activations, weight_name, _, zero_point_name = product.inputs
        if weight_name not in self.scale_names:
            self.scale_names[weight_name] = scale_name = producers[node.inputs[1]].inputs[1]
            levels = (
                self.constants[weight_name].astype(np.float32) - self.constants[zero_point_name]
            )
            self.constants[weight_name] = levels * self.constants[scale_name]
        return Node(LINEAR, [producers[activations].inputs[0], weight_name], node.outputs, {})

    def _fuse_bias(self, node: Node, producers: Mapping[str, Node]) -> Node | None:
        if node.operator != "Add" or (linear := producers[node.inputs[0]]).operator != LINEAR:
            return None
        bias = self.constants.get(node.inputs[1])
        if bias is None or bias.shape != self.constants[linear.inputs[1]].shape[1:]:
            return None
        return Node(LINEAR, [*linear.inputs, node.inputs[1]], node.outputs, {})

    def _fuse_attention(self, node: Node, producers: Mapping[str, Node]) -> Node | None:
        if (
            node.operator != "MatMul"
            or (softmax := producers[node.inputs[0]]).operator != "Softmax"
        ):
            return None
        if (scaling := producers[softmax.inputs[0]]).operator != "Mul":
            return None
        product, scale = producers[scaling.inputs[0]], self.constants.get(scaling.inputs[1])
        is_last_axis = softmax.attributes.get("axis", -1) == -1
        if product.operator != "MatMul" or scale is None or scale.ndim or not is_last_axis:
            return None
        inputs = [*product.inputs, node.inputs[1]]
        return Node(ATTENTION, inputs, node.outputs, {"scale": float(scale)})


def _map_producers(nodes: list[Node]) -> dict[str, Node]:
    return {name: node for node in nodes for name in node.outputs}
