"""Choosing between the fast kernels and their plain twins."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from gridsight.assign import Grids, Positives, Targets, match
from gridsight.data.loader import Renderer
from gridsight.data.rendering import render_opencv, render_plain
from gridsight.inference.batched_suppression import Survivors, best_survivors
from gridsight.loss import detection_loss
from gridsight.model.fused import BlockKernels, convolve_plain, to_blocks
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
        return _triton_kernels(device)
    if request == "plain":
        return Kernels()
    if device.type == "cpu":
        from gridsight.model.cpu import convolution, image_blocks, norm

        return Kernels(
            render_opencv, BlockKernels(norm.KERNELS, convolution.convolve, image_blocks.to_blocks)
        )
    return Kernels(blocks=BlockKernels(image_blocks=to_blocks if device.type == "cuda" else None))


def _triton_kernels(device: torch.device) -> Kernels:
    from gridsight.assign.matching_triton import assign_triton
    from gridsight.data.rendering_triton import render_triton
    from gridsight.inference import suppression_triton
    from gridsight.loss.criterion_triton import loss_triton
    from gridsight.model import banded_triton, fused_triton, norm_silu_triton, pooling_triton

    banded = banded_triton.suits(device)
    side = SideStream(device) if device.type == "cuda" else None
    convolve = side.convolve if side else convolve_plain
    return Kernels(
        render=partial(render_triton, dtype=working_dtype(device)),
        blocks=BlockKernels(
            norm_silu_triton.kernels(),
            partial(banded_triton.convolve, otherwise=convolve) if banded else convolve,
            None if banded else fused_triton.to_blocks,
            pooling_triton.add_upsampled,
            pooling_triton.pool_and_join,
        ),
        assign=assign_triton,
        loss=loss_triton,
        join_gradients=side.join if side else Kernels.join_gradients,
        survivors=suppression_triton.best_survivors,
    )
