"""Muon (Jordan et al. 2024): step along a gradient's singular vectors, equally far along each."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from gridsight.training.flat import FlatWeights

# A quintic that drives singular values towards 1, and how often to apply it.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 4
# Filters are made orthogonal in groups of at most this many. The cost then grows with the number of
# weights, as a step's does; over whole layers it would grow with the cube of their width.
GROUP_FILTERS = 64


class Muon:
    """Acts on the named convolution kernels of flat vectors."""

    def __init__(self, flat: FlatWeights, names: Iterable[str]) -> None:
        # The kernels' places, by the rows and then the columns of their matrices.
        self._places: dict[int, dict[int, list[slice]]] = defaultdict(lambda: defaultdict(list))
        for name in names:
            kernel, start = flat.tensors[name], flat.offsets[name]
            rows = max(count for count in range(1, GROUP_FILTERS + 1) if len(kernel) % count == 0)
            self._places[rows][kernel[0].numel()].append(slice(start, start + kernel.numel()))

    def steer(self, source: Tensor, direction: Tensor) -> None:
        """Set the kernels' parts of `direction` to the nearest orthogonal matrices to those of `source`."""
        for rows, by_columns in self._places.items():
            stacks = [
                torch.cat([source[place] for place in places]).view(-1, rows, columns)
                for columns, places in by_columns.items()
            ]
            factors = orthogonalising(torch.cat([stack @ stack.mT for stack in stacks]))
            own_factors = factors.split([len(stack) for stack in stacks])
            for factor, stack, places in zip(own_factors, stacks, by_columns.values(), strict=True):
                # This gives the step the size of Adam's, so that one rate serves both (Liu et al. 2025).
                result = (factor * (0.2 * max(stack.shape[1:]) ** 0.5)) @ stack
                parts = [direction[place] for place in places]
                torch._foreach_copy_(parts, result.flatten().split([len(part) for part in parts]))


def orthogonalising(gram: Tensor) -> Tensor:
    """From `x @ x.mT`, `[n, rows, rows]`, the factors that make `factor @ x` nearly orthogonal.

    Each Newton-Schulz step multiplies `x` by a polynomial in its Gram matrix. So the steps can be taken on
    these small matrices alone, and the wide `x` is read twice instead of twice a step.
    """
    a, b, c = NEWTON_SCHULZ
    size = gram.diagonal(dim1=1, dim2=2).sum(1).sqrt()[:, None, None] + 1e-12
    gram = gram / size**2
    steps: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_STEPS):
        if steps:
            gram = steps[-1] @ gram @ steps[-1]
        steps.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        steps[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.bmm, steps) / size
