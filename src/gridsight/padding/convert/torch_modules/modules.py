"""Which modules are taken whole, and copying a model or its state."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from gridsight.errors import InputError
from gridsight.padding.layers import Sliding

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def why_sealed(module: nn.Module) -> str | None:
    """Why `module` has to be called exactly as it is, if it does."""
    if any(getattr(module, hooks) for hooks in _HOOKS):
        return "has hooks"
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript"
    if "forward" in vars(module):
        return "has had its forward replaced"
    if home_of(module).startswith("torch.ao."):
        return "is quantised"
    if parametrize.is_parametrized(module) and not is_stock(module):
        return "is parametrised"
    return None


def is_stock(module: nn.Module) -> bool:
    """Whether `module` runs the code of one of torch.nn's layers or of ours, even if it is a subclass."""
    if isinstance(module, _CONTAINERS) and not isinstance(module, parametrize.ParametrizationList):
        return False
    names = ("forward", "_conv_forward") if hasattr(module, "_conv_forward") else ("forward",)
    homes = [home_of(module, name) for name in names]
    has_forward = type(module).forward is not nn.Module.forward
    return has_forward and all(home.startswith("torch.nn.") or home == Sliding.__module__ for home in homes)


def is_leaf(module: nn.Module) -> bool:
    return why_sealed(module) is not None or is_stock(module)


def home_of(module: nn.Module, method: str = "forward") -> str:
    """The Python module that defines a method of `module`."""
    return getattr(getattr(type(module), method, None), "__module__", None) or ""


def inside_leaves(model: nn.Module, path: str = "") -> list[tuple[str, nn.Module, str]]:
    """The modules that tracing never reaches: each with its name, and the reason."""
    found = []
    for name, child in model.named_children():
        if not is_leaf(child):
            found += inside_leaves(child, f"{path}{name}.")
            continue
        reason = f"it is inside {path}{name}, which {why_sealed(child) or 'is taken whole'}"
        found += [
            (inner, m, reason) for inner, m in child.named_modules(prefix=path + name) if m is not child
        ]
    return found


def private_copy[Module: nn.Module](model: Module) -> Module:
    # weight_norm, spectral_norm and pruning leave computed tensors behind, which deepcopy refuses.
    computed = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach().clone() for t in computed if isinstance(t, torch.Tensor) and not t.is_leaf}
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(f"Cannot convert {type(model).__name__}: it cannot be copied ({error})") from error


def skeleton(model: nn.Module, dropped: set[int], done: dict[int, nn.Module] | None = None) -> nn.Module:
    """`model` with its leaves and state under the same names, but no other code, and none of `dropped`.

    A block's own `forward` would pad a second time if someone called it on the converted layers.
    """
    done = {} if done is None else done
    if id(model) not in done:
        bare = done[id(model)] = nn.Module()
        vars(bare).update(vars(model))
        children: dict[str, Any] = {
            name: child if child is None or is_leaf(child) else skeleton(child, dropped, done)
            for name, child in model._modules.items()
            if id(child) not in dropped
        }
        bare._modules = children
    return done[id(model)]


def with_state[Module: nn.Module](module: Module, source: nn.Module) -> Module:
    """`module`, given the submodules, state and plain attributes of `source`."""
    own = {name: value for name, value in vars(module).items() if name not in vars(nn.Module())}
    vars(module).update(vars(source) | own)
    return module
