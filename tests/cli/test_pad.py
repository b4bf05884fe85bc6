import json

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser
from torch import nn

import gridsight
from gridsight import padding
from gridsight.cli import main
from gridsight.onnx_runtime import onnxruntime


@pytest.fixture
def run(capsys):
    def run(*words, code=0):
        assert main(["pad", *map(str, words)]) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run


def save(path, x="float[n,8,h,w] x", tail="y = Relu(c)", external=None):
    model = parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18, "other": 1]> g ({x}) => (float[?,?,?,?] y)
        {{ [edge] t = Pad(x, p) [stem] c = Conv<strides = [2, 2]>(t, weight) {tail} }}"""
    )
    weight = np.random.default_rng(0).standard_normal((8, 8, 3, 3), np.float32)
    tensors = {"p": np.array([0, 0, 0, 0, 0, 0, 1, 1]), "weight": weight}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in tensors.items())
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=bool(external), location=external, size_threshold=0)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outputs(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": np.ones((1, 8, 6, 7), np.float32)})[0]


def test_plan_explains_a_rule(run):
    text = run("plan", "--size", 5, "--kernel", 3, "--stride", 2, "--rule", "keep")
    assert "(5 - 1)*2 + 3 - 5 = 6: 3 before, 3 after" in text
    assert "floor((5 + 3 + 3 - 3)/2) + 1 = 5" in text
    assert "       0 0 0 x x x x x 0 0 0\n  1    ^ ^ ^\n  2        ^ ^ ^\n" in text
    assert "nn.Conv2d(c_in, c_out, 3, stride=2, padding=3)" in text


def test_plan_compares_all_rules(run):
    lines = run("plan", "--size", 2, "--kernel", 3).splitlines()
    assert [line.split()[0] for line in lines[1:8]] == list(padding.RULES)
    assert "none fits" in lines[1]
    plans = json.loads(run("plan", "--size", 2, "--kernel", 3, "--json"))
    assert (plans["valid"], plans["causal"]["pads"], plans["full"]["output"]) == (None, [[2, 0]], [4])


@pytest.mark.parametrize("size", [["28x31"], ["28,31"], ["28", "31"], ["(28,", "31)"], ["28, 31"], ["28X31"]])
def test_plan_takes_sizes_as_people_type_them(run, size):
    plan = json.loads(run("plan", "--size", *size, "--kernel", 4, "--stride", 2, "--rule", "same", "--json"))
    assert (plan["output"], plan["torch"], plan["onnx"]) == ([14, 16], [1, 2, 1, 1], [1, 1, 1, 2])


@pytest.mark.parametrize("rule", padding.RULES)
@pytest.mark.parametrize(
    ("flags", "shape"), [(["8"], (8, 8)), (["8", "--axes", "1"], (8,)), (["8x9x10"], (8, 9, 10))]
)
def test_the_lines_to_paste_agree(run, rule, flags, shape):
    text = run("plan", "--size", *flags, "--kernel", 3, "--stride", 2, "--dilation", 2, "--rule", rule)
    names = {"nn": nn, "gridsight": gridsight, "c_in": 1, "c_out": 1}
    x, results = torch.randn(1, 1, *shape), []
    for line in text.splitlines()[-2:]:
        torch.manual_seed(0)
        results.append(eval(line[len("any size") :], names)(x))
    torch.testing.assert_close(*results)


def test_a_huge_plan_stays_short(run):
    assert len(run("plan", "--size", 10**12, "--kernel", 10**9, "--rule", "full")) < 1500


def test_bad_plans(run):
    assert "stride must be at least 1" in run("plan", "--size", 5, "--kernel", 3, "--stride", 0, code=2)
    assert "no window fits" in run("plan", "--size", 2, "--kernel", 3, "--rule", "valid", code=2)
    assert "--axes is 3" in run("plan", "--size", "5x5", "--kernel", 3, "--axes", 3, code=2)


def test_fold_unfold_and_inspect(run, tmp_path):
    source, folded, back = save(tmp_path / "in.onnx"), tmp_path / "folded.onnx", tmp_path / "back.onnx"
    before = source.read_bytes()
    assert run("fold", source, folded) == "edge [(0, 1) x (0, 1) zeros] folded: into stem\n1 folded\n"
    assert json.loads(run("unfold", folded, back, "--json"))[0]["outcome"] == "unfolded"
    assert [node.op_type for node in onnx.load(folded).graph.node] == ["Conv", "Relu"]
    np.testing.assert_allclose(outputs(back), outputs(source), rtol=1e-5)
    assert source.read_bytes() == before
    assert set(tmp_path.iterdir()) == {source, folded, back}
    fixed = save(tmp_path / "fixed.onnx", x="float[1,8,6,6] x")
    assert run("inspect", fixed).splitlines()[1].split() == [
        "stem",
        "Conv",
        "6x6",
        "3x3",
        "2x2",
        "1x1",
        "(0,",
        "1)",
        "x",
        "(0,",
        "1)",
        "zeros",
        "same",
    ]
    assert json.loads(run("inspect", fixed, "--json"))[0]["rules"] == ["same"]


@pytest.mark.parametrize("fault", ["values", "shapes", "invalid"])
def test_a_wrong_conversion_writes_nothing(run, tmp_path, monkeypatch, fault):
    fold = padding.fold

    def faulty(model):
        converted = fold(model)
        pads = {"values": [1, 1, 0, 0], "shapes": [0, 0, 3, 3], "invalid": [1]}[fault]
        converted.model.graph.node[0].attribute[-1].ints[:] = pads
        return converted

    monkeypatch.setattr(padding, "fold", faulty)
    source, target = save(tmp_path / "in.onnx", external="w.bin"), tmp_path / "out.onnx"
    target.write_text("earlier")
    before = contents(tmp_path)
    assert "nothing was written" in run("fold", source, target, code=1)
    assert contents(tmp_path) == before


def test_the_check_sees_small_scores_beside_large_boxes():
    from gridsight.padding.convert.onnx_models.check import same_values

    rows = np.array([[640, 0.01, 0.02, np.nan]] * 5, np.float32)
    assert same_values(rows, rows * np.float32(1.00001))
    assert not same_values(rows, rows + np.float32([0, 0.005, 0, 0]))


def test_models_that_cannot_be_checked(run, tmp_path):
    target = tmp_path / "out.onnx"
    custom = save(tmp_path / "custom.onnx", tail="y = other.Magic(c)")
    assert "--no-check" in run("fold", custom, target, code=2)
    vague = save(tmp_path / "vague.onnx", x="float[n,c,h,w] x")
    assert "--shape" in run("fold", vague, target, code=2)
    assert "no input 'images'. It has: x" in run("fold", vague, target, "--shape", "images=1,8,5,5", code=2)
    assert not target.exists()
    assert "1 folded" in run("fold", vague, target, "--shape", "x=1,8,5,5")
    assert "1 folded" in run("fold", custom, target, "--no-check")


def test_external_weights_go_with_the_result(run, tmp_path):
    source, target = save(tmp_path / "a" / "in.onnx", external="w.bin"), tmp_path / "b" / "out.onnx"
    target.parent.mkdir()
    expected, before = outputs(save(tmp_path / "whole.onnx")), contents(source.parent)
    for _ in range(2):
        assert "1 folded" in run("fold", source, target)
    assert contents(source.parent) == before
    (source.parent / "w.bin").unlink()
    assert {path.name: path.stat().st_size for path in target.parent.glob("*.data")} == {
        "out.onnx.data": 8 * 8 * 9 * 4
    }
    np.testing.assert_allclose(outputs(target), expected, rtol=1e-5)
    assert "'w.bin', which is missing" in run("inspect", source, code=2)


def test_the_input_and_its_weights_are_never_overwritten(run, tmp_path):
    source = save(tmp_path / "in.onnx", external="out.onnx.data")
    (tmp_path / "link.onnx").symlink_to(source)
    before = contents(tmp_path)
    for name in ("in.onnx", "link.onnx", "out.onnx.data", "out.onnx"):
        assert "would overwrite the input or its weights" in run("fold", source, tmp_path / name, code=2)
    assert "is not a file" in run("fold", source, tmp_path, code=2)
    assert "no folder" in run("fold", source, tmp_path / "new" / "out.onnx", code=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("location", ["../w.bin", "{root}/w.bin", "link.bin"])
def test_weights_outside_the_models_folder_are_refused(run, tmp_path, location):
    source = save(tmp_path / "a" / "in.onnx", external="w.bin")
    (source.parent / "w.bin").rename(tmp_path / "w.bin")
    (source.parent / "link.bin").symlink_to(tmp_path / "w.bin")
    model = onnx.load(source, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(root=tmp_path)
    source.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in run("fold", source, tmp_path / "out.onnx", "--no-check", code=2)


def test_damaged_files(run, tmp_path):
    whole, path = save(tmp_path / "in.onnx").read_bytes(), tmp_path / "bad.onnx"
    assert "no such file" in run("inspect", path, code=2)
    for data in (b"", b"not a model\n", whole[: len(whole) // 2]):
        path.write_bytes(data)
        assert f"{path} is not an ONNX model" in run("fold", path, tmp_path / "out.onnx", code=2)
    source = save(tmp_path / "external.onnx", external="w.bin")
    (tmp_path / "w.bin").write_bytes(bytes(100))
    assert "damaged or cut short" in run("fold", source, tmp_path / "out.onnx", code=2)


def test_names_cannot_steer_the_terminal(run, tmp_path):
    model = onnx.load(path := save(tmp_path / "in.onnx"))
    model.graph.node[1].name = "\x1b[2Jstem"
    onnx.save(model, path)
    for text in (run("inspect", path), run("fold", path, tmp_path / "out.onnx")):
        assert "\\x1b[2Jstem" in text
