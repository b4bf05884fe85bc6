"""The matrix product inside every convolution kernel."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from gridsight.model.cpu.compiling import processor, routine
from gridsight.model.cpu.tracing import LANES, Code, Pointer, Value, Variable

ROWS = 6  # whose sums stay in registers together: they take 12 of AVX2's 16
CACHED_FLOATS = 2**15  # how much of the right matrix all rows use before the next part is fetched


class Matrix(NamedTuple):
    """Strides count floats. In the right matrix and the result, `across` leads to the next 16 columns."""

    start: Pointer
    down: Value | int
    across: Value | int = LANES


def left_rows(start: Pointer, stride: Value) -> Matrix:
    return Matrix(start, stride, 1)


def left_columns(start: Pointer, stride: Value) -> Matrix:
    """The transpose of `left_rows`."""
    return Matrix(start, 1, stride)


def right_panels(start: Pointer, depth: Value) -> Matrix:
    """What `in_panels` made."""
    return Matrix(start, LANES, depth * LANES)


def multiply(
    left: Matrix, right: Matrix, out: Matrix, rows: Value, depth: Value, columns: Value, add: Value | int = 0
) -> None:
    """`out = left @ right`, or `+=` where `add` is above 0. `columns` is a multiple of 16."""
    sizes = rows, depth, columns
    out.start.code.call(_multiply(panels_at_once()), *left, *right, out.start, out.down, *sizes, add)


def panels_at_once() -> tuple[int, ...]:
    """AVX-512 has registers for the sums of four panels of 16 columns; AVX2 and NEON for one."""
    return (4, 2, 1) if processor()[1].get("avx512f") else (1,)


def in_panels(weight: Tensor) -> Tensor:
    """`[columns, depth, ...]` as `[columns / 16, ..., depth, 16]`, the order in which `multiply` reads."""
    return weight.unflatten(0, (-1, LANES)).movedim((2, 1), (-2, -1)).contiguous()


@routine
def _multiply(
    code: Code,
    left: Pointer,
    left_down: Value,
    left_across: Value,
    right: Pointer,
    right_down: Value,
    right_across: Value,
    out: Pointer,
    out_down: Value,
    rows: Value,
    depth: Value,
    columns: Value,
    add: Value,
    widths: tuple[int, ...],
) -> None:
    def block(row: Value, height: int, panel: Value, width: int) -> None:
        sums = [[Variable(code.zeros()) for _ in range(width)] for _ in range(height)]
        for step in code.range(0, depth):
            line, column = right + step * right_down, left + row * left_down + step * left_across
            vectors = [(line + (panel + offset) * right_across).load() for offset in range(width)]
            for offset, totals in enumerate(sums):
                factor = (column + offset * left_down).scalar()
                for total, vector in zip(totals, vectors, strict=True):
                    total.value += factor * vector
        results = [
            (out + (row + down) * out_down + (panel + across) * LANES, total)
            for down, totals in enumerate(sums)
            for across, total in enumerate(totals)
        ]
        with code.when(add > 0):
            for place, total in results:
                total.value += place.load()
        for place, total in results:
            place.store(total.value)

    panels = columns // LANES
    together = (CACHED_FLOATS // (LANES * widths[0]) // depth).at_least(1) * widths[0]
    # Two rows at a time keep the multipliers waiting, so 8 rows go as 4 and 4.
    sixes = code.where((rows % ROWS < 3) & (rows % ROWS > 1) & (rows > ROWS), rows - 8, rows)
    for first in code.range(0, panels, together):
        rows_done = Variable(rows * 0)
        for height in (ROWS, 4, 1):
            for row in _runs(rows_done, sixes if height == ROWS else rows, height):
                panels_done = Variable(first)
                for width in widths:
                    for panel in _runs(panels_done, (first + together).at_most(panels), width):
                        block(row, height, panel, width)


def _runs(done: Variable, end: Value, size: int) -> Iterator[Value]:
    """The starts of as many runs of `size` as fit between `done`, which moves past them, and `end`."""
    for start in end.code.range(done.value, end - (size - 1), size):
        yield start
        done.value = start + size
