"""Converting an ONNX file. Large external weights are copied from file to file, and never loaded."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto

from gridsight.errors import InputError
from gridsight.padding.convert.onnx_models.scopes import SMALL, scopes_of
from gridsight.padding.convert.report import Report

ALIGNMENT = 2**16  # bytes; runtimes can map a large tensor that starts on such a boundary
LARGEST_FILE = 2**31  # protobuf's limit
CHUNK = 2**24
_HOLDING_TENSORS = (
    AttributeProto.TENSOR,
    AttributeProto.TENSORS,
    AttributeProto.SPARSE_TENSOR,
    AttributeProto.SPARSE_TENSORS,
)


class Extent(NamedTuple):
    """Where an external tensor's bytes are."""

    file: Path
    offset: int
    length: int


class Loaded(NamedTuple):
    model: ModelProto
    files: set[Path]  # the model's file and those of its weights


def load(path: Path) -> Loaded:
    """Read a model, and those of its external tensors that are small enough to be a pad's amounts."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        model = onnx.load_model_from_string(path.read_bytes()) if path.stat().st_size < LARGEST_FILE else None
    except DecodeError:
        model = None
    if model is None or not model.graph.output or not model.opset_import:
        raise InputError(
            f"{path} is not an ONNX model, or it is damaged or cut short. Export or copy it again"
        )
    files = {path}
    for tensor in _external_tensors(model):
        extent = _extent(tensor, path)
        files.add(extent.file)
        if prod(tensor.dims) <= SMALL and extent.length <= 16 * SMALL:
            with extent.file.open("rb") as file:
                file.seek(extent.offset)
                tensor.raw_data = file.read(extent.length)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return Loaded(model, files)


def convert_file(
    convert: Callable[[ModelProto], tuple[ModelProto, Report]],
    source: Path,
    target: Path,
    shapes: Mapping[str, Sequence[int]] | None = None,
    check: bool = True,
) -> tuple[Report, list[str]]:
    """Write `convert`'s result to `target`, and any external weights to `target` + ".data".

    With `check`, nothing is written unless both models give the same outputs; `shapes` then sets the
    shapes of inputs, by name. Returns the report, and the shapes that were tried.
    """
    model, files = load(source)
    weights = target.with_name(f"{target.name}.data") if target.name else target
    _check_targets([target, weights] if any(_external_tensors(model)) else [target], files)
    converted, report = convert(model)
    with TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
        draft, draft_weights = Path(folder, target.name), Path(folder, weights.name)
        if tensors := list(_external_tensors(converted)):
            with draft_weights.open("wb") as file:
                for tensor in tensors:
                    _move(tensor, _extent(tensor, source), file, weights.name)
                _flush(file)
        with draft.open("wb") as file:
            file.write(converted.SerializeToString())
            _flush(file)
        tried = []
        if check:
            from gridsight.padding.convert.onnx_models.check import require_same_outputs

            tried = require_same_outputs(model, source, draft, shapes or {})
        if tensors:
            draft_weights.replace(weights)
        draft.replace(target)
    return report, tried


def _check_targets(targets: list[Path], sources: set[Path]) -> None:
    for target in targets:
        if target.is_dir() or (target.exists() and not target.is_file()):
            raise InputError(f"{target} is not a file. Name the file to write")
        if not target.parent.is_dir():
            raise InputError(f"There is no folder {target.parent}")
        if target.exists() and any(target.samefile(source) for source in sources):
            raise InputError(
                f"Writing {target} would overwrite the input or its weights. Choose another name"
            )


def _external_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for scope in scopes_of(model):
        tensors, sparse = [], []
        if isinstance(scope.body, GraphProto):
            tensors, sparse = list(scope.body.initializer), list(scope.body.sparse_initializer)
        for attribute in (attribute for node in scope.nodes for attribute in node.attribute):
            if attribute.type in _HOLDING_TENSORS:
                tensors += [attribute.t, *attribute.tensors]
                sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
        tensors += [part for each in sparse for part in (each.values, each.indices)]
        yield from (tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL)


def _extent(tensor: TensorProto, model_path: Path) -> Extent:
    entries = {entry.key: str(entry.value) for entry in tensor.external_data}
    location, folder = entries.get("location", ""), model_path.parent.resolve()
    where = f"{model_path}: the weights {tensor.name!r} are in {location!r}"
    # Links are followed first, so that none can lead out of the folder either.
    file = Path(os.path.realpath(folder / location.replace("\0", "")))
    if Path(location).is_absolute() or not file.is_relative_to(folder):
        raise InputError(f"{where}, outside the model's folder. Copy them beside the model")
    if not file.is_file():
        raise InputError(f"{where}, which is missing. Copy it beside the model")
    size = file.stat().st_size
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
    except ValueError:
        offset = length = -1
    if min(offset, length) < 0 or offset + length > size:
        raise InputError(f"{where}, which is damaged or cut short")
    return Extent(file, offset, length)


def _move(tensor: TensorProto, extent: Extent, out: BinaryIO, location: str) -> None:
    if extent.length >= 16 * ALIGNMENT:
        out.write(bytes(-out.tell() % ALIGNMENT))
    entries = {"location": location, "offset": out.tell(), "length": extent.length}
    with extent.file.open("rb") as file:
        file.seek(extent.offset)
        for start in range(0, extent.length, CHUNK):
            out.write(file.read(min(CHUNK, extent.length - start)))
    tensor.ClearField("external_data")
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
