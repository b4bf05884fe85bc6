"""The network that a run starts from: its layers, the weights that fit them, and its anchors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gridsight.assign.anchors import fit_anchors, refit_if_poor, unmatched_share
from gridsight.checkpoint import Checkpoint
from gridsight.data.names import plain_name
from gridsight.errors import InputError
from gridsight.model import Detector, ModelSpec, load_spec
from gridsight.training.recipe import Recipe
from gridsight.training.settings import Settings
from gridsight.training.sync_norm import synchronise_norms

DEFAULT_CFG = "yolov5n"


def starting_spec(settings: Settings, source: Checkpoint | None) -> ModelSpec:
    """The layers that the flags ask for, still with their own number of classes."""
    spec = source.spec if source and not settings.cfg else load_spec(settings.cfg or DEFAULT_CFG)
    if settings.padding:
        spec = spec.changed(padding=settings.padding)
    if count := round(settings.hyp.get("anchors", 0)):
        spec = spec.changed(anchors=count)
    frozen, layers = set(settings.frozen_layers), set(range(len(spec.layers)))
    if not frozen < layers or min(settings.freeze, default=0) < 0:
        raise InputError(f"--freeze must name some of layers 0 to {len(layers) - 1}, and leave one to train.")
    return spec


def starting_model(
    spec: ModelSpec,
    names: Sequence[str],
    source: Checkpoint | None,
    label_sizes: Tensor,
    settings: Settings,
    recipe: Recipe,
    say: Callable[[str], None],
) -> Detector:
    """A new network with what it can take from `source`. `label_sizes` is `[N, 2]` in pixels."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        model = Detector(spec.changed(nc=len(names)), names)
    head = model.head
    own_anchors = bool(source) and not settings.cfg and not settings.hyp.get("anchors")
    if source is None:
        say("No --weights: training from scratch.")
    else:
        say(_take_weights(model, source, recipe.reuse_head, own_anchors))

    anchor_t, fitted = recipe.hyp["anchor_t"], None
    if spec.placeholder_anchors and not own_anchors:
        fitted = fit_anchors(label_sizes, head.strides, head.na, anchor_t, settings.seed)
    elif not settings.noautoanchor:
        fitted = refit_if_poor(label_sizes, head.pixel_anchors, head.strides, anchor_t, settings.seed)
    if fitted is not None:
        before, after = (
            unmatched_share(label_sizes, anchors, anchor_t) for anchors in (head.pixel_anchors, fitted)
        )
        head.anchors.copy_(fitted / head.stride[:, None, None])
        levels = "; ".join(
            " ".join(f"{w:g}x{h:g}" for w, h in level) for level in head.pixel_anchors.tolist()
        )
        say(f"Anchors refitted, from {before:.1%} of labels unmatched to {after:.1%}: {levels}")
    anchors = [[round(side, 4) for side in level] for level in head.pixel_anchors.flatten(1).tolist()]
    model.spec = model.spec.changed(anchors=anchors)
    return model


def prepare_for_training(model: Detector, settings: Settings, recipe: Recipe, processes: int) -> None:
    if settings.sync_bn and processes > 1:
        synchronise_norms(model)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = recipe.norm_momentum
    for layer in settings.frozen_layers:
        model.model[layer].requires_grad_(False)


def _take_weights(model: Detector, source: Checkpoint, reuse_head: bool, with_anchors: bool) -> str:
    """Copy in every tensor that fits, and say what that was."""
    own, prefix = model.state_dict(), model.head_prefix
    fitting = {
        name: tensor
        for name, tensor in source.weights.items()
        if name in own and tensor.shape == own[name].shape and not name.startswith(prefix + "m.")
        if with_anchors or not name.endswith(".anchors")
    }
    if not all(tensor.isfinite().all() for tensor in source.weights.values()):
        raise InputError("--weights holds NaN or infinite values. Use another checkpoint.")
    model.load_state_dict(fitting, strict=False)

    pairs = _class_pairs(model.names, source.names)
    rows = [*range(5), *(5 + ours for ours in pairs)]
    source_rows = [*range(5), *(5 + theirs for theirs in pairs.values())]
    head, source_width = model.head, len(source.names) + 5
    levels = 0
    for level, (weight, bias) in enumerate(head.weights()):
        kernel, offset = (source.weights.get(f"{prefix}m.{level}.{kind}") for kind in ("weight", "bias"))
        if kernel is None or offset is None or kernel.shape[:2] != (head.na * source_width, weight.shape[2]):
            continue
        if reuse_head or source_width == head.no:
            levels += 1
            with torch.no_grad():
                weight[:, rows] = kernel.reshape(head.na, source_width, -1)[:, source_rows]
                bias[:, rows] = offset.reshape(head.na, source_width)[:, source_rows]
    taken = (
        f"the head's box and objectness rows and {len(pairs)} of its {head.nc} class rows"
        if levels
        else "no head"
    )
    return f"From --weights: {len(fitting)} of {len(own) - 2 * head.nl} tensors, and {taken}."


def _class_pairs(ours: Sequence[str], theirs: Sequence[str]) -> dict[int, int]:
    """For each of our classes that can inherit a head row, the class that it inherits from."""
    if (len(ours) == 1) != (len(theirs) == 1):
        return {}  # a lone class is never trained, and its row has to go on saying "certain"
    places = {plain_name(name): number for number, name in enumerate(theirs)}
    pairs = {
        number: places[plain_name(name)] for number, name in enumerate(ours) if plain_name(name) in places
    }
    if len(ours) == len(theirs) and (list(ours) == list(theirs) or all(a == b for a, b in pairs.items())):
        return {number: number for number in range(len(ours))}
    return pairs
