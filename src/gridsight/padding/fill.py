"""Padding a tensor, by any width."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function

from gridsight.errors import InputError
from gridsight.padding.amounts import Padding, Pair, is_listed, whole_number
from gridsight.padding.symbolic import surely

MODES = ("constant", "reflect", "replicate", "circular")


def pad(
    x: Tensor, amounts: int | Sequence[int] | Padding, mode: str = "constant", value: float = 0
) -> Tensor:
    """A padded copy of `x`, with the values that `numpy.pad` gives.

    `amounts` is an `F.pad` list (last axis first: left, right, top, bottom), a `Padding` or `Plan` for the
    last axes, or an integer for every side of the picture: the last two axes, or all but the first two if
    `x` has more than four. Negative amounts crop, before anything is filled.
    """
    if not isinstance(x, Tensor):
        if not hasattr(x, "__torch_function__"):
            raise InputError(f"pad takes a torch tensor, not {type(x).__name__}")
        listed = amounts.torch if isinstance(amounts, Padding) else amounts
        return handle_torch_function(pad, (x,), x, listed, mode, value)  # torch.fx records a single call
    if mode not in MODES:
        raise InputError(f"There is no fill mode {mode!r}. Choose from: {', '.join(MODES)}")
    if mode != "constant" and value:
        raise InputError(f"A fill value belongs to the mode 'constant', not to {mode!r}")
    if value and not (x.is_floating_point() or x.is_complex() or x.is_quantized or x.dtype == torch.bool):
        limits = torch.iinfo(x.dtype)
        if not limits.min <= value <= limits.max:  # PyTorch would turn -1 into 255
            raise InputError(f"The fill value {value} does not fit {x.dtype}")
    padding = _padding_of(amounts, x.ndim)
    for axis, (before, after) in enumerate(padding.pads, -len(padding.pads)):
        cropped = sum(-amount for amount in (before, after) if surely(amount < 0))
        if surely(cropped > x.shape[axis]):
            raise InputError(f"Cannot crop {cropped} cells from axis {axis}, which has {x.shape[axis]}")
    if mode == "constant" or not padding.pads:
        return torch.constant_pad_nd(x, padding.torch, value)
    return _copy_outwards(x, padding, mode)


def _padding_of(amounts: Any, axes: int) -> Padding:
    """What `pad` takes `amounts` to mean for a tensor with this many axes."""
    if isinstance(amounts, Padding):
        padding = amounts
    elif is_listed(amounts):
        padding = Padding.from_torch([_amount(amount) for amount in amounts])
    else:
        padding = Padding.evenly([_amount(amounts)] * max(axes - 2, min(axes, 2)))
    if len(padding.pads) > axes:
        raise InputError(f"The amounts cover {len(padding.pads)} axes, but the tensor has {axes}")
    return padding


def lowest(x: Tensor) -> float:
    """The fill that never wins a maximum: -inf, or the least integer of the type of `x`."""
    if not isinstance(x, Tensor):
        return handle_torch_function(lowest, (x,), x)
    return float("-inf") if x.is_floating_point() or x.is_quantized else torch.iinfo(x.dtype).min


def _amount(amount: Any) -> Any:
    traced = isinstance(amount, Tensor) and torch.jit.is_tracing()
    if traced or type(amount) is int or isinstance(amount, torch.SymInt):
        return amount
    return whole_number("An amount of padding", amount)


def _copy_outwards(x: Tensor, padding: Padding, mode: str) -> Tensor:
    """Pad with cells of `x` itself. PyTorch's kernels do it where they can, and a gather where not."""
    channels_last = _channels_last(x)
    pairs = []
    for axis, (before, after) in enumerate(padding.pads, -len(padding.pads)):
        if surely(before < 0):
            x, before = x.narrow(axis, -before, x.shape[axis] + before), 0
        if surely(after < 0):
            x, after = x.narrow(axis, 0, x.shape[axis] + after), 0
        if surely(x.shape[axis] == 0) and (before or after):
            raise InputError(f"Axis {axis} is empty, so {mode!r} has no cells to copy")
        pairs.append((before, after))
    if _torch_can_fill(x, pairs, mode):
        x = F.pad(x, Padding(tuple(pairs)).torch, mode)
    else:
        for axis, pair in enumerate(pairs, x.ndim - len(pairs)):
            x = x.index_select(axis, _sources(x.shape[axis], pair, mode, x.device))
    return x if channels_last is None else x.contiguous(memory_format=channels_last)


def _channels_last(x: Tensor) -> torch.memory_format | None:
    # Compilers choose their own layout, and exporters have none.
    if torch.compiler.is_compiling() or x.ndim not in (4, 5) or x.stride(1) != 1 or x.stride(-1) == 1:
        return None
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def _torch_can_fill(x: Tensor, pairs: list[Pair], mode: str) -> bool:
    if not (x.is_floating_point() and x.element_size() > 1 and len(pairs) <= 3):
        return False
    if x.ndim - len(pairs) not in (1, 2) or surely(x.numel() == 0):
        return False
    return mode == "replicate" or all(
        surely(amount < x.shape[axis]) for axis, pair in enumerate(pairs, -len(pairs)) for amount in pair
    )


def _sources(size: int, pair: Pair, mode: str, device: torch.device) -> Tensor:
    """For each cell of the padded axis, the index of the cell that it copies."""
    places = torch.arange(-pair[0], size + pair[1], device=device)
    length = torch.zeros_like(places) + size  # as a tensor, a symbolic size can be clamped without a guard
    if mode == "replicate":
        return torch.minimum(places.clamp(min=0), length - 1)
    if mode == "circular":
        return places % length
    period = (2 * length - 2).clamp(min=1)
    places = places % period
    return torch.minimum(places, period - places)
