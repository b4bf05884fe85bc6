"""What the commands' flags have in common."""

import argparse
from collections.abc import Mapping
from typing import Any


def refuse(parser: argparse.ArgumentParser, remedies: Mapping[str, str]) -> None:
    """Accept YOLOv5 flags that gridsight lacks, only to stop and say what to do instead."""

    class Refusal(argparse.Action):
        def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
            flag = self.option_strings[0]
            parser.exit(2, f"gridsight: {flag} is not supported. {remedies[flag]}\n")

    for flag in remedies:
        parser.add_argument(
            flag, action=Refusal, nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )
