import errno
import os
import shutil

import onnx
import pytest
import torch
import yaml
from PIL import Image

import gridsight
from gridsight.checkpoint import Checkpoint, native, read_checkpoint, write_checkpoint
from gridsight.cli import main
from gridsight.data.loader import Loader
from gridsight.model import Detector, ModelSpec
from gridsight.training import memory
from gridsight.training.run_folder import RunFolder
from gridsight.training.step import Step
from tests.assign.cases import PIXEL_ANCHORS
from tests.training.tiny import TINY, assert_same_run, flags, results


def test_a_run_learns_and_leaves_its_files(options, capsys):
    options |= {"epochs": 60, "noval": True, "save_period": 50, "optimizer": "AdamW", "hyp": "lr0=0.02"}
    del options["noplots"]
    assert main(["train", *flags(options)]) == 0
    folder, printed = options["project"] / "exp", capsys.readouterr()
    assert printed.out == "" and str(folder / "val_predictions.jpg") in printed.err
    rows = results(folder)
    assert float(rows[-1]["train/box_loss"]) < 0.6 * float(rows[0]["train/box_loss"])
    assert [bool(row["metrics/mAP_0.5"]) for row in rows] == [False] * 59 + [True]
    scored = gridsight.val(weights=folder / "weights/best.safetensors", data=options["data"])
    assert scored.map50 == pytest.approx(float(rows[-1]["metrics/mAP_0.5"]), abs=1e-4) and scored.map50 > 0.2
    assert {path.stem for path in (folder / "weights").iterdir()} == {"best", "last", "epoch0", "epoch50"}
    assert all(
        Image.open(folder / name).width > 100
        for name in ("results.png", "train_batch0.jpg", "val_predictions.jpg")
    )
    assert yaml.safe_load((folder / "hyp.yaml").read_text())["lr0"] == 0.02
    assert str(options["project"].parent).encode() not in (folder / "weights/best.safetensors").read_bytes()


def test_the_seed_decides_the_weights_wherever_the_images_wait(options):
    first, streamed, other = (
        gridsight.train(**options, **more) for more in ({}, {"cache": "disk"}, {"seed": 1})
    )
    assert [run.folder.name for run in (first, streamed, other)] == ["exp", "exp2", "exp3"]
    assert_same_run(first.folder, streamed.folder)
    assert results(first.folder) != results(other.folder)


@pytest.mark.parametrize(
    "more",
    [
        {"recipe": "yolov5", "cos_lr": True, "label_smoothing": 0.1},
        {"rect": True, "multi_scale": True},
        {"single_cls": True, "batch_size": -1, "nosave": True},
        {"padding": "same", "imgsz": 50, "optimizer": "adam"},
        {"kernels": "plain", "hyp": {"mixup": 0.5, "degrees": 10, "fl_gamma": 1.5, "anchors": 3}},
        {"batch_size": 1, "epochs": 1, "workers": 0},
    ],
    ids=lambda more: "-".join(more),
)
def test_flags_give_a_usable_checkpoint(options, more):
    result = gridsight.train(**options | more)
    checkpoint = read_checkpoint(result.best)
    assert (checkpoint.image_size, checkpoint.spec.padding) == (64, more.get("padding", "centered"))
    rows = gridsight.load(result.best)(torch.rand(1, 3, 64, 64))
    assert (
        rows.shape == (1, 80 * (3 if "hyp" in more else 2), 6 if "single_cls" in more else 8)
        and rows.isfinite().all()
    )
    assert not any(row["x/skipped_batches"] for row in result.history)


def pretrained(path, names):
    torch.manual_seed(5)
    model = Detector(ModelSpec.from_config(TINY | {"nc": len(names)}, "tiny"), names)
    write_checkpoint(Checkpoint(model.spec, names, model.state_dict()), path)
    return model.state_dict()


