"""A builder for the nodes and initializers of an ONNX graph."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class GraphBuilder:
    """Collects nodes and constants, and gives each tensor a unique name.

    An input of a node is the name of a tensor, or a constant. Python ints, lists and tuples become int64 constants.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._producers: dict[str, tuple[str, tuple[Any, ...]]] = {}

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node with one output, and returns the name of that output."""
        return self.add_multi_output(operator, 1, *inputs, **attributes)[0]

    def add_multi_output(self, operator: str, output_count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """Adds a node with `output_count` outputs, and returns their names."""
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output_names = [f"{operator}_{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
        self._producers[output_names[0]] = operator, inputs
        return output_names

    def get_operands(self, tensor: Any, operator: str) -> tuple[Any, ...]:
        """Returns the inputs of the node that produces `tensor` if it is an `operator` node, and otherwise none."""
        producer, operands = self._producers.get(tensor, ("", ())) if isinstance(tensor, str) else ("", ())
        return operands if producer == operator else ()

    def remove_unused(self, output_names: Iterable[str]) -> None:
        """Removes the nodes and constants that none of the outputs depends on. Call it last."""
        used_names = set(output_names)
        for node in reversed(self.nodes):
            if not used_names.isdisjoint(node.output):
                used_names.update(node.input)
        self.nodes = [node for node in self.nodes if not used_names.isdisjoint(node.output)]
        self.constants = [constant for constant in self.constants if constant.name in used_names]

    def add_constant(self, value: Any) -> str:
        """Adds an initializer, and returns its name."""
        array = np.asarray(value, np.int64) if isinstance(value, int | list | tuple) else np.asarray(value)
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name
