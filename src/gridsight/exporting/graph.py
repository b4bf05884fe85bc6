"""An ONNX graph under construction."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper

END = 2**31 - 1  # of a slice


class Graph:
    """Nodes have the names in YOLOv5's exports, such as `/model.24/m.0/Conv`: tools cut graphs by name."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.scope = ""
        self._uses: Counter[str] = Counter()

    def add(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node, and return its `Value`, or a list of several. Numbers and arrays become constants."""
        name = self._fresh_name(operator)
        results = [Value(self, f"{name}_output_{index}") for index in range(outputs)]
        names = [(each if isinstance(each, Value) else self.constant(each)).name for each in inputs]
        self.nodes.append(
            helper.make_node(operator, names, [each.name for each in results], name, **attributes)
        )
        return results[0] if outputs == 1 else results

    def constant(self, values: Any, name: str | None = None) -> "Value":
        """Python's floats become float32, and its integers int64. Arrays keep their type."""
        array = np.asarray(values)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, name or self._fresh_name("Constant")))
        return Value(self, self.constants[-1].name)

    def split(self, value: "Value", sizes: Sequence[int], axis: int) -> list["Value"]:
        if self.opset < 13:
            return self.add("Split", value, outputs=len(sizes), axis=axis, split=sizes)
        return self.add("Split", value, sizes, outputs=len(sizes), axis=axis)

    def rename_last(self, name: str) -> "Value":
        """Name the newest node's result."""
        self.nodes[-1].output[0] = name
        return Value(self, name)

    def _fresh_name(self, kind: str) -> str:
        name = f"{self.scope}/{kind}"
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name] - 1}"


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. It does all that the network's blocks ask of a tensor, so they run on it."""

    graph: Graph
    name: str

    ndim = 4
    shape = (None, 3, None, None)  # all that `Detector.features` checks of its input

    def __add__(self, other: Any) -> "Value":
        return self.graph.add("Add", self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.graph.add("Mul", self, other)

    def __getitem__(self, index: tuple[Any, slice, slice]) -> "Value":
        """`x[..., rows, columns]`, an axis at a time, which more runtimes take than both at once."""
        value = self
        for axis, cut in enumerate(index[1:], 2):
            value = self.graph.add("Slice", value, [cut.start], [END], [axis], [cut.step])
        return value

    def reshape(self, *shape: int) -> "Value":
        return self.graph.add("Reshape", self, shape)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any, keywords: Any = None) -> Any:
        if function is not torch.cat:
            return NotImplemented
        parts, axis = arguments
        return parts[0].graph.add("Concat", *parts, axis=axis)
