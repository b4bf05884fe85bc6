"""Running two ONNX files on the same random inputs."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from gridsight.errors import GridsightError, InputError
from gridsight.onnx_runtime import onnxruntime

# Sizes for dynamic axes, odd and even since `same` differs between them. A model may refuse some.
TRIAL_SIZES = (64, 65, 96, 224, 256, 3, 1)
ENOUGH_RUNS = 3
LARGEST_INPUT = 2**28  # cells
# Folding changes the order of a convolution's sums. These are shares of a value plus a typical value.
TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-9}  # by bytes per number

_TYPES = {"float": "float32", "double": "float64"}
_SKIP = "or pass --no-check to convert it unchecked"


def require_same_outputs(
    model: ModelProto, original: Path, converted: Path, shapes: Mapping[str, Sequence[int]]
) -> list[str]:
    """Raise unless both models give the same outputs. Returns the input shapes that were tried.

    `model` is the file `original` as loaded: ONNX Runtime cannot read a pad's amounts from an external file.
    """
    try:
        first = _session(model.SerializeToString(), original.parent)
    except Exception as error:  # onnxruntime's errors have no common base
        raise InputError(f"ONNX Runtime cannot load {original}: {error}\nRepair the model, {_SKIP}") from None
    inputs = first.get_inputs()
    if unknown := shapes.keys() - {each.name for each in inputs}:
        raise InputError(
            f"{original} has no input {min(unknown)!r}. It has: {', '.join(i.name for i in inputs)}"
        )
    generator = np.random.default_rng(0)
    runs: list[tuple[dict[str, np.ndarray], Any]] = []
    refusal = ""
    for size in TRIAL_SIZES:
        feeds = {
            each.name: _random(each, shapes.get(each.name), size, len(runs) % 2 == 0, generator)
            for each in inputs
        }
        try:
            runs.append((feeds, first.run(None, feeds)))
        except Exception as error:
            refusal = refusal or str(error)
        if len(runs) == ENOUGH_RUNS:
            break
    if not runs:
        raise InputError(
            f"{original} does not run on random input: {refusal}\nGive --shape NAME=1,3,224,224, {_SKIP}"
        )
    names = [each.name for each in first.get_outputs()]
    del first
    try:
        second = _session(converted.read_bytes(), converted.parent)
        results = [second.run(None, feeds) for feeds, _ in runs]
    except Exception as error:
        raise GridsightError(f"The converted model does not run, so nothing was written: {error}") from None
    for (_, expected), got in zip(runs, results, strict=True):
        for name, one, other in zip(names, expected, got, strict=True):
            if not same_values(one, other):
                raise GridsightError(f"The output {name!r} differs after conversion, so nothing was written")
    tried = (
        " and ".join("x".join(map(str, x.shape)) or "a scalar" for x in feeds.values()) for feeds, _ in runs
    )
    return list(dict.fromkeys(tried))


def same_values(expected: Any, got: Any) -> bool:
    if isinstance(expected, dict):
        return expected.keys() == got.keys() and same_values(
            np.array([*expected.values()]), np.array([*got.values()])
        )
    if isinstance(expected, list):
        return len(expected) == len(got) and all(map(same_values, expected, got))
    expected, got = np.asarray(expected), np.asarray(got)
    if expected.shape != got.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, got)
    # The median, since the largest value would let boxes in pixels hide any change in the scores beside them.
    sizes, share = np.abs(expected[np.isfinite(expected) & (expected != 0)]), TOLERANCES[expected.itemsize]
    typical = float(np.median(sizes.astype(np.float64))) if sizes.size else 0
    return np.allclose(got, expected, rtol=share, atol=share * typical, equal_nan=True)


def _session(model: bytes, folder: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Its optimiser folds pads too, which would hide the very difference that we look for.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder.resolve())
    )
    onnxruntime.set_seed(0)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _random(
    entry: Any, shape: Sequence[int] | None, size: int, flag: bool, generator: np.random.Generator
) -> np.ndarray:
    """An input for `entry`. A dynamic batch is 1 and other dynamic axes are `size`; booleans are `flag`."""
    if shape is None:
        shape = [
            n if isinstance(n, int) and n >= 0 else size if axis else 1 for axis, n in enumerate(entry.shape)
        ]
    name = entry.type.removeprefix("tensor(").removesuffix(")")
    if (
        not name.startswith(("int", "uint", "bool", "float", "double"))
        or _TYPES.get(name, name) not in np.sctypeDict
    ):
        raise InputError(
            f"Cannot make a random {entry.type} for {entry.name!r}. Pass --no-check to go on unchecked"
        )
    if prod(shape) > LARGEST_INPUT:
        raise InputError(f"The input {entry.name!r} is too large to check: {shape}. Give a --shape, {_SKIP}")
    dtype = np.dtype(_TYPES.get(name, name))
    if dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape), dtype)
    if dtype.kind == "b":
        return np.full(shape, flag)
    # Bytes are pixels. Wider integers tend to be indices or counts, which have to stay small.
    low, high = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize == 1 else (int(prod(shape) == 1), 1)
    )
    return np.asarray(generator.integers(low, high, shape, endpoint=True), dtype)
