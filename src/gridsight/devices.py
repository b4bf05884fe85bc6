"""Choosing a device, and learning how much memory it has to spare."""

from pathlib import Path

import psutil
import torch

from gridsight.errors import InputError

# The limit, use and statistics key for reclaimable file pages, in cgroup versions 2 and 1.
CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def select_devices(request: str | int | torch.device | None) -> list[torch.device]:
    """Read `--device`: "cpu", "mps", "0", "cuda:1", "0,1", or nothing for the first GPU if there is one."""
    text = "" if request is None else str(request).strip().lower()
    if not text:
        return [torch.device("cuda:0" if torch.cuda.is_available() else "cpu")]
    if text == "cpu" or (text == "mps" and torch.backends.mps.is_available()):
        return [torch.device(text)]
    numbers = [part.strip().removeprefix("cuda:") for part in ("0" if text == "cuda" else text).split(",")]
    present = [str(number) for number in range(torch.cuda.device_count())]
    if not set(numbers) <= set(present) or len(set(numbers)) < len(numbers):
        raise InputError(f"--device {request} is not available. Choose from: {', '.join(['cpu', *present])}.")
    return [torch.device("cuda", int(number)) for number in numbers]


def select_device(request: str | int | torch.device | None) -> torch.device:
    """As `select_devices`, for work that uses one."""
    first, *others = select_devices(request)
    if others:
        raise InputError(f"--device {request}: only training uses several devices. Name one.")
    return first


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take on `device`, within any container's limit."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return min([psutil.virtual_memory().available, *container_headroom(), *_rlimit_headroom()])


def _rlimit_headroom() -> list[int]:
    """Bytes left under `ulimit -v` and `ulimit -d`, which batch schedulers set."""
    if not psutil.LINUX:
        return []
    process = psutil.Process()
    used = process.memory_info()
    limits = ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data))
    return [
        limit - taken for kind, taken in limits if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY
    ]


def container_headroom(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> list[int]:
    """Bytes left under each memory limit of this process's control groups and their ancestors."""
    if not membership.exists():
        return []
    groups = dict(line.split(":", 2)[1:] for line in membership.read_text().splitlines())
    headroom = []
    for controller, limit_file, use_file, reclaimable in CGROUP_FILES:
        own = Path(groups.get(controller, "/").lstrip("/"))
        for folder in (root / controller / group for group in (own, *own.parents)):
            limit = folder / limit_file
            if limit.exists() and limit.read_text().strip() != "max":
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / use_file).read_text()) - int(statistics[reclaimable])
                headroom.append(int(limit.read_text()) - used)
    return headroom
