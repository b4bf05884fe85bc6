"""What the user asked for. The names are those of YOLOv5's flags."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path
from typing import Any

from gridsight.data.hyp import read_hyp
from gridsight.data.images import MAX_IMAGE_SIZE
from gridsight.errors import InputError
from gridsight.model.spec import PADDING_RULES

CHOICES = {
    "recipe": ("tuned", "yolov5"),
    "optimizer": (None, "SGD", "Adam", "AdamW", "Muon"),
    "padding": (None, *PADDING_RULES),
    "cache": (None, "gpu", "ram", "disk"),
    "kernels": ("auto", "plain", "triton"),
}
RANGES = {
    "epochs": (1, 10**6),
    "batch_size": (-1, 2**16),
    "imgsz": (1, MAX_IMAGE_SIZE),
    "seed": (0, 2**63 - 1),
    "patience": (0, 10**9),
    "workers": (0, 1024),
    "save_period": (-1, 10**6),
}
# These say where and how a run works, not what it computes, so a resumed run may change them.
FREE_ON_RESUME = (
    "data",
    "device",
    "workers",
    "cache",
    "kernels",
    "patience",
    "save_period",
    "nosave",
    "noplots",
)


@dataclass(frozen=True)
class Settings:
    data: str
    weights: str | None = None
    cfg: str | None = None
    hyp: dict[str, float] = field(default_factory=dict)  # only the values that were given
    recipe: str = "tuned"
    optimizer: str | None = None  # the recipe's
    epochs: int = 100
    batch_size: int = 16  # over all devices; -1 chooses one
    imgsz: int = 640
    seed: int = 0
    cos_lr: bool = False
    freeze: list[int] = field(default_factory=list)  # one number freezes that many layers; several name them
    patience: int = 100
    single_cls: bool = False
    skip_bad: bool = False
    noautoanchor: bool = False
    padding: str | None = None  # the model's own
    rect: bool = False
    multi_scale: bool = False
    sync_bn: bool = False
    device: str = ""
    workers: int = 16  # at most; never more than there are cores
    cache: str | None = None
    kernels: str = "auto"
    project: str = "runs/train"
    name: str = "exp"
    exist_ok: bool = False
    noval: bool = False
    nosave: bool = False
    noplots: bool = False
    save_period: int = -1

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{flag(name)} is {value!r}; use one of {', '.join(filter(None, choices))}.")
        for name, (low, high) in RANGES.items():
            if type(value := getattr(self, name)) is not int or not low <= value <= high:
                raise InputError(
                    f"{flag(name)} is {value!r}; it must be a whole number from {low} to {high:,}."
                )
        if self.batch_size == 0:
            raise InputError("--batch-size is 0; give 1 or more, or -1 to have one chosen.")

    @property
    def frozen_layers(self) -> list[int]:
        return list(range(min(self.freeze[0], 10**4))) if len(self.freeze) == 1 else self.freeze

    def resumed_with(self, options: Mapping[str, Any]) -> "Settings":
        """These stored settings, with the `options` given on resuming."""
        stored = asdict(self)
        for name in options.keys() - {*FREE_ON_RESUME, "project", "name", "exist_ok"}:
            # The run settled these two for itself when it started.
            settled = (name, options[name]) == ("batch_size", -1) or (
                name == "imgsz" and 0 <= self.imgsz - options[name] < 64
            )
            if options[name] != stored[name] and not settled:
                raise InputError(
                    f"{flag(name)} cannot change on resuming: the run has {stored[name]!r}. Leave the flag "
                    "out, or start a new run with --weights set to this run's checkpoint."
                )
        return Settings(**stored | {name: options[name] for name in FREE_ON_RESUME if name in options})


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def plain_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments as `Settings` holds them: plain data, and paths that hold from any folder."""
    options = {name: value for name, value in given.items() if value is not None}
    known = [setting.name for setting in fields(Settings)]
    for name in options.keys() - {*known, "label_smoothing"}:
        close = get_close_matches(name, known, n=1)
        raise InputError(f"train has no setting {name!r}.{f' Did you mean {close[0]!r}?' if close else ''}")
    for name, value in options.items():
        if isinstance(value, Integral) and not isinstance(value, bool):
            options[name] = int(value)
    if "hyp" in options or "label_smoothing" in options:
        smoothing = (
            {"label_smoothing": options.pop("label_smoothing")} if "label_smoothing" in options else {}
        )
        options["hyp"] = read_hyp(options.get("hyp")) | read_hyp(smoothing)
    for name in options.keys() & {"data", "weights", "cfg"}:
        text = os.path.expanduser(options[name])
        # What is not on disk may be a name, such as "demo" or "yolov5s"; an empty text means none.
        options[name] = (str(Path(text).absolute()) if Path(text).exists() else text) if text else None
    for name in options.keys() & {"device", "project", "name"}:
        options[name] = os.path.expanduser(str(options[name]))
    if "freeze" in options:
        layers = options["freeze"]
        options["freeze"] = [layers] if isinstance(layers, int) else [int(layer) for layer in layers]
    if isinstance(options.get("cache"), bool):
        options["cache"] = "ram" if options["cache"] else None
    if isinstance(name := options.get("optimizer", 0), str):
        options["optimizer"] = {str(choice).lower(): choice for choice in CHOICES["optimizer"]}.get(
            name.lower(), name
        )
    return options
