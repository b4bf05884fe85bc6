import pytest

from gridsight.data.reading import read_dataset
from gridsight.errors import InputError
from tests.data.sample_sets import ROW, found, image_names, write

NAMES = "\nnames: [cat, dog]"
BOTH = {"train": ["a.jpg"], "val": ["b.jpg"]}


@pytest.fixture
def home(tmp_path):
    files = {"train/images/a.jpg": None, "train/labels/a.txt": ROW}
    return write(tmp_path / "set", files | {"valid/images/b.jpg": None, "valid/labels/b.txt": ROW})


def read(home, text, *arguments, **options):
    return read_dataset(write(home, {"data.yaml": text}) / "data.yaml", *arguments, **options)


@pytest.mark.parametrize(
    "paths",
    [
        "train: train/images\nval: valid/images\ntest:",
        "train: ../train/images\nval: ../valid/images\ntest: null",
        "train: ./train/\nvalid: valid",
        "path: {home}\ntrain: [train/images]\nval: {home}/valid/images",
        "path: ../set\ntrain: train/images\nval: valid/images",
        "path: ../datasets/roboflow\ntrain: train/images\nval: valid/images",
        "path: C:\\Users\\me\\set\ntrain: train\\images\nval: valid\\images",
        "train: /content/pets-3/train/images\nval: /content/pets-3/valid/images",
        "train: D:\\pets\\train\\images\nval: D:\\pets\\valid\\images",
        "train: ../datasets/pets/train/images\nval: ../datasets/pets/valid/images",
    ],
)
def test_paths_resolve(home, paths):
    dataset = read(home, paths.format(home=home) + NAMES)
    assert (image_names(dataset), dataset.findings, dataset.root) == (BOTH, [], home)


def test_a_yaml_outside_the_set(home):
    project = home.parent
    dataset = read(project / "data", "path: set\ntrain: train/images\nval: valid/images" + NAMES)
    assert (image_names(dataset), dataset.root) == (BOTH, home)
    assert read(project, "train: set/train/images\nval: set/valid/images" + NAMES).root == home


def test_roboflow_paths_never_reach_another_export(home):
    write(home.parent, {f"{task}/images/other.jpg": None for task in ("train", "valid", "test")})
    text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images" + NAMES
    assert image_names(read(home, text, ["train", "val"])) == BOTH
    with pytest.raises(InputError, match="does not exist"):
        read(home, text)


@pytest.mark.parametrize("val", ["val/images", "mine/images", "/gone/val/images"])
def test_a_missing_split_is_never_replaced_by_a_guess(tmp_path, val):
    write(tmp_path, {"images/train/a.jpg": None, "labels/train/a.txt": ROW})
    text = f"train: images/train\nval: {val}" + NAMES
    with pytest.raises(InputError, match="Correct the path of `val`"):
        read(tmp_path, text)
    assert list(read(tmp_path, text, ["train"]).splits) == ["train"]
    assert found(read(tmp_path, text, skip_bad=True)) == [("missing_split", "images", None)]


def test_list_files_and_several_sources(home):
    listing = (
        f'\ufeff./train/images/a.jpg\r\n\r\nE:\\old\\valid\\images\\b.jpg\r\n"{home}/train/images/a.jpg"'
    )
    dataset = read(write(home, {"all.txt": listing}), "train: all.txt\nval: [valid/images, train]" + NAMES)
    assert image_names(dataset) == {"train": ["a.jpg", "b.jpg"], "val": ["a.jpg", "b.jpg"]}
    assert found(dataset) == [("repeated_image", "a.jpg", None)]
    with pytest.raises(InputError, match=r"all\.txt:2: names 'valid/images/a\.jpg'"):
        read(write(home, {"all.txt": "train/images/a.jpg\nvalid/images/a.jpg"}), "train: all.txt" + NAMES)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("names: [no, on, 007, 1.10, null, true, 猫]", ["no", "on", "007", "1.10", "null", "true", "猫"]),
        ("nc: 2\nnames:\n  1: dog\n  '0': cat", ["cat", "dog"]),
        ("names:\n  - 0: cat\n  - 1: dog", ["cat", "dog"]),
        ("names: {0: cat, 2: dog}", ["cat", "class1", "dog"]),
        ("names: data/pets.txt", ["cat", "dog"]),
        ("nc: 2", ["class0", "class1"]),
        ("", ["class0", "class1", "class2", "class3"]),
    ],
)
def test_names(home, text, names):
    write(home, {"pets.txt": "cat\ndog", "valid/labels/b.txt": "3 .5 .5 .2 .2"})
    assert read(home, f"train: train\nval: valid\n{text}", ["train"]).names == names


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "names no split"),
        ("train:train/images", "mind the space"),
        ("train: {a: b}", "for `train`"),
        ("train: train\nnc: 3" + NAMES, "nc: 3"),
        ("train: train\nnc: many", "whole number"),
        ("train: train\nnames: cat, dog", "as a list"),
        ("train: train\nnames: {cat: 0}", "number its"),
        ("train: train\nnames:\n 0: cat\n 0: dog", r"data\.yaml:4.*twice"),
    ],
)
def test_bad_settings(home, text, words):
    with pytest.raises(InputError, match=words):
        read(home, text)


def test_download_is_never_run(home):
    script = f"open({str(home / 'ran')!r}, 'w')"
    with pytest.raises(InputError, match="does not exist"):
        read(home, f"train: absent\ndownload: |\n  {script}" + NAMES)
    assert not (home / "ran").exists()


def test_keypoints_are_no_polygon(home):
    write(home, {"train/labels/a.txt": "0 0.5 0.5 0.25 0.5 0.1 0.1 0.9 0.9"})
    dataset = read(home, "train: train\nkpt_shape: [2, 2]" + NAMES)
    assert dataset.split("train").boxes.tolist() == [[0.5, 0.5, 0.25, 0.5]]


def test_an_unlabelled_test_split_matters_only_when_it_is_scored(home):
    text = "train: train\ntest: test" + NAMES
    assert ("unlabelled_split", "data.yaml", None) in found(read(write(home, {"test/c.jpg": None}), text))
    with pytest.raises(InputError, match="no usable labels in its test split"):
        read(home, text, ["test"])
