"""What the Triton kernels have in common. Importing this does not import Triton."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from gridsight.errors import InputError

KERNELS = ("auto", "plain", "triton")


def wants_triton(request: str, device: torch.device) -> bool:
    """Read `kernels`. A request for Triton is an error where its kernels cannot run."""
    if request not in KERNELS:
        raise InputError(f"kernels is {request!r}; use one of {', '.join(KERNELS)}.")
    if request != "triton":
        return False
    if find_spec("triton") is None:
        raise InputError(
            "The Triton kernels need the triton package, which comes with torch's CUDA builds for Linux. "
            "Install it, or use the default kernels, auto."
        )
    if device.type != "cuda":
        import triton

        if device.type != "cpu" or not triton.knobs.runtime.interpret:
            raise InputError(
                f"The Triton kernels need a CUDA GPU, and this work is on {device}. "
                "Move it to one, or use the default kernels, auto."
            )
    return True


def unspecialised(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that gains nothing from alignment, so that new sizes compile nothing."""
    import triton

    parameters = inspect.signature(function).parameters.values()
    variable = [
        parameter.name for parameter in parameters if parameter.annotation is not triton.language.constexpr
    ]
    return triton.jit(function, do_not_specialize=variable)


@cache
def device_table(rows: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Sizes for a kernel to look up, as int64. Kept for good, since a captured graph goes on reading them."""
    return torch.tensor(rows, dtype=torch.int64, device=device)


def blocks(count: int, block: int) -> int:
    """The programs that `count` items need; at least one."""
    return max(-(-count // block), 1)
