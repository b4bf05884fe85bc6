import ast
import os
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import gridsight
from gridsight import GridsightError, InputError
from gridsight.model.spec import ACTIVATIONS
from tests.inference.tiny import NAMES, NECK, OLDER, picture, save, tiny_model

onnx = pytest.importorskip("onnx")

IMAGES = np.stack([picture(seed, 64, 64) for seed in range(3)]).transpose(0, 3, 1, 2).astype(np.float32) / 255


@pytest.fixture
def exported(tmp_path):
    def export(changes=None, **options):
        model = tiny_model(**changes or {})
        return model, gridsight.export(save(model, tmp_path / "tiny.safetensors"), **options)

    return export


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def rows_of(model, images=IMAGES):
    return model(torch.from_numpy(images)).detach().numpy()


def test_the_default_has_yolov5s_interface(exported, tmp_path):
    _, path = exported()
    graph, metadata = onnx.load(path).graph, {each.key: each.value for each in onnx.load(path).metadata_props}
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*graph.input, *graph.output)
    }
    assert (path, shapes) == (tmp_path / "tiny.onnx", {"images": [1, 3, 64, 64], "output0": [1, 160, 8]})
    assert (ast.literal_eval(metadata["names"]), metadata["stride"]) == (dict(enumerate(NAMES)), "16")
    assert not {"ScatterND", "BatchNormalization", "Pad", "Shape"} & set(operators(path))
    assert "/model.9/m.0/Conv" in [node.name for node in graph.node]
    onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize("runtime", ["opencv", "openvino"])
def test_other_runtimes_run_the_default(exported, runtime, monkeypatch):
    model, path = exported()
    if runtime == "opencv":
        network = cv2.dnn.readNetFromONNX(str(path))
        network.setInput(IMAGES[:1])
        rows = network.forward()
    else:
        monkeypatch.setenv("CI", "true")  # which switches OpenVINO's telemetry off
        core = pytest.importorskip("openvino").Core()
        rows = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(IMAGES[:1])[0]
    np.testing.assert_allclose(rows, rows_of(model, IMAGES[:1]), atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        *(({"activation": f"nn.{name}()"}, {"opset": 11}) for name in ACTIVATIONS),
        ({"backbone": OLDER}, {"dynamic": True, "opset": 12}),
        ({"backbone": OLDER}, {"half": True}),
        ({"head": [[-1, 1, "nn.Upsample", [None, 2, "bilinear"]], *NECK[1:]]}, {"opset": 13}),
        ({}, {"batch": 2, "opset": 21}),
    ],
)
def test_every_block_and_activation_exports(exported, changes, options):
    model, path = exported(changes, **options)
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(
        gridsight.load(path)(IMAGES), rows_of(model), atol=1 if "half" in options else 2e-3
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("pad", ["folded", "explicit"])
def test_same_padding_is_folded_unless_asked(exported, dynamic, pad):
    model, path = exported({"padding": "same"}, dynamic=dynamic, pad=pad)
    convolutions = [node for node in onnx.load(path).graph.node if node.op_type == "Conv"]
    pads = [list(each.ints) for node in convolutions for each in node.attribute if each.name == "pads"]
    assert ("Pad" in operators(path)) == (pad == "explicit") == (not np.any(pads))
    assert ([0, 0, 1, 1] in pads) == (pad == "folded")
    images = IMAGES[:, :, :48] if dynamic else IMAGES
    np.testing.assert_allclose(gridsight.load(path)(images), rows_of(model, images), atol=2e-3)


@pytest.mark.parametrize(
    "options", [{}, {"dynamic": True, "opset": 11}, {"batch": 2, "agnostic_nms": True, "max_det": 3}]
)
def test_built_in_suppression_predicts_as_the_checkpoint_does(exported, options, capsys):
    model, path = exported(nms=True, conf=0.1, **options)
    loaded, images = gridsight.load(path), [picture(seed, 64, 64) for seed in range(3)]
    built_in = {"conf": 0.1} | {key: options[key] for key in ("agnostic_nms", "max_det") if key in options}
    assert loaded(IMAGES).shape == (3, options.get("max_det", 300), 6) and "ScatterND" not in operators(path)
    for asked, bypassed in (({}, False), ({"conf": 0.2}, False), ({"conf": 0.02, "iou": 0.7}, True)):
        pairs = zip(
            loaded.predict(images, batch=3, **asked), model.predict(images, **built_in | asked), strict=True
        )
        for found, expected in pairs:
            assert len(found) and found.names == expected.names
            np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
        assert ("bypassed" in capsys.readouterr().err) == bypassed


def test_a_dynamic_torch_program_runs_and_no_export_holds_paths(exported):
    model, path = exported(include=["torch", "onnx"], dynamic=True)
    program = torch.export.load(path.with_suffix(".pt2")).module()
    for images in (IMAGES[:1, :, :16, :16], IMAGES[:, :, :32]):
        np.testing.assert_allclose(
            program(torch.from_numpy(images.copy())), rows_of(model, images), atol=2e-3
        )
    for content in (path.read_bytes(), path.with_suffix(".pt2").read_bytes()):
        for folder in (path.parent, Path(gridsight.__file__).parent, sys.prefix):
            assert os.fsencode(folder) not in content


@pytest.mark.parametrize("fault", ["layer", "size", "suppression"])
def test_a_wrong_export_is_not_kept(exported, monkeypatch, tmp_path, fault):
    from gridsight.exporting import layers, tail

    decode, suppress = tail.decode, tail.suppress
    if fault == "layer":
        monkeypatch.setattr(layers.Value, "__add__", lambda self, _: self)
    elif fault == "size":
        monkeypatch.setattr(tail, "decode", lambda *given: decode(*given[:3], None, (64, 64)))
    else:
        monkeypatch.setattr(
            tail, "suppress", lambda *given: suppress(*given) * [1.0, 1.0, 1.0, 0.5, 1.0, 1.0]
        )
    (tmp_path / "tiny.onnx").write_text("the last good one")
    with pytest.raises(GridsightError):
        exported(dynamic=True, nms=True, conf=0.999)
    assert (tmp_path / "tiny.onnx").read_text() == "the last good one"


def test_onnx_files_that_cannot_be_used_say_why(exported):
    _, path = exported()
    for options, message in (
        ({"img": 128}, "64 x 64 pixels only"),
        ({"augment": True}, "needs a checkpoint"),
    ):
        with pytest.raises(InputError, match=message):
            gridsight.load(path).predict(picture(0), **options)
    changed = onnx.load(path)
    onnx.helper.set_model_props(changed, {"names": "print('a call')"})
    for content, message in (
        (changed.SerializeToString(), "metadata"),
        (path.read_bytes()[:999], "not an ONNX"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            gridsight.load(path)
