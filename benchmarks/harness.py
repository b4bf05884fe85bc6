"""Timing and the table that every benchmark shares."""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_megabytes: float  # of the largest single process
    output: str  # standard output
    log: str  # standard error


@dataclass(frozen=True)
class Row:
    """Repeated timings, in seconds, of one piece of work; `peer` is empty where there is none."""

    work: str
    ours: list[float]
    peer: list[float] = field(default_factory=list)
    peer_name: str = "the reference"
    note: str = ""

    def __str__(self):
        if not self.peer:
            return f"| {self.work} | {_spread(self.ours)} | | | {self.note} |"
        ratio = statistics.median(self.peer) / statistics.median(self.ours)
        peer = f"{_spread(self.peer)}, {self.peer_name}"
        return f"| {self.work} | {_spread(self.ours)} | {peer} | {ratio:.2f} | {self.note} |"


HEADER = "| work | gridsight | peer | times as fast | note |\n|---|---|---|---|---|"


def _spread(seconds):
    middle = statistics.median(seconds)
    text = f"{middle:.3g} s" if middle >= 1 else f"{middle * 1e3:.3g} ms"
    return f"{text} ±{(max(seconds) - min(seconds)) / 2 / middle:.0%}" if len(seconds) > 1 else text


def alternate(*functions, rounds=5, calls=1):
    """Seconds per call of each function, `rounds` times. They take turns, so that drift hits all alike."""
    for function in functions:
        function()
    timings = [[] for _ in functions]
    for _ in range(rounds):
        for function, seconds in zip(functions, timings, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            seconds.append((time.perf_counter() - start) / calls)
    return timings


# A process inherits its parent's peak memory, so commands start from this small one, which reports on them.
STARTER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{time.perf_counter() - start} {usage.ru_maxrss / 1024}", end="")
sys.exit(status != 0)
"""


def run_command(*words, cwd=None, env=None):
    """Run a whole command, start-up included."""
    words = [str(word) for word in words]
    finished = subprocess.run(
        [sys.executable, "-S", "-c", STARTER, *words],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{finished.stderr[-3000:]}")
    output, _, figures = finished.stdout.rpartition("\n")
    return Finished(*map(float, figures.split()), output, finished.stderr)


@dataclass(frozen=True)
class Bench:
    shared: Path  # data, weights and the `offline` wrapper
    scratch: Path  # a folder that the benchmark may fill
    reference: Path | None  # a checkout of ultralytics/yolov5
    peer_python: str  # an interpreter with the peers' packages and gridsight
    device: str  # "cpu" or a GPU's number
    full: bool  # also the slow cases

    def gridsight(self, *words):
        return run_command(sys.executable, "-m", "gridsight", *words, cwd=self.scratch)

    def peer(self, *words):
        """Run Python with the peers, without a network, in the reference's checkout if there is one."""
        paths = [str(path) for path in (Path(__file__).parents[1], self.reference) if path]
        return run_command(
            self.shared / "offline",
            self.peer_python,
            "-P",  # the reference has a benchmarks.py, which would hide this package
            *words,
            cwd=self.reference or self.scratch,
            env={"PYTHONPATH": os.pathsep.join(paths)},
        )

    def yolo_copy(self, name):
        """A copy of a shared data set as YOLO text with a data.yaml: the peers read no VOC, and write."""
        from benchmarks.datasets import write_yolo_copy

        return write_yolo_copy(self.shared / "data" / name, self.scratch / name)
