"""Reading `--img`."""

from collections.abc import Sequence
from functools import cache

from gridsight.console import say
from gridsight.data.images import MAX_IMAGE_SIZE
from gridsight.data.letterbox import Shape, round_up
from gridsight.errors import InputError
from gridsight.padding.amounts import per_axis

DEFAULT_SIZE = 640


def input_size(
    asked: int | Sequence[int] | None, trained: int | None, multiple: int, fixed: Shape | None = None
) -> Shape:
    """Height and width from one number or two; by default the training size. Rounded up to a `multiple`."""
    if asked is None and fixed:
        return fixed
    height, width = per_axis("--img", trained or DEFAULT_SIZE if asked is None else asked, 2)
    if max(height, width) > MAX_IMAGE_SIZE:
        raise InputError(
            f"--img is past the limit of {MAX_IMAGE_SIZE:,} pixels. For large pictures, use --tile."
        )
    size = round_up(height, multiple), round_up(width, multiple)
    if fixed and size not in (fixed, (max(fixed),) * 2):
        raise InputError(
            f"This file takes {fixed[0]} x {fixed[1]} pixels only. Leave --img out, or export it again with "
            "this --img or with --dynamic."
        )
    if size != (height, width):
        say_once(f"--img must be a multiple of {multiple}: using {size[0]} x {size[1]}.")
    return fixed or size


@cache
def say_once(message: str) -> None:
    """For notes that a loop over `model.predict` would repeat."""
    say(message)
