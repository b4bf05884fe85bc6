"""Putting a run together, new or resumed. Whatever can be wrong with it is found before a folder is made."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from gridsight.auditing.placement import label_sizes
from gridsight.auditing.summary import summary_line
from gridsight.checkpoint import Checkpoint, read_checkpoint
from gridsight.data.augmentation import scaled_sizes
from gridsight.data.dataset import Dataset, Split
from gridsight.data.guard import refuse_inside
from gridsight.data.loader import Batching, Loader
from gridsight.data.reading import read_dataset
from gridsight.data.store import PLACES, ImageStore
from gridsight.errors import InputError
from gridsight.files import new_run_folder
from gridsight.inference.threads import usable_cores
from gridsight.model import Detector
from gridsight.training.cluster import Cluster
from gridsight.training.kernels import choose_kernels
from gridsight.training.loop import Loop
from gridsight.training.progress import Progress
from gridsight.training.recipe import choose_recipe
from gridsight.training.recorder import Recorder
from gridsight.training.resuming import Resumed, data_changed, describe_data
from gridsight.training.run_folder import RunFolder
from gridsight.training.settings import Settings
from gridsight.training.sizing import image_place, settle_sizes, validation_bytes
from gridsight.training.start import prepare_for_training, starting_model, starting_spec
from gridsight.training.step import Step
from gridsight.validation import Validator

HOLDOUT_SHARE = 0.2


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
    settings, step_bytes = settle_sizes(settings, spec, split, cluster)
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
    batches_per_epoch = batching.count(len(split))
    data_record = describe_data(dataset) if cluster.leads else {}

    if resumed:
        recipe, progress = resumed.recipe, resumed.progress
        if cluster.from_leader(lambda: data_changed(resumed, dataset, data_record, cluster.say)):
            progress.step = 0  # the epoch's batches are other ones now
        model = resumed.checkpoint.build(Detector, resumed.folder)
    else:
        recipe, progress = choose_recipe(settings, batches_per_epoch), Progress()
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
    step = Step(model, settings, recipe, kernels, cluster, settings.epochs * batches_per_epoch)

    cluster.say(
        f"Training {sum(p.numel() for p in model.parameters()):,} weights on {cluster.device}"
        f"{f' and {cluster.size - 1} more' * (cluster.size > 1)}: {settings.imgsz} px, "
        f"batch {settings.batch_size}, {recipe.optimizer}, {settings.recipe} recipe."
    )
    store = _open_store(split, settings, step_bytes, cluster)
    cleanup.callback(store.close)
    loader = Loader(split, replace(batching, keep_small=recipe.every_label), store, kernels.render)
    validator = Validator(
        dataset,
        "val",
        image_size=settings.imgsz,
        size_multiple=spec.size_multiple,
        device=cluster.device,
        batch_size=min(2 * -(-settings.batch_size // cluster.size), 32),
        keep_bytes=validation_bytes(step_bytes, cluster),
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


def _open_store(split: Split, settings: Settings, step_bytes: int, cluster: Cluster) -> ImageStore:
    image_bytes = int(scaled_sizes(split, settings.imgsz).prod(1).sum()) * 3
    place = image_place(settings, image_bytes, step_bytes, cluster)
    cluster.say(f"Images ({image_bytes / 2**20:,.0f} MB) are {PLACES[place]}.")
    workers = min(settings.workers, max(usable_cores() // cluster.on_this_host, 1))
    return ImageStore(split.images, settings.imgsz, cluster.device, place, workers, cluster.leads)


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
