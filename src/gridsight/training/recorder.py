"""What a run keeps, and when. In a process that does not lead, it keeps nothing."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from gridsight.checkpoint import Checkpoint
from gridsight.data.loader import Batch
from gridsight.training.pictures import SHEET_IMAGES, save_batch
from gridsight.training.progress import Progress
from gridsight.training.run_folder import BEST, LAST, RunFolder
from gridsight.training.settings import Settings
from gridsight.training.step import Step

SECONDS_BETWEEN_SAVES = 600  # within a long epoch
LEAST_SECONDS_ON_A_GPU = 1  # between saves: an epoch of a small set takes less time than saving it


def _copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the host. Most are views of a few vectors, and each vector crosses from the device once."""
    wholes: dict[int, Tensor] = {}
    copies = {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in wholes:
            whole = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            wholes[storage.data_ptr()] = whole.to("cpu", copy=True)
        copies[name] = wholes[storage.data_ptr()].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )
    return copies


class Recorder:
    def __init__(
        self,
        folder: RunFolder | None,
        step: Step,
        settings: Settings,
        holdout: dict[str, Any] | None,
        data_record: dict[str, Tensor],
    ) -> None:
        self.folder, self.step, self.settings = folder, step, settings
        self.holdout, self.data_record = holdout, data_record
        self._unsaved: dict[str, Checkpoint] = {}
        self._saved_at = time.monotonic()

    def start(self) -> None:
        if self.folder:
            self.folder.write_yaml("opt.yaml", asdict(self.settings) | {"holdout": self.holdout})
            self.folder.write_yaml("hyp.yaml", self.step.recipe.hyp)

    def first_batch(self, batch: Batch) -> None:
        if self.folder and not self.settings.noplots:
            images, labels = batch.images[:SHEET_IMAGES].float().cpu(), batch.labels.cpu()
            self.folder.later(
                save_batch, images, labels, self.step.model.names, self.folder.path / "train_batch0.jpg"
            )

    def end_of_epoch(self, progress: Progress, losses: Tensor) -> None:
        if not self.folder:
            return
        self.folder.wait()
        epoch, period = progress.epoch - 1, self.settings.save_period
        average = cache(partial(self._average, epoch))
        if progress.best_epoch == epoch:
            self._unsaved[BEST] = average()
        if period > 0 and epoch % period == 0:
            self.folder.later(self.folder.write_checkpoints, {f"weights/epoch{epoch}.safetensors": average()})
        # Before the checkpoint, so that a finished run's table is never a row short.
        self.folder.later(self.folder.write_results, progress.history.copy())
        self.folder.later(self.folder.log_to_tensorboard, progress.history[-1])
        recent = losses.is_cuda and time.monotonic() - self._saved_at < LEAST_SECONDS_ON_A_GPU
        if progress.finished or not (self.settings.nosave or recent):
            self.save(progress, losses, average())

    def save_if_due(self, progress: Progress, losses: Tensor) -> None:
        if not self.settings.nosave and time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES:
            self.save(progress, losses)

    def save(self, progress: Progress, losses: Tensor, average: Checkpoint | None = None) -> None:
        """Write last.safetensors, from which the run can go on exactly. `losses` is this epoch's so far."""
        if not self.folder:
            return
        if average is None:
            self.folder.wait()  # if the last best.safetensors failed, no checkpoint may build on it
            average = self._average(progress.epoch - 1)
        run = {
            "settings": asdict(self.settings),
            "recipe": asdict(self.step.recipe),
            "progress": asdict(progress),
        }
        tensors = _copied(self.step.state() | {"losses": losses[: progress.step]}) | self.data_record
        last = replace(average, training=(average.training or {}) | run, training_tensors=tensors)
        self.folder.later(self.folder.write_checkpoints, self._unsaved | {LAST: last})
        self._unsaved, self._saved_at = {}, time.monotonic()

    def wait(self) -> None:
        if self.folder:
            self.folder.wait()

    def _average(self, epoch: int) -> Checkpoint:
        model = self.step.model
        # No paths or settings go in here: this is the file that people pass on.
        about = {"epoch": epoch, "holdout": self.holdout}
        return Checkpoint(
            model.spec, model.names, _copied(self.step.averaged_weights), self.settings.imgsz, about
        )