def test_fine_tuning_keeps_what_fits_and_matches_classes_by_name(options, tmp_path):
    before = pretrained(tmp_path / "start.safetensors", ["dog", "Triangle", "cat", "circle", "cow"])
    result = gridsight.train(
        **options | {"cfg": None}, weights=tmp_path / "start.safetensors", freeze=[0, 1, 5]
    )
    after = read_checkpoint(result.last).weights
    kept = [
        torch.equal(after[f"model.{layer}.conv.weight"], before[f"model.{layer}.conv.weight"])
        for layer in range(3)
    ]
    assert kept == [True, True, False]
    old, new = before["model.5.m.1.weight"].view(2, 10, -1), after["model.5.m.1.weight"].view(2, 8, -1)
    assert torch.equal(new[:, [0, 1, 2, 3, 4, 5, 7]], old[:, [0, 1, 2, 3, 4, 8, 6]])  # circle, triangle


def test_patience_stops_a_run_that_does_not_improve(options):
    result = gridsight.train(**options | {"epochs": 50}, patience=2, hyp={"lr0": 1e-12, "box": 0, "obj": 0})
    assert len(result.history) == result.best_epoch + 3 < 50


def awkward_boxes(folder, shapes):
    shutil.copytree(shapes.parent, folder)
    for file in folder.glob("labels/*/*.txt"):
        file.write_text(f"0 0.5 0.3 {213 / 640} {5 / 640}\n1 0.5 0.6 {3 / 640} {3 / 640}\n")
    return folder


@pytest.mark.parametrize(("recipe", "classes"), [("tuned", {0, 1}), ("yolov5", set())])
def test_unmatched_labels_get_positives_by_default(options, tmp_path, monkeypatch, capsys, recipe, classes):
    seen, assign = set(), Step._assign

    def spy(*arguments):
        positives = assign(*arguments)
        seen.update(positives.cls.tolist())
        return positives

    monkeypatch.setattr(Step, "_assign", spy)
    options |= {"data": awkward_boxes(tmp_path / "data", options["data"]), "imgsz": 640, "epochs": 1}
    options["cfg"] = tmp_path / "anchors.yaml"
    options["cfg"].write_text(yaml.safe_dump(TINY | {"anchors": PIXEL_ANCHORS.flatten(1)[:2].tolist()}))
    gridsight.train(**options, recipe=recipe, noautoanchor=True, hyp={"mosaic": 0, "scale": 0})
    assert seen == classes


def test_refitted_anchors_agree_between_log_and_checkpoint(options, tmp_path, capsys):
    result = gridsight.train(
        **options | {"data": awkward_boxes(tmp_path / "data", options["data"]), "imgsz": 128}
    )
    anchors = gridsight.load(result.best).head.pixel_anchors
    torch.testing.assert_close(torch.tensor(read_checkpoint(result.best).spec.anchors), anchors)
    assert (
        "100.0% of labels unmatched to 0.0%: " + " ".join(f"{w:g}x{h:g}" for w, h in anchors[0].tolist())
        in capsys.readouterr().err
    )


def test_an_export_keeps_the_fitted_anchors_and_needs_no_pad_for_same(options, tmp_path):
    options |= {"data": awkward_boxes(tmp_path / "data", options["data"]), "padding": "same"}
    result = gridsight.train(**options)
    exported, images = gridsight.export(result.best), torch.rand(1, 3, 64, 64)
    assert read_checkpoint(result.best).spec.anchors[0][0] != TINY["anchors"][0][:2]
    rows = torch.from_numpy(gridsight.load(exported)(images))
    torch.testing.assert_close(rows, gridsight.load(result.best)(images), atol=1e-3, rtol=1e-3)
    assert "Pad" not in {node.op_type for node in onnx.load(exported).graph.node}


def test_tensorboard_gets_every_epoch_if_it_is_installed(options):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = gridsight.train(**options)
    logged = reading.EventAccumulator(str(result.folder)).Reload().Scalars("train/box_loss")
    assert [event.value for event in logged] == pytest.approx(
        [row["train/box_loss"] for row in result.history]
    )


