"""Convolutions and pools that take a padding rule or uneven amounts, at any stride.

A layer keeps its padding in `padding`: one amount per axis if that says it all, which is torch.nn's form and
runs torch.nn's code; otherwise a `(before, after)` pair per axis, or the name of a rule that needs the size.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridsight.errors import InputError
from gridsight.padding.amounts import Padding, layer_amounts, per_axis
from gridsight.padding.fill import lowest, pad
from gridsight.padding.onnx_export import as_one_node, exporting_onnx
from gridsight.padding.routes import (
    Route,
    Setting,
    conv_route,
    narrow_fill,
    pool_route,
    setting_amounts,
    through_copy,
    transposed_route,
)
from gridsight.padding.rules import SAME_RULES, PerAxis, Window, check_rule, fixed_amounts, windows_of
from gridsight.padding.symbolic import is_eager, is_static

PaddingArgument = str | int | Sequence[int] | Sequence[Sequence[int]] | Padding

_known_conv_route = lru_cache(4096)(conv_route)
_known_fill = lru_cache(4096)(narrow_fill)
_known_transposed_route = lru_cache(4096)(transposed_route)
_known_pool_route = lru_cache(4096)(pool_route)


class Sliding(nn.Module):
    """What the twelve layers share."""

    axes: int
    kernel_size: Any
    stride: Any
    padding: Any
    _apply_layer: Callable[..., Any]

    def windows(self) -> tuple[Window, ...]:
        return windows_of(self.kernel_size, self.stride, getattr(self, "dilation", 1), self.axes)

    def _setting(self, padding: PaddingArgument) -> Setting:
        windows = self.windows()
        if not isinstance(padding, str):
            amounts = layer_amounts(padding, self.axes)
        elif fixed := fixed_amounts(check_rule(padding), windows):
            amounts = fixed
        else:
            return padding
        return amounts.before if amounts.symmetric else amounts.pads

    def _sizes(self, x: Tensor) -> list[int]:
        return [x.shape[axis] for axis in range(-self.axes, 0)]

    def _amounts(self, x: Tensor) -> Padding:
        return setting_amounts(self.padding, self.windows(), self._sizes(x))


class _Conv(Sliding, nn.modules.conv._ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PaddingArgument = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        mode = "zeros" if padding_mode == "constant" else padding_mode
        kernel, stride, dilation = _per_axis(self.axes, kernel_size, stride, dilation)
        settings: list[Any] = [kernel, stride, 0, dilation, groups, bias, mode, device, dtype]
        super().__init__(in_channels, out_channels, *settings)
        self.padding = self._setting(padding)
        if type(self.padding[0]) is int:  # code that is written for torch.nn's layers reads this
            self._reversed_padding_repeated_twice = Padding.evenly(self.padding).torch

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # there is nothing to fill, and torch would import SymPy to find that out
            super().reset_parameters()

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        own = self.padding
        if self.padding_mode != "zeros":
            input, own = self._filled(input), 0
        elif type(own[0]) is not int:
            if is_eager(input):
                # oneDNN's weight gradient has no fast kernel for the wider padding that cropping needs.
                may_crop = not (weight.requires_grad and torch.is_grad_enabled()) and input.is_cpu
                route = _known_conv_route(
                    own, self.stride, self.dilation, input.shape, weight.shape, may_crop
                )
                return self._follow(route, input, weight, bias)
            return self._traced(input, weight, bias)
        return self._apply_layer(input, weight, bias, self.stride, own, self.dilation, self.groups)

    def _filled(self, x: Tensor) -> Tensor:
        if is_eager(x) and x.is_contiguous() and x.is_floating_point():
            layer = self.padding, self.kernel_size, self.stride, self.dilation
            if fill := _known_fill(*layer, x.shape[-self.axes :]):
                return F.pad(x, fill, self.padding_mode)
        return pad(x, self._amounts(x), self.padding_mode)

    def _follow(self, route: Route, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if route.fill:
            x = torch.constant_pad_nd(x, route.fill)
        x = self._apply_layer(x, weight, bias, self.stride, route.own, self.dilation, self.groups)
        return torch.constant_pad_nd(x, route.crop) if route.crop else x

    def _traced(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        def compute() -> Tensor:
            route = through_copy(self._amounts(x))
            if all(is_static(size) for size in self._sizes(x)):
                shapes = [int(size) for size in self._sizes(x)], [0, 0, *self.kernel_size]
                route = conv_route(self.padding, self.stride, self.dilation, *shapes, may_crop=False)
            return self._follow(route, x, weight, bias)

        if not exporting_onnx():
            return compute()
        inputs = [x, weight] if bias is None else [x, weight, bias]
        return as_one_node(
            "Conv", inputs, {"group": self.groups}, self.padding, self.windows(), self.out_channels, compute
        )


class _ConvTranspose(Sliding, nn.modules.conv._ConvTransposeNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PaddingArgument = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        kernel, stride, dilation = _per_axis(self.axes, kernel_size, stride, dilation)
        extra = per_axis("output_padding", output_padding, self.axes, least=0)
        settings: list[Any] = [kernel, stride, 0, extra, groups, bias, dilation, padding_mode, device, dtype]
        super().__init__(in_channels, out_channels, *settings)
        if isinstance(padding, str) and padding in (*SAME_RULES, "keep", "causal"):
            if any(extra):
                raise InputError(f"padding={padding!r} fixes the output's size. Leave output_padding out")
            self.padding = padding
        else:
            self.padding = self._setting(padding)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        own, extra, crop = self.padding, self.output_padding, None
        if output_size is not None or type(own[0]) is not int:
            layer = own, self.kernel_size, self.stride, self.dilation, extra
            wanted = None if output_size is None else tuple(output_size)
            route = _known_transposed_route if is_eager(input) else transposed_route
            own, extra, crop = route(*layer, tuple(self._sizes(input)), wanted)
        output = self._apply_layer(
            input, self.weight, self.bias, self.stride, own, extra, self.groups, self.dilation
        )
        return torch.constant_pad_nd(output, crop) if crop else output


class _Pool(Sliding):
    ceil_mode: bool
    _needs_full_kernel = False

    def _settle(self, padding: PaddingArgument) -> None:
        for name in ("kernel_size", "stride", "dilation"):
            if not isinstance(getattr(self, name, 1), int):
                setattr(self, name, per_axis(name, getattr(self, name), self.axes))
        self.padding = self._setting(padding)
        if type(self.padding[0]) is int:
            pairs = zip(self.padding, self.windows(), strict=True)
            if any(amount > window.kernel // 2 for amount, window in pairs):
                self.padding = Padding.evenly(self.padding).pads  # more than PyTorch's pools take
        if self.ceil_mode and type(self.padding[0]) is not int:
            raise InputError(f"ceil_mode cannot be combined with padding={padding!r}. Pad more at the end")

    def _route(self, x: Tensor, may_overhang: bool) -> Route:
        layer = self.padding, self.kernel_size, self.stride, getattr(self, "dilation", 1)
        if is_eager(x):
            return _known_pool_route(*layer, x.shape[-self.axes :], may_overhang, self._needs_full_kernel)
        if all(is_static(size) for size in self._sizes(x)):
            sizes = [int(size) for size in self._sizes(x)]
            return pool_route(*layer, sizes, may_overhang, self._needs_full_kernel)
        return through_copy(self._amounts(x))


class _MaxPool(_Pool, nn.modules.pooling._MaxPoolNd):
    dilation: Any

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PaddingArgument = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        settings: list[Any] = [kernel_size, stride, 0, dilation, return_indices, ceil_mode]
        super().__init__(*settings)
        self._settle(padding)

    def forward(self, input: Tensor) -> Any:
        if type(self.padding[0]) is int:
            return super().forward(input)
        if exporting_onnx() and not self.return_indices:
            layer = self.padding, self.windows(), input.shape[1]
            return as_one_node("MaxPool", [input], {}, *layer, lambda: self._routed(input))
        return self._routed(input)

    def _pool(self, x: Tensor, own: Sequence[int], ceil_mode: bool) -> Any:
        settings = self.kernel_size, self.stride, own, self.dilation
        return self._apply_layer(x, *settings, ceil_mode=ceil_mode, return_indices=self.return_indices)

    def _routed(self, x: Tensor) -> Any:
        route = self._route(x, may_overhang=True)
        if not route.fill:
            return self._pool(x, route.own, route.ceil_mode)
        pooled = self._pool(torch.constant_pad_nd(x, route.fill, lowest(x)), route.own, False)
        return (pooled[0], self._unpadded_indices(pooled[1], x)) if self.return_indices else pooled

    def _unpadded_indices(self, indices: Tensor, x: Tensor) -> Tensor:
        """From flat indices into the padded copy to flat indices into `x`."""
        flat, step = torch.zeros_like(indices), 1
        axes = list(zip(self.windows(), self._sizes(x), self._amounts(x).pads, strict=True))
        for window, size, (before, after) in axes[::-1]:
            place = indices % (before + size + after) - before
            indices = indices // (before + size + after)
            # Padding wins only a tie, and then the window's first real cell is as good.
            place = torch.where(place < 0, place % window.dilation, place).clamp(max=size - 1)
            flat, step = flat + place * step, step * size
        return flat


class _AvgPool(_Pool):
    count_include_pad: bool
    divisor_override: int | None

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PaddingArgument = 0,
        ceil_mode: bool = False,
        count_include_pad: bool | None = None,
        divisor_override: int | None = None,
    ) -> None:
        if count_include_pad is None:
            count_include_pad = not (isinstance(padding, str) and padding in (*SAME_RULES, "keep"))
        if divisor_override is not None and self.axes == 1:
            raise InputError("AvgPool1d has no divisor_override")
        super().__init__(kernel_size, stride, 0, ceil_mode, count_include_pad)
        self.divisor_override = divisor_override
        self._settle(padding)

    def forward(self, input: Tensor) -> Tensor:
        if type(self.padding[0]) is int and (self.ceil_mode or not self._needs_full_kernel):
            return self._pool(input, self.padding, self.ceil_mode)
        if exporting_onnx() and self.divisor_override is None:
            layer = self.padding, self.windows(), input.shape[1]
            counted = {"count_include_pad": int(self.count_include_pad)}
            return as_one_node("AveragePool", [input], counted, *layer, lambda: self._routed(input))
        return self._routed(input)

    def _pool(self, x: Tensor, own: Sequence[int], ceil_mode: bool) -> Tensor:
        divisor = () if self.divisor_override is None else (self.divisor_override,)
        settings = self.kernel_size, self.stride, own, ceil_mode, self.count_include_pad
        return self._apply_layer(x, *settings, *divisor)

    def _routed(self, x: Tensor) -> Tensor:
        fixed_count = self.count_include_pad or self.divisor_override is not None
        route = self._route(x, may_overhang=not fixed_count)
        if not route.fill:
            return self._pool(x, route.own, route.ceil_mode)
        if fixed_count:
            return self._pool(torch.constant_pad_nd(x, route.fill), route.own, False)
        return self._mean_of_real_cells(x, route)

    def _mean_of_real_cells(self, x: Tensor, route: Route) -> Tensor:
        if isinstance(x, Tensor) and not x.is_floating_point():
            return self._mean_of_real_cells(x.double(), route).to(x.dtype)
        cells = torch.constant_pad_nd(torch.ones_like(x.narrow(-self.axes - 1, 0, 1)), route.fill)
        share = self._pool(cells, route.own, False)
        # A window that holds padding alone gives 0.
        return self._pool(torch.constant_pad_nd(x, route.fill), route.own, False) / share.masked_fill(
            share == 0, 1
        )


def _per_axis(axes: int, kernel_size: PerAxis, stride: PerAxis, dilation: PerAxis) -> list[tuple[int, ...]]:
    settings = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    return [per_axis(name, value, axes) for name, value in settings.items()]


class Conv1d(_Conv, nn.Conv1d):
    """`nn.Conv1d`, but `padding` may be a rule's name or uneven amounts, with any `padding_mode`."""

    axes = 1
    _apply_layer = staticmethod(F.conv1d)


