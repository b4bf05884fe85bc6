"""The training loop."""

import math
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gridsight import console
from gridsight.data.loader import Batch, Loader
from gridsight.errors import GridsightError
from gridsight.inference.torch_engine import TorchEngine
from gridsight.model import Detector
from gridsight.training.cluster import Cluster
from gridsight.training.epoch_log import HEADING, epoch_line, epoch_row
from gridsight.training.progress import Progress
from gridsight.training.recorder import Recorder
from gridsight.training.schedule import Schedule
from gridsight.training.settings import Settings
from gridsight.training.signals import StopRequest
from gridsight.training.step import Step
from gridsight.validation import Metrics, Validator

# A run stops when half of this many batches in a row, or of a shorter epoch's, were not finite.
RECENT_BATCHES = 20
STEPS_BETWEEN_LOOKS = 16  # on a GPU, where reading the losses makes the host wait


@dataclass
class Loop:
    settings: Settings
    cluster: Cluster
    loader: Loader
    step: Step
    validator: Validator
    recorder: Recorder
    progress: Progress
    best: tuple[np.ndarray, Metrics] | None = None  # the best epoch's detections, if this process saw it
    losses: Tensor = field(init=False)  # [batches an epoch, 3]
    schedule: Schedule = field(init=False)

    def __post_init__(self) -> None:
        self.losses = torch.zeros(len(self.loader), 3, device=self.cluster.device)
        self.schedule = Schedule(
            self.step.recipe, self.settings.epochs, len(self.loader), self.settings.cos_lr
        )

    def run(self, stop: StopRequest) -> int:
        """Train to the end and return 0; or, after a signal to any process, save and return its number."""
        self.cluster.say(HEADING)
        while not self.progress.finished:
            started, waited, first = time.perf_counter(), self.loader.store.seconds_waited, self.progress.step
            if number := self._train_epoch(stop):
                self.recorder.save(self.progress, self.losses)
                return number
            losses = self.losses.cpu()
            seconds = time.perf_counter() - started
            images = len(self.loader.split) * (1 - first / len(self.loader))
            self._end_epoch(losses, images / seconds, (self.loader.store.seconds_waited - waited) / seconds)
        return 0

    def _train_epoch(self, stop: StopRequest) -> int:
        progress, steps = self.progress, len(self.loader)
        batches = self.loader.batches(
            progress.epoch, self.step.recipe.augmentation(progress.epoch, self.settings), progress.step
        )
        recent: deque[list[int]] = deque(maxlen=RECENT_BATCHES)
        look_every = 1 if self.cluster.device.type == "cpu" else STEPS_BETWEEN_LOOKS
        started, images, note = time.perf_counter(), 0, ""
        with console.progress(
            f"{progress.epoch + 1}/{self.settings.epochs}", steps, self.cluster.leads
        ) as advance:
            advance(progress.step)
            for batch in batches:
                if number := self._agreed_signal(stop):
                    return number
                self._take_step(batch)
                recent.append(batch.sources)
                images += batch.whole_size
                del batch  # the next one can take its memory
                if progress.step % look_every == 0 or progress.step == steps:
                    losses = self.losses[: progress.step].cpu()
                    self._stop_if_not_finite(losses, recent)
                    note = self._note(losses, images / (time.perf_counter() - started))
                self.recorder.save_if_due(progress, self.losses)
                advance(note=note)
        return 0

    def _take_step(self, batch: Batch) -> None:
        progress = self.progress
        number = progress.epoch * len(self.loader) + progress.step
        if number == 0:
            self.recorder.first_batch(batch)
        progress.pending += 1
        rates = None
        if progress.pending >= self.schedule.batches_per_update(number):
            progress.pending, progress.updates = 0, progress.updates + 1
            rates = self.schedule.rates(number, progress.updates)
        self.losses[progress.step] = self.step(batch, rates)
        progress.step += 1

    def _agreed_signal(self, stop: StopRequest) -> int:
        """The processes get a signal at different moments, and must all stop at one step."""
        numbers = torch.zeros(self.cluster.size, dtype=torch.int64)
        numbers[self.cluster.rank] = stop.number
        return int(self.cluster.add_up(numbers).max())

    def _note(self, losses: Tensor, rate: float) -> str:
        box, obj, cls = losses.nanmean(0).tolist()
        epochs_left = self.settings.epochs - self.progress.epoch - self.progress.step / len(self.loader)
        minutes, seconds = divmod(round(epochs_left * len(self.loader.split) / rate), 60)
        return f"box {box:.3f} obj {obj:.3f} cls {cls:.3f}  {rate:,.0f} img/s  {minutes}:{seconds:02} left"

    def _stop_if_not_finite(self, losses: Tensor, recent: deque[list[int]]) -> None:
        failed = losses[-RECENT_BATCHES:, 0].isnan().tolist()
        if 2 * sum(failed) < min(RECENT_BATCHES, len(self.loader) + 1):
            return
        pairs = list(zip(reversed(failed), reversed(recent), strict=False))
        cleared = {image for bad, images in pairs if not bad for image in images}
        counts = np.bincount([image for bad, images in pairs if bad for image in images], minlength=1)
        # An image that was also in a sound batch is an unlikely cause, so it comes last.
        suspects = sorted(
            np.flatnonzero(counts).tolist(), key=lambda image: (image in cleared, -counts[image])
        )
        names = "\n".join(
            f"  {self.loader.split.images[image]} ({counts[image]} times)" for image in suspects[:10]
        )
        raise GridsightError(
            f"The loss was not finite in {sum(failed)} of the last {len(failed)} batches, so training "
            "stopped. None of them reached the weights or a checkpoint. Lower the rate (--hyp lr0=...), or "
            f"check the images that were in them most often:\n{names}"
        )

    def _end_epoch(self, losses: Tensor, images_per_second: float, waiting: float) -> None:
        progress, settings = self.progress, self.settings
        epoch, last = progress.epoch, progress.epoch + 1 == settings.epochs
        metrics = None
        if last or not settings.noval:
            detections, metrics = self.validate(self.step.averaged_network)
            fitness = 0.1 * metrics.map50 + 0.9 * metrics.map
            if fitness >= progress.best_fitness:
                progress.best_epoch, progress.best_fitness, self.best = epoch, fitness, (detections, metrics)
        rate = self.schedule.rates((epoch + 1) * len(self.loader) - 1, 1).rate
        progress.history.append(epoch_row(epoch, losses, metrics, rate, images_per_second, waiting))
        self.cluster.say(epoch_line(progress.history[-1], epoch + 1, settings.epochs))
        stalled = not settings.noval and epoch - progress.best_epoch >= (settings.patience or math.inf)
        if stalled and not last:
            self.cluster.say(f"Stopping: no better epoch in the last {settings.patience} (--patience).")
        progress.epoch, progress.step, progress.finished = epoch + 1, 0, last or stalled
        self.recorder.end_of_epoch(progress, self.losses)

    def validate(self, network: Detector) -> tuple[np.ndarray, Metrics]:
        """Each process detects on its share of the images, and the leader scores them all."""
        # On a GPU, folding takes hundreds of launches, and a bias is a pass over memory as batch norm is.
        fold = self.cluster.device.type == "cpu"
        share = self.validator.run(TorchEngine(network, fold=fold, survivors=self.step.kernels.survivors))
        detections = np.concatenate(self.cluster.gather(share))
        return detections, self.cluster.from_leader(lambda: self.validator.score(detections))
