import json
import shlex
import shutil

import pytest

from gridsight.cli import main
from tests.auditing.sets import SQUARE, THIN, TINY, write_set


@pytest.fixture
def data(tmp_path):
    return write_set(tmp_path / "my set", {"train/a": [THIN, TINY, SQUARE], "val/b": [SQUARE]})


def audit(data, *flags):
    return main(["audit", "--data", str(data), *map(str, flags)])


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_json_is_all_of_standard_output_and_the_data_set_is_untouched(data, tmp_path, capsys):
    before = snapshot(data.parent)
    assert audit(data, "--json", "--out", tmp_path / "new" / "report.html") == 0
    result = json.loads(capsys.readouterr().out)
    assert [result[key] for key in ("images", "labels", "unmatched", "matches", "positives")] == [
        1,
        3,
        2,
        6,
        18,
    ]
    assert [finding["kind"] for finding in result["findings"]] == ["unmatched_label"] * 2
    assert "2 of 3 labels (66.7%) match no anchor." in (tmp_path / "new" / "report.html").read_text()
    assert snapshot(data.parent) == before


def test_the_summary_ends_in_a_command_whose_training_refits_as_foretold(data, tmp_path, capsys):
    audit(data, "--img", 64, "--hyp", "anchor_t=3.5", "--seed", 3)
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    audit(data, "--img", 64, "--hyp", "anchor_t=3.5", "--seed", 3, "--json")
    refit = json.loads(capsys.readouterr().out)["what_if"]["refit"]
    assert refit["automatic"]
    assert main([*command[1:], "--epochs", "1", "--device", "cpu", "--project", str(tmp_path / "runs")]) == 0
    assert (
        f"3 labels, {refit['matches']} anchor matches, {refit['positives']} positives"
        in capsys.readouterr().err
    )


def test_only_strict_fails_on_findings(data):
    assert (audit(data), audit(data, "--strict"), audit(data, "--strict", "--task", "val")) == (0, 1, 0)


def test_faults_notes_and_repeated_images_are_findings(data, capsys):
    images, labels = data.parent / "images", data.parent / "labels"
    shutil.copy(images / "train" / "a.png", images / "val" / "copy.png")
    (labels / "val" / "copy.txt").write_text("0 0.5 0.5 1.0021 0.5\n")
    shutil.copy(images / "train" / "a.png", images / "train" / "pixels.png")
    (labels / "train" / "pixels.txt").write_text("0 320 320 40 40\n")
    assert audit(data, "--task", "val", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    kinds = {finding["kind"]: finding["fault"] for finding in result["findings"]}
    assert kinds == {"pixel_coordinates": True, "clipped": False, "identical_images": False}
    assert (result["labels"], result["advice"]["flags"][-1]) == (2, "--skip-bad")


def test_a_split_without_labels_is_still_reported(data, tmp_path, capsys):
    (data.parent / "labels" / "train" / "a.txt").write_text("")
    assert audit(data, "--out", tmp_path / "report.html") == 0
    assert "There are no usable labels." in capsys.readouterr().out
    assert "Splits with no labels" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--out", "{set}/report.html"], "inside the data set"),
        (["--out", "{set}/data.yaml"], "must name an HTML file"),
        (["--img", "0"], "--img is 0"),
        (["--seed", "-1"], "--seed is -1"),
        (["--hyp", "anchor_t=5"], "anchor_t is '5'"),
        (["--task", "test"], "no usable test split"),
        (["--weights", "a.pt", "--cfg", "yolov5s"], "not both"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(data, capsys, flags, cause):
    before = snapshot(data.parent)
    assert audit(data, *(flag.format(set=data.parent) for flag in flags)) == 2
    assert cause in capsys.readouterr().err
    assert snapshot(data.parent) == before


def test_book_spines_loses_a_twentieth_of_its_labels_at_320_pixels(shared, capsys):
    assert audit(shared / "data" / "book_spines", "--img", 320, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["unmatched"] / result["labels"] == pytest.approx(0.055, abs=0.005)
    assert result["what_if"]["refit"]["unmatched"] < 0.02 * result["labels"]
