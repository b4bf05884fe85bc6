import numpy as np
import pytest

from gridsight.data.names import match_classes
from gridsight.data.reading import read_dataset
from gridsight.errors import InputError
from tests.data.sample_sets import ROW, coco, encoded, image_names, pixels, write


@pytest.fixture
def pets(tmp_path):
    annotations = {}, {"iscrowd": 1}, {"image_id": 12, "category_id": 7}
    files = dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"])
    return read_dataset(write(tmp_path, files | {"train.json": coco(*annotations, images=files)}))


def test_take_and_without_ignored(pets):
    split = pets.split("train")
    taken = split.take([2, 1, 0, 2])
    assert (taken.image_ids, taken.lines.tolist()) == ([12, 11, 10, 12], [3, 1, 2, 3])
    assert taken.owners.tolist() == [0, 2, 2, 3]
    assert (len(split.take([])), split.take([]).offsets.tolist()) == (0, [0])
    plain = split.without_ignored()
    assert (plain.offsets.tolist(), plain.lines.tolist()) == ([0, 1, 1, 2], [1, 3])
    kinds = [getattr(taken, name).dtype for name in ("sizes", "offsets", "classes", "boxes", "lines")]
    assert kinds == [np.int32, np.int64, np.int32, np.float32, np.int32]


def test_an_absent_split(pets):
    with pytest.raises(InputError, match="no usable val split"):
        pets.split("val")
    with pytest.raises(InputError, match="one of train, val, test"):
        pets.split("dev")


def test_renumbering(pets):
    aligned = pets.aligned_to(["Dog", "bird", "cat"])
    assert (aligned.names, aligned.category_ids) == (["Dog", "bird", "cat"], [7, 8, 1])
    assert aligned.split("train").classes.tolist() == [2, 2, 0]
    single = pets.single_class()
    assert (single.names, single.split("train").classes.tolist()) == (["item"], [0, 0, 0])


@pytest.mark.parametrize(
    ("ours", "theirs", "numbers"),
    [
        ("WBC,RBC,Platelets", "Platelets,RBC,WBC", [2, 1, 0]),
        ("Traffic_Light,pottedplant", "car,potted plant,traffic light", [2, 1]),
        ("a,A", "A,a", [1, 0]),
        ("crane,crane", "crane,crane", [0, 1]),
        ("0,1", "1,0", [1, 0]),
        ("class0,class1", "cat,dog", [0, 1]),
        ("cat,dog", "0,1", [0, 1]),
        ("book", "item", [0]),
        ("cat,dog,unused", "dog,cat", [1, 0, -1]),
        ("cat,dog", "cat,fox", None),
        ("cat", "dog", None),
        ("a,A", "a,b", None),
        ("crane,dog", "dog,crane,crane", None),
        ("class0,class1", "cat,dog,fox", None),
        ("0,1", "1,2", None),
        ("1-2,x", "12,x", None),
        ("cat,dog", "item", None),
    ],
)
def test_matching_classes(ours, theirs, numbers):
    ours, theirs = ours.split(","), theirs.split(",")
    used = [number for number, name in enumerate(ours) if name != "unused"]
    if numbers:
        assert match_classes(ours, theirs, used) == numbers
    else:
        with pytest.raises(InputError, match="--single-cls"):
            match_classes(ours, theirs, used)


def twins(folder, count):
    for number in range(count):
        for copy in "ab":
            write(folder, {f"{number}{copy}.jpg": encoded(pixels(seed=number)), f"{number}{copy}.txt": ROW})
    return read_dataset(folder)


def test_holdout_is_seeded_and_keeps_twins_together(tmp_path):
    dataset = twins(tmp_path / "here", 10)
    held = dataset.with_holdout(0)
    assert image_names(held)["val"] == ["2a.jpg", "2b.jpg", "8a.jpg", "8b.jpg"]
    assert image_names(held) == image_names(twins(tmp_path / "there", 10).with_holdout(0))
    assert image_names(held) != image_names(dataset.with_holdout(1))
    assert sorted(held.split("train").images + held.split("val").images) == dataset.split("train").images
    assert held.with_holdout(5) is held and "held out" in held.summary()[0]


def test_holdout_gives_both_sides_labels(tmp_path):
    write(tmp_path, {f"empty{number}.jpg": None for number in range(10)})
    with pytest.raises(InputError, match="too few"):
        twins(tmp_path, 1).with_holdout(0)
    for seed in range(5):
        held = twins(tmp_path, 2).with_holdout(seed)
        assert [(len(split), len(split.classes)) for split in held.splits.values()] == [(10, 2), (4, 2)]
