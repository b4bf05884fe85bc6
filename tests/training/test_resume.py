import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch

import gridsight
from gridsight.cli import main
from gridsight.training.step import Step
from tests.training.killable import train_until_killed
from tests.training.tiny import assert_same_run, flags

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def signal_at_step(monkeypatch, number, step):
    call, steps = Step.__call__, iter(range(10**6))

    def signalling(*arguments):
        if next(steps) == step:
            signal.raise_signal(number)
        return call(*arguments)

    monkeypatch.setattr(Step, "__call__", signalling)


def stopped_run(options, monkeypatch):
    with monkeypatch.context() as patch:
        signal_at_step(patch, signal.SIGINT, 5)
        assert main(["train", *flags(options)]) == 130
    return options["project"] / "exp"


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.parametrize(
    "more", [{"batch_size": 4}, {"recipe": "yolov5", "nosave": True, "kernels": "plain"}], ids=str
)
def test_a_signal_stops_in_mid_epoch_and_resuming_is_exact(
    options, monkeypatch, capsys, number, ending, more
):
    unbroken = gridsight.train(**options | more, name="unbroken")
    with monkeypatch.context() as patch, pytest.raises(ending):
        signal_at_step(patch, number, 9)
        gridsight.train(**options | more)
    command = capsys.readouterr().err.splitlines()[-1].partition("gridsight ")[2]
    assert main(command.split()) == 0
    assert_same_run(options["project"] / "exp", unbroken.folder)


def test_twenty_kills_change_nothing(options):
    # The server imports torch once, and each life is a fork of it.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["gridsight.training", "gridsight.model.cpu.convolution", "scipy.cluster.vq"]
    )
    options |= {"epochs": 60, "batch_size": 4, "hyp": {"anchors": 2}}

    def live(arguments, moment=None):
        life = processes.Process(target=train_until_killed, args=(arguments, moment))
        life.start()
        life.join(120)
        return life.exitcode

    assert live(options | {"name": "unbroken"}) == 0
    chance, folder, torn = random.Random(0), options["project"] / "exp", 0
    for kill in range(20):
        moment = ("write", chance.randint(2, 3)) if kill % 3 == 0 else ("line", chance.randint(1, 40_000))
        assert live({"resume": folder} if kill else options, moment) == -signal.SIGKILL
        torn += any(folder.glob("weights/.partial*"))
    assert torn >= 7
    assert live({"resume": True, "project": options["project"]}) == 0
    assert_same_run(folder, options["project"] / "unbroken")


def test_resuming_says_what_changed_in_the_data(options, monkeypatch, tmp_path, capsys):
    data = shutil.copytree(options["data"].parent, tmp_path / "data")
    folder = stopped_run(options | {"data": data}, monkeypatch)
    (data / "labels/train/0003.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (data / "images/train/0004.jpg").unlink()
    shutil.copy(data / "images/train/0001.jpg", data / "images/val/0002.jpg")
    assert main(["train", "--resume", str(folder)]) == 2
    message = capsys.readouterr().err
    assert "train images removed: 1 (images/train/0004.jpg)" in message
    assert "train images with other labels: 1 (images/train/0003.jpg)" in message
    assert "val images with other pixels: 1 (images/val/0002.jpg)" in message
    assert len(gridsight.train(resume=folder, allow_changed_data=True).history) == 3


def test_a_run_and_its_data_may_move_but_its_flags_may_not_change(options, monkeypatch, tmp_path):
    unbroken = gridsight.train(**options, name="unbroken")
    folder = stopped_run(options, monkeypatch).rename(tmp_path / "moved")
    with pytest.raises(gridsight.InputError, match="--epochs cannot change"):
        gridsight.train(resume=folder, epochs=9)
    with pytest.raises(gridsight.InputError, match="weights alone"):
        gridsight.train(resume=folder / "weights/best.safetensors")
    gridsight.train(shutil.copytree(options["data"].parent, tmp_path / "data"), resume=folder, epochs=3)
    assert_same_run(folder, unbroken.folder)
    assert gridsight.train(resume=folder).map == unbroken.map


FORMAT_1 = Path(__file__).with_name("format_1")


def test_a_checkpoint_of_format_1_predicts_the_same_and_resumes(tmp_path):
    stored = shutil.copytree(FORMAT_1, tmp_path / "stored")
    expected = torch.tensor(
        [list(map(float, line.split())) for line in (stored / "rows.txt").read_text().splitlines()]
    )
    image = torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    torch.testing.assert_close(
        gridsight.load(stored / "run/weights/last.safetensors")(image)[0], expected, atol=1e-3, rtol=1e-4
    )
    result = gridsight.train(stored / "data", resume=stored / "run")
    losses = [float(loss) for loss in (stored / "box_losses.txt").read_text().split()]
    assert [row["train/box_loss"] for row in result.history] == pytest.approx(losses, rel=0.01)
