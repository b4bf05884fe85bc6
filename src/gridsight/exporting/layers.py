"""A detector's layers as ONNX nodes. The blocks run as they are, with their innermost modules replaced."""

import math
import re
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from gridsight import padding
from gridsight.exporting.graph import Graph, Value
from gridsight.model import Detector
from gridsight.padding.amounts import layer_amounts


class LayerWriter:
    def __init__(self, graph: Graph, dtype: type[np.floating], explicit_pads: bool) -> None:
        self._graph, self._dtype, self._explicit_pads = graph, dtype, explicit_pads

    def logits(self, network: Detector, images: Value) -> list[Value]:
        """Each level's `[B, A * no, H, W]`. This uses `network` up: it can no longer compute."""
        for place, module in network.named_modules():
            leaf = next(module.children(), None) is None and type(module).__name__ != "Concat"
            module.forward = partial(
                self._in_scope, place, partial(self._leaf, place, module) if leaf else module.forward
            )
        features = network.features(images)  # type: ignore[arg-type]
        return [conv(x) for conv, x in zip(network.head.m, features, strict=True)]

    def _in_scope(self, place: str, forward: Any, *inputs: Value) -> Value:
        outer, self._graph.scope = self._graph.scope, "/" + re.sub(r"\.(?!\d)", "/", place)
        result = forward(*inputs)
        self._graph.scope = outer
        return result

    def _leaf(self, place: str, module: Any, x: Value) -> Value:
        add, number = self._graph.add, self._dtype
        match module:
            case nn.Identity():
                return x
            case nn.Conv2d():
                return self._convolution(place, module, x)
            case padding.MaxPool2d():
                return add("MaxPool", x, pads=_amounts(module).onnx, **_window(module))
            case nn.BatchNorm2d():
                tensors = self._tensors(place, module, "weight", "bias", "running_mean", "running_var")
                return add("BatchNormalization", x, *tensors, epsilon=module.eps)
            case nn.Upsample():
                return self._upsampling(module, x)
            case nn.SiLU():
                return x * add("Sigmoid", x)
            case nn.ReLU():
                return add("Relu", x)
            case nn.ReLU6():
                return add("Clip", x, number(0), number(6))
            case nn.LeakyReLU():
                return add("LeakyRelu", x, alpha=float(module.negative_slope))
            case nn.ELU():
                return add("Elu", x, alpha=float(module.alpha))
            case nn.Hardswish():
                return x * add("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            case nn.Mish():
                return x * add("Tanh", add("Softplus", x))
            case nn.GELU():
                return x * (add("Erf", x * number(math.sqrt(0.5))) + number(1)) * number(0.5)
        raise NotImplementedError(f"{type(module).__name__} has no ONNX form")

    def _convolution(self, place: str, conv: Any, x: Value) -> Value:
        pads = _amounts(conv)
        if self._explicit_pads and not pads.empty:
            x = self._graph.add("Pad", x, padding.Padding(((0, 0), (0, 0), *pads.pads)).onnx, mode="constant")
            pads = padding.Padding.evenly((0, 0))
        tensors = self._tensors(place, conv, "weight", *([] if conv.bias is None else ["bias"]))
        return self._graph.add("Conv", x, *tensors, pads=pads.onnx, group=conv.groups, **_window(conv))

    def _upsampling(self, module: Any, x: Value) -> Value:
        # Before opset 13 the region of interest cannot be left out, only empty.
        region = np.zeros(0, np.float32) if self._graph.opset < 13 else Value(self._graph, "")
        scales = [1.0, 1.0, module.scale_factor, module.scale_factor]
        if module.mode == "bilinear":
            return self._graph.add("Resize", x, region, scales, mode="linear")
        nearest: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self._graph.add("Resize", x, region, scales, mode="nearest", **nearest)

    def _tensors(self, place: str, module: nn.Module, *names: str) -> list[Value]:
        arrays = {name: getattr(module, name).detach().numpy().astype(self._dtype) for name in names}
        return [self._graph.constant(array, f"{place}.{name}") for name, array in arrays.items()]


def _window(layer: Any) -> dict[str, Any]:
    windows = layer.windows()
    return {
        "kernel_shape": [each.kernel for each in windows],
        "strides": [each.stride for each in windows],
        "dilations": [1, 1],
    }


def _amounts(layer: Any) -> padding.Padding:
    if not isinstance(layer.padding, str):
        return layer_amounts(layer.padding, 2)
    # In a detector every size is a multiple of the stride that follows, and all such sizes pad alike.
    return padding.plan(layer.stride, layer.kernel_size, layer.stride, rule=layer.padding)
