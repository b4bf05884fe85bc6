"""ONNX Runtime, kept off the network. Import it from here only."""

import os

# Its builds send usage data by default, and on Linux read this switch as they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

onnxruntime.disable_telemetry_events()

__all__ = ["onnxruntime"]
