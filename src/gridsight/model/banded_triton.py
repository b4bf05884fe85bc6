"""`convolve_plain` for layers of few channels, where cuDNN takes up to five times what their memory does.

See `banded.py`. A program keeps its part of the matrix on the chip, and walks through tiles of 8x8 cells.
"""

# mypy: allow-untyped-defs

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gridsight import padding
from gridsight.model import banded
from gridsight.model.banded import SLAB, Band, Layer, Patch, choose_band, weight_numbers
from gridsight.model.fused import convolve_plain
from gridsight.padding.routes import setting_amounts
from gridsight.using_triton import FUSED, blocks, device_table, multiprocessors

VECTOR, SIDE = tl.constexpr(banded.VECTOR), tl.constexpr(8)
HOPPER = (9, 0)
MOST_INPUTS = 32  # channels; from 64 on, cuDNN is as fast
# By the size of a source patch: warps, tiles in flight, and programs on each multiprocessor.
MULTIPLYING = {128: (4, 3, 3), 256: (4, 2, 2), 512: (4, 2, 1)}
CORRELATING, CORRELATED_VALUES = (4, 2, 2), 256
SIZES = ["source_lines", "source_vectors", "target_lines", "target_vectors", "down", "across", "tiles"]


@triton.jit
def _number(patch, place):
    return tl.load(patch + place).to(tl.int32)


@triton.jit
def _first_tile(patch, first, VALUES: tl.constexpr):
    """Line and vector of each cell's values in the first tile, and the steps from one tile to the next."""
    cell = tl.arange(0, SIDE * SIDE)[:, None]
    vector = (tl.arange(0, VALUES)[None, :] + first) // VECTOR
    line, along = vector // _number(patch, 4), vector % _number(patch, 4)
    line = tl.where(line < _number(patch, 1), line + _number(patch, 0), -(2**28))  # padding lies off the map
    down, across = _number(patch, 2), _number(patch, 5)
    return cell // SIDE * down + line, cell % SIDE * across + (along + _number(patch, 3)), down, across


