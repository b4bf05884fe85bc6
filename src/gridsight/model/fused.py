"""The network's blocks, rearranged for training speed. They use the modules' own weights, and change none.

The modules in `blocks.py` are their plain twins: same values, same gradients, same checkpoints.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridsight import padding
from gridsight.model.blocks import C3, SPPF, Conv
from gridsight.model.detector import Detector
from gridsight.model.norm_silu import Branch, NormKernels, halves, norm_silu

STEM_CHANNELS = 16  # a 2x2 block has 12 values; tensor cores want a multiple of 8


def to_blocks(x: Tensor) -> Tensor:
    """`[B, 3, H, W]` as `[B, 16, H / 2, W / 2]`, channels-last: block row, block column, colour; 4 zeros."""
    blocks = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 2, 4, 3, 5, 1).flatten(3)
    return F.pad(blocks, (0, STEM_CHANNELS - blocks.shape[3])).permute(0, 3, 1, 2)


def convolve_plain(layer: padding.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
    """What `layer` makes of `x` with this weight and no bias."""
    return layer._conv_forward(x, weight, None)


class _AddUpsampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fine: Tensor, coarse: Tensor) -> Tensor:
        ctx.mark_dirty(fine)
        fine.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).add_(coarse[:, :, :, None, :, None])
        return fine

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        # Autograd's own sum over the two broadcast axes takes several times as long.
        return gradient, F.avg_pool2d(gradient, 2, divisor_override=1)


def add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    """Add each cell of a coarse map to 2x2 cells of a fine one, whose memory the result may take."""
    return _AddUpsampled.apply(fine, coarse)


@dataclass(frozen=True)
class BlockKernels:
    """What the blocks are made of. With the defaults they are the plain modules."""

    norm: NormKernels | None = None
    convolve: Callable[[padding.Conv2d, Tensor, Tensor], Tensor] = convolve_plain
    image_blocks: Callable[[Tensor], Tensor] | None = None  # a form of `to_blocks`, to run the stem on
    add_upsampled: Callable[[Tensor, Tensor], Tensor] = add_upsampled
    pool_and_join: Callable[[SPPF, Tensor], Tensor] = SPPF.pool_and_join


def fused_blocks(detector: Detector, kernels: BlockKernels) -> list[Callable[..., Any]]:
    """A callable for each layer before the head, for `Detector.features` in training mode."""
    layers = detector.spec.layers
    modules: list[Any] = list(detector.model)[:-1]
    blocks = modules.copy()
    if detector.spec.activation[0] != "SiLU":
        kernels = replace(kernels, norm=None)
    forms: dict[type, Callable[..., Tensor]] = {Conv: _conv, C3: _c3, SPPF: _sppf}
    if kernels.norm is not None:
        blocks = [partial(forms[type(m)], kernels, m) if type(m) in forms else m for m in modules]
        readers = Counter(source for layer in layers for source in layer.sources)
        for index, (upsample, join, c3) in enumerate(zip(layers, layers[1:], layers[2:], strict=False)):
            if (
                upsample.options == {"factor": 2, "mode": "nearest"}
                and (join.block, len(join.sources), join.sources[0]) == ("Concat", 2, index)
                and (c3.block, c3.sources) == ("C3", (index + 1,))
                and readers[index] == readers[index + 1] == 1
            ):
                blocks[index], blocks[index + 1] = nn.Identity(), lambda *pair: pair
    blocks = [partial(_in_own_dtype, block) if isinstance(block, nn.Upsample) else block for block in blocks]
    stem = layers[0].options
    if (
        kernels.image_blocks
        and layers[0].block == "Conv"
        and (stem["kernel"], stem["stride"], stem["groups"]) == (6, 2, 1)
    ):
        over_blocks = padding.Conv2d(STEM_CHANNELS, 1, 3, padding=1, bias=False, device="meta")
        blocks[0] = partial(_stem, kernels, over_blocks, modules[0])
    return blocks


def _in_own_dtype(block: nn.Module, x: Tensor) -> Tensor:
    """CUDA's autocast upsamples in float32, which the join after it would then take on too."""
    with torch.autocast(x.device.type, enabled=False):
        return block(x)


def _branch(kernels: Any, block: Any, x: Tensor, shortcut: Tensor | None = None) -> Branch:
    return Branch(kernels.convolve(block.conv, x, block.conv.weight), block.bn, shortcut)


def _conv(kernels: Any, block: Any, x: Tensor) -> Tensor:
    return norm_silu(kernels.norm, _branch(kernels, block, x))


def _c3(kernels: Any, block: Any, x: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """`x` is the input, or the two parts of one: a coarse map still to be upsampled, and a fine one."""
    weight = torch.cat((block.cv1.conv.weight, block.cv2.conv.weight))
    convolve = partial(kernels.convolve, block.cv1.conv)
    if isinstance(x, Tensor):
        both = convolve(x, weight)
    else:  # a 1x1 convolution commutes with upsampling, so its coarse part runs on a quarter of the cells
        coarse, fine = map(convolve, x, weight.split([part.shape[1] for part in x], 1))
        both = kernels.add_upsampled(fine, coarse)
    branch, side = halves(both, block.cv1.bn, block.cv2.bn)
    for bottleneck in block.m:
        y = norm_silu(kernels.norm, branch)
        inner = _conv(kernels, bottleneck.cv1, y)
        branch = _branch(kernels, bottleneck.cv2, inner, y if bottleneck.add else None)
    return _conv(kernels, block.cv3, norm_silu(kernels.norm, branch, side))


def _sppf(kernels: Any, block: Any, x: Tensor) -> Tensor:
    return _conv(kernels, block.cv2, kernels.pool_and_join(block, _conv(kernels, block.cv1, x)))


def _stem(kernels: Any, over_blocks: padding.Conv2d, block: Any, images: Tensor) -> Tensor:
    """The 6x6 stride-2 convolution of 3 channels, as the 3x3 one over 2x2 blocks that it equals."""
    if torch.is_autocast_enabled(images.device.type):
        images = images.to(torch.get_autocast_dtype(images.device.type))
    x = kernels.convolve(over_blocks, kernels.image_blocks(images), to_blocks(block.conv.weight))
    return block.act(block.bn(x)) if kernels.norm is None else norm_silu(kernels.norm, Branch(x, block.bn))
