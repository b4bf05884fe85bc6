"""Layers that take a padding rule."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from gridsight.padding.amounts import Padding, per_axis
from gridsight.padding.rules import check_rule, windows_of


def _settle(layer: Any, padding: Any) -> None:
    layer.windows = windows_of(layer.kernel_size, layer.stride, layer.dilation, 2)
    layer.rule = None
    if not isinstance(padding, str):
        own = per_axis("padding", padding, 2, 0)
    else:
        amounts = Padding(tuple(window.amounts(check_rule(padding), 1) for window in layer.windows))
        own = amounts.before
        if not amounts.symmetric or any(window.needs_size(padding) for window in layer.windows):
            layer.rule, own = padding, (0, 0)
    layer.padding = own
    layer._reversed_padding_repeated_twice = Padding.evenly(own).torch


def _padded(layer: Any, x: Tensor, value: float) -> Tensor:
    if layer.rule is None:
        return x
    pairs = tuple(w.amounts(layer.rule, n) for w, n in zip(layer.windows, x.shape[-2:], strict=True))
    return F.pad(x, Padding(pairs).torch, value=value)


class Conv2d(nn.Conv2d):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, 0, *args, **kwargs)
        _settle(self, padding)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(_padded(self, input, 0), self.weight, self.bias)


class MaxPool2d(nn.MaxPool2d):
    def __init__(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(kernel_size, stride, 0, *args, **kwargs)
        _settle(self, padding)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_padded(self, input, float("-inf")))
