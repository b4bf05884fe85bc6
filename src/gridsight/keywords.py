"""The flags' short spellings, for the Python functions that mirror the commands."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from gridsight.errors import InputError

FULL_NAMES = {"img": "imgsz", "batch": "batch_size", "conf": "conf_thres", "iou": "iou_thres"}


def short_names[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Let `function` take `img=` for `imgsz=`, and likewise `batch=`, `conf=` and `iou=`."""

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Result:
        for short in FULL_NAMES.keys() & keywords:
            if FULL_NAMES[short] in keywords:
                raise InputError(f"`{short}` and `{FULL_NAMES[short]}` are the same setting. Give one.")
            keywords[FULL_NAMES[short]] = keywords.pop(short)
        return function(*args, **keywords)

    return call
