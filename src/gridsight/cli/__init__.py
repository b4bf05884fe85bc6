"""The `gridsight` command. Each module here turns flags into one library call.

A command's module has `add_arguments(parser)` and `run(args)`, which may return an exit code. It imports
the library inside `run`, so that `--help` does not wait for torch.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from gridsight.errors import GridsightError

COMMANDS = {
    "train": "train a detector",
    "val": "measure a detector's accuracy",
    "predict": "detect objects in images and videos",
    "export": "write a detector as ONNX or a torch.export program",
    "audit": "show which labels will train, and which will not",
    "pad": "plan, inspect, fold and unfold convolution padding",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    parser = argparse.ArgumentParser(
        prog="gridsight", description="Train YOLOv5 detectors fast, and see what the training really sees."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == words[0]:
            module = import_module(f"gridsight.cli.{name}")
            module.add_arguments(command)
    args = parser.parse_args(words)
    try:
        return module.run(args) or 0
    except GridsightError as error:
        print(f"gridsight: {error}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        return 141
    except OSError as error:
        print(f"gridsight: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
