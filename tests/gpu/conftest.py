"""These tests run on a GPU. Those that take `device` also run in Triton's interpreter: see test_triton.py."""

import os

import pytest
import torch


@pytest.fixture
def device():
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU; tests/test_triton.py runs it in the interpreter")
    return torch.device("cuda", 0)


@pytest.fixture
def gpu():
    if os.environ.get("TRITON_INTERPRET") == "1" or not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)
