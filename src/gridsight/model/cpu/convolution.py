"""Choosing a convolution's kernel by its shape, and giving the kernels their gradients."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gridsight import padding
from gridsight.model.cpu import pointwise, tiled, winograd
from gridsight.model.cpu.tracing import LANES
from gridsight.model.fused import convolve_plain
from gridsight.model.norm_silu import as_rows, empty_map
from gridsight.padding.routes import Setting, setting_amounts
from gridsight.padding.rules import windows_of

# Each thread goes through all of a layer's weights, and needs enough work to repay that. For 3x3
# weights, which are transformed first, it costs as much as this many tiles.
TILES_FOR_WEIGHTS = 30
FEWEST_ROWS_A_THREAD = 96
MOST_STRIDED_PAIRS = (
    2**13
)  # of channels, for large tiles at stride 2: their 81 weights a pair flood the cache


class Plan(NamedTuple):
    """One convolution of one shape. Without a `tile` it is a 1x1."""

    size: tuple[int, ...]  # of the output
    stride: int = 1
    before: int = 0  # pixels of padding above and to the left
    tile: int = 0


def convolve(layer: padding.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
    """As `convolve_plain`, which serves for the shapes that these kernels would not speed up."""
    plan = plan_for(layer, x, weight)
    return convolve_plain(layer, x, weight) if plan is None else follow(plan, x, weight)


def plan_for(layer: padding.Conv2d, x: Tensor, weight: Tensor) -> Plan | None:
    if layer.groups != 1 or layer.dilation != (1, 1) or layer.padding_mode != "zeros":
        return None
    return choose_plan(x.shape, weight.shape, layer.stride, layer.padding, torch.get_num_threads())


@lru_cache(4096)
def choose_plan(
    shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    stride: tuple[int, ...],
    setting: Setting,
    threads: int,
) -> Plan | None:
    (images, channels, *sides), (width, read, *kernel) = shape, weight_shape
    if channels != read or channels % LANES or width % LANES:
        return None
    windows = windows_of(kernel, stride, 1, 2)
    amounts = setting_amounts(setting, windows, sides)
    size = tuple(windows[axis].output(sides[axis], amounts.pads[axis]) for axis in range(2))
    pixels = images * prod(size)
    if kernel == [1, 1] and stride == (1, 1) and amounts.empty:
        return Plan(size) if pixels >= FEWEST_ROWS_A_THREAD * threads else None
    if kernel != [3, 3] or stride not in ((1, 1), (2, 2)) or amounts.before not in ((0, 0), (1, 1)):
        return None

    def products(tile: int) -> int:
        tiles = images * prod(-(-side // tile) for side in size)
        return winograd.for_output(tile, stride[0], 0).products ** 2 * (tiles + TILES_FOR_WEIGHTS * threads)

    tile = 2 if stride[0] == 2 and channels * width > MOST_STRIDED_PAIRS else min((2, 4), key=products)
    return Plan(size, stride[0], amounts.before[0], tile) if products(tile) < prod(kernel) * pixels else None


def follow(plan: Plan, x: Tensor, weight: Tensor) -> Tensor:
    """The convolution of `x` with `weight`, channels-last."""
    return _Tiled.apply(x, weight, plan) if plan.tile else _Pointwise.apply(x, weight)


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = empty_map(x, weight.shape[0])
        pointwise.forward(as_rows(x), weight.flatten(1), as_rows(out))
        return out

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        x_gradient = empty_map(x, x.shape[1])
        gradient = pointwise.backward(as_rows(x), weight.flatten(1), as_rows(given), as_rows(x_gradient))
        return x_gradient, gradient.view_as(weight)


def _as_image(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, plan: Plan) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tiling = plan.tile, plan.stride, plan.before
        out = torch.empty(
            x.shape[0],
            weight.shape[0],
            *plan.size,
            dtype=x.dtype,
            device=x.device,
            memory_format=torch.channels_last,
        )
        tiled.convolve(_as_image(x), weight, _as_image(out), winograd.for_output(*ctx.tiling))
        return out

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), given = ctx.saved_tensors, _as_image(given)
        x_gradient = weight_gradient = None
        if ctx.needs_input_grad[1]:
            taps = tiled.weight_gradient(_as_image(x), given, winograd.for_output(*ctx.tiling))
            weight_gradient = taps.permute(0, 3, 1, 2)
        if ctx.needs_input_grad[0]:
            x_gradient, algorithm = empty_map(x, x.shape[1]), winograd.for_input_gradient(*ctx.tiling)
            tiled.convolve(given, weight.transpose(0, 1), _as_image(x_gradient), algorithm)
        return x_gradient, weight_gradient, None
