"""A network's modules without memory for weights, to check a file against before anything is allocated."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from gridsight.documents import FileError
from gridsight.model import ModelSpec
from gridsight.model.blocks import build_blocks


def skeleton(spec: ModelSpec) -> nn.ModuleList:
    """The layers before the head. A head would compute on the meta device, which imports the compiler."""
    with torch.device("meta"):
        return build_blocks(spec)


def require_shapes(spec: ModelSpec, blocks: nn.ModuleList, weights: Mapping[str, Tensor], path: Path) -> None:
    """Raise unless `weights` are exactly those of a `Detector` of this spec, whose skeleton is `blocks`."""
    expected = {name: tuple(tensor.shape) for name, tensor in blocks.state_dict(prefix="model.").items()}
    head, anchors = f"model.{len(spec.layers) - 1}", len(spec.anchors[0])
    expected[f"{head}.anchors"] = (len(spec.anchors), anchors, 2)
    for level, channels in enumerate(spec.layers[-1].in_channels):
        expected[f"{head}.m.{level}.weight"] = (anchors * (spec.classes + 5), channels, 1, 1)
        expected[f"{head}.m.{level}.bias"] = (anchors * (spec.classes + 5),)
    found = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if odd := [name for name in (*expected, *found) if expected.get(name) != found.get(name)]:
        raise FileError(
            path,
            f"its weights do not fit its layer list, starting at {odd[0]!r:.80}. "
            "The file is damaged, or comes from a fork with custom blocks.",
        )
