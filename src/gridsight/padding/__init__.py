"""Exact padding rules, layers that take them, and safe conversion between explicit and built-in padding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gridsight.padding.amounts import Padding, split_evenly
from gridsight.padding.rules import RULES, Plan, plan

if TYPE_CHECKING:
    from gridsight.padding.fill import pad
    from gridsight.padding.layers import Conv2d, MaxPool2d

__all__ = ["RULES", "Conv2d", "MaxPool2d", "Padding", "Plan", "pad", "plan", "split_evenly"]

_HOMES = {"pad": "fill", "Conv2d": "layers", "MaxPool2d": "layers"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"gridsight.padding.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gridsight.padding' has no attribute {name!r}")
