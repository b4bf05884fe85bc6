import pytest

from gridsight.data.reading import read_dataset
from gridsight.errors import InputError
from tests.data.sample_sets import encoded, exif, found, image_names, pixels, voc, write

CAT = ("cat", 10, 5, 30, 15)
MIDDLE = [[0.5, 0.5, 0.5, 0.5]]


def devkit(folder, lists):
    for name, kind in zip("abc", ("zebra", "ant", "Mole"), strict=True):
        write(folder, {f"jpegimages/{name}.jpg": None, f"ANNOTATIONS/{name}.xml": voc((kind, *CAT[1:]))})
    return write(folder, {f"imagesets/main/{name}.txt": text for name, text in lists.items()})


def test_image_sets_make_the_splits_and_all_of_them_the_classes(tmp_path):
    devkit(tmp_path / "VOC2007", {"train": "a\r\n", "val": "\ufeffb.jpg", "test": "c", "ant_train": "a -1"})
    assert image_names(read_dataset(tmp_path)) == {"train": ["a.jpg"], "val": ["b.jpg"], "test": ["c.jpg"]}
    dataset = read_dataset(tmp_path, ["val"])
    assert (dataset.names, list(dataset.splits)) == (["Mole", "ant", "zebra"], ["val"])
    assert (dataset.split("val").classes.tolist(), dataset.split("val").boxes.tolist()) == ([1], MIDDLE)
    devkit(tmp_path / "VOC2012", {"train": "a"})
    with pytest.raises(InputError, match="several data sets"):
        read_dataset(tmp_path)


def test_trainval_never_trains_on_val(tmp_path):
    dataset = read_dataset(devkit(tmp_path, {"trainval": "a\nb", "val": "b", "train": "", "test": "\n"}))
    assert image_names(dataset) == {"train": ["a.jpg"], "val": ["b.jpg"]}
    assert found(dataset) == [("unlisted", "c.jpg", None)]


def test_a_listed_image_must_exist(tmp_path):
    with pytest.raises(InputError, match=r"train\.txt:2: names 'gone'"):
        read_dataset(devkit(tmp_path, {"train": "a\ngone"}))


def read(folder, xml, image=None, **options):
    return read_dataset(write(folder, {"images/a.jpg": image, "annotations/a.xml": xml}), **options)


def test_difficult_objects_and_parts(tmp_path):
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    dataset = read(tmp_path, voc((*CAT, part), (*CAT, "<difficult> 1 </difficult>")))
    split = dataset.split("train")
    assert (dataset.names, split.boxes.tolist(), split.lines.tolist()) == (["cat"], MIDDLE * 2, [2, 3])
    assert (split.ignored.tolist(), split.crowd.tolist()) == ([False, True], [False, False])


@pytest.mark.parametrize(
    ("xml", "notes"),
    [
        ("\ufeff" + voc((" cat\n", "10.0", " 5 ", "3e1", "15,0")).replace("\n", "\r\n"), []),
        ('\n<?xml version="1.0"?>' + voc(CAT), []),
        (voc(CAT, size=None), []),
        (voc(CAT, size=(0, 0), filename="renamed.png"), []),
        (voc(("cat", 30, 15, 10, 5)), ["swapped_corners"]),
        (voc(("cat", 100, 50, 300, 150), size=(400, 200)), ["resized"]),
    ],
    ids=range(6),
)
def test_files_as_tools_write_them(tmp_path, xml, notes):
    dataset = read(tmp_path, xml)
    assert (dataset.names, dataset.split("train").boxes.tolist()) == (["cat"], MIDDLE)
    assert [finding.kind for finding in dataset.findings] == notes


def test_boxes_are_measured_on_the_upright_image(tmp_path):
    turned = encoded(pixels(20, 40), exif=exif(6))
    split = read(tmp_path, voc(CAT), turned).split("train")
    assert (split.sizes.tolist(), split.boxes.tolist()) == ([[40, 20]], MIDDLE)
    with pytest.raises(InputError, match="is 20x40, but shown upright it is 40x20"):
        read(tmp_path, voc(CAT, size=(20, 40)), turned)


def test_filename_pairs_what_stems_do_not(tmp_path):
    files = {
        "images/a.jpg": None,
        "annotations/1.xml": voc(CAT),
        "annotations/2.xml": voc(CAT, filename="x.jpg"),
    }
    dataset = read_dataset(write(tmp_path, files))
    assert (dataset.split("train").boxes.tolist(), found(dataset)) == (MIDDLE, [("no_image", "2.xml", None)])


@pytest.mark.parametrize(
    ("xml", "words"),
    [
        (voc(CAT, ("cat", "nan", 5, 30, 15)), r"a\.xml:3: holds NaN"),
        (voc(CAT, ("cat", "", 5, 30, 15)), r"a\.xml:3: needs a number in <xmin>"),
        (voc(CAT, ("", 1, 5, 30, 15)), r"a\.xml:3: has an <object> without"),
        (voc(("cat", 0.1, 0.1, 0.5, 0.5)), r"a\.xml:2: has a box in fractions"),
        (voc(CAT)[:-5], r"a\.xml:3: is not valid XML"),
        ("<annotations/>", "Export it as VOC"),
    ],
    ids=range(6),
)
def test_faults(tmp_path, xml, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, xml)


def test_names_that_look_the_same_are_one_class(tmp_path):
    names = ["caf\xe9 dog", "cafe\u0301\xa0dog", "\u200bcaf\xe9  dog"]
    assert read(tmp_path, voc(*((name, *CAT[1:]) for name in names))).names == ["caf\xe9 dog"]
