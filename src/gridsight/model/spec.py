"""A network as plain data, read from the layer list of a YOLOv5 model YAML. Nothing in it is evaluated."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gridsight.data.names import MAX_CLASSES
from gridsight.errors import InputError

MAX_BLOCKS = 1_000  # counting repeats
MAX_WEIGHTS = 1_000_000_000  # by a generous estimate; yolov5x6 has 141 million
MAX_ANCHORS = 64  # a level
MAX_KERNEL = 63
MAX_STRIDE = 512

PADDING_RULES = ("centered", "same")
ACTIVATIONS = ("SiLU", "ReLU", "ReLU6", "LeakyReLU", "Hardswish", "Mish", "GELU", "ELU")
ACTIVATION = re.compile(rf"(?:nn\.)?({'|'.join(ACTIVATIONS)})(?:\((\d*\.?\d+)?(?:,? *inplace=\w+)?\))?")

# Each block's arguments in the order that a YAML gives them, with their defaults.
_CONVOLUTION = {"width": None, "kernel": 1, "stride": 1, "padding": None, "groups": 1}
_RESIDUAL = {"width": None, "shortcut": True, "groups": 1, "expansion": 0.5}
ARGUMENTS: dict[str, dict[str, Any]] = {
    "Conv": _CONVOLUTION,
    "Focus": _CONVOLUTION,
    "DWConv": {"width": None, "kernel": 1, "stride": 1},
    "Bottleneck": _RESIDUAL,
    "BottleneckCSP": _RESIDUAL,
    "C3": _RESIDUAL,
    "SPP": {"width": None, "kernels": [5, 9, 13]},
    "SPPF": {"width": None, "kernel": 5},
    "nn.Upsample": {"size": None, "factor": 2, "mode": "nearest"},
    "Concat": {"axis": 1},
    "Detect": {"classes": None, "anchors": None},
}
FOREIGN_HEADS = {"Segment": "a segmentation", "Classify": "a classification", "Pose": "a pose"}


@dataclass(frozen=True)
class Layer:
    block: str
    sources: tuple[int, ...]  # earlier layers; -1 is the image
    repeats: int
    options: dict[str, Any]  # the block's arguments by name, with the width scaled
    in_channels: tuple[int, ...]  # of each source
    channels: int
    stride: int  # pixels a cell of its output


@dataclass(frozen=True)
class ModelSpec:
    config: dict[str, Any]  # the checked YAML, fit for JSON; `from_config` rebuilds the spec from it
    layers: tuple[Layer, ...]  # the last is the head
    classes: int
    anchors: list[list[list[float]]]  # [L, A, 2] in pixels
    placeholder_anchors: bool  # the YAML gave only their number, so they have to be fitted
    activation: tuple[str, float | None]  # a class of torch.nn, and its slope
    padding: str

    @property
    def strides(self) -> list[int]:
        """Pixels a cell, for each level."""
        return [self.layers[source].stride for source in self.layers[-1].sources]

    @property
    def size_multiple(self) -> int:
        """What the input's height and width have to be multiples of."""
        return math.lcm(*(layer.stride for layer in self.layers))

    def changed(self, **config: Any) -> "ModelSpec":
        """This network with other YAML values, such as `nc=3` or `padding="same"`."""
        return self.from_config(self.config | config, "the model")

    @classmethod
    def from_config(cls, config: Any, source: object) -> "ModelSpec":
        """Check and resolve a model YAML's content. `source` names it in errors."""
        try:
            return _parse(config)
        except _Invalid as problem:
            raise InputError(f"{source}: {problem}") from None


class _Invalid(Exception):
    pass


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise _Invalid(problem)


def _number(value: Any, name: str, high: float, whole: bool = True) -> Any:
    kind = "a whole number" if whole else "a number"
    fits = type(value) in ((int,) if whole else (int, float)) and 0 < value <= high
    _require(fits, f"{name} is {value!r:.40}; it must be {kind} above 0 and at most {high:,}.")
    return value


