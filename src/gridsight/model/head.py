"""The detection head: a 1x1 convolution a level, and the three ways to read it."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridsight import padding
from gridsight.assign import Positives
from gridsight.loss.criterion import flat_index
from gridsight.loss.terms import decode_box
from gridsight.model.spec import ModelSpec


class Head(nn.Module):
    """Each anchor of each cell predicts `no` logits: x, y, width, height, objectness and the classes.

    `nl`, `na`, `nc`, `no`, `anchors` (`[L, A, 2]` in cells) and `stride` (`[L]` in pixels) are as in YOLOv5.
    """

    anchors: Tensor
    stride: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.strides = spec.strides
        self.nl, self.na, self.nc, self.no = (
            len(spec.anchors),
            len(spec.anchors[0]),
            spec.classes,
            spec.classes + 5,
        )
        self.register_buffer("stride", torch.tensor(self.strides, dtype=torch.float32), persistent=False)
        self.register_buffer("anchors", torch.tensor(spec.anchors) / self.stride[:, None, None])
        self.m = nn.ModuleList(
            padding.Conv2d(channels, self.na * self.no, 1, padding=spec.padding)
            for channels in spec.layers[-1].in_channels
        )
        with torch.no_grad():
            for (_, bias), stride in zip(self.weights(), self.strides, strict=True):
                # Start from what is likely: about 8 objects in 640 x 640 pixels, of any class alike.
                bias[:, 4] += math.log(8 / (640 / stride) ** 2)
                bias[:, 5:] += math.log(0.6 / (self.nc - 0.99999))

    @property
    def pixel_anchors(self) -> Tensor:
        """`[L, A, 2]` in pixels."""
        return self.anchors * self.stride[:, None, None]

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each level's weight `[A, no, channels]` and bias `[A, no]`, as views."""
        for conv in self.m:
            assert isinstance(conv, nn.Conv2d) and conv.bias is not None
            yield conv.weight.view(self.na, self.no, -1), conv.bias.view(self.na, self.no)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """All logits: `[B, A, H, W, no]` a level."""
        return [
            conv(x).unflatten(1, (self.na, self.no)).permute(0, 1, 3, 4, 2)
            for conv, x in zip(self.m, features, strict=True)
        ]

    def sparse(self, features: Sequence[Tensor], positives: Positives) -> tuple[list[Tensor], Tensor]:
        """Only what the loss reads: objectness `[B, A, H, W]` a level, and `[P, no]` at the positives."""
        objectness, logits = [], []
        levels = positives.by_level(positives.anchor, positives.image, positives.row, positives.column)
        for x, (weight, bias), (anchor, *cell) in zip(features, self.weights(), levels, strict=True):
            cells = x.permute(0, 2, 3, 1)
            objectness.append(F.linear(cells, weight[:, 4], bias[:, 4]).permute(0, 3, 1, 2))
            rows, index = cells.flatten(0, 2), flat_index(cell, cells.shape[:3])
            if len(index) < len(rows):  # otherwise it is less work to compute every cell, once
                rows, index = rows.index_select(0, index), torch.arange(len(index), device=index.device)
            every_anchor = F.linear(rows, weight.flatten(0, 1), bias.flatten()).view(-1, self.no)
            logits.append(every_anchor.index_select(0, anchor.add(index, alpha=self.na)))
        return objectness, torch.cat(logits)

    def decode(self, levels: Sequence[Tensor]) -> Tensor:
        """Logits as rows `[B, cells * A, no]`: centre and size in pixels, objectness, class probabilities."""
        rows = []
        for logits, anchors, stride in zip(levels, self.anchors, self.strides, strict=True):
            height, width = logits.shape[2:4]
            columns, lines = (torch.arange(size, device=logits.device) for size in (width, height))
            cells = torch.stack(torch.meshgrid(columns, lines, indexing="xy"), -1)
            # Half precision cannot hold a coordinate to a pixel.
            centre, size = decode_box(logits[..., :4].float(), anchors[:, None, None].float() * stride)
            scores = logits[..., 4:].sigmoid().float()
            rows.append(torch.cat(((centre + cells) * stride, size, scores), -1).flatten(1, 3))
        return torch.cat(rows, 1)
