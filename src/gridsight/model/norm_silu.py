"""Batch norm, SiLU, a shortcut and a join along the channels, as one operation for training.

Its plain twin is `torch.cat([shortcut + silu(norm(x)), ...], 1)`. Fused, it keeps only `x` for the backward
pass, and each branch is written straight into its place in the joined tensor.
"""

from collections.abc import Callable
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


def _rows(x: Tensor) -> Tensor:
    """`[B, C, H, W]` as `[B * H * W, C]`: a view if it is channels-last or a slice of such channels."""
    rows = x.detach().permute(0, 2, 3, 1).flatten(0, 2)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _empty(like: Tensor, channels: int) -> Tensor:
    shape = (like.shape[0], channels, *like.shape[2:])
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


class _NormSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: NormKernels, norms: list[nn.BatchNorm2d], *tensors: Any) -> Tensor:
        ctx.kernels, ctx.widths = kernels, [norm.num_features for norm in norms]
        joined = _empty(tensors[0], sum(ctx.widths))
        saved = []
        for index, (norm, out) in enumerate(zip(norms, _rows(joined).split(ctx.widths, 1), strict=True)):
            x, weight, bias, shortcut = tensors[4 * index : 4 * index + 4]
            added = None if shortcut is None else _rows(shortcut)
            running = (norm.running_mean, norm.running_var, norm.momentum, norm.eps)
            saved += [x, kernels.forward(_rows(x), added, out, weight, bias, *running)]
        ctx.save_for_backward(*saved)
        return joined

    @staticmethod
    def backward(ctx: Any, joined_gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients: list[Tensor | None] = [None, None]
        for index, gradient in enumerate(joined_gradient.split(ctx.widths, 1)):
            x, statistics = saved[2 * index : 2 * index + 2]
            x_gradient = _empty(x, x.shape[1])
            affine = ctx.kernels.backward(_rows(x), _rows(gradient), _rows(x_gradient), statistics)
            gradients += [x_gradient, *affine, gradient if ctx.needs_input_grad[4 * index + 5] else None]
        return tuple(gradients)
