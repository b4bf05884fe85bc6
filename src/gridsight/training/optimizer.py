"""The update, on flat weights. Unlike torch.optim's, every scheduled value is a tensor, momentum too."""

import torch
from torch import Tensor

from gridsight.training.flat import FlatWeights
from gridsight.training.muon import Muon
from gridsight.training.schedule import SQUARES_DECAY

MAX_GRADIENT_NORM = 10.0
ADAM_EPSILON = 1e-8


class Optimizer:
    """Nesterov SGD, Adam, AdamW or Muon, with clipping and a moving average of the weights."""

    def __init__(self, weights: FlatWeights, kind: str, weight_decay: float, head_prefix: str) -> None:
        self.weights, self.kind, self.weight_decay = weights, kind, weight_decay
        self.average = weights.vector.clone()
        self.gradient = torch.zeros_like(weights.vector[weights.trained])  # the sum since the last update
        self.velocity = torch.zeros_like(self.gradient)
        self.state = {"average": self.average, "gradient": self.gradient, "velocity": self.velocity}
        if kind != "SGD":
            self.squares = self.state["squares"] = torch.zeros_like(self.gradient)
        # Muon suits the layers in between; the first reads pixels, and the head's rows are unrelated.
        hidden = [
            name
            for name in weights.trained_names
            if weights.tensors[name].ndim == 4 and not name.startswith(("model.0.", head_prefix))
        ]
        self._muon = Muon(weights, hidden if kind == "Muon" else [])

    def update(self, rates: Tensor) -> None:
        """Apply and clear the summed gradient. `rates` holds the fields of `Rates`."""
        rate, bias_rate, momentum, momentum_filled, squares_filled, average_share = rates
        flat, gradient = self.weights, self.gradient
        weights, kernels = flat.vector, flat.kernels
        gradient.mul_((MAX_GRADIENT_NORM / (norm(gradient) + 1e-6)).clamp(max=1))
        if self.kind in ("SGD", "Adam"):
            gradient[kernels].add_(weights[kernels], alpha=self.weight_decay)
        else:
            weights[kernels].mul_(1 - rate * self.weight_decay)

        if self.kind == "SGD":
            self.velocity.mul_(momentum).add_(gradient)
            direction = gradient.addcmul_(self.velocity, momentum)
        else:
            self.velocity.lerp_(gradient, 1 - momentum)
            self.squares.mul_(SQUARES_DECAY).addcmul_(gradient, gradient, value=1 - SQUARES_DECAY)
            deviation = (self.squares / squares_filled).sqrt_().add_(ADAM_EPSILON).mul_(momentum_filled)
            direction = torch.div(self.velocity, deviation, out=deviation)
            if self.kind == "Muon":
                self._muon.steer(gradient.lerp_(self.velocity, momentum), direction)

        others = slice(0, flat.biases.start)
        weights[others].addcmul_(direction[others], -rate)
        weights[flat.biases].addcmul_(direction[flat.biases], -bias_rate)
        self.average.lerp_(weights, average_share)
        gradient.zero_()


def norm(vector: Tensor) -> Tensor:
    return vector.dot(vector).sqrt()
