"""When padding may move into or out of a layer. Both frameworks describe their graphs in these terms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gridsight.padding.amounts import Padding
from gridsight.padding.rules import Window, fixed_amounts

LOWEST = float("-inf")  # stands for the least value of an integer type too

Kind = Literal["conv", "transposed", "max", "average"]
Sizes = tuple[int | None, ...]


class Kept(Exception):
    """A rewrite that could change an output. The message says why."""


class NeedsSize(Kept):
    """A rewrite that may be right at some sizes."""


@dataclass(frozen=True)
class Pad:
    """An explicit pad of the last axes of a tensor."""

    amounts: Padding
    mode: str = "constant"
    value: float = 0
    any_width: bool = False  # it may be wider than its input, which PyTorch's `padding_mode` may not

    def __str__(self) -> str:
        pads = self.amounts.pads
        while len(pads) > 2 and pads[0] == (0, 0):
            pads = pads[1:]
        constant = "zeros" if self.value == 0 else f"{self.value:g}"
        return f"{Padding(pads)} {constant if self.mode == 'constant' else self.mode}"


@dataclass(frozen=True)
class Layer:
    kind: Kind
    windows: tuple[Window, ...]
    padding: Padding | str  # amounts, or the name of a rule
    mode: str = "constant"
    ceil_mode: bool = False
    counts_padding: bool = True
    gives_indices: bool = False
    any_width: bool = False


@dataclass(frozen=True)
class Framework:
    """What a framework's layers can express."""

    name: str
    uneven: bool  # different amounts before and after
    fills: bool  # a convolution can reflect, replicate and wrap
    pool_limit: Callable[[int], int]  # the most padding for a kernel size
    small_averages: bool  # a 3-D average pool takes an input smaller than its kernel
    size_advice: str


