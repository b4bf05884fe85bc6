"""What `load` gives for a checkpoint."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from gridsight.checkpoint import read_checkpoint
from gridsight.devices import select_device
from gridsight.inference.predicting import Predicting
from gridsight.inference.torch_engine import TorchEngine
from gridsight.model import Detector, ModelSpec


class Model(Predicting, Detector):
    """A `Detector` that also predicts on images of any size."""

    def __init__(
        self, spec: ModelSpec, names: Sequence[str] | None = None, blocks: nn.ModuleList | None = None
    ) -> None:
        super().__init__(spec, names, blocks)
        self._placed = False  # whether the user has chosen a device
        self._engines: dict[tuple[bool, bool], TorchEngine] = {}
        self._watched: list[Tensor] = []
        self._changes = 0

    @classmethod
    def open(cls, weights: str | Path, device: Any = None) -> Self:
        chosen = None if device in (None, "") else select_device(device)
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            checkpoint = read_checkpoint(weights)
            model = checkpoint.build(cls, weights)
            model.image_size = checkpoint.image_size
            model.holdout = (
                checkpoint.training.get("holdout") if isinstance(checkpoint.training, dict) else None
            )
            return model.to(chosen) if chosen else model

    def engine(self, half: bool = False, augment: bool = False) -> TorchEngine:
        # An engine holds rearranged copies of the weights, so it lasts until one of them is written to.
        if not self._engines or self._count_changes() != self._changes:
            self._engines, self._watched = {}, [*self.parameters(), *self.buffers()]
            self._changes = self._count_changes()
        if (half, augment) not in self._engines:
            network = self
            if not self._placed and torch.cuda.is_available():
                network = copy.deepcopy(self).to(select_device(None))
            self._engines[half, augment] = TorchEngine(network, half, augment, replay=True)
        return self._engines[half, augment]

    def _count_changes(self) -> int:
        return sum(0 if tensor.is_inference() else tensor._version for tensor in self._watched)

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:
        """Where `to`, `cpu`, `cuda` and `half` end up."""
        self._placed, self._engines = True, {}
        return super()._apply(*arguments, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_engines": {}, "_watched": []}
