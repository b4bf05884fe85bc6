"""Winograd's algorithm (Lavin and Gray 2016) along one axis of a 3-tap convolution, at stride 1 or 2.

A tile of outputs is `outputs @ ((taps @ weights) * (inputs @ window))`, with fewer products than the plain
sum has: 6 for 12 at stride 1, and 9 for 12 at stride 2, where the even and odd pixels are filtered apart.
In two dimensions the matrices apply along both axes, and the savings multiply.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

TAPS = 3
POINTS = (0, 1, -1, 2, -2)  # where the polynomials are evaluated, besides infinity

Coefficients = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Algorithm:
    inputs: Coefficients  # [products, pixels of a window]
    taps: Coefficients  # [products, 3]
    outputs: Coefficients  # [pixels of a tile, products]
    origin: int  # the first tile's window starts at this input pixel
    step: int  # input pixels from one window to the next

    @property
    def products(self) -> int:
        return len(self.inputs)

    @property
    def tile(self) -> int:
        return len(self.outputs)


def transposed(matrix: Coefficients) -> Coefficients:
    return tuple(zip(*matrix, strict=True))


@cache
def for_output(tile: int, stride: int, before: int) -> Algorithm:
    """The convolution itself, with `before` pixels of padding: `tile` outputs at a time."""
    filters = [
        (range(tile), list(range(phase, TAPS, stride)), phase - before, stride) for phase in range(stride)
    ]
    return _joined(filters, tile, tile * stride)


@cache
def for_input_gradient(tile: int, stride: int, before: int) -> Algorithm:
    """From `tile` of that convolution's output gradients to `tile * stride` of its input's."""
    filters = []
    for phase in range(stride):
        taps = [tap for tap in reversed(range(TAPS)) if (phase + before - tap) % stride == 0]
        filters.append((range(phase, tile * stride, stride), taps, (phase + before - taps[0]) // stride, 1))
    return _joined(filters, tile * stride, tile)


def _joined(filters: list[tuple[range, list[int], int, int]], tile: int, step: int) -> Algorithm:
    """Several stride-1 filters as one algorithm.

    Each is the outputs that it adds to, its taps, its first input pixel, and the distance to its next.
    """
    origin = min(first for _, _, first, _ in filters)
    last = max(first + (len(outputs) + len(taps) - 2) * spacing for outputs, taps, first, spacing in filters)
    parts = []
    for outputs, taps, first, spacing in filters:
        from_inputs, from_taps, to_outputs = _toom_cook(len(outputs), len(taps))
        pixels = np.eye(last + 1 - origin)[first - origin + spacing * np.arange(len(from_inputs))]
        parts.append(
            (from_inputs @ pixels, from_taps @ np.eye(TAPS)[taps], to_outputs @ np.eye(tile)[outputs])
        )
    joined = [tuple(map(tuple, np.vstack(matrices).tolist())) for matrices in zip(*parts, strict=True)]
    return Algorithm(joined[0], joined[1], transposed(joined[2]), origin, step)


def _toom_cook(outputs: int, taps: int) -> tuple[np.ndarray, ...]:
    """A stride-1 filter's three matrices, each with a row per product."""
    products = outputs + taps - 1
    if taps == 1:
        return np.eye(products), np.ones((products, 1)), np.eye(products)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack((np.vander(POINTS[: products - 1], terms, increasing=True), np.eye(terms)[-1]))

    # Small whole numbers cost least, so the fractions move to the taps, which are transformed only once.
    interpolation = np.linalg.inv(evaluation(products)).T
    scale = np.array([[row[np.abs(row) > 1e-9][-1]] for row in interpolation])
    return (interpolation / scale).round(), evaluation(taps) * scale, evaluation(outputs)
