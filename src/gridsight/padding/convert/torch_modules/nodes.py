"""Reading the nodes of a traced graph as pads and layers, and writing layers back."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from gridsight.padding.amounts import Padding, is_listed, layer_amounts
from gridsight.padding.convert.legality import LOWEST, Kept, Kind, Layer, Pad, Sizes
from gridsight.padding.convert.torch_modules.effects import Effects, name_of
from gridsight.padding.convert.torch_modules.modules import is_stock, why_sealed
from gridsight.padding.convert.torch_modules.tracing import FIXED, PLACE, SHAPE
from gridsight.padding.fill import lowest, pad
from gridsight.padding.layers import Sliding
from gridsight.padding.rules import windows_of


class Family(NamedTuple):
    module: str  # the names in torch.nn and torch.nn.functional, less "1d", "2d" or "3d"
    function: str
    parameters: tuple[str, ...]  # of the function, after its input


FAMILIES: dict[Kind, Family] = {
    "conv": Family("Conv", "conv", ("weight", "bias", "stride", "padding", "dilation", "groups")),
    "transposed": Family(
        "ConvTranspose",
        "conv_transpose",
        ("weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
    ),
    "max": Family(
        "MaxPool", "max_pool", ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    ),
    "average": Family(
        "AvgPool",
        "avg_pool",
        ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"),
    ),
}
_LAYER_MODULES = {
    getattr(nn, f"{f.module}{n}d"): (kind, n) for kind, f in FAMILIES.items() for n in (1, 2, 3)
}
_LAYER_FUNCTIONS = {
    getattr(home, name): (kind, n)
    for kind, family in FAMILIES.items()
    for n in (1, 2, 3)
    for name in (f"{family.function}{n}d", f"{family.function}{n}d_with_indices")
    for home in (F, torch)
    if hasattr(home, name)
}
_PAD_MODULES = {
    getattr(nn, f"{name}Pad{n}d"): mode
    for name, mode in {
        "Constant": "constant",
        "Reflection": "reflect",
        "Replication": "replicate",
        "Circular": "circular",
    }.items()
    for n in (1, 2, 3)
}
_PAD_FUNCTIONS: dict[Any, tuple[str, ...]] = {
    F.pad: ("pad", "mode", "value"),
    torch._C._nn.pad: ("pad", "mode", "value"),
    torch.constant_pad_nd: ("pad", "value"),
    pad: ("amounts", "mode", "value"),
}
_NEVER_NEGATIVE_MODULES = (nn.ReLU, nn.Sigmoid, nn.Hardsigmoid, nn.Softmax)
_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hardsigmoid", "softmax", "abs", "exp")


def label(node: fx.Node) -> str:
    if node.op == "call_module":
        return str(node.target)
    return f"{node.meta[PLACE]}.{node.name}" if node.meta.get(PLACE) else node.name


def module_of(model: nn.Module, node: fx.Node) -> Any:
    return model.get_submodule(str(node.target)) if node.op == "call_module" else None


def source_of(node: fx.Node) -> Any:
    """The tensor that a pad or a layer reads."""
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("x"))


def set_source(node: fx.Node, source: fx.Node) -> None:
    if node.args:
        node.update_arg(0, source)
    else:
        node.update_kwarg("input", source)


def sizes_of(tensor: fx.Node, axes: int) -> Sizes:
    return tensor.meta[SHAPE][-axes:] if SHAPE in tensor.meta else (None,) * axes


def is_pad_module(module: nn.Module | None) -> bool:
    return isinstance(module, tuple(_PAD_MODULES))


def is_pad(model: nn.Module, node: fx.Node) -> bool:
    return is_pad_module(module_of(model, node)) or (
        node.op == "call_function" and node.target in _PAD_FUNCTIONS
    )


def module_kind(module: nn.Module | None) -> tuple[Kind, int] | None:
    return next((_LAYER_MODULES[base] for base in type(module).__mro__ if base in _LAYER_MODULES), None)


def kind_of(model: nn.Module, node: fx.Node) -> tuple[Kind, int] | None:
    """The kind of layer and its number of axes, or None if `node` is not a layer."""
    if node.op == "call_function":
        return _LAYER_FUNCTIONS.get(node.target)
    return module_kind(module_of(model, node))


def read_pad(model: nn.Module, node: fx.Node) -> tuple[Pad, list[fx.Node]]:
    """The pad, and the nodes that compute its settings from sizes: it holds for their present values."""
    relied: list[fx.Node] = []
    if (module := module_of(model, node)) is not None:
        _require_stock(module, "it")
        mode = next(mode for base, mode in _PAD_MODULES.items() if isinstance(module, base))
        return Pad(_amounts(module.padding), mode, _value(getattr(module, "value", 0))), relied
    settings = _arguments(node, _PAD_FUNCTIONS[node.target])
    value = settings.get("value")
    is_lowest = isinstance(value, fx.Node) and value.target is lowest
    value = LOWEST if is_lowest else _value(_plain(value, "its fill value is", relied))
    amounts = _plain(settings.get("pad", settings.get("amounts")), "its amounts are", relied)
    if not is_listed(amounts):
        if any((kind_of(model, user) or ("", 0))[1] != 2 for user in node.users):
            raise Kept("which axes a single amount pads depends on the input")
        amounts = [amounts] * 4
    mode = _plain(settings.get("mode", "constant"), "its mode is", relied)
    return Pad(_amounts(amounts), mode, value, any_width=node.target is pad), relied


def _amounts(amounts: Any) -> Padding:
    return Padding.from_torch([int(amount) for amount in amounts])


def _value(value: Any) -> float:
    if isinstance(value, complex):
        raise Kept("its fill value is complex")
    return float(value or 0)


def read_layer(model: nn.Module, node: fx.Node) -> tuple[Layer, list[fx.Node]]:
    """The layer, and the nodes that compute its settings from sizes."""
    kind, axes = kind_of(model, node)  # type: ignore[misc]
    relied: list[fx.Node] = []
    if (module := module_of(model, node)) is not None:
        _require_stock(module, label(node))
        return module_layer(module), relied
    settings = _arguments(node, FAMILIES[kind].parameters)
    weight = settings.pop("weight", None)
    settings = {name: value for name, value in settings.items() if name not in ("bias", "groups")}
    settings = _plain(settings, f"the settings of {label(node)} are", relied).copy()
    if weight is not None:
        shape = attrgetter(weight.target)(model).shape if weight.op == "get_attr" else weight.meta.get(SHAPE)
        if shape is None:
            raise Kept(f"the kernel size of {label(node)} is not known without an example input")
        settings["kernel_size"] = tuple(shape[2:])
    settings["return_indices"] = name_of(node).endswith("_with_indices") or settings.get("return_indices")
    return _layer(kind, axes, settings), relied


def module_layer(module: nn.Module) -> Layer:
    kind, axes = module_kind(module)  # type: ignore[misc]
    return _layer(kind, axes, vars(module), any_width=isinstance(module, Sliding))


def _layer(kind: Kind, axes: int, settings: dict[str, Any], any_width: bool = False) -> Layer:
    kernel, padding = settings["kernel_size"], settings.get("padding", 0)
    stride = settings.get("stride") or (kernel if kind in ("max", "average") else 1)
    mode = settings.get("padding_mode", "zeros")
    return Layer(
        kind,
        windows_of(kernel, stride, settings.get("dilation", 1), axes),
        padding if isinstance(padding, str) else layer_amounts(padding, axes),
        "constant" if mode == "zeros" else mode,
        bool(settings.get("ceil_mode")),
        bool(settings.get("count_include_pad", True)) or settings.get("divisor_override") is not None,
        bool(settings.get("return_indices")),
        any_width,
    )


def _require_stock(module: nn.Module, subject: str) -> None:
    if reason := why_sealed(module) or (None if is_stock(module) else "has its own forward"):
        raise Kept(f"{subject} {reason}")


def _arguments(node: fx.Node, parameters: tuple[str, ...]) -> dict[str, Any]:
    named = {name: value for name, value in node.kwargs.items() if name in parameters}
    return dict(zip(parameters, node.args[1:], strict=False)) | named


def _plain(argument: Any, subject: str, relied: list[fx.Node]) -> Any:
    def value(node: fx.Node) -> Any:
        if FIXED not in node.meta:
            raise Kept(f"{subject} computed at run time")
        relied.append(node)
        return node.meta[FIXED]

    found = fx.map_arg(argument, value)
    return dict(found) if isinstance(found, dict) else found


def _changed_settings(layer: Layer) -> dict[str, Any]:
    assert isinstance(layer.padding, Padding) and layer.padding.symmetric
    settings: dict[str, Any] = {"padding": layer.padding.before}
    if layer.kind != "conv":
        settings["ceil_mode"] = layer.ceil_mode
    if layer.kind == "average":
        settings["count_include_pad"] = layer.counts_padding
    return settings


def write_module(module: Any, layer: Layer) -> None:
    vars(module).update(_changed_settings(layer))
    if layer.kind == "conv":
        module.padding_mode = "zeros" if layer.mode == "constant" else layer.mode
        module._reversed_padding_repeated_twice = Padding.evenly(module.padding).torch


def write_call(model: nn.Module, node: fx.Node, layer: Layer) -> None:
    """Make `node` a functional call, which leaves a module that others call too as it is."""
    family, source, graph = FAMILIES[layer.kind], source_of(node), node.graph
    changed = _changed_settings(layer)
    if (module := module_of(model, node)) is None:
        settings = _arguments(node, family.parameters)
    else:
        settings = {
            name: vars(module)[name] for name in family.parameters if vars(module).get(name) is not None
        }
        with graph.inserting_before(node):
            for name in ("weight", "bias") if layer.kind == "conv" else ():
                if name not in module._parameters or module._parameters[name] is not None:
                    settings[name] = graph.create_node("get_attr", f"{node.target}.{name}")
            if layer.mode != "constant":
                amounts = Padding.evenly(changed.pop("padding")).torch
                source, settings["padding"] = graph.call_function(pad, (source, amounts, layer.mode)), 0
    function: Any = node.target if module is None else getattr(F, f"{family.function}{len(layer.windows)}d")
    with graph.inserting_before(node):
        call = graph.call_function(function, (source,), settings | changed)
    node.replace_all_uses_with(call)
    graph.erase_node(node)


def pad_node(graph: fx.Graph, source: fx.Node, explicit: Pad) -> fx.Node:
    """A new node that pads `source`, at the graph's insertion point."""
    arguments = source, explicit.amounts.torch
    if explicit.mode != "constant":
        return graph.call_function(pad if explicit.any_width else F.pad, arguments, {"mode": explicit.mode})
    if explicit.value == LOWEST:  # the tensor may turn out to hold integers
        return graph.call_function(F.pad, arguments, {"value": graph.call_function(lowest, (source,))})
    return graph.call_function(F.pad, arguments)


