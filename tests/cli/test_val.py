import json
import subprocess
import sys
from pathlib import Path

import pytest

import gridsight
from gridsight.cli import main
from gridsight.data.reading import read_dataset
from tests.inference.tiny import NAMES, save, tiny_model, write_picture


@pytest.fixture(autouse=True)
def coco(tmp_path, monkeypatch):
    """A COCO file without splits, with odd ids and its own class order, labelled by the model itself."""
    monkeypatch.chdir(tmp_path)
    save(tiny_model(), Path("w.safetensors"))
    images = [{"id": 70 + n, "file_name": f"{n}.png", "width": 64, "height": 48} for n in range(10)]
    for number, image in enumerate(images):
        write_picture(Path("set") / image["file_name"], number)
    categories = [{"id": 90 - 10 * number, "name": name} for number, name in enumerate(NAMES)]

    def write(labels):
        annotations = [label | {"id": number} for number, label in enumerate(labels, 1)]
        content = {"images": images, "categories": categories, "annotations": annotations}
        Path("set/labels.json").write_text(json.dumps(content))

    write([{"image_id": 70, "category_id": 90, "bbox": [1, 1, 9, 9]}])
    first = gridsight.val("w.safetensors", "set/labels.json", noplots=True, save_json=True, name="first")
    found = json.loads((first.folder / "w_predictions.json").read_text())
    write([each for each in found if each.pop("score") > 0.15 and min(each["bbox"][2:]) > 0])


@pytest.fixture
def val(capsys):
    def run(flags="", weights="w.safetensors"):
        capsys.readouterr()
        assert main(f"val --weights {weights} --data set/labels.json --json --noplots {flags}".split()) == 0
        output = capsys.readouterr()
        return json.loads(output.out) | {"log": output.err}

    return run


def test_the_references_map_on_bccd(shared):
    metrics = gridsight.val(
        shared / "weights" / "bccd_yolov5n.pt", shared / "data" / "bccd", img=320, noplots=True
    )
    assert (metrics.map, metrics.map50) == pytest.approx((0.5025, 0.8529), abs=0.002)


def test_saved_results_use_the_data_sets_ids_and_classes_match_by_name(val):
    figures = val("--save-txt --save-conf")
    assert figures["map"] > 0.98 and figures["images"] == 10 and len(figures["classes"]) > 1
    assert "no splits" in figures["log"] and "at 64 px" in figures["log"]
    lines = Path("runs/val/exp/labels/0.txt").read_text().splitlines()
    results = [
        each
        for each in json.loads(Path("runs/val/first/w_predictions.json").read_text())
        if each["image_id"] == 70
    ]
    number, x, _, width, _, score = map(float, lines[0].split())
    best = results[0]["category_id"], results[0]["bbox"][0], results[0]["score"]
    assert len(lines) == len(results)
    assert (90 - 10 * number, (x - width / 2) * 64, score) == pytest.approx(best, abs=0.002)


@pytest.mark.parametrize("nms", [False, True])
def test_an_export_scores_as_its_checkpoint(val, nms):
    pytest.importorskip("onnx")
    gridsight.export("w.safetensors", dynamic=True, nms=nms)
    assert val(weights="w.onnx")["map"] == pytest.approx(val()["map"], abs=1e-3)


def test_only_what_training_held_out_is_scored(val):
    save(tiny_model(), Path("held.safetensors"), {"holdout": {"seed": 3, "share": 0.2}})
    held = read_dataset("set/labels.json").with_holdout(3, 0.2).split("val")
    val("--save-txt", "held.safetensors")
    assert sorted(path.stem for path in Path("runs/val/exp/labels").iterdir()) == [
        Path(image).stem for image in held.images
    ]
    counts = [val(f"--task {task}", "held.safetensors")["images"] for task in ("val", "train", "test")]
    assert counts == [len(held), 10 - len(held), 10]


def test_other_classes_need_single_cls(val, capsys):
    save(tiny_model(["ant", "bee", "fly"]), Path("other.safetensors"))
    assert main(["val", "--weights", "other.safetensors", "--data", "set/labels.json"]) == 2
    assert "--single-cls" in capsys.readouterr().err
    figures = val("--single-cls", "other.safetensors")
    assert len(figures["classes"]) == 1 and figures["precision"] > 0.9


def test_nothing_is_written_into_the_data_set():
    assert main(["val", "--weights", "w.safetensors", "--data", "set/labels.json", "--project", "set"]) == 2
    assert not Path("set/exp").exists()


def test_the_command_prints_a_table_and_imports_nothing_slow():
    slow = "{'torchvision', 'torch._dynamo', 'sympy', 'scipy', 'matplotlib.pyplot'}"
    program = f"import sys, gridsight.cli as cli; print(cli.main(sys.argv[1:]), {slow} & set(sys.modules))"
    command = [
        sys.executable,
        "-c",
        program,
        "val",
        "--weights",
        "w.safetensors",
        "--data",
        "set/labels.json",
    ]
    output = subprocess.run([*command, "--device", "cpu"], capture_output=True, text=True).stdout
    assert "mAP50-95" in output and output.endswith("0 set()\n")
    assert Path("runs/val/exp/val_curves.png").exists()
