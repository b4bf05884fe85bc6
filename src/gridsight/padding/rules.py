"""The seven padding rules: plain arithmetic, without torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gridsight.errors import InputError
from gridsight.padding.amounts import Padding, Pair, is_listed, per_axis, split_evenly

RULES = ("valid", "same", "same_lower", "keep", "centered", "full", "causal")
AUTO_PAD = {"same": "SAME_UPPER", "same_lower": "SAME_LOWER"}  # their names in ONNX
SAME_RULES = tuple(AUTO_PAD)

PerAxis = int | Sequence[int]


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool slides along one axis."""

    kernel: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        """The cells from the first tap to the last."""
        return self.dilation * (self.kernel - 1) + 1

    def output(self, size: int, pair: Pair, ceil_mode: bool = False) -> int:
        """The number of windows on `size` cells padded by `pair`; less than 1 if none fits."""
        room = size + pair[0] + pair[1] - self.span
        if not ceil_mode:
            return room // self.stride + 1
        # A last window may overhang the padding, but has to start before the input ends.
        count = (room + self.stride - 1) // self.stride + 1
        return count - 1 if (count - 1) * self.stride >= size + pair[0] else count

    def sizes(self, size: int | None) -> range:
        """`size` alone or, if it is unknown, one size of each remainder: all others behave like these."""
        return range(self.span, self.span + self.stride) if size is None else range(size, size + 1)

    def needs_size(self, rule: str) -> bool:
        """Whether the amounts of `rule` change with the input's size."""
        return self.stride > 1 and (rule == "keep" or (rule in SAME_RULES and self.span > 1))

    def amounts(self, rule: str, size: int) -> Pair:
        """The `(before, after)` of `rule`. No branch depends on `size`, so it may be symbolic."""
        reach = self.span - 1
        match rule:
            case "valid":
                return 0, 0
            case "centered":
                return reach // 2, reach // 2
            case "full":
                return reach, reach
            case "causal":
                return reach, 0
            case "keep":
                return split_evenly(reach + (size - 1) * (self.stride - 1) if self.stride > 1 else reach)
        total = reach
        if self.needs_size(rule):
            total -= (size - 1) % self.stride
            if self.span < self.stride:
                total = (total + abs(total)) // 2  # max(total, 0)
        before, after = split_evenly(total)
        return (before, after) if rule == "same" else (after, before)


@dataclass(frozen=True)
class Plan(Padding):
    """The padding that a rule gives, and the output size that follows from it, per axis."""

    output: tuple[int, ...]
    rule: str
    size: tuple[int, ...]
    windows: tuple[Window, ...]

    def __repr__(self) -> str:
        return f"Plan(rule={self.rule!r}, pads={self.pads}, output={self.output})"

    __str__ = __repr__


def check_rule(rule: Any) -> str:
    if rule not in RULES:
        raise InputError(f"There is no padding rule {rule!r}. Choose from: {', '.join(RULES)}")
    return rule


def windows_of(kernel: PerAxis, stride: PerAxis, dilation: PerAxis, axes: int) -> tuple[Window, ...]:
    settings = {"kernel": kernel, "stride": stride, "dilation": dilation}
    return tuple(map(Window, *(per_axis(name, value, axes) for name, value in settings.items())))


def rule_amounts(rule: str, windows: Sequence[Window], sizes: Sequence[int]) -> Padding:
    return Padding(tuple(window.amounts(rule, size) for window, size in zip(windows, sizes, strict=True)))


def fixed_amounts(rule: str, windows: Sequence[Window], sizes: Sequence[int | None] = ()) -> Padding | None:
    """The amounts of `rule`, or None if they depend on a size that `sizes` does not give."""
    sizes = sizes or [None] * len(windows)
    if any(size is None and window.needs_size(rule) for window, size in zip(windows, sizes, strict=True)):
        return None
    return rule_amounts(rule, windows, [size or 1 for size in sizes])


def plan(
    size: PerAxis, kernel: PerAxis, stride: PerAxis = 1, dilation: PerAxis = 1, rule: str = "same"
) -> Plan:
    """The padding and output size under `rule`, for 1 to 3 axes. A single number serves every axis."""
    check_rule(rule)
    settings: list[Any] = [size, kernel, stride, dilation]
    axes = max(len(value) if is_listed(value) else 1 for value in settings)
    if axes > 3:
        raise InputError(f"A plan has 1 to 3 axes, not {axes}. Leave the batch and the channels out")
    sizes, windows = per_axis("size", size, axes), windows_of(kernel, stride, dilation, axes)
    pads = rule_amounts(rule, windows, sizes).pads
    output = tuple(map(Window.output, windows, sizes, pads))
    for window, n, pair, count in zip(windows, sizes, pads, output, strict=True):
        if count < 1:
            raise InputError(
                f"Under {rule!r} no window fits: the kernel spans {window.span} cells, "
                f"and the padded input has {n + sum(pair)}"
            )
    return Plan(pads, output, rule, sizes, windows)
