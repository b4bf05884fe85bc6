"""Amounts of padding, and the orders in which PyTorch and ONNX list them."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gridsight.errors import InputError

Pair = tuple[int, int]


@dataclass(frozen=True)
class Padding:
    """A `(before, after)` pair per axis, first axis first. A negative amount crops."""

    pads: tuple[Pair, ...]

    @staticmethod
    def from_torch(amounts: Sequence[int]) -> "Padding":
        """From an `F.pad` list, which has the last axis first: left, right, top, bottom."""
        _require_pairs(amounts)
        return Padding(tuple((amounts[i], amounts[i + 1]) for i in range(len(amounts) - 2, -1, -2)))

    @staticmethod
    def from_onnx(amounts: Sequence[int]) -> "Padding":
        """From an ONNX list, which has all befores and then all afters: top, left, bottom, right."""
        _require_pairs(amounts)
        axes = len(amounts) // 2
        return Padding(tuple(zip(amounts[:axes], amounts[axes:], strict=True)))

    @staticmethod
    def evenly(amounts: Iterable[int]) -> "Padding":
        """From one amount per axis, for both of its sides, as `torch.nn` layers take it."""
        return Padding(tuple((amount, amount) for amount in amounts))

    @property
    def before(self) -> tuple[int, ...]:
        return tuple(before for before, _ in self.pads)

    @property
    def after(self) -> tuple[int, ...]:
        return tuple(after for _, after in self.pads)

    @property
    def torch(self) -> list[int]:
        """The amounts in `F.pad` order."""
        return [amount for pair in self.pads[::-1] for amount in pair]

    @property
    def onnx(self) -> list[int]:
        """The amounts in the order of an ONNX layer's `pads`."""
        return [*self.before, *self.after]

    @property
    def symmetric(self) -> bool:
        return self.before == self.after

    @property
    def empty(self) -> bool:
        return not any(self.onnx)

    def __add__(self, other: "Padding") -> "Padding":
        return Padding.from_onnx([a + b for a, b in zip(self.onnx, other.onnx, strict=True)])

    def __sub__(self, other: "Padding") -> "Padding":
        return Padding.from_onnx([a - b for a, b in zip(self.onnx, other.onnx, strict=True)])

    def __str__(self) -> str:
        return " x ".join(f"({before}, {after})" for before, after in self.pads)


def split_evenly(total: int) -> Pair:
    """`total` as `(before, after)`. If it is odd, the extra one goes after."""
    return total // 2, total - total // 2


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    """`value` as an int. Integers of numpy and torch pass; floats and booleans do not."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    if least is not None and number < least:
        raise InputError(f"{name} must be at least {least}, not {number}")
    return number


def is_listed(value: Any) -> bool:
    """Whether `value` holds several values, as a list or a 1-D array does."""
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def per_axis(name: str, value: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    """One whole number for each axis, from a single one or from a list."""
    values = list(value) if is_listed(value) else [value]
    if len(values) not in (1, axes):
        raise InputError(f"{name} has {len(values)} values for {axes} {'axis' if axes == 1 else 'axes'}")
    return tuple(whole_number(name, each, least) for each in values) * (axes // len(values))


def layer_amounts(padding: Any, axes: int) -> Padding:
    """A layer's explicit padding: one number, one per axis, a pair per axis, or an `F.pad` list."""
    values: list[Any] = [padding]
    if isinstance(padding, Padding):
        values = list(padding.pads)
    elif is_listed(padding):
        values = list(padding)
    if any(is_listed(value) for value in values):
        if len(values) != axes or any(is_listed(value) and len(value) != 2 for value in values):
            raise InputError(f"padding needs a (before, after) pair for each of {axes} axes, not {padding!r}")
        pairs = (per_axis("padding", value, 2, least=0) for value in values)
        return Padding(tuple((before, after) for before, after in pairs))
    if len(values) == 2 * axes:
        return Padding.from_torch(per_axis("padding", values, 2 * axes, least=0))
    return Padding.evenly(per_axis("padding", values, axes, least=0))


def _require_pairs(amounts: Sequence[int]) -> None:
    if len(amounts) % 2:
        raise InputError(f"Padding needs two amounts for each axis, but {list(amounts)} has {len(amounts)}")
