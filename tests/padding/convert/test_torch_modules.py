import copy
import math
import pickle
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from benchmarks.padding_graphs import check_torch_graph
from gridsight import InputError, padding

INF = math.inf


class Net(nn.Module):
    """A module whose forward is `function(self, x)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        self.conv = nn.Conv2d(2, 2, 3)
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def picture(height=8, width=9):
    return torch.randn(2, 2, height, width)


def convert(how, model, example=None, sizes=((8, 9), (11, 10))):
    """Convert `model`, and check the outputs, the gradients and that `model` is as it was."""
    torch.manual_seed(0)
    before = repr(model), copy.deepcopy(model.state_dict())
    converted, report = how(model, example)
    assert repr(model) == before[0]
    assert_close(model.state_dict(), before[1], rtol=0, atol=0)
    assert converted.state_dict().keys() == before[1].keys()
    assert not {p.data_ptr() for p in model.parameters()} & {p.data_ptr() for p in converted.parameters()}
    for size in sizes if example is None else [example.shape[2:]]:
        x = picture(*size).requires_grad_()
        results = []
        for each in (converted, model):
            torch.manual_seed(1)
            y = each(x.clone())
            results.append((y, torch.autograd.grad(y.nan_to_num(0, 0, 0).sum(), x)))
        assert_close(*results, equal_nan=True, atol=1e-5, rtol=1e-5)
    return converted, report


def test_random_graphs_keep_their_outputs():
    outcomes = sum(map(check_torch_graph, range(120)), Counter())
    assert all(outcomes[each] > 10 for each in ("folded", "partly folded", "unfolded", "kept")), outcomes


@pytest.mark.parametrize(
    ("layers", "outcome", "expected"),
    [
        ([nn.ZeroPad2d((2, 2, 1, 1)), nn.Conv2d(2, 2, 3)], "folded", {"padding": (1, 2)}),
        ([nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3, padding=(2, 0))], "folded", {"padding": (3, 1)}),
        ([nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3, padding="same")], "folded", {"padding": (2, 2)}),
        ([nn.ZeroPad2d(1), nn.ZeroPad2d(2), nn.Conv2d(2, 2, 3)], "folded", {"padding": (3, 3)}),
        ([nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3, padding_mode="reflect")], "folded", {"padding_mode": "zeros"}),
        ([nn.ZeroPad2d((2, 3, 2, 3)), nn.Conv2d(2, 2, 7, 2)], "partly folded", {"padding": (2, 2)}),
        ([nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(2, 2, 3, 2)], "kept", "may read the difference"),
        (
            [nn.ReflectionPad2d(1), nn.Conv2d(2, 2, 3)],
            "folded",
            {"padding": (1, 1), "padding_mode": "reflect"},
        ),
        ([nn.ReplicationPad2d(1), nn.Conv2d(2, 2, 3)], "folded", {"padding_mode": "replicate"}),
        ([nn.CircularPad2d(1), nn.Conv2d(2, 2, 3)], "folded", {"padding_mode": "circular"}),
        ([nn.ReflectionPad2d((1, 2, 1, 1)), nn.Conv2d(2, 2, 3)], "kept", "same amount on both sides"),
        ([nn.ReflectionPad2d(1), nn.Conv2d(2, 2, 3, padding=1)], "kept", "padding of its own"),
        (
            [nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")],
            "kept",
            "padding of its own",
        ),
        ([nn.ZeroPad2d(1), nn.MaxPool2d(3)], "kept", "zeros would beat an input that is negative"),
        ([nn.LeakyReLU(), nn.ZeroPad2d(1), nn.MaxPool2d(3)], "kept", "negative"),
        ([nn.ReLU(True), nn.ZeroPad2d(1), nn.MaxPool2d(3)], "folded", {"padding": (1, 1)}),
        ([nn.ReLU6(), nn.MaxPool2d(2, 1), nn.ZeroPad2d(1), nn.MaxPool2d(3)], "folded", {"padding": (1, 1)}),
        ([nn.ReLU(), nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(3, 2)], "folded", {"ceil_mode": True}),
        ([nn.ConstantPad2d(1, -INF), nn.MaxPool2d(3)], "folded", {"padding": (1, 1)}),
        ([nn.ConstantPad2d(2, -INF), nn.MaxPool2d(3)], "kept", "pads by at most 1 in PyTorch"),
        ([nn.ConstantPad2d(1, -INF), nn.MaxPool2d(3, 4, ceil_mode=True)], "kept", "last window may change"),
        ([nn.ConstantPad2d(1, -INF), nn.MaxPool2d(2, 1, dilation=3)], "kept", "padding alone"),
        ([nn.ZeroPad2d(1), nn.AvgPool2d(3, count_include_pad=False)], "folded", {"count_include_pad": True}),
        ([nn.ZeroPad2d(1), nn.AvgPool2d(5, 1, 1)], "folded", {"padding": (2, 2)}),
        ([nn.ZeroPad2d(1), nn.AvgPool2d(5, 1, 1, count_include_pad=False)], "kept", "out of the count"),
        ([nn.ZeroPad2d(1), nn.AvgPool2d(3, 2, ceil_mode=True)], "kept", "ceil_mode"),
        ([nn.ReflectionPad2d(1), nn.AvgPool2d(3)], "kept", "no reflect padding"),
        ([nn.ConstantPad2d(1, 0.5), nn.Conv2d(2, 2, 3)], "kept", "fills with 0.5"),
        ([nn.ConstantPad2d(1, math.nan), nn.MaxPool2d(3)], "kept", "fills with nan"),
        ([nn.ZeroPad2d((-1, -1, 1, 1)), nn.Conv2d(2, 2, 3)], "kept", "crops"),
        ([nn.ZeroPad3d(1), nn.Conv2d(4, 2, 3)], "kept", "batch or channel axis"),
        ([nn.ZeroPad2d(1), nn.ConvTranspose2d(2, 2, 3)], "kept", "crops its output"),
        ([nn.ZeroPad2d(1), nn.BatchNorm2d(2)], "kept", "1 reads it, and cannot take it in"),
        ([nn.ZeroPad2d(1)], "kept", "an output of the module"),
        ([nn.ZeroPad2d(1), padding.Conv2d(2, 2, 3, 2, "same")], "kept", "no example input fixes it"),
    ],
)
def test_fold(layers, outcome, expected):
    folded, report = convert(padding.fold, nn.Sequential(*layers))
    assert {line.outcome for line in report} == {outcome}
    if outcome == "kept":
        assert expected in report[0].detail
        assert type(folded) is nn.Sequential
    else:
        assert expected.items() <= vars(folded.get_submodule(str(len(layers) - 1))).items()
        assert "Pad" not in repr(folded).replace("padding", "")


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Conv2d(2, 2, 3, padding=(1, 2)), "as [(1, 1) x (2, 2) zeros]"),
        (nn.Conv2d(2, 2, (3, 5), padding="same", padding_mode="circular"), "as [(1, 1) x (2, 2) circular]"),
        (padding.Conv2d(2, 2, 3, 1, "causal", 5, padding_mode="reflect"), "as [(10, 0) x (10, 0) reflect]"),
        (nn.MaxPool2d(3, 2, 1), "as [(1, 1) x (1, 1) -inf]"),
        (nn.AvgPool2d(3, 2, 1), "as [(1, 1) x (1, 1) zeros]"),
        (nn.AvgPool2d(3, 2, 1, count_include_pad=False), "out of the count"),
        (nn.MaxPool2d(3, 4, 1, ceil_mode=True), "last window may change"),
        (nn.ConvTranspose2d(2, 2, 3, padding=1), "crops its output"),
        (padding.Conv2d(2, 2, 3, 2, "same"), "depends on the input's size, and no example input fixes it"),
    ],
)
def test_unfold(layer, expected):
    _, (line,) = convert(padding.unfold, nn.Sequential(layer, nn.Conv2d(2, 2, 1)))
    assert expected in line.detail


def test_a_layer_on_its_own():
    unfolded, report = convert(padding.unfold, nn.Conv2d(2, 2, 3, padding=1))
    assert report.summary == "1 unfolded"
    assert convert(padding.fold, unfolded)[1].summary == "1 folded"


def test_an_unfolded_max_pool_takes_integers_and_folds_back():
    model = nn.Sequential(nn.MaxPool2d(3, 1, 1))
    unfolded = padding.unfold(model).model
    x = torch.randint(-100, -1, (1, 1, 5, 5), dtype=torch.int16)
    assert torch.equal(unfolded(x), model(x))
    assert "pad" not in padding.fold(unfolded).model.code


def test_indices_pin_the_padding():
    pool = nn.MaxPool2d(3, 1, 1, return_indices=True)
    assert "indices" in padding.unfold(nn.Sequential(pool)).report[0].detail
    net = Net(lambda _, x: F.max_pool2d(F.pad(x, [1] * 4, value=-INF), 3, return_indices=True))
    assert "indices" in padding.fold(net).report[0].detail


def test_an_example_allows_more_and_other_sizes_are_then_refused():
    model = nn.Sequential(nn.ZeroPad2d((1, 0, 1, 0)), nn.Conv2d(2, 2, 3, 2))
    folded, (line,) = convert(padding.fold, model, picture(8, 10))
    assert (line.outcome, line.detail) == ("folded", "into 1 (for the example's size)")
    assert folded(torch.ones(5, 2, 8, 10)).shape == (5, 2, 4, 5)
    for twin in (folded, copy.deepcopy(folded), pickle.loads(pickle.dumps(folded))):
        with pytest.raises(InputError, match=r"input size of 1 equal to \(8, 10\)"):
            twin(picture(9, 10))


class HandWrittenSame(nn.Conv2d):
    def forward(self, x):
        totals = [max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[-2:]]
        if any(total > 0 for total in totals):
            x = F.pad(x, [amount for total in totals[::-1] for amount in (total // 2, total - total // 2)])
        return F.conv2d(x, self.weight, self.bias, 2)


def test_amounts_that_follow_from_sizes_need_an_example():
    model = nn.Sequential(HandWrittenSame(2, 2, 3))
    with pytest.raises(InputError, match=r"test_torch_modules.py, line \d+ .* pass an example input"):
        padding.fold(model)
    folded, report = convert(padding.fold, model, picture(9, 11))
    assert report.summary == "1 folded"
    with pytest.raises(InputError, match="was converted with"):
        folded(picture(8, 11))
    by_size = Net(lambda net, x: net.conv(F.pad(x, [x.shape[-1] % 2] * 4)))
    assert convert(padding.fold, by_size)[1][0].detail == "its amounts are computed at run time"
    by_data = Net(lambda net, x: net.conv(F.pad(x, [(x.sum() > 1e9).long().item()] * 4)))
    assert convert(padding.fold, by_data, picture())[1][0].detail == "its amounts are computed at run time"


def test_a_wide_reflection_is_not_handed_to_pytorch():
    net = Net(lambda net, x: net.conv(padding.pad(x, 4, "reflect")))
    assert convert(padding.fold, net, sizes=[(3, 3)])[1].summary == "1 kept"
    assert convert(padding.fold, net, picture())[1].summary == "1 folded"


def test_a_pad_stays_for_the_readers_that_need_it():
    def forward(net, x):
        x = F.pad(x, [1] * 4)
        return net.conv(x) + F.max_pool2d(x, 3, 1) + F.avg_pool2d(x, kernel_size=3, stride=1)

    _, (line,) = convert(padding.fold, Net(forward))
    assert line.outcome == "partly folded"
    assert line.detail.startswith("into conv, avg_pool2d, but a max pool pads with -inf")


def test_shared_layers_stay_shared():
    disagreeing = Net(lambda net, x: net.conv(net.conv(F.pad(x, [2] * 4))))
    folded, report = convert(padding.fold, disagreeing)
    assert (report.summary, folded.conv.padding) == ("1 folded", (0, 0))
    agreeing = Net(lambda net, x: net.conv(net.pad(net.conv(net.pad(x)))), pad=nn.ZeroPad2d(1))
    folded, report = convert(padding.fold, agreeing)
    assert (report.summary, folded.conv.padding) == ("2 folded", (1, 1))


def test_a_layer_that_a_sealed_module_calls_too_is_left_as_it_is():
    conv = nn.Conv2d(2, 2, 3)
    sealed = nn.Sequential(conv)
    sealed.register_forward_hook(lambda *_: None)
    convert(padding.fold, nn.Sequential(nn.ZeroPad2d(1), conv, nn.BatchNorm2d(2), sealed))
    convert(padding.fold, nn.Sequential(sealed, nn.BatchNorm2d(2), nn.ZeroPad2d(1), conv))


def written_between(net, x):
    padded = F.pad(x, [1] * 4)
    return net.act(x) + net.conv(padded)


def written_through_a_view(net, x):
    padded = F.pad(x, [1] * 4)
    x.flatten(2)[..., 0] = 9
    return net.conv(padded)


def written_afterwards(net, x):
    x += net.conv(F.pad(x, [1] * 4))
    return x


def pad_written(net, x):
    padded = F.pad(x, [1] * 4)
    F.hardtanh(padded, 0.5, 1, inplace=True)
    return net.conv(padded)


def negative_again(net, x):
    x = alias = x.abs()
    alias -= 1
    return F.max_pool2d(F.pad(x, [1] * 4), 3)


@pytest.mark.parametrize(
    "forward", [written_between, written_through_a_view, written_afterwards, pad_written, negative_again]
)
def test_writes_in_place_keep_a_pad(forward):
    assert convert(padding.fold, Net(forward, act=nn.ReLU(inplace=True)))[1].summary == "1 kept"


def test_writes_in_place_elsewhere_survive():
    def forward(net, x):
        y = alias = net.conv(F.pad(x, [1] * 4))
        y += x
        count = same = x.shape[0]
        count += 1
        return net.act(alias) * same + count

    assert convert(padding.fold, Net(forward, act=nn.ReLU(inplace=True)))[1].summary == "1 folded"


def test_hooks_keep_what_they_see():
    seen = []
    inner = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3))
    model = nn.Sequential(
        *copy.deepcopy([*inner]), *copy.deepcopy([*inner]), inner, nn.BatchNorm2d(2), *copy.deepcopy([*inner])
    )
    for module in (model[0], model[3], inner):
        module.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].shape[-1]) or output * 2)
    folded, report = convert(padding.fold, model)
    assert [line.detail for line in report] == [
        "it has hooks",
        "3 has hooks",
        "into 7",
        "it is inside 4, which has hooks",
    ]
    seen.clear()
    folded(picture())
    assert seen == [9, 11, 9]


class Renamed(nn.Conv2d):
    pass


class Shifted(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x + 1, weight, bias)


def quantisation_aware():
    return torch.ao.nn.qat.Conv2d(
        2, 2, 3, qconfig=torch.ao.quantization.QConfig(nn.Identity, lambda **_: nn.Identity())
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "detail"),
    [
        (lambda: Renamed(2, 2, 3), "into 1"),
        (lambda: Shifted(2, 2, 3), "cannot take it in"),
        (lambda: parametrizations.weight_norm(nn.Conv2d(2, 2, 3)), "into 1"),
        (lambda: nn.utils.weight_norm(nn.Conv2d(2, 2, 3)), "1 has hooks"),
        (lambda: prune.l1_unstructured(nn.Conv2d(2, 2, 3), "weight", 0.5), "1 has hooks"),
        (quantisation_aware, "1 is quantised"),
    ],
)
def test_subclasses_and_wrapped_weights(make, detail):
    assert detail in convert(padding.fold, nn.Sequential(nn.ZeroPad2d(1), make()))[1][0].detail


def by_mode(net, x):
    x = F.dropout(x, 0.5, net.training)
    return net.conv(F.pad(x, [2] * 4 if net.training else [1] * 4))


@pytest.mark.parametrize("example", [None, picture()])
def test_both_modes_survive(example):
    model = nn.Sequential(Net(by_mode), nn.BatchNorm2d(2))
    folded, report = convert(padding.fold, model, example)
    assert [line.name for line in report] == ["0.pad", "0.pad (in evaluation mode)"]
    assert "training" not in vars(nn.Module)
    folded.load_state_dict(model.state_dict())
    x = picture().double()
    for twin in (
        copy.deepcopy(folded),
        pickle.loads(pickle.dumps(folded)),
        padding.unfold(folded).model,
        folded,
    ):
        assert_close(twin.eval().double()(x), model.eval().double()(x))
        assert twin.train()(x).shape[-1] == 11


def test_a_mix_of_modes_that_was_not_traced_is_refused():
    folded = padding.fold(nn.Sequential(Net(by_mode), Net(by_mode))).model
    folded.get_submodule("0").eval()
    with pytest.raises(InputError, match="mix of train"):
        folded(picture())


class Optional(nn.Conv2d):
    def forward(self, x, mask=None):
        return super().forward(F.pad(x if mask is None else x * mask, [1] * 4))


def test_optional_arguments():
    model, x, mask = Optional(2, 2, 3), picture(), picture()
    folded, _ = convert(padding.fold, model)
    with pytest.raises(InputError, match="the argument 'mask' equal to None"):
        folded(x, mask=mask)
    assert_close(padding.fold(model, (x, mask)).model(x, mask), model(x, mask))


def test_the_example_buffers_and_generator_are_untouched():
    model = nn.Sequential(nn.ReLU(True), nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Dropout())
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    model.register_buffer("unused", torch.ones(1))
    model.names = ["cat"]
    x = picture()
    before, state = x.clone(), torch.get_rng_state()
    folded = padding.fold(model, x).model
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state)
    assert_close(folded.state_dict(), model.state_dict())
    assert folded.names == ["cat"]


def without_gradients(net, x):
    with torch.no_grad():
        return net.conv(x)


def counting(net, x):
    net.calls = getattr(net, "calls", 0) + 1
    return x


def accumulating(_, x):
    total = torch.zeros(2, 2, 8, 9)
    total += x
    return total


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "takes its course from a tensor"),
        (lambda _, x: x + torch.randn(1), "draws random numbers"),
        (lambda _, x: x * random.random(), "changes Python's random generator"),
        (without_gradients, "switches gradients or autocast"),
        (counting, "changes self.calls"),
        (accumulating, "writes into a tensor of fixed size"),
    ],
)
@pytest.mark.parametrize("example", [None, picture()])
def test_what_a_trace_would_get_wrong_is_refused(forward, message, example):
    with pytest.raises(InputError, match=f"Cannot trace Net.*{message}"):
        padding.fold(Net(forward), example)


class Typed(nn.Module):
    def forward(self, x):
        return x + 1 if isinstance(x, torch.Tensor) else x


def test_other_refusals():
    hooked = nn.Sequential()
    hooked.register_forward_hook(lambda *_: None)
    for arguments, message in (
        ((Typed(),), "asks whether a value is a tensor"),
        ((Typed(), picture()), "another output than it does on the example"),
        ((hooked,), "it has hooks"),
        ((nn.Conv2d(3, 3, 3), picture()), "fails on the example"),
        (("model.onnx",), "Expected a torch.nn.Module or an onnx.ModelProto, not str"),
    ):
        with pytest.raises(InputError, match=message):
            padding.fold(*arguments)


def test_inspect():
    model = nn.Sequential(
        nn.ZeroPad2d((2, 3, 2, 3)), nn.Conv2d(2, 2, 7, 2), nn.MaxPool2d(3, 2, 1), nn.Conv2d(2, 2, 3, 1, 5)
    )
    survey = padding.inspect(model, picture(32, 32))
    assert [(row.sizes, row.rules) for row in survey] == [
        ((32, 32), ("same",)),
        ((16, 16), ("centered", "same_lower")),
        ((8, 8), ()),
    ]
    assert [row.rules for row in padding.inspect(model)] == [(), ("centered", "same_lower"), ()]
