"""Opening whatever `--weights` names."""

from dataclasses import replace
from pathlib import Path

from gridsight.checkpoint.download import locate_weights
from gridsight.checkpoint.native import Checkpoint, read_native
from gridsight.checkpoint.skeleton import require_shapes, skeleton
from gridsight.checkpoint.yolov5 import read_yolov5
from gridsight.data.images import MAX_IMAGE_SIZE
from gridsight.documents import FileError


def read_checkpoint(path: str | Path) -> Checkpoint:
    """One of our checkpoints or a YOLOv5 `.pt`, with float32 weights. No code in the file is run.

    An official name such as `yolov5s.pt` that is not on disk is downloaded into the user's cache.
    """
    file = locate_weights(path)
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"PK\x03\x04"):
        checkpoint = read_yolov5(file)
    elif start[8:9] == b"{":
        checkpoint = read_native(file)
        require_shapes(checkpoint.spec, skeleton(checkpoint.spec), checkpoint.weights, file)
    else:
        raise FileError(file, _what_it_is(file, start))
    weights = {
        name: tensor.long() if name.endswith("num_batches_tracked") else tensor.float()
        for name, tensor in checkpoint.weights.items()
    }
    if broken := next((name for name, tensor in weights.items() if tensor.isnan().any()), None):
        raise FileError(file, f"holds NaN in {broken}: its training diverged. Use an earlier checkpoint.")
    size = checkpoint.image_size
    plausible = type(size) is int and 0 < size <= MAX_IMAGE_SIZE
    return replace(checkpoint, weights=weights, image_size=size if plausible else None)


def _what_it_is(file: Path, start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull`."
    if start.startswith(b"\x80"):
        return "is a bare pickle, as PyTorch wrote before 1.6. Checkpoints from YOLOv5 v5.0 on are supported."
    if file.suffix.lower() == ".onnx":
        return "is an export, which only `predict` and `val` take. Give the checkpoint that it came from."
    kind = "is not a checkpoint" if start else "is empty"
    return f"{kind}. Give a gridsight .safetensors file or a YOLOv5 .pt."
