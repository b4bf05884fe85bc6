"""What a converted module calls when it runs. Pickled modules refer to these names."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx, nn
from torch.overrides import handle_torch_function

from gridsight.errors import InputError


def require(value: Any, expected: Any, subject: str) -> None:
    """Stop a call that the conversion did not foresee, rather than give a wrong output."""
    if isinstance(value, fx.Proxy):
        handle_torch_function(require, (value,), value, expected, subject)
    elif (value is not None) if expected is None else (value != expected):
        raise InputError(
            f"This module was converted with {subject} equal to {expected!r}, but here it is {value!r:.60}. "
            "Convert the original again, with an example like this input"
        )


def update(name: str, target: Any, operand: Any) -> Any:
    """`target += operand` and its kin, which torch.fx would record as if they made a new tensor."""
    if isinstance(target, fx.Proxy) or isinstance(operand, fx.Proxy):
        return handle_torch_function(update, (target, operand), name, target, operand)
    return getattr(operator, name)(target, operand)


class ByMode(nn.Module):
    """A converted module whose original reads `self.training`: it has one program for each mode.

    `readers` names the submodules whose flags matter, and `programs` is keyed by those flags.
    """

    def __init__(self, readers: tuple[str, ...], programs: dict[tuple[bool, ...], fx.GraphModule]) -> None:
        super().__init__()
        self._mode_readers, self._programs = readers, programs

    def current_forward(self) -> Callable[..., Any]:
        flags = tuple(self.get_submodule(name).training for name in self._mode_readers)
        if flags not in self._programs:
            raise InputError(
                "This module was not converted for this mix of train() and eval(). "
                "Set the modes on the original, and convert it again"
            )
        return type(self._programs[flags]).forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.current_forward()(self, *args, **kwargs)
