"""Time gridsight beside its peers, and print one Markdown table."""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import HEADER, Bench

SUITES = ("train", "epoch", "step", "loss", "val", "predict", "export", "read", "audit", "padding", "scale")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--reference", type=Path, help="a checkout of ultralytics/yolov5")
    parser.add_argument("--peer-python", default=sys.executable, help="has the peers' packages and gridsight")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--full", action="store_true", help="also the slow cases")
    args = parser.parse_args()
    reference = args.reference and args.reference.resolve()
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            args.shared.resolve(), Path(scratch), reference, args.peer_python, args.device, args.full
        )
        for suite in args.suites or SUITES:
            for row in import_module(f"benchmarks.{suite}").run(bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
