"""Choosing between the fast kernels and their plain twins."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gridsight.assign import Grids, Positives, Targets, match
from gridsight.data.loader import Renderer
from gridsight.data.rendering import render_opencv, render_plain
from gridsight.loss import detection_loss
from gridsight.model.norm_silu import NormKernels


def assign_plain(
    targets: Targets, anchors: Tensor, grids: Grids, anchor_t: float, nearest: bool
) -> Positives:
    return match(targets, anchors, grids, anchor_t, nearest).positives()


@dataclass(frozen=True)
class Kernels:
    """The defaults are the plain PyTorch forms, which run anywhere."""

    render: Renderer = render_plain
    norm: NormKernels | None = None
    block_stem: bool = False
    assign: Callable[..., Positives] = assign_plain
    loss: Callable[..., tuple[Tensor, Tensor]] = detection_loss


def choose_kernels(request: str, device: torch.device) -> Kernels:
    """Read `--kernels`."""
    if request == "plain":
        return Kernels()
    if device.type == "cpu":
        from gridsight.model import norm_silu_numba

        return Kernels(render=render_opencv, norm=norm_silu_numba.kernels())
    return Kernels(block_stem=device.type == "cuda")
