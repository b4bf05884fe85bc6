"""The CPU kernels of `norm_silu`.

Sums are taken over blocks of rows whatever the number of threads, so they come out the same with any.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from gridsight.model.cpu.compiling import Kernel
from gridsight.model.cpu.tracing import LANES, Array, Code, Value, Variable
from gridsight.model.norm_silu import NormKernels

BLOCK_FLOATS = 2**15
ROWS_AT_ONCE = 8  # few enough that the memory is still read nearly in order
ROUNDING = 1.5 * 2**23 + 127  # adding it rounds to a whole number, and leaves an exponent in the lowest bits
# 2 ** x from -0.5 to 0.5, highest power first.
POWER_OF_TWO = (0.0013400432, 0.0096760371, 0.0555032721, 0.2402210737, 0.6931471880, 1.0000000755)


def sigmoid(z: Value) -> Value:
    """To about 2e-7."""
    power = (z * -math.log2(math.e)).at_least(-40.0).at_most(40.0)
    rounded = power + ROUNDING
    rest = power - (rounded - ROUNDING)
    result = rest * POWER_OF_TWO[0] + POWER_OF_TWO[1]
    for coefficient in POWER_OF_TWO[2:]:
        result = result * rest + coefficient
    return 1.0 / (result * rounded.low_bits_as_exponent() + 1.0)


def _columns(code: Code, x: Array, block: Value, lanes: int) -> Iterator[tuple[Value, Iterator[Value]]]:
    """A block of `x` in short columns, each a vector wide: its first channel, and a loop over its rows."""
    rows, channels = x.shape
    end = (block + 1) * rows // code.tasks
    for first in code.range(block * rows // code.tasks, end, ROWS_AT_ONCE):
        for channel in code.range(0, channels, lanes):
            yield channel, code.range(first, (first + ROWS_AT_ONCE).at_most(end))


def _latest_first(code: Code) -> Value:
    """A block for this task. The stage before has left the last ones in the cache."""
    return code.tasks - 1 - code.task


def _sum_block(
    code: Code, x: Array, sums: Array, lanes: int, terms: Callable[[Value, Value], Sequence[Value]]
) -> None:
    """Sum the two `terms(row, channel)` of this task's block into its part of `sums`, `[blocks, 2, C]`."""
    for channel in code.range(0, 2 * x.shape[1], lanes):
        (sums[code.task] + channel).store(code.zeros(lanes))
    for channel, rows in _columns(code, x, code.task, lanes):
        totals = [Variable(code.zeros(lanes)) for _ in range(2)]
        for row in rows:
            for total, term in zip(totals, terms(row, channel), strict=True):
                total.value += term
        for kind, total in enumerate(totals):
            (sums[code.task, kind] + channel).add(total.value)


def _totals(code: Code, sums: Array, channel: Value, lanes: int) -> list[Value]:
    totals = [Variable(code.zeros(lanes)) for _ in range(2)]
    for block in code.range(0, sums.shape[0]):
        for kind, total in enumerate(totals):
            total.value += sums[block, kind, channel].load(lanes)
    return [total.value for total in totals]


def _read(table: Array, channel: Value, lanes: int) -> list[Value]:
    """Some channels' entries in `[4, C]`."""
    return [(table[row] + channel).load(lanes) for row in range(4)]


def _write(table: Array, channel: Value, *entries: Value) -> None:
    for row, entry in enumerate(entries):
        (table[row] + channel).store(entry)


def _sum_moments(code: Code, x: Array, sums: Array, lanes: int) -> None:
    def terms(row: Value, channel: Value) -> tuple[Value, Value]:
        # Measured from the first row, so that a large mean does not cancel a small variance away.
        centred = (x[row] + channel).load(lanes) - (x[0] + channel).load(lanes)
        return centred, centred * centred

    _sum_block(code, x, sums, lanes, terms)


def _find_statistics(
    code: Code,
    x: Array,
    sums: Array,
    statistics: Array,
    weight: Array,
    bias: Array,
    running_mean: Array,
    running_var: Array,
    momentum: Value,
    epsilon: Value,
    lanes: int,
) -> None:
    rows, channels = x.shape
    for channel in code.range(0, channels, lanes):
        from_first, squares = (total / rows for total in _totals(code, sums, channel, lanes))
        mean = x[0, channel].load(lanes) + from_first
        variance = (squares - from_first * from_first).at_least(0.0)
        unbiased = variance * rows / (rows - 1).at_least(1)
        for running, value in ((running_mean[channel], mean), (running_var[channel], unbiased)):
            running.add(momentum * (value - running.load(lanes)))
        inverse_deviation = 1.0 / (variance + epsilon).sqrt()
        scale = weight[channel].load(lanes) * inverse_deviation
        _write(statistics, channel, mean, inverse_deviation, scale, bias[channel].load(lanes) - mean * scale)


