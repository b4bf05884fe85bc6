"""Weight gradients on a second CUDA stream. Nothing in the backward pass waits for them.

Most kernels of the deeper layers are too small to fill a GPU, so two streams' worth take little longer than
one's. This is done only within a graph: outside of one, the host is what the GPU waits for.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gridsight import padding
from gridsight.model.fused import convolve_plain


class SideStream:
    """Take gradients with `torch.autograd.grad`, and `join` before reading them."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.being_read: tuple[Tensor, ...] = ()  # held, so that the main stream cannot reuse their memory

    def convolve(self, layer: padding.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
        """As `convolve_plain`."""
        # The gradient of a weight that was put together from others would be read before the join.
        plain_padding = layer.padding_mode == "zeros" and type(layer.padding[0]) is int
        if weight.is_leaf and x.itemsize == 2 and plain_padding and torch.cuda.is_current_stream_capturing():
            return _Convolve.apply(x, weight, layer, self)
        return convolve_plain(layer, x, weight)

    def join(self) -> None:
        if self.being_read:
            torch.cuda.current_stream().wait_stream(self.stream)
            self.being_read = ()


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: padding.Conv2d, side: SideStream) -> Tensor:
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x, weight)
        ctx.side = side
        ctx.window = layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups
        return convolve_plain(layer, x, weight)

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        side, (for_x, for_weight, *_) = ctx.side, ctx.needs_input_grad
        side.join()
        side.being_read = given, *ctx.saved_tensors
        gradients = partial(torch.ops.aten.convolution_backward, *side.being_read, None, *ctx.window)
        side.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side.stream):
            weight_gradient = gradients((False, True, False))[1].float() if for_weight else None
        return gradients((True, False, False))[0] if for_x else None, weight_gradient, None, None
