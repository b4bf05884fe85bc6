import copy
import math
import pickle
import random

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.padding_graphs import onnx_session
from gridsight import InputError, padding

NUMPY_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def cases(count, dilated=True, rules=(*padding.RULES, "same", None, None)):
    """Seeded (axes, x, kernel, stride, dilation, rule or pairs, pairs) for which a window fits."""
    rng = random.Random(0)
    torch.manual_seed(0)
    while count:
        axes, rule = rng.choice([1, 2, 2, 3]), rng.choice(rules)
        size, kernel, stride, dilation = (
            [rng.randint(1, top) for _ in range(axes)] for top in (9, 4, 3, 1 + dilated)
        )
        if rule in ("valid", "centered", None) and any(
            n <= d * (k - 1) for n, k, d in zip(size, kernel, dilation, strict=True)
        ):
            continue
        pairs = (
            padding.plan(size, kernel, stride, dilation, rule).pads
            if rule
            else [(rng.randint(0, 3), rng.randint(0, 3)) for _ in size]
        )
        yield (
            axes,
            torch.randn(2, 2, *size, dtype=torch.double),
            kernel,
            stride,
            dilation,
            rule or pairs,
            pairs,
        )
        count -= 1


def numpy_pad(x, pairs, mode="constant", **options):
    return torch.from_numpy(np.pad(x.detach().numpy(), [(0, 0), (0, 0), *pairs], mode, **options))


def assert_same_with_gradients(got, expected, inputs):
    assert_close(got, expected)
    weights = torch.randn_like(got)
    assert_close(torch.autograd.grad(got, inputs, weights), torch.autograd.grad(expected, inputs, weights))


@pytest.mark.parametrize("mode", NUMPY_MODES)
def test_convolution_equals_numpy_pad_then_convolution(mode):
    for axes, x, kernel, stride, dilation, setting, pairs in cases(120):
        layer = getattr(padding, f"Conv{axes}d")(
            2, 4, kernel, stride, setting, dilation, 2, padding_mode=mode
        ).double()
        padded = numpy_pad(x, pairs, NUMPY_MODES[mode])
        expected = getattr(F, f"conv{axes}d")(padded, layer.weight, layer.bias, stride, 0, dilation, 2)
        assert_close(layer(x[1]), expected[1])
        assert_same_with_gradients(layer(x), expected, [layer.weight])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_equals_pytorch_at_stride_one():
    for axes, x, kernel, _, dilation, _, _ in cases(60):
        theirs = getattr(nn, f"Conv{axes}d")(2, 3, kernel, 1, "same", dilation).double()
        ours = getattr(padding, f"Conv{axes}d")(2, 3, kernel, 1, "same", dilation).double()
        ours.load_state_dict(theirs.state_dict())
        assert_same_with_gradients(ours(x.requires_grad_()), theirs(x), [x])


def test_same_and_centered_differ_in_values_alone():
    same, centered = (padding.Conv2d(1, 1, 7, 2, rule) for rule in ("same", "centered"))
    centered.load_state_dict(same.state_dict())
    x = torch.randn(1, 1, 224, 224)
    assert same(x).shape == centered(x).shape == (1, 1, 112, 112)
    assert not torch.allclose(same(x), centered(x), atol=0.1)
    assert_close(same(x)[..., 2:, 2:], centered(x[..., 1:, 1:])[..., 2:, 2:])  # they are one pixel apart


def test_unequal_axes_keep_their_sizes():
    layer, x = padding.Conv2d(1, 1, (3, 5), 1, "same", (2, 3)), torch.randn(1, 1, 28, 31)
    assert_close(layer(x), F.conv2d(F.pad(x, [6, 6, 2, 2]), layer.weight, layer.bias, dilation=(2, 3)))


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
@pytest.mark.parametrize(("rule", "auto_pad"), [("same", "SAME_UPPER"), ("same_lower", "SAME_LOWER")])
def test_equals_auto_pad_in_onnx(operator, rule, auto_pad):
    for axes, x, kernel, stride, _, _, _ in cases(25, rules=[rule]):
        stride = list(map(min, stride, kernel))  # past this, the two oracles disagree with each other
        channels = (2, 2) if "Conv" in operator else ()
        layer = getattr(padding, f"{operator.replace('Average', 'Avg')}{axes}d")(
            *channels, kernel, stride, rule
        )
        feeds = {"x": x.float().numpy()} | {name: value.numpy() for name, value in layer.state_dict().items()}
        node = helper.make_node(
            operator, list(feeds), ["y"], kernel_shape=kernel, strides=stride, auto_pad=auto_pad
        )
        values = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in (*feeds, "y")]
        graph = helper.make_graph([node], "one", values[:-1], values[-1:])
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])
        got = layer(x.float()).detach().numpy()
        # The reference evaluator's max pool rounds SAME_LOWER's size down, and breaks at stride 1.
        trusted = operator != "MaxPool" or (rule == "same" and max(stride) > 1)
        for oracle in (onnx_session(model), *[ReferenceEvaluator(model)] * trusted):
            np.testing.assert_allclose(
                got, oracle.run(None, feeds)[0], atol=1e-5, err_msg=f"{oracle} {layer}"
            )


