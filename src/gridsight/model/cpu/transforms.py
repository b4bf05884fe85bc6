"""Moving one tile between an image and Winograd's products: a small matrix, applied along both axes."""

from collections.abc import Sequence
from typing import NamedTuple

from gridsight.model.cpu.compiling import routine
from gridsight.model.cpu.tracing import LANES, Code, Pointer, Value
from gridsight.model.cpu.winograd import Coefficients

LARGEST_SIDE = 9  # of any of the matrices


class Window(NamedTuple):
    """A square of `channels` of a channels-last image. It may reach past the image's edges."""

    image: Pointer
    height: Value | int
    width: Value | int
    pixel_stride: Value
    top: Value | int
    left: Value | int
    channels: Value


def spare_floats(channels: int) -> int:
    """The size of a transform's `spare` memory. `zeros` needs as much."""
    return LARGEST_SIDE**2 * channels


def _combine(
    matrix: Coefficients, sources: Sequence[Pointer], places: Sequence[Pointer], at: Value, to: Value
) -> None:
    vectors = [(source + at).load() for source in sources]
    for row, place in zip(matrix, places, strict=True):
        # With a factor of 1 first, every further term is one instruction.
        terms = sorted(
            ((factor, vector) for factor, vector in zip(row, vectors, strict=True) if factor),
            key=lambda term: term[0] != 1,
        )
        total = terms[0][1] * terms[0][0]
        for factor, vector in terms[1:]:
            total += vector * factor
        (place + to).store(total)


def _inside(position: Value, size: Value) -> Value:
    return (position > -1) & (position < size)


@routine
def gather(
    code: Code,
    image: Pointer,
    height: Value,
    width: Value,
    pixel_stride: Value,
    top: Value,
    left: Value,
    channels: Value,
    products: Pointer,
    product_stride: Value,
    spare: Pointer,
    zeros: Pointer,
    matrix: Coefficients,
) -> None:
    """Write `matrix @ window @ matrix.T`, each of its entries a run of channels. Outside the image is 0."""
    count, side = len(matrix), len(matrix[0])
    first = left.at_least(0)
    rows = [
        code.where(_inside(top + row, height), image + ((top + row) * width + first) * pixel_stride, zeros)
        for row in range(side)
    ]
    halfway = [spare + (row * side + first - left) * channels for row in range(count)]
    for column in code.range(0, (left + side).at_most(width) - first):
        for channel in code.range(0, channels, LANES):
            _combine(matrix, rows, halfway, column * pixel_stride + channel, column * channels + channel)
    columns = [
        code.where(_inside(left + column, width), spare + column * channels, zeros) for column in range(side)
    ]
    places = [products + column * product_stride for column in range(count)]
    for row in code.range(0, count):
        for channel in code.range(0, channels, LANES):
            _combine(
                matrix,
                columns,
                places,
                row * side * channels + channel,
                row * count * product_stride + channel,
            )


@routine
def scatter(
    code: Code,
    image: Pointer,
    height: Value,
    width: Value,
    pixel_stride: Value,
    top: Value,
    left: Value,
    channels: Value,
    products: Pointer,
    product_stride: Value,
    spare: Pointer,
    matrix: Coefficients,
) -> None:
    """Write `matrix @ products @ matrix.T` to a window that starts in the image and has all its channels."""
    side, count = len(matrix), len(matrix[0])
    columns = [products + column * product_stride for column in range(count)]
    halfway = [spare + column * channels for column in range(side)]
    for row in code.range(0, count):
        for channel in code.range(0, channels, LANES):
            _combine(
                matrix,
                columns,
                halfway,
                row * count * product_stride + channel,
                row * side * channels + channel,
            )
    rows = [spare + row * side * channels for row in range(count)]
    # Rows past the image's end go over what has just been read.
    places = [
        code.where(top + row < height, image + ((top + row) * width + left) * pixel_stride, spare)
        for row in range(side)
    ]
    for offset in code.range(0, (width - left).at_most(side) * channels, LANES):
        _combine(matrix, rows, places, offset, offset)
