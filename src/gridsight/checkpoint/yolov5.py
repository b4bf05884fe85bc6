"""Reading a YOLOv5 `.pt` file, without its repository and without running anything in it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gridsight.checkpoint.archive import open_archive
from gridsight.checkpoint.native import Checkpoint
from gridsight.checkpoint.pickles import Record
from gridsight.checkpoint.saved_modules import (
    SavedModule,
    activation_of,
    first_difference,
    named_modules,
)
from gridsight.checkpoint.skeleton import require_shapes, skeleton
from gridsight.data.names import placeholder_names
from gridsight.documents import MAX_NESTING, MAX_YAML_VALUES, FileError
from gridsight.model import ModelSpec

FOREIGN_KINDS = {
    "Segment": "a segmentation",
    "SegmentationModel": "a segmentation",
    "Classify": "a classification",
    "ClassificationModel": "a classification",
    "PoseModel": "a pose",
    "OBBModel": "an oriented-box",
    "DFL": "an anchor-free",
}
# A grid that older releases kept, and counters that a profiler leaves behind.
UNUSED_TENSORS = ("anchor_grid", "total_ops", "total_params")
MAX_NAME_LENGTH = 1_000


def read_yolov5(path: Path) -> Checkpoint:
    """The file's averaged model if it has one, else its model, with weights in the type that it stores."""
    with open_archive(path) as archive:
        saved = archive.content if isinstance(archive.content, dict) else {"model": archive.content}
        model = saved.get("ema") or saved.get("model")
        if not isinstance(model, Record) or not isinstance(model.state, dict):
            raise FileError(
                path, "holds no YOLOv5 model. Give a checkpoint from its train.py, not a bare state dict."
            )
        modules = dict(named_modules(model))
        spec = _spec(modules, path)
        blocks = skeleton(spec)
        if difference := first_difference(spec, blocks, modules):
            raise FileError(
                path, f"comes from a fork with a custom block: {difference}. Only YOLOv5's own are supported."
            )
        weights = {name: archive.tensor(record) for name, record in _tensors(modules)}
        require_shapes(spec, blocks, weights, path)
        strides = modules[f"model.{len(spec.layers) - 1}"].attributes.get("stride")
        if strides is not None and archive.tensor(strides).tolist() != spec.strides:
            raise FileError(
                path, f"comes from a fork with a custom head: its strides are not {spec.strides}."
            )
    anchors = weights[f"model.{len(spec.layers) - 1}.anchors"].float().flatten(1)
    if (
        spec.placeholder_anchors and (anchors > 0).all()
    ):  # its YAML gave their number, and training fitted them
        pixels = [(level * stride).tolist() for level, stride in zip(anchors, spec.strides, strict=True)]
        spec = ModelSpec.from_config(spec.config | {"anchors": pixels}, path)
    options = saved.get("opt")
    size = options.get("imgsz") if isinstance(options, dict) else None
    return Checkpoint(spec, _names(model.state.get("names"), spec.classes, path), weights, size)


def _spec(modules: dict[str, SavedModule], path: Path) -> ModelSpec:
    for module in modules.values():
        if kind := FOREIGN_KINDS.get(module.kind):
            raise FileError(path, f"is {kind} model. Only YOLOv5's anchor-based detectors are supported.")
    config = _plain(modules[""].attributes.get("yaml"), iter(range(MAX_YAML_VALUES)))
    if not isinstance(config, dict):
        raise FileError(
            path, "holds a model without a YOLOv5 layer list. Give a checkpoint from its train.py."
        )
    # Forks change the activation in code and leave the YAML alone. YOLOv5 has no `padding` key.
    return ModelSpec.from_config(config | {"activation": activation_of(modules), "padding": "centered"}, path)


def _plain(value: Any, allowance: Iterator[int], depth: int = 0) -> Any:
    """`value` as a YAML file could hold it. A pickle's lists may be shared, or contain themselves."""
    if depth > MAX_NESTING or next(allowance, None) is None:
        raise ValueError("its layer list is past the limits on size and nesting")
    if isinstance(value, dict):
        return {key: _plain(item, allowance, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, allowance, depth + 1) for item in value]
    if isinstance(value, str):
        return value[:200]
    return value if isinstance(value, int | float | None) else "an object"


def _tensors(modules: dict[str, SavedModule]) -> Iterator[tuple[str, Any]]:
    for place, module in modules.items():
        for name, record in module.tensors.items():
            if record is not None and name not in UNUSED_TENSORS:
                yield f"{place}.{name}", record


def _names(given: Any, classes: int, path: Path) -> list[str]:
    if given is None:
        return placeholder_names(classes)
    if isinstance(given, dict):
        given = [given.get(number, given.get(str(number))) for number in range(len(given))]
    if not (
        isinstance(given, list | tuple)
        and len(given) == classes
        and all(isinstance(name, str | int | float) and len(str(name)) <= MAX_NAME_LENGTH for name in given)
    ):
        raise FileError(path, f"does not name its {classes} classes once each. Mend its model's `names`.")
    return [str(name).encode(errors="replace").decode() for name in given]
