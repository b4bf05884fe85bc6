"""A run's folder. Its files are written on a thread of their own, while the next epoch trains."""

import csv
import shlex
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from gridsight.checkpoint import Checkpoint, write_checkpoint
from gridsight.errors import GridsightError, InputError
from gridsight.files import replacing

BEST, LAST = "weights/best.safetensors", "weights/last.safetensors"
LAUNCH = ".launch"  # names the torchrun launch that the run belongs to

Row = Mapping[str, float | None]


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    best_epoch: int  # counted from 0, as in results.csv
    history: list[dict[str, float | None]]  # the rows of results.csv

    @property
    def best(self) -> Path:
        return self.folder / BEST

    @property
    def last(self) -> Path:
        return self.folder / LAST

    @property
    def map(self) -> float:
        """mAP50-95 of the best epoch."""
        return self.history[self.best_epoch]["metrics/mAP_0.5:0.95"] or 0.0

    @property
    def map50(self) -> float:
        return self.history[self.best_epoch]["metrics/mAP_0.5"] or 0.0

    def __repr__(self) -> str:
        return f"TrainResult(map={self.map:.4f}, map50={self.map50:.4f}, best={str(self.best)!r})"


def resume_command(folder: Path, processes: int = 1) -> str:
    command = f"gridsight train --resume {shlex.quote(str(folder / LAST))}"
    return command if processes == 1 else f"{command} (under torchrun, if the run was started so)"


class RunFolder:
    """Holds the folder against other runs until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        (path / "weights").mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".lock", blocking=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is training in {path}. Stop it, or choose another --name."
            ) from None
        for leftover in path.glob("**/.partial-*"):  # from a run that was killed while writing
            leftover.unlink()
        self._writer = ThreadPoolExecutor(1)
        self._jobs: list[Future[Any]] = []
        self._board: Any = None

    def later(self, job: Callable[..., Any], *arguments: Any) -> None:
        """Queue a job. Jobs run in order, and `wait` raises their errors.

        A job must not compute with torch. Its thread would get an OpenMP team of its own, and with more
        such threads than cores, OpenMP puts the training threads to sleep after every operation.
        """
        self._jobs.append(self._writer.submit(job, *arguments))

    def wait(self) -> None:
        while self._jobs:
            try:
                self._jobs.pop(0).result()
            except OSError as error:
                kept = (self.path / LAST).exists()
                remedy = f" The last good checkpoint is kept. Make room, then: {resume_command(self.path)}"
                raise GridsightError(
                    f"Cannot write to {self.path}: {error.strerror}.{remedy * kept}"
                ) from error

    def close(self) -> None:
        self._writer.shutdown()
        if self._board is not None:
            self._board.close()
        self._lock.release()

    def write_checkpoints(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        """In order, and none after a failure: `last` must not speak of a `best` that is missing."""
        for name, checkpoint in checkpoints.items():
            write_checkpoint(checkpoint, self.path / name)

    def write_yaml(self, name: str, content: Mapping[str, Any]) -> None:
        with replacing(self.path / name) as temporary:
            temporary.write_text(
                yaml.safe_dump(content, sort_keys=False, allow_unicode=True), encoding="utf-8"
            )

    def write_results(self, history: Sequence[Row]) -> None:
        """All of results.csv, so that it agrees with the checkpoint however a run was stopped."""
        with replacing(self.path / "results.csv") as temporary, temporary.open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(history[0])
            table.writerows(
                ["" if value is None else f"{value:.6g}" for value in row.values()] for row in history
            )

    def log_to_tensorboard(self, row: Row) -> None:
        """Add an epoch's row, if TensorBoard is installed."""
        if self._board is None and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            # `purge_step` hides what a killed run logged after its last checkpoint.
            self._board = SummaryWriter(str(self.path), purge_step=row["epoch"])
        for name, value in row.items():
            if self._board is not None and value is not None and name != "epoch":
                self._board.add_scalar(name, value, row["epoch"])
