import os

import numpy as np
import pytest

from gridsight.data.formats.raw import MAX_LABELS_PER_IMAGE
from gridsight.data.reading import read_dataset
from gridsight.errors import InputError
from tests.data.sample_sets import ROW, found, image_names, one_image, write


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("1 0.5 0.25 0.2 0.1", 1),
        ("\ufeff1 0.5 0.25 0.2 0.1\r\n", 1),
        ("\n \r\n\t1\t0.5  0.25 0.2 0.1 \n\n", 3),
        ("\r1 0.5 0.25 0.2 0.1\r", 2),
        ("1.0 5e-1 .25 2.000E-01 +0.1", 1),
        ("# class x y w h\n1 0.5 0.25 0.2\xa00.1 # a dog", 2),
        ("1,0.5,0.25,0.2,0.1", 1),
        ("1, 0.5, 0.25, 0.2, 0.1", 1),
        ("1 0,5 0,25 0,2 0,1", 1),
        ("1;0,5;0,25;0,2;0,1", 1),
        ("1 0.4 0.2 0.6 0.25 0.5 0.3", 1),
        ("1 0.4 0.25 0.5 0.2 0.6 0.25 0.5 0.3", 1),
    ],
)
def test_rows_as_people_have_them(tmp_path, text, line):
    dataset = read_dataset(one_image(tmp_path, text))
    split = dataset.split("train")
    assert (split.classes.tolist(), split.lines.tolist(), dataset.findings) == ([1], [line], [])
    np.testing.assert_allclose(split.boxes, [[0.5, 0.25, 0.2, 0.1]], rtol=1e-6)


def test_a_width_of_1_0021_is_clipped_and_kept(tmp_path):
    dataset = read_dataset(one_image(tmp_path, "0 0.5 0.5 1.0021 0.5"))
    assert dataset.split("train").boxes.tolist() == [[0.5, 0.5, 1.0, 0.5]]
    assert found(dataset) == [("clipped", "a.txt", 1)]


def test_what_is_put_right_is_reported(tmp_path):
    rows = [
        ROW,
        "1 0.5 0.5 0.25 0.5\n",
        "0.0 .5 .5 .25 .5\n",
        "0 .5 .5 0 .5\n",
        "0 1.5 .5 .2 .2\n",
        "0 .0625 .5 .12501 .5",
    ]
    files = {"b.jpg": None, "c.jpg": None, "c.txt": "", "lost.txt": ROW}
    dataset = read_dataset(write(one_image(tmp_path, "".join(rows)), files))
    split = dataset.split("train")
    assert (split.lines.tolist(), split.offsets.tolist()) == ([1, 2, 6], [0, 3, 3, 3])
    assert sorted(found(dataset)) == [
        ("background", "b.jpg", None),
        ("duplicate", "a.txt", 3),
        ("no_image", "lost.txt", None),
        ("outside", "a.txt", 5),
        ("zero_area", "a.txt", 4),
    ]
    assert "3 images with 3 labels (of 6 read)" in dataset.summary()[0]
    assert "  repeated labels counted once: 1 (a.txt:3)" in dataset.summary()


FAULTS = {
    "0 20 10 8 6": ("pixel_coordinates", "divide x"),
    "0 2 3 20 3 9 9": ("pixel_coordinates", "holds 20"),
    "2 .5 .5 .2 .2": ("bad_class", "class 2, but the classes are 0 to 1"),
    "-1 .5 .5 .2 .2": ("bad_class", "class -1"),
    "0.5 .5 .5 .2 .2": ("bad_class", "class 0.5"),
    "0 nan .5 .2 .2": ("not_a_number", "NaN"),
    "0 .5 .5 1e999 .2": ("not_a_number", "infinity"),
    "cat .5 .5 .2 .2": ("not_a_number", "'cat'"),
    "0 .5 .5 .2": ("column_count", "4 columns"),
    "0 .5 .5 .2 .2 .9": ("column_count", "confidence"),
    "0 .5 .5 -.2 .2": ("negative_size", "negative"),
    "0 .5 .5 .2 .2 \xe9": ("bad_label_file", "UTF-8"),
}


def test_all_faults_come_in_one_go_and_can_be_skipped(tmp_path):
    one_image(tmp_path, ROW)
    for number, row in enumerate(FAULTS):
        write(tmp_path, {f"{number}.jpg": None, f"{number}.txt": (ROW + row).encode("latin-1")})
    write(tmp_path, {"cut.jpg": (tmp_path / "a.jpg").read_bytes()[:-200], "cut.txt": ROW})
    with pytest.raises(InputError, match="--skip-bad") as caught:
        read_dataset(tmp_path)
    told = {line.split(": ")[0].strip(): line for line in str(caught.value).splitlines()}
    assert "cut short" in told[str(tmp_path / "cut.jpg")]
    for number, (_, words) in enumerate(FAULTS.values()):
        assert words in told[f"{tmp_path / str(number)}.txt:2"]

    expected = {(kind, f"{number}.txt", 2) for number, (kind, _) in enumerate(FAULTS.values())}
    for dataset in (read_dataset(tmp_path, skip_bad=True), read_dataset(tmp_path, strict=False)):
        assert image_names(dataset) == {"train": ["a.jpg"]}
        assert set(found(dataset)) == expected | {("unreadable_image", "cut.jpg", None)}
        assert all(f"    {name}:" in "\n".join(dataset.summary()) for _, name, _ in found(dataset))


def test_a_flood_of_faults_stays_readable(tmp_path):
    for number in range(120):
        write(tmp_path, {f"{number}.jpg": None, f"{number}.txt": "0 20 10 8 6\n" * 3})
    with pytest.raises(InputError, match=r"(?s)not fractions: 120.*2 more like it.*and 110 more") as caught:
        read_dataset(tmp_path, skip_bad=True)
    assert len(str(caught.value).splitlines()) == 13


def test_no_labels_cannot_be_skipped(tmp_path):
    write(tmp_path, {"images/a.jpg": None, "texts/a.txt": ROW})
    with pytest.raises(InputError, match=r"no usable labels.*'a\.txt'"):
        read_dataset(tmp_path, skip_bad=True)
    assert "no_labels" in [finding.kind for finding in read_dataset(tmp_path, strict=False).findings]


@pytest.mark.parametrize("rows", [MAX_LABELS_PER_IMAGE + 1, 800_000])
def test_limit_on_labels(tmp_path, rows):
    with pytest.raises(InputError, match="limit of 50,000 labels"):
        read_dataset(one_image(tmp_path, ROW * rows))


def test_limit_on_file_size(tmp_path):
    os.truncate(one_image(tmp_path, "") / "a.txt", 17 * 2**20)
    with pytest.raises(InputError, match="limit of 16 MB"):
        read_dataset(tmp_path)


def test_names_files(tmp_path):
    assert read_dataset(one_image(tmp_path, ROW, "\ufeff猫 \r\nhot dog\r\n\r\n")).names == ["猫", "hot dog"]
    with pytest.raises(InputError, match=r"classes\.txt:2: is blank"):
        read_dataset(one_image(tmp_path, ROW, "cat\n\ndog"))
