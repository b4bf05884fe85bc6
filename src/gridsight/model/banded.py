"""A convolution of few channels, laid out as one product with a banded matrix.

Tensor cores want 64 or more values on each side, and a pixel of the first layers has 3 to 32. So the work is
cut into cells of several pixels. A cell reads one patch of the source map, multiplies it by a matrix that
holds each weight once for each of its pixels, and writes one patch of the target map. The input's gradient
is the same product from the output's side.

A map here is channels-last, and each of its lines is a run of `width * channels` values.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

VECTOR = 8  # values; patches start and end on whole vectors, which a GPU moves in one instruction
SLAB = 64  # target values that one program computes
SOURCE_SIZES = (128, 256, 512)  # a source patch is padded to one of these; each is a kernel to compile


class Axis(NamedTuple):
    """Cell `i` covers `size` places from `start + i * step`."""

    start: int
    size: int
    step: int


class Patch(NamedTuple):
    lines: Axis
    vectors: Axis  # along a line

    @property
    def values(self) -> int:
        return self.lines.size * self.vectors.size * VECTOR


class Layer(NamedTuple):
    """A square convolution."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    before: tuple[int, ...]  # pixels of padding above, and to the left


class Band(NamedTuple):
    layer: Layer
    backward: bool  # from the output's gradient to the input's
    source: Patch
    target: Patch

    @property
    def shape(self) -> tuple[int, int]:
        """Of its matrix: source by target values, both padded."""
        padded = next(size for size in SOURCE_SIZES if size >= self.source.values)
        return padded, -(-self.target.values // SLAB) * SLAB


@cache
def choose_band(layer: Layer, backward: bool) -> Band | None:
    """The band with the fewest products a pixel, if any is small enough."""

    def cost(band: Band) -> tuple[float, int]:
        return np.prod(band.shape) / band.target.values, band.shape[1]

    return min(_bands(layer, backward), key=cost, default=None)


def _bands(layer: Layer, backward: bool) -> Iterator[Band]:
    for cell in product((1, 2), (1, 2, 4, 8)):
        (down, across), (own_down, own_across) = zip(
            *(_axes(layer, axis, pixels, backward) for axis, pixels in enumerate(cell)), strict=True
        )
        read, written = (layer.outputs, layer.inputs) if backward else (layer.inputs, layer.outputs)
        if across.step * read % VECTOR == 0 and own_across.step * written % VECTOR == 0:
            source = Patch(down, _in_vectors(across, read))
            if source.values <= SOURCE_SIZES[-1]:
                yield Band(layer, backward, source, Patch(own_down, _in_vectors(own_across, written)))


def _axes(layer: Layer, axis: int, pixels: int, backward: bool) -> tuple[Axis, Axis]:
    """The source's and the target's pixels, for cells of this many of the convolution's output."""
    stride, before = layer.stride, layer.before[axis]
    if not backward:
        return Axis(-before, (pixels - 1) * stride + layer.kernel, pixels * stride), Axis(0, pixels, pixels)
    first, last = -((layer.kernel - 1 - before) // stride), (pixels * stride - 1 + before) // stride
    return Axis(first, last + 1 - first, pixels), Axis(0, pixels * stride, pixels * stride)


def _in_vectors(pixels: Axis, channels: int) -> Axis:
    start, end = pixels.start * channels // VECTOR, -(-(pixels.start + pixels.size) * channels // VECTOR)
    return Axis(start, end - start, pixels.step * channels // VECTOR)


def weight_numbers(band: Band) -> np.ndarray:
    """The band's matrix, as places in the flattened `[outputs, inputs, kernel, kernel]`; -1 stands for 0."""
    layer = band.layer
    of_input, of_output = (band.target, band.source) if band.backward else (band.source, band.target)
    y, x, read = (each[:, None] for each in _places(of_input, layer.inputs))
    own_y, own_x, written = _places(of_output, layer.outputs)
    row, column = y - own_y * layer.stride + layer.before[0], x - own_x * layer.stride + layer.before[1]
    reached = (np.minimum(row, column) >= 0) & (np.maximum(row, column) < layer.kernel)
    number = ((written * layer.inputs + read) * layer.kernel + row) * layer.kernel + column
    numbers = np.full(band.shape, -1)
    numbers[: band.source.values, : band.target.values] = np.where(reached, number, -1).transpose(
        (1, 0) if band.backward else (0, 1)
    )
    return numbers


def _places(patch: Patch, channels: int) -> tuple[np.ndarray, ...]:
    """The line, pixel and channel of each value in the first cell's patch."""
    line, along = np.divmod(np.arange(patch.values), patch.vectors.size * VECTOR)
    return line + patch.lines.start, *np.divmod(along + patch.vectors.start * VECTOR, channels)
