"""A training process that sends itself SIGKILL at a chosen moment."""

import os
import signal
import sys
from itertools import count

import gridsight
from gridsight.checkpoint import native
from gridsight.training.loop import Loop


def train_until_killed(arguments, moment):
    """`moment` is ("write", n), half-way through the nth checkpoint; or ("line", n), the loop's nth line."""
    kind, chosen = moment or (None, None)
    events, write, run = count(1), native.write_safetensors, Loop.run

    def torn_write(path, *content):
        write(path, *content)
        if next(events) == chosen:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    def trace(*_):
        if next(events) == chosen:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    def traced_run(*arguments):
        sys.settrace(trace)
        return run(*arguments)

    if kind == "write":
        native.write_safetensors = torn_write
    elif kind == "line":
        Loop.run = traced_run
    gridsight.train(**arguments)