@pytest.mark.parametrize("rule", ["same", "same_lower", "keep"])
def test_transposed_is_the_input_gradient_of_the_convolution(rule):
    for axes, x, kernel, stride, dilation, _, _ in cases(80):
        forward = getattr(padding, f"Conv{axes}d")(2, 3, kernel, stride, rule, dilation, bias=False).double()
        backward = getattr(padding, f"ConvTranspose{axes}d")(
            3, 2, kernel, stride, rule, dilation=dilation, bias=False
        )
        backward.double().load_state_dict(forward.state_dict())
        y = forward(x.requires_grad_())
        assert_close(backward(y, output_size=x.shape), torch.autograd.grad(y, x, y)[0])
        sizes = y.shape[2:] if rule == "keep" else [n * s for n, s in zip(y.shape[2:], stride, strict=True)]
        whole = torch.zeros(2, 2, *sizes, dtype=torch.double, requires_grad=True)
        assert_close(backward(y), torch.autograd.grad(forward(whole), whole, y)[0])


def test_transposed_amounts_crop_the_full_output():
    ours = padding.ConvTranspose2d(2, 3, 4, (2, 3), ((0, 3), (2, 1)), output_padding=(1, 2))
    x = torch.randn(1, 2, 5, 6)
    full = F.conv_transpose2d(x, ours.weight, ours.bias, (2, 3), output_padding=(1, 2))
    assert_close(ours(x), full[..., :-3, 2:-1])
    for rule, amount in (("valid", 0), ("centered", 1), ("full", 2), (1, 1)):
        ours, theirs = padding.ConvTranspose2d(2, 3, 3, 2, rule), nn.ConvTranspose2d(2, 3, 3, 2, amount)
        ours.load_state_dict(theirs.state_dict())
        size = [n + 1 for n in theirs(x).shape[2:]]
        assert_close((ours(x), ours(x, size)), (theirs(x), theirs(x, size)))
    with pytest.raises(InputError, match=r"Choose from \[9, 10\]"):
        padding.ConvTranspose2d(2, 3, 3, 2, "same")(x, (11, 12))


def test_a_causal_transposed_convolution_never_looks_ahead():
    layer, x = padding.ConvTranspose1d(1, 1, 5, 2, "causal"), torch.randn(1, 1, 8)
    assert layer(x).shape[-1] == 16
    assert_close(layer(x[..., :3]), layer(x)[..., :6])


def test_max_pool_pads_with_the_lowest_value():
    for axes, x, kernel, stride, dilation, setting, pairs in cases(250):
        x = -x.abs().requires_grad_()
        layer = getattr(padding, f"MaxPool{axes}d")(kernel, stride, setting, dilation)
        padded = F.pad(x, padding.Padding(tuple(pairs)).torch, value=-math.inf)
        expected = getattr(F, f"max_pool{axes}d")(padded, kernel, stride, 0, dilation)
        assert_close(layer(x), expected)
        if expected.isfinite().all():
            assert_same_with_gradients(layer(x), expected, [x])
            layer.return_indices = True
            values, indices = layer(x)
            assert_close(x.flatten(2).gather(2, indices.flatten(2)).view_as(values), expected)


def test_max_pool_of_integers_and_ties_with_the_padding():
    x = torch.full((1, 1, 2, 2), -128, dtype=torch.int8)
    values, indices = padding.MaxPool2d(2, 1, "causal", return_indices=True)(x)
    assert torch.equal(values, x)
    assert indices.unique().tolist() == [0]
    assert padding.MaxPool2d(3, 1, "full")(x + 1).unique().tolist() == [-127]


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("counted", [True, False, None])
def test_average_pool_equals_a_mean_over_windows(counted):
    for axes, x, kernel, stride, _, setting, pairs in cases(200, dilated=False):
        layer = getattr(padding, f"AvgPool{axes}d")(kernel, stride, setting, count_include_pad=counted)
        counts = setting not in ("same", "same_lower", "keep") if counted is None else counted
        windows = numpy_pad(x, pairs, constant_values=0 if counts else math.nan)
        for axis in range(axes):
            windows = windows.unfold(2 + axis, kernel[axis], stride[axis])
        assert_close(layer(x), windows.flatten(-axes).nanmean(-1).nan_to_num(0))


