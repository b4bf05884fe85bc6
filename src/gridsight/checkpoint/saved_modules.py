"""The modules that a `.pt` file describes, and whether they are the ones that its layer list promises.

A fork can change a stride, a shortcut or an activation in code, which neither the YAML nor any tensor's shape
shows. So every module's kind and settings are compared with those of the module that we would run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from gridsight import padding
from gridsight.checkpoint.pickles import Record
from gridsight.model import ModelSpec
from gridsight.model.blocks import Conv

MAX_MODULES = 50_000
MAX_DEPTH = 16

# Every attribute that changes what a known kind of module computes.
SETTINGS = {
    "Conv2d": ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"),
    "MaxPool2d": ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    "BatchNorm2d": ("eps",),
    "Upsample": ("size", "scale_factor", "mode", "align_corners"),
    "LeakyReLU": ("negative_slope",),
    "ELU": ("alpha",),
    "GELU": ("approximate",),
    "Bottleneck": ("add",),
}
# What a setting means where an older PyTorch did not save it.
UNSAID = {"approximate": "none"}
# Until v6.0, DWConv was a function that returned a Conv.
SAME_KIND = {"DWConv": "Conv"}


@dataclass(frozen=True)
class SavedModule:
    kind: str  # its class, without the package
    attributes: dict[str, Any]
    tensors: dict[str, Any]  # parameters and buffers, still unread


def named_modules(model: Record) -> Iterator[tuple[str, SavedModule]]:
    """As `nn.Module.named_modules`, with shared modules repeated. Raises ValueError for a damaged tree."""
    waiting, seen = [("", model, 0)], 0
    while waiting:
        place, record, depth = waiting.pop()
        state = record.state if isinstance(record, Record) else None
        parts: list[Any] = (
            [state.get(key) for key in ("_parameters", "_buffers", "_modules")] if type(state) is dict else []
        )
        if not parts or not all(isinstance(part, dict) for part in parts):
            raise ValueError(f"{place or 'its model'!r:.80} is not a module")
        parameters, buffers, children = parts
        seen += sum(map(len, parts))
        if seen > MAX_MODULES or depth > MAX_DEPTH:
            raise ValueError(f"its model is past the limit of {MAX_MODULES:,} parts, {MAX_DEPTH} deep")
        tensors = {str(name)[:80]: tensor for name, tensor in (parameters | buffers).items()}
        yield place, SavedModule(record.name.rpartition(".")[2], state, tensors)
        for name, child in reversed(children.items()):
            if child is not None:
                waiting.append((f"{place}.{name!s:.80}".lstrip("."), child, depth + 1))


def activation_of(modules: dict[str, SavedModule]) -> str:
    """The first convolution's activation, as a model YAML would write it."""
    first = next((module for place, module in modules.items() if place.endswith(".act")), None)
    if first is None:
        return "nn.SiLU()"
    slope = first.attributes.get("negative_slope", first.attributes.get("alpha"))
    return f"nn.{first.kind}({slope if isinstance(slope, float) else ''})"


def first_difference(spec: ModelSpec, blocks: nn.ModuleList, saved: dict[str, SavedModule]) -> str | None:
    """In words, where the saved modules would compute something other than `spec` and its skeleton."""
    ours: dict[str, nn.Module] = dict(blocks.named_modules(prefix="model"))
    ours["model"] = nn.Sequential()
    head = f"model.{len(spec.layers) - 1}"
    ours[f"{head}.m"] = nn.ModuleList()
    for level in range(len(spec.strides)):
        ours[f"{head}.m.{level}"] = padding.Conv2d(1, 1, 1, device="meta")
    if head not in saved or saved[head].kind != "Detect":
        return f"{head} is not Detect"
    for place, module in ours.items():
        if place not in saved:
            folded = isinstance(ours.get(place.removesuffix(".bn")), Conv)
            return f"{place} is missing" + (" (as it is after `fuse()`)" if folded else "")
        if difference := _difference(module, saved[place]):
            return f"{place} {difference}"
    if extra := [place for place in saved if place not in ours and place not in ("", head)]:
        return f"it has an extra {saved[extra[0]].kind!r} at {extra[0]!r}"
    for index, layer in enumerate(spec.layers):
        attributes = saved[f"model.{index}"].attributes
        origins = _numbers(attributes.get("f"))
        sources = tuple(index + origin if origin < 0 else origin for origin in origins or ())
        if sources != layer.sources or (layer.block == "Concat" and attributes.get("d") != 1):
            return f"model.{index} reads other layers than its layer list says"
    return None


def _difference(ours: nn.Module, saved: SavedModule) -> str | None:
    kind = type(ours).__name__
    if SAME_KIND.get(saved.kind, saved.kind) != SAME_KIND.get(kind, kind):
        return f"is {saved.kind!r}, not {kind}"
    if saved.attributes.get("_forward_hooks") or saved.attributes.get("_forward_pre_hooks"):
        return "has hooks, as pruning and quantisation add"
    if "forward" in saved.attributes:
        return "has a `forward` of its own"
    for name in SETTINGS.get(kind, ()):
        wanted, found = getattr(ours, name), saved.attributes.get(name, UNSAID.get(name))
        if isinstance(wanted, str):
            same = found == wanted
        elif not wanted:
            same = not found or set(_numbers(found) or [1]) == {0}
        else:
            same = set(_numbers(found) or ()) == set(_numbers(wanted) or ())
        if not same:
            return f"does not have the {name} {wanted}"
    return None


def _numbers(value: Any) -> list[Any] | None:
    """A number, or a short list of them, as a list."""
    values = list(value[:32]) if isinstance(value, list | tuple) else [value]
    return values if all(isinstance(each, int | float) for each in values) else None
