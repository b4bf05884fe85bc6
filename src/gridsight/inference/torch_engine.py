"""Running a detector with PyTorch."""

import threading
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gridsight.data.images import GREY
from gridsight.data.letterbox import Shape, round_up
from gridsight.inference.batched_suppression import MAX_KEPT, Survivors, best_survivors, suppress_batch
from gridsight.inference.frozen import freeze, likely_rows
from gridsight.inference.replay import Replayed
from gridsight.inference.suppression import Suppression, suppress
from gridsight.model import Detector
from gridsight.padding import Padding

# Test-time augmentation: the scale, whether it is mirrored, and the levels that suit it.
VIEWS = ((1.0, False, slice(-1)), (0.83, True, slice(None)), (0.67, False, slice(1, None)))


class TorchEngine:
    """An `Engine` over the weights that `network` has now, on their device. `network` is not changed.

    `half` applies on a GPU only. `replay` captures CUDA graphs, which pays for a stream of images. Without
    `fold`, a network in evaluation mode runs as it is, in float32.
    """

    fixed_shape: Shape | None = None

    def __init__(
        self,
        network: Detector,
        half: bool = False,
        augment: bool = False,
        replay: bool = False,
        fold: bool = True,
        survivors: Survivors = best_survivors,
    ) -> None:
        self.size_multiple = network.spec.size_multiple
        self.device = network.head.anchors.device
        self.on_gpu = self.device.type != "cpu"
        self._dtype = torch.float16 if half and self.on_gpu else torch.float32
        self._features, self._augment, self._survivors = network.features, augment, survivors
        with torch.no_grad():
            self._blocks: list[Any] = [
                freeze(block, self._dtype) if fold else block for block in network.model
            ]
        self._head = self._blocks.pop()
        self._rows = Replayed(self.rows) if replay and self.device.type == "cuda" else self.rows
        self._one_at_a_time = threading.Lock()  # a graph has one input and one output
        # glibc returns freed memory to the system, and every image would pay to fault it in again. It keeps
        # twice the largest block that was freed so far, up to 32 MB (see mallopt(3)), so free such a block.
        np.empty(31 * 2**20, np.uint8)

    @torch.inference_mode()
    def detect(self, images: np.ndarray | Tensor, suppression: Suppression) -> list[np.ndarray]:
        pixels = torch.as_tensor(images, device=self.device)
        if not self.on_gpu and not self._augment:
            features = self._features(self._scaled(pixels), self._blocks)
            rows = likely_rows(self._head, features, suppression.confidence)
            return [suppress(each.numpy(), suppression) for each in rows]
        with self._one_at_a_time:
            batch = self._rows(pixels)
            if self.device.type == "cuda" and suppression.multi_label and suppression.max_det <= MAX_KEPT:
                return suppress_batch(batch, suppression, self._survivors)
            # Few rows pass a threshold for prediction, and the host suppresses those sooner.
            image, row = (batch[..., 4] > suppression.confidence).nonzero(as_tuple=True)
            owners, likely = image.cpu().numpy(), batch[image, row].cpu().numpy()
        starts = np.searchsorted(owners, np.arange(1, len(pixels)))
        return [suppress(each, suppression) for each in np.split(likely, starts)]

    def rows(self, pixels: Tensor) -> Tensor:
        """uint8 `[B, H, W, 3]` as all decoded rows, `[B, N, 5 + classes]` in float32."""
        images = self._scaled(pixels)
        if not self._augment:
            return self._head.decode(self._head(self._features(images, self._blocks)))
        return torch.cat([self._view_rows(images, *view) for view in VIEWS], 1)

    def _scaled(self, pixels: Tensor) -> Tensor:
        return (
            pixels.permute(0, 3, 1, 2).to(self._dtype).div_(255)
        )  # channels-last, as the pixels already lie

    def _view_rows(self, images: Tensor, scale: float, mirrored: bool, useful: slice) -> Tensor:
        view = images.flip(3) if mirrored else images
        if scale != 1:
            size = [int(side * scale) for side in images.shape[2:]]
            margins = Padding(tuple((0, round_up(side, self.size_multiple) - side) for side in size))
            view = F.pad(F.interpolate(view, size, mode="bilinear"), margins.torch, value=GREY / 255)
        levels = self._head(self._features(view, self._blocks))
        by_level = self._head.decode(levels).split([level.shape[1:4].numel() for level in levels], 1)
        rows = torch.cat(by_level[useful] or by_level, 1)
        rows[..., :4] /= scale
        if mirrored:
            rows[..., 0] = images.shape[3] - rows[..., 0]
        return rows
