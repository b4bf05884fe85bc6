"""Reading ONNX nodes as pads and layers, and writing those back."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gridsight.errors import InputError
from gridsight.padding.amounts import Padding
from gridsight.padding.convert.legality import LOWEST, Kept, Kind, Layer, Pad
from gridsight.padding.convert.onnx_models.scopes import Scope, damaged, label, operator
from gridsight.padding.convert.onnx_models.shapes import Shapes
from gridsight.padding.rules import AUTO_PAD, windows_of

KINDS: dict[str, Kind] = {
    "Conv": "conv",
    "ConvTranspose": "transposed",
    "MaxPool": "max",
    "AveragePool": "average",
}
# These have padding too. It is listed, and left where it is.
OTHER_KINDS: dict[str, Kind] = {"ConvInteger": "conv", "QLinearConv": "conv", "LpPool": "average"}

WIDEST_STRIDE = 2**14  # a dynamic size is judged by trying each remainder of the stride

_MODES = {b"constant": "constant", b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}
_RULES = {name.encode(): rule for rule, name in AUTO_PAD.items()}
_NEVER_NEGATIVE = ("Relu", "Sigmoid", "HardSigmoid", "Softmax", "Abs", "Exp")
_KEEP_SIGNS = ("Identity", "Concat", "Transpose", "MaxPool")


def read_pad(scope: Scope, node: NodeProto, shapes: Shapes) -> Pad:
    settings = scope.attributes(node)
    amounts: Any
    if scope.opset < 11:
        amounts, value, axes = settings.get("pads", settings.get("paddings")), settings.get("value", 0), None
    else:
        amounts = _constant_input(scope, node, 1, "amounts are").tolist()
        value, axes = _fill_value(scope, node), _constant_input(scope, node, 3, "axes are")
    mode = _MODES.get(settings.get("mode", b"constant"))
    if mode is None or np.ndim(amounts) != 1 or len(amounts) % 2 or any(type(n) is not int for n in amounts):
        raise damaged(node, "its mode or its list of amounts is not valid")
    padding = Padding.from_onnx(amounts)
    if axes is not None:
        padding = _spread(scope, node, shapes, padding, axes.flatten().tolist())
    return Pad(padding, mode, value if mode == "constant" else 0)


def _constant_input(scope: Scope, node: NodeProto, slot: int, subject: str) -> Any:
    if slot >= len(node.input) or not node.input[slot]:
        return None
    try:
        return scope.constant(node.input[slot])
    except Kept as reason:
        raise Kept(f"its {subject} {reason}") from None


def _fill_value(scope: Scope, node: NodeProto) -> float:
    value = _constant_input(scope, node, 2, "fill value is")
    if value is None:
        return 0
    if value.size != 1 or value.dtype.kind in "OSUc":
        raise Kept("its fill value is not a number")
    if value.dtype.kind == "i" and value.item() == np.iinfo(value.dtype).min:
        return LOWEST
    return float(value.item())


def _spread(scope: Scope, node: NodeProto, shapes: Shapes, padding: Padding, axes: list[int]) -> Padding:
    """From amounts for the listed axes to amounts for the last axes."""
    rank = -min(axes, default=0)
    if max(axes, default=-1) >= 0:
        shape = shapes.shape(scope, node.input[0])
        rank = len(shape) if shape else _rank_from_readers(scope, node, shapes)
    if len(axes) != len(padding.pads) or not all(-rank <= axis < rank <= 64 for axis in axes):
        raise damaged(node, "its axes do not match its amounts or its input")
    pairs = {axis % rank: pair for axis, pair in zip(axes, padding.pads, strict=True)}
    return Padding(tuple(pairs.get(axis, (0, 0)) for axis in range(rank)))


def _rank_from_readers(scope: Scope, node: NodeProto, shapes: Shapes) -> int:
    for use in scope.uses[node.output[0]].values():
        if use.node is not None and use.slot == 0 and operator(use.node) in KINDS:
            return len(read_layer(use.scope, use.node, shapes).windows) + 2
    raise Kept("the rank of its input is not known")


def read_layer(scope: Scope, node: NodeProto, shapes: Shapes) -> Layer:
    settings = scope.attributes(node)
    kernel: Any = settings.get("kernel_shape")
    if kernel is None:
        weight = shapes.shape(scope, node.input[3 if node.op_type == "QLinearConv" else 1])
        if weight is None or None in weight[2:]:
            raise Kept(f"the kernel size of {label(node)} is not known")
        kernel = weight[2:]
    axes, auto_pad = len(kernel), settings.get("auto_pad") or b"NOTSET"
    pads = settings.get("pads", [0] * 2 * axes)
    if not axes or len(pads) != 2 * axes or auto_pad not in (b"NOTSET", b"VALID", *_RULES):
        raise damaged(node, "its kernel_shape, pads or auto_pad is not valid")
    if min(pads) < 0:
        raise Kept(f"{label(node)} has negative pads, which the standard does not allow")
    if auto_pad != b"NOTSET" and any(pads):
        raise Kept(f"{label(node)} has both pads and auto_pad, which runtimes read differently")
    try:
        windows = windows_of(kernel, settings.get("strides", 1), settings.get("dilations", 1), axes)
    except InputError as error:
        raise damaged(node, str(error)) from None
    if any(window.stride > WIDEST_STRIDE for window in windows):
        raise Kept(f"the stride of {label(node)} is over {WIDEST_STRIDE}")
    return Layer(
        (KINDS | OTHER_KINDS)[node.op_type],
        windows,
        _RULES.get(auto_pad) or Padding.from_onnx(pads),
        ceil_mode=bool(settings.get("ceil_mode")),
        counts_padding=bool(settings.get("count_include_pad")),
        gives_indices=any(node.output[1:]),
    )


def require_one_meaning(scope: Scope, node: NodeProto, layer: Layer, shapes: Shapes) -> None:
    """Raise `Kept` where ONNX Runtime departs from the standard: no rewrite could keep both their outputs."""
    if layer.ceil_mode and scope.attributes(node).get("auto_pad", b"NOTSET") not in (b"NOTSET", b""):
        raise Kept("runtimes disagree on auto_pad together with ceil_mode")
    if not isinstance(layer.padding, str) or layer.kind == "transposed":
        return
    if layer.kind != "conv" and any(window.dilation > 1 for window in layer.windows):
        raise Kept("runtimes disagree on auto_pad in a dilated pool")
    if any(window.span < window.stride for window in layer.windows):
        # They clamp a negative total to zero, or split it and crop.
        sizes = shapes.sizes(scope, node.input[0], len(layer.windows))
        for window, size in zip(layer.windows, sizes, strict=True):
            if any(window.span - 1 - (n - 1) % window.stride < -1 for n in window.sizes(size)):
                raise Kept("runtimes disagree on auto_pad when the stride is wider than the kernel")


def write_layer(node: NodeProto, old: Layer, new: Layer) -> None:
    assert isinstance(new.padding, Padding)
    settings: dict[str, Any] = {"pads": new.padding.onnx}
    if new.ceil_mode != old.ceil_mode:
        settings["ceil_mode"] = int(new.ceil_mode)
    if new.kind == "average" and new.counts_padding != old.counts_padding:
        settings["count_include_pad"] = int(new.counts_padding)
    for index in range(len(node.attribute))[::-1]:
        if node.attribute[index].name in (*settings, "auto_pad"):
            del node.attribute[index]
    node.attribute.extend(helper.make_attribute(name, value) for name, value in settings.items())


def pad_nodes(
    scope: Scope, source: str, pad: Pad, shapes: Shapes, fresh_name: Callable[[str], str]
) -> list[NodeProto]:
    """The nodes that pad `source` with a constant. The last is the Pad."""
    amounts = Padding(((0, 0), (0, 0), *pad.amounts.pads)).onnx
    name = fresh_name("pad")
    if scope.opset < 11:
        settings: dict[str, Any] = {
            "pads" if scope.opset > 1 else "paddings": amounts,
            "value": float(pad.value),
        }
        return [helper.make_node("Pad", [source], [name], name, **settings)]
    constants = {fresh_name("pad_amounts"): np.array(amounts, np.int64)}
    if pad.value == LOWEST:
        element_type = shapes.element_type(scope, source)
        if element_type == TensorProto.UNDEFINED:
            raise Kept("the type of its input is not known, so neither is the lowest value")
        dtype = helper.tensor_dtype_to_np_dtype(element_type)
        constants[fresh_name("pad_value")] = np.array(
            np.iinfo(dtype).min if dtype.kind in "iu" else LOWEST, dtype
        )
    nodes = [
        helper.make_node("Constant", [], [key], value=numpy_helper.from_array(v))
        for key, v in constants.items()
    ]
    return [*nodes, helper.make_node("Pad", [source, *constants], [name], name)]


def never_negative(scope: Scope, name: str, shapes: Shapes, depth: int = 3) -> bool:
    owner, node = scope.producer(name)
    kind = operator(node) if node else ""
    if kind in _NEVER_NEGATIVE:
        return True
    with suppress(Kept):
        if node and kind == "Clip":
            settings = owner.attributes(node)
            limits = [settings.get("min"), settings.get("max")]
            if owner.opset >= 11:
                limits = [_constant_input(owner, node, slot, "limit is") for slot in (1, 2)]
            if limits[0] is not None and all(np.all(limit >= 0) for limit in limits if limit is not None):
                return True
        # A dilated window may hold padding alone, and give -inf.
        if (
            node
            and kind in _KEEP_SIGNS
            and depth
            and max(owner.attributes(node).get("dilations") or [1]) == 1
        ):
            return all(never_negative(owner, each, shapes, depth - 1) for each in node.input)
    return shapes.element_type(scope, name) == TensorProto.UINT8
