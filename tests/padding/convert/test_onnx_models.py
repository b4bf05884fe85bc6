import cProfile
import pstats
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import parser

from benchmarks.padding import chain_model
from benchmarks.padding_graphs import check_onnx_graph, onnx_session
from gridsight import InputError, padding

WEIGHT = "float[1,1,3,3] w = {1, 2, 3, 4, 5, 6, 7, 8, -9}"
ONE = "int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}"
UNEVEN = "int64[8] p = {0, 0, 0, 1, 0, 0, 2, 1}"
LOWEST = "float v = {-inf}"
POOL = "kernel_shape = [3, 3]"


def model_of(body, constants=ONE, opset=18, x="float[1,1,8,9] x", y="float[?,?,?,?] y", ir=10, after=""):
    header = f'<ir_version: {ir}, opset_import: ["": {opset}, "local": 1]>'
    return parser.parse_model(f"{header} g ({x}) => ({y}) <{WEIGHT}, {constants}> {{ {body} }} {after}")


def convert(how, model, sizes=((8, 9),), dtype=np.float32, **others):
    before = model.SerializeToString()
    converted, report = how(model)
    assert model.SerializeToString() == before
    onnx.checker.check_model(converted)
    for size in sizes:
        feeds = {"x": np.random.default_rng(0).integers(-99, 99, (1, 1, *size)).astype(dtype), **others}
        expected, got = (onnx_session(each).run(None, feeds) for each in (model, converted))
        for one, other in zip(expected, got, strict=True):
            np.testing.assert_allclose(other, one, rtol=1e-6, atol=1e-5, strict=True)
    return converted, report


def operators(graph):
    return [node.op_type for node in graph.node]


