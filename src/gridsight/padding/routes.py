"""The cheapest way to give a PyTorch layer any padding, when its own is the same on both sides."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from gridsight.padding.amounts import Padding, Pair
from gridsight.padding.rules import PerAxis, Window, rule_amounts, windows_of

# A rule's name, an amount per axis, or a pair per axis: what a layer keeps in `padding`.
Setting = str | tuple[int, ...] | tuple[Pair, ...]

# Cropping the output replaces padding the input only where it is a clear gain: see `_cropping_pays`.
LEAST_CELLS_TO_CROP = 2**16
PRODUCTS_PER_COPIED_CELL = 2


class Route(NamedTuple):
    """Pad a copy by `fill`, run the layer with `own` and `ceil_mode`, pad its output by `crop` (negative).

    `fill` and `crop` are `F.pad` lists, and empty where there is nothing to do.
    """

    fill: list[int]
    own: tuple[int, ...]
    crop: list[int]
    ceil_mode: bool = False


def setting_amounts(setting: Setting, windows: Sequence[Window], sizes: Sequence[int]) -> Padding:
    if isinstance(setting, str):
        return rule_amounts(setting, windows, sizes)
    return Padding(tuple(each if isinstance(each, tuple) else (each, each) for each in setting))


def through_copy(amounts: Padding) -> Route:
    return Route(amounts.torch, (0,) * len(amounts.pads), [])


def conv_route(
    setting: Setting, stride: PerAxis, dilation: PerAxis, shape: Sequence[int], weight_shape: Sequence[int]
) -> Route:
    """For a zero-padded convolution on an input of `shape`, which may lack the batch axis."""
    axes = len(weight_shape) - 2
    windows, sizes = windows_of(weight_shape[2:], stride, dilation, axes), shape[-axes:]
    amounts = setting_amounts(setting, windows, sizes)
    own, crops, counts = [], [], []
    for window, size, pair in zip(windows, sizes, amounts.pads, strict=True):
        # Each further stride of symmetric padding adds a window at either end.
        wanted = window.output(size, pair)
        early = max(wanted - window.output(size, (pair[0], pair[0])), 0)
        amount = pair[0] + early * window.stride
        made = window.output(size, (amount, amount))
        own.append(amount)
        crops.append((-early, early + wanted - made))
        counts.append((wanted, made))
    crop = Padding(tuple(crops))
    if crop.empty:
        return Route([], tuple(own), [])
    # Convolution libraries leave their fast kernels once a window lies wholly in the padding.
    ordinary = all(amount < window.span for amount, window in zip(own, windows, strict=True))
    if ordinary and _cropping_pays(shape, weight_shape, counts):
        return Route([], tuple(own), crop.torch)
    return through_copy(amounts)


def _cropping_pays(shape: Sequence[int], weight_shape: Sequence[int], counts: list[Pair]) -> bool:
    """Whether the output is much smaller than the input, and the surplus windows are cheap.

    Strided depthwise convolutions are the usual case.
    """
    wanted, made = prod([count[0] for count in counts]), prod([count[1] for count in counts])
    read, written = prod(shape[-len(counts) - 1 :]), weight_shape[0] * wanted
    surplus_products = (made - wanted) * prod(weight_shape)
    return (
        read >= LEAST_CELLS_TO_CROP
        and 0 < 3 * written <= read
        and surplus_products <= PRODUCTS_PER_COPIED_CELL * (read - written)
    )


def pool_route(
    setting: Setting,
    kernel: PerAxis,
    stride: PerAxis,
    dilation: PerAxis,
    sizes: Sequence[int],
    may_overhang: bool,
    needs_full_kernel: bool,
) -> Route:
    """For a pool. If padding has no effect on a window (`may_overhang`), `ceil_mode` can stand in for it."""
    windows = windows_of(kernel, stride, dilation, len(sizes))
    amounts = setting_amounts(setting, windows, sizes)
    axes = list(zip(windows, sizes, amounts.pads, strict=True))
    allowed = all(
        pair[0] <= window.kernel // 2 and size >= (window.kernel if needs_full_kernel else window.dilation)
        for window, size, pair in axes
    )
    for ceil_mode in (False, True) if may_overhang else (False,):
        if allowed and all(
            window.output(size, (pair[0], pair[0]), ceil_mode) == window.output(size, pair)
            for window, size, pair in axes
        ):
            return Route([], amounts.before, [], ceil_mode)
    return through_copy(amounts)
