"""Reading `--hyp`: YOLOv5's hyperparameters, from YAML files, KEY=VALUE words or a mapping."""

import math
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from gridsight.documents import read_yaml
from gridsight.errors import InputError

HypSource = Mapping[str, Any] | str | Path | Sequence[str | Path] | None

# Each key's interval, in the usual notation: a round bracket leaves its end out.
_SHARE, _BELOW_ONE, _ANY = "[0, 1]", "[0, 1)", "[0, inf)"
INTERVALS = {
    "lr0": "(0, 10]",
    "lrf": _SHARE,
    "momentum": _BELOW_ONE,
    "weight_decay": _SHARE,
    "warmup_epochs": _ANY,
    "warmup_momentum": _BELOW_ONE,
    "warmup_bias_lr": "[0, 10]",
    "box": _ANY,
    "cls": _ANY,
    "cls_pw": "(0, inf)",
    "obj": _ANY,
    "obj_pw": "(0, inf)",
    "iou_t": _SHARE,  # in YOLOv5's files, though nothing there or here reads it
    "anchor_t": "(1, 4]",
    "anchors": "[0, 64]",
    "fl_gamma": "[0, 10]",
    "label_smoothing": _BELOW_ONE,
    "hsv_h": _SHARE,
    "hsv_s": _SHARE,
    "hsv_v": _SHARE,
    "degrees": "[0, 360]",
    "translate": _SHARE,
    "scale": _BELOW_ONE,
    "shear": "[0, 45)",
    "perspective": "[0, 0.01]",
    "flipud": _SHARE,
    "fliplr": _SHARE,
    "mosaic": _SHARE,
    "mixup": _SHARE,
    "copy_paste": _SHARE,
    "close_mosaic": _SHARE,
}
REASONS = {
    "anchor_t": " At 1 or less no anchor can match, and above 4 the decoder cannot reach the boxes that do."
}


def read_hyp(source: HypSource) -> dict[str, float]:
    """The values that were given, checked. Of several files and words, the later wins."""
    if source is None:
        return {}
    if isinstance(source, Mapping):
        return _checked(source, "--hyp")
    values: dict[str, float] = {}
    for item in [source] if isinstance(source, str | Path) else source:
        if "=" in str(item) and not Path(item).is_file():
            pairs = (pair.partition("=") for pair in str(item).split(",") if pair)
            values |= _checked({key.strip(): value for key, _, value in pairs}, "--hyp")
        elif isinstance(content := read_yaml(Path(item)), Mapping):
            values |= _checked(content, str(item))
        else:
            raise InputError(f"{item} must hold one `key: value` a line, such as `lr0: 0.01`.")
    return values


def _checked(given: Mapping[str, Any], source: str) -> dict[str, float]:
    values = {}
    for key, value in given.items():
        if key not in INTERVALS:
            close = get_close_matches(str(key), INTERVALS, n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(INTERVALS)}."
            raise InputError(f"{source}: unknown key {key!r}. {remedy}")
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not _holds(INTERVALS[key], number):
            raise InputError(
                f"{source}: {key} is {value!r:.40}; it must be a number in {INTERVALS[key]}."
                f"{REASONS.get(key, '')}"
            )
        values[key] = number
    return values


def _holds(interval: str, number: float) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    return low < number < high or (number, interval[0]) == (low, "[") or (number, interval[-1]) == (high, "]")