def _activate(
    code: Code, x: Array, shortcut: Array, out: Array, statistics: Array, lanes: int, add: bool
) -> None:
    for channel, rows in _columns(code, x, _latest_first(code), lanes):
        _, _, scale, shift = _read(statistics, channel, lanes)
        for row in rows:
            z = (x[row] + channel).load(lanes) * scale + shift
            y = z * sigmoid(z)
            (out[row] + channel).store(y + (shortcut[row] + channel).load(lanes) if add else y)


def _through_silu(
    code: Code, x: Array, given: Array, out: Array, statistics: Array, sums: Array, lanes: int
) -> None:
    def terms(row: Value, channel: Value) -> tuple[Value, Value]:
        mean, _, scale, shift = _read(statistics, channel, lanes)
        value = (x[row] + channel).load(lanes)
        z = value * scale + shift
        gate = sigmoid(z)
        gradient = (given[row] + channel).load(lanes) * gate * (z * (1.0 - gate) + 1.0)
        (out[row] + channel).store(gradient)
        return gradient * (value - mean), gradient

    _sum_block(code, x, sums, lanes, terms)


def _find_corrections(
    code: Code, x: Array, sums: Array, statistics: Array, corrections: Array, lanes: int
) -> None:
    """These are the weight's and the bias's gradients, then a slope and an offset for `_through_norm`."""
    rows, channels = x.shape
    for channel in code.range(0, channels, lanes):
        mean, inverse_deviation, scale, _ = _read(statistics, channel, lanes)
        products, bias_gradient = _totals(code, sums, channel, lanes)
        weight_gradient = products * inverse_deviation
        slope = scale * weight_gradient * inverse_deviation / rows
        offset = scale * bias_gradient / rows - slope * mean
        _write(corrections, channel, weight_gradient, bias_gradient, slope, offset)


def _through_norm(
    code: Code, x: Array, out: Array, statistics: Array, corrections: Array, lanes: int
) -> None:
    for channel, rows in _columns(code, x, _latest_first(code), lanes):
        _, _, scale, _ = _read(statistics, channel, lanes)
        _, _, slope, offset = _read(corrections, channel, lanes)
        for row in rows:
            gradient = out[row] + channel
            gradient.store(gradient.load(lanes) * scale - ((x[row] + channel).load(lanes) * slope + offset))


_forward = Kernel(_sum_moments, _find_statistics, _activate)
_backward = Kernel(_through_silu, _find_corrections, _through_norm)


def _layout(x: Tensor) -> tuple[int, int, int]:
    """Channels, blocks, and the widest vector that divides the channels."""
    rows, channels = x.shape
    return channels, -(-rows * channels // BLOCK_FLOATS), math.gcd(channels, LANES)


def forward(
    x: Tensor,
    shortcut: Tensor | None,
    out: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    epsilon: float,
) -> Tensor:
    channels, blocks, lanes = _layout(x)
    statistics = x.new_empty(4, channels)
    _forward(
        blocks,
        1,
        blocks,
        x=x,
        shortcut=x if shortcut is None else shortcut,
        out=out,
        sums=x.new_empty(blocks, 2, channels),
        statistics=statistics,
        weight=weight,
        bias=bias,
        running_mean=running_mean,
        running_var=running_var,
        momentum=float(momentum),
        epsilon=float(epsilon),
        lanes=lanes,
        add=shortcut is not None,
    )
    return statistics


def backward(x: Tensor, out_gradient: Tensor, x_gradient: Tensor, statistics: Tensor) -> Tensor:
    channels, blocks, lanes = _layout(x)
    corrections = x.new_empty(4, channels)
    _backward(
        blocks,
        1,
        blocks,
        x=x,
        given=out_gradient,
        out=x_gradient,
        sums=x.new_empty(blocks, 2, channels),
        statistics=statistics,
        corrections=corrections,
        lanes=lanes,
    )
    return corrections[:2]


KERNELS = NormKernels(forward, backward)
