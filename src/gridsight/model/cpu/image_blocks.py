"""The CPU kernel of `fused.to_blocks`, for images."""

from torch import Tensor

from gridsight.model.cpu.compiling import Kernel
from gridsight.model.cpu.tracing import Array, Code
from gridsight.model.fused import STEM_CHANNELS

PAIR = 6  # the values of two neighbouring pixels


def _copy_row(code: Code, pairs: Array, blocks: Array) -> None:
    for column in code.range(0, blocks.shape[1]):
        block = blocks[code.task, column]
        block.store(code.zeros(STEM_CHANNELS))
        for line in range(2):
            (block + line * PAIR).store(pairs[2 * code.task + line, column].load(PAIR))


_copy = Kernel(_copy_row)


def to_blocks(images: Tensor) -> Tensor:
    """It passes no gradient to `images`."""
    count, _, height, width = images.shape
    pairs = images.permute(0, 2, 3, 1).contiguous().view(count * height, width // 2, PAIR)
    blocks = images.new_empty(count, height // 2, width // 2, STEM_CHANNELS)
    _copy(count * height // 2, pairs=pairs, blocks=blocks.flatten(0, 1))
    return blocks.permute(0, 3, 1, 2)
