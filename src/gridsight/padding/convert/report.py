"""What a conversion did, and what a model's padding amounts to, as data and as text."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from gridsight.padding.amounts import Padding
from gridsight.padding.convert.legality import LOWEST, Kept, Layer, Pad, Sizes, own_amounts, spatial_amounts
from gridsight.padding.rules import RULES, Window
from gridsight.padding.text import by_axis, printable, table


@dataclass(frozen=True)
class Line:
    """One pad (folding) or one padded layer (unfolding)."""

    name: str
    padding: str
    outcome: Literal["folded", "partly folded", "unfolded", "kept"]
    detail: str

    def __str__(self) -> str:
        return printable(f"{self.name} [{self.padding}] {self.outcome}: {self.detail}")


class Report(tuple[Line, ...]):
    @property
    def changed(self) -> bool:
        return any(line.outcome != "kept" for line in self)

    @property
    def summary(self) -> str:
        counts = Counter(line.outcome for line in self)
        return (
            ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
            or "no padding to move"
        )

    def __str__(self) -> str:
        return "\n".join([*map(str, self), self.summary])


def fold_line(name: str, pad: Pad | None, taken: Sequence[str], refusals: Sequence[str]) -> Line:
    """The line for a pad that the layers `taken` took in, and that stays for the reasons `refusals`."""
    amounts, reasons = str(pad or "?"), "; ".join(dict.fromkeys(refusals))
    if not taken:
        return Line(name, amounts, "kept", reasons or "nothing reads it")
    into = f"into {', '.join(taken)}"
    if refusals:
        return Line(name, amounts, "partly folded", f"{into}, but {reasons}")
    return Line(name, amounts, "folded", into)


def describe(layer: Layer | None) -> str:
    return "?" if layer is None else str(layer.padding)


@dataclass(frozen=True)
class Row:
    """One convolution or pool. Sizes are those before the pad, and None where they are dynamic."""

    name: str
    operator: str
    windows: tuple[Window, ...] = ()
    sizes: Sizes = ()
    pad: str = ""  # the explicit pad just before it
    own: str = ""
    rules: tuple[str, ...] = ()  # those that give the same windows; any with the very amounts come first
    note: str = ""


class Survey(tuple[Row, ...]):
    def __str__(self) -> str:
        cells = [
            [
                row.name,
                row.operator,
                by_axis(row.sizes),
                *(
                    by_axis([getattr(w, name) for w in row.windows])
                    for name in ("kernel", "stride", "dilation")
                ),
                row.pad,
                row.own,
                ", ".join(row.rules) or row.note,
            ]
            for row in self
        ]
        heads = [
            "layer",
            "type",
            "input",
            "kernel",
            "stride",
            "dilation",
            "pad before",
            "own padding",
            "rule",
        ]
        return table(heads, cells) if self else "no convolutions or pools"


def survey_row(name: str, operator: str, layer: Layer, pad: Pad | Kept | None, padded_sizes: Sizes) -> Row:
    """`pad` is the pad that `layer` reads, or the reason why that pad cannot be made out."""
    own, explicit = own_amounts(layer, padded_sizes), Padding.evenly([0] * len(layer.windows))
    if isinstance(pad, Pad) and layer.kind != "transposed":
        with suppress(Kept):
            explicit = spatial_amounts(pad, len(layer.windows))
    sizes = tuple(n and n - sum(pair) for n, pair in zip(padded_sizes, explicit.pads, strict=True))
    rules: tuple[str, ...] = ()
    if layer.kind == "transposed":
        note = "crops its output"
    elif isinstance(pad, Kept):
        note = f"unknown: {pad}"
    elif own is None:
        rules, note = (str(layer.padding),) if explicit.empty else (), "depends on the size"
    else:
        rules, note = _matching_rules(layer, sizes, explicit, own), "none"
    before = "?" if isinstance(pad, Kept) else str(pad or "")
    return Row(
        name, operator, layer.windows, sizes, before, _own_text(layer, own), rules, "" if rules else note
    )


def _own_text(layer: Layer, own: Padding | None) -> str:
    words = [layer.padding] if isinstance(layer.padding, str) else []
    if own and not own.empty:
        words.append(str(Pad(own, layer.mode, LOWEST if layer.kind == "max" else 0)))
    return ", ".join(words + ["ceil_mode"] * layer.ceil_mode)


def _matching_rules(layer: Layer, sizes: Sizes, explicit: Padding, own: Padding) -> tuple[str, ...]:
    axes = zip(layer.windows, sizes, explicit.pads, own.pads, (explicit + own).pads, strict=True)
    cases = [
        (window, n, total, window.output(n + sum(outside), inside, layer.ceil_mode))
        for window, size, outside, inside, total in axes
        for n in window.sizes(size)
    ]
    exact: list[str] = []
    alike: list[str] = []
    for rule in RULES:
        pairs = [(window.amounts(rule, n), window, n, total, count) for window, n, total, count in cases]
        if all(pair[0] == total[0] and w.output(n, pair) == count for pair, w, n, total, count in pairs):
            (exact if all(pair == total for pair, _, _, total, _ in pairs) else alike).append(rule)
    # Without padding a 1x1 kernel meets every rule, which tells nobody anything.
    return ("valid",) if len(exact + alike) >= len(RULES) - 1 and "valid" in exact else (*exact, *alike)
