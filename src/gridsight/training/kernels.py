"""Choosing between the fast kernels and their plain twins."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from gridsight.assign import Grids, Positives, Targets, match
from gridsight.data.loader import Renderer
from gridsight.data.rendering import render_opencv, render_plain
from gridsight.inference.batched_suppression import Survivors, best_survivors
from gridsight.loss import detection_loss
from gridsight.model.fused import BlockKernels, convolve_plain, to_blocks
from gridsight.model.norm_silu import NormKernels
from gridsight.model.side_stream import SideStream
from gridsight.using_triton import wants_triton


def working_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def assign_plain(
    targets: Targets, anchors: Tensor, grids: Grids, anchor_t: float, nearest: bool
) -> Positives:
    return match(targets, anchors, grids, anchor_t, nearest).positives()


@dataclass(frozen=True)
class Kernels:
    """The defaults are the plain PyTorch forms, which run anywhere."""

    render: Renderer = render_plain
    blocks: BlockKernels = field(default_factory=BlockKernels)
    assign: Callable[..., Positives] = assign_plain
    loss: Callable[..., tuple[Tensor, Tensor]] = detection_loss
    join_gradients: Callable[[], None] = lambda: None  # between the backward pass and reading its results
    survivors: Survivors = best_survivors


def choose_kernels(request: str, device: torch.device) -> Kernels:
    """Read `--kernels`."""
    if wants_triton(request, device):
        proven = _proven_triton_kernels(device)
        return proven if request == "auto" else _with_unproven_kernels(proven, device)
    if request == "plain":
        return Kernels()
    if device.type == "cpu":
        from gridsight.model.cpu import convolution, image_blocks, norm

        return Kernels(
            render_opencv, BlockKernels(norm.KERNELS, convolution.convolve, image_blocks.to_blocks)
        )
    return Kernels(blocks=BlockKernels(image_blocks=to_blocks if device.type == "cuda" else None))


def _proven_triton_kernels(device: torch.device) -> Kernels:
    """Those that have passed their tests on a GPU."""
    from gridsight.assign.matching_triton import assign_triton
    from gridsight.data.rendering_triton import render_triton
    from gridsight.loss.criterion_triton import loss_triton
    from gridsight.model import fused_triton, norm_silu_triton

    norm = NormKernels(norm_silu_triton.forward, norm_silu_triton.backward)
    return Kernels(
        render=partial(render_triton, dtype=working_dtype(device)),
        blocks=BlockKernels(norm, image_blocks=fused_triton.to_blocks),
        assign=assign_triton,
        loss=loss_triton,
    )


def _with_unproven_kernels(proven: Kernels, device: torch.device) -> Kernels:
    """These have not run on a GPU, so a user has to ask for them."""
    from gridsight.inference import suppression_triton
    from gridsight.model import banded_triton, norm_silu_triton, pooling_triton

    banded = banded_triton.suits(device)
    side = SideStream(device) if device.type == "cuda" else None
    convolve = side.convolve if side else convolve_plain
    return replace(
        proven,
        blocks=BlockKernels(
            NormKernels(norm_silu_triton.forward, norm_silu_triton.backward, norm_silu_triton.activate),
            partial(banded_triton.convolve, otherwise=convolve) if banded else convolve,
            None if banded else proven.blocks.image_blocks,
            pooling_triton.add_upsampled,
            pooling_triton.pool_and_join,
        ),
        join_gradients=side.join if side else proven.join_gradients,
        survivors=suppression_triton.best_survivors,
    )