def settings(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def test_random_graphs_keep_their_outputs():
    outcomes = sum(map(check_onnx_graph, range(500)), Counter())
    assert all(outcomes[each] > 20 for each in ("folded", "partly folded", "unfolded", "kept")), outcomes


@pytest.mark.parametrize(
    ("body", "constants", "opset", "expected"),
    [
        ("t = Pad(x, p) y = Conv<pads = [1, 0, 0, 0]>(t, w)", UNEVEN, 18, {"pads": [1, 1, 2, 1]}),
        ("t = Pad<pads = [0, 0, 0, 1, 0, 0, 2, 1]>(x) y = Conv(t, w)", ONE, 10, {"pads": [0, 1, 2, 1]}),
        (
            "t = Pad(x, p, , a) y = Conv(t, w)",
            "int64[4] p = {1, 2, 3, 4}, int64[2] a = {-1, 2}",
            18,
            {"pads": [2, 1, 4, 3]},
        ),
        ("t = Pad(x, p) u = Pad(t, p) y = Conv(u, w)", ONE, 13, {"pads": [2, 2, 2, 2]}),
        ("q = Add(p, p) t = Pad(x, q) y = Conv(t, w)", ONE, 13, {"pads": [2, 2, 2, 2]}),
        ('t = Pad(x, p) y = Conv<auto_pad = "VALID">(t, w)', ONE, 18, {"pads": [1, 1, 1, 1]}),
        (
            't = Pad(x, p) y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(t, w)',
            ONE,
            18,
            {"pads": [1, 2, 2, 2]},
        ),
        (
            't = Pad(x, p) y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(t, w)',
            ONE,
            18,
            {"pads": [2, 2, 1, 2]},
        ),
        ('t = Pad<mode = "reflect">(x, p) y = Conv(t, w)', ONE, 18, "ONNX pads with zeros only"),
        (f"t = Pad(x, p) y = MaxPool<{POOL}>(t)", ONE, 18, "zeros would beat an input that is negative"),
        (f"r = Relu(x) t = Pad(r, p) y = MaxPool<{POOL}>(t)", UNEVEN, 18, {"pads": [0, 1, 2, 1]}),
        (
            f"r = Clip(x, v) t = Pad(r, p) y = MaxPool<{POOL}>(t)",
            ONE + ", float v = {0}",
            18,
            {"pads": [1] * 4},
        ),
        (f"r = Clip(x, v) t = Pad(r, p) y = MaxPool<{POOL}>(t)", ONE + ", float v = {-50}", 18, "negative"),
        (f"t = Pad(x, p, v) y = MaxPool<{POOL}>(t)", f"{UNEVEN}, {LOWEST}", 18, {"pads": [0, 1, 2, 1]}),
        (
            f"t = Pad(x, p, v) y = MaxPool<{POOL}, pads = [0, 0, 1, 0]>(t)",
            f"{UNEVEN}, {LOWEST}",
            18,
            "at most 2",
        ),
        (f"t = Pad(x, p, v) y, i = MaxPool<{POOL}>(t)", f"{ONE}, {LOWEST}", 18, "indices"),
        (f"t = Pad(x, p) y = AveragePool<{POOL}>(t)", UNEVEN, 18, {"count_include_pad": 1}),
        (f"t = Pad(x, p) y = AveragePool<{POOL}, pads = [1, 0, 0, 0]>(t)", ONE, 18, "out of the count"),
        (f"t = Pad(x, p) y = AveragePool<{POOL}, ceil_mode = 1, strides = [2, 2]>(t)", ONE, 18, "ceil_mode"),
        (
            f"t = Pad(x, p) y = AveragePool<{POOL}, ceil_mode = 1, strides = [1, 2]>(t)",
            ONE,
            18,
            {"pads": [1] * 4},
        ),
        ("t = Pad(x, p, v) y = Conv(t, w)", ONE + ", float v = {2}", 18, "fills with 2"),
        ("t = Pad(x, p) y = Conv(t, w)", "int64[8] p = {0, 0, -1, 1, 0, 0, 1, 1}", 18, "crops"),
        ("t = Pad(x, p) y = Conv(t, w)", "int64[8] p = {1, 0, 1, 1, 0, 0, 1, 1}", 18, "batch or channel"),
        (
            "v = ReduceMax<keepdims = 0>(x) t = Pad(x, p, v) y = Conv(t, w)",
            ONE,
            18,
            "fill value is computed at run time",
        ),
        (
            "s = Shape(x) q = Concat<axis = 0>(p, s) t = Pad(x, q) y = Relu(t)",
            "int64[4] p = {0, 0, 1, 1}",
            18,
            "run time",
        ),
        ("t = Pad(x, p) y = ConvTranspose(t, w)", ONE, 18, "crops its output"),
        ("t = Pad(w, p) y = Conv(x, t)", ONE, 18, "cannot take it in"),
        ("y = Pad(x, p) z = Relu(x)", ONE, 18, "an output of its graph"),
    ],
)
def test_fold(body, constants, opset, expected):
    model = model_of(body, constants, opset)
    folded, report = convert(padding.fold, model)
    if isinstance(expected, str):
        assert expected in report[0].detail
        assert folded == model
    else:
        assert expected.items() <= settings(folded.graph.node[-1]).items()
        assert "auto_pad" not in settings(folded.graph.node[-1])
        assert not {"Pad", "Add"} & set(operators(folded.graph))
        assert opset < 11 or "p" not in [each.name for each in folded.graph.initializer]


@pytest.mark.parametrize("opset", [7, 10, 11, 18, 22])
def test_unfold_and_back_at_any_opset(opset):
    model = model_of(
        f"t = Conv<pads = [0, 1, 2, 1]>(x, w) y = MaxPool<{POOL}, pads = [1, 0, 0, 2]>(t)", opset=opset
    )
    unfolded, _ = convert(padding.unfold, model)
    assert [kind for kind in operators(unfolded.graph) if kind != "Constant"] == [
        "Pad",
        "Conv",
        "Pad",
        "MaxPool",
    ]
    assert list(map(settings, convert(padding.fold, unfolded)[0].graph.node)) == list(
        map(settings, model.graph.node)
    )


@pytest.mark.parametrize(("kind", "dtype"), [("int8", np.int8), ("uint8", np.uint8), ("float16", np.float16)])
def test_a_max_pool_of_another_type(kind, dtype):
    model = model_of(
        f"y = MaxPool<{POOL}, pads = [2, 2, 2, 2]>(x)", x=f"{kind}[1,1,8,9] x", y=f"{kind}[?,?,?,?] y"
    )
    unfolded, _ = convert(padding.unfold, model, dtype=dtype)
    assert operators(convert(padding.fold, unfolded, dtype=dtype)[0].graph) == ["MaxPool"]


@pytest.mark.parametrize("how", [padding.fold, padding.unfold])
@pytest.mark.parametrize("width", ["n", "-1"])
def test_same_is_never_frozen_on_a_dynamic_axis(how, width):
    def model(strides):
        made = model_of(
            f't = Pad(x, p) y = Conv<auto_pad = "SAME_UPPER", strides = {strides}>(t, w)',
            x=f"float[1,1,8,{width}] x",
        )
        stale = onnx.helper.make_tensor_value_info("t", onnx.TensorProto.FLOAT, [1, 1, 10, 11])
        return made, onnx.ModelProto(graph=onnx.GraphProto(value_info=[stale]))

    assert convert(how, model([2, 1])[0], [(8, 9), (8, 10)])[1].changed
    dynamic, stale_claim = model([1, 2])
    dynamic.MergeFrom(stale_claim)
    assert how(dynamic).report[0].detail.endswith("depends on the input's size, and the size is dynamic")


def test_sizes_after_a_ceil_mode_pool_are_those_of_the_runtime():
    pool = "MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>"
    convert(
        padding.unfold,
        model_of(f't = {pool}(x) y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(t, w)', opset=13),
    )


def test_a_pad_that_is_also_an_output_stays():
    model = model_of("t = Pad(x, p) y = Conv(t, w)", y="float[?,?,?,?] y, float[?,?,?,?] t")
    folded, (line,) = convert(padding.fold, model)
    assert (line.outcome, operators(folded.graph), folded.graph.node[1].input[0]) == (
        "partly folded",
        ["Pad", "Conv"],
        "x",
    )


def test_amounts_that_a_caller_may_override_are_not_constant():
    inputs = "float[1,1,8,9] x, float[1,1,3,3] w, int64[8] p"
    body = "t = Pad(x, p) y = Conv(t, w)"
    assert "callers can override" in convert(padding.fold, model_of(body, x=inputs))[1][0].detail
    old, _ = convert(padding.fold, model_of(body, x=inputs, ir=3, opset=11))
    assert [each.name for each in old.graph.input] == ["x", "w"]


@pytest.mark.parametrize("flag", [True, False])
def test_subgraphs(flag):
    branches = """
        then_branch = a () => (float[?,?,?,?] u) { t = Pad(x, p) u = Conv(t, w) },
        else_branch = b () => (float[?,?,?,?] u) { t = Conv(outer, w) u = Neg(t) }
    """
    model = model_of(f"outer = Pad(x, p) y = If<{branches}>(flag)", x="float[1,1,8,9] x, bool flag")
    folded, report = convert(padding.fold, model, flag=np.array(flag))
    assert (report.summary, operators(folded.graph)) == ("2 folded", ["If"])
    assert [operators(each.g) for each in folded.graph.node[0].attribute] == [["Conv"], ["Conv", "Neg"]]
    assert convert(padding.unfold, folded, flag=np.array(flag))[1].summary == "2 unfolded"


def test_a_loop_whose_body_hides_the_pads_input():
    body = """b (int64 i, bool go, float[1,1,?,?] r) => (bool on, float[1,1,?,?] next)
        { on = Identity(go) c = Conv(t, w) next = Add(c, r) }"""
    model = model_of(f"r = Relu(x) t = Pad(r, p) y = Loop<body = {body}>(n, , x)", ONE + ", int64 n = {2}")
    assert "hides the name 'r'" in padding.fold(model).report[0].detail


def test_functions():
    function = """<domain: "local", opset_import: ["": 18]>
        Block <steps> (a, k) => (b, c) {
            p = Constant<value_ints = [0, 0, 1, 1, 0, 0, 1, 1]>()
            t = Pad(a, p) b = Conv(t, k) c = Conv<strides: ints = @steps>(t, k)
        }"""
    model = model_of(
        "y, z = local.Block<steps = [2, 2]>(x, w)", y="float[?,?,?,?] y, float[?,?,?,?] z", after=function
    )
    model.functions[0].node[2].attribute.append(onnx.helper.make_attribute("kernel_shape", [3, 3]))
    _, (line,) = convert(padding.fold, model)
    assert line.outcome == "partly folded"
    assert "set by whoever calls its function" in line.detail


def test_another_domains_conv_and_quantised_layers_are_left_alone():
    assert not padding.fold(model_of("t = Pad(x, p) y = local.Conv(t, w)")).report.changed
    body = "t = DequantizeLinear(x, s) y = Conv<pads = [1, 1, 1, 1]>(t, w)"
    assert (
        "quantised" in padding.unfold(model_of(body, "float s = {1}", x="uint8[1,1,8,9] x")).report[0].detail
    )


def test_an_old_average_pool_cannot_count_padding():
    model = model_of(f"t = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1]>(x) y = AveragePool<{POOL}>(t)", opset=6)
    assert "before opset 7" in padding.fold(model).report[0].detail


def test_an_absurd_stride_is_declined_at_once():
    model = model_of(f"t = Pad(x, p) y = AveragePool<{POOL}, strides = [1, {2**50}]>(t)")
    assert "is over 16384" in padding.fold(model).report[0].detail


def test_new_names_are_new():
    model = model_of(
        "y_pad = Relu(x) y_pad_amounts = Relu(y_pad) y = Conv<pads = [1, 1, 1, 1]>(y_pad_amounts, w)"
    )
    assert convert(padding.unfold, model)[1].changed


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("t = Pad(x) y = Conv(t, w)", ONE),
        ("t = Pad(x, p) y = Conv(t)", ONE),
        ("t = Pad(x, p) y = Conv(t, w)", "int64[3] p = {1, 1, 1}"),
        ("t = Pad(x, p) y = Conv(t, w)", "int64[8] p = {1, 1}"),
        ("t = Pad(x, p) y = Conv(t, w)", "int64[4] p = {1, 1, 1, 1}"),
        ("t = Pad(x, p, , a) y = Conv(t, w)", "int64[2] p = {1, 1}, int64[1] a = {7}"),
        ('t = Pad<mode = "mirror">(x, p) y = Conv(t, w)', ONE),
        ("t = Pad(x, p) y = Conv<strides = [0, 1]>(t, w)", ONE),
        ("t = Pad(x, p) y = Conv<pads = [1]>(t, w)", ONE),
        ("t = Pad(x, p) y = Conv<pads = 1.5>(t, w)", ONE),
    ],
)
def test_damaged_nodes(body, constants):
    with pytest.raises(InputError, match="The ONNX model is damaged"):
        padding.fold(model_of(body, constants))


