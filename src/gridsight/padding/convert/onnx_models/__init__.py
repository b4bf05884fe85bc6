"""Folding and unfolding in ONNX models. Nothing here imports torch."""
