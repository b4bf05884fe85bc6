"""What the Triton kernels have in common. Importing this does not import Triton."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from subprocess import CalledProcessError
from typing import Any

import torch
from torch import Tensor

from gridsight.console import say
from gridsight.errors import InputError

KERNELS = ("auto", "plain", "triton")
OLDEST_GPU = (8, 0)  # the compute capability that Triton supports
# A launch's option to round a product and a sum once. Triton warns unless told, as its default is changing.
FUSED = {"enable_fp_fusion": True}


def wants_triton(request: str, device: torch.device) -> bool:
    """Read `kernels`. Where Triton cannot run, "auto" does without it, and "triton" is an error."""
    if request not in KERNELS:
        raise InputError(f"kernels is {request!r}; use one of {', '.join(KERNELS)}.")
    if request == "plain":
        return False
    if request == "auto":
        return device.type == "cuda" and not torch.compiler.is_compiling() and _runs_triton(device)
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


@cache
def _runs_triton(device: torch.device) -> bool:
    if torch.version.hip or not find_spec("triton") or torch.cuda.get_device_capability(device) < OLDEST_GPU:
        return False
    import triton

    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's own C module, at first use
    except (RuntimeError, CalledProcessError, OSError, AssertionError) as error:
        say(f"Using the slower plain kernels. Triton needs a C compiler and Python's headers: {error}")
        return False
    return True


@cache
def multiprocessors(device: torch.device) -> int:
    """The interpreter is given few, so that small tests make its programs loop."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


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