class Conv2d(_Conv, nn.Conv2d):
    """`nn.Conv2d`, but `padding` may be a rule's name or uneven amounts, with any `padding_mode`."""

    axes = 2
    _apply_layer = staticmethod(F.conv2d)


class Conv3d(_Conv, nn.Conv3d):
    """`nn.Conv3d`, but `padding` may be a rule's name or uneven amounts, with any `padding_mode`."""

    axes = 3
    _apply_layer = staticmethod(F.conv3d)


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d`, but `padding="same"` multiplies each size by the stride."""

    axes = 1
    _apply_layer = staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d`, but `padding="same"` multiplies each size by the stride."""

    axes = 2
    _apply_layer = staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d`, but `padding="same"` multiplies each size by the stride."""

    axes = 3
    _apply_layer = staticmethod(F.conv_transpose3d)


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    """`nn.MaxPool1d`, but `padding` may be a rule's name or uneven amounts."""

    axes = 1
    _apply_layer = staticmethod(F.max_pool1d)


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    """`nn.MaxPool2d`, but `padding` may be a rule's name or uneven amounts."""

    axes = 2
    _apply_layer = staticmethod(F.max_pool2d)


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    """`nn.MaxPool3d`, but `padding` may be a rule's name or uneven amounts."""

    axes = 3
    _apply_layer = staticmethod(F.max_pool3d)


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    """`nn.AvgPool1d`, but `same`, `same_lower` and `keep` leave the padding out of the count."""

    axes = 1
    _apply_layer = staticmethod(F.avg_pool1d)


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    """`nn.AvgPool2d`, but `same`, `same_lower` and `keep` leave the padding out of the count."""

    axes = 2
    _apply_layer = staticmethod(F.avg_pool2d)


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    """`nn.AvgPool3d`, but `same`, `same_lower` and `keep` leave the padding out of the count."""

    axes = 3
    _apply_layer = staticmethod(F.avg_pool3d)
    _needs_full_kernel = True  # avg_pool3d refuses an input smaller than its kernel, whatever the padding
