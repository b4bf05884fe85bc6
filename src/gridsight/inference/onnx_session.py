"""An ONNX Runtime session, set up for a stream of images, whose failures are our own errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from gridsight.documents import FileError
from gridsight.errors import InputError, require_extra
from gridsight.inference.threads import usable_cores

GPU_PROVIDER = "CUDAExecutionProvider"
ONLY_FATAL_MESSAGES = 4


class Session:
    """`content` is the model's bytes, and `path` names it in errors."""

    def __init__(self, content: bytes, path: Path, device: Any = None) -> None:
        require_extra("onnx", "onnxruntime")
        from gridsight.onnx_runtime import onnxruntime

        self._path = path
        number = _gpu_number(device, GPU_PROVIDER in onnxruntime.get_available_providers())
        providers = [
            *([] if number is None else [(GPU_PROVIDER, {"device_id": number})]),
            "CPUExecutionProvider",
        ]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = ONLY_FATAL_MESSAGES
        options.intra_op_num_threads = _threads()
        # Between runs, idle threads would spin on the cores that decoding and writing need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with self._explained("is not an ONNX model that can be run"):
            self._session = onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)
            self.inputs, self.outputs = self._session.get_inputs(), self._session.get_outputs()
            self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.device = f"cuda:{number}" if GPU_PROVIDER in self._session.get_providers() else "cpu"

    def run(self, images: np.ndarray) -> list[np.ndarray]:
        with self._explained(f"cannot run on {list(images.shape)}"):
            return self._session.run(None, {self.inputs[0].name: images})

    @contextmanager
    def _explained(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            cause = " ".join(str(error).split())[:300]
            raise FileError(self._path, f"{problem} ({cause}). Export it again.") from None


def _gpu_number(device: Any, has_gpu: bool) -> int | None:
    text = "" if device is None else str(device).strip().lower()
    if text == "cpu" or not (text or has_gpu):
        return None
    number = text.removeprefix("cuda").removeprefix(":") or "0"
    if not (has_gpu and number.isdecimal()):
        raise InputError(
            f"--device {device} is not available to ONNX Runtime. Use cpu, or one GPU's number with the "
            "package onnxruntime-gpu."
        )
    return int(number)


def _threads() -> int:
    """As many as torch would use. ONNX Runtime's own count ignores which cores this process may have."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() else min(usable_cores(), psutil.cpu_count(logical=False) or 1024)
