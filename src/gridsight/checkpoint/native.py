"""Our checkpoint format: a safetensors file whose header describes the network. See docs/checkpoints.md."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gridsight.checkpoint.skeleton import require_shapes, skeleton
from gridsight.errors import InputError
from gridsight.files import replacing
from gridsight.model import Detector, ModelSpec

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 64 * 2**20
HEADER_KEY = "gridsight"
TRAINING_PREFIX = "training/"


@dataclass(frozen=True)
class Checkpoint:
    """A trained network as data, whichever kind of file it came from."""

    spec: ModelSpec
    names: list[str]
    weights: dict[str, Tensor]  # a `Detector`'s state dict; its anchors overrule the spec's
    image_size: int | None = None  # the long side that it was trained at, in pixels
    # What resuming needs beyond the weights; the trainer alone reads these two.
    training: dict[str, Any] | None = None
    training_tensors: dict[str, Tensor] = field(default_factory=dict)

    def build[Kind: Detector](self, kind: type[Kind], source: str | Path = "the checkpoint") -> Kind:
        """The network on these very tensors, in evaluation mode, as `Detector` or a subclass of it."""
        blocks = skeleton(self.spec)
        require_shapes(self.spec, blocks, self.weights, Path(source))
        detector = kind(self.spec, self.names, blocks)
        detector.load_state_dict(self.weights, assign=True)
        return detector.eval()


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write atomically: whatever happens, `path` holds either the old checkpoint or the new one."""
    header = {
        "format": FORMAT_VERSION,
        "model": checkpoint.spec.config,
        "names": checkpoint.names,
        "image_size": checkpoint.image_size,
        "training": checkpoint.training,
    }
    extra = {TRAINING_PREFIX + name: tensor for name, tensor in checkpoint.training_tensors.items()}
    # In NumPy, since the trainer calls this from a second thread; see `RunFolder.later`.
    arrays = {name: tensor.numpy(force=True) for name, tensor in (checkpoint.weights | extra).items()}
    with replacing(path) as temporary:
        write_safetensors(temporary, arrays, {HEADER_KEY: json.dumps(header)})


def write_safetensors(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """One array at a time, whatever its strides. The library's writers need a reordered copy of them all."""
    # With the widest numbers first, after a header in whole words, every array is aligned.
    ordered = sorted(arrays.items(), key=lambda entry: -entry[1].itemsize)
    table: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, array in ordered:
        start, end = end, end + array.nbytes
        kind = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        table[name] = {"dtype": kind, "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in ordered:
            file.write(np.ascontiguousarray(array).data)


def read_native(path: Path, training: bool = False) -> Checkpoint:
    """Read one of our checkpoints; with `training`, also the tensors that resuming needs."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise InputError(
            f"{path} is not a checkpoint, or its header is past the limit of {MAX_HEADER_BYTES >> 20} MB."
        )
    try:
        with safe_open(path, "pt") as stored:
            header = _header(stored.metadata() or {}, path)
            wanted = [name for name in stored.keys() if training or not name.startswith(TRAINING_PREFIX)]  # noqa: SIM118
            # Copies, so that nothing keeps the file mapped while a run replaces it.
            tensors = {name: stored.get_tensor(name).clone() for name in wanted}
    except (SafetensorError, json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again, or use another checkpoint.") from None
    spec = ModelSpec.from_config(header.get("model"), path)
    names, size = header.get("names"), header.get("image_size")
    if not (isinstance(names, list) and len(names) == spec.classes and isinstance(size, int | None)):
        raise InputError(f"{path} is damaged (its class names or image size). Use another checkpoint.")
    extra = {
        name.removeprefix(TRAINING_PREFIX): tensors.pop(name) for name in wanted if TRAINING_PREFIX in name
    }
    return Checkpoint(spec, [str(name) for name in names], tensors, size, header.get("training"), extra)


def _header(metadata: Mapping[str, str], path: Path) -> dict[str, Any]:
    header = json.loads(metadata.get(HEADER_KEY, "null"))
    if not isinstance(header, dict) or type(header.get("format")) is not int:
        raise InputError(f"{path} was not written by gridsight. Use one of its checkpoints, or a YOLOv5 .pt.")
    if header["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {header['format']}, and this gridsight reads up to "
            f"{FORMAT_VERSION}. Upgrade gridsight."
        )
    return header
