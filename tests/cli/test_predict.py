import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from gridsight.cli import main
from tests.inference.tiny import picture, save, tiny_model, write_picture, write_video

RUN = Path("runs/detect/exp")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tiny_model(), Path("w.safetensors"))
    write_picture(Path("in/a.jpg"), 1)
    write_picture(Path("in/b.png"), 2)


@pytest.fixture
def predict(capsys):
    def run(flags, code=0):
        assert main(f"predict --weights w.safetensors --json --conf 0.1 {flags}".split()) == code
        output = capsys.readouterr()
        run.log = output.err
        return [json.loads(line) for line in output.out.splitlines()]

    return run


def written(folder=RUN):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_outputs_have_yolov5s_layout(predict):
    first, _ = predict(
        "--source in --img-size 64 --classes 0 1 2 --save-txt --save-conf --save-csv --save-crop"
    )
    assert first["image"] == "in/a.jpg" and len(first["boxes"]) == len(first["names"]) > 1
    assert [name for name in written() if "crops" not in name] == [
        "a.jpg",
        "b.png",
        "labels/a.txt",
        "labels/b.txt",
        "predictions.csv",
    ]
    low, high = np.split(np.round(first["boxes"]) / [64, 48, 64, 48], 2, 1)
    expected = np.column_stack([first["classes"], (low + high) / 2, high - low, first["scores"]])
    np.testing.assert_allclose(np.loadtxt(RUN / "labels/a.txt")[::-1], expected, atol=1e-5)
    assert (RUN / "predictions.csv").read_text().splitlines()[:2] == [
        "Image Name,Prediction,Confidence",
        f"a.jpg,{first['names'][-1]},{first['scores'][-1]:.2f}",
    ]
    assert len(list(RUN.glob("crops/*/a*.jpg"))) == len(first["boxes"])
    assert (RUN / "crops" / first["names"][0] / "a.jpg").exists()


def test_globs_lists_and_several_sources(predict):
    Path("in/list.txt").write_bytes(b"\xef\xbb\xbfb.png\r\n\r\nin/a.jpg \r\n")
    Path("in/._a.jpg").write_text("what a Mac leaves behind")
    write_picture(Path("in/deep/[c].JPG"))
    for source, expected in {
        "in": ["in/a.jpg", "in/b.png"],
        "in/list.txt": ["in/b.png", "in/a.jpg"],
        "in/**/*": ["in/a.jpg", "in/b.png", "in/deep/[c].JPG"],
        "in/deep/[c].JPG in/a.jpg ./in/a.jpg": ["in/deep/[c].JPG", "./in/a.jpg"],
    }.items():
        assert [line["image"] for line in predict(f"--nosave --source {source}")] == expected
    assert not Path("runs").exists()


def test_inputs_of_one_name_keep_their_own_results(predict):
    write_picture(Path("in/a.png"), 3)
    write_picture(Path("other/a.jpg"), 4)
    predict("--source in/a.jpg in/a.png other --save-txt")
    assert written() == [
        "a.jpg",
        "a~2.png",
        "a~3.jpg",
        *(f"labels/{s}.txt" for s in ("a", "a~2", "a~3")),
        "renamed.csv",
    ]
    assert "other/a.jpg,a~3" in (RUN / "renamed.csv").read_text()


def test_unreadable_files_are_named_and_the_rest_go_on(predict):
    Path("in/0.jpg").write_bytes(Path("in/a.jpg").read_bytes()[:900])
    Path("in/1.mp4").write_text("no video")
    Path("in/2.heic").write_text("from a phone")
    video = write_video(Path("in/3.avi"), 30)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    images = [line["image"] for line in predict("--source in absent.png", code=2)]
    assert list(dict.fromkeys(images)) == ["in/3.avi", "in/a.jpg", "in/b.png"]
    for name in ("in/0.jpg", "in/1.mp4", "in/2.heic", "in/3.avi", "absent.png"):
        assert f"gridsight: {name}" in predict.log


def test_a_video_keeps_its_length_under_a_stride(predict):
    write_video(Path("clip.avi"), 9)
    assert [line["frame"] for line in predict("--source clip.avi --vid-stride 3 --save-txt")] == [1, 2, 3]
    assert written() == ["clip.mp4", *(f"labels/clip_{frame}.txt" for frame in (1, 2, 3))]
    video = cv2.VideoCapture(str(RUN / "clip.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (3, 4)


def test_a_camera_stopped_with_ctrl_c_leaves_a_playable_video(predict, monkeypatch):
    class Camera:
        frames = 0

        def grab(self):
            self.frames += 1
            if self.frames > 4:
                raise KeyboardInterrupt
            return True

        def retrieve(self):
            return True, picture(self.frames)

        def get(self, _):
            return 0

        def release(self):
            Camera.released = True

    with monkeypatch.context() as patch:
        patch.setattr(cv2, "VideoCapture", lambda number: Camera())
        assert len(predict("--source 0", code=130)) == 4
    assert Camera.released and cv2.VideoCapture(str(RUN / "0.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 4


def test_class_names_steer_no_path_and_no_formula(predict, tmp_path):
    save(tiny_model(["../../../up", str(tmp_path / "absolute"), "=1+1"]), Path("w.safetensors"))
    before = written(tmp_path)
    write_picture(Path("in/@c.jpg"), 3)
    lines = predict("--source in --conf 0.01 --save-crop --save-csv --nosave")
    assert {number for line in lines for number in line["classes"]} == {0, 1, 2}
    assert {Path(name).parents[1] for name in set(written(tmp_path)) - {*before, "in/@c.jpg"}} == {
        RUN / "crops",
        RUN.parent,
    }
    cells = {cell for row in csv.reader((RUN / "predictions.csv").read_text().splitlines()) for cell in row}
    assert {"'=1+1", "'@c.jpg"} <= cells and not any(cell[0] in "=@" for cell in cells)


def test_outputs_never_land_on_inputs(predict):
    before = Path("in/a.jpg").read_bytes()
    Path("alias").symlink_to("in")
    for place in ("--project . --name in", "--project alias --name ."):
        predict(f"--source in {place} --exist-ok", code=2)
    RUN.mkdir(parents=True)
    (RUN / "a.jpg").hardlink_to("in/a.jpg")
    predict("--source in --exist-ok")
    assert Path("in/a.jpg").read_bytes() == before != (RUN / "a.jpg").read_bytes()


def test_a_second_run_in_one_folder_replaces_the_labels(predict):
    predict("--source in --save-txt")
    predict("--source in/a.jpg --save-txt --exist-ok --conf 1")
    assert written(RUN / "labels") == ["b.txt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--source absent", "does not exist"),
        ("--source .", "subfolders"),
        ("--source rtsp://127.0.0.1:9/live", "no URL"),
        ("--source in --vid-stride 0", "at least 1"),
        ("--source in --classes 7", "no such class"),
    ],
)
def test_bad_input_stops_before_anything_is_written(predict, flags, message):
    predict(flags, code=2)
    assert message in predict.log and not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict --view-img", "--view-img is not supported"),
        ("predict --weights a.pt b.pt", "ensemble"),
        ("val --save-hybrid", "--save-hybrid is not supported"),
        ("val --task study", "study is not supported"),
        ("export --int8", "--int8 is not supported"),
    ],
)
def test_yolov5_flags_that_we_lack_are_refused_by_name(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert message in capsys.readouterr().err
