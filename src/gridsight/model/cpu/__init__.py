"""Kernels for training on a CPU, in float32. They are Python functions that LLVM compiles at first use."""
