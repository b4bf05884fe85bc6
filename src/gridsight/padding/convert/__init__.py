"""Moving padding between explicit pads and layers, in PyTorch modules and ONNX models."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from gridsight.errors import InputError
from gridsight.padding.convert.report import Report, Survey


class Converted(NamedTuple):
    model: Any
    report: Report


def fold(model: Any, example: Any = None) -> Converted:
    """A copy of `model` with each pad moved into the layers that read it, and a line about every pad.

    `model` is a `torch.nn.Module` or an `onnx.ModelProto`. `example`, a module's input or a tuple of its
    inputs, allows the rewrites that hold at its size only; the result then refuses other sizes.
    """
    return Converted(*_rewriter(model, example).fold(model, *_given(example)))


def unfold(model: Any, example: Any = None) -> Converted:
    """A copy of `model` with each layer's padding moved out into a pad, and a line about every such layer."""
    return Converted(*_rewriter(model, example).unfold(model, *_given(example)))


def inspect(model: Any, example: Any = None) -> Survey:
    """Each convolution and pool of `model`, with its padding and the rules that give that padding."""
    return _rewriter(model, example).inspect(model, *_given(example))


def _given(example: Any) -> tuple[Any, ...]:
    return () if example is None else (example,)


def _rewriter(model: Any, example: Any) -> ModuleType:
    # Whoever holds a model has imported its framework, and must not wait for the other.
    if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        if example is not None:
            raise InputError("An ONNX model takes no example: its inputs state their sizes")
        return import_module(f"{__name__}.onnx_models.rewrite")
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        return import_module(f"{__name__}.torch_modules.rewrite")
    raise InputError(f"Expected a torch.nn.Module or an onnx.ModelProto, not {type(model).__name__}")
