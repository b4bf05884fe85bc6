"""Two CPU processes on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

import gridsight
from gridsight.training.launch import launch
from gridsight.training.settings import plain_options
from tests.training.tiny import assert_same_run, flags, results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def torchrun(options, *torchrun_flags):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    return subprocess.Popen(
        [*command, *torchrun_flags, "-m", "gridsight", "train", *flags(options)],
        stderr=subprocess.PIPE,
        text=True,
    )


def test_two_processes_make_the_update_that_one_makes(options, tmp_path):
    # Most images lose their labels, so that a process often has none; 26 images leave uneven batches of 7.
    data = shutil.copytree(options["data"].parent, tmp_path / "data")
    for file in sorted(data.glob("labels/train/*.txt"))[4:]:
        file.unlink()
    options |= {
        "data": data,
        "batch_size": 7,
        "epochs": 2,
        "sync_bn": True,
        "recipe": "yolov5",
        "hyp": {"mosaic": 0.3, "lr0": 0.5},
    }
    alone, together = gridsight.train(**options), launch(plain_options(options), 2)
    assert sorted(path.name for path in options["project"].iterdir()) == ["exp", "exp2"]
    first, second = (load_file(run.last) for run in (alone, together))
    assert first["training/velocity/model.0.conv.weight"].abs().max() > 0.01
    torch.testing.assert_close(first, second, atol=2e-4, rtol=1e-3)
    for ours, theirs in zip(results(alone.folder), results(together.folder), strict=True):
        assert list(map(float, ours.values())) == pytest.approx(
            list(map(float, theirs.values())), rel=1e-2, abs=1e-4
        )


def wait_for_epoch(job, epoch):
    for line in job.stderr:
        if line.strip().startswith(f"{epoch}/"):
            return psutil.Process(job.pid).children()
    raise AssertionError("the job ended early")


def test_a_dead_process_is_restarted_and_a_signal_stops_all_without_changing_the_result(options):
    options |= {"epochs": 60}
    unbroken = torchrun(options | {"name": "unbroken"})
    assert unbroken.communicate(timeout=200)[1].count("Best epoch") == 1 and unbroken.returncode == 0

    job = torchrun(options, "--max-restarts=1")
    os.kill(wait_for_epoch(job, 5)[1].pid, signal.SIGKILL)
    os.kill(wait_for_epoch(job, 20)[1].pid, signal.SIGTERM)
    time.sleep(0.3)
    job.terminate()
    assert "Stopped and saved" in job.communicate(timeout=200)[1]

    resumed = torchrun({"resume": options["project"] / "exp"})
    assert "Resuming" in resumed.communicate(timeout=200)[1] and resumed.returncode == 0
    assert sorted(path.name for path in options["project"].iterdir()) == ["exp", "unbroken"]
    assert_same_run(options["project"] / "exp", options["project"] / "unbroken")
