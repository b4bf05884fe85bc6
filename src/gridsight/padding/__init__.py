"""Exact padding rules, layers that take them, and safe conversion between explicit and built-in padding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gridsight.padding.amounts import Padding, split_evenly
from gridsight.padding.rules import RULES, Plan, plan

if TYPE_CHECKING:
    from gridsight.padding.convert import Converted, fold, inspect, unfold
    from gridsight.padding.fill import pad
    from gridsight.padding.layers import (
        AvgPool1d,
        AvgPool2d,
        AvgPool3d,
        Conv1d,
        Conv2d,
        Conv3d,
        ConvTranspose1d,
        ConvTranspose2d,
        ConvTranspose3d,
        MaxPool1d,
        MaxPool2d,
        MaxPool3d,
    )

__all__ = [
    "RULES",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Converted",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Padding",
    "Plan",
    "fold",
    "inspect",
    "pad",
    "plan",
    "split_evenly",
    "unfold",
]

_HOMES = {"pad": "fill"} | dict.fromkeys(("Converted", "fold", "inspect", "unfold"), "convert")


def __getattr__(name: str) -> Any:
    # Planning needs no torch, and the layers need no onnx.
    if name not in __all__:
        raise AttributeError(f"module 'gridsight.padding' has no attribute {name!r}")
    found = getattr(import_module(f"gridsight.padding.{_HOMES.get(name, 'layers')}"), name)
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return __all__
