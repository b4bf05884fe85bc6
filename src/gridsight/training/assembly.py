"""Putting a run together, new or resumed. Whatever can be wrong with it is found before a folder is made."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from gridsight.auditing.placement import label_sizes
from gridsight.auditing.summary import summary_line
from gridsight.checkpoint import Checkpoint, read_checkpoint
from gridsight.data.augmentation import scaled_sizes
from gridsight.data.dataset import Dataset, Split
from gridsight.data.guard import refuse_inside
from gridsight.data.loader import Batching, Loader
from gridsight.data.reading import read_dataset
from gridsight.data.store import PLACES, SHARE_OF_FREE_MEMORY, ImageStore, Place, choose_place
from gridsight.devices import free_memory
from gridsight.errors import InputError
from gridsight.files import new_run_folder
from gridsight.model import Detector, ModelSpec
from gridsight.training import memory
from gridsight.training.cluster import Cluster
from gridsight.training.kernels import choose_kernels
from gridsight.training.loop import Loop
from gridsight.training.progress import Progress
from gridsight.training.recipe import Recipe, choose_recipe
from gridsight.training.recorder import Recorder
from gridsight.training.resuming import data_changes, describe_data
from gridsight.training.run_folder import RunFolder
from gridsight.training.settings import Settings
from gridsight.training.start import prepare_for_training, starting_model, starting_spec
from gridsight.training.step import Step
from gridsight.validation import Validator

HOLDOUT_SHARE = 0.2


@dataclass(frozen=True)
class Resumed:
    folder: Path
    checkpoint: Checkpoint
    recipe: Recipe
    progress: Progress
    allow_changed_data: bool


def assemble(
    settings: Settings, resumed: Resumed | None, cluster: Cluster, cleanup: ExitStack
) -> tuple[Loop, Path]:
    """The loop, ready to run, and its folder."""
    kernels = choose_kernels(settings.kernels, cluster.device)
    source = resumed.checkpoint if resumed else _read_weights(settings, cluster)
    spec = resumed.checkpoint.spec if resumed else starting_spec(settings, source)
    dataset, holdout = _read_data(settings, cluster.say)
    split = dataset.split("train").without_ignored()
    refuse_inside(dataset, resumed.folder if resumed else Path(settings.project) / settings.name, "--project")
    settings, step_bytes = _settle_sizes(settings, spec, split, cluster)
    batching = Batching(
        settings.batch_size,
        settings.imgsz,
        spec.size_multiple,
        settings.seed,
        settings.rect,
        settings.multi_scale,
        rank=cluster.rank,
        processes=cluster.size,
    )
    sizes = scaled_sizes(split, settings.imgsz)
    data_record = describe_data(dataset) if cluster.leads else {}

    if resumed:
        recipe, progress = resumed.recipe, resumed.progress
        if cluster.from_leader(lambda: _data_changed(resumed, dataset, data_record, cluster.say)):
            progress.step = 0  # the epoch's batches are other ones now
        model = resumed.checkpoint.build(Detector, resumed.folder)
    else:
        recipe, progress = choose_recipe(settings, len(batching.bounds(len(split))) - 1), Progress()
        sides = label_sizes(split, settings.imgsz)
        model = starting_model(spec, dataset.names, source, sides, settings, recipe, cluster.say)
    head = model.head
    cluster.say(
        summary_line(
            split,
            head.pixel_anchors,
            head.strides,
            settings.imgsz,
            recipe.hyp["anchor_t"],
            recipe.every_label,
        )
    )
    if recipe.hyp.get("copy_paste"):
        cluster.say("copy_paste has no effect: it needs outlines, and training reads boxes.")
    prepare_for_training(model, settings, recipe, cluster.size)
    step = Step(model, settings, recipe, kernels, cluster)

    workers = min(settings.workers, max((os.cpu_count() or 1) // cluster.on_this_host, 1))
    image_bytes = int(sizes.prod(1).sum()) * 3
    place = _place(settings, image_bytes, step_bytes, cluster)
    cluster.say(
        f"Training {sum(p.numel() for p in model.parameters()):,} weights on {cluster.device}"
        f"{f' and {cluster.size - 1} more' * (cluster.size > 1)}: {settings.imgsz} px, "
        f"batch {settings.batch_size}, {recipe.optimizer}, {settings.recipe} recipe. "
        f"Images ({image_bytes / 2**20:,.0f} MB) are {PLACES[place]}."
    )
    store = ImageStore(split.images, settings.imgsz, cluster.device, place, workers, cluster.leads)
    cleanup.callback(store.close)
    loader = Loader(split, replace(batching, keep_small=recipe.every_label), store, kernels.render)
    spare = (
        free_memory(cluster.device) / (1 if cluster.device.type == "cuda" else cluster.on_this_host)
        - step_bytes
    )
    validator = Validator(
        dataset,
        "val",
        image_size=settings.imgsz,
        size_multiple=spec.size_multiple,
        device=cluster.device,
        batch_size=min(2 * -(-settings.batch_size // cluster.size), 32),
        keep_bytes=max(int(SHARE_OF_FREE_MEMORY / 2 * spare), 0),
        shard=(cluster.rank, cluster.size),
    )

    path, folder = _claim_folder(settings, resumed, cluster, cleanup)
    loop = Loop(
        settings,
        cluster,
        loader,
        step,
        validator,
        Recorder(folder, step, settings, holdout, data_record),
        progress,
    )
    if resumed:
        _restore(loop, resumed)
    return loop, path


def _read_weights(settings: Settings, cluster: Cluster) -> Checkpoint | None:
    weights = settings.weights
    return cluster.from_leader(lambda: read_checkpoint(weights)) if weights else None


def _read_data(settings: Settings, say: Callable[[str], None]) -> tuple[Dataset, dict[str, Any] | None]:
    """The training and validation splits, and how the second was made if the data set has none."""
    dataset = read_dataset(settings.data, ("train", "val"), settings.skip_bad)
    dataset = dataset.single_class() if settings.single_cls else dataset
    holdout = None
    if "val" not in dataset.splits:
        holdout = {"seed": settings.seed, "share": HOLDOUT_SHARE}
        dataset = dataset.with_holdout(settings.seed, HOLDOUT_SHARE)
        say(f"No validation split: holding out {HOLDOUT_SHARE:.0%} of the images, by --seed {settings.seed}.")
    say("\n".join(dataset.summary()))
    for task in ("train", "val"):
        if dataset.split(task).ignored.all():
            raise InputError(
                f"{settings.data}: the {task} split has no labels. Check where its label files are."
            )
    return dataset, holdout


def _settle_sizes(
    settings: Settings, spec: ModelSpec, split: Split, cluster: Cluster
) -> tuple[Settings, int]:
    """Settings with a usable image size and batch size, and the bytes that a step is expected to take."""
    multiple, device = spec.size_multiple, cluster.device
    # Batch norm needs more than one cell on the coarsest level.
    size = max(-(-settings.imgsz // multiple), 2) * multiple
    if size != settings.imgsz:
        cluster.say(
            f"--img {settings.imgsz} becomes {size}: sizes go in steps of {multiple}, from {2 * multiple}."
        )
    per_image = memory.kept_bytes_per_image(spec, size * 3 // 2 if settings.multi_scale else size, device)
    batch = settings.batch_size
    if batch == -1:
        chosen = memory.choose_batch(per_image, len(split) // cluster.size, device, cluster.on_this_host)
        batch = min(cluster.gather(chosen)) * cluster.size
    if min(batch, len(split)) < cluster.size:
        raise InputError(
            f"{cluster.size} processes need a --batch-size and a training split of at least {cluster.size}."
        )
    kept = per_image * -(-min(batch, len(split)) // cluster.size)
    if memory.cannot_fit(kept, device, cluster.on_this_host):
        raise memory.out_of_memory(
            batch, memory.fitting_batch(per_image, device, cluster.on_this_host), cluster.size, size
        )
    return replace(settings, imgsz=size, batch_size=batch), int(memory.HEADROOM * kept)


def _data_changed(
    resumed: Resumed, dataset: Dataset, record: dict[str, Tensor], say: Callable[[str], None]
) -> bool:
    if dataset.names != resumed.checkpoint.names:
        raise InputError(
            f"This run's classes were {resumed.checkpoint.names}, and are now {dataset.names}. "
            "Put them back, or start a new run with --weights set to this run's checkpoint."
        )
    changes = data_changes(resumed.checkpoint.training_tensors, record)
    report = "\n".join(["The data changed since this run was saved:", *changes])
    if changes and not resumed.allow_changed_data:
        raise InputError(f"{report}\nPut it back, or add --allow-changed-data to go on with it as it is now.")
    if changes:
        say(report)
    return bool(changes)


def _place(settings: Settings, image_bytes: int, step_bytes: int, cluster: Cluster) -> Place:
    roomiest = choose_place(image_bytes, step_bytes, cluster.device, cluster.on_this_host)
    if settings.cache == "disk":
        return "disk"
    if settings.cache is None or roomiest == "gpu":
        return roomiest
    return "gpu" if settings.cache == "gpu" and cluster.device.type == "cuda" else "ram"


def _claim_folder(
    settings: Settings, resumed: Resumed | None, cluster: Cluster, cleanup: ExitStack
) -> tuple[Path, RunFolder | None]:
    claimed = []

    def claim() -> Path:
        path = (
            resumed.folder if resumed else new_run_folder(settings.project, settings.name, settings.exist_ok)
        )
        claimed.append(RunFolder(path))
        cleanup.callback(claimed[0].close)
        return path

    return cluster.from_leader(claim), claimed[0] if claimed else None


def _restore(loop: Loop, resumed: Resumed) -> None:
    tensors, progress = resumed.checkpoint.training_tensors, loop.progress
    try:
        loop.step.restore(tensors)
        loop.losses[: progress.step] = tensors["losses"][: progress.step]
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"The checkpoint in {resumed.folder} is damaged ({error}). Pass it as --weights."
        ) from None
    loop.cluster.say(f"Resuming {resumed.folder} at epoch {progress.epoch + 1}, batch {progress.step + 1}.")
