"""What follows the convolutions in an ONNX export: decoding and, if asked for, suppression."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from gridsight.data.letterbox import Shape
from gridsight.exporting.graph import Graph, Value
from gridsight.inference.suppression import Suppression
from gridsight.model import Head

CONFIDENCE = "conf_thres"  # the threshold's name in the graph


def decode(graph: Graph, levels: Sequence[Value], head: Head, batch: int | None, size: Shape | None) -> Value:
    """`Head.decode` in float32. A `batch` or `size` of None is dynamic."""
    rows, images = [], batch or 0  # in a new shape, 0 keeps the old size
    for logits, anchors, stride in zip(levels, head.pixel_anchors.numpy(), head.strides, strict=True):
        by_cell = graph.add("Transpose", logits.reshape(images, head.na, head.no, -1), perm=[0, 1, 3, 2])
        centre, extent, scores = graph.split(graph.add("Sigmoid", by_cell), [2, 2, head.no - 4], 3)
        reach = 4 * anchors[None, :, None]
        origins: Value | np.ndarray
        if size is None:
            origins = (_cells(graph, logits) + -0.5) * float(stride)
        else:
            # At full size, since older runtimes broadcast wrongly or not at all.
            cells = np.indices((size[0] // stride, size[1] // stride))[::-1].reshape(2, -1).T
            origins, reach = np.broadcast_arrays((cells - 0.5) * stride, reach)
        parts = centre * (2.0 * stride) + origins, extent * extent * reach, scores
        rows.append(graph.add("Concat", *parts, axis=3).reshape(images, -1, head.no))
    return graph.add("Concat", *rows, axis=1)


def _cells(graph: Graph, logits: Value) -> Value:
    """`[1, 1, H * W, 2]`: each cell's column and row."""
    lines, columns = (_floats(graph, _indices(graph, logits, axis)) for axis in (2, 3))
    return (columns.reshape(1, -1, 1) * [1.0, 0.0] + lines.reshape(-1, 1, 1) * [0.0, 1.0]).reshape(
        1, 1, -1, 2
    )


def suppress(graph: Graph, rows: Value, classes: int, settings: Suppression) -> Value:
    """Rows as detections `[B, max_det, 6]`: corners, score, class. Best first; unused rows are zeros."""
    add = graph.add
    centre, extent, objectness, probabilities = graph.split(rows, [2, 2, 1, classes], 2)
    corners = add("Concat", centre + extent * -0.5, centre + extent * 0.5, axis=2)
    best = add("ArgMax", probabilities, axis=2)
    score = add("GatherElements", probabilities, best, axis=2) * objectness
    candidates = add("Concat", corners, score, _floats(graph, best), axis=2)
    by_class = score.reshape(0, 1, -1)
    if not settings.agnostic:
        by_class *= _floats(graph, add("Equal", best.reshape(0, 1, -1), np.arange(classes)[:, None]))
    threshold = graph.constant([float(settings.confidence)], CONFIDENCE)
    chosen = add("NonMaxSuppression", corners, by_class, [settings.max_det], [float(settings.iou)], threshold)

    # The survivors of all images come as one list of (image, class, row). Each image picks its best from it.
    spare = settings.max_det
    survivors = add("GatherND", candidates, add("Gather", chosen, [0, 2], axis=1))
    table = add("Concat", survivors, np.zeros((spare, 6), np.float32), axis=0)
    owners = add("Concat", add("Gather", chosen, 0, axis=1), np.full(spare, -1), axis=0)
    own = _floats(graph, add("Equal", _indices(graph, rows, 0).reshape(-1, 1), owners))
    scores, places = add("TopK", own * add("Gather", table, 4, axis=1), [spare], outputs=2, axis=1)
    return add("Gather", table, places, axis=0) * _floats(graph, add("Greater", scores, 0.0)).reshape(
        0, -1, 1
    )


def _indices(graph: Graph, value: Value, axis: int) -> Value:
    return graph.add("Range", 0, graph.add("Gather", graph.add("Shape", value), axis), 1)


def _floats(graph: Graph, value: Value) -> Value:
    return graph.add("Cast", value, to=TensorProto.FLOAT)