def _parse(config: Any) -> ModelSpec:
    _require(
        isinstance(config, Mapping)
        and all(isinstance(config.get(key), list) for key in ("backbone", "head")),
        "a model needs `backbone` and `head` lists of [from, repeats, block, arguments].",
    )
    _require("anchors" in config, "this is an anchor-free model (it has no `anchors`). Use a YOLOv5 one.")
    _require(config.get("ch", 3) == 3, "only models that read 3 colour channels are supported.")
    classes = _number(config.get("nc"), "nc", MAX_CLASSES)
    depth = _number(config.get("depth_multiple", 1), "depth_multiple", 100, whole=False)
    width = _number(config.get("width_multiple", 1), "width_multiple", 100, whole=False)
    multiple = _number(config.get("channel_multiple") or 8, "channel_multiple", 1024)
    padding = config.get("padding", "centered")
    _require(padding in PADDING_RULES, f"padding is {padding!r:.40}; use {' or '.join(PADDING_RULES)}.")
    activation_text = str(config.get("activation") or "nn.SiLU()")
    activation = ACTIVATION.fullmatch(activation_text)
    if activation is None or (activation[2] and activation[1] not in ("LeakyReLU", "ELU")):
        raise _Invalid(
            f"the activation {activation_text:.40} is custom. Use one of {', '.join(ACTIVATIONS)}."
        )

    layers: list[Layer] = []
    blocks = 0
    for row in config["backbone"] + config["head"]:
        try:
            layers.append(_layer(row, layers, depth, width, multiple))
        except _Invalid as problem:
            raise _Invalid(f"layer {len(layers)}: {problem}") from None
        blocks += layers[-1].repeats
        _require(blocks <= MAX_BLOCKS, f"the model has over {MAX_BLOCKS:,} blocks, which is the limit.")
    heads = [index for index, layer in enumerate(layers) if layer.block == "Detect"]
    _require(heads == [len(layers) - 1], "the last layer, and no other, must be Detect.")

    anchors = _anchors(config["anchors"], [layers[source].stride for source in layers[-1].sources])
    weights = sum(map(_weights_at_most, layers)) + sum(layers[-1].in_channels) * len(anchors[0]) * (
        classes + 5
    )
    _require(
        weights <= MAX_WEIGHTS, f"the model has about {weights:,} weights; the limit is {MAX_WEIGHTS:,}."
    )
    *rows, (sources, *_) = config["backbone"] + config["head"]
    backbone = len(config["backbone"])
    checked = {
        "nc": classes,
        "depth_multiple": depth,
        "width_multiple": width,
        "channel_multiple": multiple,
        "activation": activation_text,
        "padding": padding,
        "anchors": config["anchors"],
        "backbone": rows[:backbone],
        "head": [*rows[backbone:], [sources, 1, "Detect", ["nc", "anchors"]]],
    }
    slope = float(activation[2]) if activation[2] else None
    placeholder = not isinstance(config["anchors"], list)
    return ModelSpec(checked, tuple(layers), classes, anchors, placeholder, (activation[1], slope), padding)


def _layer(row: Any, earlier: list[Layer], depth: float, width: float, multiple: int) -> Layer:
    _require(
        isinstance(row, list) and len(row) == 4 and isinstance(row[2], str) and isinstance(row[3], list),
        "write it as [from, repeats, block, [arguments]].",
    )
    origins, repeats, block, arguments = row
    _require(block not in FOREIGN_HEADS, f"this is {FOREIGN_HEADS.get(block)} model. Use a detection one.")
    _require(block in ARGUMENTS, f"{block:.40} is a custom block. The known ones are {', '.join(ARGUMENTS)}.")
    defaults = ARGUMENTS[block]
    _require(
        len(arguments) <= len(defaults), f"{block} takes at most these arguments: {', '.join(defaults)}."
    )
    given = (None if argument == "None" else argument for argument in arguments)
    options = defaults | dict(zip(defaults, given, strict=False))
    repeats = max(round(repeats * depth), 1) if _number(repeats, "repeats", MAX_BLOCKS) > 1 else 1

    index = len(earlier)
    origins = origins if isinstance(origins, list) else [origins]
    _require(
        all(type(origin) is int and -max(index, 1) <= origin < index for origin in origins),
        f"`from` is {origins!r:.40}; it must name earlier layers.",
    )
    joins = block in ("Concat", "Detect")
    _require(0 < len(origins) <= (16 if joins else 1), f"{block} cannot read {len(origins)} layers.")
    sources = tuple(origin if origin >= 0 else index + origin for origin in origins)
    _require(index or not joins, f"{block} cannot be the first layer.")
    in_channels = tuple(earlier[source].channels if source >= 0 else 3 for source in sources)
    strides = [earlier[source].stride if source >= 0 else 1 for source in sources]
    channels, stride = sum(in_channels), strides[0]

    if block == "Concat":
        _require(options.pop("axis") == 1, "Concat joins along axis 1 only.")
        _require(len(set(strides)) == 1, f"Concat cannot join layers of strides {strides}.")
    elif block == "nn.Upsample":
        _require(options.pop("size") is None, "nn.Upsample takes None, then a factor.")
        _require(options["mode"] in ("nearest", "bilinear"), "nn.Upsample is nearest or bilinear.")
        stride, rest = divmod(stride, _number(options["factor"], "the factor", MAX_STRIDE))
        _require(not rest, "nn.Upsample would give cells smaller than a pixel.")
    elif block != "Detect":
        scaled = _number(options["width"], "the width", 100_000) * width
        channels = options["width"] = math.ceil(scaled / multiple) * multiple
        stride *= _number(options.get("stride", 1), "the stride", MAX_STRIDE) * (2 if block == "Focus" else 1)
        _require(stride <= MAX_STRIDE, f"its stride is {stride}; the limit is {MAX_STRIDE}.")
        _check_convolutions(block, options, in_channels[0])
    keeps_shape = not joins and (channels, stride) == (in_channels[0], strides[0])
    _require(repeats == 1 or keeps_shape or block in ("C3", "BottleneckCSP"), f"this {block} cannot repeat.")
    return Layer(block, sources, repeats, options, in_channels, channels, stride)