def test_without_a_validation_split_a_share_is_held_out_and_no_byte_changes(options, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(options["data"].parent, data, ignore=shutil.ignore_patterns("val"))
    (data / "data.yaml").write_text("train: images/train\nnames: [circle, square, triangle]\n")
    before = {path: path.is_file() and path.read_bytes() for path in data.rglob("*")}
    result = gridsight.train(**options | {"data": data}, seed=4)
    assert read_checkpoint(result.best).training["holdout"] == {"seed": 4, "share": 0.2}
    scored = gridsight.val(result.best, data, noplots=True)
    assert (scored.images, scored.map50) == (5, pytest.approx(result.map50))
    with pytest.raises(gridsight.InputError, match="never writes there"):
        gridsight.train(**options | {"data": data, "project": data / "runs"})
    assert {path: path.is_file() and path.read_bytes() for path in data.rglob("*")} == before


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"hyp": "anchor_t=5"}, "decoder"),
        ({"hyp": "lr=0.1"}, "Did you mean lr"),
        ({"device": "17"}, "not available"),
        ({"epochs": 0}, "--epochs"),
        ({"batch_size": 0}, "--batch-size"),
        ({"freeze": 6}, "--freeze"),
        ({"cfg": "yolov9"}, "--cfg"),
        ({"optimizer": "Lion"}, "--optimizer"),
        ({"weights": "absent.safetensors"}, "absent.safetensors"),
        ({"data": "absent.yaml"}, "absent.yaml"),
        ({"resume": True}, "no run to resume"),
    ],
)
def test_bad_flags_are_caught_before_any_work(options, capsys, more, words):
    assert main(["train", *flags(options | more)]) == 2
    assert words in capsys.readouterr().err and not options["project"].exists()


@pytest.mark.parametrize("flag", ["--evolve", "--quad", "--image-weights"])
def test_unsupported_flags_are_refused_by_name(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--data", "demo", flag])
    assert f"{flag} is not supported. " in capsys.readouterr().err


def test_a_folder_in_use_is_not_shared(options):
    held = RunFolder(options["project"] / "exp")
    with pytest.raises(gridsight.InputError, match="Another run"):
        gridsight.train(**options, exist_ok=True)
    held.close()


def test_a_lasting_non_finite_loss_stops_the_run_and_names_the_image(options, monkeypatch):
    batches = Loader.batches

    def poisoned(*arguments):
        for batch in batches(*arguments):
            if 13 in batch.sources and arguments[1] > 0:
                batch.images.fill_(torch.inf)
            yield batch

    monkeypatch.setattr(Loader, "batches", poisoned)
    with pytest.raises(gridsight.GridsightError, match=r"(?s)not finite.*0013\.jpg"):
        gridsight.train(**options | {"epochs": 9})
    saved = gridsight.checkpoint.read_native(
        options["project"] / "exp/weights/last.safetensors", training=True
    )
    assert all(tensor.isfinite().all() for tensor in (saved.weights | saved.training_tensors).values())


def test_out_of_memory_names_a_batch_size(options, monkeypatch):
    def exhaust(*_):
        torch.empty(2**50)

    with monkeypatch.context() as patch:
        patch.setattr(Step, "__call__", exhaust)
        with pytest.raises(gridsight.GridsightError, match="Use --batch-size 4"):
            gridsight.train(**options)
    per_image = memory.kept_bytes_per_image(ModelSpec.from_config(TINY, "tiny"), 64, torch.device("cpu"))
    monkeypatch.setattr(memory, "free_memory", lambda device: 6 * per_image)
    with pytest.raises(gridsight.GridsightError, match="Use --batch-size 2"):
        gridsight.train(**options)


def test_a_full_disk_leaves_the_last_good_checkpoint(options, monkeypatch):
    unbroken, write, writes = gridsight.train(**options, name="unbroken"), native.write_safetensors, []

    def filling(path, *content):
        writes.append(path)
        write(path, *content)
        if len(writes) > 3:
            os.truncate(path, 1000)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(native, "write_safetensors", filling)
        with pytest.raises(gridsight.GridsightError, match=r"No space left.*--resume"):
            gridsight.train(**options)
    assert not list(options["project"].rglob(".partial*"))
    assert_same_run(gridsight.train(resume=options["project"] / "exp").folder, unbroken.folder)
