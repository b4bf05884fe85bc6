import pytest

from gridsight.data.reading import read_dataset
from gridsight.errors import InputError
from tests.data.sample_sets import ROW, found, image_names, voc, write

BOTH = {"train": ["a.jpg"], "val": ["b.jpg"]}
XML = voc(("cat", 15, 5, 25, 15))


@pytest.mark.parametrize(("extension", "content"), [("txt", ROW), ("xml", XML)], ids=["yolo", "voc"])
@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images/{}", "labels/{}"),
        ("{}/images", "{}/labels"),
        ("{}", "{}"),
        ("{}", "{}/labels"),
        ("{}", "labels/{}"),
        ("Images/{}2017/day 1", "Annotations/{}2017/day 1"),
        ("unzipped/set/{}/JPEGImages", "unzipped/set/{}/labels"),
    ],
)
def test_layouts_with_splits(tmp_path, images, labels, extension, content):
    for task, name in (("train", "a"), ("valid", "b")):
        write(tmp_path, {f"{images.format(task)}/{name}.jpg": None})
        write(tmp_path, {f"{labels.format(task)}/{name}.{extension}": content})
    dataset = read_dataset(tmp_path)
    assert (image_names(dataset), dataset.findings) == (BOTH, [])
    assert [split.boxes.tolist() for split in dataset.splits.values()] == [[[0.5, 0.5, 0.25, 0.5]]] * 2


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": None, "a.txt": ROW, "obj.names": "cat"},
        {"obj/a.jpg": None, "obj/a.txt": ROW, "obj.names": "cat", "obj.data": "classes = 1"},
        {"images/a.jpg": None, "labels/a.txt": ROW, "labels/classes.txt": "cat", "masks/a.png": None},
        {"images/a.jpg": None, "labels/a.jpg.txt": ROW, "classes.txt": "cat", "training/run.py": ""},
        {
            "a.jpg": None,
            "a.txt": ROW,
            "classes.txt": "cat",
            "._a.jpg": "",
            "__MACOSX/b.jpg": "",
            "README.txt": "",
        },
        {
            "a.jpg": None,
            "a.xml": XML,
            "a.txt": "0 1 1 1 1",
            "notes.json": {"categories": []},
            "hyp.yaml": "lr0: 1",
        },
    ],
)
def test_a_set_with_no_splits_is_whole_for_any_task(tmp_path, files):
    dataset = read_dataset(write(tmp_path, files), ["val"])
    assert (dataset.names, dataset.has_splits, dataset.findings) == (["cat"], False, [])
    assert image_names(dataset) == {"train": ["a.jpg"]}
    assert dataset.split("val").boxes.tolist() == [[0.5, 0.5, 0.25, 0.5]]


def test_darknet_lists(tmp_path):
    files = {f"obj/{name}.{kind}": text for name in "abc" for kind, text in (("jpg", None), ("txt", ROW))}
    lists = {"train.txt": "data/obj/a.jpg", "valid.txt": "data/obj/b.jpg", "obj.names": "cat"}
    dataset = read_dataset(write(tmp_path, files | lists))
    assert (image_names(dataset), found(dataset)) == (BOTH, [("unlisted", "c.jpg", None)])


def test_images_beside_a_validation_folder_are_for_training(tmp_path):
    files = {"a.jpg": None, "a.txt": ROW, "val/b.jpg": None, "val/b.txt": ROW}
    assert image_names(read_dataset(write(tmp_path, files))) == BOTH


def test_awkward_names(tmp_path):
    pairs = {
        "0042.JPG": "0042.TXT",
        "Cafe\u0301.jpeg": "café.txt",
        "v1.2 [x].png": "v1.2 [x].txt",
        "猫.jpg": "猫.txt",
    }
    for image, labels in pairs.items():
        write(tmp_path / "images" / "my [set]", {f"images/{image}": None, f"labels/{labels}": ROW})
    dataset = read_dataset(tmp_path / "images" / "my [set]")
    split = dataset.split("train")
    assert (split.offsets.tolist(), dataset.findings) == ([0, 1, 2, 3, 4], [])
    assert split.image_ids == [42, "Cafe\u0301", "v1.2 [x]", "猫"]


def test_images_with_one_stem(tmp_path):
    write(tmp_path, {"A.png": None, "a.jpg": None, "a.txt": ROW, "b.jpg": None, "b.png": None, "b.txt": ROW})
    dataset = read_dataset(tmp_path)
    assert dataset.split("train").owners.tolist() == [1, 2, 3]
    assert [kind for kind, _, _ in found(dataset)] == ["shared_labels", "shared_labels", "background"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    folder = write(tmp_path / "set", {"labels/more/a.txt": ROW, "images/b.jpg": None})
    (folder / "images/more").symlink_to(write(tmp_path / "elsewhere", {"a.jpg": None}))
    (folder / "images/again").symlink_to(folder / "images")
    split = read_dataset(folder).split("train")
    assert (len(split), split.owners.tolist()) == (2, [1])


def test_the_yaml_in_a_folder_decides(tmp_path):
    files = {"x/a.jpg": None, "x/a.txt": ROW, "y/b.jpg": None, "y/b.txt": ROW, "hyp.yaml": "lr0: 1"}
    text = "train: x\nval: y\nnames: [cat]"
    assert image_names(read_dataset(write(tmp_path, files | {"pets.yml": text}))) == BOTH
    with pytest.raises(InputError, match="several data YAMLs"):
        read_dataset(write(tmp_path, {"other.yaml": text}))


def test_what_is_no_data_set(tmp_path):
    for source, words in (
        (tmp_path, "holds no images"),
        (tmp_path / "x", "does not exist"),
        ("", "does not exist"),
    ):
        with pytest.raises(InputError, match=words):
            read_dataset(source)
    with pytest.raises(InputError, match="unpacked"):
        read_dataset(write(tmp_path, {"set.zip": ""}) / "set.zip")
