"""`NormKernels` for a GPU.

Each direction is three launches: partial sums over slices of the rows, a small kernel that adds them up in
a fixed order, and an elementwise pass. There are no atomics, so equal inputs give equal bits. The sums run
from the last row to the first and the elementwise pass the other way, so that each starts on the rows that
its forerunner left in the L2 cache.
"""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gridsight.using_triton import FUSED, blocks, unspecialised

TILE, WARPS = 2048, 4  # two 16-byte loads of half precision for each thread
SUMMING_PROGRAMS = 1024  # at most; about what a large GPU runs at once
SETTLED_AT_ONCE = tl.constexpr(4)  # channels


@triton.jit
def _channels(program, channels, WIDTH: tl.constexpr):
    """A program's channels, and its number among the programs that have the same ones."""
    across = tl.cdiv(channels, WIDTH)
    return program % across * WIDTH + tl.arange(0, WIDTH), program // across


@triton.jit
def _rows(tile, HEIGHT: tl.constexpr):
    return (tile * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]


@triton.jit
def _per_channel(table, kind, channel, channels):
    return tl.load(table + kind * channels + channel, channel < channels, 0.0)[None, :]


@triton.jit
def _store_sums(partial, first, second, channel, channels, part, parts):
    """`partial` is `[C, 2, parts]`."""
    place = partial + channel * 2 * parts + part
    tl.store(place, tl.sum(first, 0), channel < channels)
    tl.store(place + parts, tl.sum(second, 0), channel < channels)


@triton.jit
def _totals(partial, parts, channels, MOST: tl.constexpr):
    """A program's channels and their two sums. Spare lanes repeat the last channel, and must not store."""
    lane = tl.program_id(0) * SETTLED_AT_ONCE + tl.arange(0, SETTLED_AT_ONCE)
    channel, part = tl.minimum(lane, channels - 1), tl.arange(0, MOST)[None, :]
    place = partial + channel[:, None] * 2 * parts + part
    first, second = tl.load(place, part < parts, 0.0), tl.load(place + parts, part < parts, 0.0)
    return channel, lane < channels, tl.sum(first, 1), tl.sum(second, 1)


@triton.jit
def _through_silu(gradient, y):
    gate = tl.sigmoid(y)
    return gradient * gate * (1 + y * (1 - gate))


@triton.jit(do_not_specialize=["rows", "parts"])
def _sum_moments(x, x_stride, partial, parts, rows, channels, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    channel, part = _channels(tl.program_id(0), channels, WIDTH)
    # Measured from the first row, a large mean does not drown the variance.
    origin = _per_channel(x, 0, channel, channels).to(tl.float32)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    squares = tl.zeros((HEIGHT, WIDTH), tl.float32)
    tile = tl.cdiv(rows, HEIGHT) - 1 - part
    while tile >= 0:
        row = _rows(tile, HEIGHT)
        inside = (row < rows) & (channel < channels)[None, :]
        value = tl.load(x + row * x_stride + channel[None, :], inside, 0.0).to(tl.float32)
        value = tl.where(inside, value - origin, 0.0)
        total += value
        squares += value * value
        tile -= parts
    _store_sums(partial, total, squares, channel, channels, part, parts)


@unspecialised
def _settle_statistics(
    x, partial, parts, rows, channels, weight, bias, running_mean, running_var, momentum, epsilon,
    statistics, MOST: tl.constexpr,
):  # fmt: skip
    channel, own, total, squares = _totals(partial, parts, channels, MOST)
    from_origin = total / rows
    mean = tl.load(x + channel).to(tl.float32) + from_origin
    variance = tl.abs(squares / rows - from_origin * from_origin)
    inverse_deviation = 1 / tl.sqrt_rn(variance + epsilon)
    scale = tl.load(weight + channel) * inverse_deviation
    tl.store(statistics + channel, mean, own)
    tl.store(statistics + channels + channel, inverse_deviation, own)
    tl.store(statistics + 2 * channels + channel, scale, own)
    tl.store(statistics + 3 * channels + channel, tl.load(bias + channel) - mean * scale, own)
    old_mean, old_variance = tl.load(running_mean + channel), tl.load(running_var + channel)
    unbiased = variance * rows / tl.maximum(rows - 1, 1)
    tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), own)
    tl.store(running_var + channel, old_variance + momentum * (unbiased - old_variance), own)


