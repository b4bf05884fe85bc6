"""The layers under torch.compile, torch.export and both ONNX exporters, at sizes other than the example's."""

import io

import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.padding_graphs import onnx_session
from gridsight import padding

pytestmark = [
    pytest.mark.filterwarnings(f"ignore::{kind}") for kind in ("DeprecationWarning", "FutureWarning")
]
SIZES = [(16, 17), (13, 12), (9, 20)]
DYNAMIC = ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)


class Side(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


@pytest.fixture(scope="module")
def every_kind():
    torch.manual_seed(0)
    return Side(
        [
            padding.Conv2d(2, 2, 3, 2, "same"),
            padding.Conv2d(2, 2, (3, 1), (2, 3), "same_lower", (2, 1)),
            padding.Conv2d(2, 2, 4, 2, "same", padding_mode="reflect"),
            padding.Conv2d(2, 2, 3, 2, "keep"),
            padding.Conv2d(2, 2, 3, 1, "causal", padding_mode="circular"),
            padding.ConvTranspose2d(2, 2, 3, 2, "same"),
            padding.ConvTranspose2d(2, 2, 3, 2, "keep"),
            padding.MaxPool2d(3, 2, "same"),
            padding.MaxPool2d(3, 2, "same", 2),
            padding.AvgPool2d(3, 2, "same"),
            padding.AvgPool2d(3, 2, "keep"),
            padding.AvgPool2d(2, 1, (0, 1, 1, 0)),
        ]
    ).eval()


def assert_agrees(run, model, sizes=SIZES):
    for size in sizes:
        x = torch.randn(1, 2, *size)
        assert_close(
            [torch.as_tensor(y) for y in run(x)], [y.detach() for y in model(x)], atol=1e-5, rtol=1e-5
        )


def to_onnx(model, dynamo, dynamic):
    x = torch.randn(1, 2, *SIZES[0])
    if dynamo:
        shapes = DYNAMIC if dynamic else None
        return torch.onnx.export(
            model, (x,), input_names=["x"], dynamic_shapes=shapes, verbose=False
        ).model_proto
    file, axes = io.BytesIO(), {"x": {2: "h", 3: "w"}} if dynamic else None
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return onnx.load_model_from_string(file.getvalue())


def runner(model):
    session = onnx_session(model)
    return lambda x: session.run(None, {"x": x.numpy()})


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_makes_one_graph(every_kind, dynamic):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        every_kind, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=dynamic
    )
    assert_agrees(compiled, every_kind, SIZES if dynamic else SIZES[:1])
    assert len(graphs) == 1


def test_export_with_dynamic_sizes(every_kind):
    program = torch.export.export(every_kind, (torch.randn(1, 2, *SIZES[0]),), dynamic_shapes=DYNAMIC)
    assert_agrees(program.module(), every_kind)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_with_dynamic_sizes(every_kind, dynamo):
    assert_agrees(runner(to_onnx(every_kind, dynamo, dynamic=True)), every_kind)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_same_network_exports_without_pad_nodes(dynamo, dynamic):
    layers = [
        padding.Conv2d(2, 2, 6, 2, "same"),
        nn.BatchNorm2d(2),
        padding.Conv2d(2, 2, 3, 2, "same", bias=False),
    ]
    model = Side(
        [nn.Sequential(*layers, padding.MaxPool2d(2, 1, "same"), padding.AvgPool2d(3, 2, "same"))]
    ).eval()
    exported = to_onnx(model, dynamo, dynamic)
    onnx.checker.check_model(exported, full_check=True)
    assert [node.op_type for node in exported.graph.node] == ["Conv", "Conv", "MaxPool", "AveragePool"]
    assert_agrees(runner(exported), model, SIZES if dynamic else SIZES[:1])


def test_the_old_exporters_pad_arithmetic_folds():
    model = Side([nn.Sequential(nn.ZeroPad2d((0, 1, 2, 3)), nn.Conv2d(2, 2, 3, 2))])
    folded = padding.fold(to_onnx(model, dynamo=False, dynamic=True)).model
    assert [node.op_type for node in folded.graph.node] == ["Conv"]
    assert_agrees(runner(folded), model)
