"""Where gridsight writes, and how it writes without losing what was there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file, under `$GRIDSIGHT_CACHE` or the user's cache folder."""
    folder = Path(os.environ.get("GRIDSIGHT_CACHE") or user_cache_path("gridsight")) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place only if the block ends well."""
    temporary = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def new_run_folder(project: str | Path, name: str, exist_ok: bool = False) -> Path:
    """Create `project/name`, or the first free one of `name2`, `name3`, ... unless `exist_ok`."""
    (Path(project) / name).parent.mkdir(parents=True, exist_ok=True)
    suffixes = ("" if number == 1 else number for number in count(1))
    while True:
        folder = Path(project) / f"{name}{next(suffixes)}"
        try:
            # Creating is the test: of two runs that start together, only one succeeds.
            folder.mkdir(exist_ok=exist_ok)
        except FileExistsError:
            continue
        return folder