def _check_convolutions(block: str, options: dict[str, Any], in_channels: int) -> None:
    kernels = options.get("kernels", [options.get("kernel", 1)])
    _require(isinstance(kernels, list) and 0 < len(kernels) <= 16, "SPP takes a list of kernel sizes.")
    stride = options.get("stride", 1)
    for kernel in kernels:
        odd = _number(kernel, "the kernel", MAX_KERNEL) % 2
        _require(
            odd or stride > 1, f"a kernel of {kernel} at stride 1 would shrink the grid. Use an odd one."
        )
    centered = (kernels[0] - 1) // 2
    _require(options.pop("padding", None) in (None, centered), f"its padding must be {centered} or None.")
    sides = (in_channels * (4 if block == "Focus" else 1), options["width"])
    if "expansion" in options:
        _require(options["shortcut"] in (True, False), "shortcut must be True or False.")
        hidden = int(options["width"] * _number(options["expansion"], "the expansion", 16, whole=False))
        sides = (hidden, options["width"] if block == "Bottleneck" else hidden)
    groups = _number(options.get("groups", 1), "groups", 100_000)
    _require(all(side and side % groups == 0 for side in sides), f"{groups} groups do not divide {sides}.")


def _weights_at_most(layer: Layer) -> int:
    if "width" not in layer.options:
        return 0
    reads = max(layer.in_channels[0] * (4 if layer.block == "Focus" else 1), 1)
    if "expansion" in layer.options:
        hidden = int(layer.channels * layer.options["expansion"])
        inner = layer.channels if layer.block == "Bottleneck" else hidden
        return 2 * hidden * (reads + layer.channels) + 10 * hidden * inner * layer.repeats
    if layer.block.startswith("SPP"):
        return reads * (reads + 9 * layer.channels) * layer.repeats
    return layer.options["kernel"] ** 2 * reads * layer.channels * layer.repeats


def _anchors(given: Any, strides: list[int]) -> list[list[list[float]]]:
    if not isinstance(given, list):
        count = _number(given, "anchors", MAX_ANCHORS)
        return [[[stride * 2 ** (1 + step / count)] * 2 for step in range(count)] for stride in strides]
    _require(
        len(given) == len(strides)
        and all(isinstance(level, list) and len(level) == len(given[0]) for level in given)
        and len(given[0]) in range(2, 2 * MAX_ANCHORS + 1, 2),
        f"`anchors` needs {len(strides)} equally long lists of widths and heights, one for each level.",
    )
    sides = [[float(_number(side, "an anchor", 100_000, whole=False)) for side in level] for level in given]
    anchors = [[level[start : start + 2] for start in range(0, len(level), 2)] for level in sides]
    # As in YOLOv5, small anchors go to the fine level, whichever way round the two lists are written.
    first, last = (sum(width * height for width, height in anchors[end]) for end in (0, -1))
    return anchors[::-1] if (last - first) * (strides[-1] - strides[0]) < 0 else anchors
