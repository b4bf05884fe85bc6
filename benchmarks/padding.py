"""Padded layers against timm and a hand-written F.pad; ONNX folding against onnxslim.

Both sides of a row run in one process, in turns: the peers' interpreter, which runs this module as a script.
"""

import json
import sys
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from benchmarks.harness import Row, alternate
from gridsight import padding

# Input shape, output channels, kernel, stride, groups, calls per timing, and how the layer pads.
CONVOLUTIONS = {
    "small": ((1, 8, 15, 15), 8, 3, 2, 1, 300, "no copy"),
    "small, uneven": ((1, 8, 16, 16), 8, 3, 2, 1, 300, "pads a copy"),
    "large": ((8, 32, 127, 127), 64, 3, 2, 1, 2, "no copy"),
    "large, uneven": ((8, 32, 128, 128), 64, 3, 2, 1, 2, "pads a copy"),
    "large depthwise, uneven": (
        (8, 96, 112, 112),
        96,
        3,
        2,
        96,
        2,
        "crops the output; to train, pads a copy",
    ),
    "stem": ((4, 3, 320, 320), 16, 6, 2, 1, 2, "no copy"),
}


class HandWritten(nn.Conv2d):
    """The fastest way by hand: amounts worked out beforehand for one size."""

    amounts: list[int]

    def forward(self, x):
        return F.conv2d(F.pad(x, self.amounts), self.weight, self.bias, self.stride, 0, 1, self.groups)


def chain_model(nodes):
    """Pad, Conv, Relu, repeated: `nodes` nodes in all."""
    body, tensors = [], []
    for n in range(nodes // 3):
        tensors.append(numpy_helper.from_array(np.array([0, 0, 0, 1, 0, 0, 2, 1]), f"pads{n}"))
        tensors.append(numpy_helper.from_array(np.full((2, 2, 3, 3), 1 / (n + 18), np.float32), f"w{n}"))
        body.append(helper.make_node("Pad", [f"x{n}", f"pads{n}"], [f"p{n}"]))
        body.append(helper.make_node("Conv", [f"p{n}", f"w{n}"], [f"c{n}"], kernel_shape=[3, 3]))
        body.append(helper.make_node("Relu", [f"c{n}"], [f"x{n + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [1, 2, 8, 8]) for n in (0, nodes // 3))
    graph = helper.make_graph(body, "chain", [x], [y], tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def _call(layer, x, backward):
    with torch.set_grad_enabled(backward):
        y = layer(x)
    if backward:
        torch.autograd.grad(y, [x, *layer.parameters()], y)
    if x.is_cuda:
        torch.cuda.synchronize()


def _compare(work, ours, peers, x, calls, note):
    for peer in peers.values():
        peer.load_state_dict(ours.state_dict())
        torch.testing.assert_close(peer.to(x.device)(x), ours.to(x.device)(x), atol=1e-2, rtol=1e-2)
    for backward in (False, True):
        functions = [partial(_call, layer, x, backward) for layer in (ours, *peers.values())]
        own, *others = alternate(*functions, rounds=7, calls=calls)
        for name, seconds in zip(peers, others, strict=True):
            yield Row(f"{work}, forward{' and backward' * backward}", own, seconds, name, note)


def layer_rows(device, cases=CONVOLUTIONS):
    for name, (shape, width, kernel, stride, groups, calls, note) in cases.items():
        arguments = shape[1], width, kernel, stride
        peers = {"F.pad + conv2d": HandWritten(*arguments, groups=groups)}
        peers["F.pad + conv2d"].amounts = padding.plan(shape[2:], kernel, stride).torch
        if find_spec("timm"):
            from timm.layers import Conv2dSame

            peers["timm Conv2dSame"] = Conv2dSame(*arguments, groups=groups)
        x = torch.randn(shape, device=device, requires_grad=True)
        ours = padding.Conv2d(*arguments, "same", groups=groups)
        yield from _compare(f"same Conv2d, {name} ({'x'.join(map(str, shape))})", ours, peers, x, calls, note)


def pool_rows(device, shape=(8, 32, 112, 112)):
    by_hand = nn.Sequential(
        nn.ConstantPad2d(padding.plan(shape[2:], 3, 2).torch, -torch.inf), nn.MaxPool2d(3, 2)
    )
    x = torch.randn(shape, device=device, requires_grad=True)
    work = f"same MaxPool2d, uneven ({'x'.join(map(str, shape))})"
    return _compare(work, padding.MaxPool2d(3, 2, "same"), {"F.pad + max_pool2d": by_hand}, x, 2, "no copy")


def fold_row(name, model, with_peer=True):
    """From bytes to bytes, without running either model."""
    data = model.SerializeToString()
    functions = [lambda: padding.fold(onnx.load_model_from_string(data)).model.SerializeToString()]
    if with_peer and find_spec("onnxslim"):
        from onnxslim import slim

        functions.append(lambda: slim(onnx.load_model_from_string(data)).SerializeToString())
    own, *peer = alternate(*functions, rounds=3)
    note = f"{min(own) / len(model.graph.node) * 1e6:.0f} microseconds a node"
    return Row(f"fold {name}", own, peer[0] if peer else [], "onnxslim", note)


def measure(device, blazeface, full):
    yield from layer_rows(device)
    yield from pool_rows(device)
    yield fold_row("blazeface.onnx", onnx.load(blazeface))
    slimmed = 1_000 if full else 100  # onnxslim takes minutes for the longest chain
    for nodes in (100, 1_000, 10_000):
        yield fold_row(f"a chain of {nodes:,} nodes", chain_model(nodes), with_peer=nodes <= slimmed)


def run(bench):
    words = "pad", "plan", "--size", 5, "--kernel", 3, "--stride", 2
    yield Row("gridsight pad plan, whole command", [bench.gridsight(*words).seconds for _ in range(5)])
    device = bench.device if bench.device == "cpu" else f"cuda:{bench.device}"
    arguments = [device, str(bench.shared / "onnx" / "blazeface.onnx"), bench.full]
    output = bench.peer("-m", "benchmarks.padding", json.dumps(arguments)).output
    yield from (Row(**row) for row in json.loads(output.splitlines()[-1]))


if __name__ == "__main__":
    print(json.dumps([asdict(row) for row in measure(*json.loads(sys.argv[1]))]))
