import subprocess
import sys

import pytest

from gridsight.cli import main
from tests.inference.tiny import save, tiny_model, write_picture

onnx = pytest.importorskip("onnx")


@pytest.fixture(autouse=True)
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save(tiny_model(), tmp_path / "w.safetensors")


def export(flags):
    return main(f"export --weights w.safetensors {flags}".split())


def test_yolov5s_command_line_works():
    assert export("--include onnx --img 32 48 --opset 12 --simplify --device 0 --out out/") == 0
    model = onnx.load("out/w.onnx")
    assert [side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim] == [1, 3, 32, 48]
    assert model.opset_import[0].version == 12


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--include engine", "trtexec"),
        ("--out w.safetensors", "end in .onnx"),
        ("--opset 7", "--opset must be"),
        ("--conf 0.5", "only with --nms"),
        ("--include torch --nms", "for ONNX"),
        ("--batch 1000000", "limit"),
    ],
)
def test_bad_flags_write_nothing(flags, message, capsys, weights):
    before = weights.read_bytes()
    assert export(flags) == 2
    assert message in capsys.readouterr().err
    assert [path.read_bytes() for path in weights.parent.iterdir()] == [before]


def test_predicting_with_the_export_needs_no_torch(tmp_path):
    export("")
    write_picture(tmp_path / "a.jpg")
    program = "import sys, gridsight.cli as cli; print(cli.main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "predict", "--weights", "w.onnx", "--source", "a.jpg"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("0 False\n")
