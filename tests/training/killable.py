"""A training process that sends itself SIGKILL at a chosen moment."""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import gridsight
from gridsight.training.loop import Loop


def train_until_killed(arguments, moment):
    """`moment` is ("write", n), half-way through the nth checkpoint; or ("line", n), the loop's nth line."""
    kind, chosen = moment or (None, None)
    events, write_bytes, run = count(1), Path.write_bytes, Loop.run

    def torn_write(path, content):
        if next(events) == chosen:
            write_bytes(path, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return write_bytes(path, content)

    def trace(*_):
        if next(events) == chosen:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    def traced_run(*arguments):
        sys.settrace(trace)
        return run(*arguments)

    if kind == "write":
        Path.write_bytes = torn_write
    elif kind == "line":
        Loop.run = traced_run
    gridsight.train(**arguments)
