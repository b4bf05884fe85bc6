"""The values that change as a run goes on, as a function of how far it has come."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gridsight.training.recipe import Recipe

SQUARES_DECAY = 0.999  # Adam's second beta


class Rates(NamedTuple):
    """What one update uses. The optimiser gets these as a tensor, so that a captured graph sees new ones."""

    rate: float
    bias_rate: float
    momentum: float
    momentum_filled: float  # Adam's two bias corrections
    squares_filled: float
    average_share: float  # of the new weights in their moving average


@dataclass(frozen=True)
class Schedule:
    recipe: Recipe
    epochs: int
    batches_per_epoch: int
    cosine: bool

    def batches_per_update(self, batch: int) -> int:
        """How many batches' gradients add up to an update, at the run's `batch`-th batch."""
        return round(self._warming(batch, 1, self.recipe.batches_per_update))

    def rates(self, batch: int, update: int) -> Rates:
        """For the run's `batch`-th batch, counted from 0, and its `update`-th update, counted from 1."""
        recipe, hyp = self.recipe, self.recipe.hyp
        epoch = batch / self.batches_per_epoch if recipe.smooth_rate else batch // self.batches_per_epoch
        done = epoch / self.epochs
        left = (1 + math.cos(math.pi * done)) / 2 if self.cosine else 1 - done
        rate = hyp["lr0"] * (hyp["lrf"] + (1 - hyp["lrf"]) * left)
        momentum = hyp["momentum"]
        if recipe.optimizer == "SGD":
            momentum = self._warming(batch, hyp["warmup_momentum"], momentum)
        return Rates(
            rate=self._warming(batch, 0, rate),
            bias_rate=self._warming(batch, hyp["warmup_bias_lr"], rate),
            momentum=momentum,
            momentum_filled=1 - momentum**update,
            squares_filled=1 - SQUARES_DECAY**update,
            average_share=1 - recipe.average_decay * (1 - math.exp(-update / recipe.average_ramp)),
        )

    def _warming(self, batch: int, start: float, end: float) -> float:
        warmup = self.recipe.warmup_batches
        return end if batch >= warmup else start + (end - start) * batch / warmup
