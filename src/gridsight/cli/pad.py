"""`gridsight pad`: plan padding, and inspect, fold or unfold it in an ONNX file."""

import argparse
import json
import re
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from gridsight import padding
from gridsight.errors import InputError, require_extra
from gridsight.padding import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    plan = action("plan", "work out the padding and output size of a convolution")
    for name, meaning, default in (
        ("size", "the input's size: one number, or one per axis, as in 28x31", None),
        ("kernel", "the kernel's size", None),
        ("stride", "the step between windows (default: 1)", [[1]]),
        ("dilation", "the step between a window's taps (default: 1)", [[1]]),
    ):
        plan.add_argument(
            f"--{name}",
            type=_numbers,
            nargs="+",
            required=not default,
            default=default,
            metavar="N",
            help=meaning,
        )
    plan.add_argument("--rule", choices=padding.RULES, help="explain this rule (default: compare them all)")
    plan.add_argument(
        "--axes", type=int, choices=(1, 2, 3), help="of the layer, if every size is one number (default: 2)"
    )

    inspect = action("inspect", "list each layer's padding in an ONNX file, and the rule that it amounts to")
    inspect.add_argument("source", type=Path, metavar="MODEL.onnx")

    fold = action("fold", "move an ONNX file's Pad nodes into the layers that read them")
    unfold = action("unfold", "move the padding of an ONNX file's layers out into Pad nodes")
    for each in (fold, unfold):
        each.add_argument("source", type=Path, metavar="IN.onnx")
        each.add_argument(
            "target", type=Path, metavar="OUT.onnx", help="external weights go to OUT.onnx.data"
        )
        each.add_argument(
            "--shape",
            type=_named_shape,
            action="append",
            default=[],
            metavar="NAME=1,3,224,224",
            help="the shape at which to check a dynamic input; the model stays dynamic",
        )
        each.add_argument(
            "--no-check", action="store_true", help="write the result without running both models"
        )
    for each in (plan, inspect, fold, unfold):
        each.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    {"plan": _plan, "inspect": _inspect}.get(args.action, _convert)(args)


def _numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in re.split(r"[x,]", text.lower().strip("()[], "))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, or a list like 28x31") from None


def _named_shape(text: str) -> tuple[str, list[int]]:
    name, _, shape = text.rpartition("=")
    if not name or min(_numbers(shape)) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not like images=1,3,224,224")
    return name, _numbers(shape)


def _plan(args: argparse.Namespace) -> None:
    size, kernel, stride, dilation = (
        [n for word in words for n in word] for words in (args.size, args.kernel, args.stride, args.dilation)
    )
    if args.axes and len(size) == 1:
        size *= args.axes
    plan_for = partial(padding.plan, size, kernel, stride, dilation)
    given = len(plan_for("same").pads)  # `same` always fits, so an error here is the user's
    if args.axes not in (None, given):
        raise InputError(f"--axes is {args.axes}, but the sizes are for {given}")
    axes = args.axes or max(given, 2)
    if args.rule:
        plan = plan_for(args.rule)
        print(json.dumps(explain.as_data(plan, axes)) if args.json else explain.explain(plan, axes))
        return
    plans: dict[str, padding.Plan | None] = dict.fromkeys(padding.RULES)
    for rule in plans:
        with suppress(InputError):
            plans[rule] = plan_for(rule)
    data = {rule: plan and explain.as_data(plan, axes) for rule, plan in plans.items()}
    print(json.dumps(data) if args.json else explain.compare(plans))


def _inspect(args: argparse.Namespace) -> None:
    require_extra("onnx", "onnx")
    from gridsight.padding.convert.onnx_models.files import load

    survey = padding.inspect(load(args.source).model)
    print(json.dumps([asdict(row) for row in survey]) if args.json else survey)


def _convert(args: argparse.Namespace) -> None:
    require_extra("onnx", "onnx", *(() if args.no_check else ("onnxruntime",)))
    from gridsight.console import say
    from gridsight.padding.convert.onnx_models.files import convert_file

    convert = padding.fold if args.action == "fold" else padding.unfold
    report, tried = convert_file(convert, args.source, args.target, dict(args.shape), not args.no_check)
    print(json.dumps([asdict(line) for line in report]) if args.json else report)
    checked = "unchecked" if args.no_check else f"with the same outputs on random input of {', '.join(tried)}"
    say(f"Wrote {args.target}, {checked}")
