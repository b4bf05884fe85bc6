import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gridsight import InputError, padding
from gridsight.padding import Padding

# size, kernel, stride, dilation, rule, (before, after), output
TABLE = [
    (5, 3, 1, 1, "valid", (0, 0), 3),
    (5, 3, 1, 1, "same", (1, 1), 5),
    (5, 3, 1, 1, "keep", (1, 1), 5),
    (5, 3, 2, 1, "keep", (3, 3), 5),
    (5, 3, 2, 1, "same", (1, 1), 3),
    (224, 7, 2, 1, "same", (2, 3), 112),
    (224, 7, 2, 1, "centered", (3, 3), 112),
    (640, 6, 2, 1, "centered", (2, 2), 320),
    (8, 4, 1, 1, "same_lower", (2, 1), 8),
    (22, 3, 1, 2, "same", (2, 2), 22),
    (5, 3, 1, 1, "full", (2, 2), 7),
    (6, 3, 2, 2, "causal", (4, 0), 3),
]


@pytest.mark.parametrize(("size", "kernel", "stride", "dilation", "rule", "pair", "output"), TABLE)
def test_known_cases_by_value(size, kernel, stride, dilation, rule, pair, output):
    plan = padding.plan(size, kernel, stride, dilation, rule)
    assert (plan.pads, plan.output) == ((pair,), (output,))

    layer = padding.Conv1d(1, 1, kernel, stride, rule, dilation, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.arange(1.0, kernel + 1))
    cells = [0] * pair[0] + list(range(1, size + 1)) + [0] * pair[1]
    by_hand = [sum((t + 1) * cells[i * stride + t * dilation] for t in range(kernel)) for i in range(output)]
    assert layer(torch.arange(1.0, size + 1)[None])[0].tolist() == by_hand


def test_every_rule_follows_its_formula():
    for n, k, s, d in itertools.product(range(1, 14), range(1, 6), range(1, 6), range(1, 4)):
        e, shrunk = d * (k - 1) + 1, math.ceil(n / s)
        same, keep = max((shrunk - 1) * s + e - n, 0), (n - 1) * s + e - n
        expected = {
            "same": ((same // 2, same - same // 2), shrunk),
            "same_lower": ((same - same // 2, same // 2), shrunk),
            "keep": ((keep // 2, keep - keep // 2), n),
            "full": ((e - 1, e - 1), (n + e - 2) // s + 1),
            "causal": ((e - 1, 0), shrunk),
        }
        if e % 2:
            expected["centered"] = ((e // 2, e // 2), shrunk)
        if n >= e:
            expected["valid"] = ((0, 0), (n - e) // s + 1)
        for rule, (pair, output) in expected.items():
            plan = padding.plan(n, k, s, d, rule)
            assert (plan.pads, plan.output) == ((pair,), (output,)), (n, k, s, d, rule)


def test_unequal_axes_and_both_orders():
    plan = padding.plan((28, 31), (3, 5), dilation=(2, 3))
    assert (plan.pads, plan.output) == (((2, 2), (6, 6)), (28, 31))
    plan = padding.plan((8, 9, 10), (2, 4, 7), (1, 1, 2))
    assert plan.pads == ((0, 1), (1, 2), (2, 3))
    assert plan.torch == [2, 3, 1, 2, 0, 1]
    assert plan.onnx == [0, 1, 2, 1, 2, 3]
    assert Padding.from_torch(plan.torch) == Padding.from_onnx(plan.onnx) == Padding(plan.pads)
    assert F.pad(torch.ones(8, 9, 10), plan.torch).shape == (9, 12, 15)


def test_sizes_may_come_from_numpy_and_torch():
    expected = padding.plan((28, 31), 3, 2)
    assert padding.plan(np.array([28, 31]), np.int64(3), torch.tensor(2)) == expected
    assert padding.plan(torch.empty(1, 1, 28, 31).shape[2:], [3], 2) == expected


def test_split_evenly_puts_the_extra_after():
    assert [padding.split_evenly(total) for total in (0, 1, 4, 5)] == [(0, 0), (0, 1), (2, 2), (2, 3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5, 3, 1, 1, "SAME"), "no padding rule 'SAME'. Choose from: valid, same,"),
        ((0, 3), "size must be at least 1"),
        ((5, 3, 0), "stride must be at least 1"),
        ((5, 3.0), "kernel must be a whole number"),
        ((5, True), "kernel must be a whole number"),
        (("5", 3), "size must be a whole number"),
        (((), 3), "size has 0 values"),
        (((5, 5), (3, 3, 3)), "size has 2 values for 3 axes"),
        (((1, 3, 5, 5), 3), "Leave the batch and the channels out"),
        ((2, 3, 1, 1, "valid"), "no window fits"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        padding.plan(*arguments)


def test_each_part_imports_only_what_it_needs():
    script = """
import sys
from gridsight.cli import main
assert main(["pad", "plan", "--size", "5", "--kernel", "3"]) == 0
assert not {"torch", "numpy", "onnx", "rich"} & sys.modules.keys()
import onnx.parser
from gridsight import padding
padding.fold(onnx.parser.parse_model('<opset_import: ["": 18]> g (float x) => (float y) {y = Relu(x)}'))
assert "torch" not in sys.modules
import torch
before = set(sys.modules)
padding.Conv2d(1, 1, 3, 2, "same")(padding.pad(torch.ones(1, 1, 4, 4), 1, "reflect"))
added = {name for name in sys.modules.keys() - before if not name.startswith("gridsight")}
assert not added, added
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
