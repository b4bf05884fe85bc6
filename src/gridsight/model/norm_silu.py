"""Batch norm, SiLU, a shortcut and a join along the channels, as one operation for training.

Its plain twin is `torch.cat([shortcut + silu(norm(x)), ...], 1)`. Fused, it keeps only `x` for the backward
pass, and each branch is written straight into its place in the joined tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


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


class Branch(NamedTuple):
    x: Tensor  # [B, C, H, W], a convolution's output or some of its channels
    norm: nn.BatchNorm2d
    shortcut: Tensor | None = None


def norm_silu(kernels: NormKernels, *branches: Branch) -> Tensor:
    """The branches' activations side by side: `[B, all their channels, H, W]`, channels-last."""
    tensors = [tensor for x, norm, shortcut in branches for tensor in (x, norm.weight, norm.bias, shortcut)]
    return _NormSilu.apply(kernels, [branch.norm for branch in branches], *tensors)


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
    def forward(ctx: Any, kernels: NormKernels, norms: list[nn.BatchNorm2d], *tensors: Any) -> Tensor:
        ctx.kernels, ctx.widths = kernels, [norm.num_features for norm in norms]
        joined = empty_map(tensors[0], sum(ctx.widths))
        saved = []
        for index, (norm, out) in enumerate(zip(norms, _parts(as_rows(joined), ctx.widths), strict=True)):
            x, weight, bias, shortcut = tensors[4 * index : 4 * index + 4]
            added = None if shortcut is None else as_rows(shortcut)
            running = (norm.running_mean, norm.running_var, norm.momentum, norm.eps)
            saved += [x, kernels.forward(as_rows(x), added, out, weight, bias, *running)]
        ctx.save_for_backward(*saved)
        return joined

    @staticmethod
    def backward(ctx: Any, joined_gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients: list[Tensor | None] = [None, None]
        for index, gradient in enumerate(_parts(joined_gradient, ctx.widths)):
            x, statistics = saved[2 * index : 2 * index + 2]
            x_gradient = empty_map(x, x.shape[1])
            affine = ctx.kernels.backward(as_rows(x), as_rows(gradient), as_rows(x_gradient), statistics)
            gradients += [
                x_gradient,
                affine[0],
                affine[1],
                gradient if ctx.needs_input_grad[4 * index + 5] else None,
            ]
        return tuple(gradients)
