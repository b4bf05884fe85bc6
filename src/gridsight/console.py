"""Messages and progress bars. Both go to standard error, so standard output carries results alone."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

REDRAW_SECONDS = 0.2


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int | None, show: bool = True) -> Iterator[Callable[..., None]]:
    """Show a bar on a terminal, and yield `advance(count=1, note="")`. The bar vanishes at the end."""
    if not (show and sys.stderr.isatty()):
        yield lambda count=1, note="": None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=16),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(title, total=total, note="")
    drawn = 0.0

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal drawn
        bar.update(task, advance=count, note=note)
        if time.monotonic() - drawn > REDRAW_SECONDS:
            drawn = time.monotonic()
            bar.refresh()

    with bar:
        yield advance
