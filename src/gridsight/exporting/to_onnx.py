"""Building a detector's ONNX model, and checking it against PyTorch."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from gridsight.errors import GridsightError, InputError
from gridsight.exporting import tail
from gridsight.exporting.checking import Trial, require_close
from gridsight.exporting.graph import Graph, Value
from gridsight.exporting.layers import LayerWriter
from gridsight.exporting.settings import ExportSettings
from gridsight.inference.onnx_model import DECODED_ROWS, MAX_ONNX_BYTES
from gridsight.inference.onnx_session import Session
from gridsight.inference.suppression import suppress
from gridsight.inference.torch_model import Model

INPUT, OUTPUT = "images", "output0"
OLDEST_OPSET = 11
TRIAL_CANDIDATES = 200


def onnx_bytes(model: Model, settings: ExportSettings, trials: list[Trial], path: Path) -> bytes:
    """The checked file's content. `path` names it in errors."""
    if not OLDEST_OPSET <= settings.opset <= onnx.defs.onnx_opset_version():
        raise InputError(
            f"--opset must be from {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}, not {settings.opset}."
        )
    if sum(weight.numel() for weight in model.parameters()) * (2 if settings.half else 4) > MAX_ONNX_BYTES:
        raise InputError("The model is past ONNX's limit of 2 GB. Use --half, or --include torch.")
    built = build(model, settings)
    onnx.checker.check_model(built)
    content = built.SerializeToString()
    try:
        session = Session(content, path, "cpu")
    except InputError as error:
        raise InputError(
            f"The installed ONNX Runtime cannot check opset {settings.opset}. Use a lower --opset."
        ) from error
    for images, expected in trials:
        fed = images.astype(np.float16 if settings.half else np.float32)
        (rows,) = session.run(fed)
        if settings.nms:
            rows = _rows_behind_checked_suppression(built, fed, expected, settings, path)
        require_close(rows, expected, settings.half)
    return content


def build(model: Model, settings: ExportSettings) -> onnx.ModelProto:
    graph, head = Graph(settings.opset), model.head
    input_type = output_type = TensorProto.FLOAT16 if settings.half else TensorProto.FLOAT
    writer = LayerWriter(graph, np.float16 if settings.half else np.float32, settings.explicit_pads)
    levels = writer.logits(copy.deepcopy(model).fold_batch_norm(), Value(graph, INPUT))
    graph.scope = f"/model.{len(model.model) - 1}"
    if settings.half:
        levels = [graph.add("Cast", level, to=TensorProto.FLOAT) for level in levels]

    input_shape: list[Any] = ["batch", 3, "height", "width"]
    output_shape: list[Any] = ["batch", "anchors", head.no]
    if settings.dynamic:
        rows = tail.decode(graph, levels, head, None, None)
    else:
        rows = tail.decode(graph, levels, head, settings.batch, settings.size)
        input_shape = [settings.batch, 3, *settings.size]
        output_shape[:2] = settings.batch, head.na * sum(h * w for h, w in model.grids(*settings.size))
    if settings.nms:
        graph.scope = "/nms"
        tail.suppress(graph, graph.rename_last(DECODED_ROWS), head.nc, settings.nms)
        output_shape[1:], output_type = [settings.nms.max_det, 6], TensorProto.FLOAT
    elif settings.half:
        graph.add("Cast", rows, to=output_type)
    graph.rename_last(OUTPUT)

    inputs = [helper.make_tensor_value_info(INPUT, input_type, input_shape)]
    outputs = [helper.make_tensor_value_info(OUTPUT, output_type, output_shape)]
    built = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "main_graph", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", settings.opset)],
        producer_name="gridsight",
    )
    helper.set_model_props(built, settings.metadata(model))
    return built


def _rows_behind_checked_suppression(
    built: onnx.ModelProto, images: np.ndarray, expected: np.ndarray, settings: ExportSettings, path: Path
) -> np.ndarray:
    """Run a copy that also gives its rows, and whose threshold is low enough for a trial image to pass it."""
    assert settings.nms
    scores = np.sort(expected[0, :, 4] * expected[0, :, 5:].max(1))
    threshold = np.float32(0.99 * scores[-TRIAL_CANDIDATES:][0])
    trial = copy.deepcopy(built)
    trial.graph.output.append(helper.make_tensor_value_info(DECODED_ROWS, TensorProto.FLOAT, None))
    constant = next(each for each in trial.graph.initializer if each.name == tail.CONFIDENCE)
    constant.CopyFrom(numpy_helper.from_array(np.array([threshold]), tail.CONFIDENCE))
    batch, rows = Session(trial.SerializeToString(), path, "cpu").run(images)
    for found, own_rows in zip(batch, rows, strict=True):
        wanted = suppress(own_rows, replace(settings.nms, confidence=float(threshold)))
        # Boxes of equal score may come in either order, or compete for the last place.
        tied = np.isin(wanted[:, 4], _repeated(own_rows[:, 4] * own_rows[:, 5:].max(1)))
        found = found[found[:, 4] > 0]
        if not (
            len(found) == len(wanted)
            and np.allclose(found[:, 4], wanted[:, 4])
            and np.allclose(found[~tied], wanted[~tied], atol=1e-3)
        ):
            raise GridsightError(
                "The export's suppression differs from ours, so nothing was written. Leave --nms out."
            )
    return rows


def _repeated(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts > 1]
