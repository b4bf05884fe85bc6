"""The cheapest way to give a PyTorch layer any padding, when its own is the same on both sides."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from gridsight.errors import InputError
from gridsight.padding.amounts import Padding, Pair
from gridsight.padding.rules import SAME_RULES, PerAxis, Window, rule_amounts, windows_of
from gridsight.padding.symbolic import is_static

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
    setting: Setting,
    stride: PerAxis,
    dilation: PerAxis,
    shape: Sequence[int],
    weight_shape: Sequence[int],
    may_crop: bool,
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
    if may_crop and ordinary and _cropping_pays(shape, weight_shape, counts):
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


def narrow_fill(
    setting: Setting, kernel: PerAxis, stride: PerAxis, dilation: PerAxis, sizes: Sequence[int]
) -> list[int] | None:
    """The `F.pad` list, if `F.pad` takes it in every mode."""
    amounts = setting_amounts(setting, windows_of(kernel, stride, dilation, len(sizes)), sizes)
    narrow = all(max(pair) < size for pair, size in zip(amounts.pads, sizes, strict=True))
    return amounts.torch if narrow else None


def transposed_route(
    setting: Setting,
    kernel: PerAxis,
    stride: PerAxis,
    dilation: PerAxis,
    output_padding: Sequence[int],
    sizes: Sequence[int],
    output_size: Sequence[int] | None,
) -> tuple[tuple[int, ...], tuple[int, ...], list[int]]:
    """PyTorch's `padding` and `output_padding`, and an `F.pad` list for what they leave to crop."""
    axes = len(sizes)
    if output_size is not None and not axes <= len(output_size) <= axes + 2:
        raise InputError(f"output_size needs {axes} sizes, not {len(output_size)}")
    own, extra, crops = [], [], []
    for axis, window in enumerate(windows_of(kernel, stride, dilation, axes)):
        wanted = None if output_size is None else output_size[axis - axes]
        amounts = setting if isinstance(setting, str) else setting_amounts(setting, (), ()).pads[axis]
        before, after = _trims(amounts, window, output_padding[axis], sizes[axis], wanted)
        if is_static(before) and is_static(after):
            both = min(int(before), int(after) + max(window.stride - 1, output_padding[axis]))
            added = max(both - int(after), 0)
        else:
            both, added = 0, window.stride - 1
        own.append(both)
        extra.append(added)
        crops.append((both - before, both - added - after))
    crop = Padding(tuple(crops)).torch
    return tuple(own), tuple(extra), [] if all(is_static(n) and n == 0 for n in crop) else crop


def _trims(amounts: str | Pair, window: Window, output_padding: int, size: int, wanted: int | None) -> Pair:
    """The cells to take off each end of a transposed convolution's full output. A negative `after` adds."""
    stride, overlap = window.stride, window.span - window.stride
    if not isinstance(amounts, str):
        before, after = amounts
        choices = list(range(after, after - stride, -1))
        after -= output_padding
    elif amounts == "keep":
        before, after = window.amounts("keep", size)
        choices = [after]
    else:
        # Mirroring a causal convolution would look into the future; trimming only the end does not.
        before = (
            window.amounts(amounts, stride if wanted is None else wanted)[0] if amounts in SAME_RULES else 0
        )
        after = overlap - before
        choices = [after + shortfall for shortfall in range(stride)]
    if wanted is None:
        return before, after
    rest = size * stride + overlap - before
    if is_static(rest - wanted) and rest - wanted not in choices:
        possible = sorted(rest - choice for choice in choices)
        raise InputError(f"output_size {wanted} is not possible. Choose from {possible}")
    return before, rest - wanted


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
