"""A detector's layers rearranged for inference. The detector itself is left as it is."""

import copy
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridsight.loss.terms import decode_box
from gridsight.model import Head
from gridsight.model.blocks import Conv

# From here on, a 3x3 convolution repays the second that compiling `gridsight.model.cpu` takes.
WINOGRAD_MULTIPLICATIONS = 3 * 10**8


class FrozenConv(nn.Module):
    """A `Conv` with its batch norm folded in. On a CPU, oneDNN applies SiLU as it writes the result."""

    def __init__(self, block: Conv, dtype: torch.dtype) -> None:
        super().__init__()
        folded = _shallow_copy(block)
        folded.conv = _shallow_copy(block.conv)
        folded.fold_batch_norm()
        self.conv, self.act = folded.conv, folded.act
        assert self.conv.bias is not None
        self.weight = self.conv.weight.detach().to(dtype, memory_format=torch.channels_last)
        self.conv.weight = nn.Parameter(self.weight, requires_grad=False)  # frees the other copy
        self.bias = self.conv.bias.detach().to(dtype)
        self.window = self.conv.padding, self.conv.stride, self.conv.dilation, self.conv.groups
        self.packed: Tensor | None = None
        self.fused = (
            self.weight.is_cpu
            and dtype == torch.float32
            and torch.backends.mkldnn.is_available()
            and isinstance(self.act, nn.SiLU)
            and type(self.conv.padding[0]) is int
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.fused:
            return self.act(self.conv._conv_forward(x, self.weight, self.bias))
        if self.weight.shape[2:] == (3, 3) and self._multiplications(x) >= WINOGRAD_MULTIPLICATIONS:
            from gridsight.model.cpu.convolution import follow, plan_for

            if plan := plan_for(self.conv, x, self.weight):
                return F.silu(follow(plan, x, self.weight).add_(self.bias[:, None, None]), inplace=True)
        if self.packed is None:  # in the order that the kernel reads, or every call would reorder it
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.window, x.shape)
        return torch.ops.mkldnn._convolution_pointwise(
            x, self.packed, self.bias, *self.window, "swish", [], ""
        )

    def _multiplications(self, x: Tensor) -> int:
        return x.numel() // x.shape[1] * self.weight.numel() // math.prod(self.conv.stride)


def freeze(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """An evaluation-mode stand-in for `module` that computes in `dtype`. Quicker to make than a deep copy."""
    if isinstance(module, Conv):
        return FrozenConv(module, dtype)
    if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
        return copy.deepcopy(module).to(dtype).eval()
    frozen = _shallow_copy(module)
    for name, child in module.named_children():
        setattr(frozen, name, freeze(child, dtype))
    return frozen


def _shallow_copy[AnyModule: nn.Module](module: AnyModule) -> AnyModule:
    """A module with the same tensors and children, any of which can be replaced without touching `module`."""
    clone = copy.copy(module)
    clone._modules, clone._parameters = dict(module._modules), dict(module._parameters)
    return clone


def likely_rows(head: Head, features: Sequence[Tensor], confidence: float) -> list[Tensor]:
    """For each image, the rows of `head.decode(head(features))` whose objectness is above `confidence`.

    Boxes and classes are computed at those cells alone, which are few.
    """
    images, rows = [], []
    for x, (weight, bias), anchors, stride in zip(
        features, head.weights(), head.pixel_anchors, head.strides, strict=True
    ):
        cells = x.permute(0, 2, 3, 1)
        likely = F.linear(cells, weight[:, 4], bias[:, 4]).sigmoid() > confidence
        image, row, column = likely.any(3).nonzero(as_tuple=True)
        logits = F.linear(cells[image, row, column], weight.flatten(0, 1), bias.flatten())
        anchor, cell = likely[image, row, column].T.nonzero(as_tuple=True)
        logits = logits.unflatten(1, bias.shape)[cell, anchor]
        centre, size = decode_box(logits[:, :4], anchors[anchor])
        corner = torch.stack((column, row), 1)[cell]
        rows.append(torch.cat(((centre + corner) * stride, size, logits[:, 4:].sigmoid()), 1))
        images.append(image[cell])
    owners, joined = torch.cat(images), torch.cat(rows)
    return [joined[owners == image] for image in range(len(features[0]))]
