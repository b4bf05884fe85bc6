"""How much memory a step takes, which batch fits, and keeping the allocator out of the way."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gridsight.devices import free_memory
from gridsight.errors import GridsightError
from gridsight.model import Detector, ModelSpec
from gridsight.training.kernels import working_dtype

HEADROOM = 2.5  # a step's peak over what it must keep: gradients, workspaces, the renderer, a graph's pool
LARGEST_CHOSEN_BATCH = {"cuda": 128, "cpu": 16, "mps": 16}
UPDATES_PER_EPOCH = 8  # a chosen batch leaves at least this many, or a small data set would barely train
# glibc's `mallopt` settings: the parameter, its value after training, and its value during it. Setting any
# stops glibc from raising the thresholds itself, so they are left where it would have taken them.
MALLOC_SETTINGS = {
    "M_MMAP_MAX": (-4, 65536, 0),
    "M_MMAP_THRESHOLD": (-3, 2**25, 2**25),
    "M_TRIM_THRESHOLD": (-1, 2**26, 2**31 - 1),
}


def kept_bytes_per_image(spec: ModelSpec, image_size: int, device: torch.device) -> int:
    """The least that an image takes during a step: each convolution's output, before and after activation."""
    with torch.random.fork_rng(devices=[]):
        model = Detector(spec).eval()
    values = 0

    def count(module: nn.Module, inputs: Any, output: Tensor) -> None:
        nonlocal values
        values += 2 * output.numel()

    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(count)
    side = spec.size_multiple
    with torch.no_grad():
        model.features(torch.zeros(1, 3, side, side))
    return round(values * (image_size / side) ** 2) * working_dtype(device).itemsize


def fitting_batch(bytes_per_image: int, device: torch.device, processes_on_host: int) -> int:
    """The largest power of two that fits in one process, with room to spare; 0 if none does."""
    images = int(free_per_process(device, processes_on_host) / (HEADROOM * bytes_per_image))
    return 1 << images.bit_length() >> 1


def choose_batch(bytes_per_image: int, images: int, device: torch.device, processes_on_host: int) -> int:
    """One process's batch, for `--batch-size -1`, given its share of the `images`."""
    useful = max(1 << (images // UPDATES_PER_EPOCH).bit_length() >> 1, 16)
    return max(
        min(
            fitting_batch(bytes_per_image, device, processes_on_host),
            useful,
            LARGEST_CHOSEN_BATCH[device.type],
        ),
        1,
    )


def free_per_process(device: torch.device, processes_on_host: int) -> float:
    return free_memory(device) / (1 if device.type == "cuda" else processes_on_host)


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def out_of_memory(batch_size: int, fitting: int, processes: int, image_size: int) -> GridsightError:
    """The error to show, given the batch that should fit in each process."""
    smaller = min(max(fitting, 1), batch_size // processes // 2) * processes
    remedy = f"Use --batch-size {smaller}, or a" if smaller else "Use a"
    return GridsightError(
        f"Out of memory with batch {batch_size} at {image_size} px. {remedy} smaller --img or model. "
        "--cache disk frees the memory that the images take."
    )


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """glibc hands large blocks back to the system, and each step would pay to fault them in again."""
    with ExitStack() as undo:
        if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            libc = ctypes.CDLL(None)
            undo.callback(libc.malloc_trim, 0)
            for parameter, afterwards, value in MALLOC_SETTINGS.values():
                undo.callback(libc.mallopt, parameter, afterwards)
                libc.mallopt(parameter, value)
        yield
