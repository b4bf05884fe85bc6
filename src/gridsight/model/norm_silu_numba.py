"""The CPU kernels of `norm_silu`, in float32.

Work is cut into blocks of rows whatever the number of threads, so sums come out the same on any machine
of one kind. Indices are unsigned, as a test for negative ones would keep the loops from being vectorised.
"""

from typing import Any

import numba
import numpy as np
import torch
from numba import float32, prange, uint64
from torch import Tensor

from gridsight.model.norm_silu import NormKernels

BLOCK_ELEMENTS = 16384
# Not the whole of `fastmath`: a NaN has to stay a NaN, so that the trainer can see it.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "nsz", "arcp"}, "error_model": "numpy", "cache": True}
# Inner loops are never called from Python and allocate nothing, so they compile without the code for that.
_BARE: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Only `prange` runs on several threads; looking for other parallel work would slow compiling down.
_NOT_PRANGE = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "fusion")


def _inner(function: Any) -> Any:
    return numba.njit(**_BARE, **_OPTIONS)(function)


def _outer(function: Any) -> Any:
    parallel: Any = dict.fromkeys(_NOT_PRANGE, False)
    return numba.njit(parallel=parallel, **_OPTIONS)(function)


@_inner
def _sigmoid(z: Any) -> Any:
    """To about 2e-7. The library's `exp` is a call, which would stop vectorisation."""
    power = min(max(z * float32(-1.4426950408889634), float32(-40)), float32(40))
    whole = np.rint(power)
    rest = power - whole
    # 2 ** rest, by a polynomial fitted on -0.5 to 0.5; 2 ** whole is written into a float's exponent.
    low = float32(0.0013400432) * rest + float32(0.0096760371)
    low = ((low * rest + float32(0.0555032721)) * rest + float32(0.2402210737)) * rest + float32(0.6931471880)
    high = np.int32((np.int32(whole) + 127) << 23).view(np.float32)
    return float32(1) / (float32(1) + (low * rest + float32(1.0000000755)) * high)


@_inner
def _add_moments(x: Any, stride: int, rows: Any, sums: Any, squares: Any) -> None:
    # Measured from the first row, so that a large mean does not cancel a small variance away.
    for row in range(*rows):
        at = uint64(row * stride)
        for channel in range(uint64(len(sums))):
            centred = x[at + channel] - x[channel]
            sums[channel] += centred
            squares[channel] += centred * centred


@_inner
def _activate(x: Any, shortcut: Any, out: Any, strides: Any, rows: Any, scale: Any, shift: Any) -> None:
    for row in range(*rows):
        at, added, to = uint64(row * strides[0]), uint64(row * strides[1]), uint64(row * strides[2])
        for channel in range(uint64(len(scale))):
            z = x[at + channel] * scale[channel] + shift[channel]
            out[to + channel] = z * _sigmoid(z) + shortcut[added + channel]


@_inner
def _through_silu(x: Any, given: Any, out: Any, strides: Any, rows: Any, scale: Any, shift: Any) -> None:
    for row in range(*rows):
        at, source, to = uint64(row * strides[0]), uint64(row * strides[1]), uint64(row * strides[2])
        for channel in range(uint64(len(scale))):
            z = x[at + channel] * scale[channel] + shift[channel]
            sigmoid = _sigmoid(z)
            out[to + channel] = given[source + channel] * sigmoid * (float32(1) + z * (float32(1) - sigmoid))


@_inner
def _add_products(
    x: Any, gradient: Any, strides: Any, rows: Any, mean: Any, products: Any, sums: Any
) -> None:
    for row in range(*rows):
        at, to = uint64(row * strides[0]), uint64(row * strides[2])
        for channel in range(uint64(len(mean))):
            value = gradient[to + channel]
            products[channel] += value * (x[at + channel] - mean[channel])
            sums[channel] += value


@_inner
def _through_norm(
    x: Any, gradient: Any, strides: Any, rows: Any, scale: Any, slope: Any, offset: Any
) -> None:
    for row in range(*rows):
        at, to = uint64(row * strides[0]), uint64(row * strides[2])
        for channel in range(uint64(len(scale))):
            correction = x[at + channel] * slope[channel] + offset[channel]
            gradient[to + channel] = gradient[to + channel] * scale[channel] - correction


@_inner
def _block_rows(block: int, blocks: int, rows: int) -> Any:
    return np.int64(block) * rows // blocks, (np.int64(block) + 1) * rows // blocks