def test_average_pool_with_a_divisor():
    layer = padding.AvgPool2d(2, 2, "same", divisor_override=1)
    assert layer(torch.ones(1, 1, 3, 3)).tolist() == [[[[4, 2], [2, 1]]]]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.shapes.append((function.__name__.partition(".")[0], args[0].shape))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (padding.Conv2d(2, 2, 3, 1, "same"), 8),
        (padding.Conv2d(2, 2, 3, 2, "same"), 9),
        (padding.Conv2d(2, 2, 6, 2, "same"), 8),
        (padding.Conv2d(2, 2, 3, 2, "same_lower"), 8),
        (padding.Conv2d(2, 2, 3, 2, (0, 1, 0, 1)), 7),
        (padding.Conv2d(2, 2, 3, 2, "keep"), 5),
        (padding.ConvTranspose2d(2, 2, 4, 2, "same"), 8),
        (padding.ConvTranspose2d(2, 2, 3, 2, "same_lower"), 8),
        (padding.MaxPool2d(3, 2, "same"), 8),
        (padding.MaxPool2d(2, 2, "same"), 9),
        (padding.AvgPool2d(3, 2, "same"), 8),
    ],
)
def test_no_copy_where_the_layers_own_padding_does_the_job(layer, size):
    x = torch.randn(1, 2, size, size)
    with Operators() as seen:
        layer(x)
    assert len(seen.shapes) == 1, seen.shapes


@pytest.mark.parametrize("kernel", [3, 5])
def test_a_strided_depthwise_convolution_crops_its_small_output_in_inference(kernel):
    layer = padding.Conv2d(16, 16, kernel, 2, "same", groups=16).double().requires_grad_(False)
    x = (
        torch.randn(1, 16, 64, 66, dtype=torch.double)
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
    )
    with Operators() as seen:
        got = layer(x)
    assert seen.shapes == [("convolution", x.shape), ("constant_pad_nd", (1, 16, 33, 34))]
    assert got.is_contiguous(memory_format=torch.channels_last)
    padded = F.pad(x, [kernel // 2 - 1, kernel // 2] * 2)
    assert_same_with_gradients(got, F.conv2d(padded, layer.weight, layer.bias, 2, groups=16), [x])


@pytest.mark.parametrize("rule", padding.RULES)
def test_channels_last_stays(rule):
    x = torch.randn(2, 4, 8, 9).contiguous(memory_format=torch.channels_last)
    for layer in (
        padding.Conv2d(4, 4, 3, 2, rule),
        padding.Conv2d(4, 4, 3, 2, rule, padding_mode="circular"),
        padding.ConvTranspose2d(4, 4, 3, 2, rule),
        padding.MaxPool2d(3, 2, rule),
        padding.AvgPool2d(3, 2, rule),
    ):
        assert layer(x).is_contiguous(memory_format=torch.channels_last), layer


@pytest.mark.parametrize(
    "name", [f"{kind}{n}d" for kind in ("Conv", "ConvTranspose", "MaxPool", "AvgPool") for n in (1, 2, 3)]
)
def test_layers_stand_in_for_those_of_torch(name):
    arguments = (2, 3, 3, 2) if "Conv" in name else (3, 2)
    ours, theirs = getattr(padding, name)(*arguments, "same"), getattr(nn, name)(*arguments, 1)
    assert isinstance(ours, type(theirs))
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert "padding=same" in repr(ours)
    x = torch.randn(1, 2, *[6] * ours.axes)
    for twin in (
        pickle.loads(pickle.dumps(ours)),
        copy.deepcopy(ours),
        torch.fx.symbolic_trace(nn.Sequential(ours)),
    ):
        assert_close(twin(x), ours(x))


def test_every_way_to_write_amounts():
    pairs = ((1, 2), (3, 4))
    for written in (pairs, [[1, 2], [3, 4]], (3, 4, 1, 2), padding.Padding(pairs), np.array(pairs)):
        assert padding.Conv2d(1, 1, 3, padding=written).padding == pairs
    assert padding.Conv2d(1, 1, 3, padding=(1, 2)).padding == (1, 2)
    assert padding.Conv1d(1, 1, 3, padding=(1, 2)).padding == ((1, 2),)
    assert padding.Conv2d(1, 1, 6, 2, "centered").padding == (2, 2)


def test_follows_a_later_change_of_stride():
    layer, x = padding.Conv2d(1, 1, 3, 2, "same"), torch.ones(1, 1, 12, 12)
    assert layer(x).shape[-1] == 6
    layer.stride = (3, 3)
    assert layer(x).shape[-1] == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: padding.Conv2d(1, 1, 3, padding="SAME"), "no padding rule"),
        (lambda: padding.Conv2d(1, 1, 3, padding=-1), "at least 0"),
        (lambda: padding.Conv2d(1, 1, 3, padding=(1, 2, 3)), "3 values for 2 axes"),
        (lambda: padding.Conv2d(1, 1, 3, padding=[(1, 2)]), "pair for each of 2 axes"),
        (lambda: padding.ConvTranspose2d(1, 1, 3, 2, "same", 1), "Leave output_padding out"),
        (lambda: padding.MaxPool2d(3, 2, "same", ceil_mode=True), "ceil_mode cannot be combined"),
        (lambda: padding.AvgPool1d(3, divisor_override=2), "no divisor_override"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(InputError, match=message):
        make()
