"""Putting off Ctrl-C and SIGTERM until the step under way is done."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

# A terminal signals every process of a job, and torchrun then passes the signal on: that is one request.
ECHO_SECONDS = 1.0


@dataclass
class StopRequest:
    number: int = 0  # the signal, once one has come
    when: float = 0.0


def leave(number: int) -> NoReturn:
    """End as the signal would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Note a signal in the yielded request. A second Ctrl-C is not put off."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        if not request.number:
            request.number, request.when = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - request.when > ECHO_SECONDS:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
