"""SPPF's pools, and the addition of an upsampled map. PyTorch takes ten times what their memory does."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gridsight.model.blocks import SPPF
from gridsight.model.norm_silu import as_rows, empty_map
from gridsight.using_triton import FUSED, blocks

PIXELS, CHANNELS = tl.constexpr(16), tl.constexpr(64)  # a program's
SIZES = ["pixels", "height", "width"]
WIDEST_POOL = 15  # a place in its window has to fit in a byte


@triton.jit
def _own(pixels, channels):
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return pixel, channel, (pixel < pixels) & (channel < channels)


@triton.jit
def _neighbour(pixel, down, across, height, width):
    line, column = pixel // width % height + down, pixel % width + across
    inside = (line >= 0) & (line < height) & (column >= 0) & (column < width)
    return (pixel + down * width + across).to(tl.int64), inside


@triton.jit(do_not_specialize=SIZES)
def _pool(x, out, stride, chosen, pixels, height, width, channels, KERNEL: tl.constexpr):
    """As in PyTorch, the first of equal values wins, and so does a NaN."""
    pixel, channel, present = _own(pixels, channels)
    best = tl.full((PIXELS, CHANNELS), float("-inf"), tl.float32)
    winner = tl.full((PIXELS, CHANNELS), KERNEL * KERNEL // 2, tl.int32)
    for row in range(KERNEL):
        for column in tl.static_range(KERNEL):
            other, inside = _neighbour(pixel, row - KERNEL // 2, column - KERNEL // 2, height, width)
            value = tl.load(x + other * stride + channel, present & inside, float("-inf")).to(tl.float32)
            better = (value > best) | (value != value)
            best, winner = tl.where(better, value, best), tl.where(better, row * KERNEL + column, winner)
    tl.store(out + pixel.to(tl.int64) * stride + channel, best, present)
    tl.store(chosen + pixel.to(tl.int64) * channels + channel, winner, present)


@triton.jit(do_not_specialize=SIZES)
def _unpool(
    given, given_stride, added, added_stride, chosen, out, pixels, height, width, channels,
    KERNEL: tl.constexpr,
):  # fmt: skip
    """`added`, and the gradients of the windows that each value won."""
    pixel, channel, present = _own(pixels, channels)
    total = tl.load(added + pixel.to(tl.int64) * added_stride + channel, present, 0.0).to(tl.float32)
    for row in range(KERNEL):
        for column in tl.static_range(KERNEL):
            other, inside = _neighbour(pixel, KERNEL // 2 - row, KERNEL // 2 - column, height, width)
            winner = tl.load(chosen + other * channels + channel, present & inside, 0)
            gradient = tl.load(given + other * given_stride + channel, present & inside, 0.0).to(tl.float32)
            total += tl.where(winner == row * KERNEL + column, gradient, 0.0)
    tl.store(out + pixel.to(tl.int64) * channels + channel, total, present)


@triton.jit(do_not_specialize=SIZES)
def _between_scales(fine, stride, coarse, pixels, height, width, channels, UPWARDS: tl.constexpr):
    """Adds each coarse cell to its four fine ones, or sets it to their sum. Sizes are the coarse map's."""
    pixel, channel, present = _own(pixels, channels)
    place = coarse + pixel.to(tl.int64) * channels + channel
    total = tl.load(place, present).to(tl.float32) if UPWARDS else tl.zeros((PIXELS, CHANNELS), tl.float32)
    corner = fine + (pixel.to(tl.int64) + pixel // width * width) * 2 * stride + channel
    for cell in tl.static_range(4):
        part = corner + (cell // 2 * 2 * width + cell % 2) * stride
        if UPWARDS:
            tl.store(part, tl.load(part, present) + total, present)
        else:
            total += tl.load(part, present, 0.0).to(tl.float32)
    if not UPWARDS:
        tl.store(place, total, present)


def _launch(kernel: Any, like: Tensor, *arguments: Any, **constants: Any) -> None:
    images, channels, height, width = like.shape
    pixels = images * height * width
    grid = blocks(pixels, PIXELS.value), blocks(channels, CHANNELS.value)
    kernel[grid](*arguments, pixels, height, width, channels, **constants, num_stages=1, **FUSED)


class _PoolAndJoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: int) -> Tensor:
        joined = empty_map(x, 4 * x.shape[1])
        steps, chosen = as_rows(joined).chunk(4, 1), x.new_empty((3, x.numel()), dtype=torch.uint8)
        steps[0].copy_(as_rows(x))
        for source, out, winners in zip(steps, steps[1:], chosen, strict=False):
            _launch(_pool, x, source, out, out.stride(0), winners, KERNEL=kernel)
        ctx.save_for_backward(chosen)
        ctx.kernel = kernel
        return joined

    @staticmethod
    def backward(ctx: Any, joined_gradient: Tensor) -> tuple[Tensor, None]:
        (chosen,), (*steps, given) = ctx.saved_tensors, as_rows(joined_gradient).chunk(4, 1)
        for step in (2, 1, 0):
            out, added = empty_map(joined_gradient, given.shape[1]), steps[step]
            strided = given, given.stride(0), added, added.stride(0)
            _launch(_unpool, out, *strided, chosen[step], out, KERNEL=ctx.kernel)
            given = as_rows(out)
        return out, None


def pool_and_join(block: SPPF, x: Tensor) -> Tensor:
    """`SPPF.pool_and_join`."""
    pool: Any = block.m
    kernel = pool.windows()[0].kernel
    return _PoolAndJoin.apply(x, kernel) if kernel <= WIDEST_POOL else block.pool_and_join(x)


class _AddUpsampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fine: Tensor, coarse: Tensor) -> Tensor:
        ctx.mark_dirty(fine)
        _launch(_between_scales, coarse, fine, fine.shape[1], coarse, UPWARDS=True)
        return fine

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows, coarse = as_rows(gradient), empty_map(gradient[:, :, ::2, ::2], gradient.shape[1])
        _launch(_between_scales, coarse, rows, rows.stride(0), coarse, UPWARDS=False)
        return gradient, coarse


def add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    """`fused.add_upsampled`."""
    return _AddUpsampled.apply(*(x.contiguous(memory_format=torch.channels_last) for x in (fine, coarse)))
