"""The network's building blocks. Attribute names are those of YOLOv5's checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gridsight import padding
from gridsight.model.spec import Layer, ModelSpec


@dataclass(frozen=True)
class Style:
    """What all of a network's convolutions have in common."""

    padding: str
    activation: tuple[str, float | None]


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


class Conv(nn.Module):
    """Convolution, batch norm and activation."""

    def __init__(
        self, style: Style, channels: int, width: int, kernel: int = 1, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = padding.Conv2d(channels, width, kernel, stride, style.padding, groups=groups, bias=False)
        self.bn: nn.Module = batch_norm(width)
        name, slope = style.activation
        self.act: nn.Module = getattr(nn, name)(*([] if slope is None else [slope]))

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def fold_batch_norm(self) -> None:
        """Move the batch norm's running statistics into the convolution. For inference only."""
        if isinstance(bn := self.bn, nn.BatchNorm2d):
            assert bn.running_mean is not None and bn.running_var is not None
            self.conv.weight, self.conv.bias = nn.utils.fuse_conv_bn_weights(
                self.conv.weight, None, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
            )
            self.bn = nn.Identity()


class DWConv(Conv):
    """A depthwise `Conv`."""

    def __init__(self, style: Style, channels: int, width: int, kernel: int, stride: int) -> None:
        super().__init__(style, channels, width, kernel, stride, groups=math.gcd(channels, width))


class Focus(nn.Module):
    """A `Conv` over the image's 2x2 blocks."""

    def __init__(
        self, style: Style, channels: int, width: int, kernel: int, stride: int, groups: int
    ) -> None:
        super().__init__()
        self.conv = Conv(style, channels * 4, width, kernel, stride, groups)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


class Bottleneck(nn.Module):
    def __init__(
        self, style: Style, channels: int, width: int, shortcut: bool, groups: int, expansion: float
    ) -> None:
        super().__init__()
        hidden = int(width * expansion)
        self.cv1 = Conv(style, channels, hidden)
        self.cv2 = Conv(style, hidden, width, 3, groups=groups)
        self.add = bool(shortcut) and channels == width

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.add else y


def _bottlenecks(style: Style, width: int, repeats: int, shortcut: bool, groups: int) -> nn.Sequential:
    return nn.Sequential(*(Bottleneck(style, width, width, shortcut, groups, 1.0) for _ in range(repeats)))


class C3(nn.Module):
    """Two half-width branches, one of them through bottlenecks, joined again."""

    def __init__(
        self,
        style: Style,
        channels: int,
        repeats: int,
        width: int,
        shortcut: bool,
        groups: int,
        expansion: float,
    ) -> None:
        super().__init__()
        hidden = int(width * expansion)
        self.cv1 = Conv(style, channels, hidden)
        self.cv2 = Conv(style, channels, hidden)
        self.cv3 = Conv(style, 2 * hidden, width)
        self.m = _bottlenecks(style, hidden, repeats, shortcut, groups)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat((self.m(self.cv1(x)), self.cv2(x)), 1))


class BottleneckCSP(nn.Module):
    """`C3`'s forerunner, which normalises its branches after joining them."""

    def __init__(
        self,
        style: Style,
        channels: int,
        repeats: int,
        width: int,
        shortcut: bool,
        groups: int,
        expansion: float,
    ) -> None:
        super().__init__()
        hidden = int(width * expansion)
        self.cv1 = Conv(style, channels, hidden)
        self.cv2 = padding.Conv2d(channels, hidden, 1, padding=style.padding, bias=False)
        self.cv3 = padding.Conv2d(hidden, hidden, 1, padding=style.padding, bias=False)
        self.cv4 = Conv(style, 2 * hidden, width)
        self.bn = batch_norm(2 * hidden)
        self.act: nn.Module = nn.SiLU()
        self.m = _bottlenecks(style, hidden, repeats, shortcut, groups)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv4(self.act(self.bn(torch.cat((self.cv3(self.m(self.cv1(x))), self.cv2(x)), 1))))


class SPP(nn.Module):
    """Max pools of several sizes side by side, joined with their input."""

    def __init__(self, style: Style, channels: int, width: int, kernels: Sequence[int]) -> None:
        super().__init__()
        self.cv1 = Conv(style, channels, channels // 2)
        self.cv2 = Conv(style, channels // 2 * (len(kernels) + 1), width)
        self.m = nn.ModuleList(padding.MaxPool2d(kernel, 1, style.padding) for kernel in kernels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv2(torch.cat([x, *(pool(x) for pool in self.m)], 1))


class SPPF(nn.Module):
    """One max pool three times in a row, with every step joined."""

    def __init__(self, style: Style, channels: int, width: int, kernel: int) -> None:
        super().__init__()
        self.cv1 = Conv(style, channels, channels // 2)
        self.cv2 = Conv(style, channels // 2 * 4, width)
        self.m: nn.Module = padding.MaxPool2d(kernel, 1, style.padding)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(self.pool_and_join(self.cv1(x)))

    def pool_and_join(self, x: Tensor) -> Tensor:
        steps = [x]
        for _ in range(3):
            steps.append(self.m(steps[-1]))
        return torch.cat(steps, 1)


class Concat(nn.Module):
    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)


def build_blocks(spec: ModelSpec) -> nn.ModuleList:
    """A module for each layer before the head."""
    style = Style(spec.padding, spec.activation)
    return nn.ModuleList(_build_block(layer, style) for layer in spec.layers[:-1])


def _build_block(layer: Layer, style: Style) -> nn.Module:
    channels, options = layer.in_channels[0], layer.options
    if layer.block == "Concat":
        return Concat()
    if layer.block == "nn.Upsample":
        return nn.Upsample(scale_factor=options["factor"], mode=options["mode"])
    kinds = (Conv, DWConv, Focus, Bottleneck, C3, BottleneckCSP, SPP, SPPF)
    kind: type[nn.Module] = next(kind for kind in kinds if kind.__name__ == layer.block)
    if kind in (C3, BottleneckCSP):
        return kind(style, channels, layer.repeats, **options)
    copies = [kind(style, channels, **options) for _ in range(layer.repeats)]
    return nn.Sequential(*copies) if layer.repeats > 1 else copies[0]