def never_negative(model: nn.Module, effects: Effects, tensor: Any, reader: fx.Node, depth: int = 3) -> bool:
    """Whether `tensor` cannot be negative when `reader` runs."""
    if tensor.op in ("placeholder", "get_attr") or effects.written(tensor, after=tensor, before=reader):
        return False
    module = module_of(model, tensor)
    if module is not None and why_sealed(module):
        return False
    if isinstance(module, nn.Hardtanh):
        return module.min_val >= 0
    library = getattr(tensor.target, "__module__", None) or "torch"
    name = name_of(tensor).rstrip("_") if module is None and library.startswith("torch") else ""
    if isinstance(module, _NEVER_NEGATIVE_MODULES) or name in _NEVER_NEGATIVE:
        return True
    if name in ("clamp", "clip"):
        limits = _arguments(tensor, ("min", "max"))
        given = [limit for limit in limits.values() if limit is not None]
        return limits.get("min") is not None and all(isinstance(n, int | float) and n >= 0 for n in given)
    inputs: Any = []
    if isinstance(module, nn.Identity | nn.Dropout | nn.Dropout2d):
        inputs = [source_of(tensor)]
    elif name == "cat" and tensor.args and not isinstance(tensor.args[0], fx.Node):
        inputs = tensor.args[0]
    elif (module_kind(module) or ("",))[0] == "max":
        layer = module_layer(module)
        # A window that holds padding alone gives -inf, and only these two can have one.
        if not layer.any_width and all(window.dilation == 1 for window in layer.windows):
            inputs = [source_of(tensor)]
    return bool(inputs and depth) and all(
        never_negative(model, effects, x, tensor, depth - 1) for x in inputs
    )
