"""Random pad-and-layer graphs, in PyTorch and in ONNX, each put through fold and unfold and then run.

Inputs and weights are small integers, so sums are exact in any order and outputs have to be equal.
The tests run a few hundred seeds, and `benchmarks.padding_checks` many more.
"""

import math
import random
from collections import Counter
from contextlib import suppress

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from gridsight import InputError, padding
from gridsight.onnx_runtime import onnxruntime

CHANNELS = 2


def draw_pad(rng, axes, kind):
    """(pairs for every axis but the batch, mode, value), leaning towards pads that may fold."""
    pairs = [(rng.choice([0, 1, 1, 2, 3]), rng.choice([0, 1, 1, 2])) for _ in range(axes)]
    if rng.random() < 0.45:
        pairs = [(rng.choice([0, 1, 1, 2]),) * 2 for _ in range(axes)]
    if rng.random() < 0.04:
        pairs[0] = (-1, pairs[0][1])
    mode = rng.choice(["constant"] * 9 + ["reflect", "replicate", "circular"])
    value = rng.choice([0] * 10 + [1, math.nan] + [-math.inf] * 12 * (kind == "max"))
    channels = (0, 1) if kind in ("max", "average") and mode == "constant" and rng.random() < 0.05 else (0, 0)
    return [channels, *pairs], mode, value if mode == "constant" else 0


def draw_window(rng, axes, kind):
    kernel = [rng.choice([1, 2, 3, 3, 4, 5]) for _ in range(axes)]
    stride = [rng.choice([1, 1, 2, 2, 3]) for _ in range(axes)]
    dilation = [1 if kind == "average" else rng.choice([1, 1, 1, 2]) for _ in range(axes)]
    return kernel, stride, dilation


def draw_kinds(rng):
    first = rng.choice(["conv"] * 4 + ["max"] * 3 + ["average"] * 2 + ["transposed"])
    return [first] + [rng.choice([first, "conv", "max", "average"])] * (rng.random() < 0.25)


def draw_input(rng, sizes):
    return (
        np.random.default_rng(rng.getrandbits(32)).integers(-9, 10, (1, CHANNELS, *sizes)).astype(np.float32)
    )


def assert_equal(expected, got, what):
    assert len(expected) == len(got), what
    for one, other in zip(expected, got, strict=True):
        assert one.shape == other.shape, f"{what}: {one.shape} became {other.shape}"
        # Only averages are rounded. ONNX Runtime's kernels give either -inf or this for a maximum of -infs.
        one, other = (np.maximum(each, np.finfo(np.float32).min) for each in (one, other))
        np.testing.assert_allclose(other, one, rtol=1e-6, atol=1e-6, err_msg=what)


def conversions(model, *example):
    """Each conversion of `model`, and each of those converted back."""
    for first, second in ((padding.fold, padding.unfold), (padding.unfold, padding.fold)):
        once = first(model, *example)
        yield first.__name__, once
        if once.report.changed:
            yield f"{first.__name__}, then {second.__name__}", second(once.model, *example)


class RandomModule(nn.Module):
    def __init__(self, rng, axes):
        super().__init__()
        kinds = draw_kinds(rng)
        self.relu = rng.random() < 0.5
        self.pads = [draw_pad(rng, axes, kinds[0]) for _ in range(rng.choice([1, 1, 1, 2]))]
        self.style = rng.choice(["function", "module", "gridsight"])
        self.pad_modules = nn.ModuleList(_pad_module(axes, *pad) for pad in self.pads)
        self.layers = nn.ModuleList(_torch_layer(rng, axes, kind) for kind in kinds)
        self.twist = rng.choice([None] * 12 + ["output", "shared", "write input", "write pad", "write early"])
        for parameter in self.parameters():
            parameter.data = (
                torch.tensor([rng.randint(-3, 3) for _ in range(parameter.numel())])
                .view_as(parameter)
                .float()
            )

    def forward(self, x):
        x = source = F.relu(x) if self.relu else x + 1
        if self.twist == "write early":
            source -= 3
        for (pairs, mode, value), module in zip(self.pads, self.pad_modules, strict=True):
            amounts = padding.Padding(tuple(pairs if any(pairs[0]) else pairs[1:])).torch
            if self.style == "module" and not any(pairs[0]):
                x = module(x)
            else:
                x = (padding.pad if self.style == "gridsight" else F.pad)(x, amounts, mode, value)
        if self.twist == "write input":
            source.mul_(2)
        if self.twist == "write pad":
            x[..., 0] = 5
        outputs = [layer(x) for layer in self.layers]
        return (
            outputs
            + [x] * (self.twist == "output")
            + ([self.layers[0](source)] if self.twist == "shared" else [])
        )