def test_inspect():
    model = model_of(
        """t = Pad(x, p) a = Conv<strides = [2, 2]>(t, w) b = Conv<pads = [2, 2, 0, 0]>(a, w)
        c = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(b, w) y = Conv<pads = [3, 0, 0, 0]>(c, w)""",
        x="float[1,1,h,w] x",
    )
    assert [row.rules for row in padding.inspect(model)] == [
        ("centered", "same_lower"),
        ("causal",),
        ("same_lower",),
        (),
    ]


def test_work_grows_in_proportion_to_the_nodes():
    def calls(nodes):
        model, profile = chain_model(nodes), cProfile.Profile()
        assert (
            profile.runcall(lambda: padding.unfold(padding.fold(model).model)).report.summary
            == f"{nodes // 3} unfolded"
        )
        return pstats.Stats(profile).total_calls

    calls(3)
    assert calls(1500) < 10.5 * calls(150)


def test_blazeface(shared):
    model = onnx.load(shared / "onnx" / "blazeface.onnx")
    folded, report = padding.fold(model)
    assert report.summary == "3 folded, 11 kept, 1 partly folded"
    assert {line.detail for line in report if line.outcome == "kept"} == {"it pads the batch or channel axis"}
    assert "Shape node Shape_1 reads it" in report[0].detail
    assert operators(folded.graph).count("Pad") == 12
    feeds = {"input": np.random.default_rng(0).uniform(-1, 1, (1, 3, 128, 128)).astype(np.float32)}
    for expected, got in zip(*(onnx_session(each).run(None, feeds) for each in (model, folded)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-3)
