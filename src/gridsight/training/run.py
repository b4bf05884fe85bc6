"""`gridsight.train`: a run from its flags to its last picture."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gridsight.checkpoint import read_native
from gridsight.devices import select_devices
from gridsight.errors import InputError
from gridsight.keywords import short_names
from gridsight.training import memory
from gridsight.training.assembly import assemble
from gridsight.training.cluster import Cluster, joined, launch_identity, under_torchrun
from gridsight.training.launch import launch
from gridsight.training.loop import Loop
from gridsight.training.pictures import save_curves
from gridsight.training.resuming import Resumed, find_checkpoint, find_restarted, read_resumable
from gridsight.training.run_folder import BEST, LAUNCH, TrainResult, resume_command
from gridsight.training.settings import Settings, plain_options
from gridsight.training.signals import deferred_signals, leave


@short_names
def train(
    data: str | Path | None = None,
    *,
    resume: bool | str | Path = False,
    allow_changed_data: bool = False,
    **options: Any,
) -> TrainResult:
    """Train a detector, as `gridsight train` does.

    Args:
        data: a data.yaml, a COCO JSON file, a data set's folder, or "demo".
        resume: a run's folder or last.safetensors; or True for the latest run in `project`.
        allow_changed_data: resume even though images or labels have changed.
        options: any other flag, with `_` for `-`: `weights="yolov5n.pt"`, `epochs=30`, `imgsz=320`,
            `batch_size=16`, `hyp={"mosaic": 0.5}`, ... docs/training.md lists them.
    """
    options = plain_options(options | {"data": data})
    if not resume and not options.get("data"):
        raise InputError(
            "Give --data: a data.yaml, a COCO JSON file or a folder. To try gridsight, use --data demo."
        )
    device = options.get("device", "")
    if resume and not under_torchrun():
        resume = find_checkpoint(resume, options)
        device = options.get("device", read_resumable(resume)[1].device)
    if len(devices := select_devices(device)) > 1 and not under_torchrun():
        request = options | {
            "device": device,
            "resume": resume and str(resume),
            "allow_changed_data": allow_changed_data,
        }
        return launch(request, len(devices))

    with joined(device) as cluster, ExitStack() as cleanup:
        settings, resumed = cluster.from_leader(lambda: _request(options, resume, allow_changed_data))
        if resumed and resumed.progress.finished:
            cluster.say(f"{resumed.folder} has finished. To train further, pass its checkpoint as --weights.")
            return TrainResult(resumed.folder, resumed.progress.best_epoch, resumed.progress.history)
        cleanup.enter_context(memory.keeping_freed_memory(cluster.device))
        loop, folder = assemble(settings, resumed, cluster, cleanup)
        _run(loop, folder, is_new=resumed is None)
        _finish(loop, folder, cluster)
        return TrainResult(folder, loop.progress.best_epoch, loop.progress.history)


def _request(
    options: dict[str, Any], resume: bool | str | Path, allow_changed_data: bool
) -> tuple[Settings, Resumed | None]:
    restarted = find_restarted(launch_identity(), options.get("project", Settings.project))
    path = restarted or (find_checkpoint(resume, options) if resume else None)
    if path is None:
        return Settings(**options), None
    checkpoint, settings, recipe, progress = read_resumable(path)
    if path.parent.name != "weights":
        raise InputError(
            f"{path} must lie in its run's folder, as RUN/weights/{path.name}, beside best.safetensors."
        )
    folder = path.parent.parent
    return settings.resumed_with(options), Resumed(folder, checkpoint, recipe, progress, allow_changed_data)


def _run(loop: Loop, folder: Path, is_new: bool) -> None:
    cluster, settings = loop.cluster, loop.settings
    with deferred_signals() as stop:
        loop.recorder.start()
        if is_new:
            # From here on the run can be resumed, with the anchors that it has fitted.
            loop.recorder.save(loop.progress, loop.losses)
            loop.recorder.wait()
        if cluster.leads and (identity := launch_identity()):
            (folder / LAUNCH).write_text(identity)
        try:
            number = loop.run(stop)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
            raise memory.out_of_memory(
                settings.batch_size, settings.batch_size, cluster.size, settings.imgsz
            ) from error
        cluster.from_leader(loop.recorder.wait)
    if number:
        cluster.say(f"Stopped and saved. To go on: {resume_command(folder, cluster.size)}")
    if number or (stop.number and cluster.size == 1):
        leave(number or stop.number)


def _finish(loop: Loop, folder: Path, cluster: Cluster) -> None:
    progress, plots = loop.progress, not loop.settings.noplots
    detections, metrics = loop.best or loop.validate(
        loop.step.network(cluster.from_leader(lambda: read_native(folder / BEST).weights))
    )
    cluster.say(f"Best epoch: {progress.best_epoch + 1}\n{metrics.table()}")
    if cluster.leads and plots:
        save_curves(progress.history, progress.best_epoch, folder / "results.png")
        loop.validator.save_plots(detections, metrics, folder)
    pictures = "\n".join(
        f"          {folder / name}" for name in ("train_batch0.jpg", "val_predictions.jpg", "results.png")
    )
    cluster.say(f"Weights:  {folder / BEST}" + f"\nPictures: {pictures.lstrip()}" * plots)
