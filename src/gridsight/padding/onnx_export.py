"""Exporting a layer as one ONNX node. PyTorch's operators cannot say `pads=[0, 0, 1, 1]` or `auto_pad`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gridsight.padding.amounts import Padding
from gridsight.padding.routes import Setting, setting_amounts
from gridsight.padding.rules import AUTO_PAD, Window, fixed_amounts
from gridsight.padding.symbolic import is_static


def exporting_onnx() -> bool:
    # The first test spares everyone else the import of torch.onnx.
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def as_one_node(
    operator: str,
    inputs: Sequence[Tensor],
    attributes: dict[str, Any],
    setting: Setting,
    windows: Sequence[Window],
    channels: int,
    compute: Callable[[], Tensor],
) -> Tensor:
    """Record `operator` with its own padding. Where runtimes could not run that, record `compute()`."""
    x, axes = inputs[0], len(windows)
    padding = _padding_attributes(operator, setting, windows, x.shape[-axes:])
    if padding is None or x.ndim != axes + 2:
        return compute()
    attributes = attributes | padding
    attributes |= {"kernel_shape": [w.kernel for w in windows], "strides": [w.stride for w in windows]}
    if any(window.dilation > 1 for window in windows):
        attributes["dilations"] = [window.dilation for window in windows]
    if torch.jit.is_tracing():
        return _TracedNode.apply(compute, operator, attributes, *inputs)
    if "auto_pad" in padding:
        sizes = [(n - 1) // window.stride + 1 for window, n in zip(windows, x.shape[2:], strict=True)]
    else:
        sizes = list(map(Window.output, windows, x.shape[2:], Padding.from_onnx(padding["pads"]).pads))
    return torch.onnx.ops.symbolic(
        operator, inputs, attributes, dtype=x.dtype, shape=[x.shape[0], channels, *sizes]
    )


def _padding_attributes(
    operator: str, setting: Setting, windows: Sequence[Window], sizes: Sequence[int]
) -> dict[str, Any] | None:
    if not isinstance(setting, str):
        amounts = setting_amounts(setting, windows, sizes)
    elif fixed := fixed_amounts(setting, windows, [int(n) if is_static(n) else None for n in sizes]):
        amounts = fixed
    else:
        # ONNX Runtime has no dilated `auto_pad`, and lets the total go negative for a narrow kernel.
        plain = all(window.dilation == 1 and window.kernel >= window.stride - 1 for window in windows)
        return {"auto_pad": AUTO_PAD[setting]} if plain and setting in AUTO_PAD else None
    narrow = all(max(pair) < window.kernel for pair, window in zip(amounts.pads, windows, strict=True))
    return {"pads": amounts.onnx} if narrow or operator == "Conv" else None


class _TracedNode(torch.autograd.Function):
    """The same for `torch.onnx.export(..., dynamo=False)`."""

    @staticmethod
    def forward(context: Any, compute: Callable[[], Tensor], *_: Any) -> Tensor:
        return compute()

    @staticmethod
    def symbolic(graph: Any, _: Any, operator: str, attributes: dict[str, Any], *inputs: Any) -> Any:
        typed = {f"{name}_{'s' if isinstance(v, str) else 'i'}": v for name, v in attributes.items()}
        return graph.op(operator, *inputs, **typed)