@_inner
def _total(partial: Any, kind: int, channel: int) -> float:
    total = 0.0
    for block in range(len(partial)):
        total += partial[block, kind, channel]
    return total


@_outer
def _forward(
    x: Any,
    shortcut: Any,
    out: Any,
    strides: Any,
    rows: int,
    partial: Any,
    norm: Any,
    momentum: float,
    epsilon: float,
    scratch: Any,
) -> None:
    weight, bias, running_mean, running_var = norm
    means, inverse_deviations, scale, shift = scratch[0], scratch[1], scratch[2], scratch[3]
    blocks = len(partial)
    x_stride, shortcut_stride, out_stride = strides
    for block in prange(blocks):
        _add_moments(x, x_stride, _block_rows(block, blocks, rows), partial[block, 0], partial[block, 1])
    for channel in range(len(weight)):
        from_first = _total(partial, 0, channel) / rows
        mean = x[channel] + from_first
        variance = abs(_total(partial, 1, channel) / rows - from_first * from_first)
        running_mean[channel] += momentum * (mean - running_mean[channel])
        running_var[channel] += momentum * (variance * rows / max(rows - 1, 1) - running_var[channel])
        means[channel], inverse_deviations[channel] = mean, 1 / np.sqrt(variance + epsilon)
        scale[channel] = weight[channel] * inverse_deviations[channel]
        shift[channel] = bias[channel] - means[channel] * scale[channel]
    for block in prange(blocks):
        _activate(
            x,
            shortcut,
            out,
            (x_stride, shortcut_stride, out_stride),
            _block_rows(block, blocks, rows),
            scale,
            shift,
        )


@_outer
def _backward(
    x: Any, given: Any, out: Any, strides: Any, rows: int, partial: Any, statistics: Any, scratch: Any
) -> None:
    means, inverse_deviations, scale, shift = statistics[0], statistics[1], statistics[2], statistics[3]
    weight_gradient, bias_gradient, slope, offset = scratch[0], scratch[1], scratch[2], scratch[3]
    blocks = len(partial)
    for block in prange(blocks):
        part = _block_rows(block, blocks, rows)
        _through_silu(x, given, out, strides, part, scale, shift)
        _add_products(x, out, strides, part, means, partial[block, 0], partial[block, 1])
    for channel in range(len(means)):
        weight_gradient[channel] = _total(partial, 0, channel) * inverse_deviations[channel]
        bias_gradient[channel] = _total(partial, 1, channel)
        slope[channel] = scale[channel] * weight_gradient[channel] * inverse_deviations[channel] / rows
        offset[channel] = scale[channel] * bias_gradient[channel] / rows - slope[channel] * means[channel]
    for block in prange(blocks):
        _through_norm(x, out, strides, _block_rows(block, blocks, rows), scale, slope, offset)


def _arguments(*activations: Tensor) -> tuple[Any, ...]:
    """Each `[rows, C]` tensor's memory as a flat array; their row strides; rows; zeroed sums per block."""
    rows, channels = activations[0].shape
    flat = (x.as_strided(((rows - 1) * x.stride(0) + channels,), (1,)).numpy() for x in activations)
    partial = np.zeros((-(-rows * channels // BLOCK_ELEMENTS), 2, channels), np.float32)
    return *flat, tuple(x.stride(0) for x in activations), rows, partial


def forward(x: Tensor, shortcut: Tensor | None, out: Tensor, *norm: Any) -> Tensor:
    *tensors, momentum, epsilon = norm
    added = torch.zeros(x.shape[1]).expand(x.shape) if shortcut is None else shortcut
    statistics = torch.empty(4, x.shape[1])
    arrays = tuple(tensor.detach().numpy() for tensor in tensors)
    _forward(*_arguments(x, added, out), arrays, momentum, epsilon, statistics.numpy())
    return statistics


def backward(x: Tensor, out_gradient: Tensor, x_gradient: Tensor, statistics: Tensor) -> Tensor:
    scratch = torch.empty(4, x.shape[1])
    _backward(*_arguments(x, out_gradient, x_gradient), statistics.numpy(), scratch.numpy())
    return scratch[:2]


def kernels() -> NormKernels:
    # Starting Numba's threads resets OpenMP's count, which it shares with torch.
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    torch.set_num_threads(threads)
    return NormKernels(forward, backward)