def _pad_module(axes, pairs, mode, value):
    name = {
        "constant": "Constant",
        "reflect": "Reflection",
        "replicate": "Replication",
        "circular": "Circular",
    }[mode]
    amounts = tuple(padding.Padding(tuple(pairs[1:])).torch)
    return getattr(nn, f"{name}Pad{axes}d")(amounts, *[value] * (mode == "constant"))


def _torch_layer(rng, axes, kind):
    kernel, stride, dilation = draw_window(rng, axes, kind)
    home, own = nn, [rng.randint(0, size // 2) for size in kernel] if rng.random() < 0.4 else 0
    if rng.random() < 0.2:
        home, own = padding, rng.choice(padding.RULES)
    ceil_mode = home is nn and rng.random() < 0.3
    if kind == "max":
        return getattr(home, f"MaxPool{axes}d")(kernel, stride, own, dilation, ceil_mode=ceil_mode)
    if kind == "average":
        return getattr(home, f"AvgPool{axes}d")(kernel, stride, own, ceil_mode, rng.random() < 0.6)
    if kind == "transposed":
        return getattr(home, f"ConvTranspose{axes}d")(CHANNELS, 2, kernel, stride, own, dilation=dilation)
    mode = rng.choice(["zeros"] * 6 + ["reflect", "replicate", "circular"])
    return getattr(home, f"Conv{axes}d")(CHANNELS, 2, kernel, stride, own, dilation, padding_mode=mode)


def _run_module(model, x):
    with torch.no_grad():
        return [output.numpy() for output in model(torch.from_numpy(x))]


def check_torch_graph(seed):
    """Raise if an output changes. Returns how often each outcome was reported."""
    rng = random.Random(seed)
    runs = []
    while not runs:
        axes = rng.choice([1, 2, 2, 3])
        model = RandomModule(rng, axes)
        for _ in range(3):
            x = draw_input(rng, [rng.randint(2, 11) for _ in range(axes)])
            with suppress(RuntimeError, AssertionError, InputError):  # too small for this graph
                runs.append((x, _run_module(model, x)))
    example = [torch.from_numpy(runs[0][0])] * (rng.random() < 0.5)
    outcomes = Counter()
    for name, (converted, report) in conversions(model, *example):
        outcomes.update(line.outcome for line in report)
        for number, (x, expected) in enumerate(runs):
            try:
                got = _run_module(converted, x)
            except InputError as error:
                # What holds at the example's size alone has to refuse other sizes.
                assert example and number and "was converted with" in str(error), (
                    f"seed {seed}, {name}: {error}"
                )
                outcomes["refused another size"] += 1
            else:
                assert_equal(expected, got, f"PyTorch seed {seed}, {name}")
    assert_equal(runs[0][1], _run_module(model, runs[0][0]), f"PyTorch seed {seed}, the original")
    return outcomes


def random_onnx_model(rng, sizes, dynamic):
    axes, opset, kinds = len(sizes), rng.choice([7, 10, 11, 13, 18, 19, 22]), draw_kinds(rng)
    nodes, initializers = [helper.make_node(rng.choice(["Relu", "Neg"]), ["x"], ["t0"])], []

    def constant(name, values, dtype):
        tensor = numpy_helper.from_array(np.array(values, dtype), name)
        if opset < 9 or rng.random() < 0.5:
            initializers.append(tensor)
        else:
            nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        return name

    count = rng.choice([1, 1, 1, 2])
    for number in range(count):
        pairs, mode, value = draw_pad(rng, axes, kinds[0])
        if math.isnan(value) and "max" in kinds:
            value = 1  # ONNX does not define a maximum over NaN, and ONNX Runtime's depends on its kernel
        mode = {"replicate": "edge", "circular": "wrap" if opset >= 19 else "edge"}.get(mode, mode)
        pairs, inputs, settings = [(0, 0), *pairs], [f"t{number}"], {"mode": mode}
        if opset < 11:
            settings |= {"pads": padding.Padding(tuple(pairs)).onnx, "value": float(value)}
        else:
            listed = list(range(axes + 2))
            if opset >= 18 and rng.random() < 0.5:
                listed = [axis - rng.choice([0, axes + 2]) for axis in rng.sample(listed[1:], axes + 1)]
            inputs.append(
                constant(f"pads{number}", padding.Padding(tuple(pairs[a] for a in listed)).onnx, np.int64)
            )
            inputs.append(
                constant(f"value{number}", value, np.float32) if value or rng.random() < 0.5 else ""
            )
            inputs += [constant(f"axes{number}", listed, np.int64)] if len(listed) < axes + 2 else []
        nodes.append(helper.make_node("Pad", inputs, [f"t{number + 1}"], **settings))
    outputs = [f"t{count}"] * (rng.random() < 0.06)
    for number, kind in enumerate(kinds):
        operator, settings, weight = _onnx_layer(rng, axes, kind, opset)
        inputs = [f"t{count}", *([constant(f"w{number}", weight, np.float32)] if weight is not None else [])]
        nodes.append(helper.make_node(operator, inputs, [f"y{number}"], **settings))
        outputs.append(f"y{number}")
    shape = [1, CHANNELS, *([f"n{axis}" for axis in range(axes)] if dynamic else sizes)]
    graph = helper.make_graph(
        nodes,
        "random",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * (axes + 2)) for name in outputs],
        initializers,
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def _onnx_layer(rng, axes, kind, opset):
    kernel, stride, dilation = draw_window(rng, axes, kind)
    settings, weight = {"kernel_shape": kernel, "strides": stride}, None
    if rng.random() < 0.25:
        settings["auto_pad"] = rng.choice(["VALID", "SAME_UPPER", "SAME_UPPER", "SAME_LOWER"])
    elif rng.random() < 0.5:
        settings["pads"] = [rng.randint(0, size // 2) for size in kernel * 2]
    if kind in ("conv", "transposed"):
        weight = np.reshape([rng.randint(-3, 3) for _ in range(4 * math.prod(kernel))], (2, 2, *kernel))
        settings["dilations"] = dilation
        if rng.random() < 0.5:
            del settings["kernel_shape"]
    elif opset >= 10:
        settings["ceil_mode"] = int(rng.random() < 0.3)
        if kind == "max" or opset >= 19:
            settings["dilations"] = draw_window(rng, axes, "max")[2]
    if kind == "average":
        settings["count_include_pad"] = int(rng.random() < 0.6)
    operator = {"conv": "Conv", "transposed": "ConvTranspose", "max": "MaxPool", "average": "AveragePool"}[
        kind
    ]
    return operator, settings, weight


def onnx_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _fits(model, x):
    """Whether every window fits into its padded input. ONNX leaves the other case undefined."""
    sized = onnx.ModelProto.FromString(model.SerializeToString())
    sized.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape))
    inferred = onnx.shape_inference.infer_shapes(sized).graph
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim]
        for v in (*inferred.value_info, *inferred.output)
    }
    shapes |= {tensor.name: tensor.dims for tensor in inferred.initializer}
    for node in (node for node in inferred.node if node.output[0].startswith("y")):
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        kernel = settings.get("kernel_shape") or shapes[node.input[1]][2:]
        pads = padding.Padding.from_onnx(settings.get("pads", [0, 0] * len(kernel))).pads
        axes = zip(
            shapes[node.input[0]][2:], pads, kernel, settings.get("dilations", [1] * len(kernel)), strict=True
        )
        if b"SAME" not in settings.get("auto_pad", b"") and any(
            n + sum(p) <= d * (k - 1) for n, p, k, d in axes
        ):
            return False
    return True


def check_onnx_graph(seed):
    """Raise if an output changes. Returns how often each outcome was reported."""
    rng = random.Random(seed)
    runs = []
    while not runs:
        axes, dynamic = rng.choice([1, 2, 2, 3]), rng.random() < 0.5
        inputs = [
            draw_input(rng, [rng.randint(2, 11) for _ in range(axes)]) for _ in range(3 if dynamic else 1)
        ]
        model = random_onnx_model(rng, inputs[0].shape[2:], dynamic)
        with suppress(Exception):  # ONNX Runtime refuses this graph, or this size
            session = onnx_session(model)
            runs += ((x, session.run(None, {"x": x})) for x in inputs if _fits(model, x))
    before = model.SerializeToString()
    outcomes = Counter()
    for name, (converted, report) in conversions(model):
        outcomes.update(line.outcome for line in report)
        onnx.checker.check_model(converted)
        session = onnx_session(converted)
        for x, expected in runs:
            assert_equal(expected, session.run(None, {"x": x}), f"ONNX seed {seed}, {name}")
    assert model.SerializeToString() == before, f"ONNX seed {seed}: the original changed"
    return outcomes
