"""Fold, unfold and inspect an `onnx.ModelProto`, in time linear in its nodes."""

from collections import Counter
from functools import partial

from onnx import ModelProto, NodeProto

from gridsight.padding.convert.legality import ONNX, Kept, Pad, fold_pad, spatial_amounts, unfold_layer
from gridsight.padding.convert.onnx_models import nodes
from gridsight.padding.convert.onnx_models.scopes import Scope, Use, damaged, label, operator, scopes_of
from gridsight.padding.convert.onnx_models.shapes import Shapes
from gridsight.padding.convert.report import Line, Report, Row, Survey, describe, fold_line, survey_row


def fold(model: ModelProto) -> tuple[ModelProto, Report]:
    copy, scopes, shapes = _working_copy(model)
    # Backwards, so that of two pads in a row the first meets the layer once the second is gone.
    lines = [
        _fold(scope, node, shapes)
        for scope in scopes[::-1]
        for node in scope.nodes[::-1]
        if operator(node) == "Pad"
    ]
    for scope in scopes[::-1]:
        scope.commit()
    return copy, Report(lines[::-1])


def unfold(model: ModelProto) -> tuple[ModelProto, Report]:
    copy, scopes, shapes = _working_copy(model)
    names = _Names(scopes)
    lines = [_unfold(scope, node, shapes, names) for scope, node in _layers(scopes)]
    for scope in scopes[::-1]:
        scope.commit()
    return copy, Report(line for line in lines if line)


def inspect(model: ModelProto) -> Survey:
    scopes = scopes_of(model)
    shapes = Shapes(model, scopes)
    return Survey(_row(scope, node, shapes) for scope, node in _layers(scopes))


def _working_copy(model: ModelProto) -> tuple[ModelProto, list[Scope], Shapes]:
    copy = ModelProto()
    copy.CopyFrom(model)
    scopes = scopes_of(copy)
    return copy, scopes, Shapes(model, scopes)


def _layers(scopes: list[Scope]) -> list[tuple[Scope, NodeProto]]:
    known = nodes.KINDS | nodes.OTHER_KINDS
    return [(scope, node) for scope in scopes for node in scope.nodes if operator(node) in known]


def _fold(scope: Scope, node: NodeProto, shapes: Shapes) -> Line:
    try:
        pad = nodes.read_pad(scope, node, shapes)
    except Kept as reason:
        return fold_line(label(node), None, [], [str(reason)])
    taken, refusals = [], []
    for use in list(scope.uses[node.output[0]].values()):
        try:
            taken.append(_fold_into(use, scope, node, pad, shapes))
        except Kept as reason:
            refusals.append(str(reason))
    if taken and not refusals:
        scope.drop(node)
    return fold_line(label(node), pad, taken, refusals)


def _fold_into(use: Use, scope: Scope, node: NodeProto, pad: Pad, shapes: Shapes) -> str:
    reader, source = use.node, node.input[0]
    covers_every_axis = not any(node.input[3:])
    if reader is None:
        raise Kept("it is an output of its graph")
    if operator(reader) not in nodes.KINDS or use.slot != 0:
        if covers_every_axis:  # then a channel pad can be called that
            spatial_amounts(pad, max(len(pad.amounts.pads) - 2, 1))
        raise Kept(f"{operator(reader)} node {label(reader)} reads it, and cannot take it in")
    if use.scope.owner(source) is not scope.owner(source):
        raise Kept(f"the subgraph of {label(reader)} hides the name {source!r}")
    layer = nodes.read_layer(use.scope, reader, shapes)
    if covers_every_axis and len(pad.amounts.pads) != len(layer.windows) + 2:
        raise damaged(node, f"its amounts do not match the axes of {label(reader)}")
    nodes.require_one_meaning(use.scope, reader, layer, shapes)
    if layer.kind == "average" and scope.opset < 7:
        raise Kept("before opset 7 an average pool cannot count its padding")
    sizes = partial(shapes.sizes, scope, node.output[0], len(layer.windows))
    rewrite = fold_pad(pad, layer, ONNX, sizes, partial(nodes.never_negative, scope, source, shapes))
    if rewrite.layer != layer:
        nodes.write_layer(reader, layer, rewrite.layer)
    use.scope.redirect(reader, source)
    return label(reader)


class _Names:
    """Hands out names that no value or node has."""

    def __init__(self, scopes: list[Scope]) -> None:
        self._taken = {name for scope in scopes for name in (*scope.names, *(n.name for n in scope.nodes))}
        self._tries: Counter[str] = Counter()

    def fresh(self, owner: str, suffix: str) -> str:
        name = stem = f"{owner}_{suffix}"
        while name in self._taken:
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem]}"
        self._taken.add(name)
        return name


def _unfold(scope: Scope, node: NodeProto, shapes: Shapes, names: _Names) -> Line | None:
    layer = None
    try:
        layer = nodes.read_layer(scope, node, shapes)
        rewrite = unfold_layer(layer, ONNX, partial(shapes.sizes, scope, node.input[0], len(layer.windows)))
        if rewrite is None:
            return None
        if node.op_type not in nodes.KINDS:
            raise Kept(f"the padding of {node.op_type} is not converted")
        nodes.require_one_meaning(scope, node, layer, shapes)
        _, producer = scope.producer(node.input[0])
        if producer and producer.op_type == "DequantizeLinear":
            raise Kept("a pad after DequantizeLinear would stop runtimes from running the layer quantised")
        detail = "at this size it is empty"
        if rewrite.pad:
            fresh_name = partial(names.fresh, node.name or node.output[0])
            new = nodes.pad_nodes(scope, node.input[0], rewrite.pad, shapes, fresh_name)
            scope.insert_before(node, new)
            node.input[0] = new[-1].output[0]
            detail = f"as {new[-1].name} [{rewrite.pad}]"
    except Kept as reason:
        return Line(label(node), describe(layer), "kept", str(reason))
    nodes.write_layer(node, layer, rewrite.layer)
    return Line(label(node), describe(layer), "unfolded", detail)


def _row(scope: Scope, node: NodeProto, shapes: Shapes) -> Row:
    try:
        layer = nodes.read_layer(scope, node, shapes)
    except Kept as reason:
        return Row(label(node), node.op_type, note=f"unknown: {reason}")
    owner, producer = scope.producer(node.input[0])
    pad: Pad | Kept | None = None
    if producer and operator(producer) == "Pad":
        try:
            pad = nodes.read_pad(owner, producer, shapes)
        except Kept as reason:
            pad = reason
    return survey_row(
        label(node), node.op_type, layer, pad, shapes.sizes(scope, node.input[0], len(layer.windows))
    )
