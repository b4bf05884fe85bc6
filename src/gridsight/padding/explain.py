"""A plan in words: its arithmetic, a diagram, and the code that gives it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gridsight.padding.amounts import Padding, Pair
from gridsight.padding.rules import Plan, Window
from gridsight.padding.text import by_axis, table

END_CELLS = 14  # of a long axis, the diagram shows this many cells at each end
END_WINDOWS = 3

MEANINGS = {
    "valid": "no padding",
    "same": "TensorFlow, Keras, JAX, ONNX SAME_UPPER",
    "same_lower": "ONNX SAME_LOWER",
    "keep": "the output keeps the input's size",
    "centered": "YOLOv5, ResNet",
    "full": "every overlap, as in signal processing",
    "causal": "sequence models",
}
_SAME_TOTAL = "max((ceil({n}/{s}) - 1)*{s} + {e} - {n}, 0)"
_TOTALS = {
    "valid": "none",
    "same": _SAME_TOTAL,
    "same_lower": _SAME_TOTAL,
    "keep": "({n} - 1)*{s} + {e} - {n}",
    "centered": "2*floor(({e} - 1)/2)",
    "full": "2*({e} - 1)",
    "causal": "{e} - 1",
}


def explain(plan: Plan, axes: int) -> str:
    """`axes` is that of the layer in the code; a plan for one axis serves them all."""
    cases = list(zip(plan.size, plan.windows, plan.pads, plan.output, strict=True))
    parts = [f"{plan.rule} ({MEANINGS[plan.rule]})"]
    if len(set(cases)) == 1:
        parts.append(_axis(plan.rule, *cases[0]))
    else:
        names = ("depth", "height", "width")[-len(cases) :]
        parts += [f"{name}\n{_axis(plan.rule, *case)}" for name, case in zip(names, cases, strict=True)]
    parts.append("(x input, 0 padding, ^ what each output reads)")
    parts.append(
        f"PyTorch    {pytorch_line(plan, axes)}\n"
        f"any size   gridsight.padding.{_conv(plan, axes, json.dumps(plan.rule))}"
    )
    return "\n\n".join(parts)


def compare(plans: Mapping[str, Plan | None]) -> str:
    """A table of all rules. None stands for a rule under which no window fits."""
    rows = [
        [rule, str(Padding(plan.pads)), by_axis(plan.output), MEANINGS[rule]]
        if plan
        else [rule, "", "none fits", MEANINGS[rule]]
        for rule, plan in plans.items()
    ]
    heads = ["rule", "before, after", "output", "meaning"]
    return f"{table(heads, rows)}\n\nAdd --rule NAME for the arithmetic, a diagram and the PyTorch line."


def as_data(plan: Plan, axes: int) -> dict[str, Any]:
    return {
        "rule": plan.rule,
        "size": plan.size,
        **{name: [getattr(w, name) for w in plan.windows] for name in ("kernel", "stride", "dilation")},
        "pads": plan.pads,
        "output": plan.output,
        "torch": plan.torch,
        "onnx": plan.onnx,
        "code": pytorch_line(plan, axes),
    }


def pytorch_line(plan: Plan, axes: int) -> str:
    """Plain PyTorch for the plan, which holds at the plan's size."""
    cases = zip(plan.windows, plan.size, plan.before, plan.output, strict=True)
    if all(window.output(size, (before, before)) == count for window, size, before, count in cases):
        return f"nn.{_conv(plan, axes, _argument(plan.before) if any(plan.before) else None)}"
    amounts = tuple(plan.torch * (axes // len(plan.pads)))
    return f"nn.Sequential(nn.ZeroPad{axes}d({amounts}), nn.{_conv(plan, axes, None)})"


def _conv(plan: Plan, axes: int, padding: str | None) -> str:
    kernel, stride, dilation = (
        _argument([getattr(window, name) for window in plan.windows])
        for name in ("kernel", "stride", "dilation")
    )
    words = ["c_in", "c_out", kernel]
    words += [f"stride={stride}"] * (stride != "1") + [f"padding={padding}"] * (padding is not None)
    words += [f"dilation={dilation}"] * (dilation != "1")
    return f"Conv{axes}d({', '.join(words)})"


def _argument(values: Sequence[int]) -> str:
    return str(values[0] if len(set(values)) == 1 else tuple(values))


def _axis(rule: str, size: int, window: Window, pair: Pair, output: int) -> str:
    before, after = pair
    total = _TOTALS[rule].format(n=size, s=window.stride, e=window.span)
    lines = [
        f"span     {window.dilation}*({window.kernel} - 1) + 1 = {window.span}",
        f"padding  {total} = {before + after}: {before} before, {after} after",
        f"output   floor(({size} + {before} + {after} - {window.span})/{window.stride}) + 1 = {output}",
        "",
        *_diagram(size, window, pair, output),
    ]
    return "\n".join(f"  {line}".rstrip() for line in lines)


def _diagram(size: int, window: Window, pair: Pair, output: int) -> list[str]:
    cells = _ends(size + sum(pair), END_CELLS)
    width = len(str(output)) + 3

    def row(title: str, marks: list[str]) -> str:
        return f"{title:<{width}} {' '.join(marks)}"

    def reads(start: int, cell: int | None) -> bool:
        return cell is not None and cell in range(start, start + window.span, window.dilation)

    lines = [row("", ["~" if c is None else "x" if pair[0] <= c < pair[0] + size else "0" for c in cells])]
    for number in _ends(output, END_WINDOWS):
        if number is None:
            lines.append("~")
        else:
            lines.append(
                row(str(number + 1), ["^" if reads(number * window.stride, c) else " " for c in cells])
            )
    return lines


def _ends(count: int, each: int) -> list[int | None]:
    """`range(count)`, or its two ends with None between."""
    if count <= 2 * each + 1:
        return list(range(count))
    return [*range(each), None, *range(count - each, count)]
