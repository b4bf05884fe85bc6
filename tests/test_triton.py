"""The Triton kernels without a GPU. Triton reads its interpreter switch on import, hence the subprocesses."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import gridsight
from gridsight.cli import main
from tests.assign.cases import ANCHORS, fork_model, logits, random_labels

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
PREDS = logits([(4, 4)] * 3, 2)


def python(*words, **environment):
    finished = subprocess.run(
        [sys.executable, *words],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout[-6000:] + finished.stderr[-2000:]
    return finished.stdout


@needs_triton
def test_the_kernels_equal_their_twins_in_the_interpreter():
    assert " passed" in python("-m", "pytest", "-q", "--tb=short", "tests/gpu", TRITON_INTERPRET="1")


@needs_triton
def test_the_kernels_compile_for_an_h100_without_spills_and_with_wide_loads():
    table = python("-W", "error::UserWarning", "-m", "benchmarks.gpu_compile", TRITON_INTERPRET="0")
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert len({name for name, *_ in rows}) == 19
    assert len(rows) <= 33, "a size or a stride has become a reason to compile"
    for name, _, spilled, load, store in rows:
        assert spilled == "0", name
        assert load == "128" or name not in ("_sum_moments", "_activate", "_sum_gradients", "_spread"), name
        assert store == "128" or name not in ("_activate", "_spread", "_rearrange"), name


@needs_triton
def test_asking_for_triton_without_a_gpu_is_an_error(monkeypatch, tmp_path, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(gridsight.InputError, match="need a CUDA GPU"):
        gridsight.ComputeLoss(fork_model(), kernels="triton")(PREDS, random_labels(3))
    words = [
        "train",
        "--data",
        "demo",
        "--device",
        "cpu",
        "--kernels",
        "triton",
        "--project",
        str(tmp_path / "runs"),
    ]
    assert main(words) == 2 and "need a CUDA GPU" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_without_triton_only_asking_for_it_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert gridsight.ComputeLoss(fork_model())(PREDS, random_labels(3))[0] > 0
    with pytest.raises(gridsight.InputError, match="need the triton package"):
        gridsight.build_targets(PREDS, random_labels(3), ANCHORS, kernels="triton")


def test_an_unknown_name_is_an_error():
    with pytest.raises(gridsight.InputError, match="auto, plain, triton"):
        gridsight.build_targets(PREDS, random_labels(3), ANCHORS, kernels="cuda")
