"""Shapes and types of a model's values, inferred from its inputs alone, and only when someone asks."""

from contextlib import suppress
from functools import cached_property
from math import prod

from onnx import GraphProto, ModelProto, TensorProto, TypeProto, helper, numpy_helper, shape_inference

from gridsight.padding.convert.legality import Kept, Sizes
from gridsight.padding.convert.onnx_models.scopes import SMALL, Scope, operator, scopes_of


class Shapes:
    """`scopes` index `model` or a copy of it. `model` itself must stay as it is."""

    def __init__(self, model: ModelProto, scopes: list[Scope]) -> None:
        self._model = model
        self._numbers = {id(scope): number for number, scope in enumerate(scopes)}

    def shape(self, scope: Scope, name: str) -> Sizes | None:
        owner = scope.owner(name)
        if name in owner.initializers and name not in owner.inputs:
            return tuple(owner.initializers[name].dims)
        return _shape(self._type(owner, name))

    def sizes(self, scope: Scope, name: str, axes: int) -> Sizes:
        shape = self.shape(scope, name)
        return shape[2:] if shape and len(shape) == axes + 2 else (None,) * axes

    def element_type(self, scope: Scope, name: str) -> int:
        """0 if unknown."""
        return self._type(scope.owner(name), name).elem_type

    def _type(self, owner: Scope, name: str) -> TypeProto.Tensor:
        return self._types[self._numbers[id(owner)]].get(name, TypeProto.Tensor())

    @cached_property
    def _types(self) -> list[dict[str, TypeProto.Tensor]]:
        skeleton = _skeleton(self._model)
        with suppress(shape_inference.InferenceError):
            skeleton = shape_inference.infer_shapes(skeleton, data_prop=True)
        scopes = scopes_of(skeleton)
        types = [_listed_types(scope) for scope in scopes]
        if any(_overcounts(scope, listed) for scope, listed in zip(scopes, types, strict=True)):
            for listed in types:
                for each in listed.values():
                    each.ClearField("shape")
        return types


def _shape(tensor: TypeProto.Tensor) -> Sizes | None:
    if not tensor.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)


def _listed_types(scope: Scope) -> dict[str, TypeProto.Tensor]:
    body = scope.body
    if not isinstance(body, GraphProto):
        return {}
    types = {t.name: helper.make_tensor_type_proto(t.data_type, t.dims).tensor_type for t in body.initializer}
    return types | {
        each.name: each.type.tensor_type for each in (*body.value_info, *body.output, *body.input)
    }


def _skeleton(model: ModelProto) -> ModelProto:
    """`model` without its weights, and without the shapes that it claims.

    Claims go stale when someone makes an input dynamic by hand, and a stale size would freeze `same`.
    """
    source = model.graph
    graph = GraphProto(name="skeleton", node=source.node, input=source.input, output=source.output)
    inputs = {each.name for each in source.input}
    for tensor in source.initializer:
        overridable = tensor.name in inputs and model.ir_version >= 4
        if prod(tensor.dims) <= SMALL and tensor.data_location != TensorProto.EXTERNAL and not overridable:
            graph.initializer.append(tensor)
        elif tensor.name not in inputs:
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    skeleton = ModelProto(
        graph=graph,
        ir_version=max(model.ir_version, 4),
        opset_import=model.opset_import,
        functions=model.functions,
    )
    scopes = scopes_of(skeleton)
    for scope in scopes:
        del scope.body.value_info[:]
        if isinstance(scope.body, GraphProto):
            for each in (*scope.body.output, *(scope.body.input if scope.parent else ())):
                if each.type.HasField("tensor_type"):
                    each.type.tensor_type.ClearField("shape")
    for each in skeleton.graph.input:
        for dim in each.type.tensor_type.shape.dim:
            if dim.dim_value < 0:  # some converters' way to say dynamic
                dim.ClearField("dim_value")
    _settle_amounts(scopes[0])
    return skeleton


def _settle_amounts(scope: Scope) -> None:
    """Inference stops at a Pad whose amounts come from arithmetic on constants, so do that arithmetic."""
    for number, node in enumerate(scope.nodes):
        if operator(node) == "Pad" and len(node.input) > 1:
            with suppress(Kept):
                amounts = numpy_helper.from_array(
                    scope.constant(node.input[1]), f"gridsight amounts {number}"
                )
                scope.body.initializer.append(amounts)
                node.input[1] = amounts.name


def _overcounts(scope: Scope, types: dict[str, TypeProto.Tensor]) -> bool:
    """Before opset 22, inference counts a `ceil_mode` window that starts in the padding. Runtimes drop it."""
    for node in scope.nodes:
        if operator(node) in ("MaxPool", "AveragePool", "LpPool") and node.input and node.output:
            with suppress(Kept):
                settings = scope.attributes(node)
                read, made = (
                    _shape(types.get(name, TypeProto.Tensor())) for name in (node.input[0], node.output[0])
                )
                if settings.get("ceil_mode") and made:
                    strides, pads = (
                        settings.get("strides", [1] * len(made)),
                        settings.get("pads", [0] * len(made)),
                    )
                    sizes = read[2:] if read else [1] * len(made)
                    for size, count, stride, before in zip(sizes, made[2:], strides, pads, strict=False):
                        if size and count and (count - 1) * stride >= size + before:
                            return True
    return False