@triton.jit
def _locate(start, lines, vectors, first_tile, tile, down, across):
    """The addresses of a tile's values, and which of them lie on the map."""
    y, x, line_step, vector_step = first_tile
    y += tile // across % down * SIDE * line_step
    x += tile % across * SIDE * vector_step
    image = start + (tile // across // down).to(tl.int64) * lines * vectors * VECTOR
    place = (y * vectors + x) * VECTOR + tl.arange(0, y.shape[1])[None, :] % VECTOR
    return image + place, (y.to(tl.uint32) < lines.to(tl.uint32)) & (x.to(tl.uint32) < vectors.to(tl.uint32))


@triton.jit(do_not_specialize=SIZES)
def _multiply(
    matrix, source, source_lines, source_vectors, target, target_lines, target_vectors, patches, down, across,
    tiles, READ: tl.constexpr, WRITTEN: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * WRITTEN
    columns = first + tl.arange(0, WRITTEN)[None, :]
    weights = tl.load(matrix + tl.arange(0, READ)[:, None] * (tl.num_programs(0) * WRITTEN) + columns)
    reading, writing = _first_tile(patches, 0, READ), _first_tile(patches + 6, first, WRITTEN)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        place, inside = _locate(source, source_lines, source_vectors, reading, tile, down, across)
        products = tl.dot(tl.load(place, inside, 0.0), weights)
        own_place, own = _locate(target, target_lines, target_vectors, writing, tile, down, across)
        tl.store(own_place, products, own)


@triton.jit(do_not_specialize=SIZES)
def _correlate(
    partial, source, source_lines, source_vectors, target, target_lines, target_vectors, patches, down,
    across, tiles, READ: tl.constexpr, WRITTEN: tl.constexpr,
):  # fmt: skip
    """A share of the matrix's gradient, into `partial` `[shares, target values, source values]`."""
    first, first_read = tl.program_id(0) * WRITTEN, tl.program_id(1) * READ
    reading, writing = _first_tile(patches, first_read, READ), _first_tile(patches + 6, first, WRITTEN)
    total = tl.zeros((WRITTEN, READ), tl.float32)
    for tile in range(tl.program_id(2), tiles, tl.num_programs(2)):
        place, inside = _locate(source, source_lines, source_vectors, reading, tile, down, across)
        own_place, own = _locate(target, target_lines, target_vectors, writing, tile, down, across)
        total = tl.dot(tl.trans(tl.load(own_place, own, 0.0)), tl.load(place, inside, 0.0), total)
    row = tl.program_id(2) * tl.num_programs(0) * WRITTEN + first + tl.arange(0, WRITTEN)[:, None]
    tl.store(partial + row * (tl.num_programs(1) * READ) + first_read + tl.arange(0, READ)[None, :], total)


@cache
def _unfolding(band: Band, device: torch.device) -> tuple[Tensor, Tensor]:
    """Which weight each entry of the matrix takes, and whether it takes one."""
    numbers = weight_numbers(band)
    return torch.from_numpy(numbers.clip(0)).to(device), torch.from_numpy(numbers >= 0).to(device)


@cache
def _folding(band: Band, device: torch.device) -> Tensor:
    """`[outputs, kernel, kernel, inputs, copies]`: where each weight stands in `_correlate`'s sums."""
    layer, numbers = band.layer, weight_numbers(band).T
    numbers = np.pad(
        numbers, ((0, 0), (0, -numbers.shape[1] % CORRELATED_VALUES)), constant_values=-1
    ).ravel()
    places = np.argsort(numbers, kind="stable")[(numbers < 0).sum() :]
    places = places.reshape(layer.outputs, layer.inputs, layer.kernel, layer.kernel, -1)
    return torch.from_numpy(np.moveaxis(places, 1, 3).copy()).to(device)


def _arguments(band: Band, source: Tensor, target: Tensor) -> tuple[Any, ...]:
    """What both kernels take. The last is the count of tiles."""
    maps = [(x, x.shape[2], x.shape[3] * x.shape[1] // banded.VECTOR) for x in (source, target)]
    down, across = (
        blocks(size, SIDE.value * axis.step) for size, axis in zip(maps[1][1:], band.target, strict=True)
    )
    patches = device_table(_numbers(band.source) + _numbers(band.target), source.device)
    return *maps[0], *maps[1], patches, down, across, len(source) * down * across


def _numbers(patch: Patch) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, patch))


def _shares(tiles: int, slabs: int, per_multiprocessor: int, device: torch.device) -> int:
    return min(tiles, max(multiprocessors(device) * per_multiprocessor // slabs, 1))


def _apply(band: Band, source: Tensor, weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    target = torch.empty(shape, dtype=source.dtype, device=source.device, memory_format=torch.channels_last)
    numbers, present = _unfolding(band, source.device)
    matrix = torch.mul(weight.take(numbers), present, out=source.new_empty(band.shape))
    arguments, (read, written) = _arguments(band, source, target), band.shape
    warps, stages, resident = MULTIPLYING[read]
    grid = (written // SLAB, _shares(arguments[-1], written // SLAB, resident, source.device))
    _multiply[grid](matrix, *arguments, read, SLAB, num_warps=warps, num_stages=stages, **FUSED)
    return target


def _weight_gradient(band: Band, x: Tensor, given: Tensor) -> Tensor:
    arguments, (warps, stages, resident) = _arguments(band, x, given), CORRELATING
    slabs = band.shape[1] // SLAB, blocks(band.shape[0], CORRELATED_VALUES)
    shares = _shares(arguments[-1], slabs[0] * slabs[1], resident, x.device)
    partial = x.new_empty((shares, slabs[0] * SLAB * slabs[1] * CORRELATED_VALUES), dtype=torch.float32)
    _correlate[(*slabs, shares)](
        partial, *arguments, CORRELATED_VALUES, SLAB, num_warps=warps, num_stages=stages, **FUSED
    )
    return partial.sum(0).take(_folding(band, x.device)).sum(4).permute(0, 3, 1, 2)


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _Banded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bands: list[Band], shape: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.bands = bands
        return _apply(bands[0], x, weight, shape)

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), given = ctx.saved_tensors, _dense(given)
        weight_gradient = _weight_gradient(ctx.bands[0], x, given) if ctx.needs_input_grad[1] else None
        shape = x.shape
        del x  # if it was made again for the line above, its gradient can take its place
        x_gradient = _apply(ctx.bands[1], given, weight, shape) if ctx.needs_input_grad[0] else None
        return x_gradient, weight_gradient, None, None


def suits(device: torch.device) -> bool:
    """Whether this is the kind of GPU that the tiles were sized for, or the interpreter."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device) == HOPPER


def convolve(
    layer: padding.Conv2d, x: Tensor, weight: Tensor, otherwise: Callable[..., Tensor] = convolve_plain
) -> Tensor:
    """As `convolve_plain`. `otherwise` serves for the layers that these kernels would not speed up."""
    (outputs, inputs, kernel, _), kind = weight.shape, x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    if inputs > MOST_INPUTS or kernel == 1 or layer.groups > 1 or dtype.itemsize > 2:
        return otherwise(layer, x, weight)
    amounts = setting_amounts(layer.padding, layer.windows(), x.shape[2:])
    axes = zip(layer.windows(), x.shape[2:], amounts.pads, strict=True)
    size = [window.output(side, pads) for window, side, pads in axes]
    about = Layer(inputs, outputs, kernel, layer.stride[0], amounts.before)
    bands = [choose_band(about, backward) for backward in (False, True)[: 1 + x.requires_grad]]
    if None in bands or x.shape[3] * inputs % banded.VECTOR or size[1] * outputs % banded.VECTOR:
        return otherwise(layer, x, weight)
    return _Banded.apply(_dense(x.to(dtype)), weight, bands, (len(x), outputs, *size))
