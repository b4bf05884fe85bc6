"""Fold, unfold and inspect a `torch.nn.Module`."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

from torch import fx, nn

from gridsight.padding.convert.legality import (
    PYTORCH,
    Kept,
    Layer,
    Pad,
    Rewrite,
    fold_pad,
    own_amounts,
    unfold_layer,
)
from gridsight.padding.convert.report import Line, Report, Row, Survey, describe, fold_line, survey_row
from gridsight.padding.convert.torch_modules import nodes
from gridsight.padding.convert.torch_modules.effects import Effects, name_of
from gridsight.padding.convert.torch_modules.modules import inside_leaves, private_copy, skeleton, with_state
from gridsight.padding.convert.torch_modules.runtime import ByMode, require
from gridsight.padding.convert.torch_modules.tracing import FIXED, Traces, trace
from gridsight.padding.fill import lowest

# A functional call has no `padding_mode`.
_FUNCTIONAL = replace(PYTORCH, name="a functional call or a shared module", fills=False)


def fold(model: nn.Module, example: Any = None) -> tuple[nn.Module, Report]:
    traces = trace(model, example)
    hidden = [
        fold_line(name, None, [], [reason])
        for name, m, reason in inside_leaves(model)
        if nodes.is_pad_module(m)
    ]
    return _convert(model, traces, _Editor.fold, hidden)


def unfold(model: nn.Module, example: Any = None) -> tuple[nn.Module, Report]:
    traces = trace(model, example)
    layers = [
        (name, nodes.module_layer(m), why) for name, m, why in inside_leaves(model) if nodes.module_kind(m)
    ]
    hidden = [Line(name, describe(layer), "kept", why) for name, layer, why in layers if _has_padding(layer)]
    return _convert(model, traces, _Editor.unfold, hidden)


def inspect(model: nn.Module, example: Any = None) -> Survey:
    traces = trace(model, example)
    graph = next(iter(traces.graphs.values()))
    rows = [_row(traces.model, node) for node in graph.nodes if nodes.kind_of(traces.model, node)]
    hidden = [
        Row(name, type(m).__name__, note=why) for name, m, why in inside_leaves(model) if nodes.module_kind(m)
    ]
    return Survey(rows + hidden)


def _has_padding(layer: Layer) -> bool:
    amounts = own_amounts(layer, ())
    return amounts is None or not amounts.empty


class _Editor:
    """Edits one graph. The layers' new settings wait in `layers`, since graphs may share a module."""

    def __init__(self, model: nn.Module, graph: fx.Graph) -> None:
        self.model, self.graph = model, graph
        self.layers: dict[fx.Node, Layer] = {}
        self.removed_modules: set[int] = set()
        self._effects = Effects(model, graph)
        self._calls = Counter(id(nodes.module_of(model, node)) for node in graph.nodes)

    def fold(self) -> list[Line]:
        # Backwards, so that of two pads in a row the first meets the layer once the second is gone.
        pads = [node for node in self.graph.nodes if nodes.is_pad(self.model, node)]
        return [self._fold(node) for node in pads[::-1]][::-1]

    def unfold(self) -> list[Line]:
        lines = [self._unfold(node) for node in list(self.graph.nodes) if nodes.kind_of(self.model, node)]
        return [line for line in lines if line]

    def _fold(self, node: fx.Node) -> Line:
        name = nodes.label(node)
        try:
            pad, relied = nodes.read_pad(self.model, node)
        except Kept as reason:
            return fold_line(name, None, [], [str(reason)])
        taken, refusals, readers = [], [], list(node.users)
        for reader in readers:
            try:
                rewrite, also_relied = self._plan(node, pad, reader)
                if rewrite.pad and len(readers) > 1:
                    raise Kept(f"{nodes.label(reader)} could take only a part of it, which would add a copy")
            except Kept as reason:
                refusals.append(str(reason))
                continue
            source = nodes.source_of(node)
            with self.graph.inserting_before(reader):
                held = self._hold(reader, rewrite, [*relied, *also_relied], source)
                if rewrite.pad:
                    source = nodes.pad_node(self.graph, source, rewrite.pad)
                    refusals.append(f"PyTorch pads both sides alike, so {rewrite.pad} stays")
            nodes.set_source(reader, source)
            taken.append(nodes.label(reader) + held)
        if taken and not node.users:
            self._erase(node)
        return fold_line(name, pad, taken, refusals)

    def _plan(self, node: fx.Node, pad: Pad, reader: fx.Node) -> tuple[Rewrite, list[fx.Node]]:
        source = nodes.source_of(node)
        if reader.op == "output":
            raise Kept("it is an output of the module")
        if not nodes.kind_of(self.model, reader) or not _reads_only_as_input(reader, node):
            raise Kept(f"{nodes.label(reader)} reads it, and cannot take it in")
        layer, relied = nodes.read_layer(self.model, reader)
        layer = self.layers.get(reader, layer)
        module = nodes.module_of(self.model, reader)
        framework = PYTORCH if module is not None and self._calls[id(module)] == 1 else _FUNCTIONAL
        sizes = partial(nodes.sizes_of, node, len(layer.windows))
        nonnegative = partial(nodes.never_negative, self.model, self._effects, source, node)
        rewrite = fold_pad(pad, layer, framework if layer.kind == "conv" else PYTORCH, sizes, nonnegative)
        # A write after the layer has run matters too: the backward pass needs what the layer read.
        if self._effects.written(source, after=node) or self._effects.written(node, after=node):
            raise Kept("its input or its output may later be changed in place")
        return rewrite, relied

    def _hold(self, reader: fx.Node, rewrite: Rewrite, relied: list[fx.Node], source: fx.Node) -> str:
        """Record the rewrite, and add checks of all that it assumes. Returns a remark for the report."""
        name = nodes.label(reader)
        if rewrite.layer != self.layers.get(reader, nodes.read_layer(self.model, reader)[0]):
            self.layers[reader] = rewrite.layer
        for node in dict.fromkeys(relied):
            self.graph.call_function(require, (node, _literal(node.meta[FIXED]), f"the padding of {name}"))
        if rewrite.sized:
            axes = len(rewrite.layer.windows)
            shape = self.graph.call_function(getattr, (source, "shape"))
            sizes = self.graph.call_function(getitem, (shape, slice(-axes, None)))
            self.graph.call_function(
                require, (sizes, nodes.sizes_of(source, axes), f"the input size of {name}")
            )
        return " (for the example's size)" if relied or rewrite.sized else ""

    def _erase(self, node: fx.Node) -> None:
        fills = [each for each in node.all_input_nodes if each.target is lowest]
        if (module := nodes.module_of(self.model, node)) is not None and not module.state_dict():
            self.removed_modules.add(id(module))
        for dead in (node, *fills):
            if not dead.users:
                self.graph.erase_node(dead)

    def _unfold(self, node: fx.Node) -> Line | None:
        layer, source = None, nodes.source_of(node)
        try:
            layer, relied = nodes.read_layer(self.model, node)
            rewrite = unfold_layer(layer, PYTORCH, partial(nodes.sizes_of, source, len(layer.windows)))
        except Kept as reason:
            if layer is None and (module := nodes.module_of(self.model, node)) is not None:
                layer = nodes.module_layer(module)
            kept = Line(nodes.label(node), describe(layer), "kept", str(reason))
            return kept if layer is None or _has_padding(layer) else None
        if rewrite is None:
            return None
        with self.graph.inserting_before(node):
            held = self._hold(node, rewrite, relied, source)
            if rewrite.pad:
                nodes.set_source(node, nodes.pad_node(self.graph, source, rewrite.pad))
        return Line(nodes.label(node), describe(layer), "unfolded", f"as [{rewrite.pad or 'no pad'}]{held}")


