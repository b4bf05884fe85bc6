"""Batch norm, SiLU, a shortcut and a join along the channels, as one operation for training.

Its plain twin is `torch.cat([shortcut + silu(norm(x)), ...], 1)`. Fused, it keeps only `x` for the backward
pass, and each branch is written straight into its place in the joined tensor.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# An output of this size is not kept for the backward pass, but made again. A few such maps are much of a
# step's memory, and each takes one elementwise pass to make.
REMADE_BYTES = 2**26


@dataclass(frozen=True)
class NormKernels:
    """One device's kernels. Activations are `[rows, C]` with adjacent channels and any row stride."""

    # (x, shortcut or None, out, weight, bias, running_mean, running_var, momentum, epsilon) fills `out`,
    # updates the running statistics, and returns `[4, C]` float32: the batch's mean and inverse deviation,
    # then the scale and shift that they make with the weight and bias.
    forward: Callable[..., Tensor]
    # (x, out_gradient, x_gradient, statistics) fills `x_gradient`, and returns the weight's
    # and the bias's gradients as `[2, C]`.
    backward: Callable[..., Tensor]
    # (x, shortcut or None, out, statistics) fills `out` again. With it, large outputs can be forgotten.
    activate: Callable[..., None] | None = None


class Branch(NamedTuple):
    x: Tensor  # [B, C, H, W], a convolution's output or some of its channels
    norm: nn.BatchNorm2d
    shortcut: Tensor | None = None
    gradient_place: Callable[[], Tensor] | None = None  # where the gradient of `x` is to be written


def norm_silu(kernels: NormKernels, *branches: Branch) -> Tensor:
    """The branches' activations side by side: `[B, all their channels, H, W]`, channels-last."""
    tensors = [
        tensor for x, norm, shortcut, _ in branches for tensor in (x, norm.weight, norm.bias, shortcut)
    ]
    statistics: list[Tensor] = []
    joined = _NormSilu.apply(kernels, branches, statistics, *tensors)
    if kernels.activate and joined.nbytes >= REMADE_BYTES:
        joined.remake = partial(_remake, kernels.activate, branches, statistics)
    return joined


def forgetting_large_maps() -> AbstractContextManager[None]:
    """Within this, what saves a large output of `norm_silu` for its backward pass saves how to make it."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: getattr(tensor, "remake", None) or tensor.detach(),
        lambda kept: kept() if callable(kept) else kept,
    )


def _remake(activate: Callable[..., None], branches: Sequence[Branch], statistics: list[Tensor]) -> Tensor:
    widths = [branch.x.shape[1] for branch in branches]
    joined = empty_map(branches[0].x, sum(widths))
    for (x, _, shortcut, _), out, own in zip(
        branches, _parts(as_rows(joined), widths), statistics, strict=True
    ):
        activate(as_rows(x), None if shortcut is None else as_rows(shortcut), out, own)
    return joined


def halves(both: Tensor, first: nn.BatchNorm2d, second: nn.BatchNorm2d) -> tuple[Branch, Branch]:
    """Each half of the channels as a branch. Both must be used: their gradients are written side by side."""
    gradient: list[Tensor] = []
    empty = partial(
        torch.empty, both.shape, dtype=both.dtype, device=both.device, memory_format=torch.channels_last
    )

    def place(half: int) -> Tensor:
        if not gradient:
            gradient.append(empty())
        return gradient[0].chunk(2, 1)[half]

    left, right = _Halves.apply(both, gradient)
    return Branch(left, first, None, partial(place, 0)), Branch(right, second, None, partial(place, 1))


class _Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, gradient: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.gradient = gradient
        return both.chunk(2, 1)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.pop(), None


def as_rows(x: Tensor) -> Tensor:
    """`[B, C, H, W]` as `[B * H * W, C]`: a view if it is channels-last or a slice of such channels."""
    images, channels, height, width = x.shape
    if x.is_contiguous(memory_format=torch.channels_last):  # nearly always, and one call instead of two
        return x.as_strided((images * height * width, channels), (channels, 1))
    rows = x.permute(0, 2, 3, 1).flatten(0, 2)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def empty_map(like: Tensor, channels: int) -> Tensor:
    shape = (like.shape[0], channels, *like.shape[2:])
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _parts(x: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return x.split_with_sizes(widths, 1) if len(widths) > 1 else (x,)


class _NormSilu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: NormKernels, branches: Sequence[Branch], statistics: list[Tensor], *tracked: Any
    ) -> Tensor:
        ctx.kernels, ctx.widths = kernels, [branch.x.shape[1] for branch in branches]
        ctx.places = [branch.gradient_place for branch in branches]
        joined = empty_map(branches[0].x, sum(ctx.widths))
        for (x, norm, shortcut, _), out in zip(branches, _parts(as_rows(joined), ctx.widths), strict=True):
            added = None if shortcut is None else as_rows(shortcut)
            running = (norm.running_mean, norm.running_var, norm.momentum, norm.eps)
            statistics.append(kernels.forward(as_rows(x), added, out, norm.weight, norm.bias, *running))
        ctx.save_for_backward(*(branch.x for branch in branches), *statistics)
        return joined

    @staticmethod
    def backward(ctx: Any, joined_gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients: list[Tensor | None] = [None, None, None]
        for index, gradient in enumerate(_parts(joined_gradient, ctx.widths)):
            x, statistics = saved[index :: len(ctx.widths)]
            x_gradient = ctx.places[index]() if ctx.places[index] else empty_map(x, x.shape[1])
            affine = ctx.kernels.backward(as_rows(x), as_rows(gradient), as_rows(x_gradient), statistics)
            gradients += [
                x_gradient,
                affine[0],
                affine[1],
                gradient if ctx.needs_input_grad[4 * index + 6] else None,
            ]
        return tuple(gradients)
