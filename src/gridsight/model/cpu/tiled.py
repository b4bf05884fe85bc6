"""A 3x3 convolution by Winograd's algorithm. Images are contiguous `[B, H, W, C]`, `C` a multiple of 16.

A task takes a block of tiles from the image to the products, multiplies, and goes back, all in the cache.
"""

import torch
from torch import Tensor

from gridsight.model.cpu.compiling import Kernel
from gridsight.model.cpu.product import (
    ROWS,
    Matrix,
    in_panels,
    left_columns,
    left_rows,
    multiply,
    right_panels,
)
from gridsight.model.cpu.tracing import LANES, Array, Code, Value
from gridsight.model.cpu.transforms import Window, gather, scatter, spare_floats
from gridsight.model.cpu.winograd import TAPS, Algorithm, transposed

BLOCK_FLOATS = 2**16  # a block's products, as far as the next three limits on its tiles allow
FEWEST_TILES, FEWEST_TILES_SUMMED, MOST_TILES = 24, 32, 48
WEIGHTS_AT_ONCE = 256
SLAB = 128  # filters whose gradients one task sums
TILES_A_SUM, MOST_SUMS_A_THREAD = 400, 4


def _divide_up(total: int, part: int) -> int:
    return -(-total // part)


def _tiles(image: Tensor, algorithm: Algorithm) -> tuple[int, int, int]:
    """How many cover an output: down, across, and in all."""
    images, height, width, _ = image.shape
    down, across = _divide_up(height, algorithm.tile), _divide_up(width, algorithm.tile)
    return down, across, images * down * across


def _slots(like: Tensor, *counts: int, floats: int) -> Tensor:
    """Room for matrices, an odd number of cache lines apart so that they do not evict each other."""
    return like.new_empty(*counts, (floats // LANES | 1) * LANES)


def _window(
    images: Array, tile: Value, down: Value, across: Value, step: Value, origin: Value | int
) -> Window:
    _, height, width, channels = images.shape
    top, left = tile // across % down * step + origin, tile % across * step + origin
    return Window(images[tile // across // down], height, width, channels, top, left, channels)


def _transform_weights(code: Code, panels: Array, weights: Array, spare: Array, from_taps: Value) -> None:
    size, own = panels.shape[3] * LANES, spare[code.thread]
    for part in code.range(0, size, WEIGHTS_AT_ONCE):
        taps = Window(
            panels[code.task] + part, TAPS, TAPS, size, 0, 0, (size - part).at_most(WEIGHTS_AT_ONCE)
        )
        code.call(from_taps, *taps, weights[0, code.task * size + part], weights.strides[0], own, own)


def _convolve_block(
    code: Code,
    x: Array,
    out: Array,
    weights: Array,
    slots: Array,
    spare: Array,
    zeros: Array,
    down: Value,
    across: Value,
    tile_side: Value,
    step: Value,
    origin: Value,
    from_inputs: Value,
    to_outputs: Value,
) -> None:
    channels, width, tiles = x.shape[3], out.shape[3], x.shape[0] * down * across
    first, end = (groups * ROWS for groups in code.share((tiles + ROWS - 1) // ROWS))
    count, thread, slot = end.at_most(tiles) - first, code.thread, slots.strides[1]
    for tile in code.range(0, count):
        window = _window(x, first + tile, down, across, step, origin)
        code.call(from_inputs, *window, slots[thread, 1, tile * channels], slot, spare[thread], zeros[0])
    # Each product is written over the factor of the one before it, which is still in the nearest cache.
    for product in code.range(0, weights.shape[0]):
        factors = left_rows(slots[thread, product + 1], channels), right_panels(weights[product], channels)
        multiply(*factors, Matrix(slots[thread, product], width), count, channels, width)
    for tile in code.range(0, count):
        window = _window(out, first + tile, down, across, tile_side, 0)
        code.call(to_outputs, *window, slots[thread, 0, tile * width], slot, spare[thread])


_convolve = Kernel(_transform_weights, _convolve_block)


def convolve(x: Tensor, weight: Tensor, out: Tensor, algorithm: Algorithm) -> None:
    """Fill `out`. `weight` is `[its channels, those of x, 3, 3]`."""
    (width, channels), products, threads = weight.shape[:2], algorithm.products**2, torch.get_num_threads()
    (down, across, tiles), widest = _tiles(out, algorithm), max(channels, width)
    block = min(max(BLOCK_FLOATS // (products * widest), FEWEST_TILES), MOST_TILES)
    groups = _divide_up(tiles, ROWS)
    tasks = min(_divide_up(tiles, block * threads) * threads, groups)
    _convolve(
        width // LANES,
        tasks,
        x=x,
        out=out,
        panels=in_panels(weight),
        weights=_slots(x, products, floats=width * channels),
        slots=_slots(x, threads, products + 1, floats=_divide_up(groups, tasks) * ROWS * widest),
        spare=x.new_empty(threads, spare_floats(max(widest, WEIGHTS_AT_ONCE))),
        zeros=x.new_zeros(spare_floats(channels)),
        down=down,
        across=across,
        tile_side=algorithm.tile,
        step=algorithm.step,
        origin=algorithm.origin,
        from_taps=gather(algorithm.taps),
        from_inputs=gather(algorithm.inputs),
        to_outputs=scatter(algorithm.outputs),
    )


def _sum_over_tiles(
    code: Code,
    x: Array,
    given: Array,
    sums: Array,
    inputs: Array,
    gradients: Array,
    totals: Array,
    spare: Array,
    zeros: Array,
    down: Value,
    across: Value,
    tile_side: Value,
    step: Value,
    origin: Value,
    block: Value,
    from_inputs: Value,
    from_outputs: Value,
    to_taps: Value,
) -> None:
    """One share of the tiles, for one slab of the filters."""
    shares, width, _, _, channels = sums.shape
    share, slab_start, thread = code.task % shares, code.task // shares * SLAB, code.thread
    tiles, filters = x.shape[0] * down * across, (width - slab_start).at_most(SLAB)
    first, end = share * tiles // shares, (share + 1) * tiles // shares
    for start in code.range(first, end, block):
        count, memory = (end - start).at_most(block), (spare[thread], zeros[0])
        for tile in code.range(0, count):
            window = _window(x, start + tile, down, across, step, origin)
            code.call(from_inputs, *window, inputs[thread, 0, tile * channels], inputs.strides[1], *memory)
            window = _window(given, start + tile, down, across, tile_side, 0)
            slab = window._replace(image=window.image + slab_start, channels=filters)
            code.call(
                from_outputs, *slab, gradients[thread, 0, tile * filters], gradients.strides[1], *memory
            )
        for product in code.range(0, totals.shape[1]):
            factors = (
                left_columns(gradients[thread, product], filters),
                Matrix(inputs[thread, product], channels),
            )
            total = Matrix(totals[thread, product], channels)
            multiply(*factors, total, filters, count, channels, add=start - first)
    for number in code.range(0, filters):
        taps = Window(sums[share, slab_start + number], TAPS, TAPS, channels, 0, 0, channels)
        code.call(to_taps, *taps, totals[thread, 0, number * channels], totals.strides[1], spare[thread])


_weight_gradient = Kernel(_sum_over_tiles)


def weight_gradient(x: Tensor, given: Tensor, algorithm: Algorithm) -> Tensor:
    """`[filters, 3, 3, C]`, from the gradient `given` of what `convolve` made of `x` with `algorithm`."""
    channels, width, products, threads = (
        x.shape[3],
        given.shape[3],
        algorithm.products**2,
        torch.get_num_threads(),
    )
    (down, across, tiles), slab, slabs = _tiles(given, algorithm), min(width, SLAB), _divide_up(width, SLAB)
    tasks = threads * min(max(tiles // (threads * TILES_A_SUM), 1), MOST_SUMS_A_THREAD)
    shares = min(_divide_up(tasks, slabs), tiles)
    block = min(max(BLOCK_FLOATS // (products * (channels + slab)), FEWEST_TILES_SUMMED), MOST_TILES)
    block = _divide_up(_divide_up(tiles, shares), max(tiles // shares // block, 1))  # no short one at the end
    sums, spare = x.new_empty(shares, width, TAPS, TAPS, channels), spare_floats(max(channels, width))
    _weight_gradient(
        shares * slabs,
        x=x,
        given=given,
        sums=sums,
        inputs=_slots(x, threads, products, floats=block * channels),
        gradients=_slots(x, threads, products, floats=block * slab),
        totals=_slots(x, threads, products, floats=slab * channels),
        spare=x.new_empty(threads, spare),
        zeros=x.new_zeros(spare),
        down=down,
        across=across,
        tile_side=algorithm.tile,
        step=algorithm.step,
        origin=algorithm.origin,
        block=block,
        from_inputs=gather(algorithm.inputs),
        from_outputs=gather(transposed(algorithm.outputs)),
        to_taps=scatter(transposed(algorithm.taps)),
    )
    return sums.sum(0)
