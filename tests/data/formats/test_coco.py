import json

import pytest

from gridsight.data.reading import read_dataset
from gridsight.errors import InputError
from tests.data.sample_sets import coco, found, image_names, write

MIDDLE = [0.5, 0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/instances_{}2017.json", "images/{}2017"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}/labels.json", "{}/data"),
        ("annotations/{}.json", "images"),
        ("pets_{}.json", "{}/images"),
    ],
)
def test_layouts(tmp_path, labels, images):
    for task, name in (("train", "a.jpg"), ("val", "b.jpg")):
        write(tmp_path, {labels.format(task): coco({}, images=[name]), f"{images.format(task)}/{name}": None})
        write(
            tmp_path,
            {f"annotations/{kind}_{task}2017.json": coco() for kind in ("captions", "person_keypoints")},
        )
    dataset = read_dataset(tmp_path)
    assert (image_names(dataset), dataset.root) == ({"train": ["a.jpg"], "val": ["b.jpg"]}, tmp_path)
    alone = read_dataset(tmp_path / labels.format("val"), ["test"])
    assert (image_names(alone), alone.split("val").boxes.tolist()) == ({"train": ["b.jpg"]}, [MIDDLE])


def read(folder, document, **options):
    files = {"labels.json": document, "a.jpg": None, "b.jpg": None}
    return read_dataset(write(folder, files) / "labels.json", **options)


def test_sparse_ids_crowds_and_order(tmp_path):
    annotations = {"category_id": 7}, {"image_id": 11, "iscrowd": 1}, {}
    dataset = read(
        tmp_path, coco(*annotations, images=["b.jpg", "a.jpg"], categories=[(7, "dog"), (1, "cat")])
    )
    split = dataset.split("train")
    assert (dataset.names, dataset.category_ids, split.image_ids) == (["cat", "dog"], [1, 7], [11, 10])
    assert (split.classes.tolist(), split.lines.tolist(), split.offsets.tolist()) == (
        [0, 1, 0],
        [2, 1, 3],
        [0, 1, 3],
    )
    assert split.crowd.tolist() == split.ignored.tolist() == [True, False, False]


@pytest.mark.parametrize(
    "changes",
    [
        {"image_id": "10", "category_id": 1.0, "bbox": ["10", "5", "20", "1e1"]},
        {"bbox": [], "segmentation": [[10, 5, 20, 9, 12, 9], [30, 15, 20, 9, 12, 9]]},
        {"segmentation": {"counts": "abc", "size": [20, 40]}, "attributes": {"categories": [{"x": 1}]}},
    ],
)
def test_annotations_as_tools_write_them(tmp_path, changes):
    dataset = read(tmp_path, "\ufeff" + json.dumps(coco(changes, images=["C:\\me\\a.jpg"]), indent=2))
    assert (dataset.names, dataset.split("train").boxes.tolist()) == (["cat", "dog"], [MIDDLE])


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_a_parent_category_is_a_class_only_if_some_split_uses_it(tmp_path, parent):
    categories = [(0, parent, "none"), (1, "cat", parent), (2, "dog", parent)]
    for task in ("train", "valid"):
        write(
            tmp_path,
            {f"{task}/_annotations.coco.json": coco({}, categories=categories), f"{task}/a.jpg": None},
        )
    dataset = read_dataset(tmp_path, ["val"])
    assert (dataset.names, dataset.category_ids) == (["cat", "dog"], [1, 2])
    assert (dataset.split("val").classes.tolist(), dataset.findings[0].kind) == ([0], "unused_category")

    write(tmp_path, {"train/_annotations.coco.json": coco({"category_id": 0}, categories=categories)})
    dataset = read_dataset(tmp_path, ["val"])
    assert (dataset.names, dataset.split("val").classes.tolist()) == ([parent, "cat", "dog"], [1])


def test_files_that_number_classes_differently_agree_by_name(tmp_path):
    write(tmp_path, {"train.json": coco({}), "val.json": coco({}, categories=[(1, "dog")]), "a.jpg": None})
    dataset = read_dataset(tmp_path)
    assert [dataset.names[split.classes[0]] for split in dataset.splits.values()] == ["cat", "dog"]
    assert read_dataset(tmp_path, ["train"]).names == read_dataset(tmp_path, ["val"]).names == dataset.names
    assert len(set(dataset.category_ids)) == 2


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"category_id": 2}, "bad_class"),
        ({"bbox": [1, 2, 3]}, "bad_label_file"),
        ({"bbox": "1234"}, "bad_label_file"),
        ({"bbox": [1, 2, float("nan"), 4]}, "not_a_number"),
        ({"bbox": [9, 9, -3, 4]}, "negative_size"),
        ({"bbox": [0.1, 0.1, 0.3, 0.4]}, "fraction_coordinates"),
    ],
)
def test_a_bad_annotation_costs_only_its_image(tmp_path, changes, kind):
    document = coco({}, {"image_id": 11} | changes, images=["a.jpg", "b.jpg"])
    with pytest.raises(InputError, match=r"labels\.json:2: "):
        read(tmp_path, document)
    dataset = read(tmp_path, document, skip_bad=True)
    assert (image_names(dataset), found(dataset)) == ({"train": ["a.jpg"]}, [(kind, "labels.json", 2)])


def test_missing_images(tmp_path):
    dataset = read(tmp_path, coco({}, {"image_id": 99}, images=["a.jpg", "gone.jpg"]), strict=False)
    assert found(dataset) == [("missing_image", "labels.json", 2), ("missing_image", "gone.jpg", None)]


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (json.dumps(coco({}))[:-30], "not valid JSON"),
        ("", "not valid JSON"),
        ("[1]", "needs COCO's `categories`"),
        (coco({}) | {"images": 3}, "needs COCO's lists"),
        (coco({}, categories=[(1, "cat"), (1, "dog")]), "two categories"),
        (coco({}) | {"images": [{"id": 10, "file_name": name} for name in ("a.jpg", "b.jpg")]}, "two images"),
        (coco(), "no usable labels"),
    ],
    ids=range(7),
)
def test_bad_files(tmp_path, document, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, document)


def test_two_files_for_one_split_are_ambiguous(tmp_path):
    write(tmp_path, {f"annotations/instances_train{year}.json": coco({}) for year in (2014, 2017)})
    with pytest.raises(InputError, match="several COCO files"):
        read_dataset(tmp_path)


def test_a_damaged_split_is_not_taken_for_an_absent_one(tmp_path):
    write(tmp_path, {"train.json": coco({}), "val.json": json.dumps(coco({}))[:50], "a.jpg": None})
    with pytest.raises(InputError, match=r"val\.json:1: is not valid JSON"):
        read_dataset(tmp_path)