@triton.jit(do_not_specialize=["rows", "shortcut_rows"])
def _activate(
    x, x_stride, shortcut, shortcut_stride, shortcut_rows, out, out_stride, statistics, rows, channels,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    channel, tile = _channels(tl.program_id(0), channels, WIDTH)
    row, column = _rows(tile, HEIGHT), channel[None, :]
    inside = (row < rows) & (column < channels)
    value = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    added = tl.load(shortcut + row * shortcut_stride + column, inside & (row < shortcut_rows), 0.0)
    y = value * _per_channel(statistics, 2, channel, channels) + _per_channel(
        statistics, 3, channel, channels
    )
    tl.store(out + row * out_stride + column, y * tl.sigmoid(y) + added.to(tl.float32), inside)


@triton.jit(do_not_specialize=["rows", "parts"])
def _sum_gradients(
    x, x_stride, given, given_stride, statistics, partial, parts, rows, channels,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    channel, part = _channels(tl.program_id(0), channels, WIDTH)
    mean = _per_channel(statistics, 0, channel, channels)
    scale = _per_channel(statistics, 2, channel, channels)
    shift = _per_channel(statistics, 3, channel, channels)
    products = tl.zeros((HEIGHT, WIDTH), tl.float32)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    tile = tl.cdiv(rows, HEIGHT) - 1 - part
    while tile >= 0:
        row, column = _rows(tile, HEIGHT), channel[None, :]
        inside = (row < rows) & (column < channels)
        value = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
        gradient = tl.load(given + row * given_stride + column, inside, 0.0).to(tl.float32)
        gradient = _through_silu(gradient, value * scale + shift)
        products += gradient * (value - mean)
        total += gradient
        tile -= parts
    _store_sums(partial, products, total, channel, channels, part, parts)


@unspecialised
def _settle_gradients(partial, parts, rows, channels, statistics, settled, MOST: tl.constexpr):
    """`settled` is `[4, C]`: the weight's and bias's gradients, then the line that `_spread` takes off."""
    channel, own, products, total = _totals(partial, parts, channels, MOST)
    inverse_deviation = tl.load(statistics + channels + channel)
    scale = tl.load(statistics + 2 * channels + channel)
    slope = scale * products * inverse_deviation * inverse_deviation / rows
    tl.store(settled + channel, products * inverse_deviation, own)
    tl.store(settled + channels + channel, total, own)
    tl.store(settled + 2 * channels + channel, slope, own)
    tl.store(
        settled + 3 * channels + channel, scale * total / rows - slope * tl.load(statistics + channel), own
    )


@triton.jit(do_not_specialize=["rows"])
def _spread(
    x, x_stride, given, given_stride, out, out_stride, statistics, settled, rows, channels,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    channel, tile = _channels(tl.program_id(0), channels, WIDTH)
    row, column = _rows(tile, HEIGHT), channel[None, :]
    inside = (row < rows) & (column < channels)
    value = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    gradient = tl.load(given + row * given_stride + column, inside, 0.0).to(tl.float32)
    scale = _per_channel(statistics, 2, channel, channels)
    gradient = _through_silu(gradient, value * scale + _per_channel(statistics, 3, channel, channels))
    line = value * _per_channel(settled, 2, channel, channels) + _per_channel(settled, 3, channel, channels)
    tl.store(out + row * out_stride + column, gradient * scale - line, inside)


def _tiling(x: Tensor) -> tuple[dict[str, int], int, int, int]:
    """The arguments that tiled kernels share; tiles across the channels and down the rows; partial sums."""
    rows, channels = x.shape
    width = min(max(channels & -channels, 16), 64)  # the widest of three that leaves no lanes idle
    across, down = blocks(channels, width), blocks(rows, TILE // width)
    shared = {"rows": rows, "channels": channels, "HEIGHT": TILE // width, "WIDTH": width, "num_warps": WARPS}
    return shared | FUSED, across, down, min(down, max(SUMMING_PROGRAMS // across, 1))


def forward(x: Tensor, shortcut: Tensor | None, out: Tensor, *norm: Any) -> Tensor:
    rows, channels = x.shape
    shared, across, _, parts = _tiling(x)
    partial = x.new_empty((channels, 2, parts), dtype=torch.float32)
    statistics = partial.new_empty(4, channels)
    _sum_moments[(across * parts,)](x, x.stride(0), partial, parts, **shared)
    _settle_statistics[(blocks(channels, SETTLED_AT_ONCE.value),)](
        x, partial, parts, rows, channels, *norm, statistics, SUMMING_PROGRAMS, **FUSED
    )
    activate(x, shortcut, out, statistics)
    return statistics


def activate(x: Tensor, shortcut: Tensor | None, out: Tensor, statistics: Tensor) -> None:
    shared, across, down, _ = _tiling(x)
    # A shortcut of no rows is never read, and saves compiling a second kernel.
    added = (x, x.stride(0), 0) if shortcut is None else (shortcut, shortcut.stride(0), len(x))
    _activate[(across * down,)](x, x.stride(0), *added, out, out.stride(0), statistics, **shared)


def backward(x: Tensor, out_gradient: Tensor, x_gradient: Tensor, statistics: Tensor) -> Tensor:
    rows, channels = x.shape
    shared, across, down, parts = _tiling(x)
    partial, settled = statistics.new_empty(channels, 2, parts), torch.empty_like(statistics)
    inputs = (x, x.stride(0), out_gradient, out_gradient.stride(0))
    _sum_gradients[(across * parts,)](*inputs, statistics, partial, parts, **shared)
    _settle_gradients[(blocks(channels, SETTLED_AT_ONCE.value),)](
        partial, parts, rows, channels, statistics, settled, SUMMING_PROGRAMS, **FUSED
    )
    _spread[(across * down,)](*inputs, x_gradient, x_gradient.stride(0), statistics, settled, **shared)
    return settled[:2]
