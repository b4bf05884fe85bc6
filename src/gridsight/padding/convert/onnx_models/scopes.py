"""An index of a model's graphs: who makes each value, who reads it, and which values are constant."""

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx import (
    IR_VERSION,
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    checker,
    helper,
    numpy_helper,
)

from gridsight.errors import InputError
from gridsight.padding.convert.legality import Kept

SMALL = 64  # cells; amounts, axes and fill values are never larger
DEEPEST = 64  # operators between a constant and its reader

# What exporters use to arrange constant amounts.
_ARITHMETIC = frozenset({
    "Add", "Cast", "Concat", "ConstantOfShape", "Div", "Gather", "Identity", "Mul", "Neg", "Reshape",
    "Shape", "Size", "Slice", "Squeeze", "Sub", "Transpose", "Unsqueeze",
})  # fmt: skip


def operator(node: NodeProto) -> str:
    """The node's type. Another domain's `Conv` is not ONNX's, so it carries that domain."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def label(node: NodeProto) -> str:
    return f"{node.name}" or f"{node.op_type}:{next(iter(node.output), '')}"


def damaged(node: NodeProto, fault: str) -> InputError:
    return InputError(f"The ONNX model is damaged: node {label(node)!r}: {fault}")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH and not attribute.ref_attr_name:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


class Use(NamedTuple):
    scope: "Scope"
    node: NodeProto | None  # None: an output of the scope
    slot: int


class Scope:
    """One graph, subgraph or function body. Edits to its node list wait until `commit`."""

    def __init__(self, body: Any, parent: "Scope | None", opset: int, ir_version: int) -> None:
        self.body, self.parent, self.opset, self.ir_version = body, parent, opset, ir_version
        is_graph = isinstance(body, GraphProto)
        self.nodes: list[NodeProto] = list(body.node)
        self.inputs = {each.name for each in body.input} if is_graph else set(body.input)
        self.initializers = {each.name: each for each in body.initializer} if is_graph else {}
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.names = self.inputs | self.initializers.keys() | self.producers.keys()
        if any(isinstance(name, bytes) for name in self.names.union(*(node.input for node in self.nodes))):
            raise InputError("The ONNX model is damaged: a value's name is not text")
        # Keyed by reader, so that taking one away costs the same however many there are.
        self.uses: dict[str, dict[tuple[int, int], Use]] = defaultdict(dict)
        self._constants: dict[str, np.ndarray | Kept] = {}
        self._inserted: dict[int, list[NodeProto]] = {}
        self._dropped: set[str] = set()
        for node in self.nodes:
            for slot, name in enumerate(node.input):
                if name:
                    self.owner(name).uses[name][id(node), slot] = Use(self, node, slot)
        for slot, output in enumerate(body.output):
            name = output.name if is_graph else output
            self.owner(name).uses[name][id(self), slot] = Use(self, None, slot)

    def owner(self, name: str) -> "Scope":
        """The scope that defines `name`, as seen from this one."""
        return self if name in self.names or self.parent is None else self.parent.owner(name)

    def producer(self, name: str) -> tuple["Scope", NodeProto | None]:
        owner = self.owner(name)
        return owner, owner.producers.get(name)

    def attributes(self, node: NodeProto) -> dict[str, Any]:
        """The attributes of one of ONNX's own operators, which is first checked against its schema."""
        if any(attribute.ref_attr_name for attribute in node.attribute):
            raise Kept(f"the attributes of {label(node)} are set by whoever calls its function")
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = min(max(self.ir_version, 3), IR_VERSION), {"": self.opset}
        standard = node
        if node.domain:
            standard = copy(node)
            standard.ClearField("domain")
        try:
            checker.check_node(standard, context)
        except (checker.ValidationError, UnicodeDecodeError) as error:
            raise damaged(node, str(error).splitlines()[0]) from None
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}

    def constant(self, name: str, depth: int = 0) -> np.ndarray:
        """The value of a small constant. Raises `Kept` with the rest of a sentence about the value."""
        owner = self.owner(name)
        if name not in owner._constants:
            try:
                owner._constants[name] = owner._evaluate(name, depth)
            except Kept as reason:
                owner._constants[name] = reason
        found = owner._constants[name]
        if isinstance(found, Kept):
            raise Kept(str(found))
        return found

    def _evaluate(self, name: str, depth: int) -> np.ndarray:
        if name in self.initializers:
            # Before IR version 4, every initializer had to be listed as an input.
            if name in self.inputs and self.ir_version >= 4:
                raise Kept("an input that callers can override")
            return _small_array(self.initializers[name])
        node = self.producers.get(name)
        if node is not None and operator(node) == "Constant" and len(node.attribute) == 1:
            # Before the check, which would look for an external tensor's file.
            if node.attribute[0].type == AttributeProto.TENSOR and not node.attribute[0].ref_attr_name:
                return _small_array(node.attribute[0].t)
            ((kind, value),) = self.attributes(node).items()
            if kind.startswith(("value_int", "value_float")):
                return np.array(value, np.int64 if "int" in kind else np.float32)
        if node is None or operator(node) not in _ARITHMETIC or depth > DEEPEST:
            raise Kept("computed at run time")
        feeds = {each: self.constant(each, depth + 1) for each in node.input if each}
        if node.op_type == "ConstantOfShape" and any(
            prod(shape.flatten().tolist()) > SMALL for shape in feeds.values()
        ):
            raise Kept("computed at run time")
        from onnx.reference import ReferenceEvaluator

        try:
            value = np.asarray(ReferenceEvaluator(node, opsets={"": self.opset}).run(None, feeds)[0])  # type: ignore[index]
        except Exception as error:
            raise Kept(f"a constant that cannot be evaluated at {label(node)}") from error
        if value.size > SMALL:
            raise Kept("computed at run time")
        return value

    def insert_before(self, node: NodeProto, new: list[NodeProto]) -> None:
        self._inserted[id(node)] = new

    def redirect(self, node: NodeProto, name: str) -> None:
        """Make `node`, of this scope, read `name` as its first input."""
        self.owner(node.input[0]).uses[node.input[0]].pop((id(node), 0))
        self.owner(name).uses[name][id(node), 0] = Use(self, node, 0)
        node.input[0] = name

    def drop(self, node: NodeProto) -> None:
        """Remove `node`, which nothing reads, and the constants that only it needed."""
        self._dropped.add(node.output[0])
        for slot, name in enumerate(node.input):
            owner, producer = self.producer(name)
            owner.uses[name].pop((id(node), slot), None)
            if not owner.uses[name] and isinstance(owner._constants.get(name), np.ndarray):
                if producer is None:
                    owner._dropped.add(name)
                else:
                    owner.drop(producer)

    def commit(self) -> None:
        """Write the edits into the graph. This copies its nodes, so subgraphs have to commit first."""
        if not (self._dropped or self._inserted):
            return
        nodes: list[NodeProto] = []
        for node in self.nodes:
            nodes += self._inserted.get(id(node), ())
            if next(iter(node.output), None) not in self._dropped:
                nodes.append(node)
        del self.body.node[:]
        self.body.node.extend(nodes)
        listings = (
            ("initializer", "input", "value_info") if isinstance(self.body, GraphProto) else ("value_info",)
        )
        for listing in (getattr(self.body, name) for name in listings):
            # In place and from the end: rebuilding the list would copy every weight.
            for index in [i for i, each in enumerate(listing) if each.name in self._dropped][::-1]:
                del listing[index]


def scopes_of(model: ModelProto) -> list[Scope]:
    """Every scope of `model`, each before those inside it."""
    if not model.HasField("graph"):
        raise InputError("The ONNX model has no graph")
    scopes = []
    for body, imports in ((model.graph, model.opset_import), *((f, f.opset_import) for f in model.functions)):
        opset = next((each.version for each in imports if each.domain in ("", "ai.onnx")), 0)
        if not 0 <= opset < 2**31:
            raise InputError(f"The ONNX model is damaged: there is no opset {opset}")
        scopes.append(Scope(body, None, opset, model.ir_version))
    for scope in scopes:
        for node in scope.nodes:
            scopes += (Scope(graph, scope, scope.opset, model.ir_version) for graph in subgraphs(node))
    return scopes


def _small_array(tensor: TensorProto) -> np.ndarray:
    if prod(tensor.dims) > SMALL:
        raise Kept("computed at run time")
    if tensor.data_location == TensorProto.EXTERNAL:
        raise Kept("in an external file that was not loaded")
    try:
        return numpy_helper.to_array(tensor)
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(f"The ONNX model is damaged: tensor {tensor.name!r}: {error}") from None
