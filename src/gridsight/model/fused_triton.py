"""`fused.to_blocks` for a batch of images, in one pass over memory."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from gridsight.model.fused import STEM_CHANNELS
from gridsight.using_triton import FUSED, blocks

BLOCKS_A_PROGRAM = 256


@triton.jit(do_not_specialize=["count", "across"])
def _rearrange(pixels, out, count, across, BLOCK: tl.constexpr, CHANNELS: tl.constexpr):
    block = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    # A block is a run of 6 values in each of two rows of pixels.
    run = block.to(tl.int64) + (block // across + channel // 6) * across
    values = tl.load(pixels + run * 6 + channel % 6, (block < count) & (channel < 12), 0.0)
    tl.store(out + block.to(tl.int64) * CHANNELS + channel, values, block < count)


def to_blocks(images: Tensor) -> Tensor:
    """As its twin, for images that need no gradient."""
    batch, _, height, width = images.shape
    out = images.new_empty(batch, height // 2, width // 2, STEM_CHANNELS)
    count = out.numel() // STEM_CHANNELS
    _rearrange[(blocks(count, BLOCKS_A_PROGRAM),)](
        images.permute(0, 2, 3, 1).contiguous(),
        out,
        count,
        width // 2,
        BLOCKS_A_PROGRAM,
        STEM_CHANNELS,
        **FUSED,
    )
    return out.permute(0, 3, 1, 2)
