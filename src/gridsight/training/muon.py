"""Muon (Jordan et al. 2024): step along a gradient's singular vectors, equally far along each."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from gridsight.training.flat import FlatWeights
from gridsight.training.kernels import working_dtype

# A quintic that drives singular values towards 1, and how often to apply it.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 4
# Filters are made orthogonal in groups of at most this many. The cost then grows with the number of
# weights, as a step's does; over whole layers it would grow with the cube of their width.
GROUP_FILTERS = 64


class Muon:
    """Acts on the named convolution kernels of flat vectors."""

    def __init__(self, flat: FlatWeights, names: Iterable[str]) -> None:
        self._places: dict[tuple[int, int], list[slice]] = defaultdict(list)  # by their matrices' shape
        for name in names:
            kernel, start = flat.tensors[name], flat.offsets[name]
            rows = max(count for count in range(1, GROUP_FILTERS + 1) if len(kernel) % count == 0)
            self._places[rows, kernel[0].numel()].append(slice(start, start + kernel.numel()))
        self._dtype = torch.bfloat16 if working_dtype(flat.vector.device) == torch.bfloat16 else torch.float32

    def steer(self, source: Tensor, direction: Tensor) -> None:
        """Set the kernels' parts of `direction` to the nearest orthogonal matrices to those of `source`."""
        for (rows, columns), places in self._places.items():
            matrices = torch.cat([source[place] for place in places]).view(-1, rows, columns)
            result = self._orthogonal(matrices.mT).mT if rows > columns else self._orthogonal(matrices)
            # This gives the step the size of Adam's, so that one rate serves both (Liu et al. 2025).
            result = result.flatten().float().mul_(0.2 * max(rows, columns) ** 0.5)
            parts = [direction[place] for place in places]
            torch._foreach_copy_(parts, result.split([len(part) for part in parts]))

    def _orthogonal(self, wide: Tensor) -> Tensor:
        """Newton-Schulz iteration on `[n, rows, columns]` matrices with `rows <= columns`."""
        a, b, c = NEWTON_SCHULZ
        x = (wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(self._dtype)
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = x @ x.mT
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            x = factor @ x
        return x
