"""The update, on flat weights. Unlike torch.optim's, every scheduled value is a tensor, momentum too."""

from itertools import groupby

import torch
from torch import Tensor

from gridsight.training.flat import FlatWeights
from gridsight.training.schedule import SQUARES_DECAY

MAX_GRADIENT_NORM = 10.0
ADAM_EPSILON = 1e-8
# Muon (Jordan et al. 2024): a quintic that drives singular values towards 1, and how often to apply it.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5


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
        self._hidden = [
            name
            for name in weights.trained_names
            if weights.tensors[name].ndim == 4 and not name.startswith(("model.0.", head_prefix))
        ]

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
                self._orthogonalise(gradient.lerp_(self.velocity, momentum), direction)

        others = slice(0, flat.biases.start)
        weights[others].addcmul_(direction[others], -rate)
        weights[flat.biases].addcmul_(direction[flat.biases], -bias_rate)
        self.average.lerp_(weights, average_share)
        gradient.zero_()

    def _orthogonalise(self, source: Tensor, direction: Tensor) -> None:
        """Set each hidden kernel's `direction` to the nearest orthogonal matrix to its part of `source`."""
        flat = self.weights
        for shape, group in groupby(self._hidden, lambda name: flat.tensors[name].shape):
            places = [slice(flat.offsets[name], flat.offsets[name] + shape.numel()) for name in group]
            matrices = torch.stack([source[place].view(shape[0], -1) for place in places])
            tall = matrices.shape[1] > matrices.shape[2]
            result = _nearly_orthogonal(matrices.mT).mT if tall else _nearly_orthogonal(matrices)
            # This gives the step the size of Adam's, so that one rate serves both (Liu et al. 2025).
            result = result * (0.2 * max(matrices.shape[1:]) ** 0.5)
            torch._foreach_copy_([direction[place].view(shape[0], -1) for place in places], result.unbind())


def norm(vector: Tensor) -> Tensor:
    return vector.dot(vector).sqrt()


def _nearly_orthogonal(wide: Tensor) -> Tensor:
    """Newton-Schulz iteration on `[n, rows, columns]` matrices with `rows <= columns`."""
    a, b, c = NEWTON_SCHULZ
    x = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