def _reads_only_as_input(reader: fx.Node, node: fx.Node) -> bool:
    read: list[fx.Node] = []
    fx.map_arg((reader.args, reader.kwargs), read.append)
    return nodes.source_of(reader) is node and read.count(node) == 1


def _literal(value: Any) -> Any:
    return tuple(value) if isinstance(value, tuple) else value  # a torch.Size does not print as Python


def _convert(
    original: nn.Module, traces: Traces, edit: Callable[[_Editor], list[Line]], hidden: list[Line]
) -> tuple[nn.Module, Report]:
    editors = [_Editor(traces.model, graph) for graph in traces.graphs.values()]
    lines = edit(editors[0])
    for editor, flags in list(zip(editors, traces.graphs, strict=True))[1:]:
        mode, known = "training" if all(flags) else "evaluation", set(lines)
        lines += [
            replace(line, name=f"{line.name} (in {mode} mode)") for line in edit(editor) if line not in known
        ]
    report = Report(lines + hidden)
    if not report.changed:
        return private_copy(original), report
    _write_layers(traces.model, editors)
    return _assemble(traces, {number for editor in editors for number in editor.removed_modules}), report


def _write_layers(model: nn.Module, editors: list[_Editor]) -> None:
    """Change a module where all its callers agree. Otherwise change the calls."""
    wishes: dict[int, set[Layer | None]] = defaultdict(set)
    for _, module, _ in inside_leaves(model):
        wishes[id(module)].add(None)
    for editor in editors:
        for node in editor.graph.nodes:
            wishes[id(nodes.module_of(model, node))].add(editor.layers.get(node))
    for editor in editors:
        for node, layer in editor.layers.items():
            module = nodes.module_of(model, node)
            if module is not None and wishes[id(module)] == {layer}:
                nodes.write_module(module, layer)
            else:
                nodes.write_call(model, node, layer)


def _assemble(traces: Traces, removed: set[int]) -> nn.Module:
    model = traces.model
    called = {id(nodes.module_of(model, node)) for graph in traces.graphs.values() for node in graph.nodes}
    state = skeleton(model, removed - called)
    programs = {}
    for flags, graph in traces.graphs.items():
        # Built empty: from a graph, GraphModule would keep only the state that this graph touches.
        programs[flags] = with_state(fx.GraphModule(nn.Module(), fx.Graph(), type(model).__name__), state)
        programs[flags].graph = graph
    return with_state(ByMode(traces.readers, programs), state) if traces.readers else programs[()]


def _row(model: nn.Module, node: fx.Node) -> Row:
    module, source = nodes.module_of(model, node), nodes.source_of(node)
    operator = name_of(node) if module is None else type(module).__name__
    try:
        layer = nodes.read_layer(model, node)[0] if module is None else nodes.module_layer(module)
    except Kept as reason:
        return Row(nodes.label(node), operator, note=f"unknown: {reason}")
    pad: Pad | Kept | None = None
    try:
        pad = nodes.read_pad(model, source)[0] if nodes.is_pad(model, source) else None
    except Kept as reason:
        pad = reason
    return survey_row(nodes.label(node), operator, layer, pad, nodes.sizes_of(source, len(layer.windows)))
