"""Questions about sizes that may be symbolic. Asking them adds no guard, so dynamic sizes stay dynamic."""

from typing import Any

import torch


def is_eager(x: Any) -> bool:
    """Whether `x` is a plain tensor that nothing is tracing."""
    return type(x) is torch.Tensor and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def is_static(size: Any) -> bool:
    """Whether `size` is the same number on every call of the traced program."""
    if isinstance(size, torch.SymInt) or (torch.compiler.is_compiling() and isinstance(size, int)):
        from torch.fx.experimental.symbolic_shapes import has_static_value

        return has_static_value(size)
    return isinstance(size, int)


def surely(condition: Any) -> bool:
    """Whether a comparison of sizes holds on every call of the traced program."""
    if isinstance(condition, torch.SymBool) or torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(condition)
    return condition is True
