"""Recipes: everything that decides how a run learns, settled once from its settings and its length."""

from dataclasses import asdict, dataclass, replace

from gridsight.data.augmentation import Augmentation
from gridsight.loss import LossSettings
from gridsight.training.settings import Settings

NOMINAL_BATCH = 64  # the batch that YOLOv5's rates and weight decay are stated for
TUNED_BATCH = 16  # smaller batches add up to this before an update
LONG_RUN = 20_000  # updates; YOLOv5's schedule was made for runs longer than this, and ours was not
YOLOV5_HYP = {
    "lr0": 0.01,
    "lrf": 0.01,
    "momentum": 0.937,
    "weight_decay": 5e-4,
    "warmup_epochs": 3.0,
    "warmup_momentum": 0.8,
    "warmup_bias_lr": 0.1,
    "close_mosaic": 0.0,
    **asdict(LossSettings()),
    **asdict(Augmentation()),
}


@dataclass(frozen=True)
class Recipe:
    hyp: dict[str, float]
    optimizer: str
    warmup_batches: int
    batches_per_update: int
    smooth_rate: bool  # the rate falls with every batch, not with every epoch
    average_decay: float  # the weights' average keeps this much of itself at an update, in the end...
    average_ramp: float  # ...and comes within 1/e of that after this many updates
    norm_momentum: float
    every_label: bool  # unmatched labels take their nearest anchor, and small ones survive augmentation
    reuse_head: bool  # a pretrained head's rows are kept even when the number of classes changes

    def loss_settings(self, levels: int, classes: int, image_size: int) -> LossSettings:
        """The gains are stated for 3 levels, 80 classes and 640 pixels; scale them to this run."""
        stated = LossSettings.from_hyp(self.hyp)
        return replace(
            stated,
            box=stated.box * 3 / levels,
            obj=stated.obj * 3 / levels * (image_size / 640) ** 2,
            cls=stated.cls * 3 / levels * classes / 80,
        )

    def augmentation(self, epoch: int, settings: Settings) -> Augmentation:
        closing = epoch >= settings.epochs - round(self.hyp["close_mosaic"] * settings.epochs)
        augmentation = Augmentation.from_hyp(self.hyp)
        return replace(augmentation, mosaic=0.0) if closing or settings.rect else augmentation


def choose_recipe(settings: Settings, batches_per_epoch: int) -> Recipe:
    build = _yolov5 if settings.recipe == "yolov5" else _tuned
    return build(settings, batches_per_epoch)


def _yolov5(settings: Settings, batches_per_epoch: int) -> Recipe:
    hyp = YOLOV5_HYP | settings.hyp
    return Recipe(
        hyp=hyp,
        optimizer=settings.optimizer or "SGD",
        warmup_batches=max(round(hyp["warmup_epochs"] * batches_per_epoch), 100),
        batches_per_update=max(round(NOMINAL_BATCH / settings.batch_size), 1),
        smooth_rate=False,
        average_decay=0.9999,
        average_ramp=2000,
        norm_momentum=0.03,
        every_label=False,
        reuse_head=False,
    )


def _tuned(settings: Settings, batches_per_epoch: int) -> Recipe:
    batches_per_update = min(max(round(TUNED_BATCH / settings.batch_size), 1), batches_per_epoch)
    updates = settings.epochs * batches_per_epoch / batches_per_update
    if updates > LONG_RUN and settings.optimizer in (None, "SGD"):
        return replace(_yolov5(settings, batches_per_epoch), every_label=True, reuse_head=True)
    # A rate given without an optimiser comes from a YOLOv5 file or habit, and is meant for SGD.
    optimizer = settings.optimizer or ("SGD" if "lr0" in settings.hyp else "Muon")
    ours = {"warmup_epochs": min(3.0, 0.05 * settings.epochs)}
    if optimizer != "SGD":
        # A high rate wipes out what pretrained weights know.
        ours |= {"lr0": 0.002 if settings.weights else 0.006, "momentum": 0.9, "warmup_bias_lr": 0.0}
    hyp = YOLOV5_HYP | ours | settings.hyp
    averaged_updates = min(max(0.05 * updates, 1), 10_000)
    return Recipe(
        hyp=hyp,
        optimizer=optimizer,
        warmup_batches=round(hyp["warmup_epochs"] * batches_per_epoch),
        batches_per_update=batches_per_update,
        smooth_rate=True,
        average_decay=1 - 1 / averaged_updates,
        average_ramp=averaged_updates / 5,
        # Running statistics must keep up with the weights, however few the updates.
        norm_momentum=min(max(0.03, 30 / updates), 0.3),
        every_label=True,
        reuse_head=True,
    )