PYTORCH = Framework("PyTorch", False, True, lambda kernel: kernel // 2, False, "no example input fixes it")
ONNX = Framework("ONNX", True, False, lambda kernel: kernel - 1, True, "the size is dynamic")


class Rewrite(NamedTuple):
    layer: Layer
    pad: Pad | None  # the explicit pad that `layer` needs before it
    sized: bool = False  # it holds only at the sizes that were looked up


def fold_pad(
    pad: Pad, layer: Layer, framework: Framework, sizes: Callable[[], Sizes], nonnegative: Callable[[], bool]
) -> Rewrite:
    """Move `pad` into `layer`, or raise `Kept`.

    `sizes()` gives the spatial sizes of the padded tensor, and `nonnegative()` whether the unpadded one
    cannot be negative. Each is asked only if the answer matters.
    """
    amounts = spatial_amounts(pad, len(layer.windows))
    if amounts.empty:
        return Rewrite(layer, None)
    _check_fill(pad, layer, framework, nonnegative)
    pad = replace(pad, amounts=amounts)
    try:
        general = _fold_at(pad, layer, framework, (None,) * len(layer.windows))
    except NeedsSize:
        return _at_known_sizes(lambda known: _fold_at(pad, layer, framework, known), sizes(), framework)
    if general.pad is None:
        return general
    special = _fold_at(pad, layer, framework, sizes())
    return general if special == general else special._replace(sized=True)


def unfold_layer(layer: Layer, framework: Framework, sizes: Callable[[], Sizes]) -> Rewrite | None:
    """Move the padding of `layer` out, or raise `Kept`. None if it has no padding at any size."""
    fixed = own_amounts(layer, ())
    if fixed and fixed.empty:
        return None
    if layer.kind == "transposed":
        raise Kept("a transposed convolution's padding crops its output")
    if layer.gives_indices:
        raise Kept("its indices would count the padding")
    if layer.kind == "average" and not layer.counts_padding:
        raise Kept("it leaves its padding out of the count, which it cannot do for a pad")
    try:
        return _unfold_at(layer, (None,) * len(layer.windows))
    except NeedsSize:
        return _at_known_sizes(lambda known: _unfold_at(layer, known), sizes(), framework)


def spatial_amounts(pad: Pad, axes: int) -> Padding:
    """The amounts of `pad` on the last `axes` axes, if it does nothing else."""
    pads = ((0, 0),) * axes + pad.amounts.pads
    if not Padding(pads[:-axes]).empty:
        raise Kept("it pads the batch or channel axis")
    if min(pad.amounts.onnx, default=0) < 0:
        raise Kept("a negative amount crops")
    return Padding(pads[-axes:])


def own_amounts(layer: Layer, sizes: Sizes) -> Padding | None:
    """The layer's own padding, or None if that needs a size which `sizes` lacks."""
    if isinstance(layer.padding, str):
        return fixed_amounts(layer.padding, layer.windows, sizes)
    return layer.padding


def _at_known_sizes(attempt: Callable[[Sizes], Rewrite], sizes: Sizes, framework: Framework) -> Rewrite:
    try:
        return attempt(sizes)._replace(sized=True)
    except NeedsSize as reason:
        raise Kept(f"{reason}, and {framework.size_advice}" if None in sizes else str(reason)) from None


def _check_fill(pad: Pad, layer: Layer, framework: Framework, nonnegative: Callable[[], bool]) -> None:
    """Whether the layer would treat padding of its own as it treats the cells of `pad`."""
    if layer.kind == "transposed":
        raise Kept("a transposed convolution's padding crops its output")
    if pad.mode != "constant":
        if layer.kind != "conv":
            raise Kept(f"a pool has no {pad.mode} padding")
        if not framework.fills:
            raise Kept(f"a convolution in {framework.name} pads with zeros only")
    elif layer.kind != "max":
        if pad.value != 0:
            raise Kept(f"it fills with {pad.value:g}, and the layer with zeros")
    elif layer.gives_indices:
        raise Kept("the pool's indices count the padding")
    elif pad.value not in (0, LOWEST):
        raise Kept(f"it fills with {pad.value:g}, and a max pool with -inf")
    elif pad.value == 0 and not nonnegative():
        raise Kept("a max pool pads with -inf, and zeros would beat an input that is negative")


def _resolved(layer: Layer, sizes: Sizes) -> Padding:
    own = own_amounts(layer, sizes)
    if own is None:
        raise NeedsSize(f"the layer's {layer.padding!r} padding depends on the input's size")
    return own


def _fold_at(pad: Pad, layer: Layer, framework: Framework, padded_sizes: Sizes) -> Rewrite:
    own = _resolved(layer, padded_sizes)
    pairs = zip(padded_sizes, pad.amounts.pads, strict=True)
    sizes = tuple(None if size is None else size - sum(pair) for size, pair in pairs)
    if layer.kind != "conv":
        return Rewrite(_fold_into_pool(pad, layer, own, framework, sizes), None)
    if not own.empty and (pad.mode, layer.mode) != ("constant", "constant"):
        raise Kept("the layer has padding of its own, and only zeros add up")
    if pad.mode != "constant":
        return Rewrite(_fold_as_mode(pad, layer, sizes), None)
    total = own + pad.amounts
    if framework.uneven:
        return Rewrite(replace(layer, padding=total, mode="constant"), None)
    return _fold_evenly(replace(layer, mode="constant"), own, total, sizes)


def _fold_as_mode(pad: Pad, layer: Layer, sizes: Sizes) -> Layer:
    if not pad.amounts.symmetric:
        raise Kept("padding_mode takes the same amount on both sides")
    if pad.any_width and not layer.any_width and pad.mode != "replicate":
        for size, amount in zip(sizes, pad.amounts.before, strict=True):
            if amount >= (size or 1):
                raise NeedsSize("padding_mode needs an input that is larger than the amount")
    return replace(layer, padding=pad.amounts, mode=pad.mode)


def _fold_evenly(layer: Layer, own: Padding, total: Padding, sizes: Sizes) -> Rewrite:
    """Give a convolution the same amount on both sides, and leave the rest in a pad."""
    taken, left = [], []
    for window, size, (before, after) in zip(layer.windows, sizes, total.pads, strict=True):
        # With the same start and the same count, the windows are the same.
        unread = all(
            window.output(n, (before, before)) == window.output(n, (before, after))
            for n in window.sizes(size)
        )
        amount = before if unread else min(before, after)
        taken.append(amount)
        left.append((0, 0) if unread else (before - amount, after - amount))
    folded, rest = replace(layer, padding=Padding.evenly(taken)), Padding(tuple(left))
    if rest.empty:
        return Rewrite(folded, None)
    if not own.symmetric or sum(rest.onnx) >= sum((total - own).onnx):
        raise NeedsSize("PyTorch pads both sides alike, and the layer may read the difference")
    return Rewrite(folded, Pad(rest))


def _fold_into_pool(pad: Pad, layer: Layer, own: Padding, framework: Framework, sizes: Sizes) -> Layer:
    total = own + pad.amounts
    new = total if framework.uneven else Padding.evenly(total.before)
    if layer.kind == "average" and not (layer.counts_padding or own.empty):
        raise Kept("the pool leaves its own padding out of the count, but counts the pad")
    for window, size, pair, whole in zip(layer.windows, sizes, new.pads, total.pads, strict=True):
        if max(pair) > (limit := framework.pool_limit(window.kernel)):
            raise Kept(f"a pool of size {window.kernel} pads by at most {limit} in {framework.name}")
        least = size or max(window.span - sum(whole) - (window.stride - 1) * layer.ceil_mode, 1)
        if layer.kind == "max" and least < window.dilation and any(whole):
            raise NeedsSize("a dilated window might hold padding alone")
        if (
            layer.kind == "average"
            and len(sizes) == 3
            and not framework.small_averages
            and least < window.kernel
        ):
            raise NeedsSize("a 3-D average pool needs an input as large as its kernel")
    ceil_mode = _ceil_mode_for(layer, sizes, (pad.amounts, own), (own - own, new))
    return replace(layer, padding=new, ceil_mode=ceil_mode, counts_padding=True)


def _unfold_at(layer: Layer, sizes: Sizes) -> Rewrite:
    own = _resolved(layer, sizes)
    none = own - own
    ceil_mode = layer.ceil_mode and _ceil_mode_for(layer, sizes, (none, own), (own, none))
    pad = Pad(own, layer.mode, LOWEST if layer.kind == "max" else 0, layer.any_width)
    bare = replace(layer, padding=none, mode="constant", ceil_mode=ceil_mode)
    return Rewrite(bare, None if own.empty else pad)


def _ceil_mode_for(
    layer: Layer, sizes: Sizes, old: tuple[Padding, Padding], new: tuple[Padding, Padding]
) -> bool:
    """The `ceil_mode` that keeps a pool's windows as its (explicit, own) padding becomes `new`."""

    def counts(explicit: Padding, own: Padding, ceil_mode: bool) -> list[int]:
        axes = zip(layer.windows, sizes, explicit.pads, own.pads, strict=True)
        return [
            window.output(n + sum(outside), inside, ceil_mode)
            for window, size, outside, inside in axes
            for n in window.sizes(size)
        ]

    wanted = counts(*old, layer.ceil_mode)
    # Runtimes disagree on the divisor of a window that overhangs, so an average pool may have none.
    for ceil_mode in (layer.ceil_mode, not layer.ceil_mode) if layer.kind == "max" else (False,):
        if counts(*new, ceil_mode) == wanted and (layer.kind == "max" or counts(*old, False) == wanted):
            return ceil_mode
    if layer.ceil_mode:
        raise NeedsSize("with ceil_mode, the pool's last window may change")
    raise NeedsSize("PyTorch pads both sides alike, and the pool may read the difference")
