"""`gridsight export` as a function."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gridsight.console import say
from gridsight.errors import InputError, require_extra
from gridsight.exporting.checking import make_trials
from gridsight.exporting.settings import ExportSettings
from gridsight.files import replacing
from gridsight.inference.sizes import input_size
from gridsight.inference.suppression import MAX_CANDIDATES, Suppression
from gridsight.inference.torch_model import Model
from gridsight.keywords import short_names
from gridsight.padding.amounts import whole_number

SUFFIXES = {"onnx": ".onnx", "torch": ".pt2"}
OTHER_FORMATS = {
    "torchscript": "Use --include torch, which is its successor.",
    "openvino": "OpenVINO reads the ONNX file as it is.",
    "engine": "Build the engine from the ONNX file, with TensorRT's trtexec.",
}
BUILT_IN = Suppression(max_det=300)
MAX_TRIAL_PIXELS = 2**29


@short_names
def export(
    weights: str | Path,
    out: str | Path | None = None,
    *,
    include: str | Sequence[str] | None = None,
    imgsz: int | Sequence[int] | None = None,
    batch_size: int = 1,
    dynamic: bool = False,
    half: bool = False,
    opset: int = 17,
    pad: str = "folded",
    nms: bool = False,
    conf_thres: float | None = None,
    iou_thres: float | None = None,
    max_det: int | None = None,
    agnostic_nms: bool = False,
) -> Path:
    """Write a checkpoint as ONNX or a `torch.export` program, once that has given PyTorch's results.

    Keywords are the command's flags; see docs/export.md. Returns the file; with both formats, the ONNX one.
    """
    targets = _targets(Path(weights).expanduser(), out, include)
    if pad not in ("folded", "explicit"):
        raise InputError(f"--pad must be folded or explicit, not {pad!r}.")
    if "torch" in targets and (nms or pad == "explicit"):
        raise InputError("--nms and --pad explicit are for ONNX. Export --include torch without them.")
    given: dict[str, Any] = {
        "confidence": conf_thres,
        "iou": iou_thres,
        "max_det": max_det,
        "agnostic": agnostic_nms or None,
    }
    thresholds = {key: value for key, value in given.items() if value is not None}
    if thresholds and not nms:
        raise InputError("--conf-thres, --iou-thres, --max-det and --agnostic-nms apply only with --nms.")
    suppression = replace(BUILT_IN, **thresholds) if nms else None
    if suppression and suppression.max_det > MAX_CANDIDATES:
        raise InputError(f"--max-det is past the limit of {MAX_CANDIDATES:,} for an export.")
    if "onnx" in targets:
        require_extra("onnx", "onnx", "onnxruntime")

    model = Model.open(weights, "cpu")
    size = input_size(imgsz, model.image_size, model.spec.size_multiple)
    if whole_number("--batch-size", batch_size, least=1) * size[0] * size[1] > MAX_TRIAL_PIXELS:
        raise InputError(
            f"A batch is past the limit of {MAX_TRIAL_PIXELS:,} pixels. Use --dynamic, with a small one."
        )
    settings = ExportSettings(size, batch_size, dynamic, half, suppression, opset, pad == "explicit")
    trials = make_trials(model, settings)
    shape = (
        f"any batch, and sides that are multiples of {model.spec.size_multiple}"
        if dynamic
        else [batch_size, 3, *size]
    )
    for kind, path in targets.items():
        if kind == "onnx":
            from gridsight.exporting.to_onnx import onnx_bytes

            content = onnx_bytes(model, settings, trials, path)
        else:
            from gridsight.exporting.to_torch import program_bytes

            content = program_bytes(model, settings, trials)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(content)
        say(f"Wrote {path} ({len(content) / 1e6:.1f} MB). It takes {shape}, and gave PyTorch's results.")
    return next(iter(targets.values()))


def _targets(weights: Path, out: str | Path | None, include: str | Sequence[str] | None) -> dict[str, Path]:
    """Each format's file: beside the weights, in the folder `out`, or `out` itself."""
    named = Path(out).expanduser() if out else weights
    in_folder = bool(out) and (named.is_dir() or str(out).endswith(("/", os.sep)))
    default = "torch" if named.suffix == SUFFIXES["torch"] else "onnx"
    kinds = [kind.lower() for kind in ([include] if isinstance(include, str) else include or [default])]
    for kind in kinds:
        if kind not in SUFFIXES:
            remedy = OTHER_FORMATS.get(kind, "Use onnx or torch, and convert from there.")
            raise InputError(f"--include {kind} is not supported. {remedy}")
    suffixes = {kind: suffix for kind, suffix in SUFFIXES.items() if kind in kinds}
    # The suffix also keeps a slip of the hand from replacing a checkpoint.
    if out and not in_folder and named.suffix.lower() not in suffixes.values():
        raise InputError(f"--out {out} must be a folder, or end in {' or '.join(suffixes.values())}.")
    base = named / weights.name if in_folder else named
    targets = {
        kind: base if base.suffix.lower() == suffix else base.parent / f"{base.stem}{suffix}"
        for kind, suffix in suffixes.items()
    }
    for path in targets.values():
        if path.exists() and weights.exists() and path.samefile(weights):
            raise InputError(
                f"{path} is the input itself. Give --weights a checkpoint, and --out another file."
            )
    return targets
