"""Check and time everything that runs on a GPU, within 8 minutes, and print a table against the targets.

Each stage has a process of its own, since a CUDA error spoils the process that meets it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path

import psutil

SECONDS_IN_ALL = 465
# Module, function, arguments and time limit in seconds. When time runs out, the last ones are left out.
STAGES = (
    ("gpu_kernels", "tests", (), 150),
    ("gpu_kernels", "kernels", (), 60),
    ("gpu_runs", "training", ("n", "triton"), 90),
    ("gpu_runs", "bccd", ("triton",), 130),
    ("gpu_runs", "training", ("s", "triton"), 80),
    ("gpu_runs", "training", ("n", "auto"), 90),
    ("gpu_runs", "bccd", ("auto",), 130),
    ("gpu_runs", "training", ("s", "auto"), 80),
    ("gpu_runs", "inference", (), 60),
)


@dataclass(frozen=True)
class Figure:
    what: str
    value: float | str
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    check: bool = False  # missing its target means that a result is wrong, not slow

    @property
    def missed(self):
        # Written so that NaN misses.
        too_low = self.at_least is not None and not self.value >= self.at_least
        return too_low or (self.at_most is not None and not self.value <= self.at_most)

    def __str__(self):
        def amount(value):
            number = value if isinstance(value, str) else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
            return f"{number} {self.unit}".strip()

        bounds = (("at least", self.at_least), ("at most", self.at_most))
        target = ", ".join(f"{word} {amount(bound)}" for word, bound in bounds if bound is not None)
        verdict = ("FAILED" if self.check else "missed") if self.missed else "met" if target else ""
        return f"| {self.what} | {amount(self.value)} | {target} | {verdict} |"


def run_here(number, args):
    """Do one stage, and write each figure down as it comes, so that a crash loses only the rest."""
    module, function, arguments, _ = STAGES[number]
    for figure in getattr(import_module(f"benchmarks.{module}"), function)(args, *arguments):
        with (args.scratch / f"{number}.jsonl").open("a") as file:
            print(json.dumps(asdict(figure)), file=file)


def run_apart(number, args, seconds):
    """One stage's figures, with a last one for its failure if it failed."""
    words = ["--stage", number, "--scratch", args.scratch, "--device", args.device, "--shared", args.shared]
    process = psutil.Popen(
        [sys.executable, "-m", "benchmarks.gpu", *map(str, words), *["--tiny"] * args.tiny],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": str(int(args.device == "cpu"))},
        stdout=sys.stderr,
    )
    try:
        failure = process.wait(seconds) and "ended with an error; see its output above"
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        failure = f"was stopped after {seconds:.0f} s"
    written = args.scratch / f"{number}.jsonl"
    figures = (
        [Figure(**json.loads(line)) for line in written.read_text().splitlines()] if written.exists() else []
    )
    return figures + [
        Figure(f"`{stage_name(number)}` {failure}", 1, "failures", at_most=0, check=True)
    ] * bool(failure)


def stage_name(number):
    return "-".join((STAGES[number][1], *STAGES[number][2]))


def describe_machine(device):
    import torch

    if device == "cpu":
        return (
            "A CPU and Triton's interpreter: this shows that the script works, and its figures mean nothing."
        )
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here. `--device cpu --tiny` tries the script without one.")
    return f"{torch.cuda.get_device_name(int(device))}, {os.cpu_count()} cores, torch {torch.__version__}."


def main():
    names = [stage_name(number) for number in range(len(STAGES))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--device", default="0", help="a GPU's number; or cpu, with --tiny")
    parser.add_argument("--tiny", action="store_true", help="sizes that Triton's interpreter can manage")
    parser.add_argument("--shared", type=lambda text: Path(text).resolve(), default="../shared")
    parser.add_argument("--stage", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage is not None:
        return run_here(args.stage, args)
    if unknown := set(args.stages) - set(names):
        parser.error(f"no such stage: {', '.join(unknown)}")
    if args.device == "cpu" and not args.tiny:
        parser.error("--device cpu needs --tiny")

    started, figures = time.monotonic(), []
    machine = describe_machine(args.device)
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        for name in args.stages or names:
            number, left = names.index(name), SECONDS_IN_ALL - (time.monotonic() - started)
            print(f"\n== {name}", file=sys.stderr, flush=True)
            if args.device == "cpu":
                figures += run_apart(number, args, None)
            elif left < 20:
                figures.append(Figure(f"`{name}`", "no time was left; name it to run it alone"))
            else:
                figures += run_apart(number, args, min(STAGES[number][3], left))
    print(f"\n{machine} {time.monotonic() - started:.0f} s.\n")
    print("| what | measured | target | |\n|---|---|---|---|")
    print(*figures, sep="\n")
    return int(any(figure.check and figure.missed for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
