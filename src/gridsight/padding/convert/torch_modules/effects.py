"""Which tensors of a traced graph may share memory, and when something may write to them.

A pad is a copy. Once it is folded the layer reads the original, and would see what is written there later.
"""

import operator
from collections import defaultdict
from typing import Any

from torch import fx, nn

from gridsight.padding.convert.torch_modules.modules import home_of, why_sealed
from gridsight.padding.convert.torch_modules.runtime import require, update

# Operations whose result never shares memory with an input, unless they run in place. Any other is taken to.
_NEW_MEMORY = frozenset({
    "abs", "add", "batch_norm", "cat", "clamp", "clone", "constant_pad_nd", "div", "elu", "exp", "gelu",
    "group_norm", "hardsigmoid", "hardswish", "hardtanh", "interpolate", "layer_norm", "leaky_relu",
    "linear", "lowest", "matmul", "mean", "mish", "mul", "neg", "pad", "relu", "relu6", "sigmoid", "silu",
    "softmax", "stack", "sub", "sum", "tanh", "truediv", "size", "dim", "numel", "__len__", "new_zeros",
    "new_ones", "zeros_like", "ones_like",
})  # fmt: skip
_NEW_MEMORY_FAMILIES = ("conv", "max_pool", "avg_pool", "adaptive_")
_NEW_MEMORY_MODULES = (
    "conv",
    "pooling",
    "padding",
    "batchnorm",
    "normalization",
    "activation",
    "upsampling",
    "layers",
)
_TRUSTED_LIBRARIES = ("torch", "torchvision", "_operator", "math", "builtins", "gridsight")


def name_of(node: fx.Node) -> str:
    """The name of the function or method that `node` calls."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


class Effects:
    def __init__(self, model: nn.Module, graph: fx.Graph) -> None:
        self._model = model
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._leaders: dict[fx.Node, fx.Node] = {}
        self._certain: set[fx.Node] = set()
        writes = []
        inputs = graph.find_nodes(op="placeholder")
        for node in graph.nodes:
            # A caller may pass the same tensor twice.
            written, shared = ([], inputs[:1]) if node.op == "placeholder" else self._effects(node)
            writes += [(tensor, self._places[node]) for tensor in written]
            for tensor in shared:
                self._leaders[self._leader(node)] = self._leader(tensor)
        self._writes: dict[fx.Node, list[int]] = defaultdict(list)
        for tensor, place in writes:
            self._writes[self._leader(tensor)].append(place)

    def written(self, tensor: fx.Node, after: fx.Node, before: fx.Node | None = None) -> bool:
        """Whether the memory of `tensor` may be written between two nodes, or from one to the end."""
        start, end = self._places[after], len(self._places) if before is None else self._places[before]
        return any(start < place < end for place in self._writes[self._leader(tensor)])

    def surely_written(self, tensor: fx.Node) -> bool:
        return tensor in self._certain

    def _leader(self, node: fx.Node) -> fx.Node:
        while (leader := self._leaders.get(node, node)) is not node:
            self._leaders[node] = self._leaders.get(leader, leader)
            node = leader
        return node

    def _effects(self, node: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
        """The tensors that `node` may write to, and those that its result may share memory with."""
        inputs, name = node.all_input_nodes, name_of(node)
        if node.op in ("get_attr", "output") or node.target is require:
            return [], []
        if node.op == "call_module":
            module = self._model.get_submodule(name)
            if why_sealed(module) not in (None, "is quantised"):
                return inputs, inputs
            in_place = getattr(module, "inplace", False)
            home = home_of(module).rpartition(".")[2]
            new_memory = home in _NEW_MEMORY_MODULES or isinstance(module, nn.Linear)
        else:
            library = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
            if library not in _TRUSTED_LIBRARIES:
                return inputs, inputs
            stem = name.partition(".")[0]  # an operator of torch.ops may carry its overload's name
            in_place = (
                node.target in (update, operator.setitem, operator.iadd, operator.isub, operator.imul)
                or stem == "__setitem__"
                or (stem.endswith("_") and not stem.endswith("__") and library != "_operator")
                or node.kwargs.get("inplace")
            )
            new_memory = stem in _NEW_MEMORY or stem.startswith(_NEW_MEMORY_FAMILIES)
            new_memory |= node.target is getattr and node.args[1] in ("shape", "ndim", "dtype", "device")
        if in_place or node.kwargs.get("out") is not None:
            first: Any = node.args[1] if node.target is update else (node.args or inputs)[0]
            written: list[fx.Node] = []
            fx.map_arg(first if in_place else node.kwargs["out"], written.append)
            self._certain.update(written)
            return written, written
        return [], [] if new_memory else inputs
