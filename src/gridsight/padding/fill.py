"""Padding a tensor."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def pad(x: Tensor, amounts: int | Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    """Pad `x` by an `F.pad` list (last axis first), or its last two axes by an integer."""
    amounts = [amounts] * 4 if isinstance(amounts, int) else list(amounts)
    return F.pad(x, amounts, mode, value if mode == "constant" else None)
